"""Finding the text in a file's records, whatever their format, or saying why there is none.

A *sample* is a file's first records. An *example* is a record that an add-on reads whole, like a
chat. A *path* is JMESPath, like `messages[].text`. A `TextPlace` is where in the records prose was
found, while a string `place` names one record in messages.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TextIO

from steadygpt.data.reading import nested
from steadygpt.data.reading.decoding import Note, NotText, head_of
from steadygpt.data.reading.documents import Records
from steadygpt.data.reading.json_parsing import (
    MAX_RECORD_CHARS,
    begins_an_array,
    json_records,
    leading_value,
    must_be_parsed_whole,
)
from steadygpt.data.reading.text_survey import (
    PROSE,
    TextPlace,
    advice,
    advised,
    flag_for,
    text_places,
)
from steadygpt.data.settings import TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import FORMS, FORMS_IN_WORDS
from steadygpt.support.display import quoted

SAMPLED_RECORDS = 100  # in which the field with the text is looked for
SEARCHED_RECORDS = 100_000  # in which a stated field must occur, so that a typo is refused soon
# Up to three words that are no sentence, like `body` or `review text`.
COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*(?: [\w-]+){0,2}(?<!\.)")
_AS_IT_IS = "To train on the file as it stands, set data.format to text"
_LETTER = re.compile(r"[^\W\d_]")  # of any script
_PROMPT_FIELDS = {"prompt", "instruction", "question", "conversations"}
_SHOWN_FIELDS = 12  # in a message
_SHOWN_NAME_CHARS = 40


class NoSuchField(UserError):
    """A record lacks the field that should hold its text."""


class TextElsewhere(NotText):
    """A JSON file has text, but not in the field that is read."""

    def __init__(self, label: str, field: str, sample: list[Any], places: list[TextPlace]) -> None:
        """Replace `NotText`'s message with one that gives the JSON path to the text.

        `places` are the paths at which the `sample` records have prose, the largest first.
        """
        UserError.__init__(self, f"{label}: {_no_text_at(field, sample)}. {advice(places)}")
        # If the file is skipped in a folder, the notice shows only `kind`. So `kind` names the flag
        # to add, except for a single record with few texts, which is probably metadata.
        self.kind = "JSON without text records"
        if len(sample) > 1 or places[0].has_many_texts:
            self.kind = f"JSON that needs {flag_for(advised(places))}"


def with_text_field(
    records: Records, label: str, settings: TextSettings, note: Note
) -> tuple[Records, TextSettings]:
    """Decide where each record's text is, and return the records and the settings to read them.

    If `data.text_field` is a path like `messages[].text`, each record is replaced by the text at
    that path. If the user has stated no field and the first records lack the default field, the
    returned settings name the records' only field of text. Raise if the field misses nested text.
    """
    first_records = list(islice(records, SAMPLED_RECORDS))
    records = chain(first_records, records)
    sample = [record for _, record in first_records]
    if settings.reads_nested_text:  # false only for runs begun by an earlier release
        _refuse_if_text_is_elsewhere(sample, label, settings)
    is_stated = settings.is_field_stated
    if not is_stated:
        settings = _with_inferred_field(sample, label, settings, note)
    if not settings.reads_nested_text:
        return records, settings

    path = nested.path_for(sample, settings.text_field)
    if path:
        return nested.texts_at(path, records, settings, note), settings
    if not is_stated:
        records = nested.refusing_unread_text(records, label, settings.text_field, note)
    return nested.with_lists_joined(records, settings.text_field, note), settings


def _refuse_if_text_is_elsewhere(sample: list[Any], label: str, settings: TextSettings) -> None:
    """Refuse a file whose first records have no text at `data.text_field`, but nested elsewhere.

    The message gives the path that does reach the text.
    """
    field = settings.text_field
    path = nested.path_for(sample, field)  # None if `field` is a plain name, and no JMESPath
    # Bare strings and chats are read whole.
    needs_no_field = any(isinstance(row, str) or _is_example(row, settings) for row in sample)
    if needs_no_field or nested.gives_text(sample, label, field):
        return
    if path and path.has_condition:  # a filter like [?from=='Ann'] may match only later records
        return
    places = text_places(sample)  # where the records do have prose. Empty if they have none
    # If the paths with most text (`advised`) are plain columns, later steps infer the field or list
    # the columns.
    is_flat = all(_is_flat_column(sample, place) for place in advised(places))
    if not places or (is_flat and not path):
        return

    message = f"{label}: {_no_text_at(field, sample)}. {advice(places)}"
    # If the records resemble chats, also say what they would need to be read as chats.
    if nested.lacks_roles(sample[0]) or _has_prompt(_fields_in(sample)):
        message += f"\nThat reads it as plain text. {FORMS_IN_WORDS} A message needs a 'role'."
    raise UserError(message)


def _no_text_at(field: str, sample: list[Any]) -> str:
    """Say that these records have no text at a path, or that they lack a field."""
    names = _fields_in(sample)
    if field in names or nested.path_for(sample, field):
        return f"there is no text at {field!r}"
    return _lacking(field, names)


def _fields_in(sample: list[Any]) -> list[str]:
    """List the names of all fields in these records, each once, in order of appearance."""
    rows = [record for record in sample if isinstance(record, dict)]
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _is_flat_column(sample: list[Any], place: TextPlace) -> bool:
    """Tell whether the text at `place` is in a top-level field that holds no list in any record."""
    if place.is_nested:
        return False
    field_name = place.route[0]
    values = [row.get(field_name) for row in sample if isinstance(row, dict)]
    return not any(isinstance(value, list) for value in values)


def _is_example(record: Any, settings: TextSettings) -> bool:
    """Tell whether a record is read as an example, like a chat, and not as plain text.

    A messenger's export looks like a chat, but its `messages` have no roles. Such a record is an
    example only if the user has asked for examples.
    """
    if not (isinstance(record, dict) and settings.takes_as_example(record)):
        return False
    # Runs begun by an earlier release read no nested text, and so take an export for a chat.
    is_export = settings.reads_nested_text and nested.lacks_roles(record)
    return bool(settings.wants_examples) or not is_export


def _with_inferred_field(
    sample: list[Any], label: str, settings: TextSettings, note: Note
) -> TextSettings:
    """Infer `text_field` if no sampled record has the default field or is an example (a chat)."""
    rows = [record for record in sample if isinstance(record, dict)]
    can_be_read = any(settings.text_field in row or settings.takes_as_example(row) for row in rows)
    if can_be_read or not rows:
        return settings
    field = _only_text_field(rows, label, settings.text_field)
    others = _listed(name for name in rows[0] if name != field) or "no other"
    note(f"read from its one field of text, {field!r} (left out: {others})")
    return replace(settings, text_field=field)


def _only_text_field(rows: list[dict[str, Any]], label: str, default: str) -> str:
    """Infer which field holds the text, for rows that lack the `default` field.

    Raise if no field has words, or if the choice is in any doubt.
    """
    names = _fields_in(rows)
    # Prefer the default name in other capitals, like `Text`, and then fields with sentences. Fields
    # with single words come last, since they are usually ids or labels.
    candidates = (
        [name for name in names if name.lower() == default]
        or [name for name in names if _any_row_matches(rows, name, PROSE)]
        or [name for name in names if _any_row_matches(rows, name, _LETTER)]
    )
    remedy = f"{no_such_field(default, names)} {_AS_IT_IS}"
    if not candidates:
        raise NotText(label, "a table without words", f"In it {remedy}")

    field = candidates[0]
    holds_strings = all(isinstance(row.get(field), str | None) for row in rows)
    may_be_prompts_and_answers = len(names) > 1 and _has_prompt(names)
    # In a table without a header, the first row's cells have become the names. They then look like
    # sentences or numbers.
    has_header = COLUMN_NAME.fullmatch(field) and not any(name.isdigit() for name in names)
    if len(candidates) > 1 or may_be_prompts_and_answers or not holds_strings or not has_header:
        raise UserError(f"{label}: {remedy}.")
    return field


def _any_row_matches(rows: list[dict[str, Any]], field: str, pattern: re.Pattern[str]) -> bool:
    """Tell whether any row has the pattern in this field, also inside a list or an object."""
    for row in rows:
        value = row.get(field)
        if isinstance(value, str | list | dict) and pattern.search(str(value)):
            return True
    return False


def _has_prompt(fields: Iterable[str]) -> bool:
    """Tell whether a field is named like a prompt, so that the records may be meant as chats."""
    return any(name.lower() in _PROMPT_FIELDS for name in fields)


def _listed(fields: Iterable[str]) -> str:
    """Join the fields' names for a message, each in quotes and cut short."""
    return ", ".join(repr(name[:_SHOWN_NAME_CHARS]) for name in fields)


