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
BUSY, IDLE = 0.15, 0.03  # the share of its time that the training thread waits for a core


def _hold_idle_threads(released: threading.Event) -> None:
    torch.zeros(torch.get_num_threads() << 16).add_(1)  # large enough for every thread
    released.wait()


def _watch(statistics: Path, ended: threading.Event) -> None:
    def waited() -> float:
        return int(statistics.read_text().split()[1]) / 1e9

    released = None
    with suppress(OSError, ValueError, IndexError):  # only Linux keeps this count
        before, then = waited(), time.monotonic()
        while not ended.wait(POLL_SECONDS):
            share = ((now := waited()) - before) / (time.monotonic() - then)
            before, then = now, time.monotonic()
            if share > BUSY and not released:
                released = threading.Event()
                threading.Thread(target=_hold_idle_threads, args=(released,), daemon=True).start()
            elif share < IDLE and released:
                released.set()
                released = None
    if released:
        released.set()


@contextmanager
def sharing_cores() -> Iterator[None]:
    ended = threading.Event()
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if torch.get_num_threads() > 1:
        threading.Thread(target=_watch, args=(statistics, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()
