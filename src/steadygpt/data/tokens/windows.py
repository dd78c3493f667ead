"""The order of the training windows: a pure function of the seed and the position in the run.

A position counts the windows that the run has drawn so far. There is no state to save, so a
resumed run, a loader worker and any rank agree on the order. Epochs follow one another with no gap.

The stride is the distance between the starts of two neighbours. The sources take turns in a pattern
that repeats every period of about `MIX_PERIOD` windows, and a slot is one place in that pattern.
"""

from collections.abc import Collection, Sequence
from copy import copy
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_Words = NDArray[np.uint64]

PADDING = -100  # a target that is not scored; torch's cross-entropy ignores it by default
MIX_PERIOD = 10_000  # the sources' weights are kept exactly over this many windows
_FEISTEL_ROUNDS = 6
_GOLDEN_RATIO = 0.618  # the fractional parts of its multiples lie far from one another


def count_windows(tokens: int, context_length: int, stride: int) -> int:
    """Count the training sequences that fit in a text, if one starts every `stride` tokens."""
    window_tokens = context_length + 1  # the inputs, and one more token as the last target
    latest_start = tokens - window_tokens
    return max(0, latest_start // stride + 1)


def shuffled(positions: Indices, count: int, seed: int) -> Indices:
    """Return the item at each of these positions in an endless shuffle of `range(count)`.

    Each epoch of `count` positions draws every item once, in a new order. That order is computed
    for these positions alone, so no table of `count` entries is ever built.
    """
    # Position p lies in epoch p // count, and is item p % count before the shuffle.
    epochs, items = (part.astype(np.uint64) for part in np.divmod(positions, count))
    scrambled_seed = _scramble(np.full_like(epochs, (seed + 1) % 2**64))  # + 1, as 0 hashes to 0
    epoch_keys = _scramble(scrambled_seed + epochs)

    # `_feistel` permutes all numbers of an even count of bits, like 0 to 255 for 100 items. A
    # result of `count` or more is permuted again until it fits, which still draws each item once.
    item_bits = (count - 1).bit_length()
    half_bits = np.uint64(max(2, (item_bits + 1) // 2))  # half of the bits, rounded up
    pending = np.arange(len(items))  # the indices of the items that are still to be permuted
    while len(pending):
        items[pending] = _feistel(items[pending], epoch_keys[pending], half_bits)
        pending = pending[items[pending] >= count]
    return items.astype(np.int64)


def _feistel(values: _Words, keys: _Words, half_bits: np.uint64) -> _Words:
    """Permute numbers of twice `half_bits` bits by a Feistel network, in another way for each key.

    Each round mixes a hash of one half into the other and swaps them. That can be undone, so no
    two numbers get the same result.
    """
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & half_mask
    for round_number in range(_FEISTEL_ROUNDS):
        # One number for each pair of a right half and a round, so that each round hashes anew.
        right_and_round = right * np.uint64(_FEISTEL_ROUNDS) + np.uint64(round_number)
        hashed = _scramble(keys + right_and_round)
        mixed = left ^ (hashed & half_mask)
        left = right
        right = mixed
    return (left << half_bits) | right


def _scramble(x: _Words) -> _Words:
    """Hash each number by SplitMix64's finaliser. Each input bit flips about half the output's."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class WindowOrder:
    """Where each training window starts, in sources that lie end to end in one token array.

    Args:
        source_tokens: The length of each source.
        seed: Shuffles each source's windows. None leaves them in the text's order.
        weights: How often each source is drawn from. None draws each by its size.
        shift: Move the windows by part of a stride in each epoch, so that they begin elsewhere.
        example_sources: The indices of the sources with chats, padded to whole windows.
    """

    def __init__(
        self,
        source_tokens: Sequence[int],
        context_length: int,
        stride: int,
        seed: int | None,
        weights: Sequence[float] | None = None,
        shift: bool = False,
        example_sources: Collection[int] = (),
    ) -> None:
        if weights is None and not example_sources:  # then the sources are simply one text
            source_tokens = [sum(source_tokens)]
        self.seed = seed

        # Each of these has an entry for each source.
        self.offsets = np.cumsum([0, *source_tokens])  # where it starts in the token array
        self.strides: list[int] = []
        self.shifts: list[bool] = []
        self.windows: list[int] = []  # how many it has
        for source, tokens in enumerate(source_tokens):
            if source in example_sources:  # padded to whole windows, which must not move
                self.strides.append(context_length)
                self.shifts.append(False)
                self.windows.append(tokens // context_length)
            else:
                self.strides.append(stride)
                self.shifts.append(shift)
                self.windows.append(count_windows(tokens, context_length, stride))
        self.drawn_earlier = np.zeros(len(source_tokens), np.int64)  # under earlier weights

        # Draw by size. If no source has a window, equal weights avoid a division by zero.
        if not weights:
            weights = self.windows if any(self.windows) else [1] * len(self.windows)
        self._plan_period(weights)

    def _plan_period(self, weights: Sequence[float]) -> None:
        """Choose the source of each slot in a pattern that repeats every `MIX_PERIOD` or so draws.

        Each source's draws are spread evenly, so that any part of a run keeps the weights.
        """
        shares = np.divide(weights, sum(weights))
        rounded_draws = np.round(shares * MIX_PERIOD)
        fewest_draws = np.where(shares > 0, 1, 0)  # a tiny weight must not round to no draws
        self._draws_per_period = np.maximum(fewest_draws, rounded_draws).astype(np.int64)

        # List every draw of a period: its source, and its number among that source's draws.
        sources = np.repeat(np.arange(len(weights)), self._draws_per_period)
        numbers = np.concatenate([np.arange(count) for count in self._draws_per_period])
        # Draw n of a source's m is due when (n + 0.5) / m of the period has passed.
        due_times = (numbers + 0.5) / self._draws_per_period[sources]
        by_time = np.argsort(due_times, kind="stable")
        self._slot_sources = sources[by_time]
        self._slot_draw_numbers = numbers[by_time]

    def seeded(self, seed: int | None) -> "WindowOrder":
        """Return a copy of this order that shuffles by another seed."""
        order = copy(self)
        order.seed = seed
        return order

    def drawn(self, positions: int) -> Indices:
        """Count how many of this order's first `positions` windows come from each source.

        Those drawn under earlier weights are added, so that each source goes on where it was.
        """
        whole_periods, slots_left_over = divmod(positions, len(self._slot_sources))
        in_whole_periods = whole_periods * self._draws_per_period
        source_count = len(self._draws_per_period)
        in_last_period = np.bincount(self._slot_sources[:slots_left_over], minlength=source_count)
        return self.drawn_earlier + in_whole_periods + in_last_period

    def starts(self, positions: Indices) -> Indices:
        """Return where in the token array the n-th window starts, for each n in `positions`."""
        periods, slots = np.divmod(positions, len(self._slot_sources))
        starts = np.empty_like(positions)
        for source in range(len(self.windows)):
            is_source = self._slot_sources[slots] == source
            # How many windows this source has given before each of these positions.
            in_earlier_periods = periods[is_source] * self._draws_per_period[source]
            in_this_period = self._slot_draw_numbers[slots[is_source]]
            draws = self.drawn_earlier[source] + in_earlier_periods + in_this_period
            starts[is_source] = self.offsets[source] + self._starts_in_source(source, draws)
        return starts

    def _starts_in_source(self, source: int, draws: Indices) -> Indices:
        """Return where in one source the windows start, for these numbers of its draws.

        Draw 0 is the first window that the run takes from this source, and the count runs on
        through all epochs.
        """
        window_count = self.windows[source]
        stride = self.strides[source]
        if self.seed is None:  # the text's own order, with no shuffle
            window_indices = draws % max(1, window_count)
        else:
            source_seed = self.seed + (source << 32)  # above the 32 bits of the run's own seed
            window_indices = shuffled(draws, window_count, source_seed)
        starts = window_indices * stride
        if not self.shifts[source]:
            return starts
        # Move all windows of an epoch by one share of the stride, which differs in each epoch.
        epochs = draws // window_count
        share_of_stride = (epochs * _GOLDEN_RATIO) % 1  # 0, 0.618, 0.236, ...: evenly spread
        shifts = (share_of_stride * stride).astype(np.int64)
        last_start = (window_count - 1) * stride  # the last window has no room to move
        return np.minimum(starts + shifts, last_start)


class Phases:
    """One order after another, where the weights change. Each source goes on where it was."""

    def __init__(self, orders: dict[int, WindowOrder]) -> None:
        """Take an order for each phase of the run, keyed by the count of windows before it."""
        self.firsts = sorted(orders)  # the first position of each phase
        self.orders = [orders[first] for first in self.firsts]
        # Tell each phase how many windows each source has given, so that the source goes on there.
        for earlier_start, later_start in pairwise(self.firsts):
            earlier = orders[earlier_start]
            later = orders[later_start]
            # An order without weights joins all sources into one, and has no count for each.
            have_same_sources = len(earlier.windows) == len(later.windows)
            if have_same_sources:
                later.drawn_earlier = earlier.drawn(later_start - earlier_start)

    def starts(self, positions: Indices) -> Indices:
        """Return where the window of each position starts, by the order of its phase."""
        phases = np.searchsorted(self.firsts, positions, "right") - 1
        starts = np.empty_like(positions)
        for phase in np.unique(phases):
            is_in_phase = phases == phase
            positions_in_phase = positions[is_in_phase] - self.firsts[phase]
            starts[is_in_phase] = self.orders[phase].starts(positions_in_phase)
        return starts
