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
    """Find a mask's bounds, reading it in blocks."""
    starts = []
    kinds = []
    edges = []  # where a scored run begins or ends, in turn
    was_scored = np.zeros(1, bool)  # the last token of the block before
    for offset in range(0, len(mask), _BLOCK_TOKENS):
        block = mask.read([offset], _BLOCK_TOKENS)[0]
        firsts = np.flatnonzero(block >= FIRST_OF_EXAMPLE)
        starts.append(offset + firsts)
        kinds.append(block[firsts])
        edges.append(offset + np.flatnonzero(np.diff(block == SCORED, prepend=was_scored)))
        was_scored = block[-1:] == SCORED
    if was_scored[0]:  # the last run ends with the mask
        edges.append(np.array([len(mask)]))
    all_edges = np.concatenate(edges)
    return Bounds(np.concatenate(starts), np.concatenate(kinds), all_edges[::2], all_edges[1::2])


def are_learned(mask: TokenChain, starts: Indices, length: int) -> NDArray[np.bool_]:
    """Tell for each passage of `length` tokens from `starts` whether the model learns all of it.

    It does if the passage lies within one run of scored tokens, and not on a second side.
    """
    bounds = bounds_in(mask)
    # A passage before the first scored run gets the index -1, and so the end 0.
    scored_run = np.searchsorted(bounds.scored_starts, starts, "right") - 1
    scored_until = np.append(bounds.scored_ends, 0)[scored_run]
    sequence = np.searchsorted(bounds.starts, starts, "right") - 1
    is_second_side = bounds.kinds[sequence] == FIRST_OF_SECOND_SIDE
    return (starts + length <= scored_until) & ~is_second_side
