"""Each step's loss, learning rate, gradient norm and time.

They stay on the device until they are read, since reading waits for it. Only a step that has been
read is known to be done, so only then is it timed.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor, tensor

from steadygpt.errors import Diverged
from steadygpt.support.timing import Spread
from steadygpt.training import loop

REMEMBERED_STEPS = 2000  # whose times are kept


@dataclass
class StepMetrics:
    """The figures of one step, once they have been read from the device."""

    step: int
    lr: float  # of the group that has `peak_lr`, or else of the first
    trained_loss: float  # what `training_step` returned, as a mean over all the step's tokens
    train_loss: float  # what the module logged under that name, or else the same
    grad_norm: float  # before clipping


class _UnreadStep(NamedTuple):
    step: int
    lr: float
    figures: Tensor  # (3,), on the device


class StepLog:
    """The steps that are done. Their times leave out validation and a launch's first step."""

    def __init__(self, skips_overflow: bool = False) -> None:
        self.skips_overflow = skips_overflow  # as fp16's loss scaling does
        self.latest: StepMetrics | None = None  # that has been read
        self.unread: deque[_UnreadStep] = deque()
        self.untimed_steps = 0
        self.timed_at = 0.0  # when steps were last timed, or 0 until the first step is done
        # What has been timed since the speed was last logged.
        self._unreported_steps = 0
        self._unreported_seconds = 0.0
        self._seconds: deque[float] = deque(maxlen=REMEMBERED_STEPS)

    def add(self, step: int, lr: float, figures: Tensor) -> None:
        """Queue a step's numbers for `read`, without waiting for the device.

        `figures` is (3,): the loss that was backpropagated, the loss to display, and the gradient
        norm. The losses differ only if the module logs a `train_loss` of its own.
        """
        self.unread.append(_UnreadStep(step, lr, figures))

    def read(self) -> None:
        """Fetch the steps' figures from the device, and raise for the first that is not finite."""
        while self.unread:
            step, lr, figures = self.unread.popleft()
            metrics = StepMetrics(step, lr, *figures.tolist())
            if not math.isfinite(metrics.trained_loss):
                raise Diverged("loss", step)
            # Under fp16 an overflowed gradient is normal: the loss scaler skips that step.
            if not math.isfinite(metrics.grad_norm) and not self.skips_overflow:
                raise Diverged("gradient", step)
            self.latest = metrics

    def catch_up(self) -> None:
        """Read every step that has ended, and share the time since the last call among them."""
        self.read()
        if not self.untimed_steps:
            return
        now = time.perf_counter()
        has_start_time = bool(self.timed_at)  # false at the first step, which only starts the clock
        if has_start_time:
            seconds = now - self.timed_at
            seconds_per_step = seconds / self.untimed_steps
            self._seconds += [seconds_per_step] * self.untimed_steps
            self._unreported_steps += self.untimed_steps
            self._unreported_seconds += seconds
        self.untimed_steps = 0
        self.timed_at = now

    def take_unreported(self) -> tuple[int, float]:
        """Return the steps that were timed since the last call, and their seconds."""
        unreported = self._unreported_steps, self._unreported_seconds
        self._unreported_steps = 0
        self._unreported_seconds = 0.0
        return unreported

    def step_seconds(self) -> Spread | None:
        """Summarize the times of the latest steps, if any has been timed."""
        return Spread.of(self._seconds) if self._seconds else None


def not_logged(trainer: Trainer, scalars: dict[str, float]) -> dict[str, float]:
    """Drop each scalar whose name the module logs itself, so that the module's value is kept."""
    logged = loop.names_logged(trainer)
    return {name: value for name, value in scalars.items() if name not in logged}


def log_scalars(trainer: Trainer, scalars: dict[str, float]) -> None:
    """Send a callback's figures straight to the loggers, which is quicker than `self.log`."""
    for logger in trainer.loggers:
        logger.log_metrics(not_logged(trainer, scalars), trainer.global_step)


def offer_to_callbacks(trainer: Trainer, scalars: dict[str, float]) -> None:
    """Put a callback's figures into `trainer.callback_metrics`, without logging them.

    Early stopping, checkpoints and schedulers look there for the metric that they monitor.
    """
    offered = not_logged(trainer, scalars)
    values = tensor(list(offered.values())).unbind()  # quicker than making a tensor of each
    trainer.callback_metrics.update(zip(offered, values, strict=True))
