"""From a file's bytes to clean text: unpacked, decoded, with line feeds and composed accents."""

import codecs
import gzip
import io
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from steadygpt.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Note = Callable[[str], object]  # is told of anything that was inferred or mended

BLOCK = 1 << 18  # the bytes, or characters, that are read at once
SAMPLE = 1 << 14  # the bytes by which a file's kind and encoding are judged
WIDE = ("utf-16", "utf-32")
# "\0\0" as in a zeroed tail, or "\0a\0" as in UTF-16 behind UTF-8.
_ZEROS = re.compile("\0.?\0")
_MOST_COMBINING_MARKS = 1000  # on one letter
_CODE_PAGE_SAMPLE_BYTES = 4 * SAMPLE  # for a file that is not valid UTF-8
_UNFILTERED_BYTES = SAMPLE // 4  # at that sample's start, where lines in ASCII are kept too

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPED_FRAME = b"\x2a\x4d\x18"  # after one byte that varies

# What a file is and what to do about it, by a pattern for the media type that chardet gives.
_SAVE_AS_TEXT = "Save it as plain text"
OPEN_IT = "For its text, read it with data.format auto"
_KINDS_BY_MEDIA_TYPE = {
    "pdf": ("a PDF", OPEN_IT),
    "wordprocessing": ("a Word document", OPEN_IT),
    "spreadsheet": ("a spreadsheet", "Save it as CSV"),
    "document|epub": ("an e-book or Office document", _SAVE_AS_TEXT),
    "zip|-xz|-7z|-tar|rar$": ("an archive", "Unpack it"),
    "sqlite": ("an SQLite database", "Export its text as JSON Lines"),
}
# The same by the first bytes, for files that chardet takes for text.
_KINDS_BY_START = {
    b"{\\rtf": ("a Rich Text (RTF) document", _SAVE_AS_TEXT),
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch the real file with git lfs pull"),
}


class NotText(UserError):
    """A file that is something else. In a folder it is skipped and counted."""

    def __init__(self, label: str, kind: str, remedy: str = "Choose a text file") -> None:
        super().__init__(f"{label} is {kind}, not text that can be trained on. {remedy}.")
        self.kind = kind


class DamagedPacking(UserError):
    """A file whose gzip or zstd is broken or cut short."""


@contextmanager
def open_unpacked(path: Path, label: str) -> Iterator[BinaryIO]:
    """Open a file for its bytes, unpacked if it is gzip or zstd. `label` names it in errors."""
    with path.open("rb") as file:
        magic = file.peek(4)[:4]
        try:
            if magic.startswith(_GZIP_MAGIC):
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file))
            elif magic == _ZSTD_MAGIC or magic[1:] == _ZSTD_SKIPPED_FRAME:
                # A zstd file may begin with a metadata frame, whose first byte varies.
                # `zstd --long` needs a window of up to 2**31 bytes, which is over the default.
                widest_window = {int(zstd.DecompressionParameter.window_log_max): 31}
                yield cast(BinaryIO, zstd.ZstdFile(file, options=widest_window))
            else:
                yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise DamagedPacking(
                f"{label} is a damaged or incomplete archive ({error}). Fetch or pack it again."
            ) from None


@contextmanager
def open_text(path: Path, label: str, encoding: str) -> Iterator[TextIO]:
    """Open a file for its text, unpacked, and with each line end as a line feed."""
    with open_unpacked(path, label) as file:
        yield io.TextIOWrapper(file, encoding)


def start_of(path: Path, label: str) -> bytes:
    """Return a file's first bytes, unpacked, by which its kind is recognized.

    A damaged gzip or zstd file gives the bytes before the damage. The error is raised later, when
    the whole file is read.
    """
    start = b""
    with suppress(DamagedPacking), open_unpacked(path, label) as file:
        while len(start) < SAMPLE:
            # `read1` gives what one step unpacks. `read` would lose it all at an error further on.
            piece = cast(io.BufferedIOBase, file).read1(SAMPLE - len(start))
            if not piece:
                break
            start += piece
    return start


def head_of(file: TextIO) -> str:
    """Return the first block of text, without a byte order mark, and rewind the file."""
    file.seek(0)
    head = file.read(BLOCK).lstrip("\ufeff")
    file.seek(0)
    return head


def read_text(path: Path, label: str, note: Note, most: int = -1) -> str:
    """Read a small file, like a config or a prompt, in any encoding and up to `most` characters."""
    # The encoding is always detected. No flag sets it, so messages suggest none (`setting=""`).
    encoding = find_encoding(path, label, None, lambda what: note(f"{label}: {what}."), setting="")
    with open_text(path, label, encoding) as file:
        return normalize(file.read(most))


def normalize(text: str) -> str:
    """Compose each letter with its accents (NFC), and drop all byte order marks.

    A byte order mark can stand in the middle of a text where files were joined, as by `cat`.
    """
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def clean_text(text: str) -> str:
    """Return a string as it would be read from a file: normalized, and with line feeds."""
    return normalize(text.replace("\r\n", "\n").replace("\r", "\n"))


def normalized_blocks(blocks: Iterable[str]) -> Iterator[str]:
    """Normalize a text that comes in blocks.

    A block may end between a letter and its accent. So each block's last letter, with its accents
    so far, is held back and normalized again together with the next block.
    """
    pending = ""
    for block in blocks:
        text = normalize(pending + block)
        # Step back from the last character, over any accents, to their letter.
        last_letter_index = max(len(text) - 1, 0)
        lowest_index = max(len(text) - _MOST_COMBINING_MARKS, 0)
        while last_letter_index > lowest_index and unicodedata.combining(text[last_letter_index]):
            last_letter_index -= 1
        pending = text[last_letter_index:]
        yield text[:last_letter_index]
    yield pending


