"""How long a run is, how large its steps are, and when it validates.

The data's epochs follow one another with no gap, and Lightning runs them all as one long epoch. The
Trainer's settings in epochs and batches are translated here. `step` counts finished steps.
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
        """Count the sequences that the whole run has read after a step of this phase."""
        steps_in_phase = step - self.first_step
        return self.windows_before + steps_in_phase * self.windows_per_step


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
        for first_step, windows_per_step in self.sizes:
            previous = phases[-1]
            if previous.first_step == first_step:  # the previous phase would have no steps
                phases.pop()
            windows_before = previous.windows_at(first_step)
            unvalidated_windows = self._windows_since_validation(previous, first_step)
            phases.append(Phase(first_step, windows_per_step, windows_before, unvalidated_windows))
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

    def _phase_of_next_step(self, step: int) -> Phase:
        """Return the phase of the step that follows `step` finished ones."""
        phases_begun = bisect_right(self.phases, step, key=lambda phase: phase.first_step)
        return self.phases[phases_begun - 1]

    def _windows_since_validation(self, phase: Phase, step: int) -> int:
        """Count the sequences read since the last validation. `phase` gives the steps' size."""
        steps_in_phase = step - phase.first_step

        # Windows from the end of the previous phase count towards this phase's first validation.
        windows_to_first_validation = self.validation_windows - phase.unvalidated_windows
        steps_to_first_validation = _steps_to_read(windows_to_first_validation, phase)
        if steps_in_phase < steps_to_first_validation:
            return phase.unvalidated_windows + steps_in_phase * phase.windows_per_step

        # After the first validation, the others follow at a fixed interval.
        interval_steps = _steps_to_read(self.validation_windows, phase)
        steps_since_validation = (steps_in_phase - steps_to_first_validation) % interval_steps
        return steps_since_validation * phase.windows_per_step

    def validates_at(self, step: int) -> bool:
        """Tell whether a validation is due once `step` steps are done."""
        # The step that has just ended decides, even if a new phase begins after it.
        phase_of_last_step = self._phase_of_next_step(max(0, step - 1))
        return self._windows_since_validation(phase_of_last_step, step) == 0

    def accumulation_after(self, step: int) -> int:
        """Count the batches that each process takes for the next step."""
        windows_in_step = self._phase_of_next_step(step).windows_per_step
        windows_at_once = self.batch_size * self.processes  # one batch in every process
        return windows_in_step // windows_at_once

    def windows_before(self, step: int) -> int:
        """Count the windows that the first `step` steps read, in all processes."""
        return self._phase_of_next_step(step).windows_at(step)

    def steps_for(self, windows: int) -> int:
        """Count the fewest steps that read so many windows (training sequences)."""
        phases_begun = [phase for phase in self.phases if phase.windows_before <= windows]
        last_phase = phases_begun[-1]
        windows_in_phase = windows - last_phase.windows_before
        steps_in_phase = math.ceil(windows_in_phase / last_phase.windows_per_step)
        return last_phase.first_step + steps_in_phase

    def epoch_after(self, step: int) -> int:
        """Return the epoch, counted from 0, in which the next step begins."""
        return self.windows_before(step) // self.windows_per_epoch

    def with_accumulation(self, step: int, accumulation: int) -> "RunLength":
        """Return a copy with that accumulation from `step` on, in place of any later change."""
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
        return best_files + 1  # for `last.ckpt`

    def as_limits(self, validates: bool) -> Limits:
        """Return the Trainer's settings with which Lightning runs all the steps as a single epoch.

        If the run never validates, the two validation settings get Lightning's defaults. Callbacks
        that go by those settings then act at the end of each epoch.
        """
        batches_per_validation = self.validate_every * self.accumulation
        return Limits(
            max_steps=self.steps,
            accumulate_grad_batches=self.accumulation,
            val_check_interval=batches_per_validation if validates else 1.0,
            check_val_every_n_epoch=None if validates else 1,
            limit_train_batches=1.0,
        )


