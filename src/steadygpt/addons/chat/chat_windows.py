"""Chats on disk, each in a window of its own, so that it is trained and scored as if alone.

A token that is not scored is read as its complement, `~id`, which is negative.

A window is one training sequence of `length` tokens, filled up with padding. It has two sides for a
preference pair (chosen and rejected), and otherwise one. A source is one entry of `data.path`, and
a part is train, val or test. A mask has a byte for each token, which says whether it is scored,
that is, counts in the loss.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from steadygpt.addons.chat.pools import Pools
from steadygpt.addons.chat.window_layout import Cuts
from steadygpt.data.masks import SCORED
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.windows import Indices, Phases
from steadygpt.seams.examples import PAD

# From a source's mask and a window's length to the source's layout, and what that cuts.
ExampleFinder = Callable[[TokenChain, int], tuple[Indices, Cuts]]


@dataclass(eq=False)
class SourceWindows:
    """The windows of one source that has chats."""

    tokens: TokenChain  # of all the sources
    first_token: int  # where this source begins in those
    mask: TokenChain  # of this source alone
    layout: Indices  # (windows, sides, 2): a start in the source, and a number of tokens
    cuts: Cuts

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def token_counts(self) -> Indices:
        """The tokens in each window, without padding: (windows, sides)."""
        return self.layout[:, :, 1]

    def read(self, window: int, side: int) -> Indices:
        """Return the ids of one training sequence, unpadded. Those outside the loss are `~id`.

        `side` is 1 for a preference pair's rejected answer, and otherwise 0.
        """
        start_in_source, size = self.layout[window, side].tolist()
        start_in_chain = self.first_token + start_in_source
        ids = self.tokens.read([start_in_chain], size)[0].astype(np.int64)
        is_scored = self.mask.read([start_in_source], size)[0] == SCORED
        is_scored[0] = False  # no earlier token in the window could predict it
        return np.where(is_scored, ids, ~ids)


class ChatWindows:
    """One part of a corpus, read like a `TokenChain` in which each source fills whole windows.

    A position counts tokens in that padded chain, and not in the stored one.

    Args:
        tokens: The stored tokens of all sources, end to end.
        counts: How many of them each source has.
        masks: The mask of each source that has chats, by the source's number.
        length: The tokens of a window.
        find_examples: Lays out a source with chats.
    """

    def __init__(
        self,
        tokens: TokenChain,
        counts: list[int],
        masks: dict[int, TokenChain],
        length: int,
        find_examples: ExampleFinder,
    ) -> None:
        self.tokens = tokens
        self.counts = counts
        self.length = length
        # Where each source begins among the stored tokens, which have no padding.
        self._stored_starts = list(accumulate(counts, initial=0))

        self.chats: dict[int, SourceWindows] = {}  # by the source's number
        for source, mask in masks.items():
            if len(mask):  # the source may have nothing in this part
                layout, cuts = find_examples(mask, length)
                first_token = self._stored_starts[source]
                self.chats[source] = SourceWindows(tokens, first_token, mask, layout, cuts)

        # Each source's tokens, and where the source begins, once its windows are padded.
        self.sizes = [length * self._window_count(source) for source in range(len(counts))]
        self._padded_starts = list(accumulate(self.sizes, initial=0))

    def _window_count(self, source: int) -> int:
        """Count a source's windows. Plain text fills them end to end, and pads only the last."""
        if source in self.chats:
            return len(self.chats[source])
        return math.ceil(self.counts[source] / self.length)

    def __len__(self) -> int:
        return self._padded_starts[-1] + 1  # one more for the last window's last target

    @property
    def example_sources(self) -> Collection[int]:
        """The numbers of the sources that have chats."""
        return self.chats.keys()

    @property
    def longest(self) -> int:
        """The tokens that the longest chat needs, or 0 without chats."""
        return max((windows.cuts.longest for windows in self.chats.values()), default=0)

    @property
    def mean_tokens(self) -> float:
        """The mean unpadded length of a training sequence. A pair's two sequences count as one."""
        total_tokens = 0
        for source, count in enumerate(self.counts):
            if source in self.chats:
                total_tokens += int(self.chats[source].token_counts.sum())
            else:
                total_tokens += count
        window_count = sum(self.sizes) // self.length
        return total_tokens / max(1, window_count)

    def draw(
        self, phases: Phases, positions: Indices, step_size: int, epoch_size: int, seed: int
    ) -> Indices:
        """Return the token offsets of the next training windows, grouped so that steps pad little.

        Args:
            phases: The order of the windows before they are grouped by length.
            positions: Consecutive indices in the training order, like 64, 65, 66. The result may be
                longer: it runs to the end of a pool, the steps whose windows are sorted together.
            step_size: The windows in one optimizer step.
            epoch_size: The windows in one epoch.
            seed: For shuffling the steps of a pool.
        """
        pools = Pools(phases, self.widths, step_size, epoch_size, seed)
        return pools.draw(int(positions[0]), len(positions))

    def widths(self, starts: Indices) -> Indices:
        """Return how many tokens, without padding, the windows at these starts have.

        `draw` puts windows of like width into one step. A pair's width is its longer sequence's.
        """
        widths = np.full_like(starts, self.length)  # plain text fills its windows
        for source, windows in self.chats.items():
            window_indices = (starts - self._padded_starts[source]) // self.length
            is_in_source = (window_indices >= 0) & (window_indices < len(windows))
            tokens_by_side = windows.token_counts[window_indices[is_in_source]]  # (windows, sides)
            widths[is_in_source] = tokens_by_side.max(1)
        return widths

    def read(self, starts: list[int], length: int, side: int = 0) -> Indices:
        """Return a row of `length` padded tokens for each start, or shorter rows at the very end.

        The result is (starts, length), with `~id` for an unscored token. `side` is 1 for a pair's
        rejected answer. A row need not line up with a window: `length` is a row's, and
        `self.length` a window's.
        """
        tokens_left = len(self) - max(starts)
        row_length = max(0, min(length, tokens_left))
        rows = np.full((len(starts), row_length), PAD, np.int64)
        for row, row_start in zip(rows, starts, strict=True):
            # Copy in each window that the row overlaps. The rest of the row stays padding.
            first_window_start = row_start - row_start % self.length
            for window_start in range(first_window_start, row_start + row_length, self.length):
                start_in_window = max(0, row_start - window_start)
                start_in_row = max(0, window_start - row_start)
                room_in_row = row_length - start_in_row
                window = self._read_window(window_start, side, is_only_a_target=room_in_row == 1)
                ids = window[start_in_window:][:room_in_row]
                row[start_in_row : start_in_row + len(ids)] = ids
        return rows

    def _read_window(self, padded_start: int, side: int, is_only_a_target: bool) -> Indices:
        """Return the ids of the window at `padded_start`, without padding. Unscored ids are `~id`.

        `is_only_a_target` means that the caller needs only the first token, as the previous
        window's last target. If the loss ignores that token, the result is empty, which saves a
        read and leaves padding in its place. `side` is 1 for a pair's rejected answer, and else 0.
        """
        source = bisect_right(self._padded_starts, padded_start) - 1
        start_in_source = padded_start - self._padded_starts[source]
        is_past_end = source == len(self.sizes)
        # Nothing predicts the first token of a chat, or the very first token of a plain text.
        begins_unscored = source in self.chats or start_in_source == 0
        if is_past_end or (is_only_a_target and begins_unscored):
            return np.empty(0, np.int64)
        if source in self.chats:
            window_index = start_in_source // self.length
            return self.chats[source].read(window_index, side)

        # Plain text is padded only at its end, so the offset holds for the stored tokens too.
        stored_start = self._stored_starts[source] + start_in_source
        token_count = min(self.length, self.counts[source] - start_in_source)
        ids = self.tokens.read([stored_start], token_count)[0].astype(np.int64)
        if begins_unscored:
            ids[0] = ~ids[0]
        return ids
