"""The LightningDataModule: text files in, batches of (inputs, targets) out."""

from typing import Any

from torch.utils.data import DataLoader

from steadygpt.data.corpus import Corpus
from steadygpt.engine.datasets import ScoringSampler, StepSampler
from steadygpt.engine.seeding import run_seed
from steadygpt.engine.text import TextOnDisk
from steadygpt.settings import DataSettings


class TextDataModule(TextOnDisk):
    """The text, its split and its batches. `DataSettings` has the keyword arguments.

    `TextOnDisk` is a LightningDataModule that reads and tokenizes the text once, into a cache.

    Args:
        path: A file, folder, glob or URL, or a list of these.
    """

    def __init__(self, path: str | list[str] = "", **settings: Any) -> None:
        data = DataSettings(path=path, **settings)
        super().__init__(data, stated=settings)
        self.batch_size = data.batch_size  # where BatchSizeFinder looks for it
        self.num_workers = data.num_workers

    def split(self) -> Corpus:
        """By default the first 90% of a text trains, and the last 10% validates.

        The text is split before a tokenizer learns from it, and the split ignores the run's seed.
        """
        return self.tokenized(
            val_fraction=self.settings.val_fraction,
            test_fraction=self.settings.test_fraction,
            split=self.settings.split,
            split_seed=self.settings.split_seed,
        )

    def train_dataloader(self) -> DataLoader[Any]:
        """An item is (inputs, targets), each (context_length,), the targets one token ahead.

        A chat is an item of its own, and its batch is as wide as the longest one in it.

        The order is a function of the seed and the step, so a resumed run reads on where it was.
        A step may span two epochs, so no batch is short and no item is dropped.
        """
        windows = self.training_windows()
        return DataLoader(
            windows,
            batch_size=self.batch_size,
            sampler=StepSampler(windows, shuffle=True, seed=run_seed()),
            num_workers=self.num_workers,
            pin_memory=self.is_for_cuda,
        )

    def val_dataloader(self) -> DataLoader[Any]:
        """Every held-out token is scored once, on any number of processes."""
        windows = self.scoring_windows("val")
        return DataLoader(windows, batch_size=self.batch_size, sampler=ScoringSampler(windows))

    def test_dataloader(self) -> DataLoader[Any]:
        windows = self.scoring_windows("test")
        return DataLoader(windows, batch_size=self.batch_size, sampler=ScoringSampler(windows))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.val_dataloader()
