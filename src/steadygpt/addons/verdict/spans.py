"""Flags on tokens, and the spans that they mark."""

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


def true_spans(flags: Flags) -> list[tuple[int, int]]:
    """Return the start and the end of each run of true flags, as the bounds of a slice."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