def text_of(place: str, record: Any, field: str) -> str:
    """Return `record[field]`, or the record itself if it is a string. Errors begin with `place`."""
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise UserError(f'{place}: this is not an object. Write each as {{"{field}": "..."}}.')
    if field not in record:
        raise NoSuchField(f"{place}: {no_such_field(field, record)}")
    text = record[field]
    if not isinstance(text, str | None):
        kind = type(text).__name__
        raise UserError(f"{place}: {field!r} holds a {kind}, not text. Check data.text_field.")
    return text or ""  # a null is an empty document, which is counted and dropped


class RowTexts:
    """Gives the text of each of a file's records, of which some may lack the field.

    Such a record, like a message that is only a picture, is dropped if the user has stated the
    field. Otherwise it is refused, since its text may be in another field.
    """

    def __init__(self, field: str, is_stated: bool, sample: list[Any], note: Note) -> None:
        self._field = field
        self._is_stated = is_stated
        self._note = note
        self._is_field_found = field in _fields_in(sample)
        self._lacking_count = 0
        self._first_refusal: NoSuchField | None = None

    def text_of(self, place: str, record: Any) -> str:
        """Return a record's text. That of a dropped record is empty, so the data card counts it."""
        if not isinstance(record, dict):
            return text_of(place, record, self._field)
        if self._field in record:
            self._is_field_found = True
            return text_of(place, record, self._field)

        if not self._is_stated:
            raise self._refusal(place, record)
        # Drop the record. Keep its refusal, to raise if no record turns out to have the field.
        self._first_refusal = self._first_refusal or self._refusal(place, record)
        self._lacking_count += 1
        if self._lacking_count == SEARCHED_RECORDS:  # do not read a huge file to find a typo
            self.require_field()
        self._note(f"records without the field {self._field!r} are dropped, and counted as empty")
        return ""

    def require_field(self) -> None:
        """Refuse the file if its records so far have all lacked the field, as after a typo."""
        if self._first_refusal and not self._is_field_found:
            raise self._first_refusal

    def _refusal(self, place: str, record: dict[str, Any]) -> NoSuchField:
        """Return the error for a record without the field. Its advice differs if others have it."""
        if not self._is_field_found:
            return NoSuchField(f"{place}: {no_such_field(self._field, record)}")
        forms = f" {FORMS_IN_WORDS}" if _has_prompt(record) else ""
        return NoSuchField(
            f"{place}: {_lacking(self._field, record)}, though other records have it.{forms}\n"
            f"To drop the records without it, add --data.text_field {quoted(self._field)}"
        )


