"""Recognising tables, JSON under any name, and markup."""

import json
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from steadygpt.addons.chat.chat_rows import FORMS
from steadygpt.data.reading import records
from steadygpt.data.reading.decoding import Note, NotText, head_of
from steadygpt.data.reading.download import HTML
from steadygpt.data.reading.tables import chat_columns, find_table
from steadygpt.data.settings import Format, TextSettings
from steadygpt.errors import UserError

JSON = (".json", ".jsonl")
_NOTEBOOK = re.compile(r'\s*\{\s*"cells"\s*:')
_HEADER = re.compile(r'"?[\w.-]*"?(?:[,;\t|]"?[^\W\d][\w .-]{0,40}"?)+\n')  # short names, unspaced
# Also with what a download or a shard adds, as in `a.csv (1).gz` and `a.json-00000-of-00002`.
_SUFFIX = re.compile(r"\.(csv|tsv|html?|ipynb)(?: ?\(\d+\)|-\d+-of-\d+|\.(?:gz|gzip|zstd?))*$")
_JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(?:\.zstd)?(?:\.zst)?(?:\.gzip)?(?:\.gz)?$")


def suffix_of(file: Path) -> str:
    """The part of a file's name that changes how it is read."""
    match = _SUFFIX.search(name := file.name.lower()) or _JSON_SUFFIX.search(name)
    return f".{match[1]}".replace("ndjson", "jsonl") if match else ""


def recognize(file: TextIO, path: Path, label: str, settings: TextSettings, note: Note) -> Format:
    """A table or records are never taken for plain text, whatever their fields."""
    field, suffix, head = settings.text_field, suffix_of(path), head_of(file)
    if suffix == ".json":
        _require_records(file, label, settings)
    if suffix in JSON:
        return "jsonl"
    if suffix.startswith((".htm", ".ipynb")) or HTML.match(head[:999]) or _NOTEBOOK.match(head):
        note("read with its markup; to train on its text alone, convert it first")
        return "text"
    if head.lstrip().startswith(("{", "[")) and isinstance(first_json(file), dict | str):
        return "jsonl"
    if suffix in (".csv", ".tsv"):
        return "csv"
    if (has_header := _HEADER.match(head)) or field in head[:4096] or chat_columns(head):
        table, field = find_table(head, settings)
        is_first_line = settings.is_field_stated and head.startswith(f"{field}\n")
        is_clear = table.is_regular and (len(table.header) > 1 or is_first_line)
        if is_clear and (field in table.columns or has_header):
            return "csv"
    return "text"


def first_json(file: TextIO) -> Any:
    """If the text is JSON Lines of objects, or one array. Otherwise None."""
    is_array = head_of(file).lstrip(records.BLANK).startswith("[")
    with suppress(UserError):
        for _, record in list(islice(records.json_records(file, ""), 2)):
            return record if isinstance(record, dict) or is_array else None
    return None


def _require_records(file: TextIO, label: str, settings: TextSettings) -> None:
    """A `.json` file may be a folder's metadata, which is skipped."""
    is_array = head_of(file).lstrip(records.BLANK).startswith("[")
    try:
        for place, record in islice(records.json_records(file, label), 1):
            has_more = is_array or bool(file.readline(1).strip())
            may_infer_field = has_more and not settings.is_field_stated
            if isinstance(record, dict) and (may_infer_field or settings.takes_as_chat(record)):
                return
            records.text_of(place, record, settings.text_field)
    except UserError as error:
        file.seek(0)
        text = file.read(records.MAX_RECORD_CHARS)
        refusal = NotText(label, *_diagnose_json(text, error))
        keys = (settings.text_field, *(form[0] for form in FORMS))
        if is_array and any(f'"{key}"' in text for key in keys):
            raise UserError(str(refusal)) from None  # so a folder does not go on without its texts
        raise refusal from None


def _diagnose_json(text: str, error: UserError) -> tuple[str, str]:
    """The kind of file that it is, and the remedy."""
    cause = f"At {error}".rstrip(".")
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text.lstrip(records.BLANK))
    except (ValueError, RecursionError):
        is_whole = len(text) < records.MAX_RECORD_CHARS
        return "damaged JSON" if is_whole else "JSON over the limit", cause
    remedy = "Save the records as one array, or one a line, with nothing around them"
    if isinstance(error, records.NoSuchField):
        remedy += f". {cause}"
    return "JSON without text records", remedy if isinstance(value, dict) else cause
