"""Records whose text is nested: reading it by a path, or refusing them with the path to it.

A *sample* is a file's first records. An *example* is a record that an add-on reads, like a chat.

A *path* is JMESPath, like `messages[].text`. A `TextPlace` is where in the records prose was found.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.documents import Records
from steadygpt.data.reading.field_paths import FieldPath, joined
from steadygpt.data.reading.text_survey import TextPlace, advice, advised, text_places
from steadygpt.data.settings import TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import WHOLE_EXAMPLES, has_form
from steadygpt.support.display import quoted

_BATCH_RECORDS = 100  # that are surveyed together


def path_for(sample: list[Any], field: str) -> FieldPath | None:
    """Return `data.text_field` as a JMESPath, or None if it is the plain name of a field.

    A value like `meta.text` is a plain name too, if a record in `sample` has a field called so.
    """
    is_name = field.isidentifier() or any(field in row for row in sample if isinstance(row, dict))
    path = FieldPath(field)
    return path if not is_name and path.is_valid else None


def gives_text(sample: list[Any], label: str, field: str) -> bool:
    """Tell whether a field or a path gives any text in these records."""
    path = path_for(sample, field)
    if path:
        return any(path.text_in(label, record, _drop_note) for record in sample)
    values = [record.get(field) for record in sample if isinstance(record, dict)]
    return bool(joined(values, _drop_note))


def _drop_note(note: str) -> None:
    """Drop a note. The same note is made again when the records are read for training."""


def texts_at(path: FieldPath, records: Records, settings: TextSettings, note: Note) -> Records:
    """Replace each record with the text that a path reaches in it. Leave chats as they are."""
    for place, record in records:
        is_example = isinstance(record, dict) and settings.takes_as_example(record)
        yield place, record if is_example else path.text_in(place, record, note)


def with_lists_joined(records: Records, field: str, note: Note) -> Records:
    """Join up each record's field where it holds its text in pieces, like a list of paragraphs."""
    for place, record in records:
        value = record.get(field) if isinstance(record, dict) else None
        if isinstance(value, list | dict):
            text = joined([value], note)
            # A value with content but no text, like [1, 2], stays, so that it is refused later.
            if text or not value:
                record[field] = text
        yield place, record


def lacks_roles(record: Any) -> bool:
    """Tell whether a record has a list like `messages` whose items do not have a chat's roles.

    A messenger's export is like that. It is read as nested text, and not as a chat to tune on.
    """
    if not isinstance(record, dict):
        return False
    messages = []
    for name, value in record.items():
        if name.lower() in WHOLE_EXAMPLES and isinstance(value, list):  # a name like `messages`
            messages += value
    if not messages or not all(isinstance(message, dict) for message in messages):
        return False
    fields = {name.lower() for message in messages for name in message}
    is_sharegpt = "from" in fields and bool(fields & {"value", "content"})
    return "role" not in fields and not is_sharegpt


def refusing_unread_text(records: Records, label: str, field: str, note: Note) -> Records:
    """Pass the records on, but refuse them if reading only `field` would miss much nested text.

    That keeps a forum's posts from being read without their replies, unnoticed.
    """
    surveyed_fields: set[str] = set()
    for batch in _batches(records):
        rows = [row for _, row in batch if isinstance(row, dict) and field in row]
        # Leave out rows with a chat's fields (`has_form`), since their add-on checks those. A row
        # whose messages lack roles only looks like a chat, so it stays.
        rows = [row for row in rows if not has_form(row) or lacks_roles(row)]
        nesting_fields = _nesting_fields(rows)
        # Check again whenever a new field has nested content: the first replies may come late.
        if nesting_fields - surveyed_fields:
            surveyed_fields |= nesting_fields
            _check_unread_text(text_places(rows), label, field, note)
        yield from batch


def _batches(records: Records) -> Iterator[list[tuple[str, Any]]]:
    """Yield the records in lists of up to `_BATCH_RECORDS`."""
    # `iter` calls the lambda again and again, until that returns the empty list.
    return iter(lambda: list(islice(records, _BATCH_RECORDS)), [])


def _nesting_fields(rows: list[dict[str, Any]]) -> set[str]:
    """Name the fields that hold a list or an object with something in it."""
    names = set()
    for row in rows:
        names |= {name for name, value in row.items() if value and isinstance(value, list | dict)}
    return names


def _check_unread_text(places: list[TextPlace], label: str, field: str, note: Note) -> None:
    """Refuse the records if reading only `field` would miss much of their text.

    `places` has an entry for each path at which the records hold prose, with the path's keys as its
    `route`. Refuse replies, a nested list of texts, or more nested text than `field` has. A smaller
    nested text is probably metadata, and only gets a notice.
    """
    no_prose = TextPlace((field,), chars=0)
    read_place = next((place for place in places if place.route == (field,)), no_prose)
    # `advised` keeps the paths with much text. A path has `links` if it recurs, as replies do.
    unread = [place for place in advised(places) if place.is_nested and place is not read_place]
    has_more_texts = read_place.links or any(place.has_many_texts for place in unread)
    unread_chars = sum(place.chars for place in unread)
    if has_more_texts or unread_chars > read_place.chars:
        raise UserError(
            f"{label}: the field {field!r} holds only a part of the text, and more is nested. "
            f"{advice(places, field)}\n"
            f"To read that field alone, state it: --data.text_field {quoted(field)}"
        )
    if unread:
        note(f"read from {field!r} alone, though there is more text at {unread[0].path}")
