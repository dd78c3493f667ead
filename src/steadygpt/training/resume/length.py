"""How long a run is, how large its steps are, and when it validates.

The data's epochs follow one another with no gap. The Trainer's settings that speak of epochs and
batches are translated here. A window is one row of a batch, and `step` counts finished steps.

Lightning runs the whole plan as one long epoch. A stated value is the one that the user gave.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from lightning.pytorch import Trainer

from steadygpt.errors import UserError, require_at_least
from steadygpt.training.loop import Limits, stated_epochs, stated_limits


class Phase(NamedTuple):
    """Consecutive steps of one size. A run has one, unless a callback changes the accumulation."""

    first_step: int  # the number of steps before it
    windows_per_step: int
    windows_before: int
    unvalidated_windows: int  # between the last validation and its start

    def windows_at(self, step: int) -> int:
        """Count the windows that the whole run has read after a step of this phase."""
        return self.windows_before + (step - self.first_step) * self.windows_per_step


@dataclass(frozen=True)
class RunLength:
    """The plan of a run's steps, which converts between steps, windows and epochs."""

    max_steps: int | None
    max_windows: int | None  # from `max_epochs`
    validation_windows: float | Fraction  # between two validations, before rounding up to a step
    windows_per_epoch: int
    batch_size: int  # as the settings state it, each process takes `accumulation` of these a step
    accumulation: int
    processes: int
    # Each change that a callback makes to a step's size: its first step, and the windows in a step.
    sizes: tuple[tuple[int, int], ...] = ()

    @property
    def windows_per_step(self) -> int:
        return self.accumulation * self.batch_size * self.processes

    @property
    def validate_every(self) -> int:
        """The steps from one validation to the next, in the first phase."""
        return _steps_to_read(self.validation_windows, self.phases[0])

    @cached_property
    def phases(self) -> list[Phase]:
        """The run's phases in order: the stated size of a step, and one for each change of it."""
        phases = [Phase(0, self.windows_per_step, windows_before=0, unvalidated_windows=0)]
        for step, windows_per_step in self.sizes:
            previous = phases[-1]
            if previous.first_step == step:  # it is replaced before it has had a step
                phases.pop()
            unvalidated = self._windows_since_validation(previous, step)
            phases.append(Phase(step, windows_per_step, previous.windows_at(step), unvalidated))
        return phases

    @cached_property
    def steps(self) -> int:
        """The run's steps, up to whichever of its two limits comes first."""
        limits = []
        if self.max_steps is not None:
            limits.append(self.max_steps)
        if self.max_windows is not None:
            limits.append(self.steps_for(self.max_windows))
        return min(limits)

    @property
    def epochs(self) -> float:
        return self.windows_before(self.steps) / self.windows_per_epoch

    def _phase_after(self, step: int) -> Phase:
        """Return the phase of the step that follows `step` finished ones."""
        phases_begun = bisect_right(self.phases, step, key=lambda phase: phase.first_step)
        return self.phases[phases_begun - 1]

    def _windows_since_validation(self, phase: Phase, step: int) -> int:
        """Count the windows that have been read since the last validation, at a step of `phase`."""
        steps_in_phase = step - phase.first_step

        # The phase's first validation comes early, by the windows that the phase before left over.
        steps_to_first = _steps_to_read(self.validation_windows - phase.unvalidated_windows, phase)
        if steps_in_phase < steps_to_first:
            return phase.unvalidated_windows + steps_in_phase * phase.windows_per_step

        # From there on they come at an even interval.
        interval_steps = _steps_to_read(self.validation_windows, phase)
        steps_since = (steps_in_phase - steps_to_first) % interval_steps
        return steps_since * phase.windows_per_step

    def validates_at(self, step: int) -> bool:
        """Tell whether a validation is due once `step` steps are done."""
        # The step that has just ended decides, even if a new phase begins after it.
        phase_of_last_step = self._phase_after(max(0, step - 1))
        return self._windows_since_validation(phase_of_last_step, step) == 0

    def accumulation_after(self, step: int) -> int:
        """Count the batches that each process takes for the next step."""
        return self._phase_after(step).windows_per_step // (self.batch_size * self.processes)

    def windows_before(self, step: int) -> int:
        """Count the windows that the first `step` steps read, in all processes."""
        return self._phase_after(step).windows_at(step)

    def steps_for(self, windows: int) -> int:
        """Count the fewest steps that read so many windows."""
        phases_begun = [phase for phase in self.phases if phase.windows_before <= windows]
        last = phases_begun[-1]
        return last.first_step + math.ceil((windows - last.windows_before) / last.windows_per_step)

    def epoch_after(self, step: int) -> int:
        """Return the epoch, counted from 0, in which the next step begins."""
        return self.windows_before(step) // self.windows_per_epoch

    def with_accumulation(self, step: int, accumulation: int) -> "RunLength":
        """Return a plan with that accumulation from `step` on, in place of any later change."""
        earlier_sizes = tuple((start, windows) for start, windows in self.sizes if start < step)
        unchanged = replace(self, sizes=earlier_sizes)
        if unchanged.accumulation_after(step) == accumulation:
            return unchanged  # that accumulation holds already, so no new phase is needed
        windows_per_step = accumulation * self.batch_size * self.processes
        return replace(self, sizes=(*earlier_sizes, (step, windows_per_step)))

    def checkpoint_files(self, top_k: int) -> int:
        """Count the most checkpoints that the run keeps at once: the best ones, and the last."""
        validations = math.ceil(self.steps / self.validate_every)
        keeps_all = top_k < 0
        best_files = validations if keeps_all else min(top_k, validations)
        return best_files + 1

    def as_limits(self, validates: bool) -> Limits:
        """Return the Trainer's settings for running this plan as one long epoch.

        A run with no validation gets Lightning's defaults, so that its callbacks act at the ends
        of epochs.
        """
        return Limits(
            max_steps=self.steps,
            accumulate_grad_batches=self.accumulation,
            val_check_interval=self.validate_every * self.accumulation if validates else 1.0,
            check_val_every_n_epoch=None if validates else 1,
            limit_train_batches=1.0,
        )


