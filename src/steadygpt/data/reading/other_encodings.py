"""Choosing the encoding of a file that is not plain UTF-8, or for which the user has stated one.

A *wide* encoding is UTF-16 or UTF-32. A *code page* is an older one, like cp1252.
"""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from steadygpt.data.reading.decoding import SAMPLE, WIDE, Note, NotText, first_bad_byte
from steadygpt.errors import UserError

_CERTAIN = ("utf-8", "utf-8-sig", *WIDE)  # they prove themselves, by their rules or their mark
_SHIFTING = ("iso2022", "utf-7", "hz")  # they switch script by escapes, so all bytes are ASCII
# A line of 16 bytes or more with no control character, like b"It was a dark night.\n".
_FIRST_LINE = re.compile(rb"[^\0-\x08\x0e-\x1f]{16,}\n")
_VALID_START = 5  # characters beyond ASCII; no code page begins with so many that are valid UTF-8
_BYTES_PER_SPACE = 20  # prose in a one-byte encoding has a space more often than this
_BROKEN_PER_CHANCE_VALID = 20  # Latin code pages, read as UTF-8: 1 valid character to 20 broken
_EXCERPT_CHARS = 70
_EXCERPT_LEAD_CHARS = 30  # before the character that an excerpt is meant to show


class Evidence(NamedTuple):
    """What a first reading of a file shows of its encoding."""

    bad_utf8_at: int | None  # the offset of the first byte that is not valid UTF-8, if any is
    sample: bytes
    detected: str | None  # the encoding that chardet finds in the sample. None if it seems binary

    @property
    def breaks_off_as_utf8(self) -> bool:
        """Whether the file begins with a plain line of UTF-8, and has an invalid byte later.

        Such a file is damaged UTF-8, even if chardet or the user takes it for UTF-16 or UTF-32.
        """
        if not self.bad_utf8_at:  # all of it is valid, or not even its first byte
            return False
        valid_start = self.sample[: self.bad_utf8_at]
        return bool(_FIRST_LINE.match(valid_start))


def settle_encoding(
    path: Path, label: str, evidence: Evidence, stated: str | None, note: Note, setting: str
) -> str:
    """Choose the encoding and check it on the whole file, with `find_encoding`'s arguments."""
    stated = _stated_for_this_file(stated, evidence)
    encoding = _choose_encoding(evidence, stated, label, setting)

    # The choice rests on a sample, and must hold for the whole file.
    bad_offset = evidence.bad_utf8_at
    if encoding != "utf-8":
        bad_offset = first_bad_byte(path, label, encoding)
    if bad_offset is not None:
        remedy = "Save it as UTF-8"
        if encoding.startswith("utf") and not stated:  # another encoding would only garble it
            remedy = "It is damaged there, or goes on in another encoding. Fix it, or cut it there"
        elif setting:
            remedy += f", or name its encoding with {setting}"
        raise UserError(f"{label} is not valid {encoding} at byte offset {bad_offset}. {remedy}.")

    if _may_be_wrong(encoding, stated, evidence.sample):
        excerpt = _excerpt(evidence.sample.decode(encoding, "replace"))
        remedy = f"set {setting.lstrip('-')}" if setting else "save it as UTF-8"
        note(f'read as {encoding}, as in "{excerpt}"; if that is wrong, {remedy}')
    return encoding


def _stated_for_this_file(stated: str | None, evidence: Evidence) -> str | None:
    """Return Python's name for the stated encoding, or None if it cannot be meant for this file."""
    if not stated:
        return None
    name = codecs.lookup(stated).name
    if name in WIDE:  # "utf-16" or "utf-32", with no byte order given
        name += "-le"  # assume little-endian, as on Windows

    # A folder of UTF-16 files may also hold files in UTF-8 or a code page, for which the setting is
    # not meant. In those files a larger share of the bytes are spaces.
    space_count = evidence.sample.count(b" ")
    has_many_spaces = space_count * _BYTES_PER_SPACE > len(evidence.sample)
    # `detected` is None for a file that seems binary, as UTF-16 may.
    if name.startswith(WIDE) and evidence.detected and has_many_spaces:
        return None
    return name


