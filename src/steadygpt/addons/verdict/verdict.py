"""A run's verdict, as `run.json` holds it and as people read it. What was not measured is None."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from steadygpt.data.card import DataCard
from steadygpt.support import display
from steadygpt.support.display import counted

if TYPE_CHECKING:
    from steadygpt.addons.verdict.recitation import Recitation

RECITES_OFTEN_FROM = 0.1  # of the checked text
FLATTERS_FROM = 0.02  # of the held-out text
FEWEST_BYTES = 1000  # of held-out text, for a score that is more than a hint
# DPO may lower the odds of both answers a little. This rise of the chosen ones' loss is harm.
HARMFUL_RISE = 0.25
SHOWN_CHARACTERS = 160
SHOWN_LINES = 3
_PARTS = {
    "all": "The score in bits per byte is left out",
    "base": "What its base was trained on is not checked",
    "initial": "The score before tuning is left out",
    "baseline": "The counting baseline is left out",
    "recitation": "Whether it recites is not checked",
}


@dataclass
class Verdict:
    # The score
    bits_per_byte: float | None = None
    initial_bits_per_byte: float | None = None  # of a fine-tune, on the same tokens
    scored_share: float = 1.0  # of the held-out text, from its start
    scored_bytes: int = 0
    baseline_bits_per_byte: float | None = None
    baseline_fitted_share: float = 1.0
    chosen_loss: float | None = None  # of a preference run, in nats for each token
    initial_chosen_loss: float | None = None

    # Shares of the held-out text that were trained on
    seen_in_training: float | None = None
    answers_in_training: float | None = None  # of the held-out answers
    questions_in_training: float | None = None  # of the held-out chats
    seen_by_base: float | None = None

    # Reciting
    recited_share: float | None = None  # of the checked bytes
    checked_bytes: int = 0  # of the training text
    checked_whole_text: bool = False
    checked_best: bool = True  # the best checkpoint, and otherwise the last
    longest_recited: str = ""
    checked_answers: int = 0
    recited_answers: int = 0
    recited_line_count: int = 0  # of the text's most repeated lines
    recited_lines: dict[str, int] = field(default_factory=dict)  # the first few, with their copies
    sampled_bytes: int = 0  # of its own writing, which an earlier release searched instead
    base_recites: bool | None = None

    can_train_on: bool = False
    next_step: str = ""
    left_out: dict[str, str] = field(default_factory=dict)  # each part's reason

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Verdict | None":
        """Read the verdict of a `run.json`, if it has one."""
        if not (stored := record.get("verdict")):
            return None
        if "checked_bytes" not in stored:
            stored = _without_guesses(stored)
        names = {each.name for each in fields(cls)}
        return cls(**{name: stored[name] for name in names & stored.keys()})

    def add_recitation(self, found: "Recitation", may_quote: bool) -> None:
        """Take in what `measure_recitation` found."""
        self.recited_share = found.share
        self.checked_bytes = found.checked_bytes
        self.checked_whole_text = found.is_whole_text
        self.checked_answers = found.checked_answers
        self.recited_answers = found.recited_answers
        self.recited_line_count = len(found.lines)
        if may_quote:
            self.longest_recited = found.longest
            self.recited_lines = dict(list(found.lines.items())[:SHOWN_LINES])

    def add_overlap(self, card: DataCard) -> None:
        """Take in how much of the held-out text the training text has too."""
        self.seen_in_training = card.val_overlap
        self.answers_in_training = card.val_answer_overlap
        self.questions_in_training = card.val_question_overlap

    @property
    def is_worse(self) -> bool:
        """Whether tuning did harm."""
        if self.chosen_loss and self.initial_chosen_loss:
            return self.chosen_loss > (1 + HARMFUL_RISE) * self.initial_chosen_loss
        if self.bits_per_byte and self.initial_bits_per_byte:
            return self.bits_per_byte > self.initial_bits_per_byte
        return False

    @property
    def recites(self) -> bool | None:
        """Whether it recited anything at all."""
        if self.recited_share is None:
            return None
        return bool(self.recited_share or self.recited_line_count)

    @property
    def recites_often(self) -> bool:
        return (self.recited_share or 0) >= RECITES_OFTEN_FROM

    @property
    def is_flattered_by_base(self) -> bool:
        return (self.seen_by_base or 0) >= FLATTERS_FROM

    def describe(self) -> str:
        return "\n".join(map(display.wrapped, self.lines()))

    def lines(self) -> list[str]:
        lines = [self._score(), self._preference(), self._baseline(), *self.doubts()]
        lines += [self.recitation(), *self.quotations()]
        if self.base_recites:
            lines.append("Its base recites its own training text, and this model may do so too.")
        for part, reason in self.left_out.items():
            lines.append(f"{_PARTS.get(part, part)}, since {reason}.")
        return [line for line in (*lines, self.next_step) if line]

    def _scored_part(self) -> str:
        return "" if self.scored_share == 1 else f"the first {percent(self.scored_share)} of "

    def _score(self) -> str:
        if self.bits_per_byte is None:
            return ""
        after = f"{self.bits_per_byte:.3f}"
        score = f"{after} bits per byte of {self._scored_part()}the held-out text"
        if self.initial_bits_per_byte is None:
            return f"The model needs {score}. Fewer is better."
        before = f"{self.initial_bits_per_byte:.3f}"
        effect = "the model worse" if self.is_worse else "the model better"
        if before == after:
            effect = "next to no change"
        return f"Tuning made {effect}: it needs {score}, and needed {before} before."

    def _preference(self) -> str:
        if self.chosen_loss is None or self.initial_chosen_loss is None:
            return ""
        losses = (
            f"loss on the chosen answers of {self._scored_part()}the held-out pairs is "
            f"{self.chosen_loss:.3f}, and was {self.initial_chosen_loss:.3f} before."
        )
        return f"Tuning made the model worse: its {losses}" if self.is_worse else f"Its {losses}"

    def _baseline(self) -> str:
        bits = self.bits_per_byte
        baseline = self.baseline_bits_per_byte
        if bits is None or not baseline:
            return ""
        text = "the training text"
        if self.baseline_fitted_share < 1:
            text = f"{percent(self.baseline_fitted_share)} of {text}"
        gap = f"{abs(1 - bits / baseline):.0%} {'better' if bits < baseline else 'worse'} than"
        if gap.startswith("0%"):
            gap = "as good as"
        return f"That is {gap} counting n-grams in {text}, which needs {baseline:.3f}."

    def doubts(self) -> list[str]:
        """Say what makes the score less than it seems."""
        overlaps = {
            "{} of the held-out text is also in the training text": self.seen_in_training,
            "{} of the held-out answers are also in the training set": self.answers_in_training,
            "{} of the held-out chats ask what a training chat asks": self.questions_in_training,
            "Its base was trained on {} of the held-out text": self.seen_by_base,
        }
        doubts = [overlap_sentence(form, share) for form, share in overlaps.items() if share]
        if 0 < self.scored_bytes < FEWEST_BYTES:
            size = display.size(self.scored_bytes)
            doubts.append(f"Only {size} were scored, so that is a rough figure.")
        return doubts

    def recitation(self) -> str:
        """Say what it recited, and of how much. This quotes nothing, so it may be published."""
        if self.recited_share is None:
            return ""
        who = "It" if self.checked_best else "The last checkpoint"
        share = percent(self.recited_share)
        if self.sampled_bytes:
            samples = f"{display.size(self.sampled_bytes)} of samples"
            return f"{who} recites: {share} of {samples} is in passages from the training text."
        extent = "all" if self.checked_whole_text else "a sample of"
        is_habit = self.recites_often or self.recited_answers or self.recited_line_count
        habit = "recites" if is_habit else "seldom recites"
        if self.checked_answers:
            answers = f"{extent} {counted(self.checked_answers, 'training answer')}"
            if not self.recites:
                return f"{who} gave no answer and no long passage word for word, of {answers}."
            return (
                f"{who} {habit}: of {answers}, it gives {self.recited_answers:,} word for word, "
                f"and {share} of their text."
            )
        text = f"{extent} {display.size(self.checked_bytes)} of the training text"
        if not self.recites:
            return f"{who} wrote no long passage word for word, of {text}."
        findings = [f"writes {share} word for word, of {text}"] if self.recited_share else []
        if self.recited_line_count:
            lines = counted(self.recited_line_count, "repeated line")
            findings.append(f"finishes {lines} of the {'text' if findings else 'training text'}")
        return f"{who} {habit}: given the words before, it {', and '.join(findings)}."

    def quotations(self) -> list[str]:
        """Quote what it recited. This may be private, so it belongs in no export."""
        quotations = [
            f"It knows this line, which stands {copies:,} times in that text: {_quoted(line)}"
            for line, copies in self.recited_lines.items()
        ]
        longest = self.longest_recited.strip()
        if longest and longest not in self.recited_lines:
            size = counted(len(longest), "character")
            if "  " in longest:  # which the quotation shows as one space
                size += " with its white space"
            quotations.append(f"The longest passage has {size}: {_quoted(longest)}")
        return quotations


def overlap_sentence(form: str, share: float) -> str:
    """Put the share of held-out text that was trained on into the form, with its effect."""
    effect = ", which flatters it." if share >= FLATTERS_FROM else "."
    sentence = form.format(percent(share)) + effect
    return sentence[0].upper() + sentence[1:]


def percent(share: float) -> str:
    """Format a share, so that only none reads as 0% and only all as 100%."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.99 < share < 1:
        return "over 99%"
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def _quoted(passage: str) -> str:
    words = " ".join(passage.split())
    ellipsis = "..." if len(words) > SHOWN_CHARACTERS else ""
    return f'"{words[:SHOWN_CHARACTERS]}{ellipsis}"'


def _without_guesses(stored: dict[str, Any]) -> dict[str, Any]:
    """Keep what an earlier release measured. Samples that show nothing clear no model."""
    kept = stored | {"next_step": "", "checked_best": stored.get("sampled_is_best", True)}
    kept["base_recites"] = stored.get("base_recites") or None
    kept["seen_by_base"] = stored.get("seen_by_base") or None
    left_out = kept["left_out"] = dict(stored.get("left_out", {}))
    if stored.get("recited_share") == 0:
        kept["recited_share"] = None
        left_out["recitation"] = "an earlier release only sampled this model"
    if stored.get("initial_margin"):
        kept["initial_bits_per_byte"] = None
        left_out["initial"] = "an earlier release only estimated it"
    return kept
