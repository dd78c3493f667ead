"""Chats on disk, and packed whole into windows, so that no answer is parted from its prompt.

Beside the tokens of a source with chats lies a mask, with one byte for each token.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.card import Amount
from steadygpt.data.chat_template import encode_chats
from steadygpt.data.chats import Chat
from steadygpt.data.documents import END, Pieces
from steadygpt.data.hashing import Indices
from steadygpt.data.streaming import encode_stream
from steadygpt.data.token_file import TokenChain
from steadygpt.data.tokenizer import Tokenizer, Tokens

# A mask's values. A first token is never scored, since it has nothing before it.
UNSCORED, SCORED, FIRST_OF_CHAT, FIRST_OF_TEXT = range(4)
PAD = ~0  # `Packed` gives the complement of an id that is not scored
_AT_ONCE, _BLOCK = 512, 1 << 22

Mask = NDArray[np.uint8]


def documents_in(pieces: Pieces) -> Iterator[Chat | str]:
    parts: list[str] = []
    for piece in pieces:
        if piece is END:
            document, parts = "".join(parts), []
            yield Chat.in_document(document) or document
        else:
            parts.append(piece)


def encode_masked(
    tokenizer: Tokenizer, pieces: Pieces, amount: Amount
) -> Iterator[tuple[Tokens, Mask]]:
    """A source with chats, which may hold plain documents too. It counts them into `amount`."""
    documents, amount.bytes = documents_in(pieces), 0
    while batch := list(islice(documents, _AT_ONCE)):
        chats = iter(encode_chats(tokenizer, [each for each in batch if isinstance(each, Chat)]))
        for document in batch:
            if isinstance(document, Chat):
                ids, is_scored = next(chats)
                mask = np.concatenate([[FIRST_OF_CHAT], is_scored[1:]]).astype(np.uint8)
                amount.chats += 1
            else:
                blocks = [ids for ids, _ in encode_stream(tokenizer, iter([document, END]))]
                ids = np.concatenate([tokenizer.opening, *blocks, [tokenizer.end_of_text]])
                mask = np.array([FIRST_OF_TEXT] + [SCORED] * (len(ids) - 1), np.uint8)
            ids = ids.astype(tokenizer.dtype)
            amount.bytes += int(tokenizer.token_bytes[ids[mask == SCORED]].sum())
            amount.unscored_tokens += int((mask != SCORED).sum())
            yield ids, mask


@dataclass
class Cuts:
    """What a window's length does to one source's chats."""

    cut: int = 0
    dropped: int = 0  # of those, since no token of an answer is left
    longest: int = 0

    def __add__(self, other: "Cuts") -> "Cuts":
        longest = max(self.longest, other.longest)
        return Cuts(self.cut + other.cut, self.dropped + other.dropped, longest)

    def describe(self, chats: int, length: int) -> str:
        text = f"{self.cut:,} of {chats:,} chats are cut at {length:,} tokens"
        if self.dropped:
            text += f", and {self.dropped:,} of those lose their whole answer"
        return f"{text}. To keep all whole, raise data.context_length to {self.longest}."


def examples_in(mask: TokenChain, length: int) -> tuple[Indices, Cuts]:
    """(examples, 2): where each starts, and its tokens. A long plain document gives several."""
    starts, kinds, answers, before = [], [], [], np.zeros(1, np.uint8)
    for offset in range(0, len(mask), _BLOCK):
        block = mask.read([offset], _BLOCK)[0]
        starts.append(offset + (firsts := np.flatnonzero(block >= FIRST_OF_CHAT)))
        kinds.append(block[firsts])
        follows_prompt = np.concatenate([before, block[:-1]]) != SCORED
        answers.append(offset + np.flatnonzero((block == SCORED) & follows_prompt))
        before = block[-1:].astype(np.uint8)
    start, is_chat = np.concatenate(starts), np.concatenate(kinds) == FIRST_OF_CHAT
    size = np.diff(start, append=len(mask))
    answer = np.concatenate([*answers, [len(mask) + length]])
    is_kept = is_chat & (answer[np.searchsorted(answer, start)] < start + np.minimum(size, length))
    cuts = Cuts(int((is_chat & (size > length)).sum()), int((is_chat & ~is_kept).sum()))
    cuts.longest = int(size[is_chat].max(initial=0))
    of_texts = [
        (at, min(length, first + count - at))
        for first, count in zip(start[~is_chat].tolist(), size[~is_chat].tolist(), strict=True)
        for at in range(first, first + count - 1, max(1, length - 1))  # each token is scored once
    ]
    of_chats = np.stack([start, np.minimum(size, length)], 1)[is_kept]
    return np.concatenate([of_chats, np.array(of_texts, np.int64).reshape(-1, 2)]), cuts


def pack(sizes: Indices, length: int) -> Indices:
    """Each example's window. The longest goes first, into the fullest window that has room."""
    mixed = np.random.RandomState(0).permutation(len(sizes))  # neighbours in a file may be alike
    windows, count = np.empty(len(sizes), np.int64), 0
    rooms: list[int] = []  # sorted, with each once
    with_room: dict[int, list[int]] = {}
    for example in mixed[np.argsort(-sizes[mixed], kind="stable")].tolist():
        size = int(sizes[example])
        if (place := bisect_left(rooms, size)) == len(rooms):
            window, room, count = count, length, count + 1
        else:
            window = with_room[room := rooms[place]].pop()
            if not with_room[room]:
                del rooms[place]
        if not with_room.setdefault(room - size, []):
            insort(rooms, room - size)
        with_room[room - size].append(window)
        windows[example] = window
    return windows


