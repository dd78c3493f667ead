"""The streams for a training loader of the user's own, which has no `StepSampler`.

For a DataLoader with one of torch's plain samplers, the batch at any position is computed. Any
other loader is asked for its state, and one that has none is read again from its start.

A stream gives a loader's batches without end, from any step on. A window is one row of a batch, and
a position is the number of windows that the run has read before.
"""

import logging
import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from steadygpt.data.tokens.windows import shuffled
from steadygpt.errors import RunError, UserError
from steadygpt.training.loop import stated_limits
from steadygpt.training.resume.length import RunLength
from steadygpt.training.resume.loaders import read
from steadygpt.training.resume.seeding import CPU, READING_DATA, reseed, run_seed
from steadygpt.training.resume.streams import AddressedStream, Stream, reads_by_index

log = logging.getLogger(__name__)


def stream_of_other_loader(loader: Any, trainer: Trainer) -> Stream:
    """Wrap a loader that has no `StepSampler`. `EpochStream` needs an order it can compute."""
    # `batch_size` is None if the loader has a batch sampler, or does not make batches.
    is_plain_loader = type(loader) is DataLoader and reads_by_index(loader) and loader.batch_size
    if is_plain_loader and _takes_each_item_once(loader.sampler, len(loader.dataset)):
        return EpochStream(loader)
    return IteratedStream(loader, trainer)


def _takes_each_item_once(sampler: Any, dataset_size: int) -> bool:
    """Tell whether this is one of torch's own samplers, and gives each item once in an epoch."""
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == dataset_size
    return type(sampler) in (SequentialSampler, DistributedSampler)


class EpochStream(AddressedStream):
    """Torch's order of epochs and batches, with a shuffle that follows from the run's seed."""

    def __init__(self, loader: Any) -> None:
        """Work out the size of an epoch, and refuse a dataset that makes no batch."""
        super().__init__(loader)
        if loader.drop_last:
            self.batches_per_epoch = self.size // self.batch_size
        else:
            self.batches_per_epoch = math.ceil(self.size / self.batch_size)
        # An epoch's items. Unlike in the dataset's `size`, a short last batch counts as full.
        self.windows = self.batches_per_epoch * self.batch_size
        self.seed = run_seed()
        # A DistributedSampler says whether it shuffles, and the other two tell by their classes.
        self.shuffles = getattr(loader.sampler, "shuffle", type(loader.sampler) is RandomSampler)
        if not self.batches_per_epoch:
            raise UserError(
                f"The training dataset has {self.size} item(s), which make no batch of "
                f"{self.batch_size}. Give it more, or lower the batch size."
            )

    def indices_at(self, position: int, batch_size: int) -> list[int]:
        """Return the indices of the batch that begins `position` items into the run."""
        windows_per_epoch = self.batches_per_epoch * batch_size
        epoch, start_in_epoch = divmod(position, windows_per_epoch)
        end_in_epoch = min(start_in_epoch + batch_size, self.size)
        indices = np.arange(start_in_epoch, end_in_epoch)
        if self.shuffles:
            # `shuffled` counts items from the run's start, and gives each epoch a new order.
            items_before_epoch = epoch * self.size
            indices = shuffled(indices + items_before_epoch, self.size, self.seed)
        return indices.tolist()


