"""The rows of the summary before training that only a run from a checkpoint has."""

import math
from typing import TYPE_CHECKING, Any

from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support import display
from steadygpt.support.display import row

if TYPE_CHECKING:
    from steadygpt.training.run import Run


def print_resumption(run: "Run", checkpoint: Checkpoint, schedule: Any) -> None:
    """Print where the run goes on from, and what has changed.

    A branch is a new run that goes on from another run's checkpoint. `schedule` is our
    learning-rate `Schedule`, or None if the user's own optimizer or scheduler replaces it.
    """
    label = "Branching" if run.start.is_branch else "Resuming"
    print(row(label, f"from step {checkpoint.step:,} of {display.short(checkpoint.path)}"))
    lines = [str(change) for change in run.start.changes]
    if schedule and checkpoint.extras["schedule"]:
        lines += _schedule_changes(schedule, checkpoint, run.state.length.steps)
    if lines:
        print(row("Changed", "\n".join(lines)))


def _schedule_changes(schedule: Any, checkpoint: Checkpoint, last_step: int) -> list[str]:
    """Say if the learning rate jumps at the resume, or if the decay does not end with the run."""
    lines = []
    stored = checkpoint.extras["schedule"]
    assert stored is not None
    stored_schedule = type(schedule)(**stored)  # as it was when the checkpoint was saved
    # `factor` gives a step's learning rate as a fraction of the peak.
    old_rate = stored_schedule.factor(checkpoint.step) * stored["peak_lr"]
    new_rate = schedule.factor(checkpoint.step) * schedule.peak_lr
    if not math.isclose(old_rate, new_rate):
        lines.append(f"the learning rate of the next step: {old_rate:.3g} -> {new_rate:.3g}")

    has_decay = schedule.decay != "constant"
    if has_decay and schedule.end != last_step:
        ending = f"the decay still ends at step {schedule.end:,}"
        if last_step > schedule.end:
            ending += f", and stays at {schedule.min_lr:g} after it"
        lines.append(ending)
        lines.append(f"to end it with the run instead, add --model.decay_steps {last_step}")
    return lines
