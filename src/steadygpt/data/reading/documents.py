"""The documents in one file, whatever its format.

A reader yields a document as any number of pieces of text and then `END`, so that a document of
any length passes through in little memory.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steadygpt.addons.chat.chat_rows import has_form, read_chat, refuse_chats_beside_text
from steadygpt.addons.chat.chats import Chat
from steadygpt.addons.chat.spare_fields import refuse_text_in_source
from steadygpt.data.reading import decoding, formats, gutenberg, records, tables
from steadygpt.data.reading.decoding import BLOCK, Note, NotText, clean_text, normalized_blocks
from steadygpt.data.reading.pretokenized import is_tokens
from steadygpt.data.settings import Format, TextSettings
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT
from steadygpt.errors import UserError

END = None
Pieces = Iterator[str | None]

_NOT_AS_CHATS = "read as plain text; to train on its answers alone, set data.chats to true"
_SURROGATE = re.compile("[\ud800-\udfff]")


Select = Callable[[Path, records.Records, Note], records.Records]  # which of a file's rows to read


@dataclass(frozen=True)
class FileFormat:
    """How one file is read."""

    kind: Format
    encoding: str
    settings: TextSettings
    is_one_text: bool = False  # so it is cut, however many documents it holds

    def documents(self, path: Path, label: str, note: Note, select: Select | None) -> Pieces:
        if self.kind in ("text", "lines"):
            with decoding.open_text(path, label, self.encoding) as file:
                yield from self.of_text(iter(lambda: file.read(BLOCK), ""), note)
        else:
            found = self.rows(path, label, note)
            yield from self.of_rows(select(path, found, note) if select else found, label, note)

    def rows(self, path: Path, label: str, note: Note) -> records.Records:
        if self.kind == "parquet":
            yield from records.parquet_records(path, label, self.settings)
            return
        with decoding.open_text(path, label, self.encoding) as file:
            if self.kind in ("json", "jsonl"):
                yield from records.json_records(file, label)
            else:
                delimiters = "\t" if self.kind == "tsv" else tables.DELIMITERS
                table, field = tables.find_table(decoding.head_of(file), self.settings, delimiters)
                yield from tables.table_records(file, label, table, field, self.settings, note)

    def of_text(self, blocks: Iterable[str], note: Note) -> Pieces:
        blocks = _stripped(normalized_blocks(blocks), self.settings, note)
        if self.kind == "lines":
            blocks = (re.sub("\n+", END_OF_TEXT, block) for block in blocks)
        return _separate(blocks)

    def of_rows(self, found: records.Records, label: str, note: Note) -> Pieces:
        found, settings = records.with_text_field(found, label, self.settings, note)
        first = list(islice(found, records.SAMPLED_RECORDS))
        self.check_first_rows([record for _, record in first], label)
        follows_chats = False
        for place, record in chain(first, found):
            if isinstance(record, dict):
                is_chat = settings.takes_as_chat(record)
                if is_chat or (follows_chats and settings.text_field not in record):
                    follows_chats = True
                    yield from (self.chat(place, record).as_document(), END)
                    continue
                if settings.chats is None and not settings.is_field_stated and has_form(record):
                    note(_NOT_AS_CHATS)
            text = self.text(place, record, settings.text_field, note)
            yield from _separate(_stripped([clean_text(text)], settings, note))

    def check_first_rows(self, rows: list[Any], label: str) -> None:
        settings = self.settings
        with_form = [row for row in rows if isinstance(row, dict) and has_form(row)]
        chats = [row for row in with_form if settings.takes_as_chat(row)]
        refuse_text_in_source(label, chats, settings.ignore_fields or ())
        if settings.chats is None and not settings.is_field_stated:
            with_text = [row for row in with_form if settings.text_field in row]
            refuse_chats_beside_text(label, with_text, self.kind)

    def chat(self, place: str, record: dict[str, Any]) -> Chat:
        return read_chat(place, record, self.kind, self.settings.ignore_fields or ())

    def text(self, place: str, record: Any, field: str, note: Note) -> str:
        if self.settings.chats and isinstance(record, dict) and "role" in record:
            raise UserError(
                f"{place}: this row is one message, and a chat is a whole row. Join each "
                "chat's messages under 'messages'. To train on each as plain text instead, "
                "set data.chats to false."
            )
        return without_surrogates(records.text_of(place, record, field), note)


Inspect = Callable[[Path, str, TextSettings, Format, Note], FileFormat]


def inspect_file(
    path: Path, label: str, settings: TextSettings, kind: Format, note: Note
) -> FileFormat:
    """Find out a file's encoding, and its format unless `kind` states it."""
    if kind == "auto" and is_tokens(path):
        raise NotText(label, "a file of tokens, which data.format tokens would read")
    if kind == "parquet" or (kind == "auto" and records.is_parquet(path)):
        return FileFormat("parquet", "", settings)
    encoding = decoding.find_encoding(path, label, settings.encoding, note)
    if kind == "auto":
        with decoding.open_text(path, label, encoding) as file:
            kind = formats.recognize(file, path, label, settings, note)
    return FileFormat(kind, encoding, settings, is_one_text=kind == "text")


def without_surrogates(text: str, note: Note) -> str:
    if text.isascii() or not _SURROGATE.search(text):
        return text
    note("holds half of a surrogate pair, read as U+FFFD")
    return _SURROGATE.sub("\ufffd", text)


def _stripped(blocks: Iterable[str], settings: TextSettings, note: Note) -> Iterable[str]:
    return gutenberg.without_gutenberg(blocks, note) if settings.strip_gutenberg else blocks


def _separate(blocks: Iterable[str]) -> Pieces:
    """A literal end-of-text marker ends a document, wherever it stands."""
    pending, is_ended = "", False
    for block in blocks:
        *ended, pending = (pending + block).split(END_OF_TEXT)
        is_ended = is_ended or bool(ended)
        for text in ended:
            yield text
            yield END
        if len(pending) > BLOCK // 2:  # all but what could be the start of a marker
            yield pending[: -len(END_OF_TEXT)]
            pending = pending[-len(END_OF_TEXT) :]
    if pending or not is_ended:
        yield pending
        yield END


def text_documents(text: str) -> Pieces:
    """A string, read as a file's text would be."""
    return _separate([clean_text(text)])
