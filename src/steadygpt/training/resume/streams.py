"""Any training loader as an endless stream of batches that can be entered at any step.

A DataLoader with a `StepSampler` or one of torch's plain samplers is asked for the batch at a
position, and has no state. Any other loader is asked for its state, and one that has none is read
again from its start.
"""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import count, islice
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from steadygpt.data.tokens.windows import shuffled
from steadygpt.errors import RunError, UserError
from steadygpt.training.loop import stated_limits
from steadygpt.training.resume.length import RunLength
from steadygpt.training.resume.loaders import copied_ahead, in_bursts, read, read_batches
from steadygpt.training.resume.seeding import CPU, reseed, run_seed
from steadygpt.training.state import state_of
from steadygpt.training.text.datasets import StepSampler, TrainingWindows

_READING = -2  # sets the draws of a dataset apart from those of a step

log = logging.getLogger(__name__)


class Stream:
    """A window is one row of a batch, whatever it holds."""

    windows: int | None  # in an epoch, over all processes, if that is known
    batch_size: int
    takes_any_batch_size = False
    has_weight_changes = False
    augmented_share = 0.0  # of the run, in which its windows are varied
    gives_our_windows = False  # as the text's dataset has them
    scores_every_token = False  # so that its batches weigh alike
    caveat = ""  # why resuming may not be exact

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        """This process's, from the current step on. Recovery has `skipped` so many windows."""
        raise NotImplementedError

    def state(self) -> Any:
        """What `batches` needs to go on from here, besides the step."""
        return None

    def fingerprint(self) -> str | None:
        """Tells one dataset from another, as far as that is cheap."""
        return None


def stream_of(loader: Any, trainer: Trainer) -> Stream:
    if isinstance(loader, list | tuple | Mapping | CombinedLoader):
        raise UserError(
            "A run takes one training loader, and was given a collection. "
            "Join the datasets with torch's ConcatDataset, or in an IterableDataset."
        )
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if is_indexed and loader.batch_size:
        if isinstance(loader.sampler, StepSampler):
            return StepStream(loader)
        if type(loader) is DataLoader and _takes_each_once(loader.sampler, len(loader.dataset)):  # type: ignore[arg-type]
            return EpochStream(loader)
    return IteratedStream(loader, trainer)


def _takes_each_once(sampler: Any, size: int) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == size
    return type(sampler) in (SequentialSampler, DistributedSampler)


class _Indices(list[int]):
    """Of one batch, which begins at `position`: so many windows after the run's start."""

    position: int


class _Seeded(Dataset[Any]):
    """What the dataset and the collation draw for a batch follows from its position."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: _Indices) -> Any:
        reseed(CPU, _READING, indices.position)
        return _items(self.dataset, indices)


def _items(dataset: Any, indices: list[int]) -> Any:
    many = getattr(dataset, "__getitems__", None)
    return many(indices) if many else [dataset[index] for index in indices]


class _AddressedStream(Stream):
    def __init__(self, loader: Any) -> None:
        self.loader, self.batch_size, self.size = loader, loader.batch_size, len(loader.dataset)

    def indices_at(self, position: int, batch_size: int) -> list[int]:
        raise NotImplementedError

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        first = length.windows_before(trainer.global_step) + skipped
        first += trainer.global_rank * length.batch_size

        def indices() -> Iterator[_Indices]:
            for position in count(first, length.batch_size * trainer.world_size):
                if trainer.overfit_batches:  # type: ignore[attr-defined]
                    position %= length.windows_per_epoch
                batch = _Indices(self.indices_at(position, length.batch_size))
                batch.position = position
                yield batch

        return read_batches(self.loader, _Seeded(self.loader.dataset), indices())

    def fingerprint(self) -> str | None:
        first, again = self._sample_hash(), self._sample_hash()
        if first != again:
            self.caveat = (
                "Resuming will not be exact: the dataset gives other items each time that it is "
                "read. Draw from torch's, numpy's or Python's global generator, which a run seeds."
            )
        return f"{self.size:,} items" + (f", {first}" if first == again else "")

    def _sample_hash(self) -> str:
        reseed(CPU, _READING)
        items = _items(self.loader.dataset, [0, self.size // 2, self.size - 1])
        digest, batch = hashlib.sha256(), self.loader.collate_fn(items)
        apply_to_collection(batch, Tensor, lambda x: digest.update(repr(x.tolist()).encode()))
        return digest.hexdigest()[:12]


class StepStream(_AddressedStream):
    takes_any_batch_size = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.sampler: StepSampler = loader.sampler
        if self.sampler.size != self.size:
            raise UserError(
                f"The training loader's dataset has {self.size:,} items, and its sampler's has "
                f"{self.sampler.size:,}. Give both the same dataset."
            )
        self.windows, self.has_weight_changes = self.size, self.sampler.has_changes
        augmentation = getattr(self.sampler.dataset, "augmentation", None)
        self.augmented_share = augmentation.share_of_run if augmentation else 0.0
        is_plain = type(loader) is DataLoader and loader.collate_fn is default_collate
        self.gives_our_windows = is_plain and type(loader.dataset) is TrainingWindows
        self.scores_every_token = self.gives_our_windows and not loader.dataset.examples

    def indices_at(self, position: int, batch_size: int) -> list[int]:
        return self.sampler.at(position, batch_size)

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        first_plain_step = state_of(trainer).first_plain_step(trainer)
        self.sampler.plan(lambda step: length.windows_before(step) + skipped, first_plain_step)
        batches, device = (
            super().batches(trainer, length, skipped, state),
            trainer.strategy.root_device,
        )
        if device.type == "cuda" and self.gives_our_windows:
            return copied_ahead(batches, device)
        return in_bursts(batches) if self.gives_our_windows else batches

    def fingerprint(self) -> str | None:
        """The text has a hash of its own."""
        return None if self.gives_our_windows else super().fingerprint()


class EpochStream(_AddressedStream):
    """Torch's order of epochs and batches, with a shuffle that follows from the run's seed."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        whole, rest = divmod(self.size, self.batch_size)
        self.per_epoch = whole + bool(rest and not loader.drop_last)
        self.windows, self.seed = self.per_epoch * self.batch_size, run_seed()
        self.shuffles = getattr(loader.sampler, "shuffle", type(loader.sampler) is RandomSampler)
        if not self.per_epoch:
            raise UserError(
                f"The training dataset has {self.size} item(s), which make no batch of "
                f"{self.batch_size}. Give it more, or lower the batch size."
            )

    def indices_at(self, position: int, batch_size: int) -> list[int]:
        epoch, first = divmod(position, self.per_epoch * batch_size)
        indices = np.arange(first, min(first + batch_size, self.size))
        if self.shuffles:
            indices = shuffled(indices + epoch * self.size, self.size, self.seed)
        return indices.tolist()


