"""Making a remote run equal to a snapshot of its local copy, one file at a time.

An upload may be cut off after any file, and must leave a run that resumes. Only remote files that
this copy has sent or fetched are replaced or removed.

A remote run is trained in its *copy*, a folder in this machine's cache. A *snapshot* is a folder
with the copy's files as they were at one moment. A *top-k* file is a checkpoint that is kept for
its score. The *lease* is the right to be the remote run's only writer.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

from steadygpt.addons.buckets import mirror, remote
from steadygpt.addons.buckets.remote import Listing, Synced
from steadygpt.runs import layout, setting_aside
from steadygpt.support.display import short
from steadygpt.support.files import PARTIAL_SUFFIX, stamp

log = logging.getLogger(__name__)


class _Rank(IntEnum):
    """The kinds of file in a run, in the order in which they are uploaded."""

    OTHER = 0  # like shards, and checkpoints that were set aside
    GOOD = 1  # good.ckpt, which a diverged run can go back to
    TOP_K = 2
    LAST = 3
    RECORD = 4  # run.json


class Sender:
    """Sends snapshots of one run. A `path` is a file's place in the run's local copy."""

    def __init__(self, run: Path, holds_lease: Callable[[], bool]) -> None:
        """Read which version of each remote file this copy has last sent or fetched.

        `holds_lease` is asked before a remote file is replaced or removed, since another machine
        may have taken over.
        """
        self.run = run
        self._holds_lease = holds_lease
        noted = {path: Synced.read(path) for path in remote.listing(run)}
        # A file without a note gets an empty `Synced`, so it counts as never sent or fetched.
        self._synced = defaultdict(Synced, noted)

    def send(self, snapshot: Path) -> None:
        """Upload what is new in `snapshot`, a frozen copy of the run, and delete what it pruned."""
        snapshot_files = {}  # from a file's path in the run to its path in the snapshot
        for file in sorted(mirror.local_files(snapshot), key=_upload_order):
            snapshot_files[self.run / file.relative_to(snapshot)] = file
        remote_files = remote.listing(self.run)
        only_remote = [path for path in remote_files if path not in snapshot_files]
        pruned = [path for path in only_remote if self._may_remove(path, remote_files)]

        # `last.ckpt` is often the same file as a top-k checkpoint, with the same stamp (size and
        # time). The storage can then copy that remote twin, which saves a second upload.
        remote_top_k_by_stamp: dict[str, Path] = {}
        for path, file in snapshot_files.items():
            if path == self.run / layout.CHECKPOINTS / layout.LAST:
                # As in a local save, pruned top-k files are removed before `last.ckpt` is written.
                self._remove([old for old in pruned if _is_top_k(old)])
            file_stamp = stamp(file)
            needs_upload = path not in remote_files or file_stamp != self._synced[path].here
            if needs_upload:
                twin = remote_top_k_by_stamp.get(file_stamp)
                has_arrived = self._put(file, path, remote_files, twin)
                if not has_arrived:  # the lease is lost
                    return
            # A remote top-k file can be a twin only if it is sure to have the local file's bytes.
            if _is_top_k(path) and (needs_upload or self._is_known(path, remote_files)):
                remote_top_k_by_stamp[file_stamp] = path
        self._remove(pruned)

    def _put(
        self, snapshot_file: Path, path: Path, remote_files: Listing, twin: Path | None
    ) -> bool:
        """Upload a file as `path`. Return False, with nothing replaced, if the lease is lost.

        `twin` is a remote file with the same bytes, if any. An object store copies it to make
        `last.ckpt`, the only file that duplicates another, which saves the upload.
        """
        # Upload under a temporary name, since not every storage replaces a file atomically.
        partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
        with remote.opened(self.run) as (storage, run_name):

            def name_of(target: Path) -> str:
                """Return a file's name in the storage, and make its folder there."""
                name = f"{run_name}/{target.relative_to(self.run).as_posix()}"
                remote.make_folder(storage, name.rpartition("/")[0])
                return name

            if twin and remote.is_object_store(storage) and path.name == layout.LAST:
                storage.cp_file(name_of(twin), name_of(partial))
            else:
                storage.put_file(str(snapshot_file), name_of(partial))
            if not self._holds_lease():
                return False

            # Never overwrite a checkpoint that this copy did not send or fetch. Move it aside.
            if path.suffix == ".ckpt":
                existing_file = remote.listing(path)  # {path: info}, or {} if there is none
                if existing_file and not self._is_known(path, existing_file):
                    aside = setting_aside.next_set_aside(self.run, remote_files) / path.name
                    _rename(storage, name_of(path), name_of(aside))
                    remote_files[aside] = existing_file[path]  # so that its folder counts as taken
                    log.info("Someone else's %s was moved to %s.", path.name, short(aside))
                # A kill during the rename leaves the old remote version or the new one. Note both
                # as this copy's, so that the next upload takes neither for someone else's.
                self._note(path, here="", there=existing_file | remote.listing(partial))
            _rename(storage, name_of(partial), name_of(path))
        self._note(path, here=stamp(snapshot_file), there=remote.listing(path))
        return True

    def _is_known(self, path: Path, remote_files: Listing) -> bool:
        """Tell whether the remote file is in a version that this copy has sent or fetched."""
        return remote.version_there(remote_files[path]) in self._synced[path].there

    def _note(self, path: Path, here: str, there: Listing) -> None:
        """Record a file's versions, in memory and on disk, for later uploads to compare with.

        `here` is the stamp of the local file that was sent, or empty during an upload. `there`
        lists the remote versions that count as this copy's.
        """
        remote_versions = [remote.version_there(info) for info in there.values()]
        self._synced[path] = Synced(here, remote_versions)
        self._synced[path].write(path)

    def _may_remove(self, path: Path, remote_files: Listing) -> bool:
        """Tell whether a remote file that the snapshot lacks may be deleted from the storage.

        That holds for the remains of an interrupted upload, and for what this run wrote and has
        pruned since. Anything else may be someone else's.
        """
        is_partial_upload = path.name.startswith(".") and path.suffix == PARTIAL_SUFFIX
        if is_partial_upload:
            return True
        is_shard = path.parent.parent == self.run / layout.CHECKPOINTS / layout.SHARDS
        is_written_by_training = is_shard or mirror.is_run_state(self.run, path)
        return is_written_by_training and self._is_known(path, remote_files)

    def _remove(self, paths: list[Path]) -> None:
        """Remove these files from the storage, unless the lease is lost."""
        if not paths or not self._holds_lease():
            return
        for path in paths:
            with remote.opened(path) as (storage, name), suppress(FileNotFoundError):
                storage.rm_file(name)
            self._synced.pop(path, None)
            remote.forget(path)


