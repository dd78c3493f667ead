"""The runs in a folder, and which of them are still running."""

from pathlib import Path
from typing import Any

from filelock import Timeout

from steadygpt.runs import layout
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.locating import fetched
from steadygpt.seams.storage import storage_for
from steadygpt.support import locks
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place


def is_run(path: Path) -> bool:
    """Tell whether a folder holds the record or the timings of a run."""
    return (path / layout.RECORD).is_file() or (path / layout.TIMING).is_file()


def runs_under(folder: Path) -> list[RunFolder]:
    """List the runs of a project, its `lightning_logs`, a sweep or any folder, oldest first."""
    is_remote = storage_for(folder) is not None
    runs = _runs_directly_in(folder / LOGS) or _runs_directly_in(folder)
    if runs or is_remote:
        return runs
    # No run was found, so the folder may be a sweep. A sweep is always local, and keeps its runs
    # in EXPERIMENT/seed=N/lightning_logs.
    for trial in sorted(folder.glob("*/seed=*")):
        runs += runs_under(trial)
    return runs


def _runs_directly_in(folder: Path) -> list[RunFolder]:
    """List the subfolders that are runs. A remote run is fetched, without its checkpoints."""
    storage = storage_for(folder)
    if storage:
        urls = [str(Place.of(child)) for child in storage.children(folder)]
        children = [fetched(url, checkpoints="none") for url in urls]
    else:
        children = list(folder.glob("*"))
    children.sort(key=lambda path: (len(path.name), path.name))  # version_9 before version_10
    return [RunFolder(path) for path in children if is_run(path)]


def status_of(run: RunFolder, record: dict[str, Any]) -> str:
    """Return the status in a run's record, or "killed" if it says "running" and nobody writes it.

    A killed process could not record its end, but it has let go of the run's lock.
    """
    status = record.get("status", "damaged")
    if status == "running" and not _is_being_written(run):
        return "killed"
    return status


def _is_being_written(run: RunFolder) -> bool:
    """Tell whether a process holds the run's lock, by trying to take it."""
    storage = storage_for(run.path)
    if storage:
        return storage.is_being_written(run.path)
    try:
        # With no lock file there is no writer, and trying the lock would create the file.
        if any(run.path.glob(f"{layout.LOCK}*")):  # `.lock.lease` where there is no `flock`
            locks.acquire(run.path / layout.LOCK, timeout=0).release()
    except Timeout:  # another process holds the lock
        return True
    except OSError:  # we may not open another user's lock, so assume that the run is being written
        return True
    return False
