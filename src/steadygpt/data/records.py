"""Records in JSON, CSV and Parquet files. Each reader yields them with their place in the file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from steadygpt.data.decoding import Note, NotText, normalize
from steadygpt.errors import UserError

Records = Iterator[tuple[str, Any]]

MAX_RECORD_CHARS = 64 * 2**20
MAX_JSON_DEPTH = 100
_TOO_LONG = (
    "the record is over the limit of {:,} characters. "
    "Write smaller records, one a line, or give plain text, which has no limit."
)


def text_of(record: Any, field: str) -> str | None:
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise ValueError(f'this is not an object. Write each line as {{"{field}": "..."}}.')
    if field not in record:
        raise ValueError(no_such_field(field, record))
    if not isinstance(record[field], str | None):
        kind = type(record[field]).__name__
        raise ValueError(f"{field!r} holds a {kind}, not text. Check data.text_field.")
    return record[field]


def no_such_field(field: str, fields: Iterable[str]) -> str:
    names = ", ".join(repr(name[:40]) for name in list(fields)[:12]) or "none"
    return f"there is no field {field!r} (found: {names}). Name the text's with --data.text_field."


def _lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_RECORD_CHARS + 1), "")


# JSON


def json_records(file: TextIO, label: str) -> Records:
    """One for each line, or for each item of one array, which is read whole."""
    place, is_first = label, True
    try:
        for number, line in enumerate(_lines(file), 1):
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
        raise ValueError(_TOO_LONG.format(MAX_RECORD_CHARS))
    too_deep = f"the record is nested over the limit of {MAX_JSON_DEPTH} levels. Flatten it."
    try:
        record = json.loads(line.rstrip().rstrip("\x1a"), strict=False)
    except json.JSONDecodeError as error:
        row = f"line {error.lineno}, " if "\n" in line.strip() else ""
        remedy = "Each line must be one whole JSON object: mend or remove this one."
        remedy = "The array is damaged: mend it." if line.lstrip().startswith("[") else remedy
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
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def first_json_record(file: TextIO) -> Any:
    """If the text is JSON Lines of objects, or one array. Otherwise None."""
    with suppress(UserError):
        for place, record in list(islice(json_records(file, ""), 2)):
            return record if isinstance(record, dict) or "record" in place else None
    return None


def not_records(file: TextIO, label: str, error: Exception) -> NotText:
    """For a `.json` file whose first record fails. It may be a folder's metadata."""
    text, kind = file.read(MAX_RECORD_CHARS).lstrip("\ufeff"), "JSON without text records"
    try:
        json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        kind = "damaged JSON" if len(text) < MAX_RECORD_CHARS else "JSON that is over the limit"
    return NotText(label, kind, f"At {error}".rstrip("."))


# CSV and TSV

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for one column, in which the others are text
_ROWS_TO_LOOK_AT = 30


@dataclass(frozen=True)
class Table:
    delimiter: str
    header: list[str]  # as it stands in the file
    is_regular: bool  # the rows below it have as many cells

    @property
    def columns(self) -> list[str]:
        return [normalize(cell).strip() for cell in self.header]


def find_table(head: str, field: str, delimiters: str = _DELIMITERS) -> Table:
    """The header is the first row that has the field, or else the first of the widest."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    tables = []
    for delimiter in delimiters + _NO_DELIMITER:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        rows = list(islice(filter(_has_text, reader), _ROWS_TO_LOOK_AT))
        rows = rows[:-1] if rows[2:] else rows  # the last may be cut
        for number, row in enumerate(rows):
            below = [len(each) == len(row) for each in rows[number + 1 :]]
            table = Table(delimiter, row, bool(below) and all(below))
            if len(row) > 1 or delimiter == _NO_DELIMITER:
                filled, has_field = sum(map(bool, table.columns)), field in table.columns
                rank = (-number, filled) if has_field else (filled * (1 + sum(below)), -number)
                tables.append((has_field, rank, table))
    return max(tables, key=lambda each: each[:2], default=(0, 0, Table(",", [], False)))[2]


def _has_text(row: list[str]) -> bool:
    return bool("".join(row).strip("\x1a\ufeff \t\n\xa0"))


def table_records(file: TextIO, label: str, table: Table, note: Note) -> Records:
    options: dict[str, Any] = {"delimiter": table.delimiter, "strict": True}
    if table.delimiter == "\t" and not _parses(file, options):
        options["quoting"] = csv.QUOTE_NONE  # as programs write TSV, unlike spreadsheets
        note("its quotation marks are read as text, since they do not enclose cells")
    columns, line = table.columns, 1
    for line_text in _lines(file):  # any title, and the header
        cells = next(csv.reader([line_text], delimiter=table.delimiter, skipinitialspace=True), [])
        line += 1
        if [normalize(cell).strip() for cell in cells] == columns:
            break
    else:
        raise UserError(f"{label}: a column's name holds a line end. Take that out.")
    is_spaced = line_text.count(f"{table.delimiter} ") >= len(columns) - 1 > 0
    reader, first = csv.reader(_lines(file), skipinitialspace=is_spaced, **options), line
    try:
        for row in reader:
            if _has_text(row[len(columns) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(columns)}")
            if _has_text(row) and not (len(row) > 1 and _is_header(row, columns)):
                if len(row) < len(columns):
                    note("some rows have fewer cells than the header, and the rest count as empty")
                    row += [""] * len(columns)
                yield f"{label}, line {line}", dict(zip(columns, row, strict=False))
            line = first + reader.line_num
    except csv.Error as error:
        if "field larger" in str(error):
            raise UserError(f"{label}, line {line}: {_TOO_LONG.format(MAX_RECORD_CHARS)}") from None
        raise UserError(
            f"{label}, line {line}: the row is damaged ({error}). Put quotation marks around a "
            "cell that holds the delimiter, and double those inside it. To read the file as plain "
            "text, set data.format to text."
        ) from None


def _is_header(row: list[str], columns: list[str]) -> bool:
    """Joining files repeats it."""
    return row[-1].strip() == columns[-1] and [normalize(c).strip() for c in row] == columns


def _parses(file: TextIO, options: dict[str, Any]) -> bool:
    try:
        return all(True for _ in csv.reader(_lines(file), **options))
    except csv.Error:
        return False
    finally:
        file.seek(0)


# Parquet


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"


def parquet_records(path: Path, label: str, field: str) -> Records:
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
            if field not in table.schema_arrow.names:
                raise UserError(f"{label}: {no_such_field(field, table.schema_arrow.names)}")
            batches = table.iter_batches(batch_size=256, columns=[field])
            for number, record in enumerate((r for b in batches for r in b.to_pylist()), 1):
                yield f"{label}, row {number}", record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"{label} is damaged or is not Parquet ({cause}). Fetch it again."
            ) from None
