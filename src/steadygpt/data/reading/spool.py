"""One source's documents, cleaned and held in scratch files so that they can be read again.

Those files are the *spool*. An example, like a chat, is stored as one document.
"""

import codecs
import hashlib
import re
import sqlite3
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from steadygpt.data.reading.decoding import BLOCK, NotText
from steadygpt.data.reading.documents import END, Inspect, Pieces, Select, example_in, inspect_file
from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import Format, TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.files import Opener
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT
from steadygpt.support import display
from steadygpt.support.display import progress

if TYPE_CHECKING:
    from steadygpt.seams.example_kinds import Example

# Quality and near-duplicates are judged on this much of a document's start.
JUDGED_CHARS = 1 << 20

BUCKETS = 1 << 16  # into which documents are hashed, to be held out whole
_DOCUMENT = struct.Struct("<QQQH")  # a `Document`, as a row of the index
_ROWS_AT_ONCE = 4096
_DIGEST_BYTES = 16  # of a document's SHA-256, which are enough to find its duplicates
_CONTINUATION = bytes(range(0x80, 0xC0))  # the bytes of UTF-8 that begin no character
# Letters, digits and white space. Combining marks are letters in Indic scripts, Thai and Arabic,
# though \w leaves them out.
_NOT_SYMBOLS = re.compile(r"[\w\s\u0300-\u036f\u0590-\u0eff]+")

Span = tuple[int, int]  # the start and the end of some bytes in the spool


class Cleaner:
    """Decides which documents to drop: empty ones, poor ones and duplicates.

    What it has seen is kept on disk, so memory does not grow with the corpus.
    """

    def __init__(self, settings: TextSettings, scratch: Path) -> None:
        self.settings = settings
        (scratch / "seen.sqlite").unlink(missing_ok=True)  # of an earlier reading
        self._seen = sqlite3.connect(scratch / "seen.sqlite")
        self._seen.execute("PRAGMA journal_mode = OFF")
        self._seen.execute("CREATE TABLE exact (digest BLOB PRIMARY KEY) WITHOUT ROWID")
        self._near_duplicates = None
        if settings.dedup == "near":
            from steadygpt.data.reading.near_duplicates import NearDuplicates

            self._near_duplicates = NearDuplicates(self._seen)

    def close(self) -> None:
        self._seen.close()

    def reason_to_drop(self, head: str, chars: int, digest: bytes) -> str | None:
        """Say why to drop a document, judged by its head. One that is kept is remembered."""
        settings = self.settings
        is_whole = chars == len(head)
        if is_whole and (not head or head.isspace()):
            return "empty"
        if chars < settings.min_chars:
            return "too short"
        # A limit of 1 is off, and then the share is not even measured.
        if settings.max_symbol_share < 1 and _symbol_share(head) > settings.max_symbol_share:
            return "too many symbols"
        if settings.max_repeated_lines < 1 and _repeated_share(head) > settings.max_repeated_lines:
            return "repeated lines"
        if settings.dedup == "none":
            return None
        # The insert changes no row if the digest is already there.
        is_new = self._seen.execute("INSERT OR IGNORE INTO exact VALUES (?)", (digest,)).rowcount
        if not is_new:
            return "exact duplicate"
        if self._near_duplicates and self._near_duplicates.is_repeat(head):
            return "near duplicate"
        return None


def _symbol_share(text: str) -> float:
    """Return the share of the characters that are neither letters, digits nor white space."""
    return len(_NOT_SYMBOLS.sub("", text)) / len(text)


def _repeated_share(text: str) -> float:
    """Return the share of the non-blank lines that repeat an earlier one."""
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    if not lines:
        return 0.0
    return 1 - len(set(lines)) / len(lines)


class Document(NamedTuple):
    """Where one document lies in a spool, in bytes."""

    start: int
    end: int
    chars: int
    bucket: int  # a hash of the seed and the text, by which it may be held out


def read_rows(path: Path, row: struct.Struct) -> Iterator[tuple[int, ...]]:
    """Yield the rows of a file of packed integers, reading it in blocks."""
    with path.open("rb") as file:
        while block := file.read(row.size * _ROWS_AT_ONCE):
            yield from row.iter_unpack(block)


@dataclass(slots=True)
class _Draft:
    """What is known of the document that is being written."""

    digest: "hashlib._Hash"  # of the seed and its text
    head: str = ""  # its first `JUDGED_CHARS`
    chars: int = 0
    size_bytes: int = 0  # in the spool
    example: "Example | None" = None


