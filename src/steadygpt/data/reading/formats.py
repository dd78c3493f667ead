"""Recognising tables, JSON under any name, and markup."""

import re
from pathlib import Path
from typing import TextIO

from steadygpt.data.reading.decoding import Note, head_of, normalize
from steadygpt.data.reading.sources import HTML
from steadygpt.data.settings import Format, TextSettings
from steadygpt.seams.shipped_examples import first_fields_in

HEADER_CHARS = 4096  # at a file's start, in which a column's name is looked for
JSON = (".json", ".jsonl")
_CELL_EDGE = re.compile(r'[,;\t|\r\n"]')  # a delimiter, a line end or a quotation mark
_NOTEBOOK = re.compile(r'\s*\{\s*"cells"\s*:')
_HEADER = re.compile(r'"?[\w.-]*"?(?:[,;\t|]"?[^\W\d][\w .-]{0,40}"?)+\n')  # short names, unspaced
# Also with what a download or a shard adds, as in `a.csv (1).gz` and `a.json-00000-of-00002`.
_SUFFIX = re.compile(r"\.(csv|tsv|html?|ipynb)(?: ?\(\d+\)|-\d+-of-\d+|\.(?:gz|gzip|zstd?))*$")
_JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(?:\.zstd)?(?:\.zst)?(?:\.gzip)?(?:\.gz)?$")


def suffix_of(file: Path) -> str:
    """The part of a file's name that changes how it is read."""
    match = _SUFFIX.search(name := file.name.lower()) or _JSON_SUFFIX.search(name)
    return f".{match[1]}".replace("ndjson", "jsonl") if match else ""


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"


def recognize(file: TextIO, path: Path, label: str, settings: TextSettings, note: Note) -> Format:
    """Find out the format of a text file, from its name and its start.

    A table or records are never taken for plain text, whatever their fields.
    """
    suffix = suffix_of(path)
    head = head_of(file)
    if suffix == ".json":
        from steadygpt.data.reading.records import require_records

        require_records(file, label, settings)
    if suffix in JSON:
        return "jsonl"
    if suffix.startswith((".htm", ".ipynb")) or HTML.match(head[:999]) or _NOTEBOOK.match(head):
        note("read with its markup; to train on its text alone, convert it first")
        return "text"
    if head.lstrip().startswith(("{", "[")):
        from steadygpt.data.reading.records import first_json

        if isinstance(first_json(file), dict | str):
            return "jsonl"
    if suffix in (".csv", ".tsv") or _is_table(head, settings):
        return "csv"
    return "text"


def _is_table(head: str, settings: TextSettings) -> bool:
    """Tell whether a file with this start is a table, though its name does not say so."""
    has_header = bool(_HEADER.match(head))
    if not (has_header or _may_name_a_column(head[:HEADER_CHARS], settings)):
        return False
    from steadygpt.data.reading.tables import find_table

    table, field = find_table(head, settings)
    is_first_line = settings.is_field_stated and head.startswith(f"{field}\n")
    is_clear = table.is_regular and (len(table.header) > 1 or is_first_line)
    return is_clear and (field in table.columns or has_header)


def _may_name_a_column(start: str, settings: TextSettings) -> bool:
    """Tell whether the name of a column that we read stands alone, and not inside a sentence."""
    if settings.is_field_stated and settings.text_field in start:
        return True
    cells = {cell.strip() for cell in _CELL_EDGE.split(normalize(start))}
    return not cells.isdisjoint([settings.text_field, *first_fields_in(start)])
