"""The lease beside a remote run, which keeps a second writer out."""

import json
import logging
import os
import secrets
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadygpt.addons.buckets import remote
from steadygpt.errors import UserError
from steadygpt.support import locks
from steadygpt.support.display import short

LEASE, COPY = ".lease", ".copy"  # the second holds the id by which a lease names a local copy

log = logging.getLogger(__name__)


def read(run: Path) -> dict[str, Any]:
    with remote.storage_of(run / LEASE) as (storage, name):
        with remote.maybe_missing(storage, name), suppress(ValueError):
            return json.loads(storage.cat_file(name))
        return {}


def write(run: Path, held: bool, mode: str = "overwrite") -> bool:
    """False if `mode` is `create` and there is one already."""
    holder = {"copy": (run / COPY).read_text(), "host": socket.gethostname(), "pid": os.getpid()}
    lease = json.dumps(holder | {"held": held, "renewed": time.time()}).encode()
    with remote.storage_of(run) as (storage, name), suppress(FileExistsError):
        storage.pipe_file(f"{name}/{LEASE}", lease, mode=mode)
        return True
    return False


def is_ours(run: Path, lease: dict[str, Any]) -> bool:
    return (run / COPY).is_file() and lease.get("copy") == (run / COPY).read_text()


def is_held(run: Path) -> bool:
    lease = read(run)
    return bool(lease.get("held")) and time.time() - lease["renewed"] < 2 * locks.LEASE_SECONDS


def claim(run: Path) -> bool:
    """For a run that has no lease. False if another machine was first."""
    (run / COPY).write_text(secrets.token_hex(16))
    try:
        with remote.storage_of(run) as (storage, name):
            remote.make_folder(storage, name)
        return write(run, held=True, mode="create")
    except UserError:
        if os.listdir(run) == [COPY]:
            shutil.rmtree(run)
        raise


def take(run: Path) -> None:
    lease = read(run)
    if not is_ours(run, lease):
        if not lease and claim(run):
            return
        _wait_until_free(run, lease or read(run))
        (run / COPY).write_text(secrets.token_hex(16))
    write(run, held=True)


def _wait_until_free(run: Path, lease: dict[str, Any]) -> None:
    """Clocks differ between machines, so a lease counts as free once it has stood still."""
    if not lease.get("held") or _has_ended_here(lease):
        return
    wait = locks.LEASE_SECONDS
    log.info("Waiting %.0f s to see whether %s still writes this run.", wait, lease["host"])
    deadline = time.monotonic() + wait
    while (now := read(run)) == lease and time.monotonic() < deadline:
        time.sleep(wait / 30)
    if now != lease and now.get("held"):
        raise UserError(
            f"Another process is writing {short(run)}, on {now['host']}. "
            "Stop it or wait for it, or start a new run."
        )


def _has_ended_here(lease: dict[str, Any]) -> bool:
    if lease["host"] != socket.gethostname() or os.name != "posix":
        return False
    try:
        os.kill(lease["pid"], 0)  # signal 0 only asks whether it exists
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
