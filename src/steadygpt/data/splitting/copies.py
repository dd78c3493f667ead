"""Finding long passages of held-out text in training, so that they can be taken out.

White space, quotation marks and case count for nothing. Examples are never cut. Time is linear in
the text, and memory does not grow with training. `named_copies.py` finds whole documents and lines.

A window is `WINDOW` bytes of the canonical text, which is the bytes that count. The hashes of
held-out windows are the anchors, which are looked for among all windows of training. A copy shows
as an unbroken run of them.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.reading.spool import Span
from steadygpt.data.settings import HELD_OUT, Part
from steadygpt.data.splitting.hashing import Hashes, HashSet, Indices, PassageHashes
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT
from steadygpt.errors import UserError

COPY = "a copy of held-out text"

# These three lengths are in bytes that count.
WINDOW = 96
SHORTEST_COPY = 160  # about 35 words
LONGEST_BOILERPLATE = 1 << 13
MOST_COPIES = 10  # what stands in training more often is boilerplate, and stays
ANCHORS = 1 << 18  # held-out windows that are looked for: every one, or so many, evenly spaced
BLOCK_BYTES = 1 << 17
_CARRY_BYTES = 2 * LONGEST_BOILERPLATE  # of a training block's end, with which the next begins
_IGNORED = b" \t\n\v\f\r\"'"
# Wide spaces, curly quotation marks, and a long dash in either way that editions write it.
# A single hyphen may be a minus sign, so it counts.
_WIDE_IGNORED = [
    mark.encode() for mark in (*"\xa0\u2009\u202f\u3000\u2018\u2019\u201c\u201d\u2014", "--")
]
_SPACE = ord(" ")
# A table for `bytes.translate`, which gives lower case, and a space for each ignored byte.
_FOLDED = bytes(_SPACE if byte in _IGNORED else byte for byte in range(256)).lower()


def remove_held_out_passages(splits: list[SplitSource], has_other_training: bool) -> None:
    """Cut held-out lines and long passages out of the plain text that is trained on.

    Refuse the text if next to nothing is left of it, unless token files are trained on too, which
    is what `has_other_training` says.
    """
    bytes_before = sum(split.sizes["train"] for split in splits)
    if any(split.is_held_out for split in splits):
        from steadygpt.data.splitting.named_copies import remove_named_lines

        remove_named_lines([split for split in splits if not split.spool.has_examples])
    _remove_passages([split for split in splits if split.spool.has_plain_text])

    bytes_left = sum(split.sizes["train"] for split in splits)
    is_nearly_all_gone = bytes_left <= bytes_before / 100
    if is_nearly_all_gone and not has_other_training:
        names = ", ".join(dict.fromkeys(split.spool.source.name for split in splits))
        raise UserError(
            f"{names}: nothing is left to train on, since all the text is held out or is a copy "
            "of held-out text. Add other text to data.path, or give other text as data.val_path. "
            "If a column 'split' holds it all out, add --data.ignore_fields+ split"
        )


def _remove_passages(splits: list[SplitSource]) -> None:
    """Cut the long passages that are also held out from training, in two passes over it.

    The first pass counts each anchor in all of training, since a frequent one is boilerplate and
    may stay. The second cuts the copies out of the blocks that had many anchors in a row.
    """
    held_out_bytes = sum(split.sizes["val"] + split.sizes["test"] for split in splits)
    # Space the anchors so that there are about `ANCHORS` at most. There may be no held-out bytes.
    stride = max(1, math.ceil(held_out_bytes / ANCHORS))
    anchor_hashes = _held_out_windows(splits, stride)
    if not len(anchor_hashes):
        return
    search = _Search(HashSet(anchor_hashes), stride)
    suspects_by_split = [search.count_anchors(split) for split in splits]

    for split, suspects in zip(splits, suspects_by_split, strict=True):
        if suspects:
            from steadygpt.data.splitting.cutting import cut_out_of_training

            cut_out_of_training(split, search.copies_in(split, suspects), "passages")


def _held_out_windows(splits: list[SplitSource], stride: int) -> Hashes:
    """Return the hash of one in every `stride` windows of the held-out text."""
    hashes = [np.empty(0, np.uint64)]
    for split in splits:
        for part in HELD_OUT:
            # Blocks overlap by more than a window, as white space makes its real text longer.
            for _, block in _blocks(split, part, carry_bytes=2 * WINDOW):
                # A slice without `copy` would keep the hashes of all other windows in memory.
                hashes.append(_window_hashes(block)[::stride].copy())
    return np.concatenate(hashes)


class _Search:
    """Looks for the anchors in training, and counts each. They lie `stride` bytes apart."""

    def __init__(self, anchors: HashSet, stride: int) -> None:
        self._anchors = anchors
        self._stride = stride
        self._counts = np.zeros(len(anchors.hashes), np.int64)

    def count_anchors(self, split: SplitSource) -> set[int]:
        """Count how often each anchor (a hashed held-out window) is in a split's training text.

        Return the offsets of the suspect blocks, which have enough anchors in a row to hold a copy.
        """
        suspects = set()
        for offset, block in _blocks(split, "train", _CARRY_BYTES):
            window_starts, anchor_indices = self._anchors.find(_window_hashes(block))
            if not len(window_starts):
                continue
            # A block repeats the end of the block before, whose windows are counted already.
            repeated_length = len(canonical(block[:_CARRY_BYTES])) if offset else 0
            is_new = window_starts + WINDOW > repeated_length
            np.add.at(self._counts, anchor_indices[is_new], 1)
            # Which anchors are boilerplate is not known yet, so take them all for rare.
            if self._copied_runs(window_starts, is_rare=np.ones(len(window_starts), bool)):
                suspects.add(offset)
        return suspects

    def copies_in(self, split: SplitSource, suspects: set[int]) -> Iterator[Span]:
        """Yield the start and the end of each copy of held-out text in a split's training text.

        Both are byte offsets in that text, with its spans laid end to end. `suspects` has the
        offsets of the blocks to search, from `count_anchors`. That method must have seen every
        split first, since its counts tell which passages are boilerplate.
        """
        for offset, block in _blocks(split, "train", _CARRY_BYTES):
            if offset not in suspects:
                continue
            window_starts, anchor_indices = self._anchors.find(_window_hashes(block))
            is_rare = self._counts[anchor_indices] <= MOST_COPIES
            # Runs are measured in the canonical text, which lacks white space and quotation marks.
            # Find the offset that each canonical byte has in the real text.
            real_offsets = offset + np.flatnonzero(
                np.frombuffer(_folded(block), np.uint8) != _SPACE
            )
            for canonical_start, canonical_end in self._copied_runs(window_starts, is_rare):
                last_byte = int(real_offsets[canonical_end - 1])
                yield int(real_offsets[canonical_start]), last_byte + 1

    def _copied_runs(self, window_starts: Indices, is_rare: NDArray[np.bool_]) -> list[Span]:
        """Join neighbouring matches into runs, and return the spans of the runs that are copies.

        A match is `WINDOW` bytes of training text that are also held out. `window_starts` has their
        sorted starts, and `is_rare` is false for one that is frequent enough to be boilerplate.
        A run is a copy if its rare matches cover `SHORTEST_COPY` bytes, or if it is too long to be
        boilerplate.
        """
        if len(window_starts) < 2:  # one window is shorter than any copy
            return []
        # Held-out text is sampled every `_stride` bytes, so a wider gap begins a new run.
        far_before_first = -self._stride - 1  # makes the first match begin a run
        gap_before = np.diff(window_starts, prepend=far_before_first)
        begins_run = gap_before > self._stride
        first_match_indices = np.flatnonzero(begins_run)

        # `reduceat` gives one value for each run.
        run_starts = window_starts[first_match_indices]
        run_ends = np.maximum.reduceat(window_starts, first_match_indices) + WINDOW
        # A run's first match covers a window. Each later rare match adds the gap before it.
        added_bytes = np.where(is_rare & ~begins_run, gap_before, 0)
        rare_bytes = WINDOW + np.add.reduceat(added_bytes, first_match_indices)

        is_too_long_for_boilerplate = run_ends - run_starts > LONGEST_BOILERPLATE
        is_copy = (rare_bytes >= SHORTEST_COPY) | is_too_long_for_boilerplate
        return list(zip(run_starts[is_copy].tolist(), run_ends[is_copy].tolist(), strict=True))


def _blocks(split: SplitSource, part: Part, carry_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield the text of a part (train, val or test) in blocks, each with its offset in that text.

    A block begins with the last `carry_bytes` of the one before, so that a passage at their border
    is whole in one of them.
    """
    step_bytes = BLOCK_BYTES - carry_bytes
    offset = 0
    pending = bytearray()
    for piece in _pieces(split, part):
        pending += piece
        while len(pending) > BLOCK_BYTES:
            yield offset, bytes(pending[:BLOCK_BYTES])
            del pending[:step_bytes]
            offset += step_bytes
    yield offset, bytes(pending)


