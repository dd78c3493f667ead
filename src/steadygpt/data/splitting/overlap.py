"""How much of a held-out set also stands in the training set, token for token."""

from collections.abc import Iterator

import numpy as np

from steadygpt.data.corpus import Corpus
from steadygpt.data.settings import Part
from steadygpt.data.splitting.hashing import Hashes, HashSet, Indices, PassageHashes
from steadygpt.errors import UserError

PASSAGE_BYTES = 64  # long enough that prose rarely repeats it by chance
LONG_PASSAGE_BYTES = 256  # and that code rarely does
# The shares of long passages above which a set is refused. All that is left in text is boilerplate.
MOST_IN_TOKENS, MOST_IN_TEXT = 0.2, 0.9
SAMPLES = 1 << 14
_BLOCK = 1 << 15


def overlap(corpus: Corpus, part: Part, passage_bytes: int = PASSAGE_BYTES) -> float:
    """The share of evenly spaced held-out passages that occur in training.

    A passage lies within one document, and a shorter document is compared whole. Those that are
    not scored do not count, since an instruction may well stand in every example's prompt.
    """
    length = max(2, round(passage_bytes / max(1, corpus.card.bytes_per_token)))
    wanted = np.concatenate([np.empty(0, np.uint64), *_samples(corpus, part, length)])
    if not len(wanted):
        return 0.0
    held, is_found = HashSet(wanted), np.zeros(len(wanted), bool)
    for _, hashes, ends in _blocks(corpus, "train", length):
        is_short = np.diff(ends) <= length
        is_short[[0, -1]] = False  # these may go on outside the block
        documents = hashes.between(ends[:-1][is_short] + 1, ends[1:][is_short])
        for each in (hashes.of_length(length), documents):
            is_found[held.find(each)[1]] = True
    return float(is_found[held.find(wanted)[1]].mean())


def refuse_heavy_overlap(corpus: Corpus) -> None:
    """For what taking out copies cannot mend."""
    if corpus.in_place:
        most = MOST_IN_TOKENS
        remedy = (
            "Token files are read in place, so the copies cannot be taken out. Write the files "
            "without them, or train on the text that they were made from."
        )
    elif corpus.card.has_examples:  # one stock answer to many questions is no copy
        return
    else:
        most = MOST_IN_TEXT
        remedy = "The text repeats itself. Use a more varied one, or other text as data.val_path."
    parts: list[Part] = ["val", "test"] if corpus.card.val_overlap > most else ["test"]
    for part in parts:
        if (share := overlap(corpus, part, LONG_PASSAGE_BYTES)) > most:
            raise UserError(f"{share:.0%} of the {part} set is also in the training set. {remedy}")


def _samples(corpus: Corpus, part: Part, length: int) -> Iterator[Hashes]:
    count = len(corpus.held[part])
    step = -(-count // SAMPLES)
    for start, hashes, ends in _blocks(corpus, part, length):
        places = np.arange(-start % step, min(_BLOCK, count - start), step) + length
        document = np.searchsorted(ends, places)
        first, last = ends[document - 1] + 1, ends[document]
        lows = np.maximum(first, np.minimum(places, last - length))
        highs = np.minimum(last, lows + length)
        is_scored = corpus.are_scored(part, lows + start - length, length)
        yield hashes.between(lows, highs)[is_scored & (lows < highs)]


def _blocks(
    corpus: Corpus, part: Part, margin: int
) -> Iterator[tuple[int, PassageHashes, Indices]]:
    """Each block with a margin on both sides, and the places in it at which documents end."""
    end_of_text = corpus.tokenizer.end_of_text
    for start in range(0, len(corpus.held[part]), _BLOCK):
        first = max(0, start - margin)
        read = corpus.tokens(part, first, start + _BLOCK + margin - first)
        tokens = np.full(_BLOCK + 2 * margin, end_of_text, np.int64)
        tokens[first - start + margin :][: len(read)] = read
        tokens = tokens[: first - start + margin + len(read) + 1]
        ends = np.concatenate([[-1], np.flatnonzero(tokens == end_of_text), [len(tokens)]])
        yield start, PassageHashes(tokens), ends
