"""The text's windows as torch datasets, and the samplers that go through them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part
from steadygpt.data.tokens.windows import PADDING, Indices, Phases, WindowOrder, shuffled
from steadygpt.seams.augmenting import Augmentation
from steadygpt.seams.examples import PAD, ExampleWindows
from steadygpt.training import distributed

Pair = tuple[Tensor, Tensor]  # inputs and targets, each (time,)
_DRAWN_AT_ONCE = 4096  # the shuffle costs the same for thousands of windows as for one batch


class Window(int):
    """A window's number, which also knows the token at which it starts in this epoch."""

    start: int
    seed: tuple[int, int] | None = None  # for augmentation, while that applies


class _Windows(Dataset[Pair]):
    """One part of a corpus, from which windows are read."""

    def __init__(self, corpus: Corpus, part: Part, context_length: int) -> None:
        self.context_length = context_length
        self.examples = corpus.example_windows(part, context_length)  # None for plain text
        self.tokens = self.examples or corpus.held[part]
        self.sizes = [source.parts[part].tokens for source in corpus.card.sources]
        if self.examples:
            self.sizes = self.examples.sizes
        self.opening = corpus.tokenizer.opening[:1]
        self.sides = corpus.card.example_sides

    def _rows(self, starts: list[int], width: int, trims: bool) -> Indices:
        """Read (starts, width + 1) tokens, or (starts, sides, width + 1) with several sides.

        Past the end is padding. With `trims`, the rows end at the last token that any scores.
        """
        rows = np.full((len(starts), self.sides, width + 1), PAD, np.int64)
        whole = [row for row, start in enumerate(starts) if start + width < len(self.tokens)]
        for side in range(self.sides):
            read = partial(self.examples.read, side=side) if self.examples else self.tokens.read
            if whole:
                rows[whole, side] = read([starts[row] for row in whole], width + 1)
            for row, start in enumerate(starts):
                tokens_left = len(self.tokens) - start
                if 1 < tokens_left <= width:
                    rows[row, side, :tokens_left] = read([start], width + 1)[0]
        if trims and (self.examples or len(whole) < len(starts)):
            scored = np.flatnonzero((rows >= 0).any((0, 1)))
            rows = rows[..., : scored.max(initial=1) + 1]
        return rows if self.sides > 1 else rows[:, 0]

    def _items(self, rows: Indices) -> list[Pair]:
        # A token that is not scored is stored as its complement.
        inputs, targets = (
            np.maximum(rows, ~rows)[..., :-1],
            np.where(rows < 0, PADDING, rows)[..., 1:],
        )
        if self.opening:  # in a text's first place, so that the targets stay as they are
            inputs[rows[..., 0] >= 0, 0] = self.opening
        return list(zip(torch.from_numpy(inputs), torch.from_numpy(targets), strict=True))


class TrainingWindows(_Windows):
    """One epoch's windows. `orders` has the mixture that holds from each step on."""

    def __init__(
        self,
        corpus: Corpus,
        context_length: int,
        orders: dict[int, WindowOrder],
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(corpus, "train", context_length)
        self.orders = orders
        self.augmentation = augmentation

    def __len__(self) -> int:
        return sum(self.orders[0].windows)

    def __getitem__(self, index: int) -> Pair:
        if index >= len(self):
            raise IndexError(index)
        return self._read([index], trims=False)[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Pair]:
        """A batch is no wider than what it scores."""
        return self._read(indices, trims=True)

    def _read(self, indices: Sequence[Any], trims: bool) -> list[Pair]:
        if not isinstance(indices[0], Window):
            starts = self.orders[0].starts(np.array(indices, np.int64)).tolist()
            return self._items(self._rows(starts, self.context_length, trims))
        rows = self._rows([index.start for index in indices], self.context_length, trims)
        for row, index in zip(rows, indices, strict=True):
            if self.augmentation and index.seed:  # the row keeps its length, and so loses its end
                row[:] = self.augmentation(row, index.seed)[: len(row)]
        return self._items(rows)


class ScoringWindows(_Windows):
    """Windows end to end, the last one padded, so that each token but the first is scored once."""

    def __init__(self, corpus: Corpus, part: Part, context_length: int) -> None:
        super().__init__(corpus, part, context_length)
        self._bytes_in = partial(corpus.bytes_in, part)

    def scored_bytes(self, targets: Tensor) -> float:
        """Count the bytes in these targets. 0 where sides are compared, and not predicted."""
        return 0 if self.sides > 1 else self._bytes_in(targets[targets >= 0].cpu().numpy())

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.context_length)

    def __getitem__(self, index: int) -> Pair:
        if index >= len(self):
            raise IndexError(index)
        return self._items(self._rows([index * self.context_length], self.context_length, False))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Pair]:
        starts = [index * self.context_length for index in indices]
        width = min(self.context_length, max(1, len(self.tokens) - 1 - min(starts)))
        return self._items(self._rows(starts, width, trims=True))


