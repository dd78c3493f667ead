"""The documents in one file, whatever its format.

A reader yields a document as any number of pieces of text and then `END`, so that a document of
any length passes through in little memory.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadygpt.data.reading import decoding, formats, gutenberg
from steadygpt.data.reading.decoding import BLOCK, Note, NotText, clean_text, normalized_blocks
from steadygpt.data.reading.opening import OPENING_FORMATS, opener_for
from steadygpt.data.reading.pretokenized import is_tokens
from steadygpt.data.settings import Format, TextSettings
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT
from steadygpt.seams.examples import example_kind
from steadygpt.seams.files import FileToOpen, Opener
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT
from steadygpt.seams.shipped_files import EPUB, OPEN_DOCUMENT, PDF, RTF, WORD, kind_of

if TYPE_CHECKING:
    from steadygpt.seams.example_kinds import Example, ExampleKind

END = None  # stands after a document's last piece
Pieces = Iterator[str | None]
Records = Iterator[tuple[str, Any]]  # each row after its place, like "a.csv, line 3"
Select = Callable[[Path, Records, Note], Records]  # which of a file's rows to read

# The kinds of document that have no raw text, and what a message calls each.
_BINARY_DOCUMENTS = {
    PDF: "a PDF",
    WORD: "a Word document",
    EPUB: "an e-book",
    OPEN_DOCUMENT: "an OpenDocument file",
}


@dataclass(frozen=True)
class FileFormat:
    """How one file is read."""

    kind: Format
    encoding: str
    settings: TextSettings
    is_one_text: bool = False  # so it is split by position, and not document by document
    opener: Opener | None = field(default=None, kw_only=True)  # of an add-on, as for a PDF

    def documents(self, path: Path, label: str, note: Note, select: Select | None) -> Pieces:
        """Yield the file's documents: from an add-on's opener, from plain text, or from rows."""
        if self.opener:
            for text in self.opener.read(FileToOpen(path, label, self.settings.encoding, note)):
                yield from self.of_text(text, note)
            return
        if self.kind in ("text", "lines"):
            with decoding.open_text(path, label, self.encoding) as file:
                blocks = iter(lambda: file.read(BLOCK), "")  # reads until the file ends with ""
                yield from self.of_text(blocks, note)
            return
        from steadygpt.data.reading.rows import documents_of_rows

        rows = self.rows(path, label, note)
        if select:
            rows = select(path, rows, note)
        yield from documents_of_rows(self, rows, label, note)

    def of_text(self, blocks: Iterable[str], note: Note) -> Pieces:
        """Yield the documents in a plain text, which comes in blocks."""
        blocks = self._without_gutenberg(normalized_blocks(blocks), note)
        if self.kind == "lines":  # each line is a document
            blocks = (re.sub("\n+", END_OF_TEXT, block) for block in blocks)
        return _split_at_end_of_text(blocks)

    def _without_gutenberg(self, blocks: Iterable[str], note: Note) -> Iterable[str]:
        """Take out Project Gutenberg's header and licence, if the settings ask for that."""
        if self.settings.strip_gutenberg:
            return gutenberg.without_gutenberg(blocks, note)
        return blocks

    # The steps of reading rows, which the reader of an earlier release may replace

    def rows(self, path: Path, label: str, note: Note) -> Records:
        """Yield the rows of a JSON, CSV or Parquet file."""
        from steadygpt.data.reading.rows import rows_in

        return rows_in(self, path, label, note)

    def of_field(self, text: str, note: Note) -> Pieces:
        """Yield the documents in one row's text."""
        return _split_at_end_of_text(self._without_gutenberg([clean_text(text)], note))

    def check_first_rows(self, rows: list[dict[str, Any]], label: str) -> None:
        """Refuse the file if it is unclear whether its rows are examples, like chats, or text.

        `rows` are the file's first rows that have an example's fields. The add-on that reads
        examples does the check, unless the user has chosen plain text.
        """
        is_plain_by_choice = self.settings.is_field_stated or self.settings.wants_examples is False
        if self.settings.wants_examples or not is_plain_by_choice:
            self.example_kind(label).check_first_rows(self, label, rows)

    def example_kind(self, label: str) -> "ExampleKind":
        """Return the add-on's handler for rows like chats. Refuse the file if there is none."""
        subject_of_refusal = f"{label}, whose rows have the fields of {EXAMPLE_FORMAT},"
        return example_kind(subject_of_refusal)


