"""The `split` column of a table or of records, which says what set each row is in."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.documents import Records
from steadygpt.data.settings import SPLIT_COLUMN, Part, TextSettings, ignoring
from steadygpt.data.splitting.division import SET_NAMES, Division
from steadygpt.data.splitting.named_parts import parts_in
from steadygpt.errors import UserError


class RowsOfPart:
    """Selects the rows of one part from a source's files, and counts those that it passes over."""

    def __init__(self, division: Division, part: Part, settings: TextSettings) -> None:
        self.division = division
        self.part = part
        other_uses = [settings.text_field, *(settings.ignore_fields or ())]
        self.is_ignored = SPLIT_COLUMN in map(str.lower, other_uses)
        self.passed_over: dict[Part, Counter[Path]] = defaultdict(Counter)

    def __call__(self, file: Path, records: Records, note: Note) -> Records:
        """Yield the part's rows, without the column."""
        if self.is_ignored:
            yield from records
            return
        of_file = self.division.part_of(file)
        for place, record in records:
            part = of_file
            if column := _column_in(record):
                marked = _part_named(place, record.pop(column))
                part = self._settle(file, place, of_file, marked, note)
            if part == self.part:
                yield place, record
            else:
                self.passed_over[part][file] += 1

    def _settle(
        self, file: Path, place: str, of_file: Part, marked: Part | None, note: Note
    ) -> Part:
        """Return the part of a row, given what its file's name and its own cell say."""
        if marked is None and of_file == "train":
            note(f"rows with an empty {SPLIT_COLUMN!r} are read as training rows")
        if marked in (None, of_file):
            return of_file
        if self.division.only:
            note(f"it is all the {SET_NAMES[of_file]} set, whatever its {SPLIT_COLUMN!r} says")
            return of_file
        if of_file != "train":
            raise UserError(
                f"{place}: its {SPLIT_COLUMN!r} puts this row in the {SET_NAMES[marked]} set, and "
                f"the file's name in the {SET_NAMES[of_file]} set. To go by the column, rename "
                f"{file.name}. To go by the name, add {ignoring(SPLIT_COLUMN)}"
            )
        return marked


def _column_in(record: Any) -> str | None:
    names = record if isinstance(record, dict) else ()
    return next((name for name in names if name.lower() == SPLIT_COLUMN), None)


def _part_named(place: str, cell: Any) -> Part | None:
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
