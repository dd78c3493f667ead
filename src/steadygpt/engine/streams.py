"""Any training loader as an endless stream of batches that can be entered at any step.

Our text, and a DataLoader over an indexed dataset, are read by position and have no state. Any
other loader is asked for its state, and one that has none is read again from its start.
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
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from steadygpt.data.windows import shuffled
from steadygpt.engine.length import RunLength
from steadygpt.engine.loaders import TextLoader, copied_ahead, read, read_at
from steadygpt.engine.loop import stated_limits
from steadygpt.engine.seeding import CPU, reseed, run_seed
from steadygpt.errors import RunError, UserError

_READING = -2  # sets the draws of a dataset apart from those of a step

log = logging.getLogger(__name__)


class Stream:
    """A window is one row of a batch, whatever it holds."""

    windows: int | None  # in an epoch, over all processes, if that is known
    batch_size: int
    global_batch_size: int | None = None
    scores_every_token = False  # so that its batches weigh alike
    caveat = ""  # why resuming may not be exact

    def batches(self, trainer: Trainer, length: RunLength, done: int, state: Any) -> Iterator[Any]:
        """This process's, after the first `done`."""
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
    if isinstance(loader, TextLoader):
        return TextStream(loader)
    is_indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if is_indexed and loader.batch_size and _takes_each_once(loader.sampler, len(loader.dataset)):
        return IndexedStream(loader)
    return IteratedStream(loader, trainer)


def _takes_each_once(sampler: Any, size: int) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == size
    return type(sampler) in (SequentialSampler, DistributedSampler)


def _positions(trainer: Trainer, length: RunLength, done: int) -> Iterator[int]:
    """Where each of this process's batches begins, counted in windows from the run's start."""
    across_processes = length.batch_size * trainer.world_size
    first = done * across_processes + trainer.global_rank * length.batch_size
    positions = count(first, across_processes)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        return (position % length.windows_per_epoch for position in positions)
    return positions


class TextStream(Stream):
    def __init__(self, loader: TextLoader) -> None:
        self.loader, self.global_batch_size = loader, loader.global_batch_size
        self.windows, self.batch_size = len(loader.dataset), loader.batch_size or 1
        self.scores_every_token = not loader.dataset.is_masked

    def batches(self, trainer: Trainer, length: RunLength, done: int, state: Any) -> Iterator[Any]:
        device, windows = trainer.strategy.root_device, self.loader.dataset
        on_cuda, positions = device.type == "cuda", _positions(trainer, length, done)
        passed_over = done // length.accumulation - trainer.global_step
        order = self.loader.phases(length.windows_per_step, passed_over)
        batched = windows.in_batches_of(length.batch_size, order=order)
        batches = read_at(batched, positions, self.loader.num_workers, pin_memory=on_cuda)
        return copied_ahead(batches, device) if on_cuda else batches


class IndexedStream(Stream):
    """The loader's dataset, batch size and collation, in an order that follows from the seed."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.batch_size, self.size = loader, loader.batch_size, len(loader.dataset)
        whole, rest = divmod(self.size, self.batch_size)
        self.per_epoch = whole + bool(rest and not loader.drop_last)
        self.windows, self.seed = self.per_epoch * self.batch_size, run_seed()
        self.shuffles = getattr(loader.sampler, "shuffle", type(loader.sampler) is RandomSampler)
        if not self.per_epoch:
            raise UserError(
                f"The training dataset has {self.size} item(s), which make no batch of "
                f"{self.batch_size}. Give it more, or lower the batch size."
            )

    def __getitem__(self, position: int) -> Any:
        epoch, first = divmod(position, self.per_epoch * self.batch_size)
        indices = np.arange(first, min(first + self.batch_size, self.size))
        if self.shuffles:
            indices = shuffled(indices + epoch * self.size, self.size, self.seed)
        reseed(CPU, _READING, position)
        return self._collated(indices.tolist())

    def _collated(self, indices: list[int]) -> Any:
        dataset = self.loader.dataset
        many = getattr(dataset, "__getitems__", None)
        return self.loader.collate_fn(many(indices) if many else [dataset[i] for i in indices])

    def batches(self, trainer: Trainer, length: RunLength, done: int, state: Any) -> Iterator[Any]:
        loader, positions = self.loader, _positions(trainer, length, done)
        return read_at(
            self, positions, loader.num_workers, loader.pin_memory, loader.worker_init_fn
        )

    def fingerprint(self) -> str | None:
        first, again = self._sample_hash(), self._sample_hash()
        if first != again:
            self.caveat = (
                "Resuming will not be exact: the dataset gives other items each time that it is "
                "read. Draw from torch's, numpy's or Python's global generator, which a run seeds."
            )
        return f"{self.size:,} items" + f", {first}" * (first == again)

    def _sample_hash(self) -> str:
        reseed(CPU, _READING)
        digest, batch = hashlib.sha256(), self._collated([0, self.size // 2, self.size - 1])
        apply_to_collection(batch, Tensor, lambda x: digest.update(repr(x.tolist()).encode()))
        return digest.hexdigest()[:12]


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

    def batches(self, trainer: Trainer, length: RunLength, done: int, state: Any) -> Iterator[Any]:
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
