"""Iterating a DataLoader so that a signal to its workers does not end the run."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from steadygpt.support.terminal import stop_signals
from steadygpt.support.timing import Clock, stopwatch

_BURST, _BURST_SECONDS = 16, 0.005


def read_batches(loader: DataLoader[Any], dataset: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """The loader's own workers, collation and pinning, on these lists of indices."""
    same = copy(loader)
    vars(same).update(  # a DataLoader refuses to have these set
        dataset=dataset,
        batch_sampler=batches,
        worker_init_fn=partial(_start_worker, loader.worker_init_fn),
        generator=torch.Generator(),  # or each start would draw from the global one
        in_order=True,
    )
    return read(same)


def read(loader: Iterable[Any]) -> Iterator[Any]:
    """One pass, timed. Any workers outlive a signal, and end with the pass."""
    with stopwatch.during("data"), _signals_held_back():
        batches, end = iter(loader), object()
    if shared := getattr(batches, "_workers_done_event", None):
        vars(batches)["_workers_done_event"] = _DoneEvent(shared)
    # At exit, Python would send a leftover worker SIGTERM and wait for it for ever. One is left if
    # torch's report of a dead worker, which a signal handler raises, cuts `stop_workers` short.
    kills = [Finalize(None, each.kill, exitpriority=0) for each in getattr(batches, "_workers", [])]
    try:
        while True:
            with stopwatch.during("data"):
                batch = next(batches, end)
            if batch is end:
                return
            yield batch
    finally:
        stop_workers(loader, batches)
        for kill in kills:
            kill.cancel()


class _DoneEvent(threading.Event):
    """Tells the workers to stop without taking their event's lock, which a dead one may hold."""

    def __init__(self, shared: Any) -> None:
        super().__init__()
        self.shared = shared

    def set(self) -> None:
        super().set()
        self.shared._flag.release()


def stop_workers(loader: Any, batches: Any) -> None:
    if getattr(loader, "persistent_workers", False):
        loader._iterator = None  # so that its next pass starts new ones
    workers = getattr(batches, "_workers", [])
    try:
        if any(worker.exitcode for worker in workers) and not batches._shutdown:
            # A worker that died may hold a lock, so the others may never stop when they are asked.
            batches._shutdown = True
            signal_handling._remove_worker_pids(id(batches))  # or torch reports each kill below
        getattr(batches, "_shutdown_workers", lambda: None)()
    finally:
        for worker in workers:  # torch's last resort is SIGTERM, which they ignore
            worker.kill()


def _start_worker(users_own: Callable[[int], None] | None, worker: int) -> None:
    _leave_signals_to_the_trainer(worker)
    if users_own:
        users_own(worker)


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """Ctrl-C and schedulers signal the whole process group, and the step must still finish."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _signals_held_back() -> Iterator[None]:
    """A worker inherits this, so no signal ends it before it has learned to ignore them."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def in_bursts(batches: Iterator[Any]) -> Iterator[Any]:
    """A step empties the CPU's caches, so one batch alone takes several times as long to read.

    A slow batch ends its burst, so that the report finds the wait at the step that it belongs to.
    """
    clock, burst = Clock(), []
    began = clock.mark()
    for batch in batches:
        burst.append(batch)
        if len(burst) == _BURST or clock.mark() - began > _BURST_SECONDS:
            yield from burst
            burst, began = [], clock.mark()
    yield from burst


def copied_ahead(batches: Iterator[list[Tensor]], device: torch.device) -> Iterator[list[Tensor]]:
    """Each batch is copied on a stream of its own, while the one before it is computed."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def start_copy() -> list[Tensor]:
        batch = next(batches, [])
        with torch.cuda.stream(copying):
            return [tensor.to(device, non_blocking=True) for tensor in batch]

    coming = start_copy()
    while batch := coming:
        computing.wait_stream(copying)
        for tensor in batch:
            tensor.record_stream(computing)  # or its memory could be reused while it is read
        coming = start_copy()
        yield batch
