"""Ordering the training windows so that each step has chats of like length, and pads little.

The steps are taken in pools. A pool's windows are sorted by width and dealt into steps, and those
are shuffled. No pool spans two epochs or two mixtures, so each of those keeps its own windows.

A window is one training sequence, and its width is its tokens without padding. A mixture is one set
of weights for the sources, which may change during a run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from steadygpt.data.tokens.windows import Indices, Phases, shuffled

STEPS_IN_A_POOL = 16


@dataclass
class Pools:
    """The order of the training windows. A position is the number of windows drawn before."""

    phases: Phases  # the order without pools, in phases that each have one mixture of sources
    widths: Callable[[Indices], Indices]  # from where windows start to their numbers of tokens
    step_size: int  # in windows
    epoch_size: int  # in windows
    seed: int

    def draw(self, first: int, count: int) -> Indices:
        """Return where the windows from position `first` on start: `count` of them, or more."""
        drawn = []
        position = first
        while position < first + count:
            drawn.append(self._rest_of_pool(position))
            position += len(drawn[-1])
        return np.concatenate(drawn)

    def _rest_of_pool(self, position: int) -> Indices:
        """Return where the windows start, from this position to the end of its pool.

        A step that spans two epochs or mixtures is in no pool, and keeps its plain order.
        """
        # Find the range around the position that has one epoch and one mixture.
        epoch_start = position - position % self.epoch_size
        bounds = [epoch_start, epoch_start + self.epoch_size, *self.phases.firsts]
        range_start = max(bound for bound in bounds if bound <= position)
        range_end = min(bound for bound in bounds if bound > position)

        # Only the whole steps in that range are pooled.
        pooled_from = math.ceil(range_start / self.step_size) * self.step_size
        pooled_until = range_end // self.step_size * self.step_size
        if not pooled_from <= position < pooled_until:
            step_end = position - position % self.step_size + self.step_size
            return self.phases.starts(np.arange(position, min(range_end, step_end)))

        pool_size = STEPS_IN_A_POOL * self.step_size
        pool_start = position - (position - pooled_from) % pool_size
        pool_end = min(pool_start + pool_size, pooled_until)
        return self._pool(pool_start, pool_end)[position - pool_start :]

    def _pool(self, first: int, end: int) -> Indices:
        """Return the starts of one pool's windows, in the order in which they are trained on."""
        starts = self.phases.starts(np.arange(first, end))
        by_width = starts[np.argsort(self.widths(starts), kind="stable")]
        steps = by_width.reshape(-1, self.step_size)  # (steps, windows)
        order = shuffled(np.arange(len(steps)), len(steps), self.seed + first)
        return steps[order].ravel()
