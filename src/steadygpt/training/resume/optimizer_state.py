"""Resuming any optimizer and scheduler exactly, while a setting that was changed still applies."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.training import loop
from steadygpt.training.callbacks import require_logged

Entry = dict[str, Any]  # an optimizer's parameter group, or a scheduler's state

_NOT_SETTINGS = ("params", "last_epoch", "_step_count", "_last_lr")  # the other keys of an entry
_AT_VALIDATION = "validation"  # an interval that Lightning does not know, and so leaves to us


def settings_as_text(entry: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings of a parameter group or a scheduler, each as its `repr`.

    A resume compares these to find what has changed. Text can be saved and compared whatever the
    value is.
    """
    return {name: repr(value) for name, value in entry.items() if name not in _NOT_SETTINGS}


class OptimizerState(Callback):
    """Resumes the optimizer and the schedulers, with any setting that has been changed since.

    Torch's own loading brings back the old learning rate, weight decay and all. So a checkpoint
    also says how each was configured. What is configured otherwise now replaces the saved value,
    and the rest goes on as it was saved.
    """

    def __init__(self) -> None:
        self._configured: list[dict[str, str]] = []  # each group, and then each scheduler
        self._trainable_at_start: dict[str, bool] = {}  # by each parameter's name
        self._checkpoint: dict[str, Any] | None = None  # until the optimizer has been built

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Keep a resumed checkpoint until `on_fit_start`, when the optimizer has been built."""
        self._checkpoint = checkpoint if loop.is_resuming(trainer) else None
        if self._checkpoint and pl_module.hparams.get("optimizer") == "muon":
            from steadygpt.training.resume.changed_settings import keep_muon_settings

            keep_muon_settings(pl_module.hparams, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the optimizer's settings, and write any changed ones into the checkpoint.

        Lightning loads the optimizer's state from that checkpoint after this hook.
        """
        entries: list[Entry] = []
        for optimizer in trainer.optimizers:
            entries += optimizer.param_groups
        entries += [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        # Noted before any saved state is loaded, so that these are the settings as configured.
        self._configured = [settings_as_text(entry) for entry in entries]
        self._trainable_at_start = {n: p.requires_grad for n, p in pl_module.named_parameters()}

        if self._checkpoint:
            from steadygpt.training.resume.changed_settings import apply_changed_settings

            # A callback may have frozen or unfrozen parameters before the checkpoint was saved.
            for name, is_trainable in self._checkpoint[OUR_KEY].get("trainable", {}).items():
                pl_module.get_parameter(name).requires_grad_(is_trainable)
            apply_changed_settings(trainer, self._checkpoint, entries)
            self._checkpoint = None

        # Lightning would step a ReduceLROnPlateau after the validation's checkpoint, and a resume
        # would miss that step. So give it an interval that Lightning ignores, and step it in
        # `on_validation_end`.
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and trainer.enable_validation:
                config.interval = _AT_VALIDATION

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Step each ReduceLROnPlateau with its metric, before the checkpoints are saved."""
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        for config in trainer.lr_scheduler_configs:
            if config.interval == _AT_VALIDATION:
                metric = str(config.monitor)
                require_logged(trainer.callback_metrics, "The scheduler's monitor", metric)
                pl_module.lr_scheduler_step(config.scheduler, trainer.callback_metrics[metric])

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Save how the optimizer was built, and which parameters were frozen or unfrozen since."""
        switched = {}  # `requires_grad` by name, for each parameter where it has changed
        for name, parameter in pl_module.named_parameters():
            was_trainable = self._trainable_at_start.get(name, parameter.requires_grad)
            if parameter.requires_grad != was_trainable:
                switched[name] = parameter.requires_grad
        checkpoint.setdefault(OUR_KEY, {}).update(configured=self._configured, trainable=switched)
