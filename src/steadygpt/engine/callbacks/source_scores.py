"""The validation loss of each source in a mixture, from validation's own batches."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from steadygpt.data.card import DataCard
from steadygpt.data.windows import PADDING
from steadygpt.datamodule import text_of
from steadygpt.engine import distributed
from steadygpt.engine.callbacks import Order, need
from steadygpt.engine.callbacks.figures import offer_to_callbacks
from steadygpt.engine.callbacks.scores import Scores
from steadygpt.engine.loaders import ScoringLoader
from steadygpt.runs.folder import BY_SOURCE
from steadygpt.support.display import printable, valid_unicode


def tags_of(card: DataCard) -> dict[int, str]:
    """For each source that has validation text, by its place."""
    names = [printable(valid_unicode(source.name)).strip("/") for source in card.sources]
    return {
        number: BY_SOURCE + name + f" ({number + 1})" * (names.count(name) > 1)
        for number, name in enumerate(names)
        if card.sources[number].parts["val"].tokens
    }


def by_source(card: DataCard, scores: Mapping[str, float]) -> list[dict[str, Any]]:
    """As `run.json` has it."""
    entries, tags = [], tags_of(card)
    for number, tag in tags.items():
        source, loss = card.sources[number], scores.get(tag if len(tags) > 1 else "val_loss")
        amount, bits = source.parts["val"], scores.get("val_bits_per_byte")
        if len(tags) > 1:
            per_byte = amount.scored_tokens / max(1, amount.bytes - amount.lost_bytes)
            bits = loss and loss * per_byte / math.log(2)
        figures = {"val_loss": loss, "val_bits_per_byte": bits, "tokens": amount.scored_tokens}
        entries.append({"name": source.name} | figures)
    return entries


class SourceScores(Callback):
    """A batch in which two sources meet is scored again for each, so `val_loss` stays as it is."""

    order = Order.MORE_FIGURES

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        text, self._loader = text_of(trainer), trainer.val_dataloaders
        is_ours = isinstance(self._loader, ScoringLoader) and hasattr(pl_module, "loss")
        self._tags = tags_of(text.card) if text and is_ours else {}
        if text and len(self._tags) > 1:
            self._ends = np.cumsum(self._loader.windows.sizes)  # type: ignore[union-attr]
            self._sums = torch.zeros(len(self._ends), 2, dtype=torch.float64)  # nats and tokens
        self._batches = 0

    def _sources_in(self, index: int) -> range:
        """Those that have a target in that batch, and any empty ones between them."""
        windows = self._loader.windows  # type: ignore[union-attr]
        size = windows.context_length * windows.batch_size
        targets = index * size + 1, min((index + 1) * size, self._ends[-1] - 1)
        first, last = np.searchsorted(self._ends, targets, "right").tolist()
        return range(first, last + 1)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if len(self._tags) > 1 and isinstance(loss, Tensor) and loss.numel() == 1:
            sources = self._sources_in(
                self._batches * distributed.world_size() + distributed.rank()
            )
            self._batches += 1
            if len(sources) == 1:
                self._add(sources[0], loss, batch[1])

    def _add(self, source: int, loss: Tensor, targets: Tensor) -> None:
        tokens = int((targets >= 0).sum())
        self._sums[source] += torch.tensor([float(loss) * tokens, tokens], dtype=torch.float64)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._batches:
            return
        if distributed.are_several():
            self._sums = torch.stack(distributed.gather_tensors(self._sums)).sum(0)
        windows = self._loader.windows  # type: ignore[union-attr]
        size = windows.context_length * windows.batch_size
        # Every process scores these, since under FSDP each has only a part of the weights.
        for index in sorted({max(0, int(end) - 1) // size for end in self._ends}):
            sources = self._sources_in(index)
            if len(sources) < 2 or index >= self._batches * distributed.world_size():
                continue
            inputs, targets = (
                torch.from_numpy(half).to(pl_module.device) for half in windows[index]
            )
            places = index * size + 1 + np.arange(targets.numel()).reshape(targets.shape)
            owners = torch.from_numpy(np.searchsorted(self._ends, places, "right"))
            for source in self._tags.keys() & sources:
                own = targets.where(owners.to(targets.device) == source, PADDING)
                with trainer.precision_plugin.val_step_context():
                    self._add(source, pl_module.loss((inputs, own)), own)
        sums = {tag: self._sums[source].tolist() for source, tag in self._tags.items()}
        losses = {tag: nats / tokens for tag, (nats, tokens) in sums.items() if tokens}
        need(trainer, Scores).latest |= losses
        offer_to_callbacks(trainer, losses)
