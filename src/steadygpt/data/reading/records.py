"""The texts of the records in JSON and Parquet files."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from steadygpt.data.reading.decoding import Note, NotText, head_of
from steadygpt.data.reading.documents import Records
from steadygpt.data.settings import SPLIT_COLUMN, TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import FORMS, FORMS_IN_WORDS, has_form

MAX_RECORD_CHARS = 64 * 2**20
MAX_JSON_DEPTH = 100
BLANK = "\ufeff\x1a \t\n\xa0"  # what editors leave on a line that looks empty
SAMPLED_RECORDS = 100  # in which the field with the text is looked for
# Two words in a row, or a stretch of a script that has no spaces.
PROSE = re.compile(r"[^\W\d]\W{0,3}\s\W{0,3}[^\W\d]{2}|[\u0e00-\u10ff\u3040-\u9fff]{8}")
COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*(?: [\w-]+){0,2}(?<!\.)")
_AS_IT_IS = "To train on the file as it stands, set data.format to text"
_LETTER = re.compile(r"[^\W\d_]")
_PROMPT_FIELDS = {"prompt", "instruction", "question", "conversations"}


class NoSuchField(UserError):
    """A record lacks the field that should hold its text."""


def with_text_field(
    found: Records, label: str, settings: TextSettings, note: Note
) -> tuple[Records, TextSettings]:
    """Records without the default field give their one field of text, if they have one."""
    if settings.is_field_stated:
        return found, settings
    first = list(islice(found, SAMPLED_RECORDS))
    rows = [record for _, record in first if isinstance(record, dict)]
    are_known = (settings.text_field in row or settings.takes_as_example(row) for row in rows)
    if rows and not any(are_known):
        field = _only_text_field(rows, label, settings.text_field)
        others = ", ".join(repr(name[:40]) for name in rows[0] if name != field) or "no other"
        note(f"read from its one field of text, {field!r} (left out: {others})")
        settings = replace(settings, text_field=field)
    return chain(first, found), settings


def _only_text_field(rows: list[dict[str, Any]], label: str, default: str) -> str:
    """Beside a field with sentences, those of single words are taken for ids and labels."""
    names = list(dict.fromkeys(name for row in rows for name in row))

    def holding(pattern: re.Pattern[str]) -> list[str]:
        def holds(value: Any) -> bool:
            return isinstance(value, str | list | dict) and bool(pattern.search(str(value)))

        return [name for name in names if any(holds(row.get(name)) for row in rows)]

    texts = [name for name in names if name.lower() == default]
    texts = texts or holding(PROSE) or holding(_LETTER)
    remedy = f"{no_such_field(default, names)} {_AS_IT_IS}"
    if not texts:
        raise NotText(label, "a table without words", f"In it {remedy}")
    is_string = all(isinstance(row.get(texts[0]), str | None) for row in rows)
    has_prompt = len(names) > 1 and _PROMPT_FIELDS & {name.lower() for name in names}
    # In a table without a header, the first row has been taken for one.
    is_named = COLUMN_NAME.fullmatch(texts[0]) and not any(name.isdigit() for name in names)
    if len(texts) > 1 or has_prompt or not (is_string and is_named):
        raise UserError(f"{label}: {remedy}.")
    return texts[0]


def text_of(place: str, record: Any, field: str) -> str:
    if not isinstance(record, dict | str):
        raise UserError(f'{place}: this is not an object. Write each as {{"{field}": "..."}}.')
    if isinstance(record, dict) and field not in record:
        raise NoSuchField(f"{place}: {no_such_field(field, record)}")
    text = record[field] if isinstance(record, dict) else record
    if not isinstance(text, str | None):
        kind = type(text).__name__
        raise UserError(f"{place}: {field!r} holds a {kind}, not text. Check data.text_field.")
    return text or ""  # a null is an empty document, which is counted and dropped


def no_such_field(field: str, fields: Iterable[str]) -> str:
    names = ", ".join(repr(name[:40]) for name in list(fields)[:12]) or "none"
    message = (
        f"there is no field {field!r} (found: {names}). Name the text's with --data.text_field."
    )
    if any(name.lower() in _PROMPT_FIELDS for name in fields):
        message += f" {FORMS_IN_WORDS}"
    return message


def lines_of(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_RECORD_CHARS + 1), "")


def json_records(file: TextIO, label: str) -> Records:
    """One for each line, or for each item of one array, which is read whole."""
    place, is_first = label, True
    try:
        for number, line in enumerate(lines_of(file), 1):
            line, place = line.lstrip("\ufeff \t"), f"{label}, line {number}"
            if is_first and line.startswith("["):
                place = label
                items = _parse("\n" * (number - 1) + line + file.read(MAX_RECORD_CHARS + 1))
                yield from ((f"{label}, record {n}", item) for n, item in enumerate(items, 1))
            elif line.strip("\x1a \t\n\xa0"):
                yield place, _parse(line)
                is_first = False
    except ValueError as error:
        raise UserError(f"{place}: {error}") from None


def _parse(line: str) -> Any:
    if len(line) > MAX_RECORD_CHARS:
        raise ValueError(
            f"the record is over the limit of {MAX_RECORD_CHARS:,} characters. "
            "Write smaller records, one a line, or give plain text, which has no limit."
        )
    too_deep = f"the record is nested over the limit of {MAX_JSON_DEPTH} levels. Flatten it."
    try:
        record = json.loads(line.rstrip().rstrip("\x1a"), strict=False)
    except json.JSONDecodeError as error:
        row = f"line {error.lineno}, " if "\n" in line.strip() else ""
        remedy = "Each line must be one whole JSON object: fix or remove this one."
        if line.lstrip().startswith("["):
            remedy = "The array is damaged: fix it."
        raise ValueError(
            f"not valid JSON ({error.msg}, {row}column {error.colno}). {remedy}"
        ) from None
    except RecursionError:
        raise ValueError(too_deep) from None
    if line.count("{") + line.count("[") > MAX_JSON_DEPTH:
        level = [record]
        for _ in range(MAX_JSON_DEPTH):
            level = [child for value in level for child in _children(value)]
        if any(isinstance(value, dict | list) for value in level):
            raise ValueError(too_deep)
    return record


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def first_json(file: TextIO) -> Any:
    """If the text is JSON Lines of objects, or one array. Otherwise None."""
    is_array = head_of(file).lstrip(BLANK).startswith("[")
    with suppress(UserError):
        for _, record in list(islice(json_records(file, ""), 2)):
            return record if isinstance(record, dict) or is_array else None
    return None


def require_records(file: TextIO, label: str, settings: TextSettings) -> None:
    """A `.json` file may be a folder's metadata, which is skipped."""
    is_array = head_of(file).lstrip(BLANK).startswith("[")
    try:
        for place, record in islice(json_records(file, label), 1):
            has_more = is_array or bool(file.readline(1).strip())
            may_infer_field = has_more and not settings.is_field_stated
            if isinstance(record, dict) and (may_infer_field or settings.takes_as_example(record)):
                return
            text_of(place, record, settings.text_field)
    except UserError as error:
        file.seek(0)
        text = file.read(MAX_RECORD_CHARS)
        refusal = NotText(label, *_diagnose_json(text, error))
        keys = (settings.text_field, *(form[0] for form in FORMS))
        if is_array and any(f'"{key}"' in text for key in keys):
            raise UserError(str(refusal)) from None  # so a folder does not go on without its texts
        raise refusal from None


