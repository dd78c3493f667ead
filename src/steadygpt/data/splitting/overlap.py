"""How much of a held-out set also stands in the training set, token for token.

A part is one set: train, val or test. The corpus's card holds what was measured as it was prepared.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part
from steadygpt.data.splitting.hashing import Hashes, HashSet, Indices, PassageHashes
from steadygpt.errors import UserError

PASSAGE_BYTES = 64  # long enough that prose rarely repeats it by chance
LONG_PASSAGE_BYTES = 256  # and that code rarely does
# The shares of long passages above which a set is refused. All that is left in text is boilerplate.
MOST_IN_TOKENS = 0.2
MOST_IN_TEXT = 0.9
SAMPLES = 1 << 14  # the most held-out passages that are looked for
_BLOCK_TOKENS = 1 << 15


class _Block(NamedTuple):
    """Some tokens of a part, with a margin on both sides. Places count from the margin's start."""

    start: int  # in the part, of the first token after the margin
    hashes: PassageHashes
    document_ends: Indices  # the places of end-of-text tokens, and one just outside each side


def overlap(corpus: Corpus, part: Part, passage_bytes: int = PASSAGE_BYTES) -> float:
    """Measure the share of evenly spaced held-out passages that occur in training.

    A passage lies within one document, and a shorter document is compared whole. Passages that
    the loss leaves out do not count, since one instruction may well be in every chat's prompt.
    """
    length = max(2, round(passage_bytes / max(1, corpus.card.bytes_per_token)))  # in tokens
    samples = np.concatenate([np.empty(0, np.uint64), *_samples(corpus, part, length)])
    if not len(samples):
        return 0.0

    held_out = HashSet(samples)
    is_in_training = np.zeros(len(samples), bool)  # for each of `held_out.hashes`
    for block in _blocks(corpus, "train", margin=length):
        for hashes in (block.hashes.of_length(length), _short_documents(block, length)):
            _, members = held_out.find(hashes)
            is_in_training[members] = True
    _, sample_members = held_out.find(samples)  # equal samples share one member
    return float(is_in_training[sample_members].mean())


def _short_documents(block: _Block, length: int) -> Hashes:
    """Hash each whole document in a block that is shorter than `length` tokens.

    A held-out document that short is sampled whole, so only a whole document can match it.
    """
    ends = block.document_ends
    is_short = np.diff(ends) <= length
    is_short[[0, -1]] = False  # the first and the last may go on outside the block
    starts = ends[:-1] + 1
    return block.hashes.between(starts[is_short], ends[1:][is_short])


def refuse_heavy_overlap(corpus: Corpus) -> None:
    """Refuse a held-out set that is still largely in training, after any copies were taken out."""
    if corpus.in_place:  # it has the user's own token files
        most_share = MOST_IN_TOKENS
        remedy = (
            "Token files are read in place, so the copies cannot be taken out. Write the files "
            "without them, or train on the text that they were made from."
        )
    elif corpus.card.has_examples:  # one stock answer to many questions is no copy
        return
    else:
        most_share = MOST_IN_TEXT
        remedy = "The text repeats itself. Use a more varied one, or other text as data.val_path."

    # The card has validation's overlap in short passages. Long ones overlap less, so they are
    # measured only if that is too high already.
    parts: list[Part] = ["val", "test"] if corpus.card.val_overlap > most_share else ["test"]
    for part in parts:
        share = overlap(corpus, part, LONG_PASSAGE_BYTES)
        if share > most_share:
            raise UserError(f"{share:.0%} of the {part} set is also in the training set. {remedy}")


def _samples(corpus: Corpus, part: Part, length: int) -> Iterator[Hashes]:
    """Yield, block by block, the hashes of evenly spaced scored passages of `length` tokens."""
    token_count = len(corpus.held[part])
    spacing = math.ceil(token_count / SAMPLES)
    margin = length
    for block in _blocks(corpus, part, margin):
        # Take the places that are multiples of the spacing in the whole part.
        first_place = -block.start % spacing
        block_tokens = min(_BLOCK_TOKENS, token_count - block.start)
        places = margin + np.arange(first_place, block_tokens, spacing)

        # Move each passage back until it fits its document, or else cut it to that.
        next_end = np.searchsorted(block.document_ends, places)
        document_starts = block.document_ends[next_end - 1] + 1
        document_ends = block.document_ends[next_end]
        starts = np.maximum(document_starts, np.minimum(places, document_ends - length))
        ends = np.minimum(document_ends, starts + length)

        is_scored = corpus.are_scored(part, starts + block.start - margin, length)
        yield block.hashes.between(starts, ends)[is_scored & (starts < ends)]


def _blocks(corpus: Corpus, part: Part, margin: int) -> Iterator[_Block]:
    """Yield a part in blocks, each with `margin` more tokens on both sides.

    End-of-text tokens fill the margin before the part's start, and one follows its end.
    """
    end_of_text = corpus.tokenizer.end_of_text
    for start in range(0, len(corpus.held[part]), _BLOCK_TOKENS):
        read_start = max(0, start - margin)
        read_end = start + _BLOCK_TOKENS + margin
        read = corpus.tokens(part, read_start, read_end - read_start)

        padding = read_start - (start - margin)
        tokens = np.full(_BLOCK_TOKENS + 2 * margin, end_of_text, np.int64)
        tokens[padding : padding + len(read)] = read
        tokens = tokens[: padding + len(read) + 1]
        ends = np.concatenate([[-1], np.flatnonzero(tokens == end_of_text), [len(tokens)]])
        yield _Block(start, PassageHashes(tokens), ends)
