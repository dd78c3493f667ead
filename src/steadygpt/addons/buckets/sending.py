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
from pathlib import Path
from typing import Any

from steadygpt.addons.buckets import mirror, remote
from steadygpt.addons.buckets.remote import Listing, Synced
from steadygpt.runs import layout
from steadygpt.support.display import short
from steadygpt.support.files import PARTIAL_SUFFIX, stamp

log = logging.getLogger(__name__)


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
        self._synced = defaultdict(Synced, noted)

    def send(self, snapshot: Path) -> None:
        """Upload the snapshot's new files, and remove the remote ones that the run has pruned."""
        files = {}  # by `path`, the file in the snapshot
        for file in sorted(mirror.local_files(snapshot), key=_upload_order):
            files[self.run / file.relative_to(snapshot)] = file
        remote_files = remote.listing(self.run)
        only_remote = [path for path in remote_files if path not in files]
        pruned = [path for path in only_remote if self._may_remove(path, remote_files)]

        # `last.ckpt` is often a copy of a top-k file, which need not travel twice.
        arrived_top_k: dict[str, Path] = {}  # by the file's stamp
        for path, file in files.items():
            if path == self.run / layout.CHECKPOINTS / layout.LAST:
                # As in a local save, displaced top-k files go before `last.ckpt` is written.
                self._remove([old for old in pruned if _is_top_k(old)])
            version = stamp(file)
            is_new = path not in remote_files or version != self._synced[path].here
            if is_new:
                has_arrived = self._put(file, path, remote_files, arrived_top_k.get(version))
                if not has_arrived:  # the lease is lost
                    return
            # The storage now has this file's very bytes, so `last.ckpt` may be copied from it.
            if _is_top_k(path) and (is_new or self._is_known(path, remote_files)):
                arrived_top_k[version] = path
        self._remove(pruned)

    def _put(self, file: Path, path: Path, remote_files: Listing, twin: Path | None) -> bool:
        """Upload `file` as `path`. Return False if the lease is lost, and nothing was replaced.

        `twin` is a remote file with the same bytes, which an object store can copy by itself.
        """
        # Under another name first, since not every storage replaces a file in one step.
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
                storage.put_file(str(file), name_of(partial))
            if not self._holds_lease():
                return False

            # Never overwrite a checkpoint that this copy did not send or fetch. Move it aside.
            if path.suffix == ".ckpt":
                in_the_way = remote.listing(path)
                if in_the_way and not self._is_known(path, in_the_way):
                    aside = layout.next_set_aside(self.run, remote_files) / path.name
                    _rename(storage, name_of(path), name_of(aside))
                    remote_files[aside] = in_the_way[path]  # so that its folder counts as taken
                    log.info("Someone else's %s was moved to %s.", path.name, short(aside))
                # After a kill from here on, either version may be there.
                self._note(path, here="", there=in_the_way | remote.listing(partial))
            _rename(storage, name_of(partial), name_of(path))
        self._note(path, here=stamp(file), there=remote.listing(path))
        return True

    def _is_known(self, path: Path, remote_files: Listing) -> bool:
        """Tell whether the remote file is in a version that this copy has sent or fetched."""
        return remote.version_there(remote_files[path]) in self._synced[path].there

    def _note(self, path: Path, here: str, there: Listing) -> None:
        """Record a file's versions, in memory and on disk, so that a later upload knows its own.

        `here` is the stamp of the local file that was sent, or empty during an upload. `there`
        lists the remote versions that count as this copy's.
        """
        remote_versions = [remote.version_there(info) for info in there.values()]
        self._synced[path] = Synced(here, remote_versions)
        self._synced[path].write(path)

    def _may_remove(self, path: Path, remote_files: Listing) -> bool:
        """Tell whether a remote file that the snapshot lacks may be deleted from the storage.

        That holds for the remains of a cut upload, and for what this run wrote and has pruned
        since. Anything else may be someone else's.
        """
        is_left_by_cut_upload = path.name.startswith(".") and path.suffix == PARTIAL_SUFFIX
        if is_left_by_cut_upload:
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
    return layout.step_in_name(path) is not None


def _upload_order(file: Path) -> tuple[int, int]:
    """Return a key to sort by, under which no file arrives before one that it relies on.

    The order is: all else (like shards and what was set aside), `good.ckpt`, the top-k files by
    their steps, `last.ckpt`, and `run.json`.
    """
    if file.parent.name.startswith(layout.SET_ASIDE):
        return 0, 0
    step = layout.step_in_name(file)
    if step is not None:
        return 2, step
    ranks = {layout.GOOD: 1, layout.LAST: 3, layout.RECORD: 4}
    return ranks.get(file.name, 0), 0


def _rename(storage: Any, source: str, target: str) -> None:
    """Rename a remote file, and replace any that is there."""
    from fsspec import AbstractFileSystem

    # fsspec's general `mv` would take brackets in a name for a pattern.
    has_own_move = type(storage).mv is not AbstractFileSystem.mv
    if has_own_move and not remote.is_object_store(storage):
        storage.mv(source, target)
    else:
        storage.cp_file(source, target)
        storage.rm_file(source)
