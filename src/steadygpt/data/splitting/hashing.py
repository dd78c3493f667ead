"""Hashes of all the passages in a block of bytes or tokens at once, and a set of hashes."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]

_BASE = 0x9E3779B97F4A7C15
_FILTER_BITS = 22


@functools.cache
def _powers(count: int) -> tuple[Hashes, Hashes]:
    """Of the base and of its inverse, modulo 2**64."""
    rising = np.full(count, _BASE, np.uint64).cumprod()
    falling = np.full(count, pow(_BASE, -1, 2**64), np.uint64).cumprod()
    return rising * np.uint64(_BASE), falling


class PassageHashes:
    """A polynomial hash. From its running sums, a passage of any length takes two operations."""

    def __init__(self, values: NDArray[Any]) -> None:
        rising, self._falling = _powers(1 << len(values).bit_length())
        self._sums = np.zeros(len(values) + 1, np.uint64)
        terms = self._sums[1:]
        terms[:] = values
        terms += np.uint64(1)
        terms *= rising[: len(values)]
        np.cumsum(terms, out=terms)

    def between(self, starts: Indices, ends: Indices) -> Hashes:
        return (self._sums[ends] - self._sums[starts]) * self._falling[starts]

    def of_length(self, length: int) -> Hashes:
        """(len(values) - length + 1,): of the passage that starts at each place."""
        hashes = self._sums[length:] - self._sums[:-length]
        hashes *= self._falling[: len(hashes)]
        return hashes


class HashSet:
    """A sorted array behind a Bloom filter, since most look-ups find nothing."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = np.sort(hashes)
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        for turn in (1, 2):
            self._filter[_slots(hashes, turn)] = True

    def find(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """The places of those that are in the set, and their first places in `self.hashes`."""
        places = np.flatnonzero(self._filter.take(_slots(hashes, 1)))
        places = places[self._filter.take(_slots(hashes[places], 2))]
        members = np.searchsorted(self.hashes, hashes[places]).clip(max=len(self.hashes) - 1)
        is_found = self.hashes[members] == hashes[places]
        return places[is_found], members[is_found]


def _slots(hashes: Hashes, turn: int) -> Indices:
    slots = (hashes >> np.uint64(64 - turn * _FILTER_BITS)).view(np.int64)
    return slots if turn == 1 else slots % (1 << _FILTER_BITS)
