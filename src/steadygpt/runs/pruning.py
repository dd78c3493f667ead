"""Which checkpoints can be pruned, and how a run stands whose last one has been."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint, read_checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.listing import runs_under
from steadygpt.runs.record import ENDED, read_record
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place

# The settings that say when a run ends. A budget or a resume may change them after the best step.
_OF_THE_END = {"trainer": ("max_steps", "max_epochs"), "early_stopping": ("patience",)}


def spare_checkpoints(run: RunFolder, only_best: bool, bases: set[Path]) -> list[Path]:
    """List the files that may go. A run that has not stopped may be ahead of its record."""
    record = read_record(run)
    status = record.get("status")
    best = run.path / (record.get("best_checkpoint") or "")
    if status not in (*ENDED, "interrupted") or not (best.is_file() and run.last.exists()):
        return []
    spare = [file for file in run.top_k() if file != best]
    if status in ENDED:
        spare.append(run.good)
    if status in ENDED and only_best:
        spare.append(run.last)
    return [file for file in spare if file.exists() and file.resolve() not in bases]


def bases_near(runs: list[RunFolder]) -> set[Path]:
    """Find what these runs, and the others of their project, were started from.

    A LoRA run's adapters are of no use without that very file.
    """
    projects = {_project_of(run) for run in runs}
    folders = {run.path.resolve().parent for run in runs}
    for project in projects:
        folders.add(project / LOGS)
        folders.update(project.glob(f"{LOGS}/sweep_*"))
        folders.update(project.glob(f"*/{LOGS}"))  # under another trainer.default_root_dir
    bases: set[Path] = set()
    for folder in folders:
        for run in runs_under(folder):
            bases.update(_places_of_base(run, projects))
    return bases


def _project_of(run: RunFolder) -> Path:
    """Return the folder that holds the run's `lightning_logs`, or for a trial its sweep's."""
    folder = run.path.resolve()
    logs = [parent for parent in folder.parents if parent.name == LOGS]
    return (logs[-1] if logs else folder.parent).parent


def _places_of_base(run: RunFolder, projects: set[Path]) -> set[Path]:
    """A relative path starts where the run was launched, or in its project if that has moved."""
    name = read_record(run).get("config", {}).get("model", {}).get("init_from")
    if not (isinstance(name, str) and Place(name).is_local):
        return set()
    starts = {Path(), *projects}
    for file in (run.last, *run.top_k()):  # a resume may have been launched elsewhere
        with suppress(UserError):
            starts.add(Path(read_checkpoint(file, verify=False).ours.get("working_dir", "")))
    return {(start / Place(name).path()).resolve() for start in starts}


def pruned_ending(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the record of the checkpoint's run, if that has ended and has no `last.ckpt`.

    After `--only_best`, the record alone knows of the end.
    """
    run = RunFolder.holding(checkpoint.path)
    if not run or run.last.exists():
        return None
    record = read_record(run)
    return record if record.get("status") in ENDED else None


def with_final_limits(checkpoint: Checkpoint) -> Checkpoint:
    """Give a checkpoint of a pruned run the limits with which the run ended."""
    if record := pruned_ending(checkpoint):
        settings = checkpoint.ours.get("settings", {})
        for group, names in _OF_THE_END.items():
            final = record["config"].get(group, {})
            settings.get(group, {}).update({name: final[name] for name in names if name in final})
    return checkpoint