def _diagnose_json(text: str, error: UserError) -> tuple[str, str]:
    """The kind of file that it is, and the remedy."""
    cause = f"At {error}".rstrip(".")
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text.lstrip(BLANK))
    except (ValueError, RecursionError):
        is_whole = len(text) < MAX_RECORD_CHARS
        return "damaged JSON" if is_whole else "JSON over the limit", cause
    remedy = "Save the records as one array, or one a line, with nothing around them"
    if isinstance(error, NoSuchField):
        remedy += f". {cause}"
    return "JSON without text records", remedy if isinstance(value, dict) else cause


def parquet_records(path: Path, label: str, settings: TextSettings) -> Records:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{label} is Parquet. To read it, run: pip install pyarrow") from None
    with path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            names, field = table.schema_arrow.names, settings.text_field
            columns = names
            if field in names and not has_form(names, settings.example_forms):
                columns = [name for name in names if name == field or name.lower() == SPLIT_COLUMN]
            if (
                field not in names
                and settings.is_field_stated
                and not settings.takes_as_example(names)
            ):
                raise UserError(f"{label}: {no_such_field(field, names)}")
            batches = table.iter_batches(batch_size=256, columns=columns)
            for number, record in enumerate((r for b in batches for r in b.to_pylist()), 1):
                yield f"{label}, row {number}", record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"{label} is damaged or is not Parquet ({cause}). Fetch it again."
            ) from None
