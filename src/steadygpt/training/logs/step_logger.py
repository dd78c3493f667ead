"""Logging each step's learning rate and speed, and stopping a run that has diverged."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from steadygpt.runs.checkpoint import OUR_KEY
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import require
from steadygpt.training.devices.hardware import loss_scaler, speed_scalars
from steadygpt.training.logs.step_log import StepLog, StepMetrics, log_scalars, offer_to_callbacks
from steadygpt.training.network.parameters import free_gradients, parameters_of
from steadygpt.training.overrides import is_gpt_module, overrides
from steadygpt.training.resume.steps import Steps
from steadygpt.training.scores.metrics import copy_state, restore_state
from steadygpt.training.state import state_of

MOST_UNREAD_STEPS = 10  # by which the host may run ahead of a GPU


class StepLogger(Callback):
    """Logs `lr` and `tokens_per_second`, and raises for a loss or gradient that is not finite.

    For a module that does not log them itself, it also logs `train_loss` and `grad_norm`.
    """

    def __init__(self) -> None:
        self.steps = StepLog()
        self.lr_scale = 1.0  # that recovery applies after the rate has been read here
        self._losses: list[Tensor] = []  # of the step's batches so far
        self._lr = math.nan
        self._grad_norm = torch.zeros(())  # if it is taken here
        # What the module had logged by epoch before a resume, and in which epoch.
        self._epoch_sums: dict[str, tuple[float, int]] = {}
        self._metric_states: dict[str, dict[str, Any]] = {}  # by their names in the module
        self._epoch_of_sums = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state = state_of(trainer)
        self._feed = require(trainer, Steps)
        self._step = trainer.global_step
        self._scaler = loss_scaler(trainer)
        self._losses = []
        self.steps = StepLog(skips_overflow=self._scaler is not None)
        self.lr_scale = 1.0
        self._reads_late = bool(self._state.fast_paths and self._state.fast_paths.host_ahead)
        self._peak_lr = getattr(getattr(pl_module, "lr_schedule", None), "peak_lr", None)
        clips_as_ours = not overrides(pl_module, "configure_gradient_clipping")
        self._trusts_logged_norm = is_gpt_module(pl_module) and clips_as_ours
        self._takes_norm = True  # until the module has logged it, which an edit may not do

    # A step

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        if self._metric_states:
            self._restore_metrics(trainer, pl_module)
        if self._feed.begins_step:  # Lightning would keep them through the forward pass
            free_gradients(trainer.optimizers[0])

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Note the batch's share of the step's loss. Lightning has divided it by the batches."""
        share = loss.detach().reshape(()).float()
        if self._scaler:
            share = share / self._scaler.scale(torch.ones_like(share))
        self._losses.append(share * self._feed.loss_weight)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        groups = optimizer.param_groups
        at_peak = (group for group in groups if group.get("initial_lr") == self._peak_lr)
        self._lr = float(next(at_peak, groups[0])["lr"]) * self.lr_scale
        if self._takes_norm:
            gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
            self._grad_norm = distributed.full_tensor(torch.nn.utils.get_total_norm(gradients))

    def metrics_before_update(self, trainer: Trainer) -> StepMetrics | None:
        """Return the figures of the step that is under way, which waits for the device."""
        step = trainer.global_step + 1
        self._note_step(trainer, step)
        self.steps.read()
        latest = self.steps.latest
        return latest if latest and latest.step == step else None

    def _note_step(self, trainer: Trainer, step: int) -> None:
        """Queue the step's figures. Its trained loss and norm are the same in all processes."""
        if not self._losses:  # they are queued already, or `training_step` has returned None
            return
        loss = distributed.mean(torch.stack(self._losses).sum())
        self._losses = []
        logged = trainer.callback_metrics
        taken = loop.names_logged(trainer)
        train_loss = logged["train_loss"] if "train_loss" in taken else loss
        if self._trusts_logged_norm and "grad_norm" in taken:
            self._takes_norm = False
        norm = self._grad_norm if self._takes_norm else logged["grad_norm"]
        figures = [loss, train_loss, norm]
        self.steps.add(step, self._lr, torch.stack([each.to(loss) for each in figures]))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._epoch_sums and self._epoch_of_sums == trainer.current_epoch:
            loop.add_epoch_sums(trainer, self._epoch_sums)
        step = trainer.global_step
        if step == self._step:
            return  # still accumulating
        self._step = step
        self._note_step(trainer, step)
        self.steps.untimed_steps += 1

        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_last = step >= self._state.length.steps
        is_logged = every and (step % every == 0 or is_last)
        is_far_ahead = len(self.steps.unread) >= MOST_UNREAD_STEPS
        may_wait = self._reads_late and self.steps.timed_at and not is_far_ahead
        if is_logged or is_last or not may_wait:
            self.steps.catch_up()
            offer_to_callbacks(trainer, self._scalars())
        if is_logged and self.steps.latest:
            speed = self._speed(trainer, pl_module)
            offer_to_callbacks(trainer, speed)
            log_scalars(trainer, self._scalars() | speed)
            trainer.progress_bar_metrics["train_loss"] = self.steps.latest.train_loss

    def _scalars(self) -> dict[str, float]:
        latest = self.steps.latest
        if latest is None or latest.step != self._step:  # `training_step` has skipped this one
            return {}
        norm = {"grad_norm": latest.grad_norm} if self._takes_norm else {}
        return {"train_loss": latest.train_loss, "lr": latest.lr} | norm

    def _speed(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        """Work out the speed since it was last logged."""
        length = self._state.length
        steps, seconds = self.steps.take_unreported()
        windows = length.windows_before(self._step) - length.windows_before(self._step - steps)
        tokens_per_second = windows * self._state.tokens_per_window / seconds if seconds else 0
        network = getattr(module, "network", module)
        context_length = module.hparams.get("context_length", 1)
        return speed_scalars(trainer, network, tokens_per_second, context_length)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.steps.catch_up()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.steps.timed_at:  # so that the validation counts as no step's time
            self.steps.timed_at = time.perf_counter()
        if trainer.state.fn == "fit":
            offer_to_callbacks(trainer, self._scalars())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        free_gradients(trainer.optimizers[0])  # before the last save, a sharded run's peak

    # What the module logs by epoch. Lightning saves none of it.

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: Any) -> None:
        earlier = self._epoch_sums if self._epoch_of_sums == trainer.current_epoch else {}
        names = loop.epoch_metrics(trainer)
        states = {name: copy_state(each) for name, each in module.named_modules() if name in names}
        shares = {
            "epoch_sums": earlier | loop.epoch_sums(trainer),
            "metric_states": states | self._metric_states,  # those wait for the first batch
        }
        for key, share in shares.items():
            by_process = distributed.gather(share)  # by all, though one alone may have logged
            if any(by_process):
                checkpoint.setdefault(OUR_KEY, {})[key] = by_process

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: Any
    ) -> None:
        ours = checkpoint.get(OUR_KEY, {})
        self._epoch_of_sums = ours.get("epoch", 0)
        self._epoch_sums = _resumed_share(trainer, ours.get("epoch_sums"))
        self._metric_states = _resumed_share(trainer, ours.get("metric_states"))

    def _restore_metrics(self, trainer: Trainer, module: Any) -> None:
        """Put their states back, now that any hook at the epoch's start has reset them."""
        states = self._metric_states
        self._metric_states = {}
        if self._epoch_of_sums != trainer.current_epoch:
            return
        for name, metric in module.named_modules():
            if name in states:
                restore_state(metric, states[name])


def _resumed_share(trainer: Trainer, by_process: list[dict[str, Any]] | None) -> dict[str, Any]:
    """Return this process's entry of what a checkpoint holds for each, if the run resumes it."""
    if not (by_process and loop.is_resuming(trainer)) or trainer.global_rank >= len(by_process):
        return {}
    return dict(by_process[trainer.global_rank])
