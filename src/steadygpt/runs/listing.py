"""The runs in a folder, and which of them are still running."""

import time
from pathlib import Path
from typing import Any

from filelock import Timeout

from steadygpt.addons.buckets import lease, mirror
from steadygpt.runs import layout
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import RECORD, TIMING
from steadygpt.support import locks
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place, is_copy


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
        if any(run.path.glob(f"{layout.LOCK}*")):
            locks.acquire(run.path / layout.LOCK, timeout=0).release()
    except (Timeout, OSError):  # someone else's lock cannot be tried, so the record holds
        return True
    return False
