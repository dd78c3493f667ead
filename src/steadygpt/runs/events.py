"""The `events` of `run.json`: what a run did about steps that went wrong."""

from dataclasses import dataclass
from typing import Literal

from steadygpt.support.display import counted


@dataclass
class Event:
    """One step that went wrong, and what the run did about it."""

    step: int
    action: Literal["skipped", "went_back", "gave_up"]
    reason: str
    batch: str | None = None  # the file with the text of that step's batch, from the run folder
    to_step: int | None = None  # if it went back
    lr_scale: float = 1.0  # the factor on the schedule's learning rate from then on

    def describe(self, earlier_scale: float) -> str:
        """Put the event in words, with the learning rate if that is no longer `earlier_scale`."""
        if self.action == "skipped":
            response = "Skipped the update."
        elif self.action == "gave_up":
            response = "Gave up."
        else:
            response = f"Going back to step {self.to_step:,}, and on to new batches."
        if self.lr_scale != earlier_scale:
            response += f" The learning rate is now {self.lr_scale:g} times the schedule's."
        return f"Step {self.step:,}: {self.reason}. {response}"


def summary_of(events: list[Event]) -> str:
    """Sum up a run's events, like "skipped 2 updates, and went back 1 time"."""
    actions = [event.action for event in events]
    updates = counted(actions.count("skipped"), "update")
    times = counted(actions.count("went_back"), "time")
    summary = f"skipped {updates}, and went back {times}"
    final_scale = events[-1].lr_scale
    if final_scale != 1:
        summary += f"; the learning rate is {final_scale:g} times the schedule's"
    return summary
