"""Measuring how long a piece of work takes, for benchmarks and trials."""

import time
from collections.abc import Callable

from steadygpt.support.timing import Spread

# Calls that are shorter than this are timed several at once, or the clock's own cost would show.
SHORTEST_SAMPLE_SECONDS = 2e-3
MOST_CALLS_IN_A_SAMPLE = 1000


def measure(
    work: Callable[[], object],
    wait: Callable[[], object] = lambda: None,
    repeats: int = 7,
    warmups: int = 2,
    clock: Callable[[], float] = time.perf_counter,
) -> Spread:
    """Measure the seconds that a call of `work` takes.

    `wait` returns when the device has done all that is queued. A call to a GPU returns before the
    work is done, so without `wait` only the queueing would be timed.
    """

    def seconds_per_call(calls: int) -> float:
        """Time so many calls in a row, from an idle device to an idle device."""
        wait()
        began = clock()
        for _ in range(calls):
            work()
        wait()
        return (clock() - began) / calls

    # The warm-up also shows how many calls make a sample that is long enough.
    warmup_seconds = [seconds_per_call(1) for _ in range(max(1, warmups))]
    quickest_seconds = max(min(warmup_seconds), 1e-9)  # a coarse clock may have measured 0
    calls_needed = max(1, int(SHORTEST_SAMPLE_SECONDS / quickest_seconds))
    calls_per_sample = min(calls_needed, MOST_CALLS_IN_A_SAMPLE)
    return Spread.of(seconds_per_call(calls_per_sample) for _ in range(repeats))
