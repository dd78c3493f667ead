"""The validation score of the model that a fine-tune starts from."""

import math
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from steadygpt.engine import distributed
from steadygpt.engine.callbacks import Order
from steadygpt.engine.overrides import is_gpt_module, overrides
from steadygpt.engine.state import state_of
from steadygpt.engine.text import text_of
from steadygpt.model.probe import evaluating
from steadygpt.model.protocol import scored_count
from steadygpt.model.size import flops_per_token
from steadygpt.runs.checkpoint import OUR_KEY

# Tokens to score, as a share of those that the run trains on. Each costs a third as much.
SCORED_SHARE, FREE_FLOPS = 0.015, 1e10


def can_score_initially(module: LightningModule) -> bool:
    """Where validation gives just the cross-entropy."""
    is_changed = any(overrides(module, name) for name in ("loss", "validation_step"))
    return is_gpt_module(module) and not is_changed


class InitialScore(Callback):
    """Where a whole validation would cost too much, it scores some evenly spaced batches.

    The first validation scores those again. The ratio between the two then stands for all.
    """

    order = Order.STATE

    def __init__(self) -> None:
        self._begun: dict[str, Any] = {}  # until the first validation

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        state, text = state_of(trainer), text_of(trainer)
        loader = trainer.val_dataloaders
        if trainer.global_step or not (text and isinstance(loader, DataLoader)):
            return
        per_token = flops_per_token(pl_module.network, text.context_length) / 3
        trained = state.length.windows_before(state.length.steps) * text.context_length
        tokens = max(SCORED_SHARE * trained, FREE_FLOPS / per_token)
        count = int(sum(trainer.num_val_batches))
        batch_tokens = text.batch_size * text.context_length * trainer.world_size
        every = min(count, max(1, int(count * batch_tokens / tokens)))
        chosen, nats = list(range((every - 1) // 2, count, every or 1)), 0.0
        with torch.no_grad(), evaluating(pl_module), trainer.precision_plugin.val_step_context():
            for number, batch in enumerate(islice(loader, count)):
                if number in chosen:
                    batch = trainer.strategy.batch_to_device(batch)
                    nats += float(pl_module.loss(batch)) * int(scored_count(batch))
        nats = sum(distributed.gather(nats))
        self._begun = {"batches": chosen, "nats": nats, "layout": _layout(trainer)}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._nats = 0.0

    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        if batch_idx in self._begun.get("batches", ()):
            self._nats += float(outputs) * int(scored_count(batch))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not self._begun:
            return
        state, begun, self._begun = state_of(trainer), self._begun, {}
        nats = sum(distributed.gather(self._nats))
        bits = state.scores.get("val_bits_per_byte", math.nan) * begun["nats"] / (nats or math.nan)
        if math.isfinite(bits) and begun["layout"] == _layout(trainer):
            share = len(begun["batches"]) / sum(trainer.num_val_batches)
            state.initial = {"bits_per_byte": bits, "scored_share": share}

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(OUR_KEY, {})["initial"] = self._begun or state_of(trainer).initial

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint[OUR_KEY].get("initial", {})
        self._begun, state_of(trainer).initial = (saved, {}) if "batches" in saved else ({}, saved)


def _layout(trainer: Trainer) -> list[int]:
    """What decides the text of each batch. A resumed run may change it."""
    text: Any = text_of(trainer)
    return [text.batch_size, trainer.world_size, int(sum(trainer.num_val_batches))]
