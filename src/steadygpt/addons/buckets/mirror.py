"""Bringing a remote run into its local copy, to read it or to train on.

A copy with no unsent work is a cache of the remote folder. One with unsent work is never changed
for reading. If both sides have gone on, the later is trained on, and the other is set aside.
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
    if unsent := remote.unsent_run(path):
        if path.exists() and _is_ahead(unsent, _remote_files(unsent)):
            return path
        path = Place.of(path).path(REMOTE_FOR_READING)
    run = _run_of(path)
    with cache.building(cache.key("pull", str(run))):
        files = _remote_files(run)
        _drop_stale(run, files)
        remote.fetch({file: files[file] for file in files if file == path or file.parent == run})
        named = path if path != run else _best_of(run)
        if checkpoints == "one" and named in files:
            remote.fetch({named: files[named]})
        elif checkpoints != "none":
            live = [file for file in files if layout.is_live_checkpoint(run, file)]
            remote.fetch({file: files[file] for file in live})
    return path


def fetch_to_train(path: Path) -> None:
    run = remote.unsent_run(path) or _run_of(path)
    with suppress(Timeout), cache.building(cache.key("pull", str(run))):
        if (run / layout.LOCK).exists():  # if it is held, the writer here has the newest
            locks.acquire(run / layout.LOCK, timeout=0).release()
        pull(run)


def pull(run: Path) -> None:
    """Nothing else may be writing the copy."""
    files = _remote_files(run)
    if _is_ahead(run, files):
        (run / UNSENT).touch()
        _keep_local(run, files)
    elif (run / UNSENT).exists():
        _keep_remote(run, files)
    else:
        _drop_stale(run, files)
        remote.fetch(files)


def has_new_checkpoints(run: Path) -> bool:
    return any(
        layout.is_live_checkpoint(run, path) and remote.has_changed_there(path, info)
        for path, info in _remote_files(run).items()
    )


def files_in(run: Path) -> list[Path]:
    """Without entering hidden folders, which another thread may be removing."""
    found = []
    for folder, inner, names in os.walk(run):
        inner[:] = [name for name in inner if not name.startswith(".")]
        found += [path for name in names if _is_synced(path := Path(folder, name), run)]
    return found


def is_run_state(run: Path, path: Path) -> bool:
    """Whether training itself replaces or removes the file."""
    return layout.is_live_checkpoint(run, path) or layout.is_record(run, path)


def _is_synced(path: Path, run: Path) -> bool:
    """Whether a file is sent and fetched. Source is not, since it may hold keys.

    Nor are locks and half-written files, which are hidden, as is the index of torch's shards.
    """
    parts = path.relative_to(run).parts
    if parts[:1] == (layout.CODE,):
        return False
    return not any(part.startswith(".") and part != ".metadata" for part in parts)


def _remote_files(run: Path) -> Listing:
    """Not those of other subfolders: `run` may be a whole bucket."""
    return {
        path: info
        for path, info in remote.listing(run).items()
        if _is_synced(path, run)
        and (run in (path, path.parent) or run / CHECKPOINTS in path.parents)
    }


def _run_of(path: Path) -> Path:
    if path.parent.name == CHECKPOINTS and path.suffix == ".ckpt":
        return path.parent.parent
    return path.parent if path.name == RECORD else path


def _best_of(run: Path) -> Path:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return run / json.loads((run / RECORD).read_bytes())["best_checkpoint"]
    return run


def _drop_stale(run: Path, files: Listing) -> None:
    for stale in {run, *run.glob("*"), *files_in(run / CHECKPOINTS)} - files.keys():
        if stale.is_file() and _is_synced(stale, run) and not remote.unsent_run(stale):
            stale.unlink()
            remote.forget(stale)


# Where both sides may have gone on


def _is_ahead(run: Path, files: Listing) -> bool:
    last, is_unsent = run / CHECKPOINTS / LAST, (run / UNSENT).exists()
    if last not in files or not remote.has_changed_there(last, files[last]):
        return is_unsent
    has_gone_on = is_unsent and remote.has_changed_here(last)
    # If no other writer has had the lease, the remote file was put there by hand, and may be old.
    if not (has_gone_on or (last.exists() and lease.is_ours(run, lease.read(run)))):
        return False
    with cache.building(cache.key(str(last))) as scratch:
        return _step_of(last) > _step_of(remote.get(last, scratch / LAST))


def _step_of(checkpoint: Path) -> int:
    import torch  # `report` and `compare` seldom come here

    with suppress(Exception):  # damage surfaces as almost any error
        return int(torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["global_step"])
    return -1


def _keep_local(run: Path, files: Listing) -> None:
    """The copy goes on. A remote file that is in its way is set aside here, and sent back so."""
    changed = {path: info for path, info in files.items() if remote.has_changed_there(path, info)}
    aside, has_forked = layout.next_set_aside(run, files), run / CHECKPOINTS / LAST in changed
    for path, info in changed.items():
        with cache.building(cache.key(str(path))) as scratch:
            theirs = remote.get(path, scratch / "file")
            is_in_the_way = remote.has_changed_here(path) or (
                has_forked and is_run_state(run, path)
            )
            if not is_in_the_way or _is_same(path, theirs):
                remote.adopt(theirs, path, info)
                continue
            if has_forked or not layout.is_record(run, path):
                _set_aside(theirs, path, aside)
            remote.Synced("", [remote.version_there(info)]).write(path)  # so it may be replaced
    if aside.exists():
        log.info("This machine has the later work. What the storage had goes to %s.", short(aside))


def _keep_remote(run: Path, files: Listing) -> None:
    """The remote run goes on. Unsent checkpoints are set aside, with their records."""
    unsent = [path for path in files_in(run) if remote.has_changed_here(path)]
    for path in [path for path in unsent if path in files]:
        with cache.building(cache.key(str(path))) as scratch:
            if _is_same(path, theirs := remote.get(path, scratch / "file")):
                remote.adopt(theirs, path, files[path])
                unsent.remove(path)
    aside = layout.next_set_aside(run, files)
    has_forked = any(layout.is_live_checkpoint(run, path) for path in unsent)
    for path in unsent:
        if layout.is_record(run, path) and not has_forked:
            path.unlink()
        elif path in files or is_run_state(run, path):
            _set_aside(path, path, aside)
    for path in files_in(run):
        if path in files:
            is_stale = remote.has_changed_there(path, files[path])
        else:
            is_stale = is_run_state(run, path)
        if is_stale:
            path.unlink()
            remote.forget(path)
    remote.fetch(files)
    if aside.exists():
        log.info("The storage has the later work. What was not sent goes to %s.", short(aside))


def _is_same(path: Path, other: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, other, shallow=False)


def _set_aside(file: Path, place: Path, aside: Path) -> None:
    """Each side may have had a `set_aside_1` of its own."""
    is_aside = place.parent.name.startswith(layout.SET_ASIDE)
    aside.mkdir(parents=True, exist_ok=True)
    file.rename(aside / (f"{place.parent.name}-{place.name}" if is_aside else place.name))
