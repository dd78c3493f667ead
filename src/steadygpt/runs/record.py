"""`run.json` and `timing.json`: how a run stands, what it depended on, and where its time went."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from steadygpt import seams
from steadygpt.data.card import DataCard
from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.seams.formats import MigratesFormats
from steadygpt.support.display import counted
from steadygpt.support.files import write_text
from steadygpt.support.timing import Spread

FORMAT_VERSION = 1
Status = Literal["running", "finished", "early_stopped", "interrupted", "failed"]
ENDED = ("finished", "early_stopped")
_RECORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("status", "device", "device_name", "precision"), str),
    **dict.fromkeys(("step", "planned_steps", "tokens_per_step", "parameters"), int),
    **dict.fromkeys(("threads", "processes"), int),
    **dict.fromkeys(("config", "hashes", "versions"), dict),
    **dict.fromkeys(("best_step", "best_val_loss", "best_val_bits_per_byte"), int | float | None),
    **dict.fromkeys(("best_checkpoint", "name"), str | None),
    **dict.fromkeys(("parent", "verdict"), dict | None),
}
# A run has overfitted if its last validation loss is this share above its best.
OVERFIT_RISE = 0.02
EPOCHS_APART = 30  # `timing.json` sums the later ones, so that it does not grow with the run


def refuse_newer_format(found: Any, known: int, what: str) -> None:
    if not isinstance(found, int) or found > known:
        raise UserError(
            f"{what} has format version {found}, and this steadygpt reads up to version {known}. "
            "Upgrade steadygpt."
        )


def read_versioned(path: Path, known_version: int) -> dict[str, Any]:
    """A JSON object, which is empty if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if not isinstance(version, int):
        return {}
    refuse_newer_format(version, known_version, str(path))
    return stored


def read_record(run: RunFolder) -> dict[str, Any]:
    """Empty if the file is missing or damaged. Resuming the run writes it again."""
    record = read_versioned(run.record, FORMAT_VERSION)
    is_whole = all(isinstance(record.get(key), kind) for key, kind in _RECORD_TYPES.items())
    if not is_whole:
        return {}
    if "step_sizes" not in record:  # every release since 0.3 writes that
        for addon in seams.addons_with(MigratesFormats):
            addon.migrate_record(record)
    return record if _has_whole_parts(record) else {}


def _has_whole_parts(record: dict[str, Any]) -> bool:
    try:
        if record["data"] is not None:
            DataCard.from_dict(record["data"])
        for source in record.get("val_by_source", []):
            describe_source(source)
        if not all(first >= 0 < size for first, size in record["step_sizes"] or [(0, 0)]):
            return False
        for event in record.get("events", []):
            Event(**event)
    except (KeyError, TypeError, AttributeError, ValueError):
        return False
    has_best = (record.get("best_val_loss") is None) or record.get("best_step") is not None
    return has_best and all(isinstance(each, str | None) for each in record["hashes"].values())


def has_diverged(record: dict[str, Any]) -> bool:
    return record.get("status") == "failed" and bool(record.get("diverged"))


def write_record(run: RunFolder, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION} | record, indent=2, allow_nan=False)
    write_text(run.record, text + "\n")


def progress_of(
    status: Status,
    step: int,
    planned_steps: int,
    best: dict[str, float],
    best_file: str | None = None,
) -> dict[str, Any]:
    """The part of the record that changes as a run goes. Paths are relative, so it can be moved."""
    return {
        "status": status,
        "step": step,
        "planned_steps": planned_steps,
        "best_step": best.get("step"),
        "best_val_loss": best.get("val_loss"),
        "best_val_bits_per_byte": best.get("val_bits_per_byte"),
        "best_checkpoint": f"checkpoints/{best_file}" if best_file else None,
    }


def describe_source(entry: dict[str, Any]) -> str:
    """One entry of `val_by_source`."""
    if entry["val_loss"] is None:
        return f"{entry['name']}: not validated"
    bits = entry["val_bits_per_byte"]
    return f"{entry['name']}: loss {entry['val_loss']:.4f}" + (
        f", {bits:.4f} bits per byte" if bits else ""
    )


