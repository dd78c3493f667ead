"""Ending a run with a time budget on time, however the machine's speed drifts.

A few times along the way, the rest of the schedule is stretched or squeezed. Each change goes into
the run's settings, so the run repeats and resumes exactly with no clock.
"""

import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt import seams
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import find, require
from steadygpt.training.checkpoints.averaging import WeightAverage
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.state import state_of

if TYPE_CHECKING:
    from steadygpt.addons.budget.budget import BudgetPlan

CHECKED_AT = (0.04, 0.12, 0.3, 0.5, 0.7, 0.85, 0.94)  # shares of the run's steps
TOLERATED = 0.015  # the share of the budget by which the end may be off

log = logging.getLogger(__name__)


def _verdict_seconds(run_seconds: float) -> float:
    """Return the time that the verdict may take after a run of this length."""
    if not seams.has_addon("verdict"):
        return 0.0
    from steadygpt.addons.verdict.judging import allowance

    return allowance(run_seconds)


class Pace(Callback):
    def __init__(self, plan: "BudgetPlan") -> None:
        assert plan.deadline is not None
        self.deadline = plan.deadline - _verdict_seconds(plan.deadline)  # by the stopwatch
        self.validation_seconds = plan.validation_seconds
        self.most_steps = plan.recipe.most_steps
        self._shares = list(CHECKED_AT)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._since = trainer.global_step, (0, 0.0)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if paused := vars(self).pop("_paused", None):  # the sample and the saves count too
            self.validation_seconds = time.perf_counter() - paused
            self._since = self._since[0], self._since[1] + self.validation_seconds

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        step, length = trainer.global_step, state_of(trainer).length
        if step == self._step:
            return
        self._step, (first, began) = step, self._since
        is_due = self._shares and self._shares[0] * length.steps <= step < length.steps - 1
        if first and not (is_due and step >= first + 2):
            return
        require(trainer, StepLogger).steps.catch_up()  # which waits for the device
        self._since = step, time.perf_counter()
        if not first:  # the first step is slower than the rest
            return
        del self._shares[0]
        each, every = (self._since[1] - began) / (step - first), length.validate_every
        validations = -(-length.steps // every) - (step - 1) // every
        left = self.deadline - stopwatch.elapsed() - validations * self.validation_seconds
        steps = min(max(step + 2, step + int(left / each)), self.most_steps)
        is_off = abs(steps - length.steps) * each > TOLERATED * self.deadline
        steps = distributed.from_first(lambda: steps if is_off else length.steps)
        if steps != length.steps and steps > step + 1:
            self._replan(trainer, pl_module, steps)

    def _replan(self, trainer: Trainer, module: Any, steps: int) -> None:
        log.info("To end on time, the run now has %s steps.", f"{steps:,}")
        state = state_of(trainer)
        state.change_length(trainer, replace(state.length, max_steps=steps))
        loop.restate_max_steps(trainer, steps)
        changes = {str(at): end for at, end in module.lr_schedule.changes}
        state.change_settings(trainer, {"trainer.max_steps": steps, "model.decay_changes": changes})
        # The average has had its turn in this step, and a checkpoint of it must hold the new plan.
        average = find(trainer, WeightAverage)
        if average:
            average.follow_length(trainer, trainer.global_step)