class IteratedStream(Stream):
    def __init__(self, loader: Any, trainer: Trainer) -> None:
        self.loader, self.passes, self.taken = loader, 0, 0
        self.in_all = 0  # batches taken, over all passes
        dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "sampler", None)
        holders = (loader, None if getattr(loader, "num_workers", 0) else dataset)
        self.holder: Any = next((each for each in holders if hasattr(each, "state_dict")), None)
        if self.holder is None:
            self.caveat = (
                "The training loader has no state_dict, so resuming reads it again from its "
                "start, and is exact only if it gives the same batches each time."
            )
        # As in Lightning, an IterableDataset must give each process its own share.
        is_indexed = isinstance(loader, DataLoader) and not isinstance(dataset, IterableDataset)
        self.sharers = 1
        if is_indexed and not isinstance(sampler, DistributedSampler):
            self.sharers = trainer.world_size
        sizes = (
            getattr(each, "batch_size", None)
            for each in (loader, getattr(loader, "batch_sampler", None))
        )
        self.batch_size = next(filter(None, sizes), 1)
        try:
            self.windows = len(loader) * self.batch_size * trainer.world_size // self.sharers
        except (TypeError, NotImplementedError):
            self.windows = None

    def state(self) -> Any:
        if self.holder is None:
            return None
        return {
            "passes": self.passes,
            "taken": self.taken,
            "in_all": self.in_all,
            "own": deepcopy(self.holder.state_dict()),
        }

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        done = length.windows_before(trainer.global_step) + skipped
        done //= length.batch_size * trainer.world_size
        if state and self.holder is not None:
            self.holder.load_state_dict(state["own"])
            self.passes, self.taken, self.in_all = state["passes"], state["taken"], state["in_all"]
            done -= self.in_all // self.sharers
        elif done:
            log.info("Reading the loader's first %d batches again, to find the place.", done)
        # In whole groups, so that the loader's state after a step is the same in every process.
        batches, rank = self._passes(trainer, length), trainer.global_rank % self.sharers
        return islice(
            (group[rank] for group in zip(*[batches] * self.sharers, strict=True)), done, None
        )

    def _passes(self, trainer: Trainer, length: RunLength) -> Iterator[Any]:
        limit, most = stated_limits(trainer).limit_train_batches, None
        if isinstance(limit, int) or limit < 1:
            most = length.windows_per_epoch * self.sharers // (self.batch_size * trainer.world_size)
        rank = trainer.global_rank // self.sharers  # processes that share a loader draw alike
        while True:
            epoch = 0 if trainer.overfit_batches else self.passes  # type: ignore[attr-defined]
            for name in ("sampler", "batch_sampler"):
                getattr(getattr(self.loader, name, None), "set_epoch", lambda _: None)(epoch)
            reseed(CPU, _READING, epoch, self.taken, rank)
            for batch in islice(read(self.loader), most and most - self.taken):
                self.taken, self.in_all = self.taken + 1, self.in_all + 1
                yield batch
                reseed(CPU, _READING, epoch, self.taken, rank)
            if not self.taken:
                raise RunError(
                    f"The training loader gave no batch in its pass {self.passes + 1}. Make it "
                    "start again each time that it is iterated, or lower trainer.max_steps."
                )
            self.passes, self.taken = self.passes + 1, 0
