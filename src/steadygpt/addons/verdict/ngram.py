"""The counting baseline: interpolated Kneser-Ney over bytes (Chen and Goodman, 1998)."""

import numpy as np
from numpy.typing import NDArray

ORDER, DISCOUNT = 7, 0.9  # an n-gram of up to 8 bytes fits one integer
_SCORED_AT_ONCE = 1 << 20

Grams = NDArray[np.uint64]  # the last byte lowest, so sorting groups them by their context


def _grams(text: bytes) -> Grams:
    """The one that ends at each byte. Zeros stand before the first."""
    words = np.ndarray(len(text), ">u8", bytes(7) + text, strides=(1,))
    return _last_bytes(words.astype(np.uint64), ORDER)


def _last_bytes(grams: Grams, count: int) -> Grams:
    return grams & np.uint64(256**count - 1)


def _look_up(keys: Grams, wanted: Grams) -> NDArray[np.intp]:
    """Their places among the sorted keys, or -1."""
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, places, -1)


class _Counts:
    def __init__(self, grams: Grams) -> None:
        self.grams, self.counts = np.unique(grams, return_counts=True)
        contexts = self.grams >> np.uint64(8)
        firsts = np.flatnonzero(np.append(True, contexts[1:] != contexts[:-1]))
        self.contexts, self.totals = contexts[firsts], np.add.reduceat(self.counts, firsts)
        self.kinds = np.diff(firsts, append=len(contexts))

    def interpolate(self, grams: Grams, lower: NDArray[np.float64]) -> NDArray[np.float64]:
        """The chance of each one's last byte, given its chance under the next lower order."""
        grams, back = np.unique(grams, return_inverse=True)  # sorted, they are found sooner
        gram, context = _look_up(self.grams, grams), _look_up(self.contexts, grams >> np.uint64(8))
        totals = self.totals[context]
        own = np.where(gram < 0, 0, (self.counts[gram] - DISCOUNT) / totals)
        left = np.where(context < 0, 1, DISCOUNT * self.kinds[context] / totals)
        return own[back] + left[back] * lower


def kneser_ney_bits(training: bytes, held_out: bytes) -> float:
    """The cost of all of `held_out`, from which it learns nothing."""
    orders = [_Counts(_grams(training))]
    for length in range(ORDER - 1, 0, -1):  # a lower order counts the kinds of byte before it
        orders.append(_Counts(_last_bytes(orders[-1].grams, length)))
    bits, every = 0.0, _grams(held_out)
    for start in range(0, len(every), _SCORED_AT_ONCE):
        grams = every[start : start + _SCORED_AT_ONCE]
        chances = np.full(len(grams), 1 / 256)
        for length, counts in enumerate(reversed(orders), 1):
            chances = counts.interpolate(_last_bytes(grams, length), chances)
        bits -= float(np.log2(chances).sum())
    return bits
