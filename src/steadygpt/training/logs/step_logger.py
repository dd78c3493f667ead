"""Logging each step's learning rate and speed, and stopping a run that has diverged."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import require
from steadygpt.training.devices.hardware import loss_scaler, speed_scalars
from steadygpt.training.logs.epoch_totals import EpochTotals
from steadygpt.training.logs.step_log import StepLog, StepMetrics, log_scalars, offer_to_callbacks
from steadygpt.training.network.parameters import free_gradients, parameters_of
from steadygpt.training.overrides import is_gpt_module, overrides
from steadygpt.training.resume.steps import Steps
from steadygpt.training.state import state_of

MOST_UNREAD_STEPS = 10  # by which the host may run ahead of a GPU


class StepLogger(Callback):
    """Logs `lr` and `tokens_per_second`, and raises for a loss or gradient that is not finite.

    For a module that does not log them itself, it also logs `train_loss` and `grad_norm`.
    """

    def __init__(self) -> None:
        self.steps = StepLog()
        # Recovery from a blow-up scales the learning rate after this callback has read it.
        # Recovery puts its factor here, so that the logged rate is the true one.
        self.lr_scale = 1.0
        self._batch_losses: list[Tensor] = []  # each one's share of the step that is under way
        self._lr = math.nan
        self._grad_norm = torch.zeros(())  # if it is computed here
        self._epoch_totals = EpochTotals()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begin an empty log, and look up once what each step will need."""
        self._state = state_of(trainer)
        self._steps_callback = require(trainer, Steps)
        self._step = trainer.global_step
        self._scaler = loss_scaler(trainer)
        self._batch_losses = []
        self.steps = StepLog(skips_overflow=self._scaler is not None)
        self.lr_scale = 1.0

        fast_paths = self._state.fast_paths
        self._host_runs_ahead = bool(fast_paths and fast_paths.host_ahead)
        schedule = getattr(pl_module, "lr_schedule", None)
        self._peak_lr = getattr(schedule, "peak_lr", None)

        # `GPTModule` logs `grad_norm` as it clips, unless the user has edited that out. So this
        # callback computes the norm too, until `_queue_step` sees that the module has logged it.
        has_our_clipping = not overrides(pl_module, "configure_gradient_clipping")
        self._trusts_logged_norm = is_gpt_module(pl_module) and has_our_clipping
        self._computes_norm = True

    # A step

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        """Restore the metrics after a resume, and free the last step's gradients."""
        if self._epoch_totals.metric_states:
            self._epoch_totals.restore_metrics(trainer, pl_module)
        # Lightning frees the old gradients only after the forward pass, which costs memory.
        if self._steps_callback.begins_step:
            free_gradients(trainer.optimizers[0])

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Note this batch's share of the step's loss. `_queue_step` adds the shares up.

        Lightning has already divided `loss` by the number of batches in a step. `loss_weight`
        corrects that for batches that have more or fewer scored tokens than the others.
        """
        share = loss.detach().reshape(()).float()
        if self._scaler:
            # Undo fp16's loss scaling. Scaling a 1 gives the scale without waiting for the GPU.
            loss_scale = self._scaler.scale(torch.ones_like(share))
            share = share / loss_scale
        self._batch_losses.append(share * self._steps_callback.loss_weight)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Note the step's learning rate, and its gradient's norm unless the module logs that."""
        # Groups may have different rates. The one that is logged is the group at `peak_lr`.
        groups = optimizer.param_groups
        groups_at_peak_lr = (group for group in groups if group.get("initial_lr") == self._peak_lr)
        shown_group = next(groups_at_peak_lr, groups[0])
        self._lr = float(shown_group["lr"]) * self.lr_scale
        if self._computes_norm:
            gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
            self._grad_norm = distributed.full_tensor(torch.nn.utils.get_total_norm(gradients))

    def metrics_before_update(self, trainer: Trainer) -> StepMetrics | None:
        """Return the figures of the step that is under way, or None if the step has no loss.

        The recovery add-on uses them to skip a spike before it changes the weights. Reading them
        waits for the device.
        """
        step = trainer.global_step + 1
        self._queue_step(trainer, step)
        self.steps.read()
        latest = self.steps.latest
        return latest if latest and latest.step == step else None

    def _queue_step(self, trainer: Trainer, step: int) -> None:
        """Queue the step's losses and gradient norm, without waiting for the device."""
        if not self._batch_losses:  # the step is queued already, or `training_step` returned None
            return
        trained_loss = distributed.mean(torch.stack(self._batch_losses).sum())
        self._batch_losses = []

        # A value that the module has logged itself is preferred to ours.
        metrics = trainer.callback_metrics
        logged_names = loop.names_logged(trainer)
        train_loss = metrics["train_loss"] if "train_loss" in logged_names else trained_loss
        if self._trusts_logged_norm and "grad_norm" in logged_names:
            self._computes_norm = False  # from now on, the module's norm is enough
        grad_norm = self._grad_norm if self._computes_norm else metrics["grad_norm"]

        # They go into one tensor, so that one transfer from the device reads them all.
        figures = [figure.to(trained_loss) for figure in (trained_loss, train_loss, grad_norm)]
        self.steps.add(step, self._lr, torch.stack(figures))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """Queue the figures of a step that has ended, and read and log them if that is due."""
        if self._epoch_totals.sums:  # `on_epoch=True` totals from before a resume, still unmerged
            self._epoch_totals.add_sums(trainer)
        step = trainer.global_step
        if step == self._step:
            return  # no step has ended: the batches are still accumulating
        self._step = step
        self._queue_step(trainer, step)
        self.steps.untimed_steps += 1

        # An interval of 0 turns logging off. Even then, the last step's figures are read.
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_last = step >= self._state.length.steps
        is_logged = interval and (step % interval == 0 or is_last)
        must_read_now = is_logged or is_last or not self._may_leave_unread()
        if must_read_now:
            self.steps.catch_up()  # waits for the device
            offer_to_callbacks(trainer, self._step_scalars())
        if is_logged and self.steps.latest:
            speed = self._speed_scalars(trainer, pl_module)
            offer_to_callbacks(trainer, speed)
            log_scalars(trainer, self._step_scalars() | speed)
            trainer.progress_bar_metrics["train_loss"] = self.steps.latest.train_loss

    def _may_leave_unread(self) -> bool:
        """Tell whether the host may begin the next step without waiting for this one's figures."""
        if not self._host_runs_ahead:
            return False
        # The first step is always waited for, since the timing of the others starts at its end.
        has_timed_first_step = bool(self.steps.timed_at)
        return has_timed_first_step and len(self.steps.unread) < MOST_UNREAD_STEPS

    def _step_scalars(self) -> dict[str, float]:
        """Return the last step's figures, by the names under which they are logged."""
        latest = self.steps.latest
        if latest is None or latest.step != self._step:  # `training_step` has skipped this one
            return {}
        scalars = {"train_loss": latest.train_loss, "lr": latest.lr}
        if self._computes_norm:  # otherwise the module logs it itself
            scalars["grad_norm"] = latest.grad_norm
        return scalars

    def _speed_scalars(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        """Work out the speed since it was last logged, by the names under which it is logged."""
        length = self._state.length
        step_count, seconds = self.steps.take_unreported()
        start_step = self._step - step_count
        windows = length.windows_before(self._step) - length.windows_before(start_step)
        tokens = windows * self._state.tokens_per_window
        tokens_per_second = tokens / seconds if seconds else 0
        network = getattr(module, "network", module)
        context_length = module.hparams.get("context_length", 1)
        return speed_scalars(trainer, network, tokens_per_second, context_length)

    # Around the steps

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Read and time the steps so far, so that the validation is not counted among them."""
        self.steps.catch_up()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restart the step clock, and offer the last step's figures again to be monitored."""
        if self.steps.timed_at:  # the clock is running, and must not count the validation
            self.steps.timed_at = time.perf_counter()
        if trainer.state.fn == "fit":
            offer_to_callbacks(trainer, self._step_scalars())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Free the gradients before the last save, which is a sharded run's peak of memory."""
        free_gradients(trainer.optimizers[0])

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: Any) -> None:
        self._epoch_totals.save(trainer, module, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: Any
    ) -> None:
        self._epoch_totals.load(trainer, checkpoint)
