"""Finding which parts of some tokens stand word for word in a training set."""

import math
import time
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.cached_corpus import cached_corpus
from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part
from steadygpt.data.splitting.copies import MOST_COPIES, WINDOW
from steadygpt.data.splitting.hashing import Hashes, HashSet, Indices, PassageHashes
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokens

_BLOCK = (1 << 18) - 1

Flags = NDArray[np.bool_]


class Passages:
    """Every run of `length` tokens in some rows of them, and how often it has been found."""

    def __init__(self, rows: Tokens, length: int, may_end: Flags | None = None) -> None:
        """With `may_end`, only the runs that end at one of those places count."""
        self.length = length
        self._counts = np.True_ if may_end is None else may_end[length - 1 :]
        self._hashes = np.stack([PassageHashes(row).of_length(length) for row in rows])
        self._set = HashSet(self._hashes.ravel())
        self._found = np.zeros(self._hashes.size, np.int64)

    def search(self, text: TokenChain) -> Iterator[int]:
        """Yields how many of its tokens have been searched, so that the caller may stop."""
        for start in range(0, len(text) - self.length + 1, _BLOCK - self.length + 1):
            block = text.read([start], _BLOCK)[0]
            np.add.at(
                self._found, self._set.find(PassageHashes(block).of_length(self.length))[1], 1
            )
            yield start + len(block)

    def found(self, most: float = np.inf) -> Flags:
        """For each place: whether the run that begins there was found, at most so many times."""
        counts = self._found[np.searchsorted(self._set.hashes, self._hashes)]
        return (counts > 0) & (counts <= most) & self._counts

    def covered(self, most: float = np.inf) -> Flags:
        """For each token: whether it lies in such a run, and in none that was found more often."""
        rare = self.found(most)
        return self._within(rare) & ~self._within(self.found() & ~rare)

    def _within(self, begins: Flags) -> Flags:
        begun = np.pad(begins, ((0, 0), (self.length, self.length - 1))).cumsum(1)
        return begun[:, self.length :] > begun[:, : -self.length]


def in_found_documents(tokens: Tokens, text: TokenChain, end_of_text: int, longest: int) -> Flags:
    """For each token: whether it lies in a short document that stands whole in the text."""

    def documents(block: Tokens) -> tuple[Indices, Hashes]:
        ends = np.append(np.flatnonzero(block == end_of_text), len(block))
        starts = np.append(0, ends[:-1] + 1)
        return ends - starts, PassageHashes(block).between(starts, ends)

    lengths, hashes = documents(tokens)
    is_short, found = lengths <= longest, [hashes[:0]]
    wanted = HashSet(hashes[is_short])
    for start in range(0, len(text), _BLOCK - longest - 2) if is_short.any() else ():
        block = text.read([start], _BLOCK)[0]
        is_last = start + len(block) == len(text)
        whole = documents(block)[1][start > 0 : None if is_last else -1]
        found.append(np.unique(whole[wanted.find(whole)[0]]))
    return np.repeat(np.isin(hashes, np.concatenate(found)), lengths + 1)[:-1]


def stretches(flags: Flags) -> list[tuple[int, int]]:
    """The start and the end of each run of true ones."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def trained_share(
    corpus: Corpus, part: Part, scored: float, training_sets: Iterable[str], seconds: float
) -> float | None:
    """How much of a part's scored start stands in other training sets. None if it cannot tell."""
    card, deadline = corpus.card, time.perf_counter() + seconds
    if not (others := sorted({*training_sets} - {card.tokens_sha256})):
        return 0
    held_out = corpus.tokens(part, count=min(math.ceil(scored * card.parts[part].tokens), _BLOCK))
    is_scored = corpus.are_scored(part, np.arange(len(held_out)), 1)  # of a chat, the answers
    # A passage that is longer than a typical chat would reach into its neighbour, and not be found.
    ends = [end for _, end in stretches(is_scored)] or [len(held_out)]
    typical = np.median(np.diff(ends, prepend=0)) / card.example_sides
    length = math.ceil(min(WINDOW / max(1, card.bytes_per_token), typical))
    passages, is_whole = Passages(held_out[None], length, is_scored), True
    for digest in others:
        base = cached_corpus(digest, corpus.tokenizer)
        is_whole &= base is not None and all(
            done == len(base.held["train"]) or time.perf_counter() < deadline
            for done in passages.search(base.held["train"])
        )
    share = float(passages.covered(MOST_COPIES)[0, is_scored].sum() / max(1, is_scored.sum()))
    return share if share or is_whole else None
