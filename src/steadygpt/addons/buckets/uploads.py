"""Sending a run's local copy to its remote folder, in a thread, while training goes on.

The *copy* is the folder in this machine's cache in which the run trains. A *snapshot* is a folder
with the copy's files as they were at one moment. The *lease* is a file in the storage that names
the run's only writer, and that runs out unless it is renewed.
"""

import logging
import math
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steadygpt.addons.buckets import lease, mirror
from steadygpt.addons.buckets.sending import Sender
from steadygpt.errors import Interrupted, RunError, UserError
from steadygpt.runs import layout
from steadygpt.seams.storage import StopSignal
from steadygpt.support import locks
from steadygpt.support.display import duration, short
from steadygpt.support.files import UNSENT, link_or_copy
from steadygpt.support.held_folders import is_in_place, require_in_place

OUTBOX = ".outbox"  # the folder of the snapshots, in the run's copy
SHORTEST_PAUSE_SECONDS = 0.5  # between two tries of an upload
LONGEST_PAUSE_SECONDS = 30.0
SECONDS_TO_FINISH = 600.0  # how long a run that has ended waits for a storage that fails
SECONDS_AFTER_A_SIGNAL = 3.0  # and how long once it has been told to stop
_SECONDS_BEFORE_NOTICE = 5  # a shorter wait at the end is not worth a line
_POLL_SECONDS = 0.2
_RENEWALS_PER_LEASE = 5
_WILL_RETRY = "The run is safe on this machine, and it will try again."

log = logging.getLogger(__name__)
_uploaders: dict[Path, "_Uploader"] = {}  # by the run that each one sends


@contextmanager
def uploading(run: Path, stop_signal: StopSignal) -> Iterator[None]:
    """Lock the remote run with a lease, and upload in the background while the block lasts.

    On leaving, wait until the storage has everything. `stop_signal` returns the number of any
    signal that asks to stop, and such a signal cuts that wait short.
    """
    lease.take(run)
    # The previous writer may have saved again since this process fetched the run.
    if mirror.has_new_checkpoints(run):
        mirror.pull(run)
    uploader = _Uploader(run)
    _uploaders[run] = uploader
    stopped_by = None
    try:
        yield
    except Interrupted as interruption:
        stopped_by = interruption.signal_number
        raise
    finally:
        del _uploaders[run]
        uploader.finish(stop_signal, stopped_by)


def send_soon(run: Path) -> None:
    """Queue the run as it is now for sending, if this process is its writer."""
    if run in _uploaders:
        _uploaders[run].queue_snapshot()