def no_such_field(field: str, fields: Iterable[str]) -> str:
    """Return the message that `field` is not among a record's `fields`, with what to do."""
    message = f"{_lacking(field, fields)}. Name the text's with --data.text_field."
    if _has_prompt(fields):
        message += f" {FORMS_IN_WORDS}"  # chats may be meant, so list the fields that a chat needs
    return message


def _lacking(field: str, fields: Iterable[str]) -> str:
    """Say that `field` is missing, and list the first of the `fields` that are there."""
    names = _listed(islice(fields, _SHOWN_FIELDS)) or "none"
    return f"there is no field {field!r} (found: {names})"


def require_records(file: TextIO, label: str, settings: TextSettings) -> None:
    """Raise `NotText` unless a `.json` file has records with text to read.

    In a folder, a `.json` file is often only metadata, and `NotText` makes the reader skip it.
    """
    is_array = begins_an_array(file)
    # One object with fields like `input` and `output` is more likely a config than an example.
    may_be_example = not must_be_parsed_whole(head_of(file))
    # Runs begun by an earlier release read no nested text, and look at the first record only.
    sample = _sample_of(file, label) if settings.reads_nested_text else []
    if nested.gives_text(sample, label, settings.text_field):
        return
    # A full sample means that more records may follow.
    if len(sample) == SAMPLED_RECORDS and _has_stated_field_later(file, label, settings):
        return
    try:
        # Accept the file if its first record is an example (like a chat) or has text, or if more
        # records follow from which the text's field can be inferred later.
        for place, record in islice(json_records(file, label, settings.reads_nested_text), 1):
            has_more_records = is_array or bool(file.readline(1).strip())
            may_infer_field = has_more_records and not settings.is_field_stated
            is_example = may_be_example and _is_example(record, settings)
            if is_example or (may_infer_field and isinstance(record, dict)):
                return
            text_of(place, record, settings.text_field)  # raises if it has no text
    except UserError as error:
        raise _refusal_of_json(file, label, settings.text_field, sample, is_array, error) from None


