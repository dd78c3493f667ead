"""How long a run is, how large its steps are, and when it validates.

The data's epochs follow one another with no gap. The Trainer's settings that speak of epochs and
batches are translated here. A window is one row of a batch.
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


class Stretch(NamedTuple):
    """Consecutive steps of one size."""

    first_step: int  # the number of steps before it
    windows_per_step: int
    windows_before: int
    unvalidated: int  # the windows between the last validation and its start


@dataclass(frozen=True)
class RunLength:
    max_steps: int | None
    max_windows: int | None  # from `max_epochs`
    validation_windows: float | Fraction  # between two validations, before rounding up to a step
    windows_per_epoch: int
    batch_size: int  # as the settings state it, each process takes `accumulation` of these a step
    accumulation: int
    processes: int
    sizes: tuple[tuple[int, int], ...] = ()  # where a callback changes that: a step and its windows

    @property
    def windows_per_step(self) -> int:
        return self.accumulation * self.batch_size * self.processes

    @property
    def validate_every(self) -> int:
        """In steps of the first size."""
        return max(1, math.ceil(self.validation_windows / self.stretches[0].windows_per_step))

    @cached_property
    def stretches(self) -> list[Stretch]:
        found = [Stretch(0, self.windows_per_step, 0, 0)]
        for step, windows in self.sizes:
            last = found.pop() if found[-1].first_step == step else found[-1]
            before = last.windows_before + (step - last.first_step) * last.windows_per_step
            found.append(Stretch(step, windows, before, self._unvalidated(last, step)))
        return found

    @cached_property
    def steps(self) -> int:
        limits = self.max_steps, self.max_windows and self.steps_for(self.max_windows)
        return min(limit for limit in limits if limit is not None)

    @property
    def epochs(self) -> float:
        return self.windows_before(self.steps) / self.windows_per_epoch

    def _stretch_of(self, step: int) -> Stretch:
        return self.stretches[bisect_right(self.stretches, step, key=lambda s: s.first_step) - 1]

    def _unvalidated(self, stretch: Stretch, step: int) -> int:
        """The windows since the last validation, once `step` steps are done."""
        size, taken = stretch.windows_per_step, step - stretch.first_step
        first = max(1, math.ceil((self.validation_windows - stretch.unvalidated) / size))
        if taken < first:
            return stretch.unvalidated + taken * size
        return (taken - first) % max(1, math.ceil(self.validation_windows / size)) * size

    def validates_at(self, step: int) -> bool:
        """Whether a validation is due once `step` steps are done."""
        return self._unvalidated(self._stretch_of(max(0, step - 1)), step) == 0

    def accumulation_after(self, step: int) -> int:
        return self._stretch_of(step).windows_per_step // (self.batch_size * self.processes)

    def windows_before(self, step: int) -> int:
        stretch = self._stretch_of(step)
        return stretch.windows_before + (step - stretch.first_step) * stretch.windows_per_step

    def steps_for(self, windows: int) -> int:
        """The fewest that read so many."""
        stretch = [each for each in self.stretches if each.windows_before <= windows][-1]
        rest = windows - stretch.windows_before
        return stretch.first_step + math.ceil(rest / stretch.windows_per_step)

    def epoch_after(self, step: int) -> int:
        """The epoch, from 0, in which the next step begins."""
        return self.windows_before(step) // self.windows_per_epoch

    def with_accumulation(self, step: int, accumulation: int) -> "RunLength":
        """From that step on."""
        earlier = replace(self, sizes=tuple(each for each in self.sizes if each[0] < step))
        if earlier.accumulation_after(step) == accumulation:
            return earlier
        change = step, accumulation * self.batch_size * self.processes
        return replace(self, sizes=(*earlier.sizes, change))

    def checkpoint_files(self, top_k: int) -> int:
        """The most that the run keeps at once."""
        validations = math.ceil(self.steps / self.validate_every)
        return 1 + (validations if top_k < 0 else min(top_k, validations))

    def as_limits(self, validates: bool) -> Limits:
        """For one long epoch. With no validation, Lightning's callbacks act at epochs' ends."""
        if not validates:
            return Limits(self.steps, self.accumulation, 1.0, 1, 1.0)
        interval = self.validate_every * self.accumulation
        return Limits(self.steps, self.accumulation, interval, None, 1.0)


def divide_step(windows: int, processes: int, largest_batch: int) -> tuple[int, int]:
    """The largest batch that divides a process's share of a step, and how many of them it takes."""
    share, rest = divmod(windows, processes)
    if rest:
        raise UserError(
            f"data.global_batch_size ({windows}) cannot be shared by {processes} processes. "
            f"Set it to a multiple of {processes}, like {windows - rest + processes}."
        )
    size = max(n for n in range(1, min(share, largest_batch) + 1) if share % n == 0)
    return size, share // size


