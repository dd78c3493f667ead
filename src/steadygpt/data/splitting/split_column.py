"""The `split` column of a table or of records, which says what set each row is in.

A part is such a set: train, val or test. A row's place is where it stands, for messages. A
`Division` knows the set of each file, from its name or from the setting that gave it. `note` takes
a notice for the user.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.documents import Records
from steadygpt.data.settings import SPLIT_COLUMN, Part, ignoring
from steadygpt.data.splitting.division import SET_NAMES, Division
from steadygpt.data.splitting.named_parts import parts_in
from steadygpt.errors import UserError


def rows_with_parts(
    file: Path, rows: Records, division: Division, note: Note
) -> Iterator[tuple[str, Any, Part]]:
    """Yield each row's location for messages, the row less its `split` column, and its set."""
    file_part = division.part_of(file)
    for place, row in rows:
        column = _column_in(row)
        if not column:
            yield place, row, file_part
            continue
        cell_part = _part_in_cell(place, row.pop(column))
        yield place, row, _part_of_row(division, file, place, file_part, cell_part, note)


def _part_of_row(
    division: Division, file: Path, place: str, file_part: Part, cell_part: Part | None, note: Note
) -> Part:
    """Return the part of a row, given what its file's name and its own cell say.

    In a training file the cell decides. A file that is held out by its name must agree with the
    cell. `cell_part` is None for an empty cell.
    """
    if cell_part is None:
        if file_part == "train":
            note(f"rows with an empty {SPLIT_COLUMN!r} are read as training rows")
        return file_part
    if cell_part == file_part:
        return file_part
    if division.only_part:  # the source is `data.val_path` or `data.test_path`
        note(f"it is all the {SET_NAMES[file_part]} set, whatever its {SPLIT_COLUMN!r} says")
        return file_part
    if file_part != "train":
        raise UserError(
            f"{place}: its {SPLIT_COLUMN!r} puts this row in the {SET_NAMES[cell_part]} set, and "
            f"the file's name in the {SET_NAMES[file_part]} set. To go by the column, rename "
            f"{file.name}. To go by the name, add {ignoring(SPLIT_COLUMN)}"
        )
    return cell_part


def _column_in(row: Any) -> str | None:
    """Return the column's name as this row spells it, like `Split`, or None if it has none."""
    if isinstance(row, dict):
        for name in row:
            if name.lower() == SPLIT_COLUMN:
                return str(name)
    return None


def _part_in_cell(place: str, cell: Any) -> Part | None:
    """Return the one set that a cell names, or None if it is empty. Refuse any other cell."""
    text = "" if cell is None else str(cell).strip()
    if not text:
        return None
    parts = parts_in(text)
    if len(parts) != 1:
        raise UserError(
            f"{place}: its {SPLIT_COLUMN!r} is {text[:40]!r}, which names no one set. Write train, "
            f"validation or test. If the column means something else, add {ignoring(SPLIT_COLUMN)}"
        )
    return parts.pop()
