"""The validation loss of each source in a mixture, from validation's own batches."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from steadygpt.data.card import DataCard
from steadygpt.data.tokens.windows import PADDING
from steadygpt.runs.folder import BY_SOURCE
from steadygpt.support.display import printable, valid_unicode
from steadygpt.training import distributed
from steadygpt.training.text.datasets import ScoringSampler, ScoringWindows
from steadygpt.training.text.on_disk import text_of


def tags_of(card: DataCard) -> dict[int, str]:
    """For each source that has validation text, by its place."""
    names = [printable(valid_unicode(source.name)).strip("/") for source in card.sources]
    return {
        number: BY_SOURCE + (f"{name} ({number + 1})" if names.count(name) > 1 else name)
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
            bits = loss * per_byte / math.log(2) if loss and not source.cut_chats else None
        figures = {"val_loss": loss, "val_bits_per_byte": bits, "tokens": amount.scored_tokens}
        entries.append({"name": source.name} | figures)
    return entries


class SourceSums:
    """A batch in which two sources meet is scored again for each, so `val_loss` stays as it is."""

    def __init__(self, loader: Any, tags: dict[int, str]) -> None:
        self.windows, self.batch_size, self.tags = loader.dataset, loader.batch_size, tags
        self.ends = np.cumsum(self.windows.sizes)
        self.sums = torch.zeros(len(self.ends), 2, dtype=torch.float64)  # nats and tokens
        self.batches = 0

    @classmethod
    def of(cls, trainer: Trainer) -> "SourceSums | None":
        """None for a single source, and for a loader whose order is not known."""
        text, loader = text_of(trainer), trainer.val_dataloaders
        is_ours = isinstance(getattr(loader, "dataset", None), ScoringWindows)
        is_ours = is_ours and isinstance(getattr(loader, "sampler", None), ScoringSampler)
        tags = tags_of(text.card) if text and is_ours and not text.card.has_pairs else {}
        return (
            cls(loader, tags)
            if len(tags) > 1 and hasattr(trainer.lightning_module, "nats")
            else None
        )

    def add(self, trainer: Trainer, batch: Any, mean_loss: Tensor | None) -> None:
        """Add a batch, whose mean cross-entropy may be known already.

        All processes make the same passes, since under FSDP each has a part of the weights.
        """
        processes, length = distributed.world_size(), self.windows.context_length
        first, self.batches = self.batches * self.batch_size * processes, self.batches + 1
        last_target = min((first + self.batch_size * processes) * length, self.ends[-1] - 1)
        low, high = np.searchsorted(self.ends, (first * length + 1, last_target), "right").tolist()
        inputs, targets = batch
        if low == high and mean_loss is not None:
            self._add(low, float(mean_loss) * int((targets >= 0).sum()), targets)
            return
        rows = first + distributed.rank() + processes * np.arange(len(targets))
        places = rows[:, None] * length + 1 + np.arange(targets.size(1))  # (batch, time)
        owners = torch.from_numpy(np.searchsorted(self.ends, places, "right")).to(targets.device)
        module: Any = trainer.lightning_module
        for source in sorted(self.tags.keys() & range(low, high + 1)):
            own = targets.where(owners == source, PADDING)
            with trainer.precision_plugin.val_step_context():
                self._add(source, float(module.nats((inputs, own))), own)

    def _add(self, source: int, nats: float, targets: Tensor) -> None:
        if tokens := int((targets >= 0).sum()):
            self.sums[source] += torch.tensor([nats, tokens], dtype=torch.float64)

    def losses(self) -> dict[str, float]:
        sums = self.sums
        if distributed.are_several():
            sums = torch.stack(distributed.gather_tensors(sums)).sum(0)
        tagged = {tag: sums[source].tolist() for source, tag in self.tags.items()}
        return {tag: nats / tokens for tag, (nats, tokens) in tagged.items() if tokens}
