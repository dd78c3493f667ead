"""Hashes of all the passages in a block of bytes or tokens at once, and a set of hashes.

The searches for held-out text in the training text are built on these two.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]

_BASE = 0x9E3779B97F4A7C15  # it is odd, and so has an inverse modulo 2**64
_FILTER_BITS = 22  # of a hash, that choose a slot in the Bloom filter


@functools.cache
def _powers(count: int) -> tuple[Hashes, Hashes]:
    """Return the two tables of `PassageHashes`: powers of the base and of its inverse.

    Each has `count` entries, modulo 2**64. Multiplying by a power of the inverse divides by that of
    the base.
    """
    # `cumprod` gives base**1, base**2 and so on. uint64 wraps around, which is the modulo.
    powers = np.full(count, _BASE, np.uint64).cumprod()
    inverse_powers = np.full(count, pow(_BASE, -1, 2**64), np.uint64).cumprod()
    # The extra factor spreads even a passage's first value over the hash's high bits.
    return powers * np.uint64(_BASE), inverse_powers


class PassageHashes:
    """A polynomial hash of any passage of some values, in two operations whatever its length.

    Each value is multiplied by the base to the power of its place. The difference of two running
    sums of these terms, divided by the power at its start, depends only on the values between.
    """

    def __init__(self, values: NDArray[Any]) -> None:
        """Work out the running sums, in place, since this runs over the whole corpus."""
        # Round up to a power of two, so that `_powers` caches only a few tables.
        rounded_count = 1 << len(values).bit_length()
        powers, self._inverse_powers = _powers(rounded_count)
        self._sums = np.zeros(len(values) + 1, np.uint64)
        terms = self._sums[1:]
        terms[:] = values
        terms += np.uint64(1)  # so that a zero counts too
        terms *= powers[: len(values)]
        np.cumsum(terms, out=terms)

    def between(self, starts: Indices, ends: Indices) -> Hashes:
        """Hash `values[start:end]` for each start and end."""
        # The difference sums the passage's terms. The inverse power cancels where it starts.
        return (self._sums[ends] - self._sums[starts]) * self._inverse_powers[starts]

    def of_length(self, length: int) -> Hashes:
        """Hash the passage of this length at every place, giving (len(values) - length + 1,)."""
        # This is `between` for all starts at once, with slices in place of arrays of indices.
        hashes = self._sums[length:] - self._sums[:-length]
        hashes *= self._inverse_powers[: len(hashes)]
        return hashes


class HashSet:
    """A sorted array behind a Bloom filter, since most look-ups find nothing."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = np.sort(hashes)
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[_first_slots(hashes)] = True
        self._filter[_second_slots(hashes)] = True

    def find(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """Look many hashes up at once, and return two arrays with an entry for each that is found.

        The first array has indices into `hashes`. The second has the matching indices into the
        sorted `self.hashes`, and always the first index where that holds a hash several times.
        """
        # Only a hash whose two slots in the Bloom filter are both set can be in the set.
        candidates = np.flatnonzero(self._filter.take(_first_slots(hashes)))
        candidates = candidates[self._filter.take(_second_slots(hashes[candidates]))]
        # Check those by binary search. A hash above all of the set's would land past its end.
        last_index = len(self.hashes) - 1
        indices_in_set = np.searchsorted(self.hashes, hashes[candidates]).clip(max=last_index)
        is_found = self.hashes[indices_in_set] == hashes[candidates]
        return candidates[is_found], indices_in_set[is_found]


def _first_slots(hashes: Hashes) -> Indices:
    """Return each hash's first slot in the Bloom filter: its highest `_FILTER_BITS` bits."""
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


def _second_slots(hashes: Hashes) -> Indices:
    """Return each hash's second slot in the Bloom filter: its next `_FILTER_BITS` bits."""
    return (hashes >> np.uint64(64 - 2 * _FILTER_BITS)).view(np.int64) % (1 << _FILTER_BITS)
