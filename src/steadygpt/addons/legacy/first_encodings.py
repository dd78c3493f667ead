"""How releases 0.1 and 0.2 chose the encoding of a file.

Release 0.1 read by version 1 of the rules, and 0.2 by version 2, or by version 1 for a run of 0.1.
`label` is a file's name in messages, and `note` takes a notice for the user.
"""

import codecs
import re
from pathlib import Path

from steadygpt.data.reading import decoding
from steadygpt.data.reading.decoding import Note, NotText
from steadygpt.errors import UserError

# The control characters that text does not hold: all but backspace, white space, Ctrl-Z and escape.
_CONTROL = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")
# How files of other kinds begin.
_NOT_TEXT = (b"%PDF-", b"{\\rtf", b"version https://git-lfs", b"GIF87a", b"GIF89a", b"\x89PNG")
# UTF-32 comes first, since its little-endian byte order mark begins with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


def encoding_by_version_one(
    path: Path,
    label: str,
    stated: str | None,
    note: Note,
    noted_encodings: dict[str, str],
    uses_chardet: bool,
) -> str:
    """Return the encoding in which the rules of release 0.1 read a file, or raise `NotText`.

    Args:
        path: The file.
        label: Its name in messages.
        stated: The user's `data.encoding`.
        note: Takes a notice for the user.
        noted_encodings: Those that the run inferred, each with the label of a file that had it.
        uses_chardet: Detect with chardet, as release 0.2 did when it applied the rules of 0.1.
    """
    head = decoding.sample_of(path, label, for_code_page=False)  # the file's first bytes
    # The Unicode encoding that the first bytes show, if any. It overrides the user's setting.
    evident = _unicode_by_chardet(head, label) if uses_chardet else _marked_or_wide(head)
    if stated:
        stated = codecs.lookup(stated).name
        if stated in ("utf-16", "utf-32"):  # without a byte order mark, as little-endian
            stated += "-le"

    head_text = head.decode(evident or stated or "utf-8", "replace")
    if head.startswith(_NOT_TEXT) or _is_binary(head_text):
        raise NotText(label, "a binary file")

    if evident:
        return evident
    if stated and head.isascii():  # the start gives no sign of UTF-8, so the setting holds
        return stated
    if _decodes_whole(path, label, "utf-8"):  # even if another encoding was stated
        return "utf-8"
    if stated:
        return stated
    return _noted_code_page(path, label, note, noted_encodings, uses_chardet)


def encoding_by_version_two(path: Path, label: str, stated: str | None, note: Note) -> str:
    """Return the encoding in which the rules of release 0.2 (version 2) read a file.

    That is today's choice, except for damaged UTF-8. Today that is refused, while version 2 read
    some of it in the code page that the detector guessed.
    """
    try:
        return decoding.find_encoding(path, label, stated, note)
    except NotText:  # version 2 raised this too, so keep it from the `UserError` clause below
        raise
    except UserError:  # damaged UTF-8
        guess = decoding.detect(decoding.sample_of(path, label, for_code_page=True), label)
        return decoding.find_encoding(path, label, guess, note)


def _noted_code_page(
    path: Path, label: str, note: Note, noted_encodings: dict[str, str], uses_chardet: bool
) -> str:
    """Return the code page in which the stored run read a file that is not UTF-8.

    The detector of 0.1 is gone, so its guess cannot be repeated. The choice is among the encodings
    that the run noted, and today's rules decide only if none of those can decode the file.
    `noted_encodings` maps each such encoding to the label of a file that had it.
    """
    sample = decoding.sample_of(path, label, for_code_page=True)
    guess = decoding.detect(sample, label) or "utf-8"
    if not uses_chardet and _looks_latin(sample):  # the run was read by 0.1, which had no chardet
        guess = "cp1252"  # the one code page that 0.1 inferred for Latin letters

    def rank(encoding: str) -> tuple[bool, bool]:
        """Sort first the encoding noted for this file, then any that decode like the guess."""
        is_for_another_file = noted_encodings[encoding] != label
        differs_from_guess = sample.decode(encoding, "replace") != sample.decode(guess, "replace")
        return is_for_another_file, differs_from_guess

    for encoding in sorted(noted_encodings, key=rank):
        if _decodes_whole(path, label, encoding):
            note(f"read as {encoding}; if that is wrong, set data.encoding")
            return encoding
    return decoding.find_encoding(path, label, None, note)  # None: no encoding is stated


def _looks_latin(sample: bytes) -> bool:
    """Tell whether the lines that have bytes outside ASCII are still over three quarters ASCII.

    In Latin script only the accented letters lie outside ASCII, and in other scripts all do.
    """
    lines = b"".join(line for line in sample.splitlines(keepends=True) if not line.isascii())
    non_ascii_bytes = sum(1 for byte in lines if byte > 127)
    return non_ascii_bytes < len(lines) / 4


def _decodes_whole(path: Path, label: str, encoding: str) -> bool:
    """Tell whether all of the file is valid in this encoding. NUL characters count as valid."""
    return decoding.first_bad_byte(path, label, encoding, zeros=False) is None


def _unicode_by_chardet(head: bytes, label: str) -> str | None:
    """Return the detector's guess if it is UTF-16, UTF-32, or UTF-8 with a byte order mark.

    Return None for any other guess, so that the later rules decide.
    """
    guess = decoding.detect(head, label) or ""
    return guess if guess.startswith((*decoding.WIDE, "utf-8-sig")) else None


def _marked_or_wide(head: bytes) -> str | None:
    """Return the encoding that a file's first bytes make evident, or None if they show none.

    That is the one that a byte order mark names, or else a wide one (UTF-16 or UTF-32) that fits.
    """
    for encoding in (*_WIDE, "utf-8"):
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    if b"\0" not in head:  # in UTF-16 and UTF-32, every ASCII character has a zero byte
        return None

    # A wrong encoding gives hardly any ASCII or Chinese punctuation. So choose the one that gives
    # the most of these "plain" characters, provided that they are over 1% of the text.
    plain_chars: dict[str, int] = {}
    for encoding in _WIDE:
        try:
            # An incremental decoder lets the head end in the middle of a character.
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeDecodeError:
            continue
        count = sum(1 for char in text if char.isascii() or char in "。、，")
        if count > len(text) / 100 and not _is_binary(text):
            plain_chars[encoding] = count
    return max(plain_chars, key=lambda encoding: plain_chars[encoding], default=None)


def _is_binary(text: str) -> bool:
    """Tell whether over 1% of the characters, and more than two, are control characters."""
    return len(_CONTROL.findall(text)) > max(2, len(text) / 100)