def _steps_to_read(windows: float | Fraction, phase: Phase) -> int:
    """Count the steps of a phase that it takes to read so many windows, and at least one."""
    return max(1, math.ceil(windows / phase.windows_per_step))


def divide_step(windows: int, processes: int, largest_batch: int) -> tuple[int, int]:
    """Divide a step's windows evenly, and return the largest batch size and its accumulation.

    The step is shared by the processes, and each share is cut into equal batches of at most
    `largest_batch`.
    """
    per_process, left_over = divmod(windows, processes)
    if left_over:
        raise UserError(
            f"data.global_batch_size ({windows}) cannot be shared by {processes} processes. "
            f"Set it to a multiple of {processes}, like {windows - left_over + processes}."
        )
    sizes = range(1, min(per_process, largest_batch) + 1)
    batch_size = max(size for size in sizes if per_process % size == 0)
    return batch_size, per_process // batch_size


def plan_length(
    trainer: Trainer, windows: int | None, batch_size: int, windows_per_step: int | None = None
) -> RunLength:
    """Plan a run's steps from the Trainer's settings.

    Args:
        windows: The windows in one pass over the data, or None if the loader has no length.
        batch_size: The training loader's.
        windows_per_step: A size that each step must have, over all processes. The batch size and
            the accumulation are then derived from it. Settings that count batches still go by the
            stated accumulation.
    """
    stated = stated_limits(trainer)
    _refuse_what_cannot_apply(trainer, stated)

    # A step's size, and how it is divided into batches.
    accumulation = stated.accumulate_grad_batches
    stated_windows_per_step = batch_size * trainer.world_size * accumulation
    if windows_per_step is None:
        windows_per_step = stated_windows_per_step
    elif windows_per_step != stated_windows_per_step:
        batch_size, accumulation = divide_step(windows_per_step, trainer.world_size, batch_size)

    # An epoch's size.
    windows_per_epoch = _windows_per_epoch(stated, windows, windows_per_step)
    overfits = trainer.overfit_batches  # type: ignore[attr-defined]
    if overfits:  # whole batches, so that each comes back as it was
        windows_per_epoch -= windows_per_epoch % batch_size
    if windows_per_epoch < 1:
        name = "overfit_batches" if overfits else "limit_train_batches"
        raise UserError(f"trainer.{name} ({stated.limit_train_batches}) leaves no batch. Raise it.")

    max_steps, max_windows = _run_limits(trainer, stated, windows_per_epoch)
    return RunLength(
        max_steps=max_steps,
        max_windows=max_windows,
        validation_windows=_validation_windows(stated, windows_per_epoch, windows_per_step),
        windows_per_epoch=windows_per_epoch,
        batch_size=batch_size,
        accumulation=accumulation,
        processes=trainer.world_size,
    )


