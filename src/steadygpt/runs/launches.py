"""`timing.json`: where the time went in each start or resume of a run."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import FORMAT_VERSION, read_versioned
from steadygpt.support.files import write_text
from steadygpt.support.timing import Spread

# So many epochs have an entry each. The rest share one, so that the file does not grow with a run.
EPOCHS_APART = 30


@dataclass
class Epoch:
    """The steps and the time that one launch spent on one epoch."""

    number: int  # from 1, and at most `EPOCHS_APART` + 1
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by the stopwatch's categories

    def add(self, seconds: dict[str, float]) -> None:
        """Add more time to each category, to the microsecond."""
        for category, more_seconds in seconds.items():
            self.seconds[category] = round(self.seconds.get(category, 0.0) + more_seconds, 6)


@dataclass
class Launch:
    """The timings of one start or resume of a run."""

    first_step: int
    cache_hit: bool  # whether its tokens were in the cache
    tokens_per_step: int
    epochs: list[Epoch] = field(default_factory=list)
    step_seconds: Spread | None = None  # of the steps after the first

    @property
    def tokens_per_second(self) -> Spread | None:
        return self.step_seconds.rate(self.tokens_per_step) if self.step_seconds else None


def write_launches(run: RunFolder, launches: list[Launch]) -> None:
    """Replace `timing.json` with these launches."""
    stored = {"format_version": FORMAT_VERSION, "launches": [asdict(launch) for launch in launches]}
    write_text(run.timing, json.dumps(stored) + "\n")


def read_launches(run: RunFolder) -> list[Launch]:
    """Read the timings of each start or resume. Return [] if the file is missing or damaged."""
    try:
        entries = read_versioned(run.timing, FORMAT_VERSION).get("launches", [])
        return [_launch_from(entry) for entry in entries]
    except (KeyError, TypeError, AttributeError):  # an entry has the wrong keys or types
        return []


def _launch_from(entry: dict[str, Any]) -> Launch:
    """Rebuild a launch, with its nested dataclasses, from its JSON form."""
    launch = Launch(**entry)
    launch.epochs = _with_late_epochs_summed([Epoch(**epoch) for epoch in entry["epochs"]])
    if entry["step_seconds"]:
        launch.step_seconds = Spread(**entry["step_seconds"])
    return launch


def _with_late_epochs_summed(epochs: list[Epoch]) -> list[Epoch]:
    """Sum the epochs after the first `EPOCHS_APART` into one, for a file that lists them all."""
    early = []
    late = Epoch(EPOCHS_APART + 1)
    for epoch in epochs:
        if epoch.number <= EPOCHS_APART:
            early.append(epoch)
        else:
            late.steps += epoch.steps
            late.add(epoch.seconds)
    return [*early, late] if late.seconds else early