def plan_length(
    trainer: Trainer, windows: int | None, batch_size: int, windows_per_step: int | None = None
) -> RunLength:
    """`windows` is an epoch's, or None for a stream of unknown length.

    Settings that count batches go by the stated accumulation, and not by a derived one.
    """
    stated = stated_limits(trainer)
    _refuse_what_cannot_apply(trainer, stated)
    accumulation = stated.accumulate_grad_batches
    division = batch_size, accumulation
    if windows_per_step is None:
        windows_per_step = batch_size * trainer.world_size * accumulation
    elif windows_per_step != batch_size * trainer.world_size * accumulation:
        division = divide_step(windows_per_step, trainer.world_size, batch_size)

    limit = stated.limit_train_batches
    if isinstance(limit, int):
        limited = limit * windows_per_step // accumulation
        per_epoch = min(windows or limited, limited)
    elif windows is not None:
        per_epoch = int(windows * limit)
    elif stated.max_steps > 0 and limit == 1:
        per_epoch = stated.max_steps * windows_per_step  # the whole run is one epoch
    else:
        raise UserError(
            "The training loader has no length, so its epochs cannot be counted. "
            "Set trainer.max_steps, and give any trainer.limit_train_batches as a whole number."
        )
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        per_epoch -= per_epoch % division[0]  # whole batches, so that each comes back as it was
    if per_epoch < 1:
        name = "overfit_batches" if trainer.overfit_batches else "limit_train_batches"  # type: ignore[attr-defined]
        raise UserError(f"trainer.{name} ({limit}) leaves no batch. Raise it.")

    max_steps = stated.max_steps if stated.max_steps >= 0 else None
    epochs = stated_epochs(trainer)
    max_windows = epochs * per_epoch if epochs is not None and epochs >= 0 else None
    if max_steps is max_windows is None or 0 in (max_steps, max_windows):
        raise UserError(
            "The schedule needs the run's length. "
            "Set trainer.max_steps or trainer.max_epochs to 1 or more."
        )

    interval, every_n_epochs = stated.val_check_interval, stated.check_val_every_n_epoch or 1
    if every_n_epochs > 1 and not (isinstance(interval, float) and interval == 1):
        raise UserError(
            "trainer.check_val_every_n_epoch and trainer.val_check_interval both say when to "
            "validate. Set one of them to null."
        )
    between: float | Fraction = interval * every_n_epochs * per_epoch
    if isinstance(interval, int):  # micro-batches
        between = Fraction(interval * windows_per_step, accumulation)
    return RunLength(max_steps, max_windows, between, per_epoch, *division, trainer.world_size)


def _refuse_what_cannot_apply(trainer: Trainer, stated: Limits) -> None:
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
    for name, remedy in (
        ("min_steps", "To stop later, raise early_stopping.patience."),
        ("min_epochs", "To stop later, raise early_stopping.patience."),
        ("reload_dataloaders_every_n_epochs", "The order changes with each epoch already."),
    ):
        if getattr(trainer, name):
            raise UserError(f"trainer.{name} is not supported, so leave it out. {remedy}")
