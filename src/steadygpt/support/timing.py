"""Timing a whole run by category, and the spread of repeated timings."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any


@dataclass(frozen=True)
class Spread:
    """The median of some samples, and the quartiles, between which half of them lie."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Spread":
        """Compute the median and the quartiles of one sample or more."""
        values = list(samples)
        if len(values) == 1:
            return cls(values[0], values[0], values[0], 1)
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high, len(values))

    def rate(self, amount: float) -> "Spread":
        """Return `amount` per second, from a spread of seconds. The longest time gives `low`."""
        return Spread(amount / self.median, amount / self.high, amount / self.low, self.samples)

    def over(self, other: "Spread") -> "Spread":
        """Divide this by another spread. The result spans the least and the greatest ratio."""
        return Spread(
            median=self.median / other.median,
            low=self.low / other.high,
            high=self.high / other.low,
            samples=min(self.samples, other.samples),
        )

    def plus(self, other: "Spread", times: float) -> "Spread":
        """Return `self + times * other`, as when a step's time is summed from its batches."""
        return Spread(
            median=self.median + times * other.median,
            low=self.low + times * other.low,
            high=self.high + times * other.high,
            samples=self.samples,
        )

    def overlaps(self, other: "Spread") -> bool:
        """Tell whether the two ranges meet, so that their difference may be noise."""
        return self.low <= other.high and other.low <= self.high

    def describe(self, form: Callable[[float], str]) -> str:
        """Write it like "12 ms (11 ms to 14 ms)", with `form` for each number."""
        return f"{form(self.median)} ({form(self.low)} to {form(self.high)})"


# Each category's key in `run.json`, and its name in a report.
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
_USUAL_STARTUP_SECONDS = 4.0


class Clock:
    """The host's clock. A device that runs behind the host has a subclass that marks its queue."""

    def mark(self) -> Any:
        """Return a mark of this moment, which only `between` can read."""
        return time.perf_counter()

    def between(self, earlier: Any, later: Any) -> float:
        """Return the seconds between two marks."""
        return later - earlier


class Stopwatch:
    """Adds up the time spent in each category. It does nothing until it is started.

    A switch only sets a mark. The marks are read later, since reading a GPU's waits for the GPU.
    """

    def __init__(self) -> None:
        self._clock = Clock()
        # Each category with the mark at which it began. It is empty unless the stopwatch runs.
        self._marks: list[tuple[str, Any]] = []
        self._seconds: dict[str, float] = defaultdict(float)  # by category
        self._began = 0.0

    @property
    def _is_running(self) -> bool:
        return bool(self._marks)

    @property
    def _category(self) -> str:
        """The category that is being timed."""
        category, _ = self._marks[-1]
        return category

    def start(self, seconds_ago: float = 0.0) -> None:
        """Start from zero in the category of start-up, as of `seconds_ago`, unless it runs."""
        if self._is_running:
            return
        self._clock = Clock()
        self._seconds = defaultdict(float)
        self._marks = [("startup", self._clock.mark() - seconds_ago)]
        self._began = time.perf_counter() - seconds_ago

    def elapsed(self) -> float:
        """Return the seconds since it was started, or a typical start-up's if it is not running."""
        return time.perf_counter() - self._began if self._is_running else _USUAL_STARTUP_SECONDS

    def stop(self) -> None:
        """Stop timing. `take` still returns the seconds that were timed up to the last switch."""
        self._add_up_marks()
        self._marks = []

    def switch(self, category: str) -> None:
        """Count the time from now on under this category."""
        if self._is_running:
            self._marks.append((category, self._clock.mark()))
            if len(self._marks) > _MOST_UNREAD_MARKS:  # turn the marks into totals, to save memory
                self._add_up_to_now()

    @contextmanager
    def during(self, category: str) -> Iterator[None]:
        """Count a block under this category, and then go back to the one before."""
        # A stopped stopwatch has no category to go back to, and `switch` then does nothing.
        previous = self._category if self._is_running else category
        self.switch(category)
        try:
            yield
        finally:
            self.switch(previous)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leave a block's time out of `elapsed`, so that a download does not use up a time budget.

        The categories still count that time.
        """
        began = time.perf_counter()
        try:
            yield
        finally:
            if self._is_running:
                self._began += time.perf_counter() - began  # as if it had started that much later

    def use(self, clock: Clock) -> None:
        """Go on with another clock, like a GPU's once training is on the GPU.

        Marks of two clocks cannot be compared, so those of the old clock are added up first.
        """
        if self._is_running:
            self._add_up_to_now()
            self._clock = clock
            self._marks = [(self._category, clock.mark())]

    def take(self) -> dict[str, float]:
        """Return the seconds in each category since this was last called."""
        if self._is_running:
            self._add_up_to_now()
        seconds = dict(self._seconds)
        self._seconds = defaultdict(float)
        return seconds

    def _add_up_to_now(self) -> None:
        """Add up all time until now, and go on in the same category."""
        self._marks.append((self._category, self._clock.mark()))
        self._add_up_marks()

    def _add_up_marks(self) -> None:
        """Add the time between the marks to their categories, and keep only the last mark."""
        for (category, began), (_, ended) in pairwise(self._marks):
            self._seconds[category] += self._clock.between(began, ended)
        del self._marks[:-1]


stopwatch = Stopwatch()  # the process's own, since start-up is timed before there is any object
