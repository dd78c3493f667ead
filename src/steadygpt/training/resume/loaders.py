"""Reading a loader's batches: timed, at indices of our choice, and ahead of the step."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch.utils.data import DataLoader

from steadygpt.support.terminal import stop_signals
from steadygpt.support.timing import Clock, stopwatch

# A burst is batches that are read in a row. It ends after so many batches, or after so long.
_BURST_BATCHES = 16
_BURST_SECONDS = 0.005

_END = object()  # what `next` is told to return after a loader's last batch


def read_batches(loader: DataLoader[Any], dataset: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """Read these lists of indices from `dataset`, with a copy of the user's loader."""
    loader_copy = copy(loader)
    vars(loader_copy).update(  # a DataLoader raises if its dataset or sampler is assigned
        dataset=dataset,
        batch_sampler=batches,
        generator=torch.Generator(),  # else `iter` would draw from torch's global generator
        in_order=True,
    )
    if loader.num_workers:
        from steadygpt.training.resume.workers import make_workers_ignore_signals

        make_workers_ignore_signals(loader_copy)
    return read(loader_copy)


def read(loader: Iterable[Any]) -> Iterator[Any]:
    """Make one pass over a loader, and count the waits for it as time spent on data."""
    if isinstance(loader, DataLoader) and loader.num_workers:
        from steadygpt.training.resume.workers import read_with_workers

        return read_with_workers(loader)
    return _read_without_workers(loader)


def _read_without_workers(loader: Iterable[Any]) -> Iterator[Any]:
    """Yield the batches of a loader that has no workers of torch's."""
    # A custom loader may start processes in `iter`, and Ctrl-C must not kill those as they start.
    with stopwatch.during("data"), signals_held_back():
        batches = iter(loader)
    yield from timed(batches)


def timed(batches: Iterator[Any]) -> Iterator[Any]:
    """Yield the batches, and count the wait for each as time spent on data."""
    while True:
        with stopwatch.during("data"):
            batch = next(batches, _END)
        if batch is _END:
            return
        yield batch


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Delay the signals that stop a run until the block has ended.

    A worker that is started in the block inherits the delay, so no signal can end the worker before
    it has set itself to ignore them.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def in_bursts(batches: Iterator[Any]) -> Iterator[Any]:
    """Read several batches in a row, and then hand them out one by one.

    A training step empties the CPU's caches, which makes the next read several times slower.
    Reading in bursts pays that cost once for many batches. A burst also has a time limit, so that a
    slow loader's waits are not all charged to one step.
    """
    clock = Clock()
    burst = []
    began = clock.mark()
    for batch in batches:
        burst.append(batch)
        if len(burst) == _BURST_BATCHES or clock.mark() - began > _BURST_SECONDS:
            yield from burst
            burst = []
            began = clock.mark()
    yield from burst
