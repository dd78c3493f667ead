"""Sharing the cores with other programs.

OpenMP's threads spin while they wait, which is quickest on an idle machine and several times slower
on a busy one. GNU's library stops spinning while it has more threads than cores. So while this
process has to queue for a core, it keeps a second, sleeping team of threads. No result changes.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

POLL_SECONDS = 0.25
# The share of its time that the training thread waits for a core, on a busy and an idle machine.
BUSY_SHARE = 0.15
IDLE_SHARE = 0.03


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Stop torch's threads from spinning whenever the machine is busy, during this block."""
    ended = threading.Event()
    schedstat = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if torch.get_num_threads() > 1:  # a single thread has no others to spin for
        threading.Thread(target=_watch, args=(schedstat, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _watch(schedstat: Path, ended: threading.Event) -> None:
    """Until `ended`, keep extra sleeping threads while the training thread often waits for a core.

    There are two thresholds, so that the extra threads do not come and go at each poll.
    """
    release_team = None  # while the extra threads exist, the event that ends them
    # `_queued_seconds` raises where there is no such file. OpenMP is then left as it is.
    with suppress(OSError, ValueError, IndexError):
        last_queued_seconds = _queued_seconds(schedstat)
        last_time = time.monotonic()
        while not ended.wait(POLL_SECONDS):  # sleeps, and is true once `ended` is set
            queued_seconds = _queued_seconds(schedstat)
            now = time.monotonic()
            queued_share = (queued_seconds - last_queued_seconds) / (now - last_time)
            last_queued_seconds = queued_seconds
            last_time = now

            if queued_share > BUSY_SHARE and not release_team:
                release_team = threading.Event()
                threading.Thread(target=_hold_team, args=(release_team,), daemon=True).start()
            elif queued_share < IDLE_SHARE and release_team:
                release_team.set()
                release_team = None
    if release_team:
        release_team.set()


def _queued_seconds(schedstat: Path) -> float:
    """Return how long a thread has waited for a core so far, from Linux's `schedstat` file."""
    queued_nanoseconds = int(schedstat.read_text().split()[1])  # the file's second number
    return queued_nanoseconds / 1e9


def _hold_team(release: threading.Event) -> None:
    """Have OpenMP start a team of threads for this thread, and keep it asleep until `release`."""
    torch.zeros(torch.get_num_threads() * 2**16).add_(1)  # large enough to need every thread
    release.wait()
