"""Bringing a remote run into its local copy, to read it or to train on.

The *copy* is the run's folder in this machine's cache. *Unsent work* is what training has written
there and has not uploaded, and the file `UNSENT` marks a copy that may have some. "Here" is the
copy, and "there" is the storage. A *record* is a file like `run.json` that describes the run.

A copy with no unsent work is only a cache of the remote folder. A copy with unsent work is never
changed for reading. If both sides have trained on, training goes on from the later side. The other
side's files are *set aside*: moved into a folder `checkpoints/set_aside_N`.

Each path is that of a local copy, also in a `Listing`, which describes the remote files.
"""

import filecmp
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from steadygpt.addons.buckets import lease, remote
from steadygpt.addons.buckets.remote import Listing
from steadygpt.data import cache
from steadygpt.runs import layout, setting_aside
from steadygpt.runs.layout import CHECKPOINTS, LAST, RECORD
from steadygpt.seams.storage import WhichCheckpoints
from steadygpt.support import locks
from steadygpt.support.display import short
from steadygpt.support.files import REMOTE_FOR_READING, UNSENT
from steadygpt.support.places import Place

log = logging.getLogger(__name__)


def fetch_to_read(path: Path, checkpoints: WhichCheckpoints) -> Path:
    """Download a run, a model or a file to `path` in the cache, and return where to read it.

    `checkpoints` is "none", "all", or "one": the checkpoint that `path` names, or else the best.
    """
    unsent_run = remote.unsent_run(path)  # the run around `path`, if it has work to upload
    if unsent_run:
        if path.exists() and _is_copy_ahead(unsent_run, _remote_files(unsent_run)):
            return path  # the copy is newer than anything that could be fetched
        # Do not overwrite work that awaits upload. Map the same URL to a second cache folder.
        path = Place.of(path).path(REMOTE_FOR_READING)

    run = _run_of(path)
    # This lock lets only one process at a time fetch the run.
    with cache.building(cache.key("pull", str(run))):
        remote_files = _remote_files(run)
        _drop_stale(run, remote_files)

        # Fetch `path` itself and the run's top-level files. Its run.json names the best checkpoint.
        first_files = [file for file in remote_files if file == path or file.parent == run]
        remote.fetch({file: remote_files[file] for file in first_files})
        if checkpoints == "none":
            return path

        # If the run names no best checkpoint, this gives the run's folder, which is no remote file.
        checkpoint = _best_checkpoint(run) if path == run else path
        if checkpoints == "one" and checkpoint in remote_files:
            wanted = [checkpoint]
        else:
            # All were asked for, or there is no single checkpoint to fetch.
            wanted = [file for file in remote_files if layout.is_live_checkpoint(run, file)]
        remote.fetch({file: remote_files[file] for file in wanted})
    return path


def fetch_to_train(path: Path) -> None:
    """Update the local copy of the run that `path` belongs to, so that training can resume.

    If a process of this machine is writing the run, the copy is the newest and is left alone.
    """
    run = remote.unsent_run(path) or _run_of(path)
    one_fetch_at_a_time = cache.building(cache.key("pull", str(run)))  # used only as a lock
    with suppress(Timeout), one_fetch_at_a_time:
        if (run / layout.LOCK).exists():
            # If a writer holds the run's lock, this raises Timeout, which skips the pull.
            locks.acquire(run / layout.LOCK, timeout=0).release()
        pull(run)


def pull(run: Path) -> None:
    """Merge the remote run into its local copy `run`. Whichever has trained further wins.

    The file `UNSENT` marks a copy with work to upload. Nothing else may write the copy meanwhile.
    """
    remote_files = _remote_files(run)
    if _is_copy_ahead(run, remote_files):
        (run / UNSENT).touch()  # so that no later fetch replaces its files
        _go_on_from_copy(run, remote_files)
    elif (run / UNSENT).exists():  # the storage is ahead, but the copy has work to preserve
        _go_on_from_storage(run, remote_files)
    else:  # the copy is only a cache
        _drop_stale(run, remote_files)
        remote.fetch(remote_files)


def has_new_checkpoints(run: Path) -> bool:
    """Tell whether another writer has uploaded a checkpoint, not counting `set_aside_N` folders."""
    return any(
        layout.is_live_checkpoint(run, path) and remote.has_changed_there(path, info)
        for path, info in _remote_files(run).items()
    )


