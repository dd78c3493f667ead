"""The validation score of the model that a fine-tune starts from.

The verdict compares it with the score after tuning.
"""

import math
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from steadygpt.addons.verdict.judging import scored_windows
from steadygpt.model.probe import evaluating
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed
from steadygpt.training.callbacks import find
from steadygpt.training.overrides import is_gpt_module
from steadygpt.training.text.datasets import ScoringWindows
from steadygpt.training.text.on_disk import text_of


class InitialScore(Callback):
    """Before the first step, scores the very batches that each validation will."""

    def __init__(self) -> None:
        self.score: dict[str, Any] = {}  # stays empty if the model could not be scored

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Score the model before its first step, if its validation set is one that we built.

        A resumed run keeps the score from its checkpoint instead.
        """
        # A module for preference pairs logs its starting model's loss itself, in each validation.
        if not is_gpt_module(pl_module) or getattr(pl_module, "takes_pairs", False):
            return
        text = text_of(trainer)  # None with the user's own data module
        dataset = getattr(trainer.val_dataloaders, "dataset", None)
        is_resumed = trainer.global_step > 0
        if is_resumed or not text or not isinstance(dataset, ScoringWindows):
            return
        nats, byte_count = _validation_totals(trainer, pl_module)
        if byte_count and math.isfinite(nats):
            self.score = {
                "bits_per_byte": nats / byte_count / math.log(2),
                # The number of sequences scored. If a resume changes it, the scores don't compare.
                "windows": scored_windows(trainer, text),
            }

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(OUR_KEY, {})["initial"] = self.score

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.score = checkpoint[OUR_KEY].get("initial", {})


def initial_score_of(trainer: Trainer) -> dict[str, Any]:
    """Return the score that the Trainer's `InitialScore` holds, or an empty one."""
    callback = find(trainer, InitialScore)
    return callback.score if callback else {}


def _validation_totals(trainer: Trainer, module: Any) -> tuple[float, float]:
    """Sum the loss in nats and the scored bytes, over a validation's batches in all processes."""
    loader: Any = trainer.val_dataloaders
    nats = 0.0
    byte_count = 0.0
    with (
        stopwatch.during("validation"),
        torch.no_grad(),
        evaluating(module),
        trainer.precision_plugin.val_step_context(),
    ):
        # `num_val_batches` has a count for each loader, after `trainer.limit_val_batches`.
        for batch in islice(loader, int(sum(trainer.num_val_batches))):
            targets = batch[1]
            nats += float(module.nats(trainer.strategy.batch_to_device(batch)))
            byte_count += loader.dataset.scored_bytes(targets)
    return sum(distributed.gather(nats)), sum(distributed.gather(byte_count))
