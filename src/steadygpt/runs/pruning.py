"""How a run stands whose `last.ckpt` has been pruned, so that only its record knows of its end.

Pruning removes checkpoints of an ended run to free the disk. The record is `run.json`.
"""

from typing import Any

from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import ENDED, read_record

# The settings that say when a run ends. A budget or a resume may change them after the best step.
_LIMITS = {"trainer": ("max_steps", "max_epochs"), "early_stopping": ("patience",)}


def pruned_ending(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the record of the checkpoint's run, if that has ended and has no `last.ckpt`."""
    run = RunFolder.holding(checkpoint.path)
    if not run or run.last.exists():
        return None
    record = read_record(run)
    return record if record.get("status") in ENDED else None


def with_final_limits(checkpoint: Checkpoint) -> Checkpoint:
    """Put the limits with which a pruned run ended into its checkpoint's settings, in place.

    The checkpoint is from an earlier step, and its own limits may be out of date. A checkpoint of
    any other run is returned as it is.
    """
    record = pruned_ending(checkpoint)
    if not record:
        return checkpoint
    settings = checkpoint.extras.get("settings", {})
    for group, names in _LIMITS.items():
        final_values = record["config"].get(group, {})
        limits = {name: final_values[name] for name in names if name in final_values}
        settings.get(group, {}).update(limits)
    return checkpoint
