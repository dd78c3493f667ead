"""The counting baseline: interpolated Kneser-Ney over bytes (Chen and Goodman, 1998).

An n-gram is packed into one integer, with its last byte lowest. The bytes before the last are its
context, so sorting n-grams groups them by their contexts.
"""

import numpy as np
from numpy.typing import NDArray

ORDER = 7  # an n-gram of up to 8 bytes fits one integer
DISCOUNT = 0.9  # is taken from each count, and shared out by the next lower order
_SCORED_AT_ONCE = 1 << 20  # bytes, which bounds the memory

Ngrams = NDArray[np.uint64]
Probabilities = NDArray[np.float64]


def kneser_ney_bits(training: bytes, held_out: bytes) -> float:
    """Count the n-grams of `training`, and return the bits that all of `held_out` then needs."""
    # A lower order counts each distinct longer n-gram once, however often the text has it.
    tables = {ORDER: _Counts(_ngrams_of(training))}
    for order in range(ORDER - 1, 0, -1):
        tables[order] = _Counts(_last_bytes(tables[order + 1].ngrams, order))

    held_out_ngrams = _ngrams_of(held_out)
    bits = 0.0
    for start in range(0, len(held_out_ngrams), _SCORED_AT_ONCE):
        ngrams = held_out_ngrams[start : start + _SCORED_AT_ONCE]
        # All bytes begin as equally likely, and each order refines the one below it.
        probabilities = np.full(len(ngrams), 1 / 256)
        for order in range(1, ORDER + 1):
            probabilities = tables[order].interpolate(_last_bytes(ngrams, order), probabilities)
        bits -= float(np.log2(probabilities).sum())
    return bits


class _Counts:
    """How often each n-gram of one order occurs, and each context. Both lie sorted."""

    def __init__(self, ngrams: Ngrams) -> None:
        """Count the n-grams, and sum the counts of those that share a context."""
        self.ngrams, self.counts = np.unique(ngrams, return_counts=True)
        contexts = _contexts_of(self.ngrams)
        group_starts = np.flatnonzero(np.append(True, contexts[1:] != contexts[:-1]))
        self.contexts = contexts[group_starts]
        self.context_counts = np.add.reduceat(self.counts, group_starts)
        self.distinct_next_bytes = np.diff(group_starts, append=len(contexts))

    def interpolate(self, ngrams: Ngrams, lower_order: Probabilities) -> Probabilities:
        """Return the probability of each n-gram's last byte after the bytes before it.

        `lower_order` has the same probabilities by a context that is one byte shorter.
        """
        distinct, inverse = np.unique(ngrams, return_inverse=True)  # sorted, they are found sooner
        ngram_index = _index_in(self.ngrams, distinct)
        context_index = _index_in(self.contexts, _contexts_of(distinct))
        # An index of -1 means unseen. What it reads here is discarded by the two `where` below.
        totals = self.context_counts[context_index]

        # An n-gram that was seen has its count less the discount, as a share of its context's.
        discounted = np.where(ngram_index < 0, 0, (self.counts[ngram_index] - DISCOUNT) / totals)
        # The lower order shares out what the discounts took, and everything in an unseen context.
        discounts = DISCOUNT * self.distinct_next_bytes[context_index]
        lower_weight = np.where(context_index < 0, 1, discounts / totals)
        return discounted[inverse] + lower_weight[inverse] * lower_order


def _ngrams_of(text: bytes) -> Ngrams:
    """Return the n-gram that ends at each byte. Zeros stand before the first."""
    # A view of overlapping big-endian integers of 8 bytes, each one byte further on.
    windows = np.ndarray(len(text), ">u8", bytes(7) + text, strides=(1,))
    return _last_bytes(windows.astype(np.uint64), ORDER)


def _last_bytes(ngrams: Ngrams, count: int) -> Ngrams:
    return ngrams & np.uint64(256**count - 1)


def _contexts_of(ngrams: Ngrams) -> Ngrams:
    return ngrams >> np.uint64(8)  # drops the last byte


def _index_in(sorted_keys: Ngrams, wanted: Ngrams) -> NDArray[np.intp]:
    """Return the index of each wanted value among the keys, or -1 where it is missing."""
    indices = np.searchsorted(sorted_keys, wanted).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == wanted, indices, -1)
