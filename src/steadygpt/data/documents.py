"""The documents in one file, whatever its format.

A reader yields a document as any number of pieces of text and then `END`, so that a document of
any length passes through in little memory.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from steadygpt.data import records, version_one
from steadygpt.data.decoding import (
    BLOCK,
    Note,
    find_encoding,
    normalize,
    normalized_blocks,
    open_text,
)
from steadygpt.data.download import HTML
from steadygpt.data.settings import Format, TextSettings
from steadygpt.data.tokenizer import END_OF_TEXT
from steadygpt.errors import UserError

END = None
Pieces = Iterator[str | None]

GUTENBERG_DROPPED = "Project Gutenberg's header and licence were dropped"
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOTEBOOK = re.compile(r'\s*\{\s*"cells"\s*:')
_GUTENBERG = re.compile(r"^\*{3} ?(START|END) OF TH\w+ PROJECT GUTENBERG.*", re.IGNORECASE | re.M)
# Also with what a download or a shard adds, as in `a.csv (1).gz` and `a.json-00000-of-00002`.
_SUFFIX = re.compile(r"\.(csv|tsv|html?|ipynb)(?: ?\(\d+\)|-\d+-of-\d+|\.(?:gz|gzip|zstd?))*$")


def suffix_of(file: Path) -> str:
    """The part of a file's name that changes how it is read."""
    match = _SUFFIX.search(file.name.lower())
    return f".{match[1]}" if match else version_one.suffix_of(file)


@dataclass
class Reader:
    path: Path
    label: str
    settings: TextSettings
    format: Format  # as stated, and once the file has been opened as it is read
    note: Note

    def documents(self) -> Pieces:
        settings, field = self.settings, self.settings.text_field
        if self.format == "parquet" or (self.format == "auto" and records.is_parquet(self.path)):
            self.format = "parquet"
            yield from self._texts(records.parquet_records(self.path, self.label, field))
            return
        arguments = self.path, self.label, settings.encoding, self.note
        if settings.reading_version == 1:
            self._encoding = version_one.find_encoding(*arguments, settings.earlier_notes)
        else:
            self._encoding = find_encoding(*arguments)
        with self._open() as file:
            head = file.read(BLOCK).lstrip("\ufeff")
        may_be_metadata = self.format == "auto" and suffix_of(self.path) == ".json"
        if self.format == "auto":
            self.format = self._recognize(head)
        with self._open() as file:
            if self.format in ("json", "jsonl"):
                if may_be_metadata:
                    self._require_records()
                yield from self._texts(records.json_records(file, self.label))
            elif self.format in ("csv", "tsv"):
                table = self._table(head)
                yield from self._texts(records.table_records(file, self.label, table, self.note))
            else:
                yield from self._plain(file, head)

    def _open(self) -> AbstractContextManager[TextIO]:
        return open_text(self.path, self.label, self._encoding)

    def _recognize(self, head: str) -> Format:
        """Records without the field are text like any other, unless the field was stated."""
        field, suffix = self.settings.text_field, suffix_of(self.path)
        if suffix in (".json", ".jsonl"):
            return "jsonl"
        if self.settings.reading_version == 1:
            return "text"
        if suffix.startswith((".htm", ".ipynb")) or HTML.match(head[:999]) or _NOTEBOOK.match(head):
            self.note("read with its markup; to train on its text alone, convert it first")
            return "text"
        kind: Format = "text"
        fields: Iterable[str] = ()
        if head.lstrip().startswith(("{", "[")):
            with self._open() as file:
                first = records.first_json_record(file)
            if isinstance(first, dict | str):
                kind, fields = "jsonl", first if isinstance(first, dict) else [field]
        is_named = suffix in (".csv", ".tsv")
        if kind == "text" and (is_named or field in head[:4096]):
            table = records.find_table(head, field)
            is_clear = table.is_regular and (table.header[1:] or self._is_field_first(head))
            if is_named or (is_clear and field in table.columns):
                kind, fields = "csv", table.columns
        if kind == "text" or field in fields or self.settings.is_field_stated:
            return kind
        self.note(f"read as plain text, since {records.no_such_field(field, fields)[:-1]}")
        return "text"

    def _is_field_first(self, head: str) -> bool:
        return self.settings.is_field_stated and head.startswith(f"{self.settings.text_field}\n")

    def _table(self, head: str) -> records.Table:
        field = self.settings.text_field
        table = records.find_table(head, field, *["\t"] * (self.format == "tsv"))
        if field not in table.columns:
            raise UserError(f"{self.label}: {records.no_such_field(field, table.columns)}")
        if table.columns.count(field) > 1:
            raise UserError(f"{self.label}: two columns are called {field!r}. Rename one.")
        return table

    def _require_records(self) -> None:
        try:
            with self._open() as file:
                for place, record in records.json_records(file, self.label):
                    if isinstance(record, str) and self.settings.reading_version == 1:
                        raise UserError(f"{place}: this is not an object")
                    self._text(place, record)
                    break
        except UserError as error:
            with self._open() as file:
                raise records.not_records(file, self.label, error) from None

    def _text(self, place: str, record: object) -> str:
        try:  # a null is an empty document, which is counted and dropped
            return records.text_of(record, self.settings.text_field) or ""
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None

    def _texts(self, found: records.Records) -> Pieces:
        for place, record in found:
            text = self._text(place, record)
            if not text.isascii() and _SURROGATE.search(text):
                self.note("holds half of a surrogate pair, read as U+FFFD")
                text = _SURROGATE.sub("\ufffd", text)
            if self.settings.strip_gutenberg:
                text = "".join(self._without_gutenberg(text.splitlines(True), text))
            yield from text_documents(text)

    def _plain(self, file: TextIO, head: str) -> Pieces:
        blocks: Iterable[str] = iter(lambda: file.read(BLOCK), "")
        if self.settings.strip_gutenberg:
            blocks = self._without_gutenberg(iter(lambda: file.readline(BLOCK), ""), head)
        elif "***" in head and _GUTENBERG.search(head) and self.settings.reading_version > 1:
            self.note(
                "holds Project Gutenberg's header and licence; data.strip_gutenberg drops them"
            )
        blocks = normalized_blocks(blocks)
        if self.format == "lines":
            blocks = (re.sub("\n+", END_OF_TEXT, block) for block in blocks)
        return _separate(blocks)

    def _without_gutenberg(self, lines: Iterable[str], head: str) -> Iterator[str]:
        """What lies between each start marker and its end marker."""
        first = _GUTENBERG.search(head)
        is_inside = not (first and first[1].upper() == "START")
        for line in lines:
            if marker := _GUTENBERG.match(line):
                is_inside = marker[1].upper() == "START"
                self.note(GUTENBERG_DROPPED)
            elif is_inside:
                yield line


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
    return _separate([normalize(text.replace("\r\n", "\n").replace("\r", "\n"))])
