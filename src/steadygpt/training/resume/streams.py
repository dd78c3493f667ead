"""Any training loader as an endless stream of batches that can be entered at any step.

A DataLoader with a `StepSampler` is asked for the batch at a position, and so has no state to save.
`other_loaders.py` has the streams for every other kind of loader.
"""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from steadygpt.errors import UserError
from steadygpt.training.resume.length import RunLength
from steadygpt.training.resume.loaders import in_bursts, read_batches
from steadygpt.training.resume.seeding import CPU, READING_DATA, reseed
from steadygpt.training.state import state_of
from steadygpt.training.text.datasets import StepSampler, TrainingWindows


class Stream:
    """A run's view of its training loader."""

    windows: int | None  # in an epoch, over all processes, if that is known
    batch_size: int
    takes_any_batch_size = False
    has_weight_changes = False  # of the sources in a mixture, during the run
    augmented_share = 0.0  # of the run, in which its windows are varied
    gives_our_windows = False  # as the text's dataset has them
    scores_every_token = False  # so that its batches weigh alike
    caveat = ""  # why resuming may not be exact

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        """Return this process's batches, from the Trainer's current step on.

        Args:
            skipped: The sequences that the run has jumped over, after the loss blew up.
            state: What `state()` returned at this step, if the run is resumed.
        """
        raise NotImplementedError

    def state(self) -> Any:
        """Return what `batches` needs to go on from here, besides the step."""
        return None

    def fingerprint(self) -> str | None:
        """Describe the dataset, so that a resume can refuse another. None if that is costly."""
        return None


def stream_of(loader: Any, trainer: Trainer) -> Stream:
    """Wrap a training loader in the kind of `Stream` that can start it at any step."""
    if isinstance(loader, list | tuple | Mapping | CombinedLoader):
        raise UserError(
            "A run takes one training loader, and was given a collection. "
            "Join the datasets with torch's ConcatDataset, or in an IterableDataset."
        )
    # `batch_size` is None if the loader has a batch sampler, or does not make batches.
    if reads_by_index(loader) and loader.batch_size and isinstance(loader.sampler, StepSampler):
        return StepStream(loader)
    from steadygpt.training.resume.other_loaders import stream_of_other_loader

    return stream_of_other_loader(loader, trainer)


def reads_by_index(loader: Any) -> bool:
    """Tell whether this is a DataLoader whose dataset is asked for its items by their indices."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


class _BatchIndices(list[int]):
    """The indices of one batch, which begins at `position`: so many windows into the run."""

    position: int


class _SeededDataset(Dataset[Any]):
    """A dataset whose random draws for a batch, and the collation's, follow from its position."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: _BatchIndices) -> Any:
        """Seed the random generators from the batch's position, and then read the batch's items.

        A DataLoader passes its batch sampler's list on unchanged, so `position` is still there.
        """
        reseed(CPU, READING_DATA, indices.position)
        return _read_items(self.dataset, indices)


def _read_items(dataset: Any, indices: list[int]) -> Any:
    """Read a batch's items as a DataLoader does: in one call, if the dataset offers that."""
    read_many = getattr(dataset, "__getitems__", None)
    return read_many(indices) if read_many else [dataset[index] for index in indices]