def _is_top_k(path: Path) -> bool:
    """Tell whether a file is a checkpoint kept for its score. Only those are named by step."""
    return layout.step_in_name(path) is not None


def _upload_order(file: Path) -> tuple[int, int]:
    """Return the sort key (rank, step), so that no file arrives before a file that it relies on.

    For example, `run.json` (`RECORD`) names checkpoints, so it is uploaded last.
    """
    if file.parent.name.startswith(layout.SET_ASIDE):  # only a backup, whatever its name
        return _Rank.OTHER, 0
    step = layout.step_in_name(file)
    if step is not None:
        return _Rank.TOP_K, step
    ranks = {layout.GOOD: _Rank.GOOD, layout.LAST: _Rank.LAST, layout.RECORD: _Rank.RECORD}
    return ranks.get(file.name, _Rank.OTHER), 0


def _rename(storage: Any, source: str, target: str) -> None:
    """Rename a remote file, and replace any that is there."""
    from fsspec import AbstractFileSystem

    # fsspec's general `mv` would take brackets in a name for a pattern. So `mv` is used only if the
    # filesystem overrides it. An object store cannot rename, so it always copies and deletes.
    has_own_move = type(storage).mv is not AbstractFileSystem.mv
    if has_own_move and not remote.is_object_store(storage):
        storage.mv(source, target)
    else:
        storage.cp_file(source, target)
        storage.rm_file(source)