class _ChatWindows:
    def __init__(self, tokens: TokenChain, first: int, mask: TokenChain, length: int) -> None:
        self.tokens, self.first, self.mask = tokens, first, mask
        examples, self.cuts = examples_in(mask, length)
        windows = pack(examples[:, 1], length)
        self._examples = examples[np.argsort(windows, kind="stable")]
        self._bounds = np.cumsum([0, *np.bincount(windows)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, window: int) -> Indices:
        runs = []
        for start, size in self._examples[self._bounds[window] : self._bounds[window + 1]].tolist():
            ids = self.tokens.read([self.first + start], size)[0].astype(np.int64)
            is_scored = self.mask.read([start], size)[0] == SCORED
            is_scored[0] = False
            runs.append(np.where(is_scored, ids, ~ids))
        return np.concatenate(runs)


class Packed:
    """One part of a corpus, read like a `TokenChain` in which each source fills whole windows."""

    def __init__(
        self, tokens: TokenChain, counts: list[int], masks: dict[int, TokenChain], length: int
    ) -> None:
        """`counts` has each source's tokens, and `masks` those sources that have chats."""
        self.tokens, self.counts, self.length = tokens, counts, length
        self._stored_at = list(accumulate(counts, initial=0))
        self.chats = {
            source: _ChatWindows(tokens, self._stored_at[source], mask, length)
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

    def read(self, starts: list[int], length: int) -> Indices:
        length = max(0, min(length, len(self) - max(starts)))
        runs = np.full((len(starts), length), PAD, np.int64)
        for run, start in zip(runs, starts, strict=True):
            for first in range(start - start % self.length, start + length, self.length):
                skipped, at = max(0, start - first), max(0, first - start)
                found = self._window(first, is_target_alone=at == length - 1)[skipped:]
                run[at : at + len(found)] = found[: length - at]
        return runs

    def _window(self, position: int, is_target_alone: bool) -> Indices:
        """Without its padding."""
        source = bisect_right(self._offsets, position) - 1
        offset, chats = position - self._offsets[source], self.chats.get(source)
        if source == len(self.sizes) or (is_target_alone and (chats or not offset)):
            return np.empty(0, np.int64)
        if chats:
            return chats[offset // self.length]
        count = min(self.length, self.counts[source] - offset)
        ids = self.tokens.read([self._stored_at[source] + offset], count)[0].astype(np.int64)
        if not offset:  # a source's first token is not scored
            ids[0] = ~ids[0]
        return ids
