"""Adding up the validation loss of each source in a mixture, from validation's own batches.

A mixture is a text of several sources, like two files with weights. A window is one row of a batch,
and nats are the unit of the cross-entropy.
"""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from steadygpt.data.card import DataCard
from steadygpt.data.tokens.windows import PADDING
from steadygpt.training import distributed
from steadygpt.training.scores.source_scores import tags_of
from steadygpt.training.text.datasets import ScoringSampler


class SourceSums:
    """Each source's summed cross-entropy and scored tokens, over one validation.

    The sources' tokens lie end to end and are scored in order, so a token's position tells its
    source. A batch in which two sources meet is scored again for each. `val_loss` stays as it is.
    """

    def __init__(self, loader: Any, tags: dict[int, str]) -> None:
        self._tags = tags  # the name of each source's loss, by the source's index
        self._batch_size = loader.batch_size
        self._context_length = loader.dataset.context_length
        self._source_ends = np.cumsum(loader.dataset.sizes)  # in tokens
        self._sums = torch.zeros(len(self._source_ends), 2, dtype=torch.float64)  # nats and tokens
        self._batches_seen = 0

    @classmethod
    def of(cls, trainer: Trainer, card: DataCard) -> "SourceSums | None":
        """Begin the sums for a validation, or return None if it has no sources to tell apart.

        Finding each token's source needs three things:
        - a `ScoringSampler`, so that the order of the windows is known;
        - one sequence in each window, and not a preference pair;
        - a module with the method `nats`, which sums a batch's cross-entropy.
        """
        loader: Any = trainer.val_dataloaders
        has_our_order = isinstance(getattr(loader, "sampler", None), ScoringSampler)
        if not has_our_order or card.example_sides != 1:
            return None
        tags = tags_of(card)
        if len(tags) > 1 and hasattr(trainer.lightning_module, "nats"):
            return cls(loader, tags)
        return None

    def add(self, trainer: Trainer, batch: Any, mean_loss: Tensor | None) -> None:
        """Add the next validation batch's cross-entropy to the sums of the sources that it covers.

        `mean_loss` is the batch's mean cross-entropy, or None if that is unknown.

        Under FSDP, every process must make the same number of forward passes. So each process goes
        through the sources of all processes' batches, and not only those of its own batch.
        """
        windows_per_round = self._batch_size * distributed.world_size()  # a batch in each process
        first_window = self._batches_seen * windows_per_round
        self._batches_seen += 1
        sources = self._sources_in(first_window, first_window + windows_per_round)

        inputs, targets = batch  # each (batch, time)
        # A batch from one source, whose loss is known, needs no further pass.
        if len(sources) == 1 and mean_loss is not None:
            tokens = int((targets >= 0).sum())
            self._add_to_source(sources[0], float(mean_loss) * tokens, targets)
            return

        # Score the batch once for each source, with the other sources' targets masked.
        source_of_target = self._source_of_each(targets, first_window)
        module: Any = trainer.lightning_module
        for source in sources:
            if source in self._tags:  # else it has no validation text
                masked = targets.where(source_of_target == source, PADDING)
                with trainer.precision_plugin.val_step_context():
                    self._add_to_source(source, float(module.nats((inputs, masked))), masked)

    def _sources_in(self, first_window: int, end_window: int) -> range:
        """Return the indices of the sources that the targets of these windows come from.

        `end_window` is one past the last window. Window n has its inputs from token
        n * `context_length` on.
        """
        # Positions are in the tokens of all sources, end to end. A target is an input's next token.
        last_position_in_text = self._source_ends[-1] - 1
        first_position = first_window * self._context_length + 1
        last_position = min(end_window * self._context_length, last_position_in_text)
        # A position's source is the number of sources that end at or before it.
        positions = (first_position, last_position)
        first_source, last_source = np.searchsorted(self._source_ends, positions, "right")
        return range(first_source, last_source + 1)

    def _source_of_each(self, targets: Tensor, first_window: int) -> Tensor:
        """Find the source's index for each of this process's targets (batch, time)."""
        # The processes take the windows in turn: rank 1 of 2 has `first_window` + 1, + 3, + 5, ...
        window_offsets = distributed.rank() + distributed.world_size() * np.arange(len(targets))
        window_indices = first_window + window_offsets  # (batch,)
        # Positions are in the tokens of all sources, end to end. A target is an input's next token.
        first_target_positions = window_indices * self._context_length + 1  # (batch,)
        positions = first_target_positions[:, None] + np.arange(targets.size(1))  # (batch, time)
        # A position's source is the number of sources that end at or before it.
        sources = np.searchsorted(self._source_ends, positions, "right")
        return torch.from_numpy(sources).to(targets.device)

    def _add_to_source(self, source: int, nats: float, targets: Tensor) -> None:
        """Add a summed cross-entropy to a source, with the count of its targets that are scored."""
        tokens = int((targets >= 0).sum())
        if tokens:
            # Each source's row is (summed cross-entropy, scored tokens).
            self._sums[source] += torch.tensor([nats, tokens], dtype=torch.float64)

    def losses(self) -> dict[str, float]:
        """Return the mean loss of each source that was scored, over all processes, by its tag."""
        sums = self._sums  # (sources, 2): each source's summed cross-entropy and scored tokens
        if distributed.are_several():
            sums = torch.stack(distributed.gather_tensors(sums)).sum(0)
        losses = {}
        for source, tag in self._tags.items():
            nats, tokens = sums[source].tolist()
            if tokens:
                losses[tag] = nats / tokens
        return losses
