"""Carrying what a module logs with `on_epoch=True` over a resume. Lightning saves none of it."""

from typing import Any

from lightning.pytorch import Trainer

from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.training import distributed, loop
from steadygpt.training.scores.metrics import copy_state, restore_state


class EpochTotals:
    """What this process had logged of an epoch before a resume, until Lightning has it again."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, int]] = {}  # of plain numbers, with their weights
        self.metric_states: dict[str, dict[str, Any]] = {}  # of torchmetrics objects, by name
        self._epoch = 0  # the epoch in which the sums and states were saved

    def save(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Save each rank's running totals, with any that were loaded and not yet handed back."""
        # Loaded sums may be left from an earlier epoch. The first batch uses up all loaded states.
        is_resumed_epoch = self._epoch == trainer.current_epoch
        unrestored_sums = self.sums if is_resumed_epoch else {}
        unrestored_states = self.metric_states

        metric_names = loop.epoch_metrics(trainer)  # of the module's torchmetrics objects
        children = module.named_modules()
        live_states = {name: copy_state(child) for name, child in children if name in metric_names}
        totals = {
            "epoch_sums": unrestored_sums | loop.epoch_sums(trainer),
            "metric_states": live_states | unrestored_states,
        }
        for key, local_totals in totals.items():
            # Every process must take part, even one that has no totals.
            by_process = distributed.gather(local_totals)
            if any(by_process):
                checkpoint.setdefault(OUR_KEY, {})[key] = by_process

    def load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Take this process's totals from a checkpoint, if the run resumes it."""
        saved = checkpoint.get(OUR_KEY, {})
        self._epoch = saved.get("epoch", 0)
        self.sums = _local_entry(trainer, saved.get("epoch_sums"))
        self.metric_states = _local_entry(trainer, saved.get("metric_states"))

    def restore_metrics(self, trainer: Trainer, module: Any) -> None:
        """Give the torchmetrics objects their saved states, if the run is in the same epoch.

        Call it at the first batch, since a hook at the epoch's start may reset the metrics.
        """
        states = self.metric_states
        self.metric_states = {}
        if self._epoch != trainer.current_epoch:
            return
        for name, metric in module.named_modules():
            if name in states:
                restore_state(metric, states[name])

    def add_sums(self, trainer: Trainer) -> None:
        """Move each saved sum into Lightning's, once its name is logged again in the same epoch."""
        if self._epoch == trainer.current_epoch:
            loop.add_epoch_sums(trainer, self.sums)


def _local_entry(trainer: Trainer, by_process: list[dict[str, Any]] | None) -> dict[str, Any]:
    """Pick this process's totals from a checkpoint's list by rank, if the run resumes it."""
    if not (by_process and loop.is_resuming(trainer)):
        return {}
    if trainer.global_rank >= len(by_process):  # the run goes on with more processes
        return {}
    return dict(by_process[trainer.global_rank])
