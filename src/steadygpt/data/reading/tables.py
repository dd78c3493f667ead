"""CSV and TSV, as spreadsheets and programs save them.

`head` is a file's first block of text, and `field` is the name of the column to read. An *example*
is a row that an add-on reads whole, like a chat.
"""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TextIO

from steadygpt.data.reading.decoding import Note, normalize
from steadygpt.data.reading.documents import Records
from steadygpt.data.reading.formats import HEADER_CHARS
from steadygpt.data.reading.json_parsing import BLANK, MAX_RECORD_CHARS, lines_of
from steadygpt.data.reading.records import no_such_field
from steadygpt.data.reading.text_survey import PROSE
from steadygpt.data.settings import TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import WHOLE_EXAMPLES, first_fields_in

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for one column, in which the others are text
_ROWS_TO_LOOK_AT = 30
_MOST_TITLE_ROWS = 3  # above the header of a table with one column
_ONE_COLUMN_REGULARITY = 0.5  # any text fits one column, so a delimiter that fits most rows wins
# A cell as a writer that quotes leaves it: plain, or "with ""inner"" marks doubled".
_QUOTED_CELL = re.compile(r'[^"]*|"[^"]*(?:""[^"]*)*"')


@dataclass(frozen=True)
class Table:
    """The layout of a CSV or TSV file, as its first rows show it."""

    delimiter: str
    header: list[str]  # as it stands in the file
    is_regular: bool  # the rows below it have as many cells

    @property
    def columns(self) -> list[str]:
        return _names(self.header)


class _Fit(NamedTuple):
    """How well one delimiter explains a file. Fits are compared field by field."""

    has_field: bool  # its header has the column that is looked for
    regularity: float  # the share of the rows that are as wide as the header
    tie_break: int  # with the column, the later header wins, and without it the wider


def _names(row: list[str]) -> list[str]:
    """Read a row's cells as the names of columns."""
    return [normalize(cell).strip() for cell in row]


def find_table(
    head: str, settings: TextSettings, delimiters: str = DELIMITERS
) -> tuple[Table, str]:
    """Work out a table's layout from its start, and return it with the column to read.

    If the rows are examples, like chats, that column is the one that starts them, like `prompt`.
    Otherwise it is `data.text_field`, which the table may lack.
    """
    # First try each word near the start that could name an example's column, like `prompt`.
    example_fields = dict.fromkeys(first_fields_in(head[:HEADER_CHARS]))
    has_speaker_keys = "role" in head or "from" in head  # as in {"role": "user", ...}
    for field in example_fields:
        # A column like `messages` holds whole chats only if its cells say who speaks.
        if field.lower() in WHOLE_EXAMPLES and not has_speaker_keys:
            continue
        table = _table_with(head, field, delimiters)
        if field in table.columns and settings.takes_as_example(table.columns):
            return table, field
    return _table_with(head, settings.text_field, delimiters), settings.text_field


def _table_with(head: str, field: str, delimiters: str) -> Table:
    """Try each delimiter on a file's start, and return the layout that fits best.

    A layout whose header has the column `field` wins. Among equals, the layout with the most rows
    as wide as its header wins.
    """
    # Python's own limit for a cell is too low for a long document. The limit is process-wide.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    best_table = Table(",", header=[], is_regular=False)
    best_fit = _Fit(has_field=False, regularity=0.0, tie_break=0)
    for delimiter in delimiters + _NO_DELIMITER:  # the last try reads the file as one column
        rows = _first_rows(head, delimiter)
        if not rows:
            continue
        header_index = _header_among(rows, field)
        header = rows[header_index]
        # A delimiter that does not occur in the header is not this file's.
        if len(header) == 1 and delimiter != _NO_DELIMITER:
            continue

        are_as_wide = [len(row) == len(header) for row in rows[header_index + 1 :]]
        table = Table(delimiter, header, is_regular=bool(are_as_wide) and all(are_as_wide))
        if len(header) > 1:
            fitting_rows = 1 + are_as_wide.count(True)  # the header counts as one
            all_rows = 1 + len(are_as_wide)
            regularity = fitting_rows / all_rows
        else:
            regularity = _ONE_COLUMN_REGULARITY
        has_field = field in table.columns
        # With the field, prefer the later header, since an earlier row may be a title. Without it,
        # prefer the wider header.
        tie_break = header_index if has_field else len(header)
        fit = _Fit(has_field, regularity, tie_break)
        if fit > best_fit:  # as tuples, so each field only breaks a tie of those before it
            best_fit = fit
            best_table = table
    return best_table


def _first_rows(head: str, delimiter: str) -> list[list[str]]:
    """Parse the first rows that are not blank, from a file's start."""
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows = list(islice(filter(_has_text, reader), _ROWS_TO_LOOK_AT))
    if len(rows) > 2:  # always keep a header and one row
        rows.pop()  # `head` may end in the middle of the last row
    return rows


def _header_among(rows: list[list[str]], field: str) -> int:
    """Return the index of the header. Titles may stand above it, and fill fewer cells."""
    filled_cells = [_count_filled(row) for row in rows]
    rows_with_field = [index for index, row in enumerate(rows) if field in _names(row)]
    if max(filled_cells) == 1:  # one column, where only the field tells a header from a title
        if rows_with_field and rows_with_field[0] <= _MOST_TITLE_ROWS:
            return rows_with_field[0]
        return 0

    # The header is the first full row, which fills at least as many cells as the median row.
    median_index = (len(rows) - 1) // 2
    median_filled = sorted(filled_cells)[median_index]
    full_width = max(2, median_filled)  # one cell alone is a title
    first_full_index = next(
        index for index, count in enumerate(filled_cells) if count >= full_width
    )
    # But a header with unnamed columns is not full. So prefer an earlier row that names the field,
    # unless that row is a title of one cell.
    for index in rows_with_field:
        if index <= first_full_index and filled_cells[index] > 1:
            return index
    return first_full_index


