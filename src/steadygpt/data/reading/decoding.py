"""From a file's bytes to clean text: unpacked, decoded, with line feeds and composed accents.

A *wide* encoding is UTF-16 or UTF-32. A *code page* is an older one, like cp1252. A `label` is what
messages call the file.
"""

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
from typing import BinaryIO, NamedTuple, TextIO, cast

from steadygpt.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Note = Callable[[str], object]  # is told of anything that was inferred or mended

BLOCK = 1 << 18  # the bytes, or characters, that are read at once
SAMPLE = 1 << 14  # the bytes by which a file's kind and encoding are judged
WIDE = ("utf-16", "utf-32")
_CERTAIN = ("utf-8", "utf-8-sig", *WIDE)  # they prove themselves, by their rules or their mark
_SHIFTING = ("iso2022", "utf-7", "hz")  # they switch script by escapes, so all bytes are ASCII
# "\0\0" as in a zeroed tail, or "\0a\0" as in UTF-16 behind UTF-8.
_ZEROS = re.compile("\0.?\0")
# A line of 16 bytes or more with no control character, like b"It was a dark night.\n".
_FIRST_LINE = re.compile(rb"[^\0-\x08\x0e-\x1f]{16,}\n")
_VALID_START = 5  # characters beyond ASCII; no code page begins with so many that are valid UTF-8
_MOST_COMBINING_MARKS = 1000  # on one letter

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
                # `zstd --long` writes windows that are over the default limit.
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
    """Return a file's first bytes, unpacked. Any damage is left for its reader to report."""
    start = b""
    with suppress(DamagedPacking), open_unpacked(path, label) as file:
        while len(start) < SAMPLE:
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
    encoding = find_encoding(path, label, None, lambda what: note(f"{label}: {what}."), setting="")
    with open_text(path, label, encoding) as file:
        return normalize(file.read(most))


def normalize(text: str) -> str:
    """Compose each letter with its accents, and drop byte order marks.

    Such marks stand inside a text where files were joined, as by `cat`.
    """
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def clean_text(text: str) -> str:
    """Return a string as it would be read from a file: normalized, and with line feeds."""
    return normalize(text.replace("\r\n", "\n").replace("\r", "\n"))


def normalized_blocks(blocks: Iterable[str]) -> Iterator[str]:
    """Normalize a text that comes in blocks, which may part a letter from its accent."""
    pending = ""
    for block in blocks:
        text = normalize(pending + block)
        # Hold back the last letter and its marks, which may yet combine with what follows.
        cut = max(len(text) - 1, 0)
        earliest_cut = max(len(text) - _MOST_COMBINING_MARKS, 0)
        while cut > earliest_cut and unicodedata.combining(text[cut]):
            cut -= 1
        pending = text[cut:]
        yield text[:cut]
    yield pending


# Finding a file's encoding


class _Evidence(NamedTuple):
    """What a first reading of a file shows of its encoding."""

    bad_utf8_at: int | None  # the offset of the first byte that is not valid UTF-8, if any is
    sample: bytes
    detected: str | None  # the encoding that chardet finds in the sample. None if it seems binary

    @property
    def breaks_off_as_utf8(self) -> bool:
        """Whether it begins with a plain line in UTF-8, and stops being valid later.

        Such a file is damaged text, whatever chardet or the user says of a wide encoding.
        """
        return bool(self.bad_utf8_at and _FIRST_LINE.match(self.sample[: self.bad_utf8_at]))


def find_encoding(
    path: Path, label: str, stated: str | None, note: Note, setting: str = "--data.encoding"
) -> str:
    """Return an encoding in which the whole file is valid, or refuse the file.

    `stated` is the user's, and is taken only for a file that needs one. `setting` is where they can
    state it, or "" if they cannot. `note` is told of an encoding that may be wrong.
    """
    bad_offset = first_bad_byte(path, label, "utf-8")
    sample = sample_of(path, label, is_legacy=bad_offset is not None)
    evidence = _Evidence(bad_offset, sample, detect(sample, label))
    stated = _stated_for_this_file(stated, evidence)
    encoding = _choose_encoding(evidence, stated, label, setting)

    # The choice rests on a sample, and must hold for the whole file.
    if encoding != "utf-8":
        bad_offset = first_bad_byte(path, label, encoding)
    if bad_offset is not None:
        remedy = "Save it as UTF-8"
        if encoding.startswith("utf") and not stated:  # another encoding would only garble it
            remedy = "It is damaged there, or goes on in another encoding. Fix it, or cut it there"
        elif setting:
            remedy += f", or name its encoding with {setting}"
        raise UserError(f"{label} is not valid {encoding} at byte offset {bad_offset}. {remedy}.")

    if _may_be_wrong(encoding, stated, sample):
        excerpt = _excerpt(sample.decode(encoding, "replace"))
        remedy = f"set {setting.lstrip('-')}" if setting else "save it as UTF-8"
        note(f'read as {encoding}, as in "{excerpt}"; if that is wrong, {remedy}')
    return encoding


def _stated_for_this_file(stated: str | None, evidence: _Evidence) -> str | None:
    """Return Python's name for the stated encoding, or None if it cannot be meant for this file."""
    if not stated:
        return None
    name = codecs.lookup(stated).name
    if name in WIDE:
        name += "-le"  # a file without a byte order mark, as Windows orders it

    # A folder of wide files may also hold narrow ones, for which the setting is not meant. Those
    # show by their spaces: over one byte in 20.
    has_narrow_words = 20 * evidence.sample.count(b" ") > len(evidence.sample)
    if name.startswith(WIDE) and evidence.detected and has_narrow_words:
        return None
    return name