class _OwnShare(DistributedSampler[int]):
    """It divides the items among the processes, so Lightning puts no other sampler in its place."""

    dataset: Any

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.epoch = dataset, 0

    # The processes may not have been joined when it is made.
    num_replicas: Any = property(lambda self: distributed.world_size())
    rank: Any = property(lambda self: distributed.rank())

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.num_replicas)

    def _share(self) -> range:
        return range(self.rank, len(self) * self.num_replicas, self.num_replicas)


class ScoringSampler(_OwnShare):
    """All processes take as many items, since FSDP would hang. Those past the end are masked."""

    def __iter__(self) -> Iterator[int]:
        if isinstance(self.dataset, ScoringWindows):
            return iter(self._share())
        return (index % len(self.dataset) for index in self._share())


class StepSampler(_OwnShare):
    """An endless order, which is addressed by the position: the number of items drawn before.

    A run asks it for the items of each step, so it has no state. Iterating gives one epoch.
    """

    def __init__(self, dataset: Any, shuffle: bool = True, seed: int = 0) -> None:
        super().__init__(dataset)
        self.shuffle, self.seed, self.size = shuffle, seed, len(dataset)
        self._orders: dict[int, WindowOrder] = {}
        if isinstance(dataset, TrainingWindows):
            orders = dataset.orders.items()
            self._orders = {step: each.seeded(seed if shuffle else None) for step, each in orders}
        self._phases = Phases({0: self._orders[0]}) if self._orders else None
        self._first, self._drawn, self._step_size = 0, np.empty(0, np.int64), 1
        self._plain_from = 0  # the position at which augmentation ends

    @property
    def has_changes(self) -> bool:
        return len(self._orders) > 1

    def plan(self, position_of: Callable[[int], int], first_plain_step: int = 0) -> None:
        """The run knows at which position each step begins. The weights change at given steps."""
        self._plain_from = position_of(first_plain_step) if first_plain_step else 0
        placed = {position_of(step) if step else 0: order for step, order in self._orders.items()}
        self._phases = Phases(placed) if placed else None
        self._drawn, self._step_size = self._drawn[:0], position_of(1) - position_of(0)

    def at(self, position: int, count: int) -> list[int]:
        if not 0 <= position - self._first <= len(self._drawn) - count:
            self._first = position
            self._drawn = self._draw(position + np.arange(_DRAWN_AT_ONCE + count))
        drawn = self._drawn[position - self._first :][:count].tolist()
        return (
            [self._window(*each) for each in enumerate(drawn, position)] if self._phases else drawn
        )

    def _draw(self, positions: Indices) -> Indices:
        """Return the item at each position, or for our windows, the token at which it starts."""
        if self._phases and self.dataset.examples and self._step_size > 1:
            examples: ExampleWindows = self.dataset.examples
            return examples.draw(self._phases, positions, self._step_size, self.size, self.seed)
        if self._phases:
            return self._phases.starts(positions)
        return shuffled(positions, self.size, self.seed) if self.shuffle else positions % self.size

    def _window(self, position: int, start: int) -> Window:
        window = Window(min(start // self._orders[0].strides[0], self.size - 1))
        window.start = start
        if position < self._plain_from:
            window.seed = self.seed, position
        return window

    def __iter__(self) -> Iterator[int]:
        return (self.at(self.epoch * self.size + place, 1)[0] for place in self._share())
