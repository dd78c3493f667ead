"""Whether the end of a text is unlike the rest, as an index or the end of a sorted list is."""

import random
import re
from collections import Counter

import numpy as np

from steadygpt.data.reading.spool import Spool

UNLIKE = 0.12  # other plays by one author give up to 0.08, and a licence 0.17 or more
PASSAGES = 1024  # that are compared with the rest
FEWEST_PASSAGES = 4
PASSAGE_BYTES = 64
FEWEST_LINES = 20
_TRIPLE = re.compile(rb"(?=(...))", re.DOTALL)
_LINE_START = re.compile(rb"\n([^\n][\x80-\xbf]*)")


def unlikeness(spool: Spool, val_start: int, test_start: int) -> float:
    """Measure how far a cut's held-out end is from the rest: 0 is alike and 1 disjoint."""
    ends = [(val_start, test_start), (test_start, spool.bytes)]
    return max(_gap(spool, val_start, start, end) for start, end in ends)


def _gap(spool: Spool, train_end: int, start: int, end: int) -> float:
    """Return the Jensen-Shannon divergence of their runs of three bytes, beyond chance.

    If that is larger, return a quarter of the divergence of their lines' first characters, which
    give a sorted list away.
    """
    val = _passages(spool, start, end, PASSAGES)
    train = _passages(spool, 0, train_end, 2 * len(val))
    if len(val) < FEWEST_PASSAGES or len(train) < 2 * len(val):
        return 0.0
    runs = [Counter(_matches(_TRIPLE, each)) for each in (val, train[::2], train[1::2])]
    gap = _divergence(runs[0], runs[1]) - _divergence(runs[2], runs[1])
    held = _matches(_LINE_START, val)
    rest = _matches(_LINE_START, _passages(spool, 0, train_end, 8 * len(val)))
    if not FEWEST_LINES <= len(held) <= len(rest) / 2:
        return gap
    random.Random(0).shuffle(rest)
    chance = Counter(rest[: len(held)])
    others = Counter(rest[len(held) :])
    return max(gap, (_divergence(Counter(held), others) - _divergence(chance, others)) / 4)


def _passages(spool: Spool, start: int, end: int, most: int) -> list[bytes]:
    count = min(most, (end - start) // PASSAGE_BYTES)
    passages = []
    with spool.open() as file:
        for number in range(count):
            file.seek(start + (end - start) * number // count)
            passages.append(file.read(PASSAGE_BYTES))
    return passages


def _matches(pattern: re.Pattern[bytes], passages: list[bytes]) -> list[bytes]:
    return [each for passage in passages for each in pattern.findall(passage)]


def _divergence(first: Counter[bytes], second: Counter[bytes]) -> float:
    found = list(first | second)
    counts = np.array([[first[each] for each in found], [second[each] for each in found]])
    shares = counts / counts.sum(1, keepdims=True)
    return float((shares * np.log2((shares + 1e-30) / shares.mean(0))).sum() / 2)
