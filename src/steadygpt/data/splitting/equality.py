"""When two texts are equal: they differ at most in white space, quotation marks and case.

A text's key is a digest that equal texts share. The split keeps documents with one key together, so
that none is both trained on and held out. An example is a row that stays whole, like a chat.
"""

import codecs
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator

from steadygpt.data.reading.decoding import BLOCK
from steadygpt.data.reading.documents import example_in
from steadygpt.data.reading.spool import Document, Spool
from steadygpt.seams.example_kinds import Example

_IGNORED = b" \t\n\v\f\r\"'"
_LOWER_CASE = bytes(range(256)).lower()  # a table for `bytes.translate`
_WIDE_SPACES = "\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_WIDE_QUOTES = "\xab\xbb\u2018-\u201f\u2039\u203a\u300c-\u300f\uff02\uff07"
_WIDE_IGNORED = re.compile(f"[{_WIDE_SPACES}{_WIDE_QUOTES}]")  # like « or a thin space
_KEY_BYTES = 16


def key_of(text: str) -> bytes:
    """Return a digest that equal texts share."""
    return hashlib.sha256(_what_counts(text)).digest()[:_KEY_BYTES]


def _key_of_blocks(blocks: Iterable[bytes]) -> bytes:
    """Return `key_of` a text of any length, which comes in blocks of UTF-8."""
    digest = hashlib.sha256()
    for text in codecs.iterdecode(blocks, "utf-8"):
        digest.update(_what_counts(text))
    return digest.digest()[:_KEY_BYTES]


def _what_counts(text: str) -> bytes:
    """Return a text in lower case, without its white space and quotation marks."""
    if not text.isascii():
        text = _WIDE_IGNORED.sub("", text).casefold()
    # `translate` maps each byte by the first table, and deletes the bytes of the second.
    return text.encode(errors="replace").translate(_LOWER_CASE, _IGNORED)


def key_of_example(example: Example) -> bytes:
    """Return the digest that examples share if they say the same."""
    return key_of(example.text)


def keyed_documents(
    spool: Spool, example_key: Callable[[Example], bytes] = key_of_example
) -> Iterator[tuple[Document, bytes]]:
    """Yield each stored document of a source with its key, a digest that equal texts share.

    `example_key` computes the key of a document that is an example, like a chat.
    """
    with spool.open() as file:
        for document in spool.index():
            file.seek(document.start)
            size = document.end - document.start
            if spool.has_examples or size <= BLOCK:
                text = file.read(size).decode()
                example = example_in(text)  # None for plain text
                yield document, example_key(example) if example else key_of(text)
            else:  # it may be too long for memory
                blocks = (file.read(min(BLOCK, size - done)) for done in range(0, size, BLOCK))
                yield document, _key_of_blocks(blocks)
