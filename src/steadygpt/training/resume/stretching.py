"""Stretching the rest of a schedule when a run's length changes on the way, so that no rate jumps.

A callback may do that to end on time, and so does a change of the steps' size under `max_epochs`.

The horizon is the step at which the decay was first planned to end.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

# For each change in turn: the step from which it holds, and the step at which the decay then ends.
Changes = tuple[tuple[int, int], ...]


def changes_from(decay_changes: Mapping[Any, int] | None) -> Changes:
    """Read `model.decay_changes`, whose keys are text once they have been through JSON."""
    return tuple(sorted((int(step), end) for step, end in (decay_changes or {}).items()))


def as_first_planned(step: int, horizon: int, changes: Changes) -> float:
    """Convert a real step to the matching step of the schedule as it was first planned.

    The learning rate is looked up at the result. Say that the decay was to end at step 100 (the
    `horizon`), and at step 50 its end moved to 150. That is `changes=((50, 150),)`, and real step
    100 is then planned step 75.
    """
    # The latest change so far, as a real step and as a planned step.
    real_at_change = 0
    planned_at_change = 0.0
    planned_per_real_step = 1.0
    for change_step, new_end in changes:
        if change_step < step:
            planned_at_change += (change_step - real_at_change) * planned_per_real_step
            real_at_change = change_step
            # The rest of the first plan is spread over the real steps up to the new end.
            planned_steps_left = horizon - planned_at_change
            real_steps_left = new_end - change_step
            planned_per_real_step = planned_steps_left / real_steps_left
    return planned_at_change + (step - real_at_change) * planned_per_real_step


def first_step_past(share: float, horizon: int, changes: Changes) -> int:
    """Return the first step that lies at least this share of the way through the schedule.

    Augmentation of the text ends at such a share, which stretching moves to another step.
    """
    real_end = horizon
    if changes:
        _, real_end = changes[-1]
    planned_target = share * horizon
    # The planned step grows with the real step, so a binary search finds the first to reach it.
    return bisect_left(
        range(real_end), planned_target, key=lambda step: as_first_planned(step, horizon, changes)
    )
