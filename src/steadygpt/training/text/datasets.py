"""The text's windows as torch datasets, and the samplers that go through them.

A `WindowOrder` says at which token each window of an epoch starts, and `Phases` chains such orders
where the sources' weights change.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part
from steadygpt.data.tokens.windows import PADDING, Indices, Phases, WindowOrder, shuffled
from steadygpt.seams.augmenting import Augmentation
from steadygpt.seams.examples import PAD
from steadygpt.training import distributed

if TYPE_CHECKING:
    from steadygpt.seams.example_kinds import ExampleWindows

Item = tuple[Tensor, Tensor]  # inputs and targets, each (time,)
_DRAWN_AT_ONCE = 4096  # the shuffle costs the same for thousands of windows as for one batch


class Window(int):
    """A window's number, which also knows the token at which it starts in this epoch."""

    start: int
    seed: tuple[int, int] | None = None  # for augmentation, while that applies


class _Windows(Dataset[Item]):
    """One part of a corpus, from which windows are read.

    A window is read as a row with one token more than its width: the inputs are all but the last,
    and the targets all but the first. In a row, a token that is not scored is negative: it is the
    bitwise complement of its id.
    """

    def __init__(self, corpus: Corpus, part: Part, context_length: int) -> None:
        self.context_length = context_length
        # Examples, like chats, are padded to a window each. Plain text has None here.
        self.examples = corpus.example_windows(part, context_length)
        self.tokens = self.examples or corpus.token_chains[part]
        self.sizes = [source.parts[part].tokens for source in corpus.card.sources]
        if self.examples:
            self.sizes = self.examples.sizes  # with their padding
        self.opening = corpus.tokenizer.opening[:1]  # like [BOS], or [] if the model needs none
        self.sides = corpus.card.example_sides  # 2 for preference pairs (chosen, rejected), else 1

    def _read_rows(self, starts: list[int], width: int, trims: bool) -> Indices:
        """Read (rows, width + 1) tokens from the starts, padded past the end of the text.

        Preference pairs give (rows, 2, width + 1). `trims` drops trailing columns without a score.
        """
        rows = np.full((len(starts), self.sides, width + 1), PAD, np.int64)
        # The indices of the rows that lie wholly within the text. They are read in one call.
        full_rows = [row for row, start in enumerate(starts) if start + width < len(self.tokens)]
        for side in range(self.sides):
            read = partial(self.examples.read, side=side) if self.examples else self.tokens.read
            if full_rows:
                rows[full_rows, side] = read([starts[row] for row in full_rows], width + 1)
            # A row that runs past the end gets the tokens left, if they make an input and a target.
            for row, start in enumerate(starts):
                tokens_left = len(self.tokens) - start
                if 1 < tokens_left <= width:
                    rows[row, side, :tokens_left] = read([start], width + 1)[0]  # stops at the end

        # Full rows of plain text are scored to their end, and so need no trimming.
        may_end_in_padding = self.examples or len(full_rows) < len(starts)
        if trims and may_end_in_padding:
            scored_columns = np.flatnonzero((rows >= 0).any(axis=(0, 1)))
            last_column = scored_columns.max(initial=1)  # at least one input and one target
            rows = rows[..., : last_column + 1]
        return rows if self.sides > 1 else rows[:, 0]

    def _as_items(self, rows: Indices) -> list[Item]:
        """Turn each row into its inputs and its targets. An unscored target becomes `PADDING`."""
        # An unscored token is stored as `~id`, which is negative. The maximum is the id either way.
        token_ids = np.maximum(rows, ~rows)
        inputs = token_ids[..., :-1]
        targets = np.where(rows < 0, PADDING, rows)[..., 1:]
        if self.opening:
            # The model expects an opening token, like BOS. Overwrite the first input of each row of
            # plain text with it. A row that begins with an unscored token is an example or padding.
            is_plain_text = rows[..., 0] >= 0
            inputs[is_plain_text, 0] = self.opening
        return list(zip(torch.from_numpy(inputs), torch.from_numpy(targets), strict=True))


