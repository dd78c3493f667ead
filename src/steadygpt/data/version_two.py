"""How versions 1 and 2 of the reading rules differ from 3, so that their runs keep their tokens.

Besides what is here, they left copies of held-out text in training, cut off an unlike end, read a
table without the text field as plain text, let short rows pass, took a TSV for quoted whenever it
could be, and read only `.bin` files as tokens. Nothing here is to be improved.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from steadygpt.data.decoding import Note
from steadygpt.data.gutenberg import DROPPED
from steadygpt.data.named_parts import Division, NamedParts

_GUTENBERG = re.compile(r"^\*{3} ?(START|END) OF TH\w+ PROJECT GUTENBERG.*", re.IGNORECASE | re.M)
_VALIDATION = re.compile(r"(^|[\W_])val(id|idation)?[\W_\d]", re.IGNORECASE)


def of_tokens(division: Division) -> tuple[Division, list[Path]]:
    """With the files that are read. Only `val` in a token file's name gave a part."""
    files = [file for file in division.source.files if file.suffix.lower() == ".bin"]
    files = files or [file for file in division.source.files if file.name != "meta.pkl"]
    named: NamedParts = {file: "val" for file in files if _VALIDATION.search(file.name)}
    if division.validation_only or len(named) == len(files):
        named = {}
    return replace(division, named=named), files


def without_gutenberg(lines: Iterable[str], head: str, note: Note) -> Iterator[str]:
    """What lies between each start marker and its end marker."""
    first = _GUTENBERG.search(head)
    is_inside = not (first and first[1].upper() == "START")
    for line in lines:
        if marker := _GUTENBERG.match(line):
            is_inside = marker[1].upper() == "START"
            note(DROPPED)
        elif is_inside:
            yield line


def is_damaged(sample: bytes, found: str) -> bool:
    """It took each U+FFFD that was written in the file for a broken byte."""
    as_utf8 = sample.decode("utf-8", "replace")
    broken = as_utf8.count("\ufffd")
    valid = sum(not char.isascii() for char in as_utf8) - broken
    return valid >= broken / (20 if len("é".encode(found, "ignore")) == 1 else 1)
