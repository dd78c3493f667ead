"""Finding which parts of some tokens stand word for word in a training set.

A passage is a fixed number of consecutive tokens. A part is train, val or test. A scored token
counts in the loss, unlike a chat's prompt.
"""

import math
import time
from collections.abc import Iterable, Iterator

import numpy as np

from steadygpt.addons.verdict.spans import Flags, true_spans
from steadygpt.data.cached_corpus import cached_corpus
from steadygpt.data.card import DataCard
from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part
from steadygpt.data.splitting.copies import MOST_COPIES, WINDOW
from steadygpt.data.splitting.hashing import Hashes, HashSet, Indices, PassageHashes
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokens

# The tokens that are hashed at once. With one more, the hash's tables would be twice as long.
_BLOCK = (1 << 18) - 1


class Passages:
    """Every passage of `length` tokens in some rows, and how often `search` has found each."""

    def __init__(self, rows: Tokens, length: int, may_end: Flags | None = None) -> None:
        """Hash every `length` consecutive tokens (a passage) in `rows`, which is (rows, tokens).

        `may_end`, (tokens,), flags where a passage must end to count, such as in a chat's answers.
        """
        self.length = length
        # One flag for each passage, or a single True for all. The first passage ends at token
        # `length - 1`.
        self._is_wanted = np.True_ if may_end is None else may_end[length - 1 :]
        # (rows, passages): a hash for each position at which a passage can begin.
        self._hashes = np.stack([PassageHashes(row).of_length(length) for row in rows])
        self._hash_set = HashSet(self._hashes.ravel())
        self._copies_by_sorted_hash = np.zeros(self._hashes.size, np.int64)

    def search(self, text: TokenChain) -> Iterator[int]:
        """Count how often each hashed passage occurs in `text`, block by block.

        After each block it yields how many tokens it has searched, so that the caller may stop.
        """
        stride = _BLOCK - self.length + 1  # the blocks overlap, so each passage is whole in one
        for start in range(0, len(text) - self.length + 1, stride):
            block = text.read([start], _BLOCK)[0]
            _, sorted_indices = self._hash_set.find(PassageHashes(block).of_length(self.length))
            np.add.at(self._copies_by_sorted_hash, sorted_indices, 1)  # += would miss repeats
            yield start + len(block)

    def covered(self, most_copies: float = np.inf) -> Flags:
        """Flag the tokens that lie in a passage which was found, as (rows, tokens).

        A passage with more than `most_copies` is boilerplate, and none of its tokens is flagged.
        """
        sorted_index = np.searchsorted(self._hash_set.hashes, self._hashes)
        copies = self._copies_by_sorted_hash[sorted_index]
        is_found = (copies > 0) & self._is_wanted  # (rows, passages)
        is_boilerplate = is_found & (copies > most_copies)
        return self._tokens_in(is_found) & ~self._tokens_in(is_boilerplate)

    def _tokens_in(self, is_flagged: Flags) -> Flags:
        """Turn flags on passages, (rows, passages), into flags on their tokens, (rows, tokens)."""
        # A token lies in a flagged passage if one begins at it, or less than `length` before it.
        # That is so where the running count of flags has risen over the last `length` positions.
        padded = np.pad(is_flagged, ((0, 0), (self.length, self.length - 1)))
        flags_so_far = padded.cumsum(1)
        count_at_token = flags_so_far[:, self.length :]
        count_a_length_earlier = flags_so_far[:, : -self.length]
        return count_at_token > count_a_length_earlier


def in_found_documents(tokens: Tokens, text: TokenChain, end_of_text: int, longest: int) -> Flags:
    """Flag each short document in `tokens` that `text` has too, with one flag for each token.

    A short document has at most `longest` tokens. A search for longer passages would miss it.
    Both `tokens` and `text` are token ids, with the id `end_of_text` between their documents.
    """
    lengths, hashes = _documents_in(tokens, end_of_text)
    short_hashes = hashes[lengths <= longest]
    is_found = np.zeros(len(hashes), bool)
    if len(short_hashes):
        wanted = HashSet(short_hashes)
        matches = [np.empty(0, np.uint64)]  # so that an empty text gives an array
        for text_hashes in _whole_documents(text, end_of_text, longest):
            positions, _ = wanted.find(text_hashes)
            matches.append(np.unique(text_hashes[positions]))
        is_found = np.isin(hashes, np.concatenate(matches))
    # Repeat each document's flag for its tokens, and for the end-of-text token after it.
    token_flags = np.repeat(is_found, lengths + 1)
    return token_flags[:-1]  # the last document has no end-of-text token


