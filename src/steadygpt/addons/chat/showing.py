"""How chats and pairs appear in the printed plan."""

import re
import textwrap
from typing import TYPE_CHECKING

from steadygpt.support.display import counted

if TYPE_CHECKING:
    from steadygpt.training.text.on_disk import TextOnDisk

_WIDTH = 76
_FIRST_LINES = 6  # that are shown of a long chat
_LAST_LINES = 12
_BEFORE_REJECTED = re.compile("(?=\nrejected:\n)")  # as `join_sides` writes it


def describe_chats(text: "TextOnDisk") -> list[str]:
    """Count the chats, and say so if they get the plain template."""
    card = text.card
    train = card.parts["train"]
    if not train.chats:
        return []
    chats = counted(train.chats, "pair" if train.pairs else "chat")
    uncut = " before cutting" if any(source.cut_chats for source in card.sources) else ""
    lines = [
        f"{chats} to train on, with {train.scored_tokens:,} scored tokens{uncut}, "
        f"and {card.parts['val'].chats:,} to validate on"
    ]
    if text.conventions.chat_template is not None:
        return lines
    if text.inherited.chat_template:
        return [*lines, "the chat template is the plain one (ChatML)"]
    return [*lines, "the model has no chat template, so it gets a plain one (ChatML)"]


def join_sides(sides: list[str]) -> str:
    """Return a chat's text as it is, and a pair's two under their names."""
    if len(sides) == 1:
        return sides[0]
    chosen, rejected = sides
    return f"chosen:\n{chosen}\nrejected:\n{rejected}"


def shortened(example: str) -> str:
    """Wrap an example's lines, and leave out the middle of each side that is long."""
    shown = []
    for side in _BEFORE_REJECTED.split(example, maxsplit=1):
        lines = []
        for line in side.splitlines():
            lines += textwrap.wrap(line, _WIDTH)
        if len(lines) > _FIRST_LINES + _LAST_LINES:
            lines[_FIRST_LINES:-_LAST_LINES] = ["..."]
        shown += lines
    return "\n".join([*shown, "(⟦ ⟧ marks what is scored; prepare --show N prints more)"])
