"""Ending a run with a time budget on time, however the machine's speed drifts.

A few times along the way, the rest of the schedule is stretched or squeezed. Each change goes into
the run's settings, so the run repeats and resumes exactly with no clock.
"""

import logging
import math
import time
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.addons.budget.budget import BudgetPlan
from steadygpt.addons.budget.overheads import verdict_seconds
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import find, require
from steadygpt.training.checkpoints.averaging import WeightAverage
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.state import state_of

CHECKED_AT = (0.04, 0.12, 0.3, 0.5, 0.7, 0.85, 0.94)  # shares of the run's steps
TOLERATED = 0.015  # the share of the budget by which the end may be off

log = logging.getLogger(__name__)


class Pace(Callback):
    """Times the steps between a few checks, and changes the run's length to meet its deadline."""

    def __init__(self, plan: BudgetPlan) -> None:
        assert plan.deadline is not None
        # In seconds since the command began. Time is reserved for the final report (the verdict).
        self.deadline = plan.deadline - verdict_seconds(plan.deadline)
        self.validation_seconds = plan.validation_seconds  # as planned, until one has been timed
        self.most_steps = plan.recipe.most_steps  # more would repeat the text too often
        self._checks_left = list(CHECKED_AT)
        self._last_step = 0
        # A lap is the steps since the last check, which are timed together.
        self._lap_first_step = 0  # 0 until a lap has begun
        self._lap_began = 0.0
        self._validation_began: float | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restart the timing of steps, since training may go on from a checkpoint."""
        self._last_step = trainer.global_step
        self._lap_first_step = 0  # which means that no lap has begun

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_began = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        """Note how long a validation that has just ended took, with its sample and saves.

        That time is left out of the current lap (the timed steps between two checks of the pace).
        """
        if self._validation_began:
            self.validation_seconds = time.perf_counter() - self._validation_began
            self._lap_began += self.validation_seconds
            self._validation_began = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        """Check the run's pace, if a check is due. A lap is the timed steps between two checks."""
        step = trainer.global_step
        if step == self._last_step:  # gradients are still accumulating
            return
        self._last_step = step
        if not self._lap_first_step:  # timing begins after the first step, which is slow
            self._begin_lap(trainer)
        elif self._is_check_due(trainer):
            del self._checks_left[0]
            self._check(trainer, pl_module)

    def _is_check_due(self, trainer: Trainer) -> bool:
        """Tell whether the run has done the next fraction of its steps listed in `CHECKED_AT`.

        It also needs two timed steps since the last check, and two steps left to replan.
        """
        if not self._checks_left:
            return False
        step = trainer.global_step
        planned_steps = state_of(trainer).length.steps
        is_reached = step >= self._checks_left[0] * planned_steps
        lap_steps = step - self._lap_first_step
        steps_ahead = planned_steps - step
        return is_reached and lap_steps >= 2 and steps_ahead >= 2

    def _begin_lap(self, trainer: Trainer) -> None:
        """Start timing the steps from this one on."""
        require(trainer, StepLogger).steps.catch_up()  # wait until the device has done its steps
        self._lap_first_step = trainer.global_step
        self._lap_began = time.perf_counter()

    def _check(self, trainer: Trainer, module: Any) -> None:
        """Time the steps since the last check (a lap), and change `max_steps` to end on time."""
        step = trainer.global_step
        length = state_of(trainer).length
        lap_steps = step - self._lap_first_step
        lap_began = self._lap_began
        self._begin_lap(trainer)
        lap_ended = self._lap_began  # where the new lap begins
        step_seconds = (lap_ended - lap_began) / lap_steps

        # Count the steps that fit into the time that the remaining validations leave.
        all_validations = math.ceil(length.steps / length.validate_every)
        validations_done = (step - 1) // length.validate_every  # this step's is still to come
        validations_left = all_validations - validations_done
        seconds_left = self.deadline - stopwatch.elapsed()
        seconds_left -= validations_left * self.validation_seconds
        end_step_by_clock = step + int(seconds_left / step_seconds)
        earliest_end_step = step + 2
        wanted_steps = min(max(earliest_end_step, end_step_by_clock), self.most_steps)
        seconds_off = abs(wanted_steps - length.steps) * step_seconds
        is_off = seconds_off > TOLERATED * self.deadline
        # Each process has its own clock, so the first one decides for all.
        steps = distributed.from_first(lambda: wanted_steps if is_off else length.steps)
        if steps != length.steps and steps >= earliest_end_step:
            self._replan(trainer, module, steps)

    def _replan(self, trainer: Trainer, module: Any, steps: int) -> None:
        """Give the run this many steps: in its schedule, its Trainer and its stored settings."""
        log.info("To end on time, the run now has %s steps.", f"{steps:,}")
        state = state_of(trainer)
        state.change_length(trainer, replace(state.length, max_steps=steps))
        loop.restate_max_steps(trainer, steps)
        # The schedule lists each step at which its end has moved, with the new end. With that list
        # in the settings, the run can be repeated exactly without a clock.
        changes = {str(first_step): end for first_step, end in module.lr_schedule.changes}
        state.change_settings(trainer, {"trainer.max_steps": steps, "model.decay_changes": changes})
        # The step from which weights are averaged depends on the run's length. `WeightAverage` has
        # already run in this step, so it is told now, or this step's checkpoint would be stale.
        average = find(trainer, WeightAverage)
        if average:
            average.follow_length(trainer, trainer.global_step)
