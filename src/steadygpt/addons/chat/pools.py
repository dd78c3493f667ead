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
        """Return the token offsets of the windows to train on, from position `first` on.

        The result may have more than `count` windows: it runs to the end of a pool, which is a run
        of steps whose windows are sorted by length together.
        """
        drawn = []
        position = first
        while position < first + count:
            drawn.append(self._rest_of_pool(position))
            position += len(drawn[-1])
        return np.concatenate(drawn)

    def _rest_of_pool(self, position: int) -> Indices:
        """Return the token offsets of the windows from this position to the end of its pool.

        A pool is a run of steps whose windows are sorted by length together. A step that crosses
        into a new epoch or mixture (the sources' weights) is in no pool, and stays unsorted.
        All the bounds here are positions, which count the windows drawn.
        """
        # Find the range around the position that has one epoch and one mixture.
        epoch_start = _round_down(position, self.epoch_size)
        epoch_end = epoch_start + self.epoch_size
        mixture_starts = self.phases.firsts
        bounds = [epoch_start, epoch_end, *mixture_starts]
        range_start = max(bound for bound in bounds if bound <= position)
        range_end = min(bound for bound in bounds if bound > position)

        # Only the whole steps in that range are pooled.
        pooled_from = _round_up(range_start, self.step_size)
        pooled_until = _round_down(range_end, self.step_size)
        if not pooled_from <= position < pooled_until:
            step_end = _round_down(position, self.step_size) + self.step_size
            unpooled_positions = np.arange(position, min(range_end, step_end))
            return self.phases.starts(unpooled_positions)

        pool_size = STEPS_IN_A_POOL * self.step_size
        index_in_pool = (position - pooled_from) % pool_size
        pool_start = position - index_in_pool
        pool_end = min(pool_start + pool_size, pooled_until)
        return self._pool(pool_start, pool_end)[index_in_pool:]

    def _pool(self, first_position: int, end_position: int) -> Indices:
        """Return the token offsets of one pool's windows, in the order of training.

        Sorting by width gives each step windows of like length. Then whole steps are shuffled.
        """
        token_offsets = self.phases.starts(np.arange(first_position, end_position))
        by_width = token_offsets[np.argsort(self.widths(token_offsets), kind="stable")]
        steps = by_width.reshape(-1, self.step_size)  # (steps, windows)
        pool_seed = self.seed + first_position
        # A seeded permutation of range(len(steps)).
        step_order = shuffled(np.arange(len(steps)), len(steps), pool_seed)
        return steps[step_order].ravel()


def _round_down(number: int, multiple: int) -> int:
    return number // multiple * multiple


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
