"""What the callbacks of a run share. None of them knows another."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torch import Tensor

from steadygpt.data.bpe_dropout import SHARE_OF_RUN
from steadygpt.engine.fast_paths import FastPaths
from steadygpt.engine.length import RunLength
from steadygpt.engine.step_log import StepLog
from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Extras
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import Event, Launch

if TYPE_CHECKING:
    from steadygpt.engine.streams import Stream


@dataclass
class RunState:
    # Where the run is kept, and what the command line began it with
    folder: RunFolder | None = None
    settings: dict[str, Any] | None = None  # as `config.yaml` has them
    overridden: dict[str, Any] = field(default_factory=dict)  # of `trainer.*`, by `fit.py`
    request: dict[str, Any] = field(default_factory=dict)  # by which `--auto_resume` knows the run
    changed: set[str] = field(default_factory=set)  # settings' last names, since the checkpoint
    resumed: Extras = field(default_factory=Extras)  # of the checkpoint that this fit goes on from
    resumed_step: int = 0
    branch_of: dict[str, Any] | None = None  # until the parent's checkpoint has been loaded

    # The plan
    planned: RunLength | None = None
    stream: "Stream | None" = None
    is_planned_ahead: bool = False  # by the command, for the coming `trainer.fit`
    horizon: int = 0  # the length that the run began with
    tuned: dict[str, Any] = field(default_factory=dict)  # what finders have set
    fingerprint: str | None = None  # of a dataset of the user's own
    fast_paths: FastPaths | None = None

    # The current step
    accumulation: int | None = None  # fixed as it begins
    loss_weight: float = 1.0  # of the current batch
    passed_over: int = 0  # the windows that recovery has left out
    tokens_per_window: float = 1.0
    step_log: StepLog = field(default_factory=StepLog)

    # Validation
    takes_logged_loss: bool = False  # inside a batch whose `val_loss` is weighted by its tokens
    logged_loss: Tensor | None = None
    scores: dict[str, float] = field(default_factory=dict)  # of the latest validation
    scored_step: int = -1
    best: dict[str, float] = field(default_factory=dict)  # the best one's step and scores
    initial: dict[str, float] = field(default_factory=dict)  # a fine-tune's score before it began
    monitor: str = "val_loss"
    sign: int = 1  # so that the lowest product is best

    # Checkpoints and records
    best_checkpoint: str | None = None
    best_have_weights_only: bool = False
    just_saved: str | None = None  # at this validation, with all that a resume needs
    last_path: Path | None = None
    last_saved: tuple[int, int] | None = None  # the step and the epoch
    last_saved_at: float = field(default_factory=time.monotonic)
    events: list[Event] = field(default_factory=list)  # what recovery has done
    launches: list[Launch] = field(default_factory=list)  # the last is this one
    record: dict[str, Any] = field(default_factory=dict)  # the part of `run.json` that changes

    @property
    def length(self) -> RunLength:
        if self.planned is None:
            raise UserError(
                "A callback needs steadygpt's plan of the run. Return "
                "super().configure_callbacks() with your own, or build the Trainer with "
                "steadygpt.guarantees."
            )
        return self.planned

    def scores_of(self, step: int) -> dict[str, float]:
        return self.scores if self.scored_step == step else {}

    def tokens_per_step(self, step: int) -> int:
        """The mean over that many steps."""
        steps = max(1, step)
        return round(self.length.windows_before(steps) * self.tokens_per_window / steps)

    def sizes_until(self, step: int) -> dict[str, Any]:
        """For `run.json`. `step_sizes` has each size in sequences, after so many steps."""
        stretches = [each for each in self.length.stretches if each.first_step < max(1, step)]
        sizes = [[each.first_step, each.windows_per_step] for each in stretches]
        return {"tokens_per_step": self.tokens_per_step(step), "step_sizes": sizes}

    def begins_step(self, trainer: Trainer, batch_idx: int) -> bool:
        """At a batch's start: no gradient is half gathered, and any due validation is done."""
        return batch_idx % (self.accumulation or trainer.accumulate_grad_batches) == 0

    def first_plain_step(self, trainer: Trainer) -> int:
        """Where BPE dropout ends. A stretched schedule moves that, unless it is already past."""
        if not (self.stream and self.stream.has_bpe_dropout):
            return 0
        schedule = getattr(trainer.lightning_module, "lr_schedule", None)
        if schedule and (schedule.changes or schedule.end <= self.length.steps):
            return schedule.step_at(SHARE_OF_RUN)
        return math.ceil(SHARE_OF_RUN * self.length.steps)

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


def state_of(trainer: Trainer) -> RunState:
    if "run_state" not in vars(trainer):
        vars(trainer)["run_state"] = RunState()
    return vars(trainer)["run_state"]