class IteratedStream(Stream):
    """A stream that iterates the loader pass after pass, and saves any state that it has."""

    def __init__(self, loader: Any, trainer: Trainer) -> None:
        """Find out what holds the loader's state, who shares its batches, and how long it is."""
        self.loader = loader
        self.passes_done = 0
        self.batches_in_pass = 0
        self.batches_in_run = 0

        self.stateful = _find_stateful(loader)
        if self.stateful is None:
            self.caveat = (
                "The training loader has no state_dict, so resuming reads it again from its "
                "start, and is exact only if it gives the same batches each time."
            )

        # A loader is shared if it gives the same batches in every process, so that the processes
        # must take turns. As in Lightning, an IterableDataset has to split its data by itself.
        is_shared = reads_by_index(loader) and not isinstance(loader.sampler, DistributedSampler)
        self.sharing_processes = trainer.world_size if is_shared else 1

        self.batch_size = _batch_size_of(loader)
        try:
            batches_per_pass = len(loader)
        except (TypeError, NotImplementedError):  # the loader has no length
            self.windows = None  # the sequences in an epoch, over all processes
        else:
            windows_in_all_loaders = batches_per_pass * self.batch_size * trainer.world_size
            self.windows = windows_in_all_loaders // self.sharing_processes

    def state(self) -> Any:
        """Return the loader's own state with our counts of its batches, or None if it has none."""
        if self.stateful is None:
            return None
        return {
            "passes": self.passes_done,
            "taken": self.batches_in_pass,
            "in_all": self.batches_in_run,
            "own": deepcopy(self.stateful.state_dict()),
        }

    def _load_state(self, state: dict[str, Any]) -> None:
        """Put the loader and our counts of its batches back to what `state()` has saved."""
        self.stateful.load_state_dict(state["own"])
        self.passes_done = state["passes"]
        self.batches_in_pass = state["taken"]
        self.batches_in_run = state["in_all"]

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        """Return this process's batches from the current step on.

        The step's place in the loader is found by the saved `state`, or else by reading up to it.
        `skipped` counts the sequences that the run has jumped over, after the loss blew up.
        """
        windows_done = length.windows_before(trainer.global_step) + skipped
        windows_per_round = length.batch_size * trainer.world_size  # one batch in every process
        batches_to_drop = windows_done // windows_per_round
        if state and self.stateful is not None:
            self._load_state(state)
            # Loading the state has moved the loader on. Only skipped batches are left to drop.
            batches_passed_by_state = self.batches_in_run // self.sharing_processes
            batches_to_drop -= batches_passed_by_state
        elif batches_to_drop:
            log.info(
                "Reading the loader's first %d batches again, to find the place.", batches_to_drop
            )

        # If two processes share a loader, both read the rounds (0, 1), (2, 3), ... and each keeps
        # one batch of every round. The loader's state after a step is then the same in both.
        # Zipping one iterator with itself groups its consecutive items into those rounds.
        all_batches = self._endless_batches(trainer, length)
        same_iterator_repeated = [all_batches] * self.sharing_processes
        rounds = zip(*same_iterator_repeated, strict=True)
        turn = trainer.global_rank % self.sharing_processes  # 0 if the loader is not shared
        local_batches = (batches[turn] for batches in rounds)
        return islice(local_batches, batches_to_drop, None)

    def _endless_batches(self, trainer: Trainer, length: RunLength) -> Iterator[Any]:
        """Yield the loader's batches pass after pass, with the generators seeded for each."""
        batches_per_pass = self._batches_per_pass(trainer, length)
        # Processes that share a loader must draw alike, so they all count as rank 0.
        rank = 0 if self.sharing_processes > 1 else trainer.global_rank
        while True:
            # To overfit, every pass repeats the first.
            epoch = 0 if trainer.overfit_batches else self.passes_done  # type: ignore[attr-defined]
            _set_epoch(self.loader, epoch)
            batches_left = None
            if batches_per_pass is not None:  # a resumed pass has given some already
                batches_left = batches_per_pass - self.batches_in_pass

            reseed(CPU, READING_DATA, epoch, self.batches_in_pass, rank)
            for batch in islice(read(self.loader), batches_left):
                self.batches_in_pass += 1
                self.batches_in_run += 1
                yield batch
                reseed(CPU, READING_DATA, epoch, self.batches_in_pass, rank)  # for the next one

            # Without this, an empty or used-up loader would make the loop spin for ever.
            if not self.batches_in_pass:
                raise RunError(
                    f"The training loader gave no batch in its pass {self.passes_done + 1}. Make "
                    "it start again each time that it is iterated, or lower trainer.max_steps."
                )
            self.passes_done += 1
            self.batches_in_pass = 0

    def _batches_per_pass(self, trainer: Trainer, length: RunLength) -> int | None:
        """Count the batches after which `limit_train_batches` ends a pass. None is no limit."""
        limit = stated_limits(trainer).limit_train_batches  # a number of batches, or a share
        is_limited = isinstance(limit, int) or limit < 1
        if not is_limited:
            return None
        # Every process that shares a loader reads the whole epoch, and not only its own batches.
        windows_in_all_loaders = length.windows_per_epoch * self.sharing_processes
        windows_per_loader = windows_in_all_loaders // trainer.world_size
        return windows_per_loader // self.batch_size


def _find_stateful(loader: Any) -> Any:
    """Return the loader or its dataset, whichever has a `state_dict`, or else None."""
    if hasattr(loader, "state_dict"):
        return loader
    if getattr(loader, "num_workers", 0):
        return None  # each worker reads a copy of the dataset, so the state here would be stale
    dataset = getattr(loader, "dataset", None)
    return dataset if hasattr(dataset, "state_dict") else None


def _batch_size_of(loader: Any) -> int:
    """Return the batch size that the loader or its batch sampler states, or else 1."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader, "batch_size", None) or getattr(batch_sampler, "batch_size", None) or 1


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tell the loader's samplers the epoch, as Lightning would, so that they shuffle anew."""
    for name in ("sampler", "batch_sampler"):
        sampler: Any = getattr(loader, name, None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
