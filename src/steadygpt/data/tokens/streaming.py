"""Encoding text of any length in bounded batches, to the same ids as encoding it whole.

A long document is cut into chunks where the tokenizer itself is seen to put a boundary. Each chunk
is encoded behind a little of the text before it, its lead-in, whose tokens are then dropped. So a
tokenizer that treats the start of a text specially does so only once.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from steadygpt.data.reading.documents import END, Pieces
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens

CHUNK_CHARS = 1 << 15
BATCH_CHARS = 1 << 20
BATCH_CHUNKS = 4096
MARGIN = 64  # characters on each side of a cut that are checked

# Where a cut is tried first: at the space in "one two", and then at the comma in "one,two".
_WORD_END = re.compile(r"(?<=\S)\s")
_LETTERS_END = re.compile(r"(?<=\w)[^\w\s']")
_TRIED_WORD_ENDS = 16  # of each of those two kinds
_TRIED_TOKEN_STARTS = 4  # inside a word


class _Chunk(NamedTuple):
    """A piece of a document that is encoded in one go."""

    text: str  # with its lead-in
    lead_in_tokens: int  # how many of its tokens belong to the chunk before
    starts_document: bool


class _Cut(NamedTuple):
    """A place at which a text can be cut without changing its ids."""

    position: int  # of the first character after it
    lead_in_chars: int  # how much of the text before it is encoded again with the next chunk
    lead_in_tokens: int


def encode_stream(
    tokenizer: Tokenizer, pieces: Pieces, lose: Callable[[int], None] | None = None
) -> Iterator[tuple[Tokens, int]]:
    """Encode documents into blocks of ids. Yield each block with the bytes read since the last.

    Documents are separated by end-of-text and any BOS tokens. `lose` is called with the number of
    bytes in each block's text that decoding would not give back, like unknown characters.
    """
    separator = np.array([tokenizer.end_of_text, *tokenizer.opening], np.uint32)
    bytes_read = 0

    def counted_pieces() -> Pieces:
        """Pass the pieces on, and add their size to `bytes_read`."""
        nonlocal bytes_read
        for piece in pieces:
            if piece:
                bytes_read += len(piece.encode())
            yield piece

    is_first_chunk = True
    for batch in _batches(_chunks(tokenizer, counted_pieces())):
        texts = [chunk.text for chunk in batch]
        encoded = tokenizer.encode_batch(texts)
        if lose and tokenizer.may_lose_text:
            lose(tokenizer.lost_bytes(texts, encoded))
        id_arrays: list[Tokens] = []
        for chunk, ids in zip(batch, encoded, strict=True):
            if chunk.starts_document and not is_first_chunk:
                id_arrays.append(separator)
            id_arrays.append(ids[chunk.lead_in_tokens :])  # skip the overlap with the last chunk
            is_first_chunk = False
        yield np.concatenate(id_arrays).astype(tokenizer.dtype), bytes_read
        bytes_read = 0


def _batches(chunks: Iterator[_Chunk]) -> Iterator[list[_Chunk]]:
    """Group the chunks into batches that are large enough for all cores, and bounded in memory."""
    batch = []
    batch_chars = 0
    for chunk in chunks:
        batch.append(chunk)
        batch_chars += len(chunk.text)
        if batch_chars >= BATCH_CHARS or len(batch) >= BATCH_CHUNKS:
            yield batch
            batch = []
            batch_chars = 0
    if batch:
        yield batch


def _chunks(tokenizer: Tokenizer, pieces: Pieces) -> Iterator[_Chunk]:
    """Gather the pieces into one chunk for each document, or into several for a long one."""
    # The chunk that is being gathered.
    text = ""
    lead_in_tokens = 0
    starts_document = True
    for piece in pieces:
        if piece is END:
            yield _Chunk(text, lead_in_tokens, starts_document)
            text = ""
            lead_in_tokens = 0
            starts_document = True
            continue
        text += piece
        while len(text) > 2 * CHUNK_CHARS:
            cut = _cut_at_word_end(tokenizer, text) or _cut_in_word(tokenizer, text)
            if cut is None:  # try again once the next piece is added
                break
            yield _Chunk(text[: cut.position], lead_in_tokens, starts_document)
            # The next chunk repeats a little text before the cut, whose tokens are dropped later.
            text = text[cut.position - cut.lead_in_chars :]
            lead_in_tokens = cut.lead_in_tokens
            starts_document = False


def _cut_at_word_end(tokenizer: Tokenizer, text: str) -> _Cut | None:
    """Find the end of a word, soon after `CHUNK_CHARS`, that no token reaches across.

    Each try encodes `MARGIN` characters on both sides. Those before the cut are the lead-in, which
    the next chunk repeats as context. Return None if the few tries all fail.
    """
    search_end = min(len(text), BATCH_CHARS) - MARGIN
    for pattern in (_WORD_END, _LETTERS_END):
        for match in islice(pattern.finditer(text, CHUNK_CHARS, search_end), _TRIED_WORD_ENDS):
            position = match.start()
            lead_in_chars = min(MARGIN, position)
            start = position - lead_in_chars
            # The cut is good if the text before it has the same ids with and without what follows.
            ids_before, ids_across = tokenizer.encode_batch(
                [text[start:position], text[start : position + MARGIN]]
            )
            if _starts_with(ids_across, ids_before):
                return _Cut(position, lead_in_chars, len(ids_before))
    return None


def _cut_in_word(tokenizer: Tokenizer, text: str) -> _Cut | None:
    """Find a cut between two tokens of one enormous word, like a line of DNA.

    It is sought three quarters into a long sample, since a boundary that far from the sample's end
    will not move as more text follows. Return None if the text is too short, or no cut is safe.
    """
    sample_chars = max(2 * CHUNK_CHARS, 8 * MARGIN)
    if len(text) < sample_chars:
        return None
    sample = text[:sample_chars]
    sample_ids, offsets = tokenizer.encode_with_offsets([sample])[0]
    token_starts = offsets[:, 0].tolist()  # each token's first character in the sample
    latest_position = sample_chars * 3 // 4
    # Try the last few token starts up to that position, the latest first.
    end_index = bisect_right(token_starts, latest_position)
    first_index = max(1, end_index - _TRIED_TOKEN_STARTS)  # a cut before token 0 cuts nothing off
    for position in reversed(token_starts[first_index:end_index]):
        ids_before = tokenizer.encode_batch([sample[:position]])[0]
        # A cut is safe if the text on both sides keeps the ids that it has in the uncut sample.
        if position > 0 and _starts_with(sample_ids, ids_before):
            ids_after = sample_ids[len(ids_before) :]
            cut = _with_lead_in(tokenizer, sample, position, ids_after)
            if cut:
                return cut
    return None


def _with_lead_in(tokenizer: Tokenizer, text: str, position: int, ids_after: Tokens) -> _Cut | None:
    """Return a cut at `position` with the shortest lead-in that works, or None if none does.

    The lead-in is text before the cut that is encoded again with the next chunk. It works if the
    text after the cut then gets `ids_after`, the ids that it has in the uncut text.
    """
    for lead_in_chars in range(min(position, MARGIN)):
        ids = tokenizer.encode_batch([text[position - lead_in_chars :]])[0]
        lead_in_tokens = len(ids) - len(ids_after)
        if lead_in_tokens >= 0 and np.array_equal(ids[lead_in_tokens:], ids_after):
            return _Cut(position, lead_in_chars, lead_in_tokens)
    return None


def _starts_with(ids: Tokens, prefix: Tokens) -> bool:
    return np.array_equal(ids[: len(prefix)], prefix)
