"""From a file's bytes to clean text: unpacked, decoded, with line feeds and composed accents."""

import codecs
import gzip
import io
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from steadygpt.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Note = Callable[[str], object]  # is told of anything that was inferred or mended

BLOCK = 1 << 18
SAMPLE = 1 << 14
WIDE = ("utf-16", "utf-32")
_CERTAIN = ("utf-8", "utf-8-sig", *WIDE)  # by their rules or their mark
_SHIFTING = ("iso2022", "utf-7", "hz")  # their bytes are all ASCII
_ZEROS = re.compile("\0.?\0")  # a zeroed tail, or UTF-16 behind UTF-8
_FIRST_LINE = re.compile(rb"[^\0-\x08\x0e-\x1f]{16,}\n")
_VALID_START = 5  # characters beyond ASCII; no code page begins with so many that are valid UTF-8
_SAVE_AS_TEXT = "Save it as plain text"
# By a part of the media type that chardet gives, or by the start of a file that it takes for text.
_KINDS = {
    "pdf": ("a PDF", "Extract its text, with pdftotext for example"),
    "wordprocessing": ("a Word document", _SAVE_AS_TEXT),
    "spreadsheet": ("a spreadsheet", "Save it as CSV"),
    "document|epub": ("an e-book or Office document", _SAVE_AS_TEXT),
    "zip|-xz|-7z|-tar|rar$": ("an archive", "Unpack it"),
    "sqlite": ("an SQLite database", "Export its text as JSON Lines"),
    r"^\{\\rtf": ("a Rich Text (RTF) document", _SAVE_AS_TEXT),
    "^version https://git-lfs": ("a Git LFS pointer", "Fetch the real file with git lfs pull"),
}


class NotText(UserError):
    """A file that is something else. In a folder it is skipped and counted."""

    def __init__(self, label: str, kind: str, remedy: str = "Choose a text file") -> None:
        super().__init__(f"{label} is {kind}, not text that can be trained on. {remedy}.")
        self.kind = kind


@contextmanager
def open_unpacked(path: Path, label: str) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        magic = file.peek(4)[:4]
        try:
            if magic.startswith(b"\x1f\x8b"):
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file))
            elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
                # `zstd --long` writes windows that are over the default limit.
                widest = {int(zstd.DecompressionParameter.window_log_max): 31}
                yield cast(BinaryIO, zstd.ZstdFile(file, options=widest))
            else:
                yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise UserError(
                f"{label} is a damaged or incomplete archive ({error}). Fetch or pack it again."
            ) from None


@contextmanager
def open_text(path: Path, label: str, encoding: str) -> Iterator[TextIO]:
    with open_unpacked(path, label) as file:
        yield io.TextIOWrapper(file, encoding)


def head_of(file: TextIO) -> str:
    """Its first block. The file is left at its start."""
    file.seek(0)
    head = file.read(BLOCK).lstrip("\ufeff")
    file.seek(0)
    return head


def read_text(path: Path, label: str, note: Note, most: int = -1) -> str:
    """A config, a plan or a prompt."""
    encoding = find_encoding(path, label, None, lambda what: note(f"{label}: {what}."), "")
    with open_text(path, label, encoding) as file:
        return normalize(file.read(most))


def normalize(text: str) -> str:
    # Joining files with `cat` leaves their byte order marks in the middle.
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def clean_text(text: str) -> str:
    """A string as it would be read from a file."""
    return normalize(text.replace("\r\n", "\n").replace("\r", "\n"))


def normalized_blocks(blocks: Iterable[str]) -> Iterator[str]:
    """`normalize` for a text that comes in blocks, which may part a letter from its accent."""
    pending = ""
    for block in blocks:
        text = normalize(pending + block)
        # The last letter and its marks may yet combine with what follows.
        cut = max(len(text) - 1, 0)
        while cut > max(len(text) - 1000, 0) and unicodedata.combining(text[cut]):
            cut -= 1
        pending = text[cut:]
        yield text[:cut]
    yield pending


def sample_of(path: Path, label: str, is_legacy: bool) -> bytes:
    """The file's start. Of legacy text, then only the lines beyond ASCII, which tell the most."""
    with open_unpacked(path, label) as file:
        head = file.read(SAMPLE)
        if not is_legacy or b"\0" in head:
            return head
        file.seek(0)
        sample = file.readline(BLOCK)
        while len(sample) < 4 * SAMPLE and (line := file.readline(BLOCK)):
            if not line.isascii() or len(sample) <= SAMPLE // 4:
                sample += line
    return sample


