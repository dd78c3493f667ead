"""When two texts are equal: they differ at most in white space, quotation marks and case."""

import codecs
import hashlib
import re
from collections.abc import Iterable

from steadygpt.seams.examples import Example

_IGNORED = b" \t\n\v\f\r\"'"
_LOWER_CASE = bytes(range(256)).lower()
_WIDE_SPACES = "\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_WIDE_QUOTES = "\xab\xbb\u2018-\u201f\u2039\u203a\u300c-\u300f\uff02\uff07"
_WIDE_IGNORED = re.compile(f"[{_WIDE_SPACES}{_WIDE_QUOTES}]")
_KEY_BYTES = 16


def key_of(text: str) -> bytes:
    """Return a digest that equal texts share."""
    return hashlib.sha256(_what_counts(text)).digest()[:_KEY_BYTES]


def key_of_blocks(blocks: Iterable[bytes]) -> bytes:
    """Return `key_of` a text of any length, which comes in blocks of UTF-8."""
    digest = hashlib.sha256()
    for text in codecs.iterdecode(blocks, "utf-8"):
        digest.update(_what_counts(text))
    return digest.digest()[:_KEY_BYTES]


def _what_counts(text: str) -> bytes:
    if not text.isascii():
        text = _WIDE_IGNORED.sub("", text).casefold()
    return text.encode(errors="replace").translate(_LOWER_CASE, _IGNORED)


def key_of_example(example: Example) -> bytes:
    """Return the digest that examples share if they say the same."""
    return key_of(example.text)
