"""The validation score of the model that a fine-tune starts from."""

import math
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from steadygpt.model.probe import evaluating
from steadygpt.runs.checkpoint import OUR_KEY
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed
from steadygpt.training.overrides import is_gpt_module
from steadygpt.training.text.datasets import ScoringWindows
from steadygpt.training.text.on_disk import TextOnDisk, batch_size_of, text_of


def scored_windows(trainer: Trainer, text: TextOnDisk) -> int:
    """Return how many windows a validation scores, from the start of the held-out text."""
    windows = len(text.scoring_windows("val"))
    windows_per_batch = batch_size_of(trainer) * trainer.world_size
    batches = trainer.limit_val_batches
    if isinstance(batches, float):
        batches = int(batches * math.ceil(windows / windows_per_batch))
    return min(windows, batches * windows_per_batch)


class InitialScore(Callback):
    """Before the first step, scores the very batches that each validation will."""

    def __init__(self) -> None:
        self.score: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not is_gpt_module(pl_module) or getattr(pl_module, "takes_pairs", False):
            return
        text = text_of(trainer)
        loader: Any = trainer.val_dataloaders
        dataset = getattr(loader, "dataset", None)
        if trainer.global_step or not (text and isinstance(dataset, ScoringWindows)):
            return
        nats = 0.0
        byte_count = 0.0
        with (
            stopwatch.during("validation"),
            torch.no_grad(),
            evaluating(pl_module),
            trainer.precision_plugin.val_step_context(),
        ):
            for batch in islice(loader, int(sum(trainer.num_val_batches))):
                nats += float(pl_module.nats(trainer.strategy.batch_to_device(batch)))
                byte_count += dataset.scored_bytes(batch[1])
        nats = sum(distributed.gather(nats))
        byte_count = sum(distributed.gather(byte_count))
        if byte_count and math.isfinite(nats):
            self.score = {
                "bits_per_byte": nats / byte_count / math.log(2),
                "windows": scored_windows(trainer, text),  # which a resumed run may change
            }

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(OUR_KEY, {})["initial"] = self.score

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.score = checkpoint[OUR_KEY].get("initial", {})
