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
from steadygpt.runs import layout
from steadygpt.runs.layout import CHECKPOINTS, LAST, RECORD
from steadygpt.seams.storage import WhichCheckpoints
from steadygpt.support import locks
from steadygpt.support.display import short
from steadygpt.support.files import REMOTE_FOR_READING, UNSENT
from steadygpt.support.places import Place

log = logging.getLogger(__name__)


def fetch_to_read(path: Path, checkpoints: WhichCheckpoints) -> Path:
    """Fetch a run, a model or a file, and return where it can be read.

    `checkpoints` is "none", "all", or "one": the checkpoint that `path` names, or else the best.
    """
    unsent_run = remote.unsent_run(path)
    if unsent_run:
        if path.exists() and _is_copy_ahead(unsent_run, _remote_files(unsent_run)):
            return path  # the copy is newer than anything that could be fetched
        # Reading must not disturb unsent work, so the remote files go into a second copy.
        path = Place.of(path).path(REMOTE_FOR_READING)

    run = _run_of(path)
    # This lock lets only one process at a time fetch the run.
    with cache.building(cache.key("pull", str(run))):
        remote_files = _remote_files(run)
        _drop_stale(run, remote_files)

        # First the named file and the run's small files, since run.json says which is the best.
        first_files = [file for file in remote_files if file == path or file.parent == run]
        remote.fetch({file: remote_files[file] for file in first_files})
        if checkpoints == "none":
            return path

        named = _best_checkpoint(run) if path == run else path
        if checkpoints == "one" and named in remote_files:
            wanted = [named]
        else:
            # All were asked for, or the one that was named is not there.
            wanted = [file for file in remote_files if layout.is_live_checkpoint(run, file)]
        remote.fetch({file: remote_files[file] for file in wanted})
    return path


def fetch_to_train(path: Path) -> None:
    """Pull the run that `path` belongs to, unless a process of this machine is writing it.

    A run that is being written is left as it is. `cache.building` serves only as a lock here.
    """
    run = remote.unsent_run(path) or _run_of(path)
    with suppress(Timeout), cache.building(cache.key("pull", str(run))):
        if (run / layout.LOCK).exists():
            # This raises Timeout if the lock is held, and then the copy is the newest already.
            locks.acquire(run / layout.LOCK, timeout=0).release()
        pull(run)


def pull(run: Path) -> None:
    """Bring the copy up to date for training, from whichever side has the later work.

    Nothing else may be writing the copy meanwhile.
    """
    remote_files = _remote_files(run)
    if _is_copy_ahead(run, remote_files):
        (run / UNSENT).touch()  # so that no later fetch replaces its files
        _go_on_from_copy(run, remote_files)
    elif (run / UNSENT).exists():
        _go_on_from_storage(run, remote_files)
    else:
        _drop_stale(run, remote_files)
        remote.fetch(remote_files)


def has_new_checkpoints(run: Path) -> bool:
    """Tell whether the storage has a checkpoint that this copy has neither sent nor fetched."""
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
    """Tell whether training itself replaces or removes this file.

    Such files belong to one line of training, so those of the two sides must not be mixed.
    """
    return layout.is_live_checkpoint(run, path) or layout.is_record(run, path)


def _is_synced(run: Path, path: Path) -> bool:
    """Tell whether a file of a run is sent and fetched."""
    names = path.relative_to(run).parts
    if names[:1] == (layout.CODE,):  # an earlier release's copy of source, which may hold secrets
        return False
    # Locks and half-written files are hidden. So is the index of torch's shards, which is sent.
    return not any(name.startswith(".") and name != ".metadata" for name in names)


def _run_of(path: Path) -> Path:
    """Return the run's folder for a checkpoint or a `run.json`, and any other path as it is."""
    if path.parent.name == CHECKPOINTS and path.suffix == ".ckpt":
        return path.parent.parent
    return path.parent if path.name == RECORD else path


