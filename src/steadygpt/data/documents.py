"""The documents in one file, whatever its format.

A reader yields a document as any number of pieces of text and then `END`, so that a document of
any length passes through in little memory.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from steadygpt.data import decoding, gutenberg, records, tables
from steadygpt.data.chat_rows import has_form, read_chat
from steadygpt.data.chats import Chat
from steadygpt.data.decoding import BLOCK, Note, clean_text, normalized_blocks
from steadygpt.data.settings import Format, TextSettings
from steadygpt.data.tokenizer import END_OF_TEXT
from steadygpt.errors import UserError

END = None
Pieces = Iterator[str | None]

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class FileFormat:
    """How one file is read."""

    kind: Format
    encoding: str
    settings: TextSettings
    is_one_text: bool = False  # so it is cut, however many documents it holds
    checks_rows: bool = True  # for bare quotation marks, rows that break off, and loose messages
    # Takes the lines as they were decoded, and the start of the text. It gives those to keep.
    trim: Callable[[Iterable[str], str, Note], Iterable[str]] | None = None
    read_chat: Callable[..., Chat] = read_chat


def read_documents(path: Path, label: str, how: FileFormat, note: Note) -> Pieces:
    kind, settings = how.kind, how.settings
    if kind == "parquet":
        yield from _of_records(records.parquet_records(path, label, settings), label, how, note)
        return
    with decoding.open_text(path, label, how.encoding) as file:
        head = decoding.head_of(file)
        if kind in ("json", "jsonl"):
            yield from _of_records(records.json_records(file, label), label, how, note)
        elif kind in ("csv", "tsv"):
            delimiters = "\t" if kind == "tsv" else tables.DELIMITERS
            table, field = tables.find_table(head, settings, delimiters)
            rows = tables.table_records(file, label, table, field, settings, how.checks_rows, note)
            yield from _of_records(rows, label, how, note)
        else:
            blocks: Iterable[str] = iter(lambda: file.read(BLOCK), "")
            if how.trim:
                blocks = how.trim(iter(lambda: file.readline(BLOCK), ""), head, note)
            blocks = _stripped(normalized_blocks(blocks), settings, note)
            if kind == "lines":
                blocks = (re.sub("\n+", END_OF_TEXT, block) for block in blocks)
            yield from _separate(blocks)


def _of_records(found: records.Records, label: str, how: FileFormat, note: Note) -> Pieces:
    found, settings = records.with_text_field(found, label, how.settings, note)
    follows_chats = False
    for place, record in found:
        if isinstance(record, dict):
            is_chat = settings.takes_as_chat(record)
            if is_chat or (follows_chats and settings.text_field not in record):
                follows_chats = True
                chat = how.read_chat(place, record, how.kind, settings.ignore_fields or ())
                yield from (chat.as_document(), END)
                continue
            if settings.chats and how.checks_rows and "role" in record:
                raise UserError(
                    f"{place}: this row is one message, and a chat is a whole row. Join each "
                    "chat's messages under 'messages'. To train on each as plain text instead, "
                    "set data.chats to false."
                )
            if settings.chats is None and not settings.is_field_stated and has_form(record):
                note("read as plain text; to train on its answers alone, set data.chats to true")
        text = records.text_of(place, record, settings.text_field)
        if not text.isascii() and _SURROGATE.search(text):
            note("holds half of a surrogate pair, read as U+FFFD")
            text = _SURROGATE.sub("\ufffd", text)
        if how.trim:
            text = "".join(how.trim(text.splitlines(True), text, note))
        yield from _separate(_stripped([clean_text(text)], settings, note))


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