def _choose_encoding(evidence: Evidence, stated: str | None, label: str, setting: str) -> str:
    """Choose among UTF-8, the stated encoding and the detected one. Refuse a binary file."""
    bad_utf8_at, sample, detected = evidence

    # 1. Trust chardet on wide encodings and byte order marks, unless the file begins as UTF-8.
    is_wide_or_marked = detected and detected.startswith((*WIDE, "utf-8-sig"))
    if detected and is_wide_or_marked and not evidence.breaks_off_as_utf8:
        return detected

    # 2. Valid UTF-8 is UTF-8. The exceptions are encodings that use only ASCII bytes, like UTF-7.
    # The user must state those, except for ISO 2022, whose escapes do not occur by chance.
    if detected and bad_utf8_at is None:
        if stated and stated.startswith(_SHIFTING):
            return stated
        return detected if detected.startswith("iso2022") else "utf-8"

    # 3. Take the stated encoding. Only UTF-16 or UTF-32 can fit a file that seems binary.
    if stated and stated.startswith(WIDE):
        if not evidence.breaks_off_as_utf8:
            return stated
    elif stated and detected:
        return stated

    # 4. Refuse a file that seems binary, unless it is text that is damaged far from its start.
    is_damaged_late = bad_utf8_at is not None and bad_utf8_at >= SAMPLE
    if not detected and not is_damaged_late:
        if evidence.breaks_off_as_utf8:
            kind = f"binary from byte offset {bad_utf8_at} on"
            raise NotText(label, kind, "Cut it there, or save it again")
        remedy = f"If it is UTF-16, add {setting} utf-16-le" if setting else "Save it as UTF-8"
        raise NotText(label, "a binary file", remedy)

    # 5. The file is in a code page, or is damaged UTF-8. The caller refuses it in the second case.
    if not detected or detected.startswith(("utf", "ascii")):
        return "utf-8"
    return "utf-8" if _is_damaged_utf8(sample, detected) else detected


def _may_be_wrong(encoding: str, stated: str | None, sample: bytes) -> bool:
    """Tell whether the user should be shown an excerpt, to confirm the chosen encoding."""
    if encoding in _CERTAIN:  # valid UTF-8, or a file with a byte order mark
        return False
    if encoding != stated:  # so it was guessed
        return True
    if encoding.startswith(WIDE) or sample.isascii():
        return False  # neither UTF-16/32 nor pure ASCII can be damaged UTF-8
    return _is_damaged_utf8(sample, encoding)


def _is_damaged_utf8(sample: bytes, code_page: str) -> bool:
    """Tell whether what seems to be in this code page is rather UTF-8 with some broken bytes."""
    # Decoding puts U+FFFD for broken bytes. A U+FFFD that the file itself holds would be counted
    # as broken, so first swap it for some other valid character.
    without_ufffd = sample.replace("\ufffd".encode(), "é".encode())
    as_utf8 = without_ufffd.decode("utf-8", "replace")
    beyond_ascii = "".join(char for char in as_utf8 if not char.isascii())
    valid_before_first_broken = beyond_ascii.find("\ufffd")
    if valid_before_first_broken >= _VALID_START:  # too many to be an accident
        return True

    # Otherwise it is UTF-8 if it has as many valid characters as chance could give, or more. Bytes
    # of other scripts often form valid UTF-8 by chance, and accented Latin letters hardly ever.
    broken_count = beyond_ascii.count("\ufffd")
    valid_count = len(beyond_ascii) - broken_count
    # A Latin code page is one that has "é", as a single byte.
    is_latin = len("é".encode(code_page, "ignore")) == 1
    valid_by_chance = broken_count / _BROKEN_PER_CHANCE_VALID if is_latin else broken_count
    return valid_count >= valid_by_chance


def _excerpt(text: str) -> str:
    """Quote around the first character beyond ASCII, which shows whether the encoding is right."""
    lines = text.splitlines() or [""]
    line = next((line for line in lines if not line.isascii()), lines[0])
    column = next((column for column, char in enumerate(line) if not char.isascii()), 0)
    start = max(0, column - _EXCERPT_LEAD_CHARS)
    return line[start : start + _EXCERPT_CHARS]
