"""The LightningDataModule: text files in, batches of (inputs, targets) out."""

from fractions import Fraction
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from steadygpt.data.corpus import Corpus
from steadygpt.settings import DataSettings
from steadygpt.training.resume.seeding import run_seed
from steadygpt.training.text.datasets import ScoringSampler, StepSampler
from steadygpt.training.text.on_disk import SplitPoints, TextOnDisk


class TextDataModule(LightningDataModule):
    """The text, its split and its batches. `DataSettings` has the keyword arguments.

    Args:
        path: A file, folder, glob or URL, or a list of these.
    """

    def __init__(self, path: str | list[str] = "", **settings: Any) -> None:
        super().__init__()
        self.settings = DataSettings(path=path, **settings)
        self.batch_size = self.settings.batch_size  # where BatchSizeFinder looks for it
        self.num_workers = self.settings.num_workers
        # Reads the files, cuts them where `split` says, and tokenizes them once, into a cache.
        self.text = TextOnDisk(self.settings, stated=settings, split=self.split)

    def split(self) -> SplitPoints:
        """Say where each set begins and ends, as shares of the text.

        By default the first 90% trains and the last 10% validates. Under the method `auto`, many
        documents are first shuffled whole, and a text whose end is unlike the rest is divided in
        many stretches, each in these shares. The split ignores the run's seed.
        """
        # Exact, since in floats 1 - 0.1 would put some cuts one character early.
        val_share = Fraction(str(self.settings.val_fraction))
        test_share = Fraction(str(self.settings.test_fraction))
        train_end = 1 - val_share - test_share
        val_end = train_end + val_share  # the test set has the rest
        return SplitPoints(train_end, val_end, self.settings.split, self.settings.split_seed)

    # The corpus

    @property
    def corpus(self) -> Corpus:
        """The tokenizer and the three sets of tokens, which are prepared at first use."""
        return self.text.corpus

    @property
    def vocab_size(self) -> int:
        return self.text.vocab_size

    @property
    def context_length(self) -> int:
        return self.text.context_length

    def setup(self, stage: str) -> None:
        """Prepare the corpus, and refuse one that is too short.

        The cache's lock lets every process do this, so there is no `prepare_data`.
        """
        # A model that is fine-tuned brings its own special tokens and chat template.
        if self.trainer:
            self.text.frame_for(self.trainer.lightning_module)
        self.text.check_text("test" if stage == "test" else "val")

    # The loaders

    def train_dataloader(self) -> DataLoader[Any]:
        """Return batches of (inputs, targets), each (batch, context_length), one token apart.

        The order is a function of the seed and the step, so a resumed run reads on where it was.
        A step may span two epochs, so no batch is short and no item is dropped. An example,
        like a chat, is an item of its own, and its batch is as wide as the longest one in it.
        """
        # A window is one sequence of the text: `context_length` inputs, with their targets.
        windows = self.text.training_windows()
        is_for_cuda = bool(self.trainer and self.trainer.strategy.root_device.type == "cuda")
        return DataLoader(
            windows,
            batch_size=self.batch_size,
            sampler=StepSampler(windows, shuffle=True, seed=run_seed()),
            num_workers=self.num_workers,
            pin_memory=is_for_cuda,
        )

    def val_dataloader(self) -> DataLoader[Any]:
        """Return batches that score every held-out token once, on any number of processes."""
        windows = self.text.scoring_windows("val")
        return DataLoader(windows, batch_size=self.batch_size, sampler=ScoringSampler(windows))

    def test_dataloader(self) -> DataLoader[Any]:
        windows = self.text.scoring_windows("test")
        return DataLoader(windows, batch_size=self.batch_size, sampler=ScoringSampler(windows))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.val_dataloader()
