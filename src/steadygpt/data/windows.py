"""Batches of windows, read from the tokens on disk.

Their order is a pure function of the seed and the position in the run. There is no state to save,
so a resumed run, a loader worker and any rank agree on it. Epochs follow one another with no gap.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part

Indices = NDArray[np.int64]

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
        seed: int,
        weights: Sequence[float] | None = None,
        shift: bool = False,
        packed: Collection[int] = (),
    ) -> None:
        """The windows of the `packed` sources are fixed, and lie end to end."""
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


Order = WindowOrder | Phases
PADDING = -100  # a target that is not scored; torch's cross-entropy ignores it by default
Batch = tuple[Indices, Indices]  # inputs and targets, each (batch, context_length)

_STARTS_AT_ONCE = 4096


class _Windows:
    def __init__(self, corpus: Corpus, part: Part, context_length: int, batch_size: int) -> None:
        packed = corpus.packed(part, context_length)
        self.tokens = packed or corpus.held[part]
        self.sizes = packed.sizes if packed else [s.parts[part].tokens for s in corpus.card.sources]
        self.context_length, self.batch_size = context_length, batch_size
        self.opening, self.is_masked = corpus.tokenizer.opening[:1], bool(packed)

    def _batch(self, inputs: Indices, targets: Indices) -> Batch:
        """The opening token takes the first input's place, so the targets stay as they are."""
        if self.opening:  # a chat's first token is not scored, and is the template's choice
            inputs[inputs[:, 0] >= 0, 0] = self.opening
        if not self.is_masked:
            return inputs, targets
        return np.where(inputs < 0, ~inputs, inputs), np.where(targets < 0, PADDING, targets)


class TrainingWindows(_Windows):
    """`windows[position]` is the batch that begins at that position of the order."""

    def __init__(self, corpus: Corpus, context_length: int, batch_size: int, order: Order):
        super().__init__(corpus, "train", context_length, batch_size)
        self.order = order
        self._first, self._starts = 0, np.empty(0, np.int64)

    def __getitem__(self, position: int) -> Batch:
        if not 0 <= position - self._first <= len(self._starts) - self.batch_size:
            self._first = position  # the shuffle costs the same for thousands as for one batch
            self._starts = self.order.starts(
                position + np.arange(_STARTS_AT_ONCE + self.batch_size)
            )
        starts = self._starts[position - self._first :][: self.batch_size]
        windows = self.tokens.read(starts.tolist(), self.context_length + 1)
        return self._batch(windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64))


class ScoringWindows(_Windows):
    """Windows end to end, the last one padded, so that each token but the first is scored once."""

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // (self.context_length * self.batch_size))

    def __getitem__(self, index: int) -> Batch:
        if index >= len(self):  # for a process that has to keep in step with the others
            return np.zeros((1, 1), np.int64), np.full((1, 1), PADDING, np.int64)
        size = self.context_length * self.batch_size
        run = self.tokens.read([index * size], size + 1)[0].astype(np.int64)
        width = min(self.context_length, len(run) - 1)
        padding = (0, -(len(run) - 1) % width)
        inputs = np.pad(run[:-1], padding)
        targets = np.pad(run[1:], padding, constant_values=PADDING)
        return self._batch(inputs.reshape(-1, width), targets.reshape(-1, width))
