"""CSV and TSV, as spreadsheets and programs save them."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from steadygpt.data.reading.decoding import Note, normalize
from steadygpt.data.reading.documents import Records
from steadygpt.data.reading.formats import HEADER_CHARS
from steadygpt.data.reading.records import (
    BLANK,
    MAX_RECORD_CHARS,
    PROSE,
    lines_of,
    no_such_field,
)
from steadygpt.data.settings import TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import WHOLE_EXAMPLES, first_fields_in

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for one column, in which the others are text
_ROWS_TO_LOOK_AT = 30
_QUOTED_CELL = re.compile(r'[^"]*|"[^"]*(?:""[^"]*)*"')  # as a writer that quotes leaves it


@dataclass(frozen=True)
class Table:
    delimiter: str
    header: list[str]  # as it stands in the file
    is_regular: bool  # the rows below it have as many cells

    @property
    def columns(self) -> list[str]:
        return _names(self.header)


def _names(row: list[str]) -> list[str]:
    return [normalize(cell).strip() for cell in row]


def find_table(
    head: str, settings: TextSettings, delimiters: str = DELIMITERS
) -> tuple[Table, str]:
    """Return the table, and the column that shows its header: the text's, or an example's."""
    for field in dict.fromkeys(first_fields_in(head[:HEADER_CHARS])):
        if field.lower() not in WHOLE_EXAMPLES or "role" in head or "from" in head:
            table = _table_with(head, field, delimiters)
            if field in table.columns and settings.takes_as_example(table.columns):
                return table, field
    return _table_with(head, settings.text_field, delimiters), settings.text_field


def _table_with(head: str, field: str, delimiters: str) -> Table:
    """By the delimiter that gives a header with the field, or else the most regular columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    tables = [((False, 0.0, 0), Table(",", [], False))]
    for delimiter in delimiters + _NO_DELIMITER:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        rows = list(islice(filter(_has_text, reader), _ROWS_TO_LOOK_AT))
        if not rows:
            continue
        if len(rows) > 2:
            rows.pop()  # it may be cut
        number = _header_among(rows, field)
        header = rows[number]
        if len(header) > 1 or delimiter == _NO_DELIMITER:
            below = [len(row) == len(header) for row in rows[number + 1 :]]
            table = Table(delimiter, header, bool(below) and all(below))
            regularity = (1 + sum(below)) / (1 + len(below)) if len(header) > 1 else 0.5
            has_field = field in table.columns
            tables.append(((has_field, regularity, number if has_field else len(header)), table))
    return max(tables, key=lambda each: each[0])[1]


def _header_among(rows: list[list[str]], field: str) -> int:
    """A title fills fewer cells than the header, whose first may be empty, as pandas leaves it."""
    filled = [sum(bool(cell.strip()) for cell in ["first", *row[1:]]) for row in rows]
    usual = sorted(filled)[(len(filled) - 1) // 2]
    naming = [n for n, row in enumerate(rows) if field in _names(row)]
    if max(filled) == 1:
        return next((n for n in naming if n < 4), 0)
    first_full = next(n for n, count in enumerate(filled) if count >= max(2, usual))
    return next((n for n in naming if n <= first_full and filled[n] > 1), first_full)


def _has_text(row: list[str]) -> bool:
    return bool("".join(row).strip(BLANK))


def table_records(
    file: TextIO, label: str, table: Table, field: str, settings: TextSettings, note: Note
) -> Records:
    if field not in table.columns and (settings.is_field_stated or not table.columns):
        raise UserError(f"{label}: {no_such_field(field, table.columns)}")
    for name in [field] if field in table.columns else filter(None, table.columns):
        if table.columns.count(name) > 1:
            raise UserError(f"{label}: two columns are called {name!r}. Rename one.")
    options: dict[str, Any] = {"delimiter": table.delimiter, "strict": True}
    if table.delimiter == "\t" and (
        _has_bare_quotes(file, len(table.header)) or not parses(file, options)
    ):
        options["quoting"] = csv.QUOTE_NONE  # as programs write TSV, unlike spreadsheets
        note("its quotation marks are read as text, since they do not enclose cells")
    columns, line = table.columns, 1
    for line_text in lines_of(file):  # any title, and the header
        cells = next(csv.reader([line_text], delimiter=table.delimiter, skipinitialspace=True), [])
        line += 1
        if _names(cells) == columns:
            break
    else:
        raise UserError(
            f"{label}: a cell of its first row holds a line end. That row must name the columns, "
            "like `label,text`, each on one line."
        )
    is_spaced = line_text.count(f"{table.delimiter} ") >= len(columns) - 1 > 0
    reader, first = csv.reader(lines_of(file), skipinitialspace=is_spaced, **options), line
    try:
        for row in reader:
            if _has_text(row[len(columns) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(columns)}")
            if _has_text(row) and not (len(row) > 1 and is_header(row, columns)):
                if len(row) < len(columns):
                    # Words in a row that stops before its text are the rest of the row above.
                    if field not in columns[: len(row)] and PROSE.search(row[0]):
                        raise csv.Error(f"it has {len(row)} of the header's {len(columns)} cells")
                    row += [""] * len(columns)
                yield f"{label}, line {line}", dict(zip(columns, row, strict=False))
            line = first + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{label}, line {line}: the row is damaged ({error}). Put quotation marks around a "
            "cell that holds the delimiter or a line end, and double those inside it. To read the "
            "file as plain text, set data.format to text."
        ) from None


def is_header(row: list[str], columns: list[str]) -> bool:
    """Joining files repeats it."""
    return row[-1].strip() == columns[-1] and _names(row) == columns


def _has_bare_quotes(file: TextIO, columns: int) -> bool:
    """Whether some quotation marks enclose no cell, and all such are in lines that are whole rows.

    A quoted cell with a line end in it leaves such marks too, but in parts of a row.
    """
    widths = {
        line.count("\t") + 1
        for line in lines_of(file)
        if '"' in line and not all(map(_QUOTED_CELL.fullmatch, line.strip("\ufeff\n").split("\t")))
    }
    file.seek(0)
    return widths == {columns}


def parses(file: TextIO, options: dict[str, Any]) -> bool:
    try:
        return all(True for _ in csv.reader(lines_of(file), **options))
    except csv.Error:
        return False
    finally:
        file.seek(0)