Inspect = Callable[[Path, str, TextSettings, Format, Note], FileFormat]


def inspect_file(
    path: Path, label: str, settings: TextSettings, kind: Format, note: Note
) -> FileFormat:
    """Find out how to read a file: through an add-on, as for a PDF, or directly."""
    if kind in OPENING_FORMATS:  # only `auto` and `lines` let an add-on open the file
        opener = opener_for(path, label)
        if opener:
            # The encoding is empty, since the opener gives text and not bytes.
            return FileFormat("text" if kind == "auto" else kind, "", settings, opener=opener)
        return inspect_raw_file(path, label, settings, kind, note)

    # Any other format reads the file's own bytes, so refuse a binary document like a PDF.
    document_kind = kind_of(path, decoding.start_of(path, label))
    if document_kind in _BINARY_DOCUMENTS:
        raise NotText(label, _BINARY_DOCUMENTS[document_kind], decoding.OPEN_IT)
    # The user asks for an RTF's source, which `find_encoding` would refuse as a document.
    if kind == "text" and document_kind == RTF:
        return FileFormat(kind, "latin-1", settings, is_one_text=True)  # RTF is written in ASCII
    return inspect_raw_file(path, label, settings, kind, note)


def inspect_raw_file(
    path: Path, label: str, settings: TextSettings, kind: Format, note: Note
) -> FileFormat:
    """Detect the encoding of a file that no add-on opens, and its format if `kind` is `auto`."""
    if kind == "auto" and is_tokens(path):
        raise NotText(label, "a file of tokens, which data.format tokens would read")
    if kind == "parquet" or (kind == "auto" and formats.is_parquet(path)):
        return FileFormat("parquet", encoding="", settings=settings)
    encoding = decoding.find_encoding(path, label, settings.encoding, note)
    if kind == "auto":
        with decoding.open_text(path, label, encoding) as file:
            kind = formats.recognize(file, path, label, settings, note)
    return FileFormat(kind, encoding, settings, is_one_text=kind == "text")


def _split_at_end_of_text(blocks: Iterable[str]) -> Pieces:
    """Cut a text into documents at each literal `<|endoftext|>`, and yield `END` after each."""
    pending = ""  # the text after the last marker, that has not been yielded yet
    has_seen_marker = False
    for block in blocks:
        *ended_texts, pending = (pending + block).split(END_OF_TEXT)
        for text in ended_texts:
            has_seen_marker = True
            yield text
            yield END
        if len(pending) > BLOCK // 2:
            # Hold back the tail, which may be the start of a marker that the next block completes.
            tail_chars = len(END_OF_TEXT)
            yield pending[:-tail_chars]
            pending = pending[-tail_chars:]
    # No document follows a marker at the very end. But an empty file gives one empty document, so
    # that it is counted as dropped.
    if pending or not has_seen_marker:
        yield pending
        yield END


def example_in(document: str) -> "Example | None":
    """Return the example, like a chat, that a document encodes. Return None for plain text.

    An example travels among the documents as a string that begins with the end-of-text marker.
    Plain text is split at that marker, so a plain document never contains it.
    """
    return example_kind().example_in(document) if document.startswith(END_OF_TEXT) else None


def whole_documents(pieces: Pieces) -> "Iterator[Example | str]":
    """Yield each document in one piece: as an example, or as plain text."""
    gathered: list[str] = []
    for piece in pieces:
        if piece is END:
            document = "".join(gathered)
            gathered = []
            yield example_in(document) or document
        else:
            gathered.append(piece)


def text_documents(text: str) -> Pieces:
    """Yield the documents in a string, read as a file's text would be."""
    return _split_at_end_of_text([clean_text(text)])
