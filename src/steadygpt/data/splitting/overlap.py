"""How much of a held-out set also stands in the training set, token for token."""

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
    """Some tokens of a part, with a margin of neighbouring tokens on both sides.

    An index "in the block" counts from the start of the left margin.
    """

    start_in_part: int  # of the first token after the left margin
    hashes: PassageHashes  # takes indices in the block
    boundaries: Indices  # in the block: -1, each end-of-text token, and the block's length


def overlap(corpus: Corpus, part: Part, passage_bytes: int = PASSAGE_BYTES) -> float:
    """Measure the share of evenly spaced held-out passages that occur in training.

    A passage lies within one document, and a shorter document is compared whole. Passages that
    the loss leaves out do not count, since one instruction may well be in every chat's prompt.
    """
    bytes_per_token = max(1, corpus.card.bytes_per_token)
    passage_tokens = max(2, round(passage_bytes / bytes_per_token))
    no_hashes = np.empty(0, np.uint64)  # `concatenate` needs an array even for an empty part
    samples = np.concatenate([no_hashes, *_sample_passages(corpus, part, passage_tokens)])
    if not len(samples):
        return 0.0

    # Look every training passage up among the samples, and flag the samples that are found.
    distinct_samples, times_sampled = np.unique(samples, return_counts=True)
    held_out = HashSet(distinct_samples)  # they are sorted already, so they keep their indices
    is_in_training = np.zeros(len(distinct_samples), bool)
    for block in _blocks(corpus, "train", margin=passage_tokens):
        passages = block.hashes.of_length(passage_tokens)
        for hashes in (passages, _short_documents(block, passage_tokens)):
            _, sample_indices = held_out.find(hashes)
            is_in_training[sample_indices] = True
    return float(times_sampled[is_in_training].sum() / len(samples))


def _short_documents(block: _Block, passage_tokens: int) -> Hashes:
    """Hash each whole document in a block that is shorter than `passage_tokens`.

    A held-out document that short is sampled whole, so only a whole document can match it.
    """
    # The boundaries are the end-of-text tokens' positions, with one more beyond each block end.
    starts = block.boundaries[:-1] + 1
    ends = block.boundaries[1:]
    is_short = ends - starts < passage_tokens
    is_short[[0, -1]] = False  # the first and the last document may go on outside the block
    return block.hashes.between(starts[is_short], ends[is_short])


def refuse_heavy_overlap(corpus: Corpus) -> None:
    """Refuse a held-out set that is still largely in training, after any copies were taken out."""
    if corpus.user_token_hashes:
        most_share = MOST_IN_TOKENS
        remedy = (
            "Token files are read in place, so the copies cannot be taken out. Write the files "
            "without them, or train on the text that they were made from."
        )
    elif corpus.card.has_examples:  # chats may rightly give the same answer to many questions
        return
    else:
        most_share = MOST_IN_TEXT
        remedy = "The text repeats itself. Use a more varied one, or other text as data.val_path."

    # Validation's overlap in short passages is known from preparing the corpus. Long passages
    # overlap less, so validation is measured again only if the known overlap is too high.
    parts: list[Part] = ["val", "test"] if corpus.card.val_overlap > most_share else ["test"]
    for part in parts:
        share = overlap(corpus, part, LONG_PASSAGE_BYTES)
        if share > most_share:
            raise UserError(f"{share:.0%} of the {part} set is also in the training set. {remedy}")


def _sample_passages(corpus: Corpus, part: Part, passage_tokens: int) -> Iterator[Hashes]:
    """Yield the hashes of up to `SAMPLES` evenly spaced passages of a held-out part, by block.

    A passage that the loss leaves out, like a chat's prompt, is skipped.
    """
    part_tokens = len(corpus.token_chains[part])
    spacing = math.ceil(part_tokens / SAMPLES)
    for block in _blocks(corpus, part, margin=passage_tokens):
        # A passage should start at each multiple of the spacing, counted through the whole part.
        first_start_in_part = math.ceil(block.start_in_part / spacing) * spacing
        block_end_in_part = min(block.start_in_part + _BLOCK_TOKENS, part_tokens)
        wanted_starts_in_part = np.arange(first_start_in_part, block_end_in_part, spacing)

        # The block's hashes and boundaries are indexed from the start of its left margin.
        margin_start_in_part = block.start_in_part - passage_tokens
        wanted_starts_in_block = wanted_starts_in_part - margin_start_in_part
        starts_in_block, ends_in_block = _fit_into_documents(
            wanted_starts_in_block, passage_tokens, block.boundaries
        )

        starts_in_part = starts_in_block + margin_start_in_part
        is_scored = corpus.are_scored(part, starts_in_part, passage_tokens)
        has_tokens = starts_in_block < ends_in_block  # an empty document has none
        yield block.hashes.between(starts_in_block, ends_in_block)[is_scored & has_tokens]


def _fit_into_documents(
    wanted_starts: Indices, passage_tokens: int, boundaries: Indices
) -> tuple[Indices, Indices]:
    """Return the starts and the ends of passages, moved so that each lies within one document.

    A passage that would run past its document's end is moved back. If the document is shorter than
    a passage, the passage is the whole document. `boundaries` are the sorted positions of the
    end-of-text tokens between the documents.
    """
    next_boundary_index = np.searchsorted(boundaries, wanted_starts)
    document_starts = boundaries[next_boundary_index - 1] + 1
    document_ends = boundaries[next_boundary_index]

    latest_starts = document_ends - passage_tokens
    moved_starts = np.minimum(wanted_starts, latest_starts)
    starts = np.maximum(moved_starts, document_starts)
    ends = np.minimum(starts + passage_tokens, document_ends)
    return starts, ends


def _blocks(corpus: Corpus, part: Part, margin: int) -> Iterator[_Block]:
    """Yield a part in blocks, each with `margin` more tokens on both sides.

    The margins keep a passage whole where it crosses the border of two blocks.
    """
    end_of_text = corpus.tokenizer.end_of_text
    for start_in_part in range(0, len(corpus.token_chains[part]), _BLOCK_TOKENS):
        margin_start_in_part = start_in_part - margin  # negative for the first block
        read_start = max(0, margin_start_in_part)
        read_end = start_in_part + _BLOCK_TOKENS + margin
        read_tokens = corpus.tokens(part, read_start, read_end - read_start)

        # End-of-text tokens fill the margin before the part's start, and one follows its end.
        start_in_block = read_start - margin_start_in_part
        end_in_block = start_in_block + len(read_tokens)
        tokens = np.full(_BLOCK_TOKENS + 2 * margin, end_of_text, np.int64)
        tokens[start_in_block:end_in_block] = read_tokens
        tokens = tokens[: end_in_block + 1]  # this shortens only a block at the part's end

        # A boundary just outside each side gives every token a boundary before and after it.
        boundaries = np.concatenate([[-1], np.flatnonzero(tokens == end_of_text), [len(tokens)]])
        yield _Block(start_in_part, PassageHashes(tokens), boundaries)
