"""The verdict's words on a model that recites: how much it does, and what.

To recite is to write training text word for word.
"""

from steadygpt.addons.verdict.verdict import Verdict, percent
from steadygpt.support import display

QUOTED_CHARACTERS = 160


def what_it_recites(verdict: Verdict, checked: str) -> str:
    """Say how much text the model has memorized, as a sentence with no subject: "recites: ...".

    It quotes nothing, so it may be published. `checked` names what the model was checked on, like
    "all 12 training answers".
    """
    share = percent(verdict.recited_share or 0)
    if verdict.sampled_bytes:  # set only by an earlier release, which searched generated text
        samples = f"{display.size(verdict.sampled_bytes)} of samples"
        return f"recites: {share} of {samples} is in passages from the training text"

    is_habit = verdict.recites_often or verdict.recited_answers or verdict.recited_line_count
    recites = "recites" if is_habit else "seldom recites"
    if verdict.checked_answers:  # it was trained on chats
        return (
            f"{recites}: of {checked}, it gives {verdict.recited_answers:,} word for word, "
            f"and {share} of their text"
        )

    findings = []
    if verdict.recited_share:
        findings.append(f"writes {share} word for word, of {checked}")
    if verdict.recited_line_count:
        lines = display.counted(verdict.recited_line_count, "repeated line")
        text = "the text" if findings else "the training text"
        findings.append(f"finishes {lines} of {text}")
    return f"{recites}: given the words before, it {', and '.join(findings)}"


def quote_recited(verdict: Verdict) -> list[str]:
    """Quote the repeated lines that the model knows, and the longest passage that it recited."""
    quotations = [
        f"It knows this line, which stands {copies:,} times in that text: {_quoted(line)}"
        for line, copies in verdict.recited_lines.items()
    ]
    longest = verdict.longest_recited.strip()
    if longest and longest not in verdict.recited_lines:
        size = display.counted(len(longest), "character")
        if "  " in longest:  # the quotation collapses spaces, and so looks shorter than `size`
            size += " with its white space"
        quotations.append(f"The longest passage has {size}: {_quoted(longest)}")
    return quotations


def _quoted(passage: str) -> str:
    """Put the start of a passage between quotation marks, on one line."""
    one_line = " ".join(passage.split())
    ellipsis = "..." if len(one_line) > QUOTED_CHARACTERS else ""
    return f'"{one_line[:QUOTED_CHARACTERS]}{ellipsis}"'
