"""Refusing a monitored metric that nothing logs: at the start, not after a long first interval."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.training.callbacks import callbacks_of, find, require_logged
from steadygpt.training.checkpoints.keeping import TopK
from steadygpt.training.overrides import has_hook
from steadygpt.training.stopping import ResumableEarlyStopping

# The check sees one batch of validation and one step. What these hooks log, and these metrics,
# may appear only later, so a run that depends on them is not checked.
_LATE_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end")
_LATE_METRICS = ("tokens_per_second", "utilization")


class MonitorCheck(Callback):
    """Learns the logged names from Lightning's sanity check and from the first step."""

    def __init__(self) -> None:
        self._validation_names: list[str] | None = None  # from the sanity check to the first step

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Turn on Lightning's sanity check, whose one validation batch shows the metrics' names.

        If the user has a hook that logs at the end of an epoch or a validation, the names would be
        incomplete, so nothing is checked.
        """
        owners = [pl_module, *callbacks_of(trainer)]
        self._sees_all_names = not any(_has_late_hook(owner) for owner in owners)
        if self._sees_all_names:
            trainer.num_sanity_val_steps = trainer.num_sanity_val_steps or 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the names that the sanity check has logged."""
        if not (trainer.sanity_checking and self._sees_all_names):
            return
        # With several validation loaders, the sanity check does not fill `callback_metrics`.
        if len(trainer.num_sanity_val_batches) == 1:
            self._validation_names = list(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        """Check once, after the first step, that validation or training logs each monitor."""
        # The names are None if nothing can be checked, or once the check has been made.
        # With gradient accumulation, `global_step` is still 0 after the first batches.
        if self._validation_names is None or not trainer.global_step:
            return
        names = dict.fromkeys([*self._validation_names, *trainer.callback_metrics])  # each once
        self._validation_names = None
        callback_by_setting: dict[str, Any] = {
            "checkpoint.monitor": find(trainer, TopK),
            "early_stopping.monitor": find(trainer, ResumableEarlyStopping),
        }
        for setting, callback in callback_by_setting.items():
            # The speed is logged only every few steps, so it may be missing after the first.
            if callback and callback.monitor not in _LATE_METRICS:
                require_logged(names, setting, callback.monitor)


def _has_late_hook(module_or_callback: object) -> bool:
    return any(has_hook(module_or_callback, hook) for hook in _LATE_HOOKS)
