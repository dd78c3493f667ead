"""Resuming any optimizer and scheduler exactly, while a setting that was changed still applies."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import LambdaLR

from steadygpt.runs.checkpoint import OUR_KEY
from steadygpt.runs.settings import cannot_resume
from steadygpt.training import loop
from steadygpt.training.callbacks import require_logged

_NOT_SETTINGS = ("params", "last_epoch", "_step_count", "_last_lr")
_KEPT_ON_RESUMING = ("muon_neuron_norm", "muon_split_qkv", "related_tokens")
_AT_VALIDATION = "validation"  # an interval that Lightning does not know, and so leaves to us

log = logging.getLogger(__name__)


def _settings(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items() if name not in _NOT_SETTINGS}


def _changed(now: Mapping[str, Any], before: Mapping[str, str]) -> dict[str, Any]:
    return {name: now[name] for name, text in _settings(now).items() if before.get(name) != text}


class OptimizerState(Callback):
    """Torch's own loading brings back the old learning rate, weight decay and all.

    So a checkpoint also says how each was configured. What is configured otherwise now replaces
    the saved value, and the rest goes on as it was saved.
    """

    def __init__(self) -> None:
        self._configured: list[dict[str, str]] = []  # each group, and then each scheduler
        self._trainable: dict[str, bool] = {}  # as training began
        self._checkpoint: dict[str, Any] | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._checkpoint = checkpoint if loop.is_resuming(trainer) else None
        settings, saved = pl_module.hparams, checkpoint.get("hyper_parameters", {})
        if self._checkpoint and settings.get("optimizer") == "muon":
            for name in _KEPT_ON_RESUMING:  # under the user's own Trainer, nothing has checked
                if settings.get(name) != saved.get(name, settings.get(name)):
                    log.warning("The run keeps %s=%s, as it was begun.", name, saved[name])
                    settings[name] = saved[name]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizer has been built, and Lightning has yet to load its state."""
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        fresh = [*groups, *(each.scheduler.state_dict() for each in trainer.lr_scheduler_configs)]
        self._configured = [_settings(values) for values in fresh]
        self._trainable = {name: p.requires_grad for name, p in pl_module.named_parameters()}
        if self._checkpoint:
            for name, trainable in self._checkpoint[OUR_KEY].get("trainable", {}).items():
                pl_module.get_parameter(name).requires_grad_(trainable)
            self._amend(trainer, self._checkpoint, fresh)
            self._checkpoint = None
        for config in trainer.lr_scheduler_configs:
            # Lightning would step it after the validation's checkpoint, and a resume would miss it.
            if config.reduce_on_plateau and trainer.enable_validation:
                config.interval = _AT_VALIDATION

    def _amend(self, trainer: Trainer, checkpoint: dict[str, Any], fresh: list[Any]) -> None:
        groups = [g for state in checkpoint["optimizer_states"] for g in state["param_groups"]]
        saved = [*groups, *checkpoint["lr_schedulers"]]
        sizes = [[len(each.get("params", ())) for each in side] for side in (saved, fresh)]
        if sizes[0] != sizes[1]:
            reason = "the optimizer's parameter groups or its schedulers are not the run's own."
            raise cannot_resume(reason, Path(str(trainer.ckpt_path)))
        configured = checkpoint[OUR_KEY].get("configured") or [{}] * len(saved)
        known = len(configured) - len(checkpoint["lr_schedulers"])  # a later group goes on as saved
        configured = [
            *configured[:known],
            *map(_settings, fresh[known : len(groups)]),
            *configured[known:],
        ]
        for old, before, now in zip(saved, configured, fresh, strict=True):
            changed = _changed(now, before)
            if old.get("initial_lr") and "initial_lr" in now:  # keep its place in the schedule
                changed["lr"] = old["lr"] * (now["initial_lr"] / old["initial_lr"])
            old.update(changed)
        for config, state in zip(trainer.lr_scheduler_configs, saved[len(groups) :], strict=True):
            if type(scheduler := config.scheduler) is LambdaLR:  # a function of the step alone
                for group, factor in zip(groups, scheduler.lr_lambdas, strict=False):
                    group["lr"] = group["initial_lr"] * factor(state["last_epoch"])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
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
        now = {name: p.requires_grad for name, p in pl_module.named_parameters()}
        switched = {name: on for name, on in now.items() if self._trainable.get(name, on) != on}
        checkpoint.setdefault(OUR_KEY, {}).update(configured=self._configured, trainable=switched)