def _whole_documents(text: TokenChain, end_of_text: int, longest: int) -> Iterator[Hashes]:
    """Yield the hashes of the documents that lie whole in each block of the text."""
    # The blocks overlap so that any document of up to `longest` tokens is whole in one of them,
    # with the end-of-text token on either side.
    overlap = longest + 2
    for start in range(0, len(text), _BLOCK - overlap):
        block = text.read([start], _BLOCK)[0]
        _, hashes = _documents_in(block, end_of_text)
        if start > 0:
            hashes = hashes[1:]  # the first may have begun before the block
        if start + len(block) < len(text):
            hashes = hashes[:-1]  # the last may go on after it
        yield hashes


def _documents_in(tokens: Tokens, end_of_text: int) -> tuple[Indices, Hashes]:
    """Cut the tokens at each end of text, and return the documents' lengths and hashes."""
    ends = np.append(np.flatnonzero(tokens == end_of_text), len(tokens))
    starts = np.append(0, ends[:-1] + 1)
    return ends - starts, PassageHashes(tokens).between(starts, ends)


def trained_share(
    corpus: Corpus, part: Part, scored_share: float, training_sets: Iterable[str], seconds: float
) -> float | None:
    """Return the share of the val or test set (`part`) that also occurs in these training sets.

    Only the first `scored_share` of the part is looked for, since the score covers no more. The
    sets are named by their hashes. The corpus's own is skipped: its data card has that overlap.

    None means unknown: nothing was found, but a set is not in the cache, or `seconds` ran out.
    """
    deadline = time.perf_counter() + seconds
    card = corpus.card
    other_sets = sorted(set(training_sets) - {card.tokens_sha256})
    if not other_sets:
        return 0

    scored_tokens = math.ceil(scored_share * card.parts[part].tokens)
    # Of a longer part, only the first `_BLOCK` tokens are looked for: the most to hash at once.
    held_out = corpus.tokens(part, count=min(scored_tokens, _BLOCK))
    # A flag for each token: true for all plain text, and in a chat only for the answers.
    is_scored = corpus.are_scored(part, np.arange(len(held_out)), length=1)
    passages = Passages(held_out[None], _passage_length(card, is_scored), may_end=is_scored)

    has_searched_all = True
    for tokens_sha256 in other_sets:
        other = cached_corpus(tokens_sha256, corpus.tokenizer)
        if other is None or not _search_in_time(passages, other.token_chains["train"], deadline):
            has_searched_all = False

    is_found = passages.covered(MOST_COPIES)[0]  # of the only row, and without boilerplate
    is_trained_on = is_found[is_scored]
    share = float(is_trained_on.sum() / max(1, is_scored.sum()))
    return share if share or has_searched_all else None


def _passage_length(card: DataCard, is_scored: Flags) -> int:
    """Choose how many consecutive tokens must match for text to count as a copy.

    It is `WINDOW` bytes' worth, as when the data was split, but at most a typical chat's length. A
    longer stretch would reach into the next chat, and never match.
    """
    # `is_scored` flags the answers' tokens, so a chat runs from one answer's end to the next one's.
    # Plain text is all flagged, and so counts as one long chat.
    answer_ends = [end for _, end in true_spans(is_scored)] or [len(is_scored)]
    distances = np.diff(answer_ends, prepend=0)
    typical_chat_tokens = np.median(distances) / card.example_sides  # a preference pair is 2 chats
    usual_tokens = WINDOW / max(1, card.bytes_per_token)
    return math.ceil(min(usual_tokens, typical_chat_tokens))


def _search_in_time(passages: Passages, text: TokenChain, deadline: float) -> bool:
    """Search the text until the deadline, and tell whether that reached its end."""
    for searched_tokens in passages.search(text):
        if searched_tokens < len(text) and time.perf_counter() >= deadline:
            return False
    return True
