"""How much of the validation set also stands in the training set."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.token_file import TokenChain

PASSAGE_BYTES = 64  # long enough that prose rarely repeats it by chance
SAMPLES = 1 << 14
_BLOCK = 1 << 16
_FILTER_BITS = 20
_MIX = np.uint64(0x9E3779B97F4A7C15)


def overlap(
    train: TokenChain,
    val: TokenChain,
    bytes_per_token: float,
    are_scored: Callable[[NDArray[Any], int], NDArray[np.bool_]],
) -> float:
    """The share of evenly spaced validation passages that occur, token for token, in training.

    Those in a chat's prompt do not count, since a system message may well stand in every chat.
    """
    length = max(2, round(PASSAGE_BYTES / bytes_per_token))
    count = len(val) - length + 1
    if count < 1:
        return 0.0
    step = -(-count // SAMPLES)
    wanted = np.concatenate(
        [
            _passage_hashes(val, start, length)[-start % step :: step].copy()
            for start in range(0, count, _BLOCK)
        ]
    )
    wanted = np.sort(wanted[are_scored(np.arange(0, count, step), length)])
    if not len(wanted):
        return 0.0
    found = np.zeros(len(wanted), bool)
    shift = np.uint64(64 - _FILTER_BITS)
    might_be_wanted = np.zeros(1 << _FILTER_BITS, bool)
    might_be_wanted[wanted >> shift] = True
    for start in range(0, len(train) - length + 1, _BLOCK):
        hashes = _passage_hashes(train, start, length)
        hashes = hashes[might_be_wanted[(hashes >> shift).view(np.int64)]]
        places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        found[places[wanted[places] == hashes]] = True
    return float(found[np.searchsorted(wanted, wanted)].mean())


def _passage_hashes(part: TokenChain, start: int, length: int) -> NDArray[Any]:
    """A polynomial hash of the `length` tokens at each of `_BLOCK` positions from `start`."""
    tokens = part.read([start], _BLOCK + length - 1)[0]
    hashes, covered, factor = tokens.astype(np.uint64) + np.uint64(1), 1, int(_MIX)
    while covered < length:  # doubling; the last step overlaps
        reach = min(covered, length - covered)
        hashes = hashes[:-reach] * np.uint64(factor) + hashes[reach:]
        covered, factor = covered + reach, (factor * int(_MIX) + 2) % 2**64
    return hashes * _MIX