# Which files belong to a run


def local_files(run: Path) -> list[Path]:
    """List the files below a local folder that are kept in step with the storage."""
    files = []
    for folder, subfolders, names in os.walk(run):
        # Hidden folders are not even entered, since another thread may be removing one.
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(folder, name) for name in names]
    return [file for file in files if _is_synced(run, file)]


def _remote_files(run: Path) -> Listing:
    """List the remote file `run`, or the files directly in it and below its `checkpoints`.

    Other subfolders are left out, since a mistyped `run` may be a whole bucket.
    """
    files = {}
    for path, info in remote.listing(run).items():
        belongs_to_run = run in (path, path.parent) or run / CHECKPOINTS in path.parents
        if belongs_to_run and _is_synced(run, path):
            files[path] = info
    return files


def is_run_state(run: Path, path: Path) -> bool:
    """Tell whether this is a current checkpoint, or a file like `run.json` that describes the run.

    If two machines have both trained on, such files must all come from one machine. For example,
    one machine's `run.json` would name checkpoints that the other machine never wrote.
    """
    return layout.is_live_checkpoint(run, path) or layout.is_record(run, path)


def _is_synced(run: Path, path: Path) -> bool:
    """Tell whether a file of a run is sent and fetched."""
    names = path.relative_to(run).parts
    is_source_code = names[:1] == (layout.CODE,)  # earlier releases saved it in the run
    if is_source_code:  # it may hold secrets
        return False
    # Skip hidden files, like locks and half-written files. The exception is `.metadata`, which is
    # torch's index of a sharded checkpoint.
    return not any(name.startswith(".") and name != ".metadata" for name in names)


def _run_of(path: Path) -> Path:
    """Return the run's folder for a checkpoint or a `run.json`, and any other path as it is."""
    if path.parent.name == CHECKPOINTS and path.suffix == ".ckpt":
        return path.parent.parent
    return path.parent if path.name == RECORD else path


def _best_checkpoint(run: Path) -> Path:
    """Return the checkpoint that `run.json` calls the best, or `run` itself if it names none."""
    # The file may be missing or damaged, or its best checkpoint may be absent or null.
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((run / RECORD).read_bytes())
        return run / record["best_checkpoint"]
    return run


def _drop_stale(run: Path, remote_files: Listing) -> None:
    """Delete cached files that the storage no longer has, unless they may still await upload.

    Otherwise a checkpoint that the remote run has pruned would still be found here.
    """
    copies = {run, *run.glob("*"), *local_files(run / CHECKPOINTS)}  # `run` may be a lone file
    # Hidden files, like locks, are never in the storage (see `_is_synced`), and must stay.
    for path in copies - remote_files.keys():
        if path.is_file() and _is_synced(run, path) and not remote.unsent_run(path):
            path.unlink()
            remote.forget(path)


# Where both sides may have gone on


def _is_copy_ahead(run: Path, remote_files: Listing) -> bool:
    """Tell whether the local copy has later work than the storage, going by `last.ckpt`."""
    last = run / CHECKPOINTS / LAST
    is_unsent = (run / UNSENT).exists()  # the copy may have work that was never uploaded
    is_remote_last_new = last in remote_files and remote.has_changed_there(last, remote_files[last])
    if not is_remote_last_new:
        return is_unsent  # the storage has stood still, so any local work is newer

    # A changed remote last.ckpt usually has the higher step. Download it and compare only if:
    # 1. This machine has trained further too.
    # 2. The lease shows that no other machine has trained the run since this one. The remote file
    #    was then put there by hand, and may be old.
    has_trained_on = is_unsent and remote.has_changed_here(last)
    may_be_ahead = has_trained_on or (last.exists() and lease.names_this_copy(run, lease.read(run)))
    if not may_be_ahead:
        return False
    # A damaged checkpoint has the step -1, so a sound one wins. A tie goes to the storage.
    with remote.temporary_download(last) as remote_last:
        return _step_of(last) > _step_of(remote_last)


