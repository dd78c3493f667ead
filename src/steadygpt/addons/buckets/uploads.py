"""Sending a run's local copy to its remote folder, in a thread, while training goes on."""

import logging
import math
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from steadygpt.addons.buckets import lease, mirror, remote
from steadygpt.errors import Interrupted, RunError, UserError
from steadygpt.runs import layout
from steadygpt.support import locks
from steadygpt.support.display import duration, short
from steadygpt.support.files import PARTIAL_SUFFIX, UNSENT, link_or_copy, stamp
from steadygpt.support.held_folders import is_in_place, require_in_place

OUTBOX = ".outbox"
LONGEST_PAUSE = 30.0  # between two tries of an upload
SECONDS_TO_FINISH = 600.0  # how long a run that has ended waits for a storage that fails
SECONDS_AFTER_A_SIGNAL = 3.0
_WILL_RETRY = "The run is safe on this machine, and it will try again."

log = logging.getLogger(__name__)
_uploaders: dict[Path, "_Uploader"] = {}


@contextmanager
def uploading(run: Path, stop_signal: Callable[[], int | None]) -> Iterator[None]:
    """Be the remote run's only writer. At the end, wait until it has everything, or a signal."""
    lease.take(run)
    if mirror.has_new_checkpoints(run):  # the last writer has saved since this one looked
        mirror.pull(run)
    uploader = _uploaders[run] = _Uploader(run)
    stopped_by = 0
    try:
        yield
    except Interrupted as interruption:
        stopped_by = interruption.signal_number
        raise
    finally:
        del _uploaders[run]
        uploader.finish(stop_signal, stopped_by)


def send_soon(run: Path) -> None:
    """Call it whenever the folder is in a state that could be resumed."""
    if uploader := _uploaders.get(run):
        uploader.offer()


def _upload_order(path: Path) -> tuple[int, int]:
    """No file arrives before one that it relies on, so a cut upload leaves a run that resumes."""
    if path.parent.name.startswith(layout.SET_ASIDE):
        return 0, 0
    if (step := layout.step_in_name(path)) is not None:
        return 2, step
    return {layout.GOOD: 1, layout.LAST: 3, layout.RECORD: 4}.get(path.name, 0), 0


def _rename(storage: Any, source: str, target: str) -> None:
    """fsspec's own `mv` would take brackets in a name for a pattern."""
    from fsspec import AbstractFileSystem

    if storage.async_impl or type(storage).mv is AbstractFileSystem.mv:
        storage.cp_file(source, target)
        storage.rm_file(source)
    else:
        storage.mv(source, target)