class TrainingWindows(_Windows):
    """One epoch's windows. `orders` has the mixture of sources that holds from each step on."""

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
        """Count an epoch's windows over all sources, by the order that holds from step 0."""
        return sum(self.orders[0].windows)  # which has a count for each source

    def __getitem__(self, index: int) -> Item:
        """Read one window at its full width, so that any such items can be stacked."""
        if index >= len(self):
            raise IndexError(index)
        return self._read([index], trims=False)[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Item]:
        """Read a whole batch for the DataLoader, no wider than what it scores."""
        return self._read(indices, trims=True)

    def _read(self, indices: Sequence[Any], trims: bool) -> list[Item]:
        """Read the training windows at these indices, and augment those that carry a seed.

        A `StepSampler` gives `Window`s, which know the token at which they start. Any other sampler
        gives plain numbers, whose starts are looked up in `orders[0]`, the layout at step 0.
        """
        if not isinstance(indices[0], Window):
            starts = self.orders[0].starts(np.array(indices, np.int64)).tolist()
            return self._as_items(self._read_rows(starts, self.context_length, trims))

        starts = [window.start for window in indices]
        rows = self._read_rows(starts, self.context_length, trims)
        for row, window in zip(rows, indices, strict=True):
            if self.augmentation and window.seed:
                # Augmentation splits the same text into more tokens. Cut that to the row's length.
                row[:] = self.augmentation(row, window.seed)[: len(row)]
        return self._as_items(rows)


