"""One source's documents, cleaned and held in scratch files so that they can be read again."""

import codecs
import hashlib
import re
import sqlite3
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from rensa import RMinHash

from steadygpt import seams
from steadygpt.data.reading.decoding import BLOCK, NotText
from steadygpt.data.reading.documents import END, Inspect, Pieces, Select, example_in, inspect_file
from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import SPLIT_COLUMN, Format, TextSettings
from steadygpt.data.splitting.equality import key_of, key_of_blocks
from steadygpt.errors import UserError
from steadygpt.seams.examples import BringsExamples, Example
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT, no_examples_for
from steadygpt.support import display
from steadygpt.support.display import progress

# Quality and near-duplicates are judged on this much of a document's start.
JUDGED_CHARS = 1 << 20

# MinHash over runs of words. Documents that agree on a whole band are compared; with 16 bands of 8,
# a pair that shares 80% of its runs is compared 95% of the time, and one that shares 90% always.
SHINGLE_WORDS = 5
BANDS, BAND_SIZE = 16, 8
NEAR_SIMILARITY = 0.8

_CLEANING = ("dedup", "min_chars", "max_symbol_share", "max_repeated_lines")
_FOR_TEXT = (*_CLEANING, "encoding", "split", "max_train_bytes")  # settings that tokens ignore

_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|\w+")  # Chinese and Japanese use no spaces
# Combining marks are letters in Indic scripts, Thai and Arabic, though \w leaves them out.
_NOT_SYMBOLS = re.compile(r"[\w\s\u0300-\u036f\u0590-\u0eff]+")


class Cleaner:
    """What it has seen is kept on disk, so memory does not grow with the corpus."""

    def __init__(self, settings: TextSettings, scratch: Path) -> None:
        self.settings = settings
        (scratch / "seen.sqlite").unlink(missing_ok=True)  # of an earlier reading
        self._seen = sqlite3.connect(scratch / "seen.sqlite")
        self._seen.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE exact (digest BLOB PRIMARY KEY) WITHOUT ROWID;
            CREATE TABLE signatures (signature BLOB);
            CREATE TABLE bands (band INTEGER PRIMARY KEY, document INTEGER);
            """
        )

    def close(self) -> None:
        self._seen.close()

    def reason_to_drop(self, start: str, chars: int, digest: bytes) -> str | None:
        """`start` is the document's first `JUDGED_CHARS`; `chars` and `digest` cover all of it."""
        settings = self.settings
        if chars == len(start) and (not start or start.isspace()):
            return "empty"
        if chars < settings.min_chars:
            return "too short"
        if settings.max_symbol_share < 1 and _symbol_share(start) > settings.max_symbol_share:
            return "too many symbols"
        if settings.max_repeated_lines < 1 and _repeated(start) > settings.max_repeated_lines:
            return "repeated lines"
        if settings.dedup == "none":
            return None
        if not self._seen.execute("INSERT OR IGNORE INTO exact VALUES (?)", (digest,)).rowcount:
            return "exact duplicate"
        if settings.dedup == "near" and self._is_near_duplicate(start):
            return "near duplicate"
        return None

    def _is_near_duplicate(self, text: str) -> bool:
        words = _WORD.findall(text.lower())
        if not words:
            return False
        starts = range(max(1, len(words) - SHINGLE_WORDS + 1))
        minhash = RMinHash(num_perm=BANDS * BAND_SIZE, seed=0)
        minhash.update([" ".join(words[i : i + SHINGLE_WORDS]) for i in starts])
        signature = np.array(minhash.digest(), np.uint32)
        bands = [
            int.from_bytes(hashlib.blake2b(band.tobytes(), digest_size=7).digest())
            for band in signature.reshape(BANDS, BAND_SIZE)
        ]
        candidates = self._seen.execute(
            "SELECT signature FROM signatures WHERE rowid IN "
            f"(SELECT document FROM bands WHERE band IN ({','.join('?' * BANDS)}))",
            bands,
        )
        for (other,) in candidates:
            if np.mean(signature == np.frombuffer(other, np.uint32)) >= NEAR_SIMILARITY:
                return True
        added = self._seen.execute("INSERT INTO signatures VALUES (?)", (signature.tobytes(),))
        rows = [(band, added.lastrowid) for band in bands]
        self._seen.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", rows)
        return False


def _symbol_share(text: str) -> float:
    return len(_NOT_SYMBOLS.sub("", text)) / len(text)


def _repeated(text: str) -> float:
    """The share of non-blank lines that repeat an earlier one."""
    lines = [stripped for line in text.split("\n") if (stripped := line.strip())]
    return 1 - len(set(lines)) / len(lines) if lines else 0.0