def _steps_to_read(windows: float | Fraction, phase: Phase) -> int:
    """Count the steps of a phase that it takes to read so many windows, and at least one."""
    return max(1, math.ceil(windows / phase.windows_per_step))


def divide_step(windows: int, processes: int, largest_batch: int) -> tuple[int, int]:
    """Split a step's windows (sequences) into equal batches. Return batch size and accumulation.

    The batch size is the largest that divides a process's share, up to `largest_batch`. So 96
    windows on 2 processes, with at most 32 in a batch, give 2 batches of 24 in each process.
    """
    per_process, left_over = divmod(windows, processes)
    if left_over:
        next_multiple = windows - left_over + processes
        raise UserError(
            f"data.global_batch_size ({windows}) cannot be shared by {processes} processes. "
            f"Set it to a multiple of {processes}, like {next_multiple}."
        )
    sizes = range(1, min(per_process, largest_batch) + 1)
    batch_size = max(size for size in sizes if per_process % size == 0)
    return batch_size, per_process // batch_size


def plan_length(
    trainer: Trainer, windows: int | None, batch_size: int, windows_per_step: int | None = None
) -> RunLength:
    """Plan a run's steps from the Trainer's settings.

    Args:
        windows: The sequences in one pass over the data, or None if the loader has no length.
        batch_size: The training loader's.
        windows_per_step: A size that each step must have, over all processes. The batch size and
            the accumulation are then derived from it. Settings that count batches still go by the
            accumulation that the user stated.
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
    if overfits:  # round down to whole batches, so that every epoch has the same batches
        windows_per_epoch -= windows_per_epoch % batch_size
    if windows_per_epoch < 1:
        # Lightning copies `overfit_batches` into `limit_train_batches`, so one value serves both.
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
    """Count an epoch's windows (sequences): the data's, up to the user's `limit_train_batches`."""
    limit = stated.limit_train_batches
    if isinstance(limit, int):  # a number of batches
        # The user counted batches of the stated size, however a step is divided now.
        # Such a batch is one step's windows, divided by the stated accumulation.
        limit_in_windows = limit * windows_per_step // stated.accumulate_grad_batches
        return min(windows_in_data, limit_in_windows) if windows_in_data else limit_in_windows
    if windows_in_data is not None:  # the limit is a share of the data
        return int(windows_in_data * limit)
    # The data has no length, and the share 1.0 sets no limit. So the whole run is one epoch.
    if stated.max_steps > 0 and limit == 1:
        return stated.max_steps * windows_per_step
    raise UserError(
        "The training loader has no length, so its epochs cannot be counted. "
        "Set trainer.max_steps, and give any trainer.limit_train_batches as a whole number."
    )


def _run_limits(
    trainer: Trainer, stated: Limits, windows_per_epoch: int
) -> tuple[int | None, int | None]:
    """Return `max_steps`, and `max_epochs` counted in sequences. Refuse an endless or empty run.

    Lightning marks an unset limit with -1, which becomes None here.
    """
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
    """Count the training sequences that are read from one validation to the next."""
    interval = stated.val_check_interval
    every_n_epochs = stated.check_val_every_n_epoch or 1
    # To Lightning the float 1.0 is one epoch, and the integer 1 is one batch.
    is_whole_epoch = isinstance(interval, float) and interval == 1
    if every_n_epochs > 1 and not is_whole_epoch:
        raise UserError(
            "trainer.check_val_every_n_epoch and trainer.val_check_interval both say when to "
            "validate. Set one of them to null."
        )
    if isinstance(interval, int):  # a number of batches
        steps_per_validation = Fraction(interval, stated.accumulate_grad_batches)
        return steps_per_validation * windows_per_step
    epochs_per_validation = interval * every_n_epochs  # a float is a share of an epoch
    return epochs_per_validation * windows_per_epoch


def _refuse_what_cannot_apply(trainer: Trainer, stated: Limits) -> None:
    """Refuse Trainer settings that are out of range, or unsupported in a run of planned steps."""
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
