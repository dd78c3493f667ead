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
    """Return the `run.json` of the checkpoint's run, if the run has ended and has been pruned.

    Pruning deletes `last.ckpt`, so only `run.json` then knows how far the run came. For any other
    run, return None.
    """
    run = RunFolder.holding(checkpoint.path)
    if not run or run.last.exists():  # the file lies outside any run, or nothing was pruned
        return None
    record = read_record(run)
    return record if record.get("status") in ENDED else None


def with_final_limits(checkpoint: Checkpoint) -> Checkpoint:
    """Put the limits with which a pruned run ended into its checkpoint's settings, in place.

    The limits are `max_steps`, `max_epochs` and the patience. Pruning has deleted the run's last
    checkpoint, and the limits may have changed since this earlier checkpoint was saved. If the run
    has not been pruned, the checkpoint is returned unchanged.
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
