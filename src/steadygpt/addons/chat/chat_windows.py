"""Chats on disk, each in a window of its own, so that it is trained and scored as if alone.

Beside the tokens of a source with chats lies a mask, with one byte for each token.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice, repeat

import numpy as np

from steadygpt.addons.chat.chat_examples import Encoded
from steadygpt.addons.chat.chats import Chat
from steadygpt.addons.chat.pools import Pools
from steadygpt.data.card import Amount
from steadygpt.data.masks import (
    FIRST_OF_EXAMPLE,
    FIRST_OF_SECOND_SIDE,
    FIRST_OF_TEXT,
    SCORED,
    Mask,
    bounds_in,
)
from steadygpt.data.reading.documents import END, Pieces, whole_documents
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.data.tokens.windows import Indices, Phases
from steadygpt.seams.examples import PAD

_AT_ONCE = 512  # documents that are encoded together

ChatEncoder = Callable[[Tokenizer, list[Chat]], list[list[Encoded]]]


def encode_masked(
    tokenizer: Tokenizer, pieces: Pieces, amount: Amount, encode: ChatEncoder
) -> Iterator[tuple[Tokens, Mask]]:
    """A source with chats, which may hold plain documents too. It counts them into `amount`."""
    documents, amount.bytes = whole_documents(pieces), 0
    while batch := list(islice(documents, _AT_ONCE)):
        chats = iter(encode(tokenizer, [each for each in batch if isinstance(each, Chat)]))
        for document in batch:
            if isinstance(document, Chat):
                firsts = (
                    (FIRST_OF_EXAMPLE, FIRST_OF_SECOND_SIDE)
                    if document.rejected
                    else repeat(FIRST_OF_EXAMPLE)
                )
                examples = [
                    (ids, np.concatenate([[first], is_scored[1:]]))
                    for first, (ids, is_scored) in zip(firsts, next(chats), strict=False)
                ]
                amount.chats += 1
                amount.pairs += bool(document.rejected)
            else:
                blocks = [ids for ids, _ in encode_stream(tokenizer, iter([str(document), END]))]
                ids = np.concatenate([tokenizer.opening, *blocks, [tokenizer.end_of_text]])
                examples = [(ids, np.array([FIRST_OF_TEXT] + [SCORED] * (len(ids) - 1)))]
            for ids, mask in examples:
                ids = ids.astype(tokenizer.dtype)
                amount.bytes += int(tokenizer.token_bytes[ids[mask == SCORED]].sum())
                amount.unscored_tokens += int((mask != SCORED).sum())
                yield ids, mask.astype(np.uint8)


@dataclass
class Cuts:
    """What a window's length does to one source's chats."""

    cut: int = 0
    dropped: int = 0  # of those, since no whole answer is left
    longest: int = 0

    def __add__(self, other: "Cuts") -> "Cuts":
        longest = max(self.longest, other.longest)
        return Cuts(self.cut + other.cut, self.dropped + other.dropped, longest)

    def describe(self, chats: int, length: int) -> str:
        text = f"{self.cut:,} of {chats:,} chats are longer than {length:,} tokens"
        text += ", so the answers that do not fit are left out"
        if self.dropped:
            text += f", and {self.dropped:,} have none left"
        return f"{text}. To keep all whole, raise data.context_length to {self.longest}."


def examples_in(mask: TokenChain, length: int) -> tuple[Indices, Cuts]:
    """(windows, sides, 2): where each starts, and its tokens. A pair has two sides.

    A chat ends with its last answer that fits. A long plain document gives several windows.
    """
    start, kind, _, answer_ends = bounds_in(mask)
    size = np.diff(start, append=len(mask))
    ends = np.concatenate([[0], answer_ends])

    def until(limit: Indices) -> Indices:
        return ends[np.searchsorted(ends, start + limit, "right") - 1] - start

    needed, fitting = until(size), until(np.minimum(size, length))
    return windows_of(start, kind, size, needed, fitting, length)


def windows_of(
    start: Indices, kind: Mask, size: Indices, needed: Indices, fitting: Indices, length: int
) -> tuple[Indices, Cuts]:
    """Lay out examples, of whose `size` tokens the answers need so many, and so many are kept."""
    is_text = kind == FIRST_OF_TEXT
    sides = 2 if (kind == FIRST_OF_SECOND_SIDE).any() else 1
    chats = np.stack([start, fitting, needed], 1)[~is_text].reshape(-1, sides, 3)
    is_cut = (chats[:, :, 1] < chats[:, :, 2]).any(1)
    is_kept = ~is_cut if sides == 2 else chats[:, 0, 1] > 0
    cuts = Cuts(int(is_cut.sum()), int((~is_kept).sum()), int(chats[:, :, 2].max(initial=0)))
    of_texts = [
        (at, min(length, first + count - at))
        for first, count in zip(start[is_text].tolist(), size[is_text].tolist(), strict=True)
        for at in range(first, first + count - 1, max(1, length - 1))  # each token is scored once
    ]
    texts = np.array(of_texts, np.int64).reshape(-1, sides, 2)
    return np.concatenate([chats[is_kept, :, :2], texts]), cuts


ExampleFinder = Callable[[TokenChain, int], tuple[Indices, Cuts]]


class _OfSource:
    def __init__(
        self, tokens: TokenChain, first: int, mask: TokenChain, found: tuple[Indices, Cuts]
    ) -> None:
        self.tokens, self.first, self.mask = tokens, first, mask
        self.examples, self.cuts = found

    def __len__(self) -> int:
        return len(self.examples)

    def read(self, window: int, side: int) -> Indices:
        start, size = self.examples[window, side].tolist()
        ids = self.tokens.read([self.first + start], size)[0].astype(np.int64)
        is_scored = self.mask.read([start], size)[0] == SCORED
        is_scored[0] = False
        return np.where(is_scored, ids, ~ids)


class ChatWindows:
    """One part of a corpus, read like a `TokenChain` in which each source fills whole windows."""

    def __init__(
        self,
        tokens: TokenChain,
        counts: list[int],
        masks: dict[int, TokenChain],
        length: int,
        find_examples: ExampleFinder,
    ) -> None:
        """`counts` has each source's tokens, and `masks` those sources that have chats."""
        self.tokens, self.counts, self.length = tokens, counts, length
        self._stored_at = list(accumulate(counts, initial=0))
        self.chats = {
            source: _OfSource(tokens, self._stored_at[source], mask, find_examples(mask, length))
            for source, mask in masks.items()
            if len(mask)
        }
        self.sizes = [
            length * (len(self.chats[source]) if source in self.chats else -(-count // length))
            for source, count in enumerate(counts)
        ]
        self._offsets = list(accumulate(self.sizes, initial=0))

    def __len__(self) -> int:
        return self._offsets[-1] + 1  # the last window's last target

    @property
    def example_sources(self) -> Collection[int]:
        return self.chats.keys()

    @property
    def longest(self) -> int:
        return max((chats.cuts.longest for chats in self.chats.values()), default=0)

    @property
    def mean_tokens(self) -> float:
        """In a window, without its padding."""
        plain = sum(count for source, count in enumerate(self.counts) if source not in self.chats)
        tokens = plain + sum(int(each.examples[:, :, 1].sum()) for each in self.chats.values())
        return tokens / max(1, sum(self.sizes) // self.length)

    def draw(
        self, phases: Phases, positions: Indices, step_size: int, epoch_size: int, seed: int
    ) -> Indices:
        pools = Pools(phases, self.widths, step_size, epoch_size, seed)
        return pools.draw(int(positions[0]), len(positions))

    def widths(self, starts: Indices) -> Indices:
        """Of the windows that start there."""
        widths = np.full_like(starts, self.length)
        for source, each in self.chats.items():
            window = (starts - self._offsets[source]) // self.length
            inside = (window >= 0) & (window < len(each))
            widths[inside] = each.examples[window[inside], :, 1].max(1)
        return widths

    def read(self, starts: list[int], length: int, side: int = 0) -> Indices:
        length = max(0, min(length, len(self) - max(starts)))
        runs = np.full((len(starts), length), PAD, np.int64)
        for run, start in zip(runs, starts, strict=True):
            for first in range(start - start % self.length, start + length, self.length):
                skipped, at = max(0, start - first), max(0, first - start)
                found = self._window(first, side, is_target_alone=at == length - 1)[skipped:]
                run[at : at + len(found)] = found[: length - at]
        return runs

    def _window(self, position: int, side: int, is_target_alone: bool) -> Indices:
        """Without its padding."""
        source = bisect_right(self._offsets, position) - 1
        offset, chats = position - self._offsets[source], self.chats.get(source)
        if source == len(self.sizes) or (is_target_alone and (chats or not offset)):
            return np.empty(0, np.int64)
        if chats:
            return chats.read(offset // self.length, side)
        count = min(self.length, self.counts[source] - offset)
        ids = self.tokens.read([self._stored_at[source] + offset], count)[0].astype(np.int64)
        if not offset:  # a source's first token is not scored
            ids[0] = ~ids[0]
        return ids
