"""From the rows of a JSON, CSV or Parquet file to documents, each plain text or an example.

An *example* is a row that an add-on reads whole, like a chat. Its *kind* is that add-on's code for
it, and a *form* is the fields by which it is known. A row's *place* names it in messages.
"""

import re
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steadygpt.data.reading import decoding, json_parsing, records, tables
from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.documents import END, FileFormat, Pieces, Records
from steadygpt.data.reading.field_faults import FieldFaults
from steadygpt.data.reading.parquet import parquet_records
from steadygpt.data.settings import TextSettings
from steadygpt.seams.examples import can_read_examples
from steadygpt.seams.shipped_examples import has_form

_SURROGATE = re.compile("[\ud800-\udfff]")  # half of a character, as a JSON escape can give it


def rows_in(file: FileFormat, path: Path, label: str, note: Note) -> Records:
    """Yield the rows of the file at `path`, each after its place, like "a.csv, line 3".

    `file` says how the file is read: its format, its encoding and the settings.
    """
    if file.kind == "parquet":
        yield from parquet_records(path, label, file.settings)
        return
    with decoding.open_text(path, label, file.encoding) as text_file:
        if file.kind in ("json", "jsonl"):
            yield from json_parsing.json_records(text_file, label, file.settings.reads_nested_text)
            return
        delimiters = "\t" if file.kind == "tsv" else tables.DELIMITERS
        table, field = tables.find_table(decoding.head_of(text_file), file.settings, delimiters)
        yield from tables.table_records(text_file, label, table, field, file.settings, note)


def documents_of_rows(file: FileFormat, rows: Records, label: str, note: Note) -> Pieces:
    """Yield the documents of a file's rows, which may mix plain text and examples (like chats).

    `file` says how the file is read. Each document comes as pieces of text, and then `END`.
    """
    rows, settings = records.with_text_field(rows, label, file.settings, note)
    first_rows = list(islice(rows, records.SAMPLED_RECORDS))
    sample = [row for _, row in first_rows]
    rows_with_example_fields = [row for row in sample if isinstance(row, dict) and has_form(row)]
    if rows_with_example_fields:
        file.check_first_rows(rows_with_example_fields, label)  # raises if they are ambiguous

    # An inferred field would look stated in `settings`, so ask `file.settings` if the user gave it.
    texts = records.RowTexts(settings.text_field, file.settings.is_field_stated, sample, note)
    faults = FieldFaults()  # counts texts with HTML or garbled characters, to warn at the end
    example_reader = None  # loaded from an add-on when the first example is met
    for place, row in chain(first_rows, rows):
        if isinstance(row, dict):
            # Among examples, a row without text is a damaged example, and is refused as one.
            is_damaged_example = example_reader is not None and settings.text_field not in row
            if settings.takes_as_example(row) or is_damaged_example:
                example_reader = example_reader or file.example_kind(label)
                yield example_reader.read_row(file, place, row)
                yield END
                continue
            if _may_be_meant_as_example(row, settings) and can_read_examples():
                file.example_kind(label).check_plain_row(file, place, row, note)
        text = texts.text_of(place, row)
        faults.count(text)
        # `of_field` cleans the text, and splits it into documents at each <|endoftext|>.
        yield from file.of_field(_without_surrogates(text, note), note)
    texts.require_field()  # raises if no row had the field
    faults.report(note)


def _may_be_meant_as_example(row: dict[str, Any], settings: TextSettings) -> bool:
    """Tell whether the user may be surprised that this row is read as plain text.

    That is so if they asked for examples, like chats (`wants_examples`), or if they chose nothing
    (None) and the row has a chat's fields (`has_form`). The caller then warns or refuses.
    """
    if settings.wants_examples is None:
        return not settings.is_field_stated and has_form(row)
    return settings.wants_examples


def _without_surrogates(text: str, note: Note) -> str:
    """Replace each half of a surrogate pair, which UTF-8 cannot hold."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    note("holds half of a surrogate pair, read as U+FFFD")
    return _SURROGATE.sub("\ufffd", text)
