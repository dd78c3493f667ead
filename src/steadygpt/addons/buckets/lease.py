"""The lease: a small file in a remote run's folder, which keeps a second writer out.

Its holder rewrites it every few seconds, so a lease that stands still has lost its holder.

A remote run is trained in its *copy*, a folder in this machine's cache. Each `run` here is the path
of that copy, from which the remote folder's URL follows.
"""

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

LEASE = ".lease"  # in the storage
COPY_ID = ".copy"  # in the local copy: the random id by which a lease names that copy
_LOOKS_WHILE_WAITING = 30

Lease = dict[str, Any]  # with the keys that `write` gives it, or empty if there is none

log = logging.getLogger(__name__)


def read(run: Path) -> Lease:
    """Read the run's lease from the storage. A missing or damaged one is empty."""
    with remote.opened(run / LEASE) as (storage, name):
        # A missing file, or invalid JSON (a ValueError), falls through to `return {}`.
        with remote.maybe_missing(storage, name), suppress(ValueError):
            return json.loads(storage.cat_file(name))
        return {}


def write(run: Path, held: bool, mode: str = "overwrite") -> bool:
    """Write the remote lease file, with the id of the local folder `run`, as held or released.

    With the `mode` "create", an existing lease is left alone, and the result is False.
    """
    lease = {
        "copy": (run / COPY_ID).read_text(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "held": held,
        "renewed": time.time(),
    }
    # With the mode "create", `pipe_file` raises FileExistsError if there is a lease already.
    with remote.opened(run) as (storage, name), suppress(FileExistsError):
        storage.pipe_file(f"{name}/{LEASE}", json.dumps(lease).encode(), mode=mode)
        return True
    return False


def names_this_copy(run: Path, lease: Lease) -> bool:
    """Tell whether the lease was last written from this machine's copy of the run."""
    id_file = run / COPY_ID
    return id_file.is_file() and lease.get("copy") == id_file.read_text()


def is_held(run: Path) -> bool:
    """Tell at once whether someone seems to write the run, for showing the run's status.

    Unlike `take`, this does not wait and watch. It trusts the writer's clock.
    """
    lease = read(run)
    if not lease.get("held"):
        return False
    age_seconds = time.time() - lease["renewed"]
    # A live writer renews the lease several times within LEASE_SECONDS, so twice that is generous.
    return age_seconds < 2 * locks.LEASE_SECONDS


def claim(run: Path) -> bool:
    """Create the run's lease (its remote lock file). Return False if another machine was first.

    `run` is the local copy of the remote folder.
    """
    _give_copy_new_id(run)
    try:
        with remote.opened(run) as (storage, name):
            remote.make_folder(storage, name)
        return write(run, held=True, mode="create")
    except UserError:  # the storage cannot be used, perhaps because the URL is wrong
        is_copy_empty = os.listdir(run) == [COPY_ID]
        if is_copy_empty:  # leave no empty run behind in the cache
            shutil.rmtree(run)
        raise


def take(run: Path) -> None:
    """Take the run's lease (its remote lock file), or refuse if another process still renews it."""
    lease = read(run)
    if names_this_copy(run, lease):  # this folder held it last, and is locked locally
        write(run, held=True)
        return
    if not lease:
        if claim(run):
            return
        lease = read(run)  # another machine has just written one
    _wait_until_free(run, lease)
    _give_copy_new_id(run)
    write(run, held=True)


def _give_copy_new_id(run: Path) -> None:
    """Give the copy a fresh random id, so that no earlier lease names it."""
    (run / COPY_ID).write_text(secrets.token_hex(16))


def _wait_until_free(run: Path, lease: Lease) -> None:
    """Wait until another writer's lease has run out, and refuse if that writer is still alive.

    Clocks differ between machines, so the timestamp in the lease cannot tell its age. Instead, this
    polls the lease for `LEASE_SECONDS`, within which a live writer would renew it.
    """
    if not lease.get("held") or _is_holder_a_dead_local_process(lease):
        return
    wait_seconds = locks.LEASE_SECONDS
    log.info("Waiting %.0f s to see whether %s still writes this run.", wait_seconds, lease["host"])
    deadline = time.monotonic() + wait_seconds
    latest = read(run)
    while latest == lease and time.monotonic() < deadline:
        time.sleep(wait_seconds / _LOOKS_WHILE_WAITING)
        latest = read(run)
    was_renewed = latest != lease and latest.get("held")
    if was_renewed:
        raise UserError(
            f"Another process is writing {short(run)}, on {latest['host']}. "
            "Stop it or wait for it, or start a new run."
        )


def _is_holder_a_dead_local_process(lease: Lease) -> bool:
    """Tell whether the holder was a process of this machine, and no longer exists.

    Such a lease can be taken over without waiting. False also means that it cannot be told.
    """
    if lease["host"] != socket.gethostname() or os.name != "posix":
        return False
    try:
        os.kill(lease["pid"], 0)  # signal 0 only asks whether it exists
    except OSError as error:
        return isinstance(error, ProcessLookupError)  # not so for another user's process
    return False  # the process is alive