def _best_checkpoint(run: Path) -> Path:
    """Return the checkpoint that `run.json` calls the best, or `run` itself if it names none."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((run / RECORD).read_bytes())
        return run / record["best_checkpoint"]
    return run


def _drop_stale(run: Path, remote_files: Listing) -> None:
    """Remove the copies of files that the storage no longer has, unless they are unsent work.

    Otherwise a checkpoint that the remote run has pruned would still be found here.
    """
    copies = {run, *run.glob("*"), *local_files(run / CHECKPOINTS)}  # `run` may be a lone file
    for path in copies - remote_files.keys():
        if path.is_file() and _is_synced(run, path) and not remote.unsent_run(path):
            path.unlink()
            remote.forget(path)


# Where both sides may have gone on


def _is_copy_ahead(run: Path, remote_files: Listing) -> bool:
    """Tell whether the local copy has later work than the storage, going by `last.ckpt`."""
    last = run / CHECKPOINTS / LAST
    is_unsent = (run / UNSENT).exists()
    has_changed_there = last in remote_files and remote.has_changed_there(last, remote_files[last])
    if not has_changed_there:
        return is_unsent  # the storage has stood still, so any unsent work is the later

    # The storage has another last.ckpt. That is the later one, unless this copy has trained on too,
    # or nobody else has had the lease, in which case it was put there by hand and may be old.
    has_trained_on = is_unsent and remote.has_changed_here(last)
    may_be_ahead = has_trained_on or (last.exists() and lease.names_this_copy(run, lease.read(run)))
    if not may_be_ahead:
        return False
    with remote.temporary_download(last) as remote_last:
        return _step_of(last) > _step_of(remote_last)


def _step_of(checkpoint: Path) -> int:
    """Read the step at which a checkpoint was saved, or return -1 if it is damaged."""
    import torch  # slow to import, and `report` and `compare` seldom need this function

    with suppress(Exception):  # damage surfaces as almost any error
        return int(torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["global_step"])
    return -1


def _go_on_from_copy(run: Path, remote_files: Listing) -> None:
    """Take the storage's new files into a copy that is ahead, and set aside those that clash.

    What is set aside here reaches the storage with the next upload, so nothing is lost there.
    """
    changed_there = {
        path: info for path, info in remote_files.items() if remote.has_changed_there(path, info)
    }
    aside = layout.next_set_aside(run, remote_files)
    has_forked = run / CHECKPOINTS / LAST in changed_there  # both sides have trained on
    for path, info in changed_there.items():
        with remote.temporary_download(path) as download:
            # A file clashes if both sides changed it, or it is from the storage's line of training.
            clashes = remote.has_changed_here(path) or (has_forked and is_run_state(run, path))
            if not clashes or _has_same_bytes(path, download):
                remote.adopt(download, path, info)
                continue
            # A record is worth keeping only beside the checkpoints that it describes.
            if has_forked or not layout.is_record(run, path):
                _set_aside(download, path, aside)
            # Note the remote version as seen, so that an upload may replace it.
            remote.Synced(here="", there=[remote.version_there(info)]).write(path)
    if aside.exists():
        log.info("This machine has the later work. What the storage had goes to %s.", short(aside))


def _go_on_from_storage(run: Path, remote_files: Listing) -> None:
    """Bring a copy with older unsent work into line with the storage, and set that work aside."""
    unsent = _unsent_files(run, remote_files)
    aside = layout.next_set_aside(run, remote_files)
    has_forked = any(layout.is_live_checkpoint(run, path) for path in unsent)
    # Clear away the unsent files that belong to the older training, or that the storage also has.
    for path in unsent:
        # A record is worth keeping only beside the checkpoints that it describes.
        if layout.is_record(run, path) and not has_forked:
            path.unlink()
        elif path in remote_files or is_run_state(run, path):
            _set_aside(path, path, aside)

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

    A changed file whose bytes the storage already has is left out, and is noted as being in step.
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
    # Each side may have had a `set_aside_1` of its own, whose files must keep apart from others.
    if path_in_run.parent.name.startswith(layout.SET_ASIDE):
        name = f"{path_in_run.parent.name}-{name}"
    aside.mkdir(parents=True, exist_ok=True)
    file.rename(aside / name)
