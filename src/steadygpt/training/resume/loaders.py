"""Iterating a DataLoader so that a signal to its workers does not end the run."""

import multiprocessing
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from steadygpt.support.terminal import stop_signals
from steadygpt.support.timing import Clock, stopwatch

_BURST, _BURST_SECONDS = 16, 0.005

# Iterators that lost a worker. It may have held a queue's lock or sent half a batch, so torch
# could wait for ever if it shut them down, as it does when one is dropped.
_abandoned: list[Iterator[Any]] = []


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
    """Make one pass, timed. Any workers outlive a signal, and end with the pass."""
    with stopwatch.during("data"), _signals_held_back(), _noting_workers(loader) as workers:
        batches = iter(loader)
    # At exit, Python would send a leftover worker SIGTERM and wait for it for ever. One is left if
    # the pass is still open, or an error from a signal handler has cut its end short.
    kills_at_exit = [Finalize(None, worker.kill, exitpriority=0) for worker in workers]
    end = object()
    try:
        while True:
            with stopwatch.during("data"):
                batch = next(batches, end)
            if batch is end:
                return
            yield batch
    except Exception as error:
        if workers:
            traceback.clear_frames(error.__traceback__)  # they hold the iterator
        raise
    finally:
        if any(worker.exitcode for worker in workers):
            _abandoned.append(batches)
        del batches  # torch asks the workers of a dropped iterator to stop, and waits for them
        stop_workers(workers)
        for kill in kills_at_exit:
            kill.cancel()


@contextmanager
def _noting_workers(loader: Iterable[Any]) -> Iterator[list[BaseProcess]]:
    """Yield a list that gains each worker which a DataLoader starts within the block."""
    if not (isinstance(loader, DataLoader) and loader.num_workers):
        yield []
        return
    # Each pass starts new workers, as that of a resumed run must. A DataLoader refuses `setattr`.
    vars(loader)["persistent_workers"] = False
    users_own = loader.multiprocessing_context
    context = _WorkerContext(users_own or multiprocessing.get_context())
    loader.multiprocessing_context = context
    try:
        yield context.workers
    finally:
        loader.multiprocessing_context = users_own


class _WorkerContext(BaseContext):
    """A `multiprocessing_context` that notes its processes, and whose event takes no lock."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self.workers: list[BaseProcess] = []

    def get_context(self, method: str | None = None) -> Any:
        """Return the context that makes the queues."""
        return self.context.get_context(method)

    def Process(self, *args: Any, **kwargs: Any) -> BaseProcess:
        self.workers.append(self.context.Process(*args, **kwargs))
        return self.workers[-1]

    def Event(self) -> Any:
        return _LockFreeEvent()


class _LockFreeEvent:
    """Tells the workers to stop. One that is killed could hold a usual event's lock for ever."""

    def __init__(self) -> None:
        self.flag = multiprocessing.RawValue("b", 0)

    def set(self) -> None:
        self.flag.value = 1

    def is_set(self) -> bool:
        return bool(self.flag.value)


def stop_workers(workers: list[BaseProcess]) -> None:
    """Kill those that are left. Torch's last resort is SIGTERM, which they ignore."""
    left = [worker for worker in workers if worker.is_alive()]
    if not left:
        return
    with _deaths_unreported():
        for worker in left:
            worker.kill()
            worker.join()


@contextmanager
def _deaths_unreported() -> Iterator[None]:
    """Set aside torch's handler of SIGCHLD, which raises when a worker is killed."""
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)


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
