"""Filling and logging the `StepLog`, from Lightning's hooks."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from steadygpt.engine import distributed, loop
from steadygpt.engine.callbacks import Order, callbacks_of
from steadygpt.engine.hardware import loss_scaler, speed_scalars
from steadygpt.engine.overrides import has_hook, overrides
from steadygpt.engine.state import state_of
from steadygpt.engine.step_log import StepLog, log_scalars, offer_to_callbacks
from steadygpt.runs.checkpoint import OUR_KEY

MOST_UNREAD_STEPS = 10


class StepLogger(Callback):
    order = Order.METRICS

    def __init__(self) -> None:
        self._epoch = 0
        self._sums: dict[
            str, tuple[float, int]
        ] = {}  # of what the module logs by epoch, before a resume

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: Any
    ) -> None:
        sums = self._sums if self._epoch == trainer.current_epoch else {}
        if sums := sums | loop.epoch_sums(trainer):
            checkpoint.setdefault(OUR_KEY, {})["epoch_sums"] = distributed.gather(sums)

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: Any
    ) -> None:
        ours = checkpoint.get(OUR_KEY, {})
        by_process, self._epoch, self._sums = ours.get("epoch_sums", []), ours.get("epoch", 0), {}
        if loop.is_resuming(trainer) and by_process:
            self._sums = dict(by_process[trainer.global_rank % len(by_process)])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self._state = state_of(trainer)
        log = self._log = state.step_log = StepLog()
        self._step, self._scaler = trainer.global_step, loss_scaler(trainer)
        log.skips_overflow = self._scaler is not None
        log.peak_lr = getattr(getattr(pl_module, "lr_schedule", None), "peak_lr", log.peak_lr)
        log.has_train_loss = overrides(pl_module, "training_step")  # which need not log it
        self._reads_late = bool(state.fast_paths and state.fast_paths.host_ahead)
        # A user's hook may change the gradients after their norm was taken.
        hooks = (pl_module, *callbacks_of(trainer))
        may_change = any(has_hook(each, "on_before_optimizer_step") for each in hooks)
        self._norm_holds = not distributed.in_any(may_change)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        log = self._log
        log.in_batch, log.main_loss, log.logged_loss = True, None, None
        if self._state.begins_step(trainer, batch_idx):
            log.gradients.free()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Lightning has divided the loss by the accumulation, and under fp16 has scaled it."""
        log, batches, whole = self._log, trainer.accumulate_grad_batches, loss.detach().reshape(())
        if self._scaler:
            whole = whole / self._scaler.scale(torch.ones_like(whole))
        main, logged = whole, log.logged_loss
        if log.main_loss is not None:
            # Divided as Lightning does, so that without an auxiliary loss exactly nothing is left.
            main = log.main_loss.detach().reshape(()) / batches
        log.has_train_loss = log.has_train_loss or logged is not None
        is_main = logged is None or logged is log.main_loss
        logged = (
            main if logged is None or is_main else logged.detach().reshape(()).to(main) / batches
        )
        log.losses.append(
            torch.stack([logged, main, whole - main]) * (batches * self._state.loss_weight)
        )
        log.main_loss = log.logged_loss = None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        log = self._log
        has_loss = bool(log.losses)  # a `training_step` may return None
        log.norm_is_fresh = has_loss and self._norm_holds
        if has_loss:
            log.measure(trainer.global_step + 1, optimizer)
        if not self._reads_late:
            log.read(trainer)  # the step's one wait for the device

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        log, step = self._log, trainer.global_step
        log.in_batch = False
        if self._sums and self._epoch == trainer.current_epoch:
            loop.add_epoch_sums(trainer, self._sums)
        if step == self._step:
            return  # still accumulating
        self._step, log.untimed_steps = step, log.untimed_steps + 1
        is_last = step >= self._state.length.steps
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_logged = every and (step % every == 0 or is_last)
        if is_logged or is_last or not log.timed_at or len(log.unread) in (0, MOST_UNREAD_STEPS):
            log.catch_up(trainer)
        if is_logged and log.latest:
            scalars = log.scalars() | self._speed(trainer, pl_module)
            if not math.isfinite(log.latest.grad_norm):  # fp16 has skipped this step
                del scalars["grad_norm"]
            log_scalars(trainer, scalars)
            if log.has_train_loss:
                trainer.progress_bar_metrics["train_loss"] = log.latest.train_loss

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state_of(trainer).step_log.catch_up(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        log = state_of(trainer).step_log
        log.timed_at = log.timed_at and time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log.gradients.free()  # before the last save, which is a sharded run's peak

    def _speed(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        """Since it was last logged."""
        log, length, step = self._log, self._state.length, trainer.global_step
        windows = length.windows_before(step) - length.windows_before(step - log.unreported_steps)
        seconds, log.unreported_steps, log.unreported_seconds = log.unreported_seconds, 0, 0.0
        tokens = windows * self._state.tokens_per_window / seconds if seconds else 0
        network, context = (
            getattr(module, "network", module),
            module.hparams.get("context_length", 1),
        )
        speed = speed_scalars(trainer, network, tokens, context)
        offer_to_callbacks(trainer, speed)
        return speed
