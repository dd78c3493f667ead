"""Parsing JSON Lines, or a JSON array, into records, within limits of size and depth."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

from steadygpt.data.reading.decoding import head_of
from steadygpt.data.reading.documents import Records
from steadygpt.data.reading.formats import HEADER_CHARS, JSON_IN_SCRIPT
from steadygpt.errors import UserError

MAX_RECORD_CHARS = 64 * 2**20
MAX_JSON_DEPTH = 100
BLANK = "\ufeff\x1a \t\n\xa0"  # what editors leave on a line that looks empty
_TOO_DEEP = f"the record is nested over the limit of {MAX_JSON_DEPTH} levels. Flatten it."


def lines_of(file: TextIO) -> Iterator[str]:
    """Yield a file's lines. One over the limit is cut just past it, so as not to fill memory."""
    # `iter` calls the lambda again and again, until that returns "" at the file's end.
    return iter(lambda: file.readline(MAX_RECORD_CHARS + 1), "")


def json_records(file: TextIO, label: str, allows_object_or_script: bool = False) -> Records:
    """Yield each record of a JSON Lines file or a JSON array, as (place for messages, record).

    `allows_object_or_script` adds two layouts: one object that spans many lines, and a script
    like `var posts = [...]`.
    """
    if allows_object_or_script and must_be_parsed_whole(head_of(file)):
        yield from _records_of_whole(file, label)
        return
    place = label  # what an error names
    has_seen_record = False
    try:
        for line_number, line in enumerate(lines_of(file), 1):
            line = line.lstrip("\ufeff \t")
            # A file that begins with a bracket is one array, so the rest of it is read at once.
            if line.startswith("[") and not has_seen_record:
                place = label  # an error in the array gives its own line
                blank_lines = "\n" * (line_number - 1)  # so that an error names the true line
                items = _parse(blank_lines + line + file.read(MAX_RECORD_CHARS + 1))
                for item_number, item in enumerate(items, 1):
                    yield f"{label}, record {item_number}", item
                continue
            place = f"{label}, line {line_number}"
            is_blank = not line.strip("\x1a \t\n\xa0")
            if not is_blank:
                yield place, _parse(line)
                has_seen_record = True
    except ValueError as error:  # from `_parse`
        raise UserError(f"{place}: {error}") from None


def must_be_parsed_whole(head: str) -> bool:
    """Tell whether a file begins like `var posts = [`, or with an object that spans lines."""
    first_line, line_end, _ = head.lstrip(BLANK).partition("\n")
    is_left_open = first_line.rstrip().endswith(("{", "[", ",")) and bool(line_end)
    return bool(JSON_IN_SCRIPT.match(head)) or (first_line.startswith("{") and is_left_open)


def _records_of_whole(file: TextIO, label: str) -> Records:
    """Parse the whole file as one JSON value. Yield an array's items, or else the value itself."""
    # Read past the limit, with room for a script's `var posts =`, so that `_parse` sees any excess.
    text = file.read(MAX_RECORD_CHARS + HEADER_CHARS)
    text = JSON_IN_SCRIPT.sub("", text, count=1)  # without that assignment
    try:
        value = _parse(text.lstrip("\ufeff").rstrip(f";{BLANK}"), is_whole_file=True)
    except ValueError as error:
        raise UserError(f"{label}: {error}") from None
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"{label}, record {number}", record


def is_only_data(file: TextIO) -> bool:
    """Tell whether a script like `var posts = [...]` holds nothing but that JSON.

    JSON that breaks off at the end counts too, since the file may be cut or longer than what is
    read.
    """
    text = JSON_IN_SCRIPT.sub("", file.read(MAX_RECORD_CHARS), count=1).rstrip(f";{BLANK}")
    file.seek(0)
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(text)
    except json.JSONDecodeError as error:
        # For a text that is cut inside a word, like `fals`, the error points at the word's start.
        chars_after_error = len(text) - error.pos
        is_at_end = chars_after_error < len("false")
        return is_at_end or error.msg.startswith("Unterminated string")
    except RecursionError:
        return False
    return end == len(text)


def _parse(text: str, is_whole_file: bool = False) -> Any:
    """Parse JSON, or raise a ValueError with a remedy if it is damaged, too long or too deep.

    `is_whole_file` only changes the remedy's wording.
    """
    if len(text) > MAX_RECORD_CHARS:
        raise ValueError(
            f"the record is over the limit of {MAX_RECORD_CHARS:,} characters. "
            "Write smaller records, one a line, or give plain text, which has no limit."
        )
    try:
        # DOS ends a file with \x1a.
        record = json.loads(text.rstrip().rstrip("\x1a"), strict=False)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        remedy = "Each line must be one whole JSON object: fix or remove this one."
        if text.lstrip().startswith("["):
            remedy = "The array is damaged: fix it."
        elif is_whole_file:
            remedy = "Fix it, or write each object on one line."
        raise ValueError(
            f"not valid JSON ({error.msg}, {line}column {error.colno}). {remedy}"
        ) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    # A record with few brackets cannot be deep, so nearly all records skip the slower check.
    bracket_count = text.count("{") + text.count("[")
    if bracket_count > MAX_JSON_DEPTH and _is_too_deep(record):
        raise ValueError(_TOO_DEEP)
    return record


def _is_too_deep(record: Any) -> bool:
    """Tell whether a record has an object or a list below `MAX_JSON_DEPTH` levels."""
    level = [record]
    for _ in range(MAX_JSON_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                next_level += value.values()
            elif isinstance(value, list):
                next_level += value
        level = next_level
    return any(isinstance(value, dict | list) for value in level)


def begins_an_array(file: TextIO) -> bool:
    return head_of(file).lstrip(BLANK).startswith("[")


def first_json(file: TextIO) -> Any:
    """Return the first record if the text is JSON Lines of objects or one array, or else None."""
    is_array = begins_an_array(file)
    try:
        # The second is parsed too, since plain text may begin with one line of JSON.
        first_two = [record for _, record in islice(json_records(file, ""), 2)]
    except UserError:
        return None
    if first_two and (is_array or isinstance(first_two[0], dict)):
        return first_two[0]
    return None


def leading_value(text: str) -> Any:
    """Parse the JSON value with which a text begins, whatever follows it.

    Raise ValueError if it is damaged, and RecursionError if it is too deep for Python.
    """
    start = JSON_IN_SCRIPT.sub("", text, count=1).lstrip(BLANK)
    value, _ = json.JSONDecoder(strict=False).raw_decode(start)
    return value