def _windows_per_epoch(stated: Limits, windows_in_data: int | None, windows_per_step: int) -> int:
    """Count an epoch's windows: the data's, as far as `limit_train_batches` allows."""
    limit = stated.limit_train_batches
    if isinstance(limit, int):  # a number of batches
        # The user counted batches of the stated size, however a step is divided now.
        allowed = limit * windows_per_step // stated.accumulate_grad_batches
        return min(windows_in_data, allowed) if windows_in_data else allowed
    if windows_in_data is not None:  # the limit is a share of the data
        return int(windows_in_data * limit)
    if stated.max_steps > 0 and limit == 1:  # the data has no end, so the whole run is one epoch
        return stated.max_steps * windows_per_step
    raise UserError(
        "The training loader has no length, so its epochs cannot be counted. "
        "Set trainer.max_steps, and give any trainer.limit_train_batches as a whole number."
    )


def _run_limits(
    trainer: Trainer, stated: Limits, windows_per_epoch: int
) -> tuple[int | None, int | None]:
    """Return the most steps and the most windows. None is no limit, for which Lightning has -1."""
    max_steps = stated.max_steps if stated.max_steps >= 0 else None
    max_epochs = stated_epochs(trainer)
    max_windows = None
    if max_epochs is not None and max_epochs >= 0:
        max_windows = max_epochs * windows_per_epoch

    is_endless = max_steps is None and max_windows is None
    is_empty = max_steps == 0 or max_windows == 0
    if is_endless or is_empty:
        raise UserError(
            "The schedule needs the run's length. "
            "Set trainer.max_steps or trainer.max_epochs to 1 or more."
        )
    return max_steps, max_windows


def _validation_windows(
    stated: Limits, windows_per_epoch: int, windows_per_step: int
) -> float | Fraction:
    """Count the windows from one validation to the next."""
    interval = stated.val_check_interval
    every_n_epochs = stated.check_val_every_n_epoch or 1
    is_whole_epoch = isinstance(interval, float) and interval == 1
    if every_n_epochs > 1 and not is_whole_epoch:
        raise UserError(
            "trainer.check_val_every_n_epoch and trainer.val_check_interval both say when to "
            "validate. Set one of them to null."
        )
    if isinstance(interval, int):  # a number of batches, where a float is a share of an epoch
        return Fraction(interval * windows_per_step, stated.accumulate_grad_batches)
    return interval * every_n_epochs * windows_per_epoch


def _refuse_what_cannot_apply(trainer: Trainer, stated: Limits) -> None:
    """Refuse the Trainer's settings that are out of range, or that one long epoch cannot keep."""
    require_at_least(
        1,
        "trainer.",
        accumulate_grad_batches=stated.accumulate_grad_batches,
        check_val_every_n_epoch=stated.check_val_every_n_epoch,
    )
    if not isinstance(stated.val_check_interval, int | float):
        raise UserError(
            "Validating by the clock would make a run unrepeatable. "
            "Give trainer.val_check_interval in batches, or as a fraction of an epoch."
        )
    remedies = {
        "min_steps": "To stop later, raise early_stopping.patience.",
        "min_epochs": "To stop later, raise early_stopping.patience.",
        "reload_dataloaders_every_n_epochs": "The order changes with each epoch already.",
    }
    for name, remedy in remedies.items():
        if getattr(trainer, name):
            raise UserError(f"trainer.{name} is not supported, so leave it out. {remedy}")
