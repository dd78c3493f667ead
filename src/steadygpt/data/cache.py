"""The cache folder: where it is, how its entries are named and locked, and what it holds."""

import errno
import hashlib
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from steadygpt.errors import RunError, UserError
from steadygpt.support import locks
from steadygpt.support.files import (
    REMOTE,
    REMOTE_FOR_READING,
    UNSENT,
    cache_root,
    cache_section,
)

SECTIONS = ("tokens", "tokenizers", "downloads", "fingerprints", REMOTE, REMOTE_FOR_READING)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger(__name__)


def key(*parts: Any) -> str:
    """A name for whatever depends on exactly these JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def entry(section: str, name: str) -> Path:
    """The path of an entry. Its section is made, and the entry itself is not."""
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
    """Hold the lock called `name`, and lend an empty scratch folder on the cache's filesystem."""
    scratch, held = entry("scratch", name), ExitStack()
    try:
        try:
            lock = locks.acquire(entry("locks", name), timeout=1)
        except Timeout:
            log.info("Waiting for another process that is preparing the same data.")
            lock = locks.acquire(entry("locks", name), timeout=-1)
        held.callback(lock.release)
        shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
        scratch.mkdir()
        (scratch / "room").write_bytes(bytes(1 << 14))  # a disk that is full already fails here
        (scratch / "room").unlink()
    except OSError as error:
        held.close()
        raise _unwritable(error) from None
    try:
        yield scratch
    except (OSError, sqlite3.OperationalError) as error:
        if getattr(error, "errno", errno.ENOSPC) not in _FULL:
            raise
        raise RunError(
            f"The disk that holds the cache ({cache_root()}) is full. "
            "Free some room, or set STEADYGPT_CACHE to a folder on another disk."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        held.close()


def sizes() -> dict[str, int]:
    """Bytes held in each section."""
    return {
        section: sum(f.stat().st_size for f in cache_section(section).rglob("*") if f.is_file())
        for section in (*SECTIONS, "scratch")
    }


def clear() -> None:
    """Remove what steadygpt put there, other than work in progress. The root may hold more."""
    unsent = [
        Path(folder) for folder, _, names in os.walk(cache_section(REMOTE)) if UNSENT in names
    ]
    for section in SECTIONS:
        _remove(cache_section(section), unsent)
    for run in unsent:
        log.info("Left %s, a run that is being written or has not been uploaded.", run)
    for scratch in cache_section("scratch").glob("*"):
        try:
            lock = locks.acquire(entry("locks", scratch.name), timeout=0)
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
        except Timeout:
            log.info("Left %s, which another process is writing.", scratch)


def _remove(path: Path, kept: list[Path]) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif not any(each.is_relative_to(path) for each in kept):
        shutil.rmtree(path, ignore_errors=True)
    elif path not in kept:
        for child in path.iterdir():
            _remove(child, kept)


def _unwritable(error: OSError) -> UserError:
    remedy = "Free some room, or set" if error.errno in _FULL else "Set"
    return UserError(
        f"The cache folder {cache_root()} cannot be written ({error.strerror}). "
        f"{remedy} STEADYGPT_CACHE to a folder that can."
    )
