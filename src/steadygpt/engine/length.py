"""How long a run is and when it validates, in optimizer steps.

The data's epochs follow one another with no gap. The Trainer's settings that speak of epochs and
batches are translated here.
"""

import math
from dataclasses import dataclass

from lightning.pytorch import Trainer

from steadygpt.engine.loop import Limits, stated_limits
from steadygpt.errors import UserError, require_at_least


@dataclass(frozen=True)
class RunLength:
    steps: int
    validate_every: int
    windows_per_step: int
    windows_per_epoch: int
    batch_size: int  # each process takes a step's share in `accumulation` batches of this size
    accumulation: int

    @property
    def epochs(self) -> float:
        return self.steps * self.windows_per_step / self.windows_per_epoch

    def epoch_after(self, step: int) -> int:
        """The epoch, from 0, in which the next step begins."""
        return step * self.windows_per_step // self.windows_per_epoch

    def checkpoint_files(self, top_k: int) -> int:
        """The most that the run keeps at once."""
        validations = math.ceil(self.steps / self.validate_every)
        return 1 + (validations if top_k < 0 else min(top_k, validations))

    def as_limits(self, validates: bool) -> Limits:
        """For one long epoch. With no validation, Lightning's callbacks act at epochs' ends."""
        if not validates:
            return Limits(self.steps, self.accumulation, 1.0, 1, 1.0)
        return Limits(
            self.steps, self.accumulation, self.validate_every * self.accumulation, None, 1.0
        )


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

    def steps_in(epochs: float) -> int:
        return math.ceil(epochs * per_epoch / windows_per_step)

    limits = [stated.max_steps] if stated.max_steps >= 0 else []
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        limits.append(steps_in(trainer.max_epochs))
    if not limits or min(limits) < 1:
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
    if isinstance(interval, int):  # batches, rounded up: a checkpoint needs a whole step
        validate_every = math.ceil(interval / accumulation)
    else:
        validate_every = steps_in(interval * every_n_epochs)
    return RunLength(min(limits), max(1, validate_every), windows_per_step, per_epoch, *division)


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
