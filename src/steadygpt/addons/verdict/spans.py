"""Flags on tokens, and the spans that they mark."""

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


def true_spans(flags: Flags) -> list[tuple[int, int]]:
    """Return the start and the end of each run of true flags, as the bounds of a slice."""
    # With False on both sides, the flags change at a start, then at an end, and so on in turns.
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    starts = changes[::2]
    ends = changes[1::2]
    return list(zip(starts, ends, strict=True))
