"""Each step's loss, learning rate, gradient norm and speed, from Lightning's hooks."""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from steadygpt.engine import distributed, loop
from steadygpt.engine.callbacks import Order, callbacks_of, find, need, overrides
from steadygpt.engine.callbacks.steps import Steps
from steadygpt.engine.distributed import full_tensor
from steadygpt.engine.hardware import loss_scaler, speed_scalars
from steadygpt.errors import Diverged
from steadygpt.optim import parameters_of
from steadygpt.support.timing import Spread

REMEMBERED_STEPS = 2000
MOST_UNREAD_STEPS = 10


@dataclass
class StepFigures:
    train_loss: float  # the mean over all the step's batches
    lr: float  # of the optimizer's first group
    grad_norm: float  # before clipping
    auxiliary_loss: float = 0.0  # what is trained on beyond `train_loss`

    @property
    def whole_loss(self) -> float:
        return self.train_loss + self.auxiliary_loss

    def scalars(self) -> dict[str, float]:
        scalars = dict(vars(self))
        if not self.auxiliary_loss:
            del scalars["auxiliary_loss"]
        return scalars


class StepGradients:
    """One step's losses and gradients. Nothing here waits for the device."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []  # the main and the auxiliary one of each batch so far
        self._parameters: list[Tensor] = []

    def take_norm(self, optimizer: Optimizer) -> Tensor:
        self._parameters = parameters_of(optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        self._norm = full_tensor(torch.nn.utils.get_total_norm(gradients))
        return self._norm

    def measure(self, optimizer: Optimizer) -> Tensor:
        """Each batch's two losses and then the gradient's norm, the same in all processes."""
        losses, self.losses = distributed.mean(torch.stack(self.losses)), []
        return torch.cat([losses, self.take_norm(optimizer).reshape(1)])

    def clip(self, limit: float, algorithm: str | None, known_norm: float | None) -> None:
        """Where the host does not know the norm yet, the device scales by at most one."""
        if algorithm == "value" and any(p.grad is not None for p in self._parameters):
            torch.nn.utils.clip_grad_value_(self._parameters, limit)
        elif algorithm != "value" and (known_norm is None or known_norm > limit):
            torch.nn.utils.clip_grads_with_norm_(self._parameters, limit, self._norm)

    def free(self) -> None:
        """Lightning would keep them through the next forward pass."""
        for parameter in self._parameters:
            parameter.grad = None


class Figures(Callback):
    """A step's figures stay on the device until they are read, since reading waits for it.

    Only a step that has been read is known to be done, so only then is it timed. The times are of
    the steady state: without validation, and without the first step.
    """

    order = Order.FIGURES

    def __init__(self) -> None:
        self.latest: StepFigures | None = None
        self.gradients, self.norm_is_fresh = StepGradients(), False
        self.lr_scale, self._latest_step = 1.0, 0
        self._unread: deque[tuple[int, float, Tensor]] = deque()
        self._untimed_steps, self._since = 0, 0.0
        self._seconds: deque[float] = deque(maxlen=REMEMBERED_STEPS)
        self._unreported_steps, self._unreported_seconds = 0, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        Figures.__init__(self)
        self._steps, self._step = need(trainer, Steps), trainer.global_step
        self._scaler = loss_scaler(trainer)
        self._skips_overflow = getattr(pl_module, "_scales_loss", self._scaler is not None)
        self._reads_late = getattr(getattr(pl_module, "fast_paths", None), "host_ahead", False)
        # A user's hook may change the gradients after their norm was taken.
        hooks = (pl_module, *callbacks_of(trainer))
        self._norm_holds = not any(overrides(each, "on_before_optimizer_step") for each in hooks)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        _take_main_loss(pl_module)  # any that is left is from outside a step
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self.gradients.free()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Lightning has divided the loss by the accumulation, and under fp16 has scaled it."""
        whole, batches = loss.detach().reshape(()), trainer.accumulate_grad_batches
        if self._scaler:
            whole = whole / self._scaler.scale(torch.ones_like(whole))
        main = _take_main_loss(pl_module)
        # Divided as Lightning does, so that without an auxiliary loss exactly nothing is left.
        main = whole if main is None else main.detach().reshape(()) / batches
        weight = batches * self._steps.loss_weight
        self.gradients.losses += [main * weight, (whole - main) * weight]

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        has_loss = bool(self.gradients.losses)  # a `training_step` may return None
        self.norm_is_fresh = has_loss and self._norm_holds
        if has_loss:
            lr = float(optimizer.param_groups[0]["lr"]) * self.lr_scale
            self._unread.append((trainer.global_step + 1, lr, self.gradients.measure(optimizer)))
        if not self._reads_late:
            self._read(trainer)  # the step's one wait for the device

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if trainer.global_step == self._step:
            return  # still accumulating
        self._step, self._untimed_steps = trainer.global_step, self._untimed_steps + 1
        is_last = self._step >= self._steps.length.steps
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_logged = every and (self._step % every == 0 or is_last)
        if is_logged or is_last or not self._since or len(self._unread) in (0, MOST_UNREAD_STEPS):
            self.catch_up(trainer)
        if is_logged and self.latest:
            log_figures(trainer, self.latest.scalars() | self._speed(trainer, pl_module))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.catch_up(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = self._since and time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.gradients.free()  # before the last save, which is a sharded run's peak

    def _read(self, trainer: Trainer) -> None:
        """Raises for the first step that was not finite."""
        while self._unread:
            step, lr, figures = self._unread.popleft()
            *losses, norm = figures.tolist()
            loss, auxiliary = (sum(each) / len(each) for each in (losses[::2], losses[1::2]))
            if not math.isfinite(loss + auxiliary):
                raise Diverged("loss", step)
            if not math.isfinite(norm) and not self._skips_overflow:
                raise Diverged("gradient", step)
            self.latest, self._latest_step = StepFigures(loss, lr, norm, auxiliary), step
            offer_to_callbacks(trainer, self.latest.scalars())

    def of_this_step(self, trainer: Trainer) -> StepFigures | None:
        """Before its update. This waits for the device."""
        self._read(trainer)
        return self.latest if self._latest_step == trainer.global_step + 1 else None

    @property
    def norm(self) -> float | None:
        """Of the newest gradient, if it has been read."""
        return self.latest.grad_norm if self.latest and not self._unread else None

    def catch_up(self, trainer: Trainer) -> None:
        """Read and time every step that has ended."""
        self._read(trainer)
        if steps := self._untimed_steps:
            now = time.perf_counter()
            if self._since:
                self._seconds += [(now - self._since) / steps] * steps
                self._unreported_steps += steps
                self._unreported_seconds += now - self._since
            self._untimed_steps, self._since = 0, now

    def step_seconds(self) -> Spread | None:
        return Spread.of(self._seconds) if self._seconds else None

    def _speed(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        """Since it was last logged."""
        steps, seconds = self._unreported_steps, self._unreported_seconds
        self._unreported_steps, self._unreported_seconds = 0, 0.0
        context = module.hparams.get("context_length", 1)
        windows = steps / seconds * self._steps.tokens_per_step(trainer) / context if seconds else 0
        speed = speed_scalars(trainer, getattr(module, "network", module), windows, context)
        offer_to_callbacks(trainer, speed)
        return speed


def _take_main_loss(module: LightningModule) -> Tensor | None:
    loss = vars(module).get("main_loss")
    if loss is not None:
        vars(module)["main_loss"] = None
    return loss


def log_figures(trainer: Trainer, figures: dict[str, float]) -> None:
    """Straight to the loggers, since `self.log` costs 0.6 ms a value. A user's names win."""
    taken = loop.names_logged(trainer)
    ours = {name: value for name, value in figures.items() if name not in taken}
    for logger in trainer.loggers:
        logger.log_metrics(dict(ours), trainer.global_step)


def offer_to_callbacks(trainer: Trainer, figures: dict[str, float]) -> None:
    tensors = torch.tensor(list(figures.values())).unbind()
    trainer.callback_metrics.update(zip(figures, tensors, strict=True))


def clip_gradients(
    trainer: Trainer, optimizer: Optimizer, limit: float, algorithm: str | None
) -> None:
    """With the norm that was taken for the log, where that still holds."""
    figures = find(trainer, Figures)
    if figures and figures.norm_is_fresh:
        figures.gradients.clip(limit, algorithm, figures.norm)
    else:
        (gradients := StepGradients()).take_norm(optimizer)
        gradients.clip(limit, algorithm, known_norm=None)