class _Uploader:
    """Two threads for one run: one sends its newest snapshot, and the other renews its lease."""

    def __init__(self, run: Path) -> None:
        """Mark the copy as having unsent work, and start both threads."""
        self.run = run
        self._condition = threading.Condition()  # guards the next two
        self._queued: Path | None = None  # the newest snapshot, if it has not been sent
        self._is_sending = False
        self._failing_since: float | None = None
        self._has_lost_lease = False
        self._closed = threading.Event()
        self._sender = Sender(run, self._holds_lease)
        # TensorBoard's files from before this resume no longer grow, so a snapshot can link them.
        self._earlier_event_files = {path.name for path in run.glob(f"{layout.EVENTS}*")}

        shutil.rmtree(run / OUTBOX, ignore_errors=True)  # an earlier writer's snapshots
        (run / OUTBOX).mkdir()
        (run / UNSENT).touch()

        self._threads = [
            threading.Thread(target=self._keep_sending, daemon=True),
            threading.Thread(target=self._keep_renewing_lease, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    # Called by the run

    def queue_snapshot(self) -> None:
        """Queue a snapshot of the run for sending, in place of any older one that still waits."""
        self._require_lease()
        snapshot = self._take_snapshot()
        with self._condition:
            outdated = self._queued
            self._queued = snapshot
            self._condition.notify_all()
        if outdated:
            shutil.rmtree(outdated, ignore_errors=True)

    def _take_snapshot(self) -> Path:
        """Link or copy the run's files into a new folder, and return that folder.

        Training replaces files while an upload is under way. The snapshot stays as it is.
        """
        snapshot = Path(tempfile.mkdtemp(dir=self.run / OUTBOX))
        for path in mirror.local_files(self.run):
            target = snapshot / path.relative_to(self.run)
            target.parent.mkdir(parents=True, exist_ok=True)
            # A hard link would grow with a file that is appended to, like the live TensorBoard log.
            # So top-level files are copied, except the finished logs from before a resume.
            may_grow = path.parent == self.run and path.name not in self._earlier_event_files
            with suppress(FileNotFoundError):  # removed since it was listed
                if may_grow:
                    shutil.copy2(path, target)
                else:
                    link_or_copy(path, target)
        return snapshot

    def finish(self, stop_signal: StopSignal, stopped_by: int | None) -> None:
        """Send the run's final state, end the threads, and free the lease.

        `stop_signal()` returns the number of a signal that arrives during the wait, and
        `stopped_by` is that of the signal that ended training, if any did.
        """
        try:
            self.queue_snapshot()
            with self._condition:
                self._wait_until_sent(stop_signal, stopped_by)
            self._require_lease()
        finally:
            self._closed.set()
            with self._condition:
                self._condition.notify_all()
        for thread in self._threads:
            thread.join()
        (self.run / UNSENT).unlink()  # reached only once everything has been sent
        with suppress(UserError):  # the lease will run out by itself
            lease.write(self.run, held=False)

    def _wait_until_sent(self, stop_signal: StopSignal, stopped_by: int | None) -> None:
        """Wait until the last snapshot is sent. Raise on a signal, or if uploads fail for too long.

        The caller holds `_condition`. `stop_signal()` returns the number of a signal that arrives
        during this wait. `stopped_by` is the number of the signal that ended training, if any did.
        """
        began = time.monotonic()
        signal_deadline = math.inf
        has_told_user = False
        remedy = f"The run is whole in {self.run}. Resume it on this machine to send it."
        # `wait_for` returns False each time that `_POLL_SECONDS` pass with an upload unfinished.
        while not self._condition.wait_for(self._is_idle, _POLL_SECONDS):
            now = time.monotonic()
            if now > began + _SECONDS_BEFORE_NOTICE and not has_told_user:
                log.info("Waiting for the upload to %s.", short(self.run))
                has_told_user = True

            # A new signal ends the wait after a short grace period. The signal that ended training
            # counts only while uploads fail, since a stopped run should still send its last save.
            failing_since = self._failing_since
            signal_number = stop_signal()
            if not signal_number and failing_since:
                signal_number = stopped_by
            if signal_number:
                signal_deadline = min(signal_deadline, now + SECONDS_AFTER_A_SIGNAL)
                if now >= signal_deadline:
                    log.warning("Stopped before the upload had ended. %s", remedy)
                    raise Interrupted(signal_number)

            # Give up on a storage that keeps failing. Only the time since the run's end counts.
            failing_seconds = now - max(began, failing_since) if failing_since else 0.0
            if failing_seconds > SECONDS_TO_FINISH:
                how_long = duration(failing_seconds)
                raise RunError(
                    f"Uploading to {short(self.run)} has failed for {how_long}. {remedy}"
                )

    def _is_idle(self) -> bool:
        """Tell whether no snapshot is waiting or being sent."""
        return not self._queued and not self._is_sending

    # The lease

    def _require_lease(self) -> None:
        """End the run if its copy has been moved, or another process has taken its lease."""
        require_in_place(self.run)
        if self._has_lost_lease:
            raise RunError(f"Another process has taken over {short(self.run)}, so this one ends.")

    def _holds_lease(self) -> bool:
        """Ask the storage whether the lease still names this copy. Once lost, it stays lost."""
        # If the copy's folder was moved away, the file with the copy's id is gone too.
        if not is_in_place(self.run):
            return False
        if self._has_lost_lease:
            return False
        current = lease.read(self.run)
        # A missing lease is not a lost one, and the next renewal writes it again.
        if current and not lease.names_this_copy(self.run, current):
            self._has_lost_lease = True
        return not self._has_lost_lease

    def _keep_renewing_lease(self) -> None:
        """Rewrite the lease well before it runs out, until the uploader is closed."""
        # `wait` sleeps until the next renewal is due, and returns True only once closed.
        while not self._closed.wait(locks.LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(UserError, OSError):  # the next renewal tries again
                if self._holds_lease():
                    lease.write(self.run, held=True)

    # The thread that sends

    def _keep_sending(self) -> None:
        """Send each queued snapshot, and retry while that fails, until the uploader is closed."""
        while True:
            snapshot = self._next_snapshot()
            if snapshot is None:
                return
            self._try_to_send(snapshot)  # sets `_failing_since` on failure, and clears it otherwise
            with self._condition:
                if self._failing_since and not self._queued:
                    self._queued = snapshot  # to try again, since there is no newer one
                else:
                    shutil.rmtree(snapshot, ignore_errors=True)
                self._is_sending = False
                self._condition.notify_all()
            if self._failing_since:
                # The longer the storage has been away, the longer the pause.
                failing_seconds = time.monotonic() - self._failing_since
                backoff_seconds = max(SHORTEST_PAUSE_SECONDS, failing_seconds / 2)
                pause_seconds = min(LONGEST_PAUSE_SECONDS, backoff_seconds)
                self._closed.wait(pause_seconds)  # a sleep that closing cuts short

    def _next_snapshot(self) -> Path | None:
        """Wait for a snapshot and take it off the queue. Return None on shutdown."""
        with self._condition:
            self._condition.wait_for(lambda: self._queued or self._closed.is_set())
            if self._closed.is_set():
                return None
            snapshot = self._queued
            self._queued = None
            self._is_sending = True
            return snapshot

    def _try_to_send(self, snapshot: Path) -> None:
        """Send a snapshot. Warn once when uploads begin to fail, and once when they recover.

        The caller learns the outcome from `_failing_since`, which is None after a success.
        """
        try:
            self._sender.send(snapshot)
        except (UserError, OSError) as error:
            if not self._failing_since:
                log.warning("%s\n%s", error, _WILL_RETRY)
                self._failing_since = time.monotonic()
            return
        if self._failing_since:
            log.warning("Uploading works again.")
        self._failing_since = None