def describe_sources(record: dict[str, Any]) -> str:
    """Nothing for a single source, whose figures are the run's."""
    entries = record.get("val_by_source", [])
    return "\n".join(map(describe_source, entries)) if len(entries) > 1 else ""


@dataclass
class Event:
    """One thing that recovery did."""

    step: int
    action: Literal["skipped", "went_back", "gave_up"]
    reason: str
    batch: str | None = None  # the file with the text of that step's batch, from the run folder
    to_step: int | None = None
    lr_scale: float = 1.0  # from then on

    def describe(self, earlier_scale: float) -> str:
        done = {"skipped": "Skipped the update.", "gave_up": "Gave up."}.get(self.action)
        done = done or f"Going back to step {self.to_step:,}, and on to new batches."
        if self.lr_scale != earlier_scale:
            done += f" The learning rate is now {self.lr_scale:g} times the schedule's."
        return f"Step {self.step:,}: {self.reason}. {done}"


def summary_of(events: list[Event]) -> str:
    skipped, back = (sum(e.action == kind for e in events) for kind in ("skipped", "went_back"))
    text = f"skipped {counted(skipped, 'update')}, and went back {counted(back, 'time')}"
    scale = events[-1].lr_scale
    return text if scale == 1 else f"{text}; the learning rate is {scale:g} times the schedule's"


@dataclass
class Epoch:
    number: int  # from 1, and at most `EPOCHS_APART` + 1
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by the stopwatch's categories

    def add(self, seconds: dict[str, float]) -> None:
        for category, more in seconds.items():
            self.seconds[category] = round(self.seconds.get(category, 0.0) + more, 6)


@dataclass
class Launch:
    first_step: int
    cache_hit: bool
    tokens_per_step: int
    epochs: list[Epoch] = field(default_factory=list)
    step_seconds: Spread | None = None  # of the steps after the first

    @property
    def tokens_per_second(self) -> Spread | None:
        return self.step_seconds.rate(self.tokens_per_step) if self.step_seconds else None


def _summing_later(epochs: list[Epoch]) -> list[Epoch]:
    later = Epoch(EPOCHS_APART + 1)
    for epoch in (each for each in epochs if each.number > EPOCHS_APART):
        later.steps += epoch.steps
        later.add(epoch.seconds)
    earlier = [each for each in epochs if each.number <= EPOCHS_APART]
    return [*earlier, later] if later.seconds else earlier


def read_launches(run: RunFolder) -> list[Launch]:
    """Empty if the file is missing or damaged."""
    try:
        return [
            Launch(
                **stored
                | {"epochs": _summing_later([Epoch(**epoch) for epoch in stored["epochs"]])}
                | {"step_seconds": stored["step_seconds"] and Spread(**stored["step_seconds"])}
            )
            for stored in read_versioned(run.timing, FORMAT_VERSION).get("launches", [])
        ]
    except (KeyError, TypeError, AttributeError):
        return []


def write_launches(run: RunFolder, launches: list[Launch]) -> None:
    stored = {"format_version": FORMAT_VERSION, "launches": [asdict(each) for each in launches]}
    write_text(run.timing, json.dumps(stored) + "\n")


def steady_speed(launches: list[Launch]) -> Spread | None:
    """Tokens a second, in the launch that timed the most steps."""
    speeds = [speed for launch in launches if (speed := launch.tokens_per_second)]
    return max(speeds, key=lambda speed: speed.samples, default=None)


@dataclass(frozen=True)
class RunResult:
    """How a run stands. A trial run has no folder."""

    folder: Path | None
    status: Status
    step: int
    best_val_loss: float | None = None
    best_val_bits_per_byte: float | None = None
    best_checkpoint: Path | None = None

    @classmethod
    def of(cls, folder: Path | None, record: dict[str, Any]) -> "RunResult":
        folder, best = folder and folder.absolute(), record.get("best_checkpoint")
        scores = record.get("best_val_loss"), record.get("best_val_bits_per_byte")
        best_file = folder / best if folder and best else None
        return cls(folder, record["status"], record["step"], *scores, best_file)
