"""A DataLoader's worker processes, which must outlive a signal and yet end with their pass."""

import multiprocessing
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import DataLoader

from steadygpt.support.terminal import stop_signals
from steadygpt.support.timing import stopwatch
from steadygpt.training.resume.loaders import signals_held_back, timed

# Iterators that lost a worker, kept so that they are never dropped. Torch would then shut them down
# and could wait for ever, since that worker may have held a queue's lock or sent half a batch.
_abandoned: list[Iterator[Any]] = []


def read_with_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    """Yield a loader's batches, timed, and end its workers however the pass ends."""
    with stopwatch.during("data"), signals_held_back(), _noting_workers(loader) as workers:
        batches = iter(loader)
    # The `finally` below may never finish: the generator may stay open, or a signal handler may
    # raise in it. At exit, Python would then wait for ever on workers that ignore its SIGTERM. So
    # register a kill for each worker, to run at exit.
    kills_at_exit = [Finalize(None, worker.kill, exitpriority=0) for worker in workers]
    try:
        yield from timed(batches)
    except Exception as error:
        if workers:
            # The traceback's frames refer to the iterator, and would defeat the `del` below.
            traceback.clear_frames(error.__traceback__)
        raise
    finally:
        # If a worker has died, torch's shutdown could hang. Keeping the iterator prevents it.
        if any(worker.exitcode for worker in workers):  # None while alive, 0 after a clean exit
            _abandoned.append(batches)
        del batches  # torch asks the workers of a dropped iterator to stop, and waits for them
        stop_workers(workers)
        for kill in kills_at_exit:
            kill.cancel()


@contextmanager
def _noting_workers(loader: DataLoader[Any]) -> Iterator[list[BaseProcess]]:
    """Yield a list that gains each worker which the loader starts within the block.

    The list is for `stop_workers`. A DataLoader does not say which processes it has started.
    """
    # A resumed run starts with new workers, so every pass does, and both behave alike.
    # A DataLoader raises if this attribute is assigned in the usual way.
    vars(loader)["persistent_workers"] = False
    users_context = loader.multiprocessing_context
    noting_context = _WorkerContext(users_context or multiprocessing.get_context())
    loader.multiprocessing_context = noting_context
    try:
        yield noting_context.workers
    finally:
        loader.multiprocessing_context = users_context


class _WorkerContext(BaseContext):
    """A `multiprocessing_context` that notes its processes, and whose event takes no lock."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self.workers: list[BaseProcess] = []

    def get_context(self, method: str | None = None) -> Any:
        """Return the context that makes the queues."""
        return self.context.get_context(method)

    def Process(self, *args: Any, **kwargs: Any) -> BaseProcess:
        worker = self.context.Process(*args, **kwargs)
        self.workers.append(worker)
        return worker

    def Event(self) -> Any:
        return _LockFreeEvent()


class _LockFreeEvent:
    """Replaces the `multiprocessing.Event` with which torch tells its workers to stop.

    That class takes a lock, and a worker that is killed while it holds the lock never releases it.
    """

    def __init__(self) -> None:
        self.flag = multiprocessing.RawValue("b", 0)  # a byte of shared memory

    def set(self) -> None:
        self.flag.value = 1

    def is_set(self) -> bool:
        return bool(self.flag.value)


def stop_workers(workers: list[BaseProcess]) -> None:
    """Kill the workers that are still alive. Torch only sends SIGTERM, which our workers ignore."""
    alive = [worker for worker in workers if worker.is_alive()]
    if not alive:
        return
    with _deaths_unreported():
        for worker in alive:
            worker.kill()
            worker.join()


@contextmanager
def _deaths_unreported() -> Iterator[None]:
    """Turn off torch's handler of SIGCHLD for the block. It would raise when we kill a worker."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (hasattr(signal, "SIGCHLD") and is_main_thread):  # then no handler can be set
        yield
        return
    torchs_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, torchs_handler)


def make_workers_ignore_signals(loader: DataLoader[Any]) -> None:
    """Have each of the loader's workers ignore the signals that stop a run, as its first act."""
    loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)


def _start_worker(users_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    _leave_signals_to_the_trainer(worker_id)
    if users_init_fn:
        users_init_fn(worker_id)


def _leave_signals_to_the_trainer(_worker_id: int) -> None:
    """Ignore the signals that stop a run, so that the step that is under way can finish.

    Ctrl-C and job schedulers signal the whole process group, with the workers in it.
    """
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
