"""The mask that lies beside the tokens of a source with examples, with one byte for each token.

An *example* is a row that stays whole, like a chat. A token is *scored* if it counts in the loss,
as an answer's does and a prompt's does not. A preference pair has two *sides*: the chosen answer,
and then the rejected one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.windows import Indices

Mask = NDArray[np.uint8]

# A mask's values. A first token is never scored, since it has nothing before it.
UNSCORED = 0
SCORED = 1
FIRST_OF_EXAMPLE = 2
FIRST_OF_TEXT = 3  # of a plain document among the examples
FIRST_OF_SECOND_SIDE = 4  # which is compared with the first side, and is not learned

_BLOCK_TOKENS = 1 << 22


class Bounds(NamedTuple):
    """Where the sequences in a mask begin, and where its runs of scored tokens lie."""

    starts: Indices
    kinds: Mask  # the value at each start, like `FIRST_OF_EXAMPLE`
    scored_starts: Indices
    scored_ends: Indices


def bounds_in(mask: TokenChain) -> Bounds:
    """Find where each chat or document begins, and each run of tokens that count in the loss.

    `mask` has a byte for each token: `SCORED` if it counts, or `FIRST_OF_*` if it begins a chat or
    a document. Positions count from the mask's start. It may be large, so it is read in blocks.
    """
    sequence_starts = []
    kinds = []
    edges = []  # the positions at which "is scored" flips: a run's start, its end, the next start
    previous_is_scored = np.zeros(1, bool)  # of the token just before the block
    for block_start in range(0, len(mask), _BLOCK_TOKENS):
        block = mask.read([block_start], _BLOCK_TOKENS)[0]
        starts_in_block = np.flatnonzero(block >= FIRST_OF_EXAMPLE)  # any `FIRST_OF_*` value
        sequence_starts.append(block_start + starts_in_block)
        kinds.append(block[starts_in_block])

        differs_from_previous = np.diff(block == SCORED, prepend=previous_is_scored)
        edges.append(block_start + np.flatnonzero(differs_from_previous))
        previous_is_scored = block[-1:] == SCORED
    if previous_is_scored[0]:  # the last run ends with the mask
        edges.append(np.array([len(mask)]))
    all_edges = np.concatenate(edges)
    return Bounds(
        starts=np.concatenate(sequence_starts),
        kinds=np.concatenate(kinds),
        scored_starts=all_edges[::2],
        scored_ends=all_edges[1::2],
    )


def are_learned(mask: TokenChain, starts: Indices, length: int) -> NDArray[np.bool_]:
    """Tell for each passage of `length` tokens from `starts` whether the model learns all of it.

    That is so if it lies within one run of tokens that count in the loss ("scored"), unless it is
    in a preference pair's rejected answer (its "second side"). `starts` are positions in the mask.
    """
    bounds = bounds_in(mask)

    # Find the last scored run that begins at or before each passage. If there is none, the index
    # is -1, which picks the appended end of 0, so that the passage fails the test.
    run_indices = np.searchsorted(bounds.scored_starts, starts, "right") - 1
    run_ends = np.append(bounds.scored_ends, 0)[run_indices]
    is_within_run = starts + length <= run_ends

    # Likewise, find the sequence that each passage begins in.
    sequence_indices = np.searchsorted(bounds.starts, starts, "right") - 1
    is_rejected_answer = bounds.kinds[sequence_indices] == FIRST_OF_SECOND_SIDE
    return is_within_run & ~is_rejected_answer