class AddressedStream(Stream):
    """A stream that computes the indices of the batch at any position, and so needs no state."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.batch_size = loader.batch_size
        self.size = len(loader.dataset)

    def indices_at(self, position: int, batch_size: int) -> list[int]:
        """Return the dataset's indices for the batch that begins so many windows into the run."""
        raise NotImplementedError

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        """Read the batches from the current step on. The processes take them in turn."""
        position_of_step = length.windows_before(trainer.global_step) + skipped
        first_position = position_of_step + trainer.global_rank * length.batch_size
        windows_per_round = length.batch_size * trainer.world_size  # one batch in every process

        def batch_indices() -> Iterator[_BatchIndices]:
            """Yield the indices of each of this process's batches, without end."""
            for position in count(first_position, windows_per_round):
                if trainer.overfit_batches:  # type: ignore[attr-defined]
                    position %= length.windows_per_epoch  # every epoch repeats the first
                indices = _BatchIndices(self.indices_at(position, length.batch_size))
                indices.position = position
                yield indices

        return read_batches(self.loader, _SeededDataset(self.loader.dataset), batch_indices())

    def fingerprint(self) -> str | None:
        """Describe the dataset by its size and a hash of some items.

        A resume compares this text, to refuse another dataset. The items are read twice. If the two
        hashes differ, the dataset is not repeatable: the hash is left out, and `caveat` is set.
        """
        sample_hash = self._hash_sample()
        if self._hash_sample() == sample_hash:
            return f"{self.size:,} items, {sample_hash}"
        self.caveat = (
            "Resuming will not be exact: the dataset gives other items each time that it is "
            "read. Draw from torch's, numpy's or Python's global generator, which a run seeds."
        )
        return f"{self.size:,} items"

    def _hash_sample(self) -> str:
        """Hash the tensors of a batch of the first, the middle and the last item."""
        reseed(CPU, READING_DATA)  # so that a dataset with seeded random draws reads alike
        items = _read_items(self.loader.dataset, [0, self.size // 2, self.size - 1])
        batch = self.loader.collate_fn(items)
        digest = hashlib.sha256()

        def add_to_digest(tensor: Tensor) -> None:
            digest.update(repr(tensor.tolist()).encode())

        apply_to_collection(batch, Tensor, add_to_digest)
        return digest.hexdigest()[:12]


class StepStream(AddressedStream):
    """The stream of a DataLoader with our `StepSampler`, as `TextDataModule` makes it."""

    takes_any_batch_size = True

    def __init__(self, loader: Any) -> None:
        """Check that the sampler fits the dataset, and note what is known of the batches."""
        super().__init__(loader)
        self.sampler: StepSampler = loader.sampler
        if self.sampler.size != self.size:
            raise UserError(
                f"The training loader's dataset has {self.size:,} items, and its sampler's has "
                f"{self.sampler.size:,}. Give both the same dataset."
            )
        self.windows = self.size
        self.has_weight_changes = self.sampler.has_changes  # of the mix of sources, in mid-run
        augmentation = getattr(self.sampler.dataset, "augmentation", None)
        self.augmented_share = augmentation.share_of_run if augmentation else 0.0

        # A subclass of the loader or of the dataset, or another collation, may change the batches.
        is_plain_loader = type(loader) is DataLoader and loader.collate_fn is default_collate
        self.gives_our_windows = is_plain_loader and type(loader.dataset) is TrainingWindows
        # Examples, like chats, have padding or other targets that are not scored.
        self.scores_every_token = self.gives_our_windows and not loader.dataset.examples

    def indices_at(self, position: int, batch_size: int) -> list[int]:
        return self.sampler.at(position, batch_size)

    def batches(
        self, trainer: Trainer, length: RunLength, skipped: int, state: Any
    ) -> Iterator[Any]:
        """Return this process's batches from the current step on. Ours are read ahead."""
        # The sampler counts sequences, not steps. Tell it where each step begins, and when the
        # text is no longer augmented.
        first_plain_step = state_of(trainer).first_plain_step(trainer)
        self.sampler.plan(lambda step: length.windows_before(step) + skipped, first_plain_step)
        batches = super().batches(trainer, length, skipped, state)
        if not self.gives_our_windows:
            return batches
        device = trainer.strategy.root_device
        if device.type == "cuda":
            from steadygpt.training.devices.cuda_queue import copied_ahead

            return copied_ahead(batches, device)
        return in_bursts(batches)

    def fingerprint(self) -> str | None:
        """Describe a dataset of the user's own. None for our text, whose tokens are hashed."""
        return None if self.gives_our_windows else super().fingerprint()
