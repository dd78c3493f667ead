"""The order of the training windows: a pure function of the seed and the position in the run.

There is no state to save, so a resumed run, a loader worker and any rank agree on it. Epochs follow
one another with no gap.
"""

from collections.abc import Collection, Sequence
from copy import copy
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

PADDING = -100  # a target that is not scored; torch's cross-entropy ignores it by default
MIX_PERIOD = 10_000  # weights are kept exactly over this many windows
_ROUNDS = 6
_GOLDEN = 0.618  # the fractions of its multiples lie far from one another


def count_windows(tokens: int, context_length: int, stride: int) -> int:
    """A window is `context_length` inputs and one more token, the last target."""
    return max(0, (tokens - context_length - 1) // stride + 1)


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: each bit of the input flips about half the bits of the output."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(positions: Indices, count: int, seed: int) -> Indices:
    """Each run of `count` positions maps onto all of range(count), in a new order each time.

    A Feistel network permutes the numbers of a given bit width with no table. A result that is too
    large is fed in again, which leaves a permutation of the smaller range.
    """
    epochs, values = (part.astype(np.uint64) for part in np.divmod(positions, count))
    keys = _scramble(_scramble(np.full_like(epochs, (seed + 1) % 2**64)) + epochs)
    half = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    pending = np.arange(len(values))
    while len(pending):
        left, right, key = values[pending] >> half, values[pending] & mask, keys[pending]
        for number in range(_ROUNDS):
            mixed = _scramble(key + right * np.uint64(_ROUNDS) + np.uint64(number))
            left, right = right, left ^ (mixed & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


class WindowOrder:
    """Where each training window starts, in sources that lie end to end in one token array."""

    def __init__(
        self,
        source_tokens: Sequence[int],
        context_length: int,
        stride: int,
        seed: int | None,
        weights: Sequence[float] | None = None,
        shift: bool = False,
        packed: Collection[int] = (),
    ) -> None:
        """Without a seed it is the text's order. The windows of `packed` sources are fixed."""
        if weights is None and not packed:
            source_tokens = [sum(source_tokens)]
        self.seed, self.offsets = seed, np.cumsum([0, *source_tokens])
        sources = range(len(source_tokens))
        self.strides = [context_length if source in packed else stride for source in sources]
        self.shifts = [shift and source not in packed for source in sources]
        self.windows = [
            count_windows(tokens + (source in packed), context_length, self.strides[source])
            for source, tokens in enumerate(source_tokens)
        ]
        weights = weights or (self.windows if any(self.windows) else [1] * len(self.windows))
        # Each source's draws are spread evenly over a period, so any stretch keeps the weights.
        shares = np.divide(weights, sum(weights))
        self._draws = np.maximum(shares > 0, np.round(shares * MIX_PERIOD)).astype(np.int64)
        source = np.repeat(np.arange(len(weights)), self._draws)
        draw = np.concatenate([np.arange(count) for count in self._draws])
        by_time = np.argsort((draw + 0.5) / self._draws[source], kind="stable")
        self._source, self._draw = source[by_time], draw[by_time]
        self.drawn_earlier = np.zeros(len(weights), np.int64)  # by source, in earlier phases

    def seeded(self, seed: int | None) -> "WindowOrder":
        order = copy(self)
        order.seed = seed
        return order

    def drawn(self, positions: int) -> Indices:
        """How many windows each source has given after that many positions."""
        periods, slots = divmod(positions, len(self._source))
        in_period = np.bincount(self._source[:slots], minlength=len(self._draws))
        return self.drawn_earlier + periods * self._draws + in_period

    def starts(self, positions: Indices) -> Indices:
        periods, slots = np.divmod(positions, len(self._source))
        starts = np.empty_like(positions)
        for source, count in enumerate(self.windows):
            mine = self._source[slots] == source
            drawn_before = periods[mine] * self._draws[source] + self._draw[slots[mine]]
            drawn_before += self.drawn_earlier[source]
            window = drawn_before % max(1, count)
            if self.seed is not None:
                window = shuffled(drawn_before, count, self.seed + (source << 32))
            start = window * (stride := self.strides[source])
            if self.shifts[source]:  # the last window has no room to move
                moved = (drawn_before // count * _GOLDEN % 1 * stride).astype(np.int64)
                start = np.minimum(start + moved, (count - 1) * stride)
            starts[mine] = self.offsets[source] + start
        return starts


class Phases:
    """One order after another, where the weights change. Each source goes on where it was."""

    def __init__(self, orders: dict[int, WindowOrder]) -> None:
        """By the position at which each begins. The first is 0."""
        self.firsts, self.orders = sorted(orders), [orders[first] for first in sorted(orders)]
        for (first, earlier), (last, later) in pairwise(sorted(orders.items())):
            if len(earlier.windows) == len(later.windows):  # without weights, all are one source
                later.drawn_earlier = earlier.drawn(last - first)

    def starts(self, positions: Indices) -> Indices:
        phases, starts = (
            np.searchsorted(self.firsts, positions, "right") - 1,
            np.empty_like(positions),
        )
        for phase in np.unique(phases):
            mine = phases == phase
            starts[mine] = self.orders[phase].starts(positions[mine] - self.firsts[phase])
        return starts
