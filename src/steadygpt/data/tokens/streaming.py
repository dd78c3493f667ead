"""Encoding text of any length in bounded batches, to the same ids as encoding it whole.

A long document is cut where the tokenizer itself is seen to put a boundary. Each chunk is encoded
behind a little of the text before it, whose tokens are then dropped, so that a tokenizer that
treats the start of a text specially does so only once.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from steadygpt.data.reading.documents import END, Pieces
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens

CHUNK_CHARS = 1 << 15
BATCH_CHARS = 1 << 20
BATCH_CHUNKS = 4096
MARGIN = 64  # characters on each side of a cut that are checked
_WORD_END = re.compile(r"(?<=\S)\s")
_LETTERS_END = re.compile(r"(?<=\w)[^\w\s']")


class _Chunk(NamedTuple):
    text: str
    lead_tokens: int  # how many of its tokens belong to the chunk before
    starts_document: bool


def encode_stream(
    tokenizer: Tokenizer, pieces: Pieces, lose: Callable[[int], None] | None = None
) -> Iterator[tuple[Tokens, int]]:
    """Blocks of ids, and the bytes read for each block.

    Between documents stand end-of-text and the model's opening tokens. `lose` is told of the
    bytes that the ids do not decode to.
    """
    separator = np.array([tokenizer.end_of_text, *tokenizer.opening], np.uint32)
    read = 0

    def counting() -> Pieces:
        nonlocal read
        for piece in pieces:
            read += len(piece.encode()) if piece else 0
            yield piece

    is_first = True
    for batch in _batches(_chunks(tokenizer, counting())):
        blocks: list[Tokens] = []
        encoded = tokenizer.encode_batch(texts := [chunk.text for chunk in batch])
        if lose and tokenizer.may_lose_text:
            lose(tokenizer.lost_bytes(texts, encoded))
        for chunk, ids in zip(batch, encoded, strict=True):
            if chunk.starts_document and not is_first:
                blocks.append(separator)
            blocks.append(ids[chunk.lead_tokens :])
            is_first = False
        yield np.concatenate(blocks).astype(tokenizer.dtype), read
        read = 0


def _batches(chunks: Iterator[_Chunk]) -> Iterator[list[_Chunk]]:
    batch, chars = [], 0
    for chunk in chunks:
        batch.append(chunk)
        chars += len(chunk.text)
        if chars >= BATCH_CHARS or len(batch) >= BATCH_CHUNKS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _chunks(tokenizer: Tokenizer, pieces: Pieces) -> Iterator[_Chunk]:
    pending, lead_tokens, starts_document = "", 0, True
    for piece in pieces:
        if piece is END:
            yield _Chunk(pending, lead_tokens, starts_document)
            pending, lead_tokens, starts_document = "", 0, True
            continue
        pending += piece
        while len(pending) > 2 * CHUNK_CHARS and (found := _find_cut(tokenizer, pending)):
            cut, lead, next_lead_tokens = found
            yield _Chunk(pending[:cut], lead_tokens, starts_document)
            pending, lead_tokens, starts_document = pending[cut - lead :], next_lead_tokens, False


def _find_cut(tokenizer: Tokenizer, text: str) -> tuple[int, int, int] | None:
    """A cut, and the characters and tokens before it that lead the next chunk in."""
    word_ends = chain.from_iterable(
        islice(pattern.finditer(text, CHUNK_CHARS, min(len(text), BATCH_CHARS) - MARGIN), 16)
        for pattern in (_WORD_END, _LETTERS_END)
    )
    for match in word_ends:
        cut = match.start()
        lead = min(MARGIN, cut)
        before, across = tokenizer.encode_batch(
            [text[cut - lead : cut], text[cut - lead : cut + MARGIN]]
        )
        if np.array_equal(before, across[: len(before)]):
            return cut, lead, len(before)
    size = max(2 * CHUNK_CHARS, 8 * MARGIN)
    return _cut_in_word(tokenizer, text[:size]) if len(text) >= size else None


def _cut_in_word(tokenizer: Tokenizer, text: str) -> tuple[int, int, int] | None:
    """In one enormous word, a boundary far from the end of `text` will not move as more follows."""
    ((whole, offsets),) = tokenizer.encode_with_offsets([text])
    starts = offsets[:, 0].tolist()
    latest = bisect_right(starts, len(text) * 3 // 4)
    for cut in reversed(starts[max(1, latest - 4) : latest]):
        before = tokenizer.encode_batch([text[:cut]])[0]
        if cut and np.array_equal(before, whole[: len(before)]):
            for lead in range(min(cut, MARGIN)):
                after = tokenizer.encode_batch([text[cut - lead :]])[0]
                lead_tokens = len(after) - (len(whole) - len(before))
                if lead_tokens >= 0 and np.array_equal(after[lead_tokens:], whole[len(before) :]):
                    return cut, lead, lead_tokens
    return None
