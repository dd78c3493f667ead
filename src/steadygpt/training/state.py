"""What the callbacks of a run share: where it is kept, what it resumes, and its plan."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.training.devices.fast_paths import FastPaths
from steadygpt.training.resume import stretching
from steadygpt.training.resume.length import RunLength

if TYPE_CHECKING:
    from steadygpt.runs.extras import Extras
    from steadygpt.training.resume.streams import Stream


@dataclass
class RunState:
    """The state of one Trainer's run. A callback gets it from `state_of`."""

    # Where the run is kept, and what the command line began it with
    folder: RunFolder | None = None
    settings: dict[str, Any] | None = None  # as `config.yaml` has them
    request: dict[str, Any] = field(default_factory=dict)  # by which `--auto_resume` knows the run

    # The checkpoint that this fit goes on from
    # `resumed` is our own entries in it, and is empty for a new run.
    resumed: "Extras" = field(default_factory=dict)  # type: ignore[assignment]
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
        """The run's planned length. Asking for it raises if the run has not been planned."""
        if self.planned is None:
            raise UserError(
                "A callback needs steadygpt's plan of the run. Return "
                "super().configure_callbacks() with your own, or build the Trainer with "
                "steadygpt.guarantees."
            )
        return self.planned

    def tokens_per_step(self, step: int) -> int:
        """Return the mean tokens per step over the first `step` steps, whose sizes may differ."""
        steps = max(1, step)  # before any step is done, the first step's size serves
        sequences_read = self.length.windows_before(steps)
        return round(sequences_read * self.tokens_per_window / steps)

    def sizes_until(self, step: int) -> dict[str, Any]:
        """Return the entries of `run.json` that say how large the steps have been so far."""
        # The first phase counts even at step 0.
        begun_phases = [phase for phase in self.length.phases if phase.first_step < max(1, step)]
        step_sizes = [[phase.first_step, phase.windows_per_step] for phase in begun_phases]
        return {"tokens_per_step": self.tokens_per_step(step), "step_sizes": step_sizes}

    def first_plain_step(self, trainer: Trainer) -> int:
        """Return the first step that trains without augmentation, or 0 if there is none at all."""
        augmented_share = self.stream.augmented_share if self.stream else 0
        if not augmented_share:
            return 0
        # Measure the share along the learning-rate schedule, whose original length is `horizon`.
        schedule = getattr(trainer.lightning_module, "lr_schedule", None)
        if schedule:
            is_stretched = bool(schedule.changes)
            if is_stretched or schedule.end <= self.length.steps:
                return stretching.first_step_past(
                    augmented_share, schedule.horizon, schedule.changes
                )
        # There is no schedule, or the run stops before its end. Measure along the run itself.
        return math.ceil(augmented_share * self.length.steps)

    def change_length(self, trainer: Trainer, length: RunLength) -> None:
        """Give the run another length while it trains.

        If the learning rate's decay was to end at the old last step, it is stretched or squeezed to
        end at the new last step.
        """
        old_steps = self.length.steps
        self.planned = length
        module = trainer.lightning_module
        schedule = getattr(module, "lr_schedule", None)
        if length.steps == old_steps or not schedule:
            return
        decay_ended_with_run = schedule.end == old_steps
        if not decay_ended_with_run:
            return
        # A run that has gone back to an earlier checkpoint forgets the changes after that step.
        step = trainer.global_step
        changes = {first_step: end for first_step, end in schedule.changes if first_step < step}
        # From this step on, the decay heads for the new end. The setting keeps that for a resume.
        changes[step] = length.steps
        module.hparams["decay_changes"] = changes
        schedule.changes = tuple(changes.items())

    def change_settings(self, trainer: Trainer, changed: dict[str, Any]) -> None:
        """Store settings that change in mid-run, so that the run repeats and resumes as it went.

        `changed` has the new values by dotted keys, like `trainer.max_steps`.
        """
        if not (self.settings and self.folder):  # then the run has no `config.yaml`
            return
        for key, value in changed.items():
            group, _, name = key.partition(".")
            self.settings[group][name] = value
        if trainer.is_global_zero:
            self.folder.write_config(self.settings)


_states: WeakKeyDictionary[Trainer, RunState] = WeakKeyDictionary()


def state_of(trainer: Trainer) -> RunState:
    """Return the state of this Trainer's run, which is empty when first asked for."""
    if trainer not in _states:
        _states[trainer] = RunState()
    return _states[trainer]


def planned_steps(trainer: Trainer) -> tuple[int, int]:
    """Return the run's length in steps and the length that it began with, for the schedule."""
    state = state_of(trainer)
    if state.planned:
        return state.planned.steps, state.horizon
    steps = int(trainer.estimated_stepping_batches)
    return steps, steps
