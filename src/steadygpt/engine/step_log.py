"""Each step's losses, learning rate, gradient norm and time.

They stay on the device until they are read, since reading waits for it. Only a step that has been
read is known to be done, so only then is it timed.
"""

import math
import time
from collections import deque
from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from steadygpt.engine import distributed, loop
from steadygpt.engine.parameters import parameters_of
from steadygpt.errors import Diverged
from steadygpt.support.timing import Spread

REMEMBERED_STEPS = 2000


@dataclass
class StepMetrics:
    """The losses are means over all the step's scored tokens."""

    train_loss: float  # as it was logged
    main_loss: float
    auxiliary_loss: float  # what is trained on beyond the main loss
    lr: float  # of the group that has `peak_lr`, or else of the first
    grad_norm: float  # before clipping

    @property
    def whole_loss(self) -> float:
        return self.main_loss + self.auxiliary_loss


class Gradients:
    """One step's. Nothing here waits for the device."""

    def __init__(self) -> None:
        self._parameters: list[Tensor] = []

    def take_norm(self, optimizer: Optimizer) -> Tensor:
        self._parameters = parameters_of(optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        self._norm = distributed.full_tensor(torch.nn.utils.get_total_norm(gradients))
        return self._norm

    def clip(self, limit: float, algorithm: str | None, known_norm: float | None) -> None:
        """Where the host does not know the norm yet, the device scales by at most one."""
        if algorithm == "value":
            if any(p.grad is not None for p in self._parameters):
                torch.nn.utils.clip_grad_value_(self._parameters, limit)
        elif known_norm is None or known_norm > limit:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, limit, self._norm)

    def free(self) -> None:
        """Lightning would keep them through the next forward pass."""
        for parameter in self._parameters:
            parameter.grad = None


class StepLog:
    """The times are of the steady state: without validation, and without the first step."""

    def __init__(self) -> None:
        self.in_batch = False
        self.main_loss: Tensor | None = None  # this batch's first `GPTModule.loss`
        self.logged_loss: Tensor | None = None  # and its `train_loss`
        self.has_train_loss = False
        self.losses: list[Tensor] = []  # (3,) for each of the step's batches so far
        self.gradients, self.norm_is_fresh = Gradients(), False
        self.skips_overflow = False  # as loss scaling does
        self.lr_scale, self.peak_lr = 1.0, math.nan
        self.latest: StepMetrics | None = None
        self.unread: deque[tuple[int, float, Tensor]] = deque()
        self.untimed_steps, self.timed_at = 0, 0.0
        self.unreported_steps, self.unreported_seconds = 0, 0.0
        self._latest_step = 0
        self._seconds: deque[float] = deque(maxlen=REMEMBERED_STEPS)

    def measure(self, step: int, optimizer: Optimizer) -> None:
        """Before the update. The figures are the same in all processes."""
        losses, self.losses = distributed.mean(torch.cat(self.losses)), []
        figures = torch.cat([losses, self.gradients.take_norm(optimizer).reshape(1)])
        groups = optimizer.param_groups
        group = next((each for each in groups if each.get("initial_lr") == self.peak_lr), groups[0])
        self.unread.append((step, float(group["lr"]) * self.lr_scale, figures))

    def read(self, trainer: Trainer) -> None:
        """Raises for the first step that was not finite."""
        while self.unread:
            step, lr, figures = self.unread.popleft()
            *losses, norm = figures.tolist()
            logged, main, auxiliary = (sum(losses[n::3]) / len(losses[n::3]) for n in range(3))
            if not math.isfinite(main + auxiliary):
                raise Diverged("loss", step)
            if not math.isfinite(norm) and not self.skips_overflow:
                raise Diverged("gradient", step)
            self.latest, self._latest_step = StepMetrics(logged, main, auxiliary, lr, norm), step
            offer_to_callbacks(trainer, self.scalars())

    def scalars(self) -> dict[str, float]:
        if not (latest := self.latest):
            return {}
        scalars = {"train_loss": latest.train_loss} if self.has_train_loss else {}
        scalars |= {"lr": latest.lr, "grad_norm": latest.grad_norm}
        if latest.auxiliary_loss:
            scalars["auxiliary_loss"] = latest.auxiliary_loss
        return scalars

    def of_this_step(self, trainer: Trainer) -> StepMetrics | None:
        """Before its update. This waits for the device."""
        self.read(trainer)
        return self.latest if self._latest_step == trainer.global_step + 1 else None

    def catch_up(self, trainer: Trainer) -> None:
        """Read and time every step that has ended."""
        self.read(trainer)
        if steps := self.untimed_steps:
            now = time.perf_counter()
            if self.timed_at:
                self._seconds += [(now - self.timed_at) / steps] * steps
                self.unreported_steps += steps
                self.unreported_seconds += now - self.timed_at
            self.untimed_steps, self.timed_at = 0, now

    def step_seconds(self) -> Spread | None:
        return Spread.of(self._seconds) if self._seconds else None

    def clip(self, optimizer: Optimizer, limit: float, algorithm: str | None) -> None:
        """With the norm that was taken for the log, where that still holds."""
        known = None
        if not self.norm_is_fresh:
            self.gradients.take_norm(optimizer)
        elif self.latest and not self.unread:
            known = self.latest.grad_norm
        self.gradients.clip(limit, algorithm, known)


def log_scalars(trainer: Trainer, scalars: dict[str, float]) -> None:
    """Straight to the loggers, since `self.log` costs 0.6 ms a value. A user's names win."""
    taken = loop.names_logged(trainer)
    ours = {name: value for name, value in scalars.items() if name not in taken}
    for logger in trainer.loggers:
        logger.log_metrics(dict(ours), trainer.global_step)


def offer_to_callbacks(trainer: Trainer, scalars: dict[str, float]) -> None:
    tensors = torch.tensor(list(scalars.values())).unbind()
    trainer.callback_metrics.update(zip(scalars, tensors, strict=True))