class ScoringWindows(_Windows):
    """Windows end to end, the last one padded, so that each token but the first is scored once."""

    def __init__(self, corpus: Corpus, part: Part, context_length: int) -> None:
        super().__init__(corpus, part, context_length)
        self._bytes_in = partial(corpus.bytes_in, part)

    def scored_bytes(self, targets: Tensor) -> float:
        """Count the bytes of text that these targets stand for, without the padding."""
        if self.sides > 1:  # a preference pair, whose answers are ranked and not predicted
            return 0
        return self._bytes_in(targets[targets >= 0].cpu().numpy())

    def __len__(self) -> int:
        target_count = len(self.tokens) - 1
        return math.ceil(target_count / self.context_length)

    def __getitem__(self, index: int) -> Item:
        """Read one window at its full width, so that any such items can be stacked."""
        if index >= len(self):
            raise IndexError(index)
        start = index * self.context_length
        rows = self._read_rows([start], self.context_length, trims=False)
        return self._as_items(rows)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Read a whole batch for the DataLoader. A window past the end is all padding."""
        starts = [index * self.context_length for index in indices]
        # If the whole batch lies at the text's end, read no more columns than are left.
        most_targets_left = len(self.tokens) - 1 - min(starts)
        width = min(self.context_length, max(1, most_targets_left))
        return self._as_items(self._read_rows(starts, width, trims=True))


class _DividingSampler(DistributedSampler[int]):
    """A sampler that divides the items among the processes.

    Lightning puts no other sampler in the place of a `DistributedSampler`. The processes may not
    have been joined when this is made, so it asks for their number and its rank at each use.
    """

    dataset: Any

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.epoch = 0

    num_replicas: Any = property(lambda self: distributed.world_size())
    rank: Any = property(lambda self: distributed.rank())

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.num_replicas)

    def _indices_of_process(self) -> range:
        """Return this process's indices: rank 1 of 2 gets 1, 3, 5 and so on.

        Every process gets the same number of indices, so the last may lie past the dataset's end.
        """
        padded_size = len(self) * self.num_replicas
        return range(self.rank, padded_size, self.num_replicas)


class ScoringSampler(_DividingSampler):
    """Goes through a dataset in order.

    All processes take the same number of items, since FSDP would hang if one finished early.
    """

    def __iter__(self) -> Iterator[int]:
        """Yield this process's indices. An index past the end must not count in the scores.

        `ScoringWindows` gives padding there. Any other dataset repeats an item, which `Scores`
        masks.
        """
        indices = self._indices_of_process()
        if isinstance(self.dataset, ScoringWindows):
            return iter(indices)
        return (index % len(self.dataset) for index in indices)


class StepSampler(_DividingSampler):
    """An endless order, which is addressed by the position: the number of items drawn before.

    A run asks it for the items of each step, so it has no state to save. Iterating gives one epoch.
    """

    def __init__(self, dataset: Any, shuffle: bool = True, seed: int = 0) -> None:
        """Shuffle by `seed`. The dataset is `TrainingWindows`, or any of the user's own."""
        super().__init__(dataset)
        self.shuffle = shuffle
        self.seed = seed
        self.size = len(dataset)

        # Only for `TrainingWindows`: where the windows start, by the step at which each mix of
        # sources begins. `_phases` chains these orders into one, and `plan` completes it.
        self._orders: dict[int, WindowOrder] = {}
        self._phases: Phases | None = None
        if isinstance(dataset, TrainingWindows):
            for step, order in dataset.orders.items():
                self._orders[step] = order.seeded(seed if shuffle else None)
            self._phases = Phases({0: self._orders[0]})

        # `plan` sets these.
        self._step_size = 1  # items in the first step
        self._augmented_until = 0  # how many items, from the run's start, are augmented

        # What has been drawn ahead, and the position of its first item
        self._drawn = np.empty(0, np.int64)
        self._drawn_from = 0

    @property
    def has_changes(self) -> bool:
        """Whether the sources' weights change in the course of the run."""
        return len(self._orders) > 1

    def plan(self, position_of: Callable[[int], int], first_plain_step: int = 0) -> None:
        """Work out at which positions the sources' weights change, and augmentation ends.

        `position_of` gives the position at which a step begins. `first_plain_step` is 0 if no step
        is augmented.
        """
        self._augmented_until = position_of(first_plain_step) if first_plain_step else 0
        orders_by_position = {}
        for step, order in self._orders.items():
            position = position_of(step) if step else 0
            orders_by_position[position] = order
        self._phases = Phases(orders_by_position) if orders_by_position else None
        self._step_size = position_of(1) - position_of(0)  # items in the first step
        self._drawn = self._drawn[:0]  # what was drawn ahead may be out of date

    def at(self, position: int, count: int) -> list[int]:
        """Return the `count` items from this position on.

        Shuffling has a fixed cost per call, so thousands of items are drawn ahead and cached.
        """
        offset = position - self._drawn_from
        is_drawn = offset >= 0 and offset + count <= len(self._drawn)
        if not is_drawn:
            self._drawn_from = position
            self._drawn = self._draw(position + np.arange(_DRAWN_AT_ONCE + count))
            offset = 0
        drawn = self._drawn[offset : offset + count].tolist()
        if not self._phases:  # only `TrainingWindows` has phases
            return drawn
        return [self._window(place, start) for place, start in enumerate(drawn, position)]

    def _draw(self, positions: Indices) -> Indices:
        """Return each position's item: the token at which a window starts, or else an index."""
        # Examples differ in length, so they are ordered such that each step needs little padding.
        if self._phases and self.dataset.examples and self._step_size > 1:
            examples: ExampleWindows = self.dataset.examples
            return examples.draw(self._phases, positions, self._step_size, self.size, self.seed)
        if self._phases:
            return self._phases.starts(positions)
        if self.shuffle:
            return shuffled(positions, self.size, self.seed)
        return positions % self.size

    def _window(self, position: int, start: int) -> Window:
        """Make the index of the window that was drawn at `position`, and starts at that token."""
        # `TrainingWindows` reads from `window.start`. But a user's dataset that wraps it sees only
        # the integer, so make that a valid index close to the start.
        tokens_between_windows = self._orders[0].strides[0]  # at step 0, in the first source
        index = min(start // tokens_between_windows, self.size - 1)
        window = Window(index)
        window.start = start
        if position < self._augmented_until:
            window.seed = (self.seed, position)  # only a window with a seed is augmented
        return window

    def __iter__(self) -> Iterator[int]:
        """Yield this process's items of the current epoch, for a loop that is not ours."""
        indices = self._indices_of_process()
        positions = (self.epoch * self.size + index for index in indices)
        return (self.at(position, count=1)[0] for position in positions)