def _pieces(split: SplitSource, part: Part) -> Iterator[bytes]:
    """Yield the part's bytes, with each example (like a chat) overwritten, as it is never cut."""
    # In training, zeros match no text, so a copy ends before them. In held-out text, spaces are
    # ignored, so nothing of the example is searched for.
    blank = b"\0" if part == "train" else b" "
    example_mark = END_OF_TEXT.encode()  # a stored example begins with it, and no plain text does
    with split.spool.open() as file:
        for start, end in split.all_spans(part):
            file.seek(start)
            if split.spool.has_examples:
                document = file.read(end - start)
                yield blank * len(document) if document.startswith(example_mark) else document
            else:
                for position in range(start, end, BLOCK_BYTES):
                    yield file.read(min(BLOCK_BYTES, end - position))


def _window_hashes(block: bytes) -> Hashes:
    """Hash every `WINDOW` consecutive bytes of the block's canonical text."""
    # On a block, numpy leaves out the spaces sooner than `canonical` does.
    folded = np.frombuffer(_folded(block), np.uint8)
    return PassageHashes(folded.compress(folded != _SPACE)).of_length(WINDOW)


def canonical(text: bytes) -> bytes:
    """Return the bytes that count: in lower case, without white space and quotation marks."""
    return _folded(text).translate(None, b" ")


def _folded(text: bytes) -> bytes:
    """Return the text in lower case, with a space for each byte that does not count.

    The length stays, so an offset in the result is also one in the text.
    """
    for mark in _WIDE_IGNORED:
        if mark[-1] in text:  # the search for one byte is many times quicker, and mostly fails
            text = text.replace(mark, b" " * len(mark))
    return text.translate(_FOLDED)