def _count_filled(row: list[str]) -> int:
    """Count a row's cells with text. The first always counts, since pandas leaves it unnamed."""
    return 1 + len([cell for cell in row[1:] if cell.strip()])


def _has_text(row: list[str]) -> bool:
    return bool("".join(row).strip(BLANK))


def table_records(
    file: TextIO, label: str, table: Table, field: str, settings: TextSettings, note: Note
) -> Records:
    """Yield ("a.csv, line 3", row as a dict) below the header. `field` is the text's column."""
    columns = table.columns
    _check_columns(columns, label, field, settings)
    options = _reader_options(file, table, note)
    header_line, header_line_number = _read_past_header(file, label, table)
    # A header like `id, text` shows that a space follows each delimiter.
    spaced_delimiters = header_line.count(f"{table.delimiter} ")
    header_delimiters = len(columns) - 1
    is_spaced = header_delimiters > 0 and spaced_delimiters >= header_delimiters

    reader = csv.reader(lines_of(file), skipinitialspace=is_spaced, **options)
    line_number = header_line_number + 1  # on which the next row begins
    try:
        for row in reader:
            surplus_cells = row[len(columns) :]
            if _has_text(surplus_cells):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(columns)}")
            repeats_header = len(row) > 1 and is_header(row, columns)
            if _has_text(row) and not repeats_header:
                if len(row) < len(columns):
                    row = _filled_up(row, columns, field)
                yield f"{label}, line {line_number}", dict(zip(columns, row, strict=False))
            line_number = header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{label}, line {line_number}: the row is damaged ({error}). Put quotation marks "
            "around a cell that holds the delimiter or a line end, and double those inside it. To "
            "read the file as plain text, set data.format to text."
        ) from None


def _check_columns(columns: list[str], label: str, field: str, settings: TextSettings) -> None:
    """Raise if the user's text column is missing, or if a possible text column occurs twice."""
    if field in columns:
        may_be_read = [field]
    elif settings.is_field_stated or not columns:
        raise UserError(f"{label}: {no_such_field(field, columns)}")
    else:  # the text's column is still to be inferred
        may_be_read = [name for name in columns if name]
    for name in may_be_read:
        if columns.count(name) > 1:
            raise UserError(f"{label}: two columns are called {name!r}. Rename one.")


def _reader_options(file: TextIO, table: Table, note: Note) -> dict[str, Any]:
    """Return the options of `csv.reader` for this table.

    Spreadsheets quote the cells of a TSV, but programs often do not. So a TSV is read through
    first, to see whether its quotation marks enclose cells.
    """
    options: dict[str, Any] = {"delimiter": table.delimiter, "strict": True}
    if table.delimiter != "\t":
        return options
    if _has_bare_quotes(file, len(table.header)) or not parses(file, options):
        options["quoting"] = csv.QUOTE_NONE
        note("its quotation marks are read as text, since they do not enclose cells")
    return options


def _read_past_header(file: TextIO, label: str, table: Table) -> tuple[str, int]:
    """Read any titles and the header, and return the header's line with its number."""
    columns = table.columns
    for line_number, line in enumerate(lines_of(file), 1):
        cells = next(csv.reader([line], delimiter=table.delimiter, skipinitialspace=True), [])
        if _names(cells) == columns:
            return line, line_number
    raise UserError(
        f"{label}: a cell of its first row holds a line end. That row must name the columns, "
        "like `label,text`, each on one line."
    )


def _filled_up(row: list[str], columns: list[str], field: str) -> list[str]:
    """Fill a short row up with empty cells, or refuse it as damaged.

    A row that begins with prose and stops before the text's column is refused. It is likely the
    rest of a cell above, whose line end was not quoted.
    """
    stops_before_text = field not in columns[: len(row)]
    if stops_before_text and PROSE.search(row[0]):
        raise csv.Error(f"it has {len(row)} of the header's {len(columns)} cells")
    return row + [""] * (len(columns) - len(row))


def is_header(row: list[str], columns: list[str]) -> bool:
    """Tell whether a row repeats the header, as it does where files were joined."""
    # The last cell alone is quick to compare, and rules out nearly all rows.
    return row[-1].strip() == columns[-1] and _names(row) == columns


def _has_bare_quotes(file: TextIO, column_count: int) -> bool:
    """Tell whether a TSV has quotation marks as plain text, like `a 5" disk`, and rewind it.

    This looks at the lines with a stray mark, which does not enclose a whole cell. A properly
    quoted cell that spans lines also leaves stray marks, but in lines with too few cells. So the
    marks are plain text if there are such lines, and each has all `column_count` cells.
    """
    widths = set()  # in cells, of the lines with a stray mark
    for line in lines_of(file):
        if '"' in line:
            cells = line.strip("\ufeff\n").split("\t")
            if not all(map(_QUOTED_CELL.fullmatch, cells)):
                widths.add(len(cells))
    file.seek(0)
    return widths == {column_count}


def parses(file: TextIO, options: dict[str, Any]) -> bool:
    """Tell whether `csv.reader` gets through the whole file with these options, and rewind it."""
    try:
        for _ in csv.reader(lines_of(file), **options):
            pass
    except csv.Error:
        return False
    finally:
        file.seek(0)
    return True
