"""Sending a run's local copy to its remote folder, in a thread, while training goes on."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steadygpt.data import remote
from steadygpt.errors import RunError, UserError
from steadygpt.runs import mirror
from steadygpt.support import locks
from steadygpt.support.display import duration, short
from steadygpt.support.files import UNSENT, link_or_copy, url_of

OUTBOX, _EVENTS = ".outbox", "events.out."
LONGEST_PAUSE = 30.0  # between two tries of an upload
SECONDS_TO_FINISH = 600.0  # how long a run that has ended waits for a storage that fails

log = logging.getLogger(__name__)
_uploaders: dict[Path, "_Uploader"] = {}


@contextmanager
def uploading(run: Path) -> Iterator[None]:
    """Be the remote run's only writer. At the end, wait until it has everything."""
    if not url_of(run):
        yield
        return
    mirror.take_lease(run)
    uploader = _uploaders[run] = _Uploader(run)
    try:
        yield
    finally:
        del _uploaders[run]
        uploader.finish()


def changed(run: Path) -> None:
    """Call it whenever the folder is in a state that could be resumed."""
    if uploader := _uploaders.get(run):
        uploader.offer()


def _upload_order(path: Path) -> tuple[int, int]:
    """No file arrives before one that it relies on, so a cut upload leaves a run that resumes."""
    if path.name.startswith("step=") and path.suffix == ".ckpt":
        return 2, path.stat().st_mtime_ns
    return {"good.ckpt": 1, "last.ckpt": 3, "run.json": 4}.get(path.name, 0), 0


class _Uploader:
    def __init__(self, run: Path) -> None:
        self.run, self._turn = run, threading.Condition()
        self._waiting: Path | None = None  # the newest snapshot, if it has not been sent
        self._is_sending = self._is_lost = False
        self._failing_since: float | None = None
        self._closed = threading.Event()
        self._sent: dict[Path, tuple[int, int]] = {}  # each file's size and time
        for path, info in remote.listing(run).items():  # these are new or grow, and never change
            is_final = path.name.startswith(("step=", _EVENTS)) or path.suffix == ".distcp"
            if is_final and path.exists() and path.stat().st_size == info["size"]:
                self._sent[path] = info["size"], path.stat().st_mtime_ns
        self._earlier_events = {path.name for path in run.glob(f"{_EVENTS}*")}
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
                # This launch appends to its own event file.
                grows = path.parent == self.run and path.name not in self._earlier_events
                (shutil.copy2 if grows else link_or_copy)(path, target)
        with self._turn:
            outdated, self._waiting = self._waiting, snapshot
            self._turn.notify_all()
        if outdated:
            shutil.rmtree(outdated, ignore_errors=True)

    def _require_lease(self) -> None:
        if self._is_lost:
            raise RunError(f"Another process has taken over {short(self.run)}, so this one ends.")

    def _holds_lease(self) -> bool:
        if not self._is_lost and (lease := mirror.read_lease(self.run)):
            self._is_lost = not mirror.is_ours(self.run, lease)
        return not self._is_lost

    def _renew(self) -> None:
        while not self._closed.wait(locks.LEASE_SECONDS / 5):
            with suppress(UserError, OSError):
                if self._holds_lease():
                    mirror.write_lease(self.run, held=True)

    def _work(self) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: self._waiting or self._closed.is_set())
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
                    log.warning(
                        "%s\nThe run is safe on this machine, and it will try again.", error
                    )
                self._failing_since = self._failing_since or time.monotonic()
            with self._turn:
                if self._failing_since and not self._waiting:
                    self._waiting = snapshot
                else:
                    shutil.rmtree(snapshot, ignore_errors=True)
                self._is_sending = False
                self._turn.notify_all()
            if self._failing_since:
                failing = time.monotonic() - self._failing_since
                self._closed.wait(min(LONGEST_PAUSE, max(0.5, failing / 2)))

    def _send(self, snapshot: Path) -> None:
        files = sorted(mirror.files_in(snapshot), key=_upload_order)
        places = {file: self.run / file.relative_to(snapshot) for file in files}
        there = remote.listing(self.run)
        arrived: dict[int, str] = {}  # by inode
        with remote.storage_of(self.run) as (storage, folder):

            def name_of(place: Path) -> str:
                return f"{folder}/{place.relative_to(self.run).as_posix()}"

            for file, place in places.items():
                stat, name = file.stat(), name_of(place)
                if place not in there or self._sent.get(place) != (stat.st_size, stat.st_mtime_ns):
                    # Under another name first: not every storage replaces a file in one step.
                    parent, _, last = name.rpartition("/")
                    partial = f"{parent}/.{last}.partial"
                    storage.makedirs(parent, exist_ok=True)
                    if stat.st_ino in arrived:  # `last.ckpt` is often a top-k file too
                        storage.cp_file(arrived[stat.st_ino], partial)
                    else:
                        storage.put_file(str(file), partial)
                    if not self._holds_lease():
                        return
                    storage.mv(partial, name)
                    self._sent[place] = stat.st_size, stat.st_mtime_ns
                if stat.st_ino and storage.async_impl:  # the object stores, which can all copy
                    arrived[stat.st_ino] = name
            gone = [place for place in there.keys() - places.values() if self._prunes(place)]
            if gone and self._holds_lease():
                for place in gone:
                    with suppress(FileNotFoundError):
                        storage.rm_file(name_of(place))

    def _prunes(self, place: Path) -> bool:
        is_checkpoint = self.run / "checkpoints" in place.parents and mirror.is_live(place)
        return is_checkpoint or place.name.startswith(_EVENTS) or place.suffix == ".partial"

    def finish(self) -> None:
        began = time.monotonic()
        try:
            self.offer()
            with self._turn:
                if not self._turn.wait_for(lambda: not (self._waiting or self._is_sending), 5):
                    log.info("Waiting for the upload to %s.", short(self.run))
                while self._waiting or self._is_sending:
                    self._turn.wait(0.5)
                    waited = time.monotonic() - max(began, self._failing_since or time.monotonic())
                    if waited > SECONDS_TO_FINISH:
                        raise RunError(
                            f"Uploading to {short(self.run)} has failed for {duration(waited)}. "
                            f"The run is whole in {self.run}. Resume it on this machine to send it."
                        )
            self._require_lease()
        finally:
            self._closed.set()
            with self._turn:
                self._turn.notify_all()
        for thread in self._threads:
            thread.join()
        (self.run / UNSENT).unlink()
        with suppress(UserError):  # it will run out by itself
            mirror.write_lease(self.run, held=False)
