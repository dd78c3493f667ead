"""Showing training windows as text, with what is scored between ⟦ and ⟧.

A *window* is one sequence that the model is given. A token is *scored* if it counts in the loss.
"""

from itertools import groupby

from steadygpt.data.corpus import Corpus
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.training.text.datasets import ScoringWindows


def preview(corpus: Corpus, windows: ScoringWindows, number: int) -> str:
    """Return one window as text, as the model is given it."""
    ((inputs, targets),) = windows.__getitems__([number])  # as a batch, which has no padding
    # A preference pair has two sides, the chosen and the rejected answer. Anything else has one.
    input_rows = inputs.view(windows.sides, -1).tolist()  # (sides, time)
    target_rows = targets.view(windows.sides, -1).tolist()
    sides = [
        _with_scored_marked(corpus.tokenizer, input_row, target_row)
        for input_row, target_row in zip(input_rows, target_rows, strict=True)
    ]
    # The add-on that reads examples, like chats, knows how to show their sides together.
    kind = corpus.example_kind
    return kind.join_sides(sides) if kind else sides[0]


def _with_scored_marked(tokenizer: Tokenizer, inputs: list[int], targets: list[int]) -> str:
    """Decode a sequence up to its last scored token, with each scored stretch between ⟦ and ⟧.

    A negative target is not scored.
    """
    scored_places = [place for place, target in enumerate(targets) if target >= 0]
    end = scored_places[-1] + 1 if scored_places else 0

    # The targets are the inputs shifted by one: the text "a b c" has inputs "a b", targets "b c".
    # So the text is the inputs plus the last target, and its first token is never scored.
    last_target = targets[end - 1 : end]  # empty if nothing is scored
    tokens = [*inputs[:end], *last_target]
    are_scored = [False, *(target >= 0 for target in targets[:end])]

    pieces = []
    flagged_tokens = zip(tokens, are_scored, strict=True)
    for is_scored, group in groupby(flagged_tokens, key=lambda flagged: flagged[1]):
        text = tokenizer.decode(token for token, _ in group)
        pieces.append(f"⟦{text}⟧" if is_scored else text)
    return "".join(pieces)
