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
# What an export may put before its JSON to make it a script, like `window.YTD.tweets.part0 = `.
JSON_IN_SCRIPT = re.compile(
    r'\A[\s\ufeff]*(?:(?:var|let|const) [\w$]+|[\w$]+(?:\.[\w$]+)+) *=\s*(?=\[\s*\]|[\[\s]*\{\s*")'
)
WITH_MARKUP = "read with its markup; to train on its text alone, convert it first"  # a notice
_CELL_EDGE = re.compile(r'[,;\t|\r\n"]')  # a delimiter, a line end or a quotation mark
_MARKUP_CHARS = 999  # at a file's start, in which a web page shows itself
_PARQUET_MAGIC = b"PAR1\x15"
_NOTEBOOK = re.compile(r'\s*\{\s*"cells"\s*:')  # how Jupyter's files begin: {"cells":
# A line of short names with no space after a delimiter, like `id,title,body`.
_HEADER = re.compile(r'"?[\w.-]*"?(?:[,;\t|]"?[^\W\d][\w .-]{0,40}"?)+\n')
# A suffix, also with what a download or a shard adds: `a.csv (1).gz`, `a.csv-00000-of-00002`.
_SUFFIX = re.compile(r"\.(csv|tsv|html?|ipynb)(?: ?\(\d+\)|-\d+-of-\d+|\.(?:gz|gzip|zstd?))*$")
# A suffix of JSON, also compressed, like `a.jsonl.zst`.
_JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(?:\.zstd)?(?:\.zst)?(?:\.gzip)?(?:\.gz)?$")


def suffix_of(file: Path) -> str:
    """Return the suffix that changes how a file is read, like `.csv`, or else an empty string."""
    name = file.name.lower()
    match = _SUFFIX.search(name) or _JSON_SUFFIX.search(name)
    if not match:
        return ""
    return ".jsonl" if match[1] == "ndjson" else f".{match[1]}"


def is_parquet(path: Path) -> bool:
    """Tell whether a file is Parquet, by its first bytes or by its name."""
    with path.open("rb") as file:
        has_magic = file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC
    return has_magic or path.suffix.lower() == ".parquet"


def recognize(file: TextIO, path: Path, label: str, settings: TextSettings, note: Note) -> Format:
    """Find out the format of a text file, from its name and its start.

    Any JSON gives "jsonl". JSON or a table is never taken for plain text, whatever its fields.
    """
    suffix = suffix_of(path)
    head = head_of(file)
    # Some exports wrap JSON in a script, like `var posts = [...]`. Such a file or a .json file may
    # hold only metadata, and then `require_records` raises `NotText`.
    # `reads_nested_text` is False only for runs of earlier releases, which did not unwrap scripts.
    if suffix == ".json" or (settings.reads_nested_text and _is_json_in_script(file, head)):
        from steadygpt.data.reading.records import require_records

        require_records(file, label, settings)
        return "jsonl"
    if suffix in JSON:
        return "jsonl"
    is_web_page = suffix.startswith(".htm") or HTML.match(head[:_MARKUP_CHARS])
    is_notebook = suffix == ".ipynb" or _NOTEBOOK.match(head)
    if is_web_page or is_notebook:
        note(WITH_MARKUP)
        return "text"
    if head.lstrip().startswith(("{", "[")):
        from steadygpt.data.reading.json_parsing import first_json

        if isinstance(first_json(file), dict | str):  # None if it only begins like JSON
            return "jsonl"
    if suffix in (".csv", ".tsv") or _is_table(head, settings):
        return "csv"
    return "text"


def _is_json_in_script(file: TextIO, head: str) -> bool:
    """Tell whether a file only assigns JSON to a variable, like `var posts = [...]`."""
    if not JSON_IN_SCRIPT.match(head):
        return False
    from steadygpt.data.reading.json_parsing import is_only_data

    return is_only_data(file)


def _is_table(head: str, settings: TextSettings) -> bool:
    """Tell whether a file with this start is a table, though its name does not say so."""
    looks_like_header = bool(_HEADER.match(head))  # a first line like `id,title,body`
    if not (looks_like_header or _may_name_a_column(head[:HEADER_CHARS], settings)):
        return False
    from steadygpt.data.reading.tables import find_table

    # `field` is the column that would be read: the text's, or the first of an example like a chat.
    table, field = find_table(head, settings)
    # Any text parses as one column. So one column counts only if the user has stated its name.
    is_stated_column = settings.is_field_stated and head.startswith(f"{field}\n")
    has_columns = len(table.header) > 1 or is_stated_column
    has_column_names = field in table.columns or looks_like_header
    # A table is regular if each row below the header has as many cells as the header.
    return table.is_regular and has_columns and has_column_names


def _may_name_a_column(start: str, settings: TextSettings) -> bool:
    """Tell whether a file's start mentions a column that would be read, like `text` or `prompt`.

    This quick test saves parsing most plain texts as tables. The name must fill a cell alone,
    unless the user has stated it with `data.text_field`.
    """
    if settings.is_field_stated and settings.text_field in start:
        return True
    cells = {cell.strip() for cell in _CELL_EDGE.split(normalize(start))}
    example_columns = first_fields_in(start)  # like `prompt` or `messages`
    return any(name in cells for name in [settings.text_field, *example_columns])
