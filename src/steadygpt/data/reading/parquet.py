"""The rows of a Parquet file, with only the columns that are needed."""

from itertools import chain
from pathlib import Path
from typing import Any

from steadygpt.data.reading.documents import Records
from steadygpt.data.reading.records import no_such_field
from steadygpt.data.settings import SPLIT_COLUMN, TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import has_form

_SHOWN_CAUSE_CHARS = 200  # of a library's error


def parquet_records(path: Path, label: str, settings: TextSettings) -> Records:
    """Yield the rows of a Parquet file, reading a few at a time."""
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
            columns = _columns_to_read(table, label, settings)
            batches = table.iter_batches(batch_size=256, columns=columns)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{label}, row {number}", row
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())[:_SHOWN_CAUSE_CHARS]
            raise UserError(
                f"{label} is damaged or is not Parquet ({cause}). Fetch it again."
            ) from None


def _columns_to_read(table: Any, label: str, settings: TextSettings) -> list[str]:
    """Choose the columns to load from `table`, a `ParquetFile`, so that unused ones are skipped.

    Raise if the user's `data.text_field` is no column, and the file has no chats or nested strings.
    """
    names = list(table.schema_arrow.names)
    field = settings.text_field
    # The columns of strings inside lists or structs, like `replies.list.element.text`.
    nested_strings = [
        leaf.path
        for leaf in table.schema
        if leaf.path != leaf.name and leaf.logical_type.type == "STRING"
    ]
    if field not in names:
        has_chats_or_nested_text = settings.takes_as_example(names) or nested_strings
        if settings.is_field_stated and not has_chats_or_nested_text:
            raise UserError(f"{label}: {no_such_field(field, names)}")
        return names  # the text may be in any column
    if has_form(names, settings.example_forms):  # a chat's columns, like prompt and completion
        return names
    # Plain text needs its own column, and any `split` column, which marks rows as train or test.
    # If the user chose no column, also load the nested strings: `nested.refusing_unread_text`
    # checks that the default column does not miss much text, such as a post's replies.
    columns = [name for name in names if name == field or name.lower() == SPLIT_COLUMN]
    return columns if settings.is_field_stated else columns + nested_strings