class _Uploader:
    def __init__(self, run: Path) -> None:
        self.run, self._condition = run, threading.Condition()
        self._waiting: Path | None = None  # the newest snapshot, if it has not been sent
        self._is_sending = self._is_lost = False
        self._failing_since: float | None = None
        self._closed = threading.Event()
        # The remote files that this copy has sent or fetched. No other is replaced or removed.
        synced = {path: remote.Synced.of(path) for path in remote.listing(run)}
        self._ours = defaultdict(remote.Synced, synced)
        self._earlier_events = {path.name for path in run.glob(f"{layout.EVENTS}*")}
        shutil.rmtree(run / OUTBOX, ignore_errors=True)
        (run / OUTBOX).mkdir()
        (run / UNSENT).touch()
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._work, self._renew)]
        for thread in self._threads:
            thread.start()

    def offer(self) -> None:
        """Takes a snapshot, since the files will be replaced while they are being sent."""
        self._require_lease()
        snapshot = Path(tempfile.mkdtemp(dir=self.run / OUTBOX))
        for path in mirror.files_in(self.run):
            target = snapshot / path.relative_to(self.run)
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                if path.parent == self.run and path.name not in self._earlier_events:
                    shutil.copy2(path, target)  # this launch appends to its own event file
                else:
                    link_or_copy(path, target)
        with self._condition:
            outdated, self._waiting = self._waiting, snapshot
            self._condition.notify_all()
        if outdated:
            shutil.rmtree(outdated, ignore_errors=True)

    def _require_lease(self) -> None:
        require_in_place(self.run)
        if self._is_lost:
            raise RunError(f"Another process has taken over {short(self.run)}, so this one ends.")

    def _holds_lease(self) -> bool:
        if not is_in_place(self.run):  # the id by which the lease knows this copy has moved too
            return False
        if not self._is_lost and (held := lease.read(self.run)):
            self._is_lost = not lease.is_ours(self.run, held)
        return not self._is_lost

    def _renew(self) -> None:
        while not self._closed.wait(locks.LEASE_SECONDS / 5):
            with suppress(UserError, OSError):
                if self._holds_lease():
                    lease.write(self.run, held=True)

    def _work(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._waiting or self._closed.is_set())
                if self._closed.is_set() or not (snapshot := self._waiting):
                    return
                self._waiting, self._is_sending = None, True
            try:
                self._send(snapshot)
                if self._failing_since:
                    log.warning("Uploading works again.")
                self._failing_since = None
            except (UserError, OSError) as error:
                if not self._failing_since:
                    log.warning("%s\n%s", error, _WILL_RETRY)
                    self._failing_since = time.monotonic()
            with self._condition:
                if self._failing_since and not self._waiting:
                    self._waiting = snapshot
                else:
                    shutil.rmtree(snapshot, ignore_errors=True)
                self._is_sending = False
                self._condition.notify_all()
            if self._failing_since:
                failing = time.monotonic() - self._failing_since
                self._closed.wait(min(LONGEST_PAUSE, max(0.5, failing / 2)))

    def _send(self, snapshot: Path) -> None:
        files = sorted(mirror.files_in(snapshot), key=_upload_order)
        places = {self.run / file.relative_to(snapshot): file for file in files}
        there = remote.listing(self.run)
        gone = [place for place in there if place not in places and self._prunes(place, there)]
        arrived: dict[str, Path] = {}  # `last.ckpt` is often a copy of a top-k file
        for place, file in places.items():
            if place == self.run / layout.CHECKPOINTS / layout.LAST:  # in the order of a save
                self._remove([each for each in gone if layout.step_in_name(each) is not None])
            version = stamp(file)
            is_new = place not in there or version != self._ours[place].here
            if is_new and not self._put(file, place, there, arrived.get(version)):
                return
            if layout.step_in_name(place) is not None and (is_new or self._is_ours(place, there)):
                arrived[version] = place
        self._remove(gone)

    def _is_ours(self, place: Path, there: remote.Listing) -> bool:
        return remote.version_there(there[place]) in self._ours[place].there

    def _record(self, place: Path, here: str, there: remote.Listing) -> None:
        self._ours[place] = remote.Synced(here, [*map(remote.version_there, there.values())])
        self._ours[place].write(place)

    def _put(self, file: Path, place: Path, there: remote.Listing, duplicate: Path | None) -> bool:
        """Under another name first, since not every storage replaces a file in one step."""
        partial = place.with_name(f".{place.name}{PARTIAL_SUFFIX}")
        with remote.storage_of(self.run) as (storage, folder):

            def name_of(path: Path) -> str:
                name = f"{folder}/{path.relative_to(self.run).as_posix()}"
                remote.make_folder(storage, name.rpartition("/")[0])
                return name

            if duplicate and storage.async_impl and place.name == layout.LAST:
                storage.cp_file(name_of(duplicate), name_of(partial))
            else:
                storage.put_file(str(file), name_of(partial))
            if not self._holds_lease():
                return False
            if place.suffix == ".ckpt":
                if (now := remote.listing(place)) and not self._is_ours(place, now):
                    aside = layout.next_set_aside(self.run, there) / place.name
                    _rename(storage, name_of(place), name_of(aside))
                    there[aside] = now[place]
                    log.info("Someone else's %s was moved to %s.", place.name, short(aside))
                # After a kill from here on, either version may be there.
                self._record(place, "", now | remote.listing(partial))
            _rename(storage, name_of(partial), name_of(place))
        self._record(place, stamp(file), remote.listing(place))
        return True

    def _prunes(self, place: Path, there: remote.Listing) -> bool:
        if place.name.startswith(".") and place.suffix == PARTIAL_SUFFIX:
            return True
        is_shard = place.parent.parent == self.run / layout.CHECKPOINTS / layout.SHARDS
        return (is_shard or mirror.is_run_state(self.run, place)) and self._is_ours(place, there)

    def _remove(self, places: list[Path]) -> None:
        if not (places and self._holds_lease()):
            return
        for place in places:
            with remote.storage_of(place) as (storage, name), suppress(FileNotFoundError):
                storage.rm_file(name)
            self._ours.pop(place, None)
            remote.forget(place)

    def _wait_for_the_rest(self, stop_signal: Callable[[], int | None], stopped_by: int) -> None:
        """A run that a signal has stopped still sends its last save, if the storage works."""
        began, deadline, has_told = time.monotonic(), math.inf, False
        kept = f"The run is whole in {self.run}. Resume it on this machine to send it."
        while not self._condition.wait_for(lambda: not (self._waiting or self._is_sending), 0.2):
            now = time.monotonic()
            if now > began + 5 and not has_told:
                log.info("Waiting for the upload to %s.", short(self.run))
                has_told = True
            if number := stop_signal() or (stopped_by if self._failing_since else 0):
                deadline = min(deadline, now + SECONDS_AFTER_A_SIGNAL)
                if now >= deadline:
                    log.warning("Stopped before the upload had ended. %s", kept)
                    raise Interrupted(number)
            if (failing := now - max(began, self._failing_since or now)) > SECONDS_TO_FINISH:
                raise RunError(
                    f"Uploading to {short(self.run)} has failed for {duration(failing)}. {kept}"
                )

    def finish(self, stop_signal: Callable[[], int | None], stopped_by: int) -> None:
        try:
            self.offer()
            with self._condition:
                self._wait_for_the_rest(stop_signal, stopped_by)
            self._require_lease()
        finally:
            self._closed.set()
            with self._condition:
                self._condition.notify_all()
        for thread in self._threads:
            thread.join()
        (self.run / UNSENT).unlink()
        with suppress(UserError):  # it will run out by itself
            lease.write(self.run, held=False)
