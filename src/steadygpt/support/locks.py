"""A lock that a killed process does not keep, on any filesystem."""

import errno
import logging
import os
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

LEASE_SECONDS = 30.0  # a lease that is not renewed for this long is free
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

log = logging.getLogger(__name__)


def acquire(path: Path, timeout: float) -> BaseFileLock:
    """Take the lock at `path`, or raise filelock's `Timeout`. A negative timeout waits for ever."""
    # Any thread may release it. filelock's own fallback is off, since `_acquire_lease` is ours.
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
        return lock
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    return _acquire_lease(path, timeout)


def _acquire_lease(path: Path, timeout: float) -> BaseFileLock:
    """Lock on a filesystem without `flock`, by a file that its holder keeps renewing."""
    lease = SoftFileLease(
        f"{path}.lease",
        lease_duration=LEASE_SECONDS,
        on_compromise=_exit_if_taken_over,
        thread_local=False,
    )
    # Try briefly first, so that a free lease is taken without the message below.
    with suppress(Timeout):
        lease.acquire(0.1)
        return lease

    # The lease is held. If its holder has been killed, that shows only once the lease runs out.
    log.info(
        "Waiting up to %.0f s to see whether the holder of %s is running.", LEASE_SECONDS, path
    )
    if timeout >= 0:  # a negative timeout already waits for ever
        timeout += 1.2 * LEASE_SECONDS  # a whole lease, and a margin
    lease.acquire(timeout)
    return lease


def _exit_if_taken_over(lost: LeaseCompromise) -> None:
    """End this process at once if it was frozen for so long that another has taken its lease.

    filelock calls this when a lease is in doubt. The other process now owns the files, so this
    process must write nothing more, not even a last checkpoint. Its earlier saves are whole.
    """
    if lost.reason in ("owner-changed", "evicted"):
        log.error("Another process has taken over %s, so this one ends.", lost.lock_file)
        os._exit(1)
