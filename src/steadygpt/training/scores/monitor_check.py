"""Refusing a monitor that nothing logs at once, and not after a long first interval."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.training.callbacks import callbacks_of, find, require_logged
from steadygpt.training.checkpoints.keeping import TopK
from steadygpt.training.overrides import has_hook
from steadygpt.training.stopping import ResumableEarlyStopping

# What these log is not seen in one batch of validation and one step.
_LATE_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end")
_LATE_METRICS = ("tokens_per_second", "utilization")


class MonitorCheck(Callback):
    """Learns the logged names from Lightning's sanity check and from the first step."""

    def __init__(self) -> None:
        self._validation_names: list[str] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        owners = [pl_module, *callbacks_of(trainer)]
        self._can_tell = not any(has_hook(each, hook) for each in owners for hook in _LATE_HOOKS)
        if self._can_tell:
            trainer.num_sanity_val_steps = trainer.num_sanity_val_steps or 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Of several loaders, Lightning's sanity check gives callbacks no names.
        if trainer.sanity_checking and self._can_tell and len(trainer.num_sanity_val_batches) == 1:
            self._validation_names = list(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self._validation_names is None or not trainer.global_step:
            return
        names = dict.fromkeys([*self._validation_names, *trainer.callback_metrics])
        self._validation_names = None
        watchers: dict[str, Any] = {
            "checkpoint.monitor": find(trainer, TopK),
            "early_stopping.monitor": find(trainer, ResumableEarlyStopping),
        }
        for setting, watcher in watchers.items():
            if watcher and watcher.monitor not in _LATE_METRICS:
                require_logged(names, setting, watcher.monitor)
