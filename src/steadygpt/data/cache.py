"""The cache folder: how its entries are named, locked and built."""

import errno
import hashlib
import json
import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, Timeout

from steadygpt.errors import RunError, UserError
from steadygpt.support import locks
from steadygpt.support.files import cache_root, cache_section

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEST_WRITE_BYTES = 16 * 1024

log = logging.getLogger(__name__)


def key(*parts: Any) -> str:
    """Hash JSON values into a cache key of 32 hex digits. Equal values give the same key."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def entry(section: str, name: str) -> Path:
    """Return the path of an entry, and make the folder of its section."""
    folder = cache_section(section)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error) from None
    return folder / name


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def building(name: str) -> Iterator[Path]:
    """Hold the lock called `name`, and lend an empty scratch folder on the cache's filesystem.

    The lock keeps two processes from building the same entry. What is built in the folder can be
    renamed into the cache in one step, and the folder is removed afterwards.
    """
    scratch = entry("scratch", name)
    with ExitStack() as cleanup:
        try:
            lock = _wait_for_lock(name)
            cleanup.callback(lock.release)
            _make_empty_folder(scratch)
        except OSError as error:
            raise _unwritable(error) from None
        try:
            yield scratch
        except (OSError, sqlite3.OperationalError) as error:
            # SQLite's errors have no number, and in a scratch folder they mean a full disk.
            if isinstance(error, OSError) and error.errno not in _DISK_FULL:
                raise
            raise RunError(
                f"The disk that holds the cache ({cache_root()}) is full. "
                "Free some room, or set STEADYGPT_CACHE to a folder on another disk."
            ) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _wait_for_lock(name: str) -> BaseFileLock:
    """Take the cache's lock of that name, and tell the user if that takes more than a second."""
    try:
        return locks.acquire(entry("locks", name), timeout=1)
    except Timeout:
        log.info("Waiting for another process that is preparing the same data.")
        return locks.acquire(entry("locks", name), timeout=-1)  # waits for as long as it takes


def _make_empty_folder(folder: Path) -> None:
    """Make a folder anew, and try a small write in it, so that a full disk fails before work."""
    shutil.rmtree(folder, ignore_errors=True)  # left by a process that was killed
    folder.mkdir()
    test_file = folder / "room"
    test_file.write_bytes(bytes(_TEST_WRITE_BYTES))
    test_file.unlink()


def _unwritable(error: OSError) -> UserError:
    """Turn an `OSError` from writing to the cache into a `UserError` that says what to do."""
    remedy = "Free some room, or set" if error.errno in _DISK_FULL else "Set"
    return UserError(
        f"The cache folder {cache_root()} cannot be written ({error.strerror}). "
        f"{remedy} STEADYGPT_CACHE to a folder that can."
    )
