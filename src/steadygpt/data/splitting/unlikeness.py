"""Whether the end of a text is unlike the rest, as an index or the end of a sorted list is.

Such an end would be a misleading held-out set, so by default the split then holds out passages from
all through the text.
"""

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
_LINE_START_WEIGHT = 1 / 4  # first characters differ more readily than runs of bytes do
_TRIPLE = re.compile(rb"(?=(...))", re.DOTALL)  # overlapping: "abcd" gives "abc" and "bcd"
_LINE_START = re.compile(rb"\n([^\n][\x80-\xbf]*)")  # a line's first character, in UTF-8


def unlikeness(spool: Spool, val_start: int, test_start: int) -> float:
    """Measure how far a cut's held-out end is from the rest: 0 is alike and 1 disjoint.

    The training text ends at the byte offset `val_start`. The validation text follows, and the test
    text begins at `test_start`. The result is the larger of the two held-out texts' gaps.
    """
    val_gap = _gap(spool, train_end=val_start, start=val_start, end=test_start)
    test_gap = _gap(spool, train_end=val_start, start=test_start, end=spool.bytes)
    return max(val_gap, test_gap)


def _gap(spool: Spool, train_end: int, start: int, end: int) -> float:
    """Measure how far the text from `start` to `end` is from the training text, beyond chance.

    Two frequencies are compared: of byte triples, and of the lines' first characters, which reveal
    a sorted list. The larger gap counts. Too little text gives 0.
    """
    held_out = _passages(spool, start, end, PASSAGES)
    # Training gives two samples of that size: a reference, and a control that shows how far text of
    # the same kind is from the reference by chance.
    wanted_passages = 2 * len(held_out)
    training = _passages(spool, 0, train_end, wanted_passages)
    if len(held_out) < FEWEST_PASSAGES or len(training) < wanted_passages:
        return 0.0
    triple_gap = _divergence_beyond_chance(
        held_out=_matches(_TRIPLE, held_out),
        control=_matches(_TRIPLE, training[1::2]),
        reference=_matches(_TRIPLE, training[::2]),
    )

    # A passage has few line starts, so these take a larger sample of the training text.
    held_out_starts = _matches(_LINE_START, held_out)
    more_training = _passages(spool, 0, train_end, most=8 * len(held_out))
    training_starts = _matches(_LINE_START, more_training)
    line_count = len(held_out_starts)
    # Line starts need enough lines, and training needs as many for both control and reference.
    if not FEWEST_LINES <= line_count <= len(training_starts) / 2:
        return triple_gap
    random.Random(0).shuffle(training_starts)
    line_gap = _divergence_beyond_chance(
        held_out=held_out_starts,
        control=training_starts[:line_count],
        reference=training_starts[line_count:],
    )
    return max(triple_gap, _LINE_START_WEIGHT * line_gap)


def _passages(spool: Spool, start: int, end: int, most: int) -> list[bytes]:
    """Read up to `most` evenly spaced passages between two offsets, which do not overlap."""
    count = min(most, (end - start) // PASSAGE_BYTES)
    passages = []
    with spool.open() as file:
        for number in range(count):
            file.seek(start + (end - start) * number // count)
            passages.append(file.read(PASSAGE_BYTES))
    return passages


def _matches(pattern: re.Pattern[bytes], passages: list[bytes]) -> list[bytes]:
    """List all that the pattern finds in the passages."""
    matches = []
    for passage in passages:
        matches += pattern.findall(passage)
    return matches


def _divergence_beyond_chance(
    held_out: list[bytes], control: list[bytes], reference: list[bytes]
) -> float:
    """Return how much further `held_out` is from `reference` than `control` is.

    The control and the reference are both samples of the training text, so they differ by chance.
    """
    reference_counts = Counter(reference)
    by_chance = _divergence(Counter(control), reference_counts)
    return _divergence(Counter(held_out), reference_counts) - by_chance


def _divergence(first: Counter[bytes], second: Counter[bytes]) -> float:
    """Return the Jensen-Shannon divergence of two samples in bits, from 0 to 1.

    With the items' shares p and q, and their mean m, that is
    (sum(p * log2(p / m)) + sum(q * log2(q / m))) / 2.
    """
    items = list(first | second)
    counts = np.array([[first[item] for item in items], [second[item] for item in items]])
    shares = counts / counts.sum(axis=1, keepdims=True)  # (2, items)
    mean_shares = shares.mean(axis=0)
    log_ratios = np.log2((shares + 1e-30) / mean_shares)  # the tiny term avoids log(0)
    return float((shares * log_ratios).sum() / 2)
