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
    # The table of the highest order has how often each n-gram occurs. A lower order's table has
    # Kneser-Ney's continuation counts: after how many different bytes each n-gram occurs. To get
    # those, drop the first byte of each distinct n-gram of the order above, and count the rest.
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
        # The n-grams are sorted, so those with the same context lie together in a group.
        begins_group = np.append(True, contexts[1:] != contexts[:-1])
        group_starts = np.flatnonzero(begins_group)
        self.contexts = contexts[group_starts]
        # For each group, `reduceat` sums its n-grams' counts, and `diff` gives its size.
        self.context_counts = np.add.reduceat(self.counts, group_starts)
        self.distinct_next_bytes = np.diff(group_starts, append=len(contexts))

    def interpolate(self, ngrams: Ngrams, lower_order: Probabilities) -> Probabilities:
        """Return the probability of each n-gram's last byte after the bytes before it.

        `lower_order` has the same probabilities by a context that is one byte shorter.

            p = (count - DISCOUNT) / context_count + lower_weight * lower_order
            lower_weight = DISCOUNT * distinct_next_bytes / context_count
        """
        # Each distinct n-gram is looked up once, and `inverse` spreads the results out again.
        distinct, inverse = np.unique(ngrams, return_inverse=True)
        ngram_index = _index_in(self.ngrams, distinct)
        context_index = _index_in(self.contexts, _contexts_of(distinct))
        # An index of -1 means unseen. It reads a wrong count, which each `where` then discards.
        counts = self.counts[ngram_index]
        context_counts = self.context_counts[context_index]

        discounted = np.where(ngram_index < 0, 0, (counts - DISCOUNT) / context_counts)
        discounts = DISCOUNT * self.distinct_next_bytes[context_index]
        # After an unseen context, the lower order decides alone.
        lower_weight = np.where(context_index < 0, 1, discounts / context_counts)
        return discounted[inverse] + lower_weight[inverse] * lower_order


def _ngrams_of(text: bytes) -> Ngrams:
    """Return the n-gram of `ORDER` bytes that ends at each byte, each packed into one integer.

    The result is (len(text),). The first n-grams are filled up with zero bytes in front.
    """
    # A view of overlapping big-endian integers of 8 bytes, each one byte further on.
    padded = bytes(7) + text
    windows = np.ndarray(shape=len(text), dtype=">u8", buffer=padded, strides=(1,))
    return _last_bytes(windows.astype(np.uint64), ORDER)


def _last_bytes(ngrams: Ngrams, count: int) -> Ngrams:
    return ngrams & np.uint64(256**count - 1)


def _contexts_of(ngrams: Ngrams) -> Ngrams:
    return ngrams >> np.uint64(8)  # drops the last byte


def _index_in(sorted_keys: Ngrams, wanted: Ngrams) -> NDArray[np.intp]:
    """Return the index of each wanted value among the keys, or -1 where it is missing."""
    indices = np.searchsorted(sorted_keys, wanted).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == wanted, indices, -1)
