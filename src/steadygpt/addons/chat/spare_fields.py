"""The fields of a row that are no part of its chat: telling a label from text to keep."""

import re
from collections.abc import Collection
from typing import Any

from steadygpt.data.settings import ignoring
from steadygpt.errors import UserError

# These say where a row came from, as long as they hold no prose. `text` may repeat the row.
LABEL_NAMES = re.compile(
    r"|(.*_)?id|idx|index|uuid|unnamed: \d+|__index_level_\d+__|source|dataset|category|language"
    r"|lang|license|url|model|text|parallel_tool_calls|score_(chosen|rejected)"
    r"|(chosen|rejected)[_-](score|rating|model)"
)
# Six words, a sentence, two lines, or a stretch of a script that has no spaces.
_PROSE = re.compile(
    r"(\S+\s+){5}\S|\s.*[^\W\d][.?!][\"'\u201d]?$|[\u3002\uff01\uff1f]|\n"
    r"|[\u0e00-\u10ff\u3040-\u9fff]{12}"
)
_LONGEST_LABEL = 2048  # a URL may be that long
_NO_WORDS = re.compile(r"\S*[\d_/:]\S*|.*\.[a-zA-Z]\w{1,6}|\W*")  # an id, a URL or a file's name
_FEWEST_SOURCES = 4


def refuse_text_in_source(label: str, rows: list[dict[str, Any]], ignored: Collection[str]) -> None:
    """Refuse a `source` that is the text to work on, where each is too short to show as prose.

    A label is shared by many rows, or is an id, a path or a URL.
    """
    sources = [str(row[name]) for row in rows for name in row if name.lower() == "source"]
    words = {each for each in sources if not _NO_WORDS.fullmatch(each)}
    is_varied = len(words) >= _FEWEST_SOURCES and len(words) > len(sources) * 2 / 3
    if is_varied and "source" not in map(str.lower, ignored):
        raise UserError(f"{label}: {no_place_for(['source'])}")


def holds_prose(value: Any) -> bool:
    """Whether a value, or anything in it, is text that is too long for a label."""
    if isinstance(value, dict | list):
        return any(map(holds_prose, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return False
    return len(value) > _LONGEST_LABEL or bool(_PROSE.search(value.strip()))


def no_place_for(names: list[str]) -> str:
    """Return the message that refuses these fields."""
    return (
        f"a chat has no place for {', '.join(repr(name[:40]) for name in names)}. Put any such "
        f"text into a message, or leave it out with {ignoring(*names)}"
    )