Span = tuple[int, int]  # of bytes in the spool


class Document(NamedTuple):
    start: int
    end: int
    chars: int
    bucket: int  # a hash of the seed and the text, by which it may be held out


BUCKETS = 1 << 16
_CONTINUATION = bytes(range(0x80, 0xC0))
_DOCUMENT = struct.Struct("<QQQH")


def read_rows(path: Path, row: struct.Struct) -> Iterator[tuple[int, ...]]:
    with path.open("rb") as file:
        while block := file.read(row.size * 4096):
            yield from row.iter_unpack(block)


@dataclass(slots=True)
class _Draft:
    """What is known of the document that is being written."""

    digest: "hashlib._Hash"  # of the seed and its text
    start: str = ""  # its first `JUDGED_CHARS`
    chars: int = 0
    size_bytes: int = 0  # in the spool
    example: Example | None = None


class Spool:
    def __init__(
        self,
        source: Source,
        settings: TextSettings,
        stated: Format,
        cleaner: Cleaner,
        path: Path,
        select: Select | None = None,
        inspect: Inspect = inspect_file,
    ) -> None:
        self.source = source
        self.path = path
        self._select = select
        self._inspect = inspect
        self.files: set[Path] = set()  # that were read
        self.formats: set[str] = set()  # that its files were read as
        self.documents = self.chars = self.bytes = 0
        self.has_examples = self.has_plain_text = self.is_one_text = False
        self.dropped: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        # What was inferred or mended, and in which files.
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._text_path, self._index_path = path.with_suffix(".text"), path.with_suffix(".index")
        with (
            self._text_path.open("wb") as text,
            self._index_path.open("wb") as index,
            progress("Reading", len(source.files), " files") as bar,
        ):
            for file in source.files:
                try:
                    pieces = self._read(file, settings, stated)
                    self._add(pieces, text, index, cleaner, settings.split_seed)
                    self.files.add(file)
                except NotText as error:
                    if not source.is_collection:
                        raise
                    self.skipped[error.kind] += 1
                    self._notes[f"skipped, as {error.kind}"].append(source.label(file))
                bar.update()

    def _read(self, file: Path, settings: TextSettings, stated: Format) -> Pieces:
        label = self.source.label(file)

        def note(what: str) -> None:
            if self._notes[what][-1:] != [label]:
                self._notes[what].append(label)

        try:
            how = self._inspect(file, label, settings, stated, note)
            yield from how.documents(file, label, note, self._select)
            self.formats.add(how.kind)
            self.is_one_text = how.is_one_text and len(self.source.files) == 1
        except PermissionError:
            raise UserError(f"{label} may not be read. Change its permissions.") from None

    def _add(
        self, pieces: Pieces, text: BinaryIO, index: BinaryIO, cleaner: Cleaner, seed: int
    ) -> None:
        """Write a file's documents to the spool, and index those that cleaning keeps."""
        seeded = hashlib.sha256(f"{seed} ".encode())
        draft = _Draft(seeded.copy())
        for piece in pieces:
            if piece is END:
                self._end_document(draft, text, index, cleaner, seed)
                draft = _Draft(seeded.copy())
                continue
            encoded = piece.encode()
            draft.size_bytes += text.write(encoded)
            draft.example = example_in(piece)
            if draft.example:  # it is judged by what it says, and not by how it is stored
                self.has_examples = True
                piece = draft.example.text
                encoded = piece.encode()
            draft.digest.update(encoded)
            draft.chars += len(piece)
            draft.start += piece[: JUDGED_CHARS - len(draft.start)]

    def _end_document(
        self, draft: _Draft, text: BinaryIO, index: BinaryIO, cleaner: Cleaner, seed: int
    ) -> None:
        """Drop the document that has just been written, or add it to the index."""
        example = draft.example
        hashed = draft.digest.digest()[:16]
        reason = example.reason_to_drop if example else None
        reason = reason or cleaner.reason_to_drop(draft.start, draft.chars, hashed)
        if reason:
            self.dropped[reason] += 1
            text.seek(self.bytes)  # the next document is written over it
            return
        if example and example.held_out_by:
            hashed = hashlib.sha256(f"{seed} {example.held_out_by}".encode()).digest()
        bucket = int.from_bytes(hashed[:2])
        index.write(_DOCUMENT.pack(self.bytes, self.bytes + draft.size_bytes, draft.chars, bucket))
        self.has_plain_text |= not example
        self.documents += 1
        self.chars += draft.chars
        self.bytes += draft.size_bytes

    def require_text(self) -> None:
        if self.documents:
            return
        losses = [f"{display.counted(n, 'document')}: {why}" for why, n in self.dropped.items()]
        losses += [f"{display.counted(n, 'file')}: {why}" for why, n in self.skipped.items()]
        filtered = set(self.dropped) - {"empty"}
        is_cleaned = filtered & {"too short", "too many symbols", "repeated lines"}
        remedy = "Loosen the cleaning settings." if is_cleaned else "Check data.path."
        detail = f" ({'; '.join(losses)})" if filtered or self.skipped else ""
        raise UserError(f"{self.source.name} is empty or has no text to train on{detail}. {remedy}")

    def take_notes_of(self, other: "Spool") -> None:
        self.skipped += other.skipped
        self.dropped += other.dropped
        for what, files in other._notes.items():
            self._notes[what].extend(files)

    def notices(self) -> list[str]:
        return [f"{display.first_and_more(files)}: {what}." for what, files in self._notes.items()]

    @property
    def kind(self) -> str:
        if self.has_examples:
            return EXAMPLE_FORMAT
        return "records" if self.formats - {"text", "lines"} else "text"

    def open(self) -> BinaryIO:
        return self._text_path.open("rb")

    def index(self) -> Iterator[Document]:
        return map(Document._make, read_rows(self._index_path, _DOCUMENT))

    def keys(self, key_of_example: Callable[[Example], bytes]) -> Iterator[tuple[Document, bytes]]:
        """Yield each document with a digest that equal ones share, or with its example's key."""
        with self.open() as file:
            for document in self.index():
                file.seek(document.start)
                size = document.end - document.start
                if self.has_examples or size <= BLOCK:
                    text = file.read(size).decode()
                    example = example_in(text)
                    yield document, key_of_example(example) if example else key_of(text)
                else:
                    blocks = (file.read(min(BLOCK, size - at)) for at in range(0, size, BLOCK))
                    yield document, key_of_blocks(blocks)

    def keep_only(self, documents: Iterable[Document], reason: str) -> None:
        """Drop the other documents from the index. Their text stays where it is."""
        draft = self._index_path.with_suffix(".index_draft")
        kept = 0
        with draft.open("wb") as index:
            for document in documents:
                index.write(_DOCUMENT.pack(*document))
                kept += 1
        draft.replace(self._index_path)
        self.dropped += Counter({reason: self.documents - kept})
        self.documents = kept

    def read(self, documents: Iterable[Iterable[Span]]) -> Pieces:
        decoder = codecs.getincrementaldecoder("utf-8")()
        with self.open() as file:
            for spans in documents:
                for start, end in spans:
                    file.seek(start)
                    for position in range(start, end, BLOCK):
                        yield decoder.decode(file.read(min(BLOCK, end - position)))
                yield END

    def bytes_at(self, start: int, count: int) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read(max(0, min(count, self.bytes - start)))

    def whole_character(self, offset: int) -> int:
        """Return the offset, or if that is inside a character, the next character's."""
        after = self.bytes_at(offset, 4)
        return offset + len(after) - len(after.lstrip(_CONTINUATION))

    def byte_offset(self, char_offset: int, start: int = 0) -> int:
        """Return the byte offset that lies so many characters after the byte offset `start`."""
        offset = start
        for piece in filter(None, self.read([[(start, self.bytes)]])):
            if char_offset <= len(piece):
                return offset + len(piece[:char_offset].encode())
            offset += len(piece.encode())
            char_offset -= len(piece)
        return offset