def _step_of(checkpoint: Path) -> int:
    """Read the step at which a checkpoint was saved, or return -1 if it is damaged."""
    import torch  # slow to import, and `report` and `compare` seldom need this function

    with suppress(Exception):  # damage surfaces as almost any error
        return int(torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["global_step"])
    return -1


def _go_on_from_copy(run: Path, remote_files: Listing) -> None:
    """Merge the storage's new files into a local copy that has the later work.

    A remote file that clashes with the local work is downloaded into a `set_aside_N` folder. The
    next upload sends that folder too, so overwriting the remote file loses nothing.
    """
    changed_there = {
        path: info for path, info in remote_files.items() if remote.has_changed_there(path, info)
    }
    aside = setting_aside.next_set_aside(run, remote_files)
    has_forked = run / CHECKPOINTS / LAST in changed_there  # both machines have trained further
    for path, info in changed_there.items():
        with remote.temporary_download(path) as download:
            is_from_older_fork = has_forked and is_run_state(run, path)
            clashes = remote.has_changed_here(path) or is_from_older_fork
            if not clashes or _has_same_bytes(path, download):
                remote.adopt(download, path, info)
                continue
            # A record, like run.json, is worth keeping only beside a fork's checkpoints.
            is_worth_keeping = has_forked or not layout.is_record(run, path)
            if is_worth_keeping:
                _set_aside(download, path, aside)
            # Mark the local file as not uploaded, and the remote one as safe to overwrite.
            remote.Synced(here="", there=[remote.version_there(info)]).write(path)
    if aside.exists():
        log.info("This machine has the later work. What the storage had goes to %s.", short(aside))


def _go_on_from_storage(run: Path, remote_files: Listing) -> None:
    """Replace the copy's files by the storage's later ones, and keep the copy's unsent work.

    Unsent files that would be in the way are moved into a `set_aside_N` folder.
    """
    unsent = _unsent_files(run, remote_files)
    aside = setting_aside.next_set_aside(run, remote_files)
    has_unsent_checkpoints = any(layout.is_live_checkpoint(run, path) for path in unsent)
    for path in unsent:
        # A record, like run.json, is worth keeping only beside the checkpoints that it describes.
        if layout.is_record(run, path) and not has_unsent_checkpoints:
            path.unlink()
        elif path in remote_files or is_run_state(run, path):
            # The storage has its own version, or this is a checkpoint or record of the older fork.
            _set_aside(path, path_in_run=path, aside=aside)

    # `remote.fetch` replaces nothing in a copy that is marked as unsent, so stale files go first.
    for path in local_files(run):
        if path in remote_files:
            is_stale = remote.has_changed_there(path, remote_files[path])
        else:
            is_stale = is_run_state(run, path)  # the later run has pruned it
        if is_stale:
            path.unlink()
            remote.forget(path)
    remote.fetch(remote_files)
    if aside.exists():
        log.info("The storage has the later work. What was not sent goes to %s.", short(aside))


def _unsent_files(run: Path, remote_files: Listing) -> list[Path]:
    """List the files that have changed in the copy, and that the storage lacks in that version.

    A changed file whose bytes the storage already has is left out, and `remote.adopt` notes it as
    synced.
    """
    changed_here = [path for path in local_files(run) if remote.has_changed_here(path)]
    unsent = []
    for path in changed_here:
        if path in remote_files:
            with remote.temporary_download(path) as download:
                if _has_same_bytes(path, download):
                    remote.adopt(download, path, remote_files[path])
                    continue
        unsent.append(path)
    return unsent


def _has_same_bytes(path: Path, other: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, other, shallow=False)


def _set_aside(file: Path, path_in_run: Path, aside: Path) -> None:
    """Move `file` into the folder `aside`, so that it is kept but out of the run's way.

    `path_in_run` is the file's place in the run, and gives its new name. The two differ where
    `file` is a temporary download.
    """
    name = path_in_run.name
    # Both sides may have a `set_aside_1/last.ckpt`. It becomes `set_aside_1-last.ckpt`, so that
    # it cannot overwrite a `last.ckpt` that is set aside with it.
    if path_in_run.parent.name.startswith(layout.SET_ASIDE):
        name = f"{path_in_run.parent.name}-{name}"
    aside.mkdir(parents=True, exist_ok=True)
    file.rename(aside / name)
