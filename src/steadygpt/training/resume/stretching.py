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

    The learning rate is read from the first plan at that step, which may be a fraction.
    """
    last_change_step = 0
    place_at_change = 0.0  # which that step has in the first plan
    pace = 1.0  # the planned steps that each real one has covered since then
    for first_step, end in changes:
        if first_step < step:
            place_at_change += (first_step - last_change_step) * pace
            # What is left of the first plan is spread over the steps up to the new end.
            pace = (horizon - place_at_change) / (end - first_step)
            last_change_step = first_step
    return place_at_change + (step - last_change_step) * pace


def first_step_past(share: float, horizon: int, changes: Changes) -> int:
    """Return the first step that lies at least this share of the way through the schedule.

    Augmentation of the text ends at such a share, which stretching moves to another step.
    """
    end = horizon
    if changes:
        _, end = changes[-1]
    # Progress only grows with the step, so a binary search finds the first.
    return bisect_left(
        range(end), share * horizon, key=lambda step: as_first_planned(step, horizon, changes)
    )