def detect(sample: bytes, label: str) -> str | None:
    """None for bytes that are neither text nor a known type of file."""
    import chardet

    eras = chardet.EncodingEra.ALL & ~chardet.EncodingEra.MAINFRAME
    subsets = ("shift_jis", "shift_jis_2004")  # files come from Windows, whose cp932 differs
    found = chardet.detect(
        sample, encoding_era=eras, prefer_superset=True, exclude_encodings=subsets
    )
    media_type, encoding = found["mime_type"] or "", found["encoding"]
    for pattern, (kind, remedy) in _KINDS.items():
        if re.search(pattern, sample[:40].decode("latin-1") if pattern[0] == "^" else media_type):
            raise NotText(label, kind, remedy)
    if media_type.startswith("image/"):
        raise NotText(label, f"a {media_type[6:].upper()} image")
    if not encoding and media_type != "application/octet-stream":
        raise NotText(label, f"a binary file ({media_type})")
    if b"\0" in sample and not sample.isascii() and not (encoding or "").lower().startswith("utf"):
        # UTF-16 without spaces has too few zeros for chardet, but its line ends show.
        for name in ("utf-16-le", "utf-16-be"):
            text = sample.decode(name, "ignore")
            if "\n" in text and "".join(text.split()).isprintable():
                return name
        return None
    return encoding and codecs.lookup(encoding).name


def _is_damaged(sample: bytes, found: str) -> bool:
    """Whether it is UTF-8 with damage, which chardet takes for the code page `found`."""
    # A U+FFFD that is written in the file is valid UTF-8 like any other character.
    as_utf8 = sample.replace("\ufffd".encode(), "é".encode()).decode("utf-8", "replace")
    beyond_ascii = "".join(char for char in as_utf8 if not char.isascii())
    broken = beyond_ascii.count("\ufffd")
    # Other scripts are often valid UTF-8 by chance, and accented letters hardly ever.
    by_chance = broken / (20 if len("é".encode(found, "ignore")) == 1 else 1)
    return len(beyond_ascii) - broken >= by_chance or beyond_ascii.find("\ufffd") >= _VALID_START


def find_encoding(
    path: Path, label: str, stated: str | None, note: Note, setting: str = "--data.encoding"
) -> str:
    """An encoding in which the whole file is valid. `stated` is for a file that needs one."""
    bad = first_bad_byte(path, label, "utf-8")
    sample = sample_of(path, label, is_legacy=bad is not None)
    found = detect(sample, label)
    begins_as_utf8 = bad and _FIRST_LINE.match(sample[:bad])
    stated = stated and re.sub("^utf-(16|32)$", r"\g<0>-le", codecs.lookup(stated).name)
    if stated and stated.startswith(WIDE) and found and 20 * sample.count(b" ") > len(sample):
        stated = None  # words of one byte a letter, in a folder that also holds wide files

    if found and found.startswith((*WIDE, "utf-8-sig")) and not begins_as_utf8:
        encoding = found
    elif bad is None and found:
        shifting = [each for each in (stated, found) if each and each.startswith(_SHIFTING)]
        encoding = next((e for e in shifting if e == stated or e.startswith("iso")), "utf-8")
    elif stated and (not begins_as_utf8 if stated.startswith(WIDE) else found):
        encoding = stated
    elif not found and begins_as_utf8 and bad and bad < SAMPLE:
        raise NotText(label, f"binary from byte offset {bad} on", "Cut it there, or save it again")
    elif not found and (bad or 0) < SAMPLE:
        remedy = f"If it is UTF-16, add {setting} utf-16-le" if setting else "Save it as UTF-8"
        raise NotText(label, "a binary file", remedy)
    elif found and not found.startswith(("utf", "ascii")) and not _is_damaged(sample, found):
        encoding = found
    else:
        encoding = "utf-8"

    if encoding != "utf-8":
        bad = first_bad_byte(path, label, encoding)
    if bad is not None:
        remedy = "Save it as UTF-8"
        if encoding.startswith("utf") and not stated:  # another encoding would only garble it
            remedy = "It is damaged there, or goes on in another encoding. Fix it, or cut it there"
        elif setting:
            remedy += f", or name its encoding with {setting}"
        raise UserError(f"{label} is not valid {encoding} at byte offset {bad}. {remedy}.")
    is_doubtful = not encoding.startswith(WIDE) and _is_damaged(sample, encoding)
    if encoding not in _CERTAIN and (encoding != stated or (is_doubtful and not sample.isascii())):
        excerpt = _excerpt(sample.decode(encoding, "replace"))
        remedy = f"set {setting.lstrip('-')}" if setting else "save it as UTF-8"
        note(f'read as {encoding}, as in "{excerpt}"; if that is wrong, {remedy}')
    return encoding


def _excerpt(text: str) -> str:
    """Around the first character beyond ASCII, which shows whether the encoding is right."""
    lines = text.splitlines()
    line = next((line for line in lines if not line.isascii()), "".join(lines[:1]))
    first = next((n for n, char in enumerate(line) if not char.isascii()), 0)
    return line[max(0, first - 30) :][:70]


def first_bad_byte(path: Path, label: str, encoding: str, zeros: bool = True) -> int | None:
    decoder, position = codecs.getincrementaldecoder(encoding)(), 0
    with open_unpacked(path, label) as file:
        while True:
            block = file.read(BLOCK)
            position += len(block)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                return position - len(error.object) + error.start
            if zeros and "\0" in text and (match := _ZEROS.search(text)):
                rest = len(text[match.start() :].encode(encoding)) - len("".encode(encoding))
                return position - len(decoder.getstate()[0]) - rest
            if not block:
                return None