def _choose_encoding(evidence: _Evidence, stated: str | None, label: str, setting: str) -> str:
    """Choose among UTF-8, the stated encoding and the detected one. Refuse a binary file."""
    bad_utf8_at, sample, detected = evidence

    # A wide file, or one with a byte order mark, shows what it is.
    if detected and detected.startswith((*WIDE, "utf-8-sig")) and not evidence.breaks_off_as_utf8:
        return detected

    # So does valid UTF-8, unless it is an encoding that uses ASCII alone. Of those, only ISO 2022
    # has escapes that plain text would not hold by chance.
    if detected and bad_utf8_at is None:
        if stated and stated.startswith(_SHIFTING):
            return stated
        return detected if detected.startswith("iso2022") else "utf-8"

    # Otherwise the user's word holds, for any file that it can fit. A wide one may seem binary.
    if stated and stated.startswith(WIDE):
        if not evidence.breaks_off_as_utf8:
            return stated
    elif stated and detected:
        return stated

    # It seems binary. If its whole sample is valid UTF-8, it is rather text with late damage.
    if not detected and (bad_utf8_at or 0) < SAMPLE:
        if evidence.breaks_off_as_utf8:
            kind = f"binary from byte offset {bad_utf8_at} on"
            raise NotText(label, kind, "Cut it there, or save it again")
        remedy = f"If it is UTF-16, add {setting} utf-16-le" if setting else "Save it as UTF-8"
        raise NotText(label, "a binary file", remedy)

    # What is left is in a code page, or is damaged UTF-8, which the caller will refuse.
    if not detected or detected.startswith(("utf", "ascii")):
        return "utf-8"
    return "utf-8" if _is_damaged_utf8(sample, detected) else detected


def _may_be_wrong(encoding: str, stated: str | None, sample: bytes) -> bool:
    """Tell whether the encoding is a guess, or is stated for what looks like damaged UTF-8.

    The user then gets a note with an excerpt, by which to check it.
    """
    if encoding in _CERTAIN:
        return False
    if encoding != stated:
        return True
    if encoding.startswith(WIDE) or sample.isascii():
        return False
    return _is_damaged_utf8(sample, encoding)


def sample_of(path: Path, label: str, is_legacy: bool) -> bytes:
    """Return the bytes by which to judge a file's encoding, which are mostly its first.

    A legacy file is one that is not valid UTF-8. Its lines beyond ASCII tell the most, so after a
    short start only those are taken.
    """
    with open_unpacked(path, label) as file:
        head = file.read(SAMPLE)
        if not is_legacy or b"\0" in head:  # a wide or binary file cannot be read by lines
            return head
        file.seek(0)
        sample = file.readline(BLOCK)
        while len(sample) < 4 * SAMPLE:
            line = file.readline(BLOCK)
            if not line:
                break
            is_near_start = len(sample) <= SAMPLE // 4
            if is_near_start or not line.isascii():
                sample += line
    return sample


def detect(sample: bytes, label: str) -> str | None:
    """Return the encoding that chardet finds, or None for bytes that are no text.

    A known kind of file, like a PDF, is refused.
    """
    import chardet

    eras = chardet.EncodingEra.ALL & ~chardet.EncodingEra.MAINFRAME
    subsets = ("shift_jis", "shift_jis_2004")  # files come from Windows, whose cp932 differs
    guess = chardet.detect(
        sample, encoding_era=eras, prefer_superset=True, exclude_encodings=subsets
    )
    encoding = guess["encoding"]
    media_type = guess["mime_type"] or ""
    _refuse_known_kinds(sample, media_type, label)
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


def _is_damaged_utf8(sample: bytes, code_page: str) -> bool:
    """Tell whether what seems to be in this code page is rather UTF-8 with some broken bytes."""
    # Decoding marks each broken place with U+FFFD. One that is written in the file is valid, so
    # another valid character takes its place first.
    as_utf8 = sample.replace("\ufffd".encode(), "é".encode()).decode("utf-8", "replace")
    beyond_ascii = "".join(char for char in as_utf8 if not char.isascii())
    # Several valid characters before the first broken one are no accident.
    if beyond_ascii.find("\ufffd") >= _VALID_START:
        return True

    # The bytes of other scripts are often valid UTF-8 by chance, and accented letters hardly ever.
    broken_count = beyond_ascii.count("\ufffd")
    valid_count = len(beyond_ascii) - broken_count
    is_latin = len("é".encode(code_page, "ignore")) == 1
    valid_by_chance = broken_count / 20 if is_latin else broken_count
    return valid_count >= valid_by_chance


def _excerpt(text: str) -> str:
    """Quote around the first character beyond ASCII, which shows whether the encoding is right."""
    lines = text.splitlines() or [""]
    line = next((line for line in lines if not line.isascii()), lines[0])
    column = next((column for column, char in enumerate(line) if not char.isascii()), 0)
    start = max(0, column - 30)
    return line[start : start + 70]


def first_bad_byte(path: Path, label: str, encoding: str, zeros: bool = True) -> int | None:
    """Return the offset of the first byte that is not valid in this encoding, or None.

    With `zeros`, two NUL characters close together count as not valid too.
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
                # `error.object` ends where the reading stands, and may begin in an earlier block.
                return bytes_read - len(error.object) + error.start

            match = _ZEROS.search(text) if zeros and "\0" in text else None
            if match:
                # Count back over the bytes that the decoder still holds, and the text from there.
                undecoded_bytes = len(decoder.getstate()[0])
                mark_bytes = len("".encode(encoding))  # encoding may add a byte order mark
                rest_bytes = len(text[match.start() :].encode(encoding)) - mark_bytes
                return bytes_read - undecoded_bytes - rest_bytes
            if not block:
                return None
