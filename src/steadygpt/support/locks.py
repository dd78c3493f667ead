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
    """Raises filelock's `Timeout`. On a filesystem without `flock`, the lock is a lease."""
    lock: BaseFileLock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
        return lock
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lock = SoftFileLease(
        f"{path}.lease",
        lease_duration=LEASE_SECONDS,
        on_compromise=_exit_if_taken_over,
        thread_local=False,
    )
    with suppress(Timeout):
        lock.acquire(0.1)
        return lock
    log.info(
        "Waiting up to %.0f s to see whether the holder of %s is running.", LEASE_SECONDS, path
    )
    lock.acquire(timeout if timeout < 0 else timeout + 1.2 * LEASE_SECONDS)
    return lock


def _exit_if_taken_over(lost: LeaseCompromise) -> None:
    """This process was frozen for so long that another has taken over. Its saves are whole."""
    if lost.reason in ("owner-changed", "evicted"):
        log.error("Another process has taken over %s, so this one ends.", lost.lock_file)
        os._exit(1)
