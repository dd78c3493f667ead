"""The text's windows as torch datasets, and the samplers that go through them."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part
from steadygpt.data.windows import PADDING, Indices, Phases, WindowOrder, shuffled
from steadygpt.engine import distributed

Pair = tuple[Tensor, Tensor]  # inputs and targets, each (time,)
_DRAWN_AT_ONCE = 4096  # the shuffle costs the same for thousands of windows as for one batch


class Window(int):
    """A window's number, which also knows the token at which it starts in this epoch."""

    start: int


class _Windows(Dataset[Pair]):
    def __init__(self, corpus: Corpus, part: Part, context_length: int) -> None:
        packed = corpus.packed(part, context_length)
        self.tokens, self.context_length = packed or corpus.held[part], context_length
        self.sizes = packed.sizes if packed else [s.parts[part].tokens for s in corpus.card.sources]
        self.opening, self.is_masked = corpus.tokenizer.opening[:1], bool(packed)

    def _pairs(self, inputs: Indices, targets: Indices) -> list[Pair]:
        """The opening token takes the first input's place, so the targets stay as they are."""
        if self.opening:  # a chat's first token is not scored, and is the template's choice
            inputs[inputs[:, 0] >= 0, 0] = self.opening
        if self.is_masked:  # a token that is not scored is stored as its complement
            inputs = np.where(inputs < 0, ~inputs, inputs)
            targets = np.where(targets < 0, PADDING, targets)
        return list(zip(torch.from_numpy(inputs), torch.from_numpy(targets), strict=True))


class TrainingWindows(_Windows):
    """One epoch's windows. `orders` has the mixture that holds from each step on."""

    def __init__(self, corpus: Corpus, context_length: int, orders: dict[int, WindowOrder]) -> None:
        super().__init__(corpus, "train", context_length)
        self.orders = orders

    def __len__(self) -> int:
        return sum(self.orders[0].windows)

    def __getitem__(self, index: int) -> Pair:
        if index >= len(self):
            raise IndexError(index)
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Pair]:
        if isinstance(indices[0], Window):
            starts = [index.start for index in indices]
        else:
            starts = self.orders[0].starts(np.array(indices, np.int64)).tolist()
        rows = self.tokens.read(starts, self.context_length + 1)  # (batch, context_length + 1)
        return self._pairs(rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64))


class ScoringWindows(_Windows):
    """Windows end to end, the last one padded, so that each token but the first is scored once."""

    def __init__(self, corpus: Corpus, part: Part, context_length: int) -> None:
        super().__init__(corpus, part, context_length)
        self.bytes_per_token = corpus.bytes_per_scored_token(part)

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.context_length)

    def __getitem__(self, index: int) -> Pair:
        if index >= len(self):
            raise IndexError(index)
        return self._read([index], self.context_length)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Pair]:
        """A batch that holds only the end of the text is no wider than that."""
        left = len(self.tokens) - 1 - min(indices) * self.context_length
        return self._read(indices, min(self.context_length, max(1, left)))

    def _read(self, indices: Sequence[int], width: int) -> list[Pair]:
        """An index past the end gives a row that is not scored."""
        inputs = np.zeros((len(indices), width), np.int64)
        targets = np.full_like(inputs, PADDING)
        starts = [index * self.context_length for index in indices]
        if whole := [row for row, start in enumerate(starts) if start + width < len(self.tokens)]:
            rows = self.tokens.read([starts[row] for row in whole], width + 1)
            inputs[whole], targets[whole] = rows[:, :-1], rows[:, 1:]
        for row, start in enumerate(starts):
            if 1 < len(self.tokens) - start <= width:
                end = self.tokens.read([start], width + 1)[0]
                inputs[row, : len(end) - 1], targets[row, : len(end) - 1] = end[:-1], end[1:]
        return self._pairs(inputs, targets)


class _OwnShare(DistributedSampler[int]):
    """It divides the items among the processes, so Lightning puts no other sampler in its place."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.epoch = dataset, 0

    # The processes may not have been joined when it is made.
    num_replicas: Any = property(lambda self: distributed.world_size())
    rank: Any = property(lambda self: distributed.rank())

    def __len__(self) -> int:
        assert isinstance(self.dataset, Sized)
        return -(-len(self.dataset) // self.num_replicas)

    def _share(self) -> range:
        return range(self.rank, len(self) * self.num_replicas, self.num_replicas)


class ScoringSampler(_OwnShare):
    """All processes take as many items, since FSDP would hang. Those past the end are masked."""

    def __iter__(self) -> Iterator[int]:
        assert isinstance(self.dataset, Sized)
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
        self.place_changes(lambda step: 0, only_first=True)

    @property
    def has_changes(self) -> bool:
        return len(self._orders) > 1

    def place_changes(self, position_of: Callable[[int], int], only_first: bool = False) -> None:
        """The weights change at given steps, and the run knows at which position each begins."""
        later = {} if only_first else self._orders
        placed = {position_of(step): order for step, order in later.items() if step}
        self._phases = Phases({0: self._orders[0]} | placed) if self._orders else None
        self._first, self._drawn = 0, np.empty(0, np.int64)

    def at(self, position: int, count: int) -> list[int]:
        if not 0 <= position - self._first <= len(self._drawn) - count:
            self._first = position
            self._drawn = self._draw(position + np.arange(_DRAWN_AT_ONCE + count))
        drawn = self._drawn[position - self._first :][:count].tolist()
        return [self._window(start) for start in drawn] if self._phases else drawn

    def _draw(self, positions: Indices) -> Indices:
        if self._phases:
            return self._phases.starts(positions)
        return shuffled(positions, self.size, self.seed) if self.shuffle else positions % self.size

    def _window(self, start: int) -> Window:
        window = Window(min(start // self._orders[0].strides[0], self.size - 1))
        window.start = start
        return window

    def __iter__(self) -> Iterator[int]:
        return (self.at(self.epoch * self.size + place, 1)[0] for place in self._share())
