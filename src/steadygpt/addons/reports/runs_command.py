"""`runs`: list the runs in a folder, or prune their checkpoints."""

from dataclasses import asdict, dataclass
from datetime import datetime
from json import dumps
from pathlib import Path

from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.listing import is_run, runs_under, status_of
from steadygpt.runs.names import did_you_mean, run_called
from steadygpt.runs.record import read_record
from steadygpt.seams.storage import storage_for
from steadygpt.support import display
from steadygpt.support.places import Place, stands_for_url

_HEADINGS = ("name", "folder", "status", "date", "step", "bits/byte", "size")


@dataclass
class _ListedRun:
    """One run of the list. The fields are the keys of `--json`."""

    name: str
    folder: str
    status: str
    date: str | None  # a remote run has none
    step: int | None
    best_val_loss: float | None
    best_val_bits_per_byte: float | None
    scored_share: float | None  # of the held-out text
    bytes: int


def runs(
    folder: str = ".",
    *,
    prune: bool = False,
    only_best: bool = False,
    yes: bool = False,
    json: bool = False,
) -> None:
    """List runs with their status, date, score and size, or prune their checkpoints.

    Example: steadygpt runs --prune

    Args:
        folder: The project's folder, any other folder of runs, a sweep, or one run.
        prune: Remove the checkpoints other than each run's best and last. It shows them, and asks.
        only_best: With --prune, remove the last one of a run that has ended too.
        yes: With --prune, do not ask.
        json: Print one JSON list, with an object for each run.
    """
    if (only_best or yes) and not prune:
        raise UserError(f"--{'yes' if yes else 'only_best'} is for --prune. Add that.")
    if prune and json:
        raise UserError("--json is for the list. Leave it out, or --prune.")
    path = _folder_meant_by(folder)
    run_folders = [RunFolder(path)] if is_run(path) else runs_under(path)

    if prune:
        from steadygpt.addons.reports.pruning import prune_runs  # it imports torch

        prune_runs(run_folders, only_best, is_confirmed=yes)
        return
    listed_runs = [_listed(run) for run in run_folders]
    if json:
        print(dumps([asdict(run) for run in listed_runs]))
    elif listed_runs:
        print(display.table(_HEADINGS, [_table_row(run) for run in listed_runs]))
    else:
        print(f"There are no runs in {display.short(path)}. Train one with fit.")


def _folder_meant_by(name: str) -> Path:
    """Return the folder that a run's name, a path or a URL stands for, or refuse the name."""
    # Look up a run's `--name`. `takes="runs"` says that a folder of runs is accepted here too.
    named_run = run_called(name, takes="runs")
    path = named_run.path if named_run else Place(name).path()
    if not (path.is_dir() or stands_for_url(path)):  # a URL's path in the cache need not exist yet
        hint = did_you_mean(name, takes="runs").rstrip() or "Check it."
        raise UserError(f"{Place(name)} is no folder, and no run's name. {hint}")
    return path


def _listed(run: RunFolder) -> _ListedRun:
    """Gather what the list shows of a run, even if its `run.json` is damaged."""
    record = read_record(run)
    final_scores = record.get("verdict") or {}
    remote_storage = storage_for(run.path)  # None for a local run
    return _ListedRun(
        name=record.get("name") or run.path.name,
        folder=display.valid_unicode(display.short(run.path)),
        status=status_of(run, record),
        date=None if remote_storage else _last_written(run),
        step=record.get("step"),
        best_val_loss=record.get("best_val_loss"),
        best_val_bits_per_byte=record.get("best_val_bits_per_byte"),
        scored_share=final_scores.get("scored_share"),
        bytes=remote_storage.size_bytes(run.path) if remote_storage else _size_bytes(run.path),
    )


def _last_written(run: RunFolder) -> str:
    """Return when a local run last wrote its record, like 2027-01-02T15:04:05+01:00."""
    file = run.record if run.record.exists() else run.timing  # a run has at least one of them
    local_time = datetime.fromtimestamp(file.stat().st_mtime).astimezone()
    return local_time.isoformat(timespec="seconds")


def _size_bytes(folder: Path) -> int:
    """Add up the sizes of a folder's files. A run that is training may remove one meanwhile."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return sum(file.stat().st_size for file in files if file.exists())


def _table_row(run: _ListedRun) -> list[str]:
    """Format a run's cells, in the order of `_HEADINGS`."""
    return [
        run.name,
        run.folder,
        run.status.replace("_", " "),
        f"{datetime.fromisoformat(run.date):%Y-%m-%d %H:%M}" if run.date else "",
        "" if run.step is None else f"{run.step:,}",
        _score_cell(run),
        display.size(run.bytes),
    ]


def _score_cell(run: _ListedRun) -> str:
    """Format a run's best bits per byte, or else its best loss. Without either, return "".

    A run on a user's own data module has only the loss.
    """
    if run.best_val_bits_per_byte:
        score = f"{run.best_val_bits_per_byte:.4f}"
        # `scored_share` is the fraction of the validation text that the score covers, if known.
        is_partly_scored = run.scored_share and run.scored_share < 1
        return f"{score} (on a part)" if is_partly_scored else score
    if run.best_val_loss:
        return f"loss {run.best_val_loss:.4f}"
    return ""