class Spool:
    """The kept documents of some files: their UTF-8 end to end, and an index of where each lies.

    Making one reads and cleans the files. All later steps read the spool, whatever the files'
    formats and encodings were.
    """

    def __init__(
        self,
        source: Source,
        settings: TextSettings,
        stated_format: Format,
        cleaner: Cleaner,
        path: Path,
        select: Select | None = None,
        inspect: Inspect = inspect_file,
    ) -> None:
        """Read the source's files in `stated_format`, into scratch files named like `path`.

        `select` picks the rows to read, and None reads all. `inspect` finds out each file's format.
        """
        self.source = source
        self.path = path
        self._text_path = path.with_suffix(".text")
        self._index_path = path.with_suffix(".index")
        self._select = select
        self._inspect = inspect

        self.files: set[Path] = set()  # that were read
        self.formats: set[str] = set()  # that its files were read as
        self.openers: dict[Path, Opener] = {}  # of those that an add-on opened
        self.documents = 0
        self.chars = 0
        self.bytes = 0
        self.has_examples = False
        self.has_plain_text = False
        self.is_one_text = False  # one file of plain text, however many documents it holds
        self.dropped: Counter[str] = Counter()  # documents, by the reason
        self.skipped: Counter[str] = Counter()  # files, by the reason
        # What was inferred or mended, and in which files.
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._fill(settings, stated_format, cleaner)

    def _fill(self, settings: TextSettings, stated_format: Format, cleaner: Cleaner) -> None:
        """Read all files into the spool. Of a folder or a glob, skip those that are not text."""
        with (
            self._text_path.open("wb") as text_file,
            self._index_path.open("wb") as index_file,
            progress("Reading", len(self.source.files), " files") as bar,
        ):
            for file in self.source.files:
                try:
                    pieces = self._read(file, settings, stated_format)
                    self._add(pieces, text_file, index_file, cleaner, settings.split_seed)
                    self.files.add(file)
                except NotText as error:
                    if not self.source.is_collection:
                        raise
                    text_file.seek(self.bytes)  # any unfinished document is written over
                    self.skipped[error.kind] += 1
                    self._notes[f"skipped, as {error.kind}"].append(self.source.label(file))
                bar.update()

    def _read(self, file: Path, settings: TextSettings, stated_format: Format) -> Pieces:
        """Yield one file's documents, and record its format and its reader's notes."""
        label = self.source.label(file)

        def note(message: str) -> None:
            labels = self._notes[message]
            if not labels or labels[-1] != label:  # once for each file
                labels.append(label)

        try:
            file_format = self._inspect(file, label, settings, stated_format, note)
            yield from file_format.documents(file, label, note, self._select)
            self.formats.add(file_format.kind)
            if file_format.opener:
                self.openers[file] = file_format.opener
            self.is_one_text = file_format.is_one_text and len(self.source.files) == 1
        except PermissionError:
            raise UserError(f"{label} may not be read. Change its permissions.") from None

    def _add(
        self, pieces: Pieces, text_file: BinaryIO, index_file: BinaryIO, cleaner: Cleaner, seed: int
    ) -> None:
        """Write a file's documents to the spool, and index those that cleaning keeps."""
        # A document's hash finds its duplicates, and also decides whether it is held out. The hash
        # begins with the split's seed, so that another seed holds out other documents.
        seeded = hashlib.sha256(f"{seed} ".encode())
        draft = _Draft(seeded.copy())
        for piece in pieces:
            if piece is END:
                self._end_document(draft, text_file, index_file, cleaner, seed)
                draft = _Draft(seeded.copy())
                continue
            encoded = piece.encode()
            draft.size_bytes += text_file.write(encoded)
            # An example, like a chat, comes serialized as one piece. Plain text gives None.
            draft.example = example_in(piece)
            if draft.example:  # hash and measure its text, and not its serialized form
                self.has_examples = True
                piece = draft.example.text
                encoded = piece.encode()
            draft.digest.update(encoded)
            draft.chars += len(piece)
            room_chars = JUDGED_CHARS - len(draft.head)
            draft.head += piece[:room_chars]

    def _end_document(
        self, draft: _Draft, text_file: BinaryIO, index_file: BinaryIO, cleaner: Cleaner, seed: int
    ) -> None:
        """Drop the document that has just been written, or add it to the index.

        Its bytes are already in `text_file`, after the `self.bytes` bytes of the kept documents.
        """
        example = draft.example
        digest = draft.digest.digest()[:_DIGEST_BYTES]
        reason = example.reason_to_drop if example else None
        if not reason:
            reason = cleaner.reason_to_drop(draft.head, draft.chars, digest)
        if reason:
            self.dropped[reason] += 1
            text_file.seek(self.bytes)  # the next document is written over it
            return

        # The hash bucket later decides between training, validation and test. A preference pair is
        # hashed by its prompt (`held_out_by`), so that all pairs for one prompt stay together.
        if example and example.held_out_by:
            digest = hashlib.sha256(f"{seed} {example.held_out_by}".encode()).digest()
        bucket = int.from_bytes(digest[:2])  # two bytes give one of the `BUCKETS`
        start_byte = self.bytes
        end_byte = start_byte + draft.size_bytes
        index_file.write(_DOCUMENT.pack(start_byte, end_byte, draft.chars, bucket))
        if not example:
            self.has_plain_text = True
        self.documents += 1
        self.chars += draft.chars
        self.bytes += draft.size_bytes

    def require_text(self) -> None:
        """Refuse the source if no document is left of it, and say what became of its text."""
        if self.documents:
            return
        losses = []
        for reason, count in self.dropped.items():
            losses.append(f"{display.counted(count, 'document')}: {reason}")
        for reason, count in self.skipped.items():
            losses.append(f"{display.counted(count, 'file')}: {reason}")
        is_only_empty = set(self.dropped) <= {"empty"} and not self.skipped
        detail = "" if is_only_empty else f" ({'; '.join(losses)})"

        is_filtered = set(self.dropped) & {"too short", "too many symbols", "repeated lines"}
        remedy = "Loosen the cleaning settings." if is_filtered else "Check data.path."
        raise UserError(f"{self.source.name} is empty or has no text to train on{detail}. {remedy}")

    def take_notes_of(self, other: "Spool") -> None:
        """Add another spool's notes, skipped files and dropped documents to this spool's."""
        self.skipped += other.skipped
        self.dropped += other.dropped
        for message, labels in other._notes.items():
            self._notes[message].extend(labels)

    def notices(self) -> list[str]:
        """Return each note once, with the files that it was made on."""
        return [
            f"{display.first_and_more(labels)}: {message}."
            for message, labels in self._notes.items()
        ]

    @property
    def kind(self) -> str:
        """What the data card calls this text: examples, records or plain text."""
        if self.has_examples:
            return EXAMPLE_FORMAT
        return "text" if self.formats <= {"text", "lines"} else "records"

    def open(self) -> BinaryIO:
        """Open the file with the documents' bytes."""
        return self._text_path.open("rb")

    def index(self) -> Iterator[Document]:
        """Yield where each document lies, in order."""
        return map(Document._make, read_rows(self._index_path, _DOCUMENT))

    def keep_only(self, documents: Iterable[Document], reason: str) -> None:
        """Rewrite the index with only these documents, and count the others as dropped.

        The dropped documents' bytes stay in the spool, so no offset changes.
        """
        new_index_path = self._index_path.with_suffix(".index_draft")
        kept_count = 0
        with new_index_path.open("wb") as index:
            for document in documents:
                index.write(_DOCUMENT.pack(*document))
                kept_count += 1
        new_index_path.replace(self._index_path)
        if kept_count < self.documents:
            self.dropped[reason] += self.documents - kept_count
        self.documents = kept_count

    def read(self, documents: Iterable[Iterable[Span]]) -> Pieces:
        """Yield documents, each given as its spans of the spool, in pieces and then `END`."""
        decoder = codecs.getincrementaldecoder("utf-8")()  # a block may end inside a character
        with self.open() as file:
            for spans in documents:
                for start, end in spans:
                    file.seek(start)
                    for position in range(start, end, BLOCK):
                        yield decoder.decode(file.read(min(BLOCK, end - position)))
                yield END

    def bytes_at(self, start: int, count: int) -> bytes:
        """Read up to `count` bytes from the offset `start`, and stop at the last document's end.

        Beyond that end, the file may still hold the bytes of a dropped document.
        """
        with self.open() as file:
            file.seek(start)
            bytes_left = max(0, self.bytes - start)
            return file.read(min(max(0, count), bytes_left))

    def whole_character(self, offset: int) -> int:
        """Move a byte offset forward to the start of a character, so that a cut splits none."""
        next_bytes = self.bytes_at(offset, 4)  # the length of the longest character in UTF-8
        from_next_character = next_bytes.lstrip(_CONTINUATION)
        continuation_count = len(next_bytes) - len(from_next_character)
        return offset + continuation_count

    def byte_offset(self, char_offset: int, start: int = 0) -> int:
        """Return the byte offset that lies `char_offset` characters after the byte `start`."""
        offset = start
        chars_left = char_offset
        to_the_end = [(start, self.bytes)]
        for piece in filter(None, self.read([to_the_end])):  # without the closing `END`
            if chars_left <= len(piece):
                return offset + len(piece[:chars_left].encode())
            offset += len(piece.encode())
            chars_left -= len(piece)
        return offset
