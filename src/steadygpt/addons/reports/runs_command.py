"""`runs`: list the runs in a folder, or prune their checkpoints."""

from datetime import datetime
from json import dumps
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.listing import is_run, runs_under, status_of
from steadygpt.runs.names import did_you_mean, run_called
from steadygpt.runs.record import read_record
from steadygpt.support import display
from steadygpt.support.places import Place, is_copy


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
    named = run_called(folder, takes="runs")
    path = named.path if named else Place(folder).path()
    if not (path.is_dir() or is_copy(path)):
        hint = did_you_mean(folder, takes="runs").rstrip() or "Check it."
        raise UserError(f"{Place(folder)} is no folder, and no run's name. {hint}")
    found = [RunFolder(path)] if is_run(path) else runs_under(path)
    if prune:
        from steadygpt.addons.reports.pruning import prune_runs  # it imports torch

        prune_runs(found, only_best, yes)
    elif json:
        print(dumps([_facts(run) for run in found]))
    elif not found:
        print(f"There are no runs in {display.short(path)}. Train one with fit.")
    else:
        headings = ["name", "folder", "status", "date", "step", "bits/byte", "size"]
        print(display.table(headings, [_cells(_facts(run)) for run in found]))


def _facts(run: RunFolder) -> dict[str, Any]:
    record = read_record(run)
    if is_copy(run.path):
        from steadygpt.addons.buckets import remote

        size, date = sum(info["size"] for info in remote.listing(run.path).values()), None
    else:
        size = _size([file for file in run.path.rglob("*") if file.is_file()])
        written = (run.record if run.record.exists() else run.timing).stat().st_mtime
        date = datetime.fromtimestamp(written).astimezone().isoformat(timespec="seconds")
    return {
        "name": record.get("name") or run.path.name,
        "folder": display.valid_unicode(display.short(run.path)),
        "status": status_of(run, record),
        "date": date,
        **{key: record.get(key) for key in ("step", "best_val_loss", "best_val_bits_per_byte")},
        "scored_share": (record.get("verdict") or {}).get("scored_share"),
        "bytes": size,
    }


def _size(files: list[Path]) -> int:
    """A file that is gone has just been replaced by its run."""
    return sum(file.stat().st_size for file in files if file.exists())


def _cells(facts: dict[str, Any]) -> list[str]:
    bits, loss = facts["best_val_bits_per_byte"], facts["best_val_loss"]
    part = " (on a part)" * ((facts["scored_share"] or 1) < 1)
    return [
        *(facts["name"], facts["folder"], facts["status"].replace("_", " ")),
        (facts["date"] or "")[:16].replace("T", " "),
        "" if facts["step"] is None else f"{facts['step']:,}",
        f"{bits:.4f}{part}" if bits else f"loss {loss:.4f}" if loss else "",
        display.size(facts["bytes"]),
    ]
