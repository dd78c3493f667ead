"""What the callbacks of a run share: where it is kept, what it resumes, and its plan."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from steadygpt.errors import UserError
from steadygpt.runs.extras import Extras
from steadygpt.runs.folder import RunFolder
from steadygpt.training.devices.fast_paths import FastPaths
from steadygpt.training.resume import stretching
from steadygpt.training.resume.length import RunLength

if TYPE_CHECKING:
    from steadygpt.training.resume.streams import Stream


@dataclass
class RunState:
    # Where the run is kept, and what the command line began it with
    folder: RunFolder | None = None
    settings: dict[str, Any] | None = None  # as `config.yaml` has them
    request: dict[str, Any] = field(default_factory=dict)  # by which `--auto_resume` knows the run

    # The checkpoint that this fit goes on from
    resumed: Extras = field(default_factory=Extras)
    resumed_step: int = 0
    changed: set[str] = field(default_factory=set)  # the last names of the settings changed since

    # The plan
    planned: RunLength | None = None
    horizon: int = 0  # the length that the run began with
    stream: "Stream | None" = None
    tokens_per_window: float = 1.0
    fast_paths: FastPaths | None = None

    @property
    def length(self) -> RunLength:
        if self.planned is None:
            raise UserError(
                "A callback needs steadygpt's plan of the run. Return "
                "super().configure_callbacks() with your own, or build the Trainer with "
                "steadygpt.guarantees."
            )
        return self.planned

    def tokens_per_step(self, step: int) -> int:
        """The mean over that many steps."""
        steps = max(1, step)
        return round(self.length.windows_before(steps) * self.tokens_per_window / steps)

    def sizes_until(self, step: int) -> dict[str, Any]:
        """For `run.json`. `step_sizes` has each size in sequences, after so many steps."""
        stretches = [each for each in self.length.stretches if each.first_step < max(1, step)]
        sizes = [[each.first_step, each.windows_per_step] for each in stretches]
        return {"tokens_per_step": self.tokens_per_step(step), "step_sizes": sizes}

    def first_plain_step(self, trainer: Trainer) -> int:
        """Where augmentation ends. A stretched schedule moves that, unless it is already past."""
        if not (self.stream and self.stream.augmented_share):
            return 0
        schedule = getattr(trainer.lightning_module, "lr_schedule", None)
        if schedule and (schedule.changes or schedule.end <= self.length.steps):
            return stretching.first_step_past(
                self.stream.augmented_share, schedule.horizon, schedule.changes
            )
        return math.ceil(self.stream.augmented_share * self.length.steps)

    def change_length(self, trainer: Trainer, length: RunLength) -> None:
        """In mid-run. A decay that was to end with the run is stretched, so that it still does."""
        before, self.planned, module = self.length, length, trainer.lightning_module
        schedule = getattr(module, "lr_schedule", None)
        if length.steps == before.steps or not schedule or schedule.end != before.steps:
            return
        # Recovery may have gone back before some changes, and those no longer happen.
        changes = {first: end for first, end in schedule.changes if first < trainer.global_step}
        changes[trainer.global_step] = length.steps
        module.hparams["decay_changes"], schedule.changes = changes, tuple(changes.items())

    def change_settings(self, trainer: Trainer, changed: dict[str, Any]) -> None:
        """In mid-run, so that the run repeats and resumes as it went."""
        if self.settings and self.folder:
            for key, value in changed.items():
                group, _, name = key.partition(".")
                self.settings[group][name] = value
            if trainer.is_global_zero:
                self.folder.write_config(self.settings)


_states: WeakKeyDictionary[Trainer, RunState] = WeakKeyDictionary()


def state_of(trainer: Trainer) -> RunState:
    if trainer not in _states:
        _states[trainer] = RunState()
    return _states[trainer]


def planned_steps(trainer: Trainer) -> tuple[int, int]:
    """Return the run's length, and the length that it began with."""
    state = state_of(trainer)
    if state.planned:
        return state.planned.steps, state.horizon
    steps = int(trainer.estimated_stepping_batches)
    return steps, steps