# Finding a file's encoding


def find_encoding(
    path: Path, label: str, stated: str | None, note: Note, setting: str = "--data.encoding"
) -> str:
    """Return an encoding in which the whole file is valid, or refuse the file.

    `stated` is the encoding that the user gave. A file that is clearly UTF-8, or has a byte order
    mark, ignores it. `setting` is the flag that messages suggest for stating an encoding, or "" if
    there is no such flag. `note` gets a warning if the result may be wrong.
    """
    bad_offset = first_bad_byte(path, label, "utf-8")
    sample = sample_of(path, label, for_code_page=bad_offset is not None)
    detected = detect(sample, label)
    is_plain_utf8 = bad_offset is None and detected in ("utf-8", "cp1252")  # ASCII gives cp1252
    if is_plain_utf8 and not stated:
        return "utf-8"
    from steadygpt.data.reading.other_encodings import Evidence, settle_encoding

    evidence = Evidence(bad_offset, sample, detected)
    return settle_encoding(path, label, evidence, stated, note, setting)


def sample_of(path: Path, label: str, for_code_page: bool) -> bytes:
    """Return the bytes by which to judge a file's encoding: usually its first bytes.

    Pass `for_code_page` if the file is not valid UTF-8. Lines in ASCII do not tell one code page
    from another, so after a short start the sample then takes only the other lines.
    """
    with open_unpacked(path, label) as file:
        head = file.read(SAMPLE)
        if not for_code_page or b"\0" in head:  # UTF-16/32 or binary cannot be read by lines
            return head
        file.seek(0)
        sample = file.readline(BLOCK)
        while len(sample) < _CODE_PAGE_SAMPLE_BYTES:
            line = file.readline(BLOCK)
            if not line:
                break
            is_near_start = len(sample) <= _UNFILTERED_BYTES
            if is_near_start or not line.isascii():
                sample += line
    return sample


def detect(sample: bytes, label: str) -> str | None:
    """Return the encoding that chardet finds, or None for bytes that are no text.

    A known kind of file, like a PDF, is refused.
    """
    import chardet

    eras = chardet.EncodingEra.ALL & ~chardet.EncodingEra.MAINFRAME  # every encoding but EBCDIC
    # Prefer Windows' supersets, like cp1252 to Latin-1. For Japanese, force its variant, cp932.
    other_shift_jis = ("shift_jis", "shift_jis_2004")
    guess = chardet.detect(
        sample, encoding_era=eras, prefer_superset=True, exclude_encodings=other_shift_jis
    )
    encoding = guess["encoding"]
    media_type = guess["mime_type"] or ""
    _refuse_known_kinds(sample, media_type, label)
    # Refuse any other format that chardet can name. Unknown bytes may still be UTF-16.
    if not encoding and media_type != "application/octet-stream":
        raise NotText(label, f"a binary file ({media_type})")

    # Zeros among bytes beyond ASCII mean a binary file, or UTF-16 that chardet has missed.
    is_unicode = (encoding or "").lower().startswith("utf")
    if b"\0" in sample and not sample.isascii() and not is_unicode:
        return _utf16_by_line_ends(sample)
    return codecs.lookup(encoding).name if encoding else None


def _refuse_known_kinds(sample: bytes, media_type: str, label: str) -> None:
    """Refuse a document, an archive or an image, and say what it is and what to do about it."""
    for pattern, (kind, remedy) in _KINDS_BY_MEDIA_TYPE.items():
        if re.search(pattern, media_type):
            raise NotText(label, kind, remedy)
    for start, (kind, remedy) in _KINDS_BY_START.items():
        if sample.startswith(start):
            raise NotText(label, kind, remedy)
    if media_type.startswith("image/"):
        raise NotText(label, f"a {media_type.removeprefix('image/').upper()} image")


def _utf16_by_line_ends(sample: bytes) -> str | None:
    """Return the kind of UTF-16 in which the sample is printable lines, if there is one.

    Text without spaces, like Chinese, has too few zeros for chardet to see that it is UTF-16.
    """
    for encoding in ("utf-16-le", "utf-16-be"):
        text = sample.decode(encoding, "ignore")
        if "\n" in text and "".join(text.split()).isprintable():
            return encoding
    return None


def first_bad_byte(path: Path, label: str, encoding: str, zeros: bool = True) -> int | None:
    """Return the offset of the first byte that is not valid in this encoding, or None.

    With `zeros`, two NUL characters close together also count as invalid. They are the sign of a
    zeroed tail, or of UTF-16 that was appended to UTF-8.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    bytes_read = 0
    with open_unpacked(path, label) as file:
        while True:
            block = file.read(BLOCK)
            bytes_read += len(block)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                # `error.object` is this block, after any bytes left over from the block before.
                object_offset = bytes_read - len(error.object)
                return object_offset + error.start

            match = _ZEROS.search(text) if zeros and "\0" in text else None
            if match:
                # The match is in characters. Count back in bytes from where the decoded text ends.
                undecoded_bytes = len(decoder.getstate()[0])
                text_end_offset = bytes_read - undecoded_bytes
                mark_bytes = len("".encode(encoding))  # `encode` may add a byte order mark
                bytes_from_match = len(text[match.start() :].encode(encoding)) - mark_bytes
                return text_end_offset - bytes_from_match
            if not block:
                return None