def _settings_for_examples(settings: TextSettings) -> list[str]:
    """Name the stated settings that have no effect without examples."""
    names = []
    for addon in seams.addons_with(BringsExamples):
        names += addon.settings_for_examples(settings)
    if {name.lower() for name in settings.ignore_fields or ()} - {SPLIT_COLUMN}:
        names.append("ignore_fields")
    return sorted(names)


def idle_settings(settings: TextSettings, kinds: set[str], prefix: str = "data.") -> list[str]:
    """Notices for the settings that no source has used."""
    notices = []
    if settings.is_field_stated and not {"records", EXAMPLE_FORMAT} & kinds:
        why = f"no source has records (for a table, set {prefix}format to csv)"
        notices.append(f"No effect, since {why}: {prefix}text_field.")
    if EXAMPLE_FORMAT not in kinds:
        notices += [no_examples_for(prefix + name) for name in _settings_for_examples(settings)]
    changed = [name for name in _FOR_TEXT if getattr(settings, name) != getattr(TextSettings, name)]
    if changed and "tokens" in kinds:
        effect = "No effect on the tokens" if len(kinds) > 1 else "No effect"
        names = ", ".join(prefix + name for name in changed)
        notices.append(f"{effect}, since tokens are taken as they are: {names}.")
    return notices