def _refusal_of_json(
    file: TextIO, label: str, field: str, sample: list[Any], is_array: bool, error: UserError
) -> UserError:
    """Return the error for a `.json` file whose first record has failed to read with `error`.

    That is mostly a `NotText`, which skips the file in a folder. But an array that mentions `field`
    or a field like `prompt` is surely data, so it gets a plain `UserError`, which stops the run.
    """
    file.seek(0)
    text = file.read(MAX_RECORD_CHARS)
    places = text_places(sample)
    refusal: NotText
    if places:  # the first records have prose, only not at `field`
        refusal = TextElsewhere(label, field, sample, places)
    else:
        refusal = NotText(label, *_diagnose_json(text, error))

    example_fields = [form[0] for form in FORMS]  # like `messages` and `prompt`
    is_data = is_array and any(f'"{name}"' in text for name in [field, *example_fields])
    return UserError(str(refusal)) if is_data else refusal


def _has_stated_field_later(file: TextIO, label: str, settings: TextSettings) -> bool:
    """Tell whether the user has stated a field, and a longer search finds a record with it.

    The field may be so rare that the first records all lack it. The file is rewound afterwards.
    """
    if not settings.is_field_stated:
        return False
    field = settings.text_field
    try:
        records = islice(json_records(file, label, allows_object_or_script=True), SEARCHED_RECORDS)
        return any(isinstance(row, dict) and isinstance(row.get(field), str) for _, row in records)
    except UserError:
        return False
    finally:
        file.seek(0)


def _sample_of(file: TextIO, label: str) -> list[Any]:
    """Return a JSON file's first records, or none if it is damaged, and rewind the file."""
    try:
        records = json_records(file, label, allows_object_or_script=True)
        return [record for _, record in islice(records, SAMPLED_RECORDS)]
    except UserError:
        return []
    finally:
        file.seek(0)


def _diagnose_json(text: str, error: UserError) -> tuple[str, str]:
    """Return (what is wrong, details) for the message about JSON that failed with `error`.

    The text is parsed again, to tell damaged JSON from valid JSON that has no records of text.
    """
    cause = f"At {error}".rstrip(".")
    try:
        value = leading_value(text)
    except (ValueError, RecursionError):
        kind = "damaged JSON" if len(text) < MAX_RECORD_CHARS else "JSON over the limit"
        return kind, cause
    if not isinstance(value, dict):
        return "JSON without text records", cause
    # It is an object, which may be a wrapper around the records.
    remedy = "Save the records as one array, or one a line, with nothing around them"
    if isinstance(error, NoSuchField):
        remedy += f". {cause}"
    return "JSON without text records", remedy
