"""The fields of a row that are no part of its chat: telling a label from text to keep.

A label, like an id or a dataset's name, may be dropped silently. Any other spare field is refused,
since its text would be lost.
"""

import re
from collections.abc import Collection
from typing import Any

from steadygpt.data.settings import ignoring
from steadygpt.errors import UserError

# Names of fields that say where a row came from, like "id", "source" or "chosen_score". A column
# without a name is one too. They count as labels only while they hold no prose, and `text` only if
# it repeats the row.
LABEL_NAMES = re.compile(
    r"|(.*_)?id|idx|index|uuid|unnamed: \d+|__index_level_\d+__|source|dataset|category|language"
    r"|lang|license|url|model|text|parallel_tool_calls|score_(chosen|rejected)"
    r"|(chosen|rejected)[_-](score|rating|model)"
)
_PROSE = re.compile(
    r"(\S+\s+){5}\S"  # six words
    r"|\s.*[^\W\d][.?!][\"'\u201d]?$"  # a sentence, like "It rains."
    r"|[\u3002\uff01\uff1f]"  # the end of a Chinese or Japanese sentence
    r"|\n"  # two lines
    r"|[\u0e00-\u10ff\u3040-\u9fff]{12}"  # twelve characters of a script that has no spaces
)
_LONGEST_LABEL_CHARS = 2048  # a URL may be that long
# An id, a URL or a file's name, like "wiki_17" or "My notes.txt", or mere punctuation.
_LABEL_LIKE = re.compile(r"\S*[\d_/:]\S*|.*\.[a-zA-Z]\w{1,6}|\W*")
_FEWEST_SOURCES = 4  # with fewer distinct values, nothing shows that they are no labels


def refuse_text_in_source(label: str, rows: list[dict[str, Any]], ignored: Collection[str]) -> None:
    """Refuse rows whose field `source` holds text to work on, like a phrase to translate.

    Usually `source` says where a row came from, and is dropped. Such values repeat over many rows,
    or are ids, paths or URLs. So if most rows have different words there, the field is real text.
    `label` is the file's name in the error.
    """
    if "source" in map(str.lower, ignored):
        return
    values = []
    for row in rows:
        values += [str(value) for name, value in row.items() if name.lower() == "source"]
    distinct_texts = {value for value in values if not _LABEL_LIKE.fullmatch(value)}
    are_mostly_distinct = len(distinct_texts) > len(values) * 2 / 3
    if len(distinct_texts) >= _FEWEST_SOURCES and are_mostly_distinct:
        raise UserError(f"{label}: {no_place_for(['source'])}")


def holds_prose(value: Any) -> bool:
    """Tell whether a value, or anything in it, is prose or is too long for an id or a URL."""
    if isinstance(value, dict):
        return any(map(holds_prose, value.values()))
    if isinstance(value, list):
        return any(map(holds_prose, value))
    if not isinstance(value, str):
        return False
    return len(value) > _LONGEST_LABEL_CHARS or bool(_PROSE.search(value.strip()))


def no_place_for(names: list[str]) -> str:
    """Return the message that refuses these fields."""
    quoted_names = ", ".join(repr(name[:40]) for name in names)
    return (
        f"a chat has no place for {quoted_names}. Put any such "
        f"text into a message, or leave it out with {ignoring(*names)}"
    )
