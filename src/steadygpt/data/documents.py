"""The documents in one file, whatever its format.

A reader yields a document as any number of pieces of text and then `END`, so that a document of
any length passes through in little memory.
"""

import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from steadygpt.data import decoding, formats, gutenberg, records, tables, version_one, version_two
from steadygpt.data.chats import Chat, has_form
from steadygpt.data.decoding import BLOCK, Note, normalize, normalized_blocks
from steadygpt.data.settings import Format, TextSettings
from steadygpt.data.tokenizer import END_OF_TEXT

END = None
Pieces = Iterator[str | None]

_SURROGATE = re.compile("[\ud800-\udfff]")


def read_documents(
    path: Path, label: str, settings: TextSettings, kind: Format, note: Note
) -> Generator[str | None, None, Format]:
    """Returns the format that the file was read as."""
    about = path, label, settings.encoding, note
    if kind == "parquet" or (kind == "auto" and records.is_parquet(path)):
        yield from _of_records(
            records.parquet_records(path, label, settings), label, settings, note
        )
        return "parquet"
    if settings.reading_version == 1:
        encoding = version_one.find_encoding(*about, settings.earlier_notes)
    elif settings.reading_version == 2:
        encoding = decoding.find_encoding(*about, is_damaged=version_two.is_damaged)
    else:
        encoding = decoding.find_encoding(*about)
    with decoding.open_text(path, label, encoding) as file:
        head = file.read(BLOCK).lstrip("\ufeff")
        file.seek(0)
        kind = (
            formats.recognize(file, head, path, label, settings, note) if kind == "auto" else kind
        )
        file.seek(0)
        if kind in ("json", "jsonl"):
            yield from _of_records(records.json_records(file, label), label, settings, note)
        elif kind in ("csv", "tsv"):
            table, field = tables.find_table(head, settings, *["\t"] * (kind == "tsv"))
            rows = tables.table_records(file, label, table, field, settings, note)
            yield from _of_records(rows, label, settings, note)
        else:
            blocks: Iterable[str] = iter(lambda: file.read(BLOCK), "")
            if settings.strip_gutenberg and settings.reading_version < 3:
                lines = iter(lambda: file.readline(BLOCK), "")
                blocks = version_two.without_gutenberg(lines, head, note)
            blocks = _stripped(normalized_blocks(blocks), settings, note)
            if kind == "lines":
                blocks = (re.sub("\n+", END_OF_TEXT, block) for block in blocks)
            yield from _separate(blocks)
    return kind


def _of_records(found: records.Records, label: str, settings: TextSettings, note: Note) -> Pieces:
    found, settings = records.with_text_field(found, label, settings, note)
    follows_chats = False
    for place, record in found:
        if isinstance(record, dict):
            is_chat = settings.takes_as_chat(record)
            if is_chat or (follows_chats and settings.text_field not in record):
                follows_chats = True
                yield from (Chat.from_record(place, record).as_document(), END)
                continue
            if settings.chats is None and not settings.is_field_stated and has_form(record):
                note("read as plain text; to train on its answers alone, set data.chats to true")
        text = records.text_of(place, record, settings.text_field)
        if not text.isascii() and _SURROGATE.search(text):
            note("holds half of a surrogate pair, read as U+FFFD")
            text = _SURROGATE.sub("\ufffd", text)
        if settings.strip_gutenberg and settings.reading_version < 3:
            text = "".join(version_two.without_gutenberg(text.splitlines(True), text, note))
        yield from _separate(_stripped([_with_line_feeds(text)], settings, note))


def _stripped(blocks: Iterable[str], settings: TextSettings, note: Note) -> Iterable[str]:
    is_wanted = settings.strip_gutenberg and settings.reading_version > 2
    return gutenberg.without_gutenberg(blocks, note) if is_wanted else blocks


def _separate(blocks: Iterable[str]) -> Pieces:
    """A literal end-of-text marker ends a document, wherever it stands."""
    held, is_ended = "", False
    for block in blocks:
        *ended, held = (held + block).split(END_OF_TEXT)
        is_ended = is_ended or bool(ended)
        for text in ended:
            yield text
            yield END
        if len(held) > BLOCK // 2:  # all but what could be the start of a marker
            yield held[: -len(END_OF_TEXT)]
            held = held[-len(END_OF_TEXT) :]
    if held or not is_ended:
        yield held
        yield END


def text_documents(text: str) -> Pieces:
    """A string, read as a file's text would be."""
    return _separate([_with_line_feeds(text)])


def _with_line_feeds(text: str) -> str:
    return normalize(text.replace("\r\n", "\n").replace("\r", "\n"))
