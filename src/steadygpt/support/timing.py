"""Timing: one piece of work with its spread, and a whole run by category."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

# Calls that are shorter than this are timed several at once, or the clock's own cost would show.
SHORTEST_SAMPLE = 2e-3


@dataclass(frozen=True)
class Spread:
    """The median of some samples, and the quartiles, between which half of them lie."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Spread":
        values = list(samples)
        if len(values) == 1:
            return cls(values[0], values[0], values[0], 1)
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high, len(values))

    def rate(self, amount: float) -> "Spread":
        """`amount` for each unit of this, as FLOP/s is for seconds."""
        return Spread(amount / self.median, amount / self.high, amount / self.low, self.samples)

    def over(self, other: "Spread") -> "Spread":
        ratios = self.median / other.median, self.low / other.high, self.high / other.low
        return Spread(*ratios, min(self.samples, other.samples))

    def plus(self, other: "Spread", times: float) -> "Spread":
        low, high = self.low + times * other.low, self.high + times * other.high
        return Spread(self.median + times * other.median, low, high, self.samples)

    def overlaps(self, other: "Spread") -> bool:
        return self.low <= other.high and other.low <= self.high

    def describe(self, form: Callable[[float], str]) -> str:
        return f"{form(self.median)} ({form(self.low)} to {form(self.high)})"


def measure(
    work: Callable[[], object],
    wait: Callable[[], object] = lambda: None,
    repeats: int = 7,
    warmups: int = 2,
    clock: Callable[[], float] = time.perf_counter,
) -> Spread:
    """Seconds for each call of `work`. `wait` returns when the device has done all that is queued.

    A GPU takes its orders and returns at once, so without `wait` only the launch would be timed.
    """

    def sample(calls: int) -> float:
        wait()
        began = clock()
        for _ in range(calls):
            work()
        wait()
        return (clock() - began) / calls

    quickest = min(sample(1) for _ in range(max(1, warmups)))
    calls = max(1, min(1000, int(SHORTEST_SAMPLE / max(quickest, 1e-9))))
    return Spread.of(sample(calls) for _ in range(repeats))


CATEGORIES = {
    "startup": "start-up",
    "tokenizing": "reading and tokenizing",
    "building": "building the model",
    "compiling": "compiling",
    "first_step": "the first step",
    "data": "waiting for data",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "validation": "validation",
    "sampling": "sampling",
    "saving": "saving",
    "verdict": "the verdict",
    "other": "logging and the loop",
}
_MOST_UNREAD_MARKS = 4096


class Clock:
    """The host's. A device that runs behind the host has a subclass, which marks its queue."""

    def mark(self) -> Any:
        return time.perf_counter()

    def between(self, earlier: Any, later: Any) -> float:
        return later - earlier


class Stopwatch:
    """Does nothing until it is started."""

    def __init__(self) -> None:
        self._clock = Clock()
        self._marks: list[tuple[str, Any]] = []  # each category, and when it began
        self._totals: dict[str, float] = defaultdict(float)

    def start(self, seconds_ago: float = 0.0) -> None:
        if not self._marks:
            self._clock, self._totals = Clock(), defaultdict(float)
            self._marks = [("startup", self._clock.mark() - seconds_ago)]
            self._began = time.perf_counter() - seconds_ago

    def elapsed(self) -> float:
        """Wall time since it was started. If it is not running, a usual start-up's."""
        return time.perf_counter() - self._began if self._marks else 4.0

    def stop(self) -> None:
        """What was timed up to the last switch can still be taken."""
        self._add_up()
        self._marks = []

    def switch(self, category: str) -> None:
        if self._marks:
            self._marks.append((category, self._clock.mark()))
            if len(self._marks) > _MOST_UNREAD_MARKS:
                self._read_marks()

    @contextmanager
    def during(self, category: str) -> Iterator[None]:
        before = self._marks[-1][0] if self._marks else category
        self.switch(category)
        try:
            yield
        finally:
            self.switch(before)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Left out of `elapsed`, by which a budget is spent."""
        began = time.perf_counter()
        try:
            yield
        finally:
            if self._marks:
                self._began += time.perf_counter() - began

    def use(self, clock: Clock) -> None:
        if self._marks:
            self._read_marks()
            self._clock, self._marks = clock, [(self._marks[-1][0], clock.mark())]

    def take(self) -> dict[str, float]:
        """Seconds in each category since this was last called."""
        if self._marks:
            self._read_marks()
        totals, self._totals = dict(self._totals), defaultdict(float)
        return totals

    def _read_marks(self) -> None:
        self._marks.append((self._marks[-1][0], self._clock.mark()))
        self._add_up()

    def _add_up(self) -> None:
        for (category, began), (_, ended) in pairwise(self._marks):
            self._totals[category] += self._clock.between(began, ended)
        del self._marks[:-1]


stopwatch = Stopwatch()  # the process's own, since start-up is timed before there is any object
