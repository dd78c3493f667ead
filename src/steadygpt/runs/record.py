"""`run.json`: how a run stands, and what it depended on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from steadygpt import seams
from steadygpt.data.card import DataCard
from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.seams.formats import MigratesFormats
from steadygpt.support.files import write_text

FORMAT_VERSION = 1
Status = Literal["running", "finished", "early_stopped", "interrupted", "failed"]
ENDED = ("finished", "early_stopped")
# A record in which one of these keys has another type counts as damaged.
_KEYS_BY_TYPE: dict[Any, tuple[str, ...]] = {
    str: ("status", "device", "device_name", "precision"),
    int: ("step", "planned_steps", "tokens_per_step", "parameters", "threads", "processes"),
    dict: ("config", "hashes", "versions"),
    int | float | None: ("best_step", "best_val_loss", "best_val_bits_per_byte"),
    str | None: ("best_checkpoint", "name"),
    dict | None: ("parent", "verdict"),
}
# A run has overfitted if its last validation loss is this share above its best.
OVERFIT_RISE = 0.02


def refuse_newer_format(version: Any, known_version: int, what: str) -> None:
    """Refuse `what`, a file's name, if its format is later than this release can read."""
    if not isinstance(version, int) or version > known_version:
        raise UserError(
            f"{what} has format version {version}, and this steadygpt reads up to version "
            f"{known_version}. Upgrade steadygpt."
        )


def read_versioned(path: Path, known_version: int) -> dict[str, Any]:
    """Read a JSON object. Return {} if missing or damaged, and raise if its format is too new."""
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
    """Read `run.json`, upgrading an older format in memory. Return {} if missing or damaged."""
    record = read_versioned(run.record, FORMAT_VERSION)
    for expected_type, keys in _KEYS_BY_TYPE.items():
        if not all(isinstance(record.get(key), expected_type) for key in keys):
            return {}
    if "step_sizes" not in record:  # so it is from a release before 0.3
        for addon in seams.addons_with(MigratesFormats):
            addon.migrate_record(record)
    return record if _has_valid_nested_parts(record) else {}


def _has_valid_nested_parts(record: dict[str, Any]) -> bool:
    """Tell whether the nested parts of a record are undamaged.

    Each part is parsed or formatted here just as later code will do it. The results are thrown
    away: a call that raises shows that its part has missing keys or wrong types.
    """
    try:
        if record["data"] is not None:
            DataCard.from_dict(record["data"])
        for source in record.get("val_by_source", []):
            describe_source(source)
        for stored_event in record.get("events", []):
            from steadygpt.runs.events import Event  # most runs have none

            Event(**stored_event)
        # Each entry is a step, and the number of sequences in a step from then on.
        step_sizes = record["step_sizes"]
        has_valid_step_sizes = bool(step_sizes) and all(
            first_step >= 0 and sequences > 0 for first_step, sequences in step_sizes
        )
    except (KeyError, TypeError, AttributeError, ValueError):
        return False
    # A best loss must come with the step at which it was reached.
    lacks_best_step = record.get("best_val_loss") is not None and record.get("best_step") is None
    has_valid_hashes = all(isinstance(digest, str | None) for digest in record["hashes"].values())
    return has_valid_step_sizes and has_valid_hashes and not lacks_best_step


def write_record(run: RunFolder, record: dict[str, Any]) -> None:
    """Replace `run.json` with this record."""
    text = json.dumps({"format_version": FORMAT_VERSION} | record, indent=2, allow_nan=False)
    write_text(run.record, text + "\n")


def progress_of(
    status: Status,
    step: int,
    planned_steps: int,
    best: dict[str, float],
    best_file: str | None = None,
) -> dict[str, Any]:
    """Build the part of the record that changes as a run goes.

    `best` is the best validation's step and scores, and `best_file` is its checkpoint's name.
    """
    return {
        "status": status,
        "step": step,
        "planned_steps": planned_steps,
        "best_step": best.get("step"),
        "best_val_loss": best.get("val_loss"),
        "best_val_bits_per_byte": best.get("val_bits_per_byte"),
        # From the run's folder, so that the run can be moved.
        "best_checkpoint": f"checkpoints/{best_file}" if best_file else None,
    }


def describe_source(entry: dict[str, Any]) -> str:
    """Put one entry of `val_by_source` in words, like "a.txt: loss 1.2345"."""
    if entry["val_loss"] is None:
        return f"{entry['name']}: not validated"
    bits_per_byte = entry["val_bits_per_byte"]
    line = f"{entry['name']}: loss {entry['val_loss']:.4f}"
    return f"{line}, {bits_per_byte:.4f} bits per byte" if bits_per_byte else line


def describe_sources(record: dict[str, Any]) -> str:
    """Give each source of the text a line with its scores. A lone one has none but the run's."""
    entries = record.get("val_by_source", [])
    return "\n".join(map(describe_source, entries)) if len(entries) > 1 else ""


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
        """Build the result from a run's record, with absolute paths."""
        if folder:
            folder = folder.absolute()
        best_file = record.get("best_checkpoint")
        return cls(
            folder=folder,
            status=record["status"],
            step=record["step"],
            best_val_loss=record.get("best_val_loss"),
            best_val_bits_per_byte=record.get("best_val_bits_per_byte"),
            best_checkpoint=folder / best_file if folder and best_file else None,
        )
