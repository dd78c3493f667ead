"""The seam of a run: an add-on's Lightning callbacks, and its part before and after training."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

    from steadygpt.errors import Diverged
    from steadygpt.runs.checkpoint import Checkpoint
    from steadygpt.runs.folder import RunFolder
    from steadygpt.settings import Settings
    from steadygpt.training.run import Run

Row = tuple[str, str]  # a label and its text, as `fit` prints them


# For an add-on to inherit


class AddsCallbacks(Protocol):
    def callbacks(self, settings: "Settings") -> "list[Callback]":
        """Return its callbacks for the Trainer of `fit`, `validate`, `test` or `predict`."""


class AddsCallbacksToOwnTrainer(Protocol):
    def callbacks_for_own_trainer(self) -> "list[Callback]":
        """Return the callbacks that the add-on needs when the user builds the Trainer."""


class SeesPlan(Protocol):
    def on_planned(self, run: "Run") -> list[Row]:
        """Return the add-on's rows of the summary that `fit` prints before training.

        The add-on may raise to refuse the run. No folder has been made for the run yet.
        """


@dataclass
class Closing:
    """What the add-ons give to the last lines of `fit`."""

    events: list[Row] = field(default_factory=list)  # above the best score
    commands: list[Row] = field(default_factory=list)  # among what to do next
    conclusions: list[Row] = field(default_factory=list)  # at the very end
    offers_training_on: bool = True


class SeesEnding(Protocol):
    def on_ended(self, run: "Run", folder: "RunFolder", closing: Closing) -> None:
        """Add to the closing lines of a run that has trained to its end, in each process."""


class SeesEndedRun(Protocol):
    def on_found_ended(self, run: "Run", folder: "RunFolder", step: int) -> None:
        """Finish the work of `on_ended`, in case the process was killed during that call.

        This is called when the user resumes a run that has already trained to its end.
        """


# For a callback to have


@runtime_checkable
class AddsToRecord(Protocol):
    def as_recorded(self) -> dict[str, Any]:
        """Return the entries that the callback adds to `run.json`."""


@runtime_checkable
class GoesBack(Protocol):
    def go_back(self, trainer: "Trainer", blow_up: "Diverged") -> "Checkpoint":
        """Choose the checkpoint from which a diverged run trains again. Raise to give up."""
