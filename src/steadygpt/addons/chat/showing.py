"""How chats and preference pairs appear in what `fit` prints before it trains."""

import re
import textwrap
from typing import TYPE_CHECKING

from steadygpt.support.display import counted

if TYPE_CHECKING:
    from steadygpt.training.text.on_disk import TextOnDisk

_WIDTH = 76  # in characters
# Of a long chat, only so many lines from its start and from its end are shown.
_FIRST_LINES = 6
_LAST_LINES = 12
# The place before the heading "rejected:", which `join_sides` writes between a pair's sides.
_BEFORE_REJECTED = re.compile("(?=\nrejected:\n)")


def describe_chats(text: "TextOnDisk") -> list[str]:
    """Return the lines that `fit` prints on the chats: their counts, and any use of ChatML."""
    card = text.card  # the corpus's statistics
    train = card.parts["train"]
    if not train.chats:
        return []
    chats = counted(train.chats, "pair" if train.pairs else "chat")
    has_cuts = any(source.cut_chats for source in card.sources)
    qualifier = " before cutting" if has_cuts else ""
    lines = [
        f"{chats} to train on, with {train.scored_tokens:,} scored tokens{qualifier}, "
        f"and {card.parts['val'].chats:,} to validate on"
    ]
    if text.conventions.chat_template is not None:  # the model's own, or a file of the user's
        return lines
    if text.inherited.chat_template:  # the model has its own, which the user has replaced
        return [*lines, "the chat template is the plain one (ChatML)"]
    return [*lines, "the model has no chat template, so it gets a plain one (ChatML)"]


def join_sides(sides: list[str]) -> str:
    """Return a chat's one text as it is, or a pair's two texts, each under a heading."""
    if len(sides) == 1:
        return sides[0]
    chosen, rejected = sides
    return f"chosen:\n{chosen}\nrejected:\n{rejected}"


def shortened(example: str) -> str:
    """Wrap and shorten a chat for printing. A pair's chosen and rejected are cut separately."""
    shown = []
    for side in _BEFORE_REJECTED.split(example, maxsplit=1):
        lines = []
        for line in side.splitlines():
            lines += textwrap.wrap(line, _WIDTH)
        if len(lines) > _FIRST_LINES + _LAST_LINES:
            lines[_FIRST_LINES:-_LAST_LINES] = ["..."]
        shown += lines
    return "\n".join([*shown, "(⟦ ⟧ marks what is scored; prepare --show N prints more)"])
