"""The runs in a folder: their names, and which of them are still running."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from steadygpt.errors import UserError
from steadygpt.runs import lease, mirror
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import CHECKPOINTS, RECORD, TIMING
from steadygpt.runs.record import read_record
from steadygpt.support import display, locks
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place, is_copy

OF_THE_NEWEST = ("last", "best")  # the newest run, or that checkpoint of it
HERE = Path()

log = logging.getLogger(__name__)


def is_run(path: Path) -> bool:
    return (path / RECORD).is_file() or (path / TIMING).is_file()


def runs_under(folder: Path) -> list[RunFolder]:
    """Of a project, its `lightning_logs`, a sweep or any other folder of runs. The oldest first."""
    for parent in (folder / LOGS, folder):
        inside = mirror.folders_in(parent) if is_copy(parent) else parent.glob("*")
        paths = (mirror.fetched(str(Place.of(path)), "none") for path in inside if is_copy(path))
        if found := list(filter(is_run, paths if is_copy(parent) else inside)):
            return [RunFolder(path) for path in sorted(found, key=lambda p: (len(p.name), p.name))]
    trials = [] if is_copy(folder) else sorted(folder.glob("*/seed=*"))
    return [run for root in trials for run in runs_under(root)]


def status_of(run: RunFolder, record: dict[str, Any]) -> str:
    """A killed process could not record its end, but it has let go of the run's lock."""
    status = record.get("status", "damaged")
    return "killed" if status == "running" and not _is_written(run) else status


def _is_written(run: RunFolder) -> bool:
    if is_copy(run.path):
        held = lease.read(run.path)
        return bool(held.get("held")) and time.time() - held["renewed"] < 2 * locks.LEASE_SECONDS
    try:
        if any(run.path.glob(f"{mirror.LOCK}*")):
            locks.acquire(run.path / mirror.LOCK, timeout=0).release()
    except (Timeout, OSError):  # someone else's lock cannot be tried, so the record holds
        return True
    return False


def _called(name: str, root: Path) -> Iterator[RunFolder]:
    for run in reversed(runs_under(root / LOGS)):
        with suppress(UserError):  # a later version has written it
            if read_record(run).get("name") == name:
                yield RunFolder(Place.of(run.path).path())  # and not a copy that is for reading


def run_called(name: str, root: Path = HERE, is_model: bool = False) -> RunFolder | None:
    """None if it is no run's name, or is the path of a run, a file or, for a model, an export."""
    if (place := Place(name)).scheme:
        return None
    marks = (RECORD, TIMING, CHECKPOINTS, *["config.json"] * is_model)
    with suppress(OSError):  # too long for a path
        if place.path().is_file() or any((place.path() / mark).exists() for mark in marks):
            return None
    if name not in OF_THE_NEWEST:
        return next(_called(name, root), None)
    if not (newest := RunFolder.newest(root)):
        raise UserError(
            f"{name} found no run with a checkpoint in {display.short(root / LOGS)}. "
            "Name a run folder or a file, or train a model with fit."
        )
    log.info("The newest run is %s.", display.short(newest.path))
    return newest


def model_path(name: str, root: Path = HERE) -> str:
    """What a run's name, `last` or `best` stands for. Anything else stays as it is."""
    if not (run := run_called(name, root, is_model=True)):
        return name
    has_last = is_copy(run.path) or run.last.exists()  # pruning may have left the best alone
    return str(Place.of(run.last if name == "last" and has_last else run.path))


def holder_of(name: str, root: Path) -> RunFolder | None:
    """A run that ended before its first checkpoint has left its name free."""
    saved = set(RunFolder.all_in(root))
    runs = _called(name, root)
    return next((r for r in runs if r in saved or status_of(r, read_record(r)) == "running"), None)


def check_name(name: str, root: Path, own: RunFolder | None) -> None:
    if name in OF_THE_NEWEST or not name.strip() or not name.isprintable() or "://" in name:
        raise UserError(f"--name cannot be {name!r}. Choose a word of your own, like baseline.")
    if (other := holder_of(name, root)) and not (own and own.path.samefile(other.path)):
        raise UserError(
            f"{display.short(other.path)} is called {name} already. Choose another --name, or "
            f"resume that run with --ckpt_path {display.quoted(display.short(other.path))}."
        )
