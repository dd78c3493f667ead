"""Finding long passages of held-out text in training, so that they can be taken out.

White space, quotation marks and case count for nothing. Examples are never cut. Time is linear in
the text, and memory does not grow with training. `named_copies.py` finds whole documents and lines.

A window is `WINDOW` bytes that count. The hashes of held-out windows are the anchors, which are
looked for among all windows of training. A copy shows as an unbroken run of them.

A split is one source's text with the spans of it that each part (train, val or test) has. An
example is a row that stays whole, like a chat. A place is an index among a block's bytes that
count.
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
_LOWER_CASE = bytes(range(256)).lower()  # a table for `bytes.translate`


def remove_held_out_passages(splits: list[SplitSource], has_other_training: bool) -> None:
    """Cut held-out lines and long passages out of the plain text that is trained on.

    Refuse the text if that leaves a hundredth or less, unless the run `has_other_training`, which
    is token files.
    """
    bytes_before = sum(split.sizes["train"] for split in splits)
    # Lines are compared only with files that the user has named as held out.
    if any(split.is_named for split in splits):
        from steadygpt.data.splitting.named_copies import remove_named_lines

        remove_named_lines([split for split in splits if not split.spool.has_examples])
    _remove_passages([split for split in splits if split.spool.has_plain_text])

    bytes_left = sum(split.sizes["train"] for split in splits)
    if bytes_left <= bytes_before / 100 and not has_other_training:
        names = ", ".join(dict.fromkeys(split.spool.source.name for split in splits))
        raise UserError(
            f"{names}: nothing is left to train on, since all the text is held out or is a copy "
            "of held-out text. Add other text to data.path, or give other text as data.val_path. "
            "If a column 'split' holds it all out, add --data.ignore_fields+ split"
        )


def _remove_passages(splits: list[SplitSource]) -> None:
    """Cut the long passages that are also held out from training, in two passes over it.

    The first counts the anchors, since only all of training tells a copy from boilerplate.
    The second looks again at the few blocks that had a run of them.
    """
    held_out_bytes = sum(split.sizes["val"] + split.sizes["test"] for split in splits)
    stride = max(1, math.ceil(held_out_bytes / ANCHORS))  # 0 bytes, if only examples are held out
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
        """Count the anchors in a split's training text.

        Return the offsets of the blocks that hold a copy, unless it proves to be boilerplate.
        """
        suspects = set()
        for offset, block in _blocks(split, "train", _CARRY_BYTES):
            places, anchors = self._anchors.find(_window_hashes(block))
            if not len(places):
                continue
            # A window that ends in the carried bytes was counted with the block before.
            carried = len(canonical(block[:_CARRY_BYTES])) if offset else 0
            np.add.at(self._counts, anchors[places + WINDOW > carried], 1)
            # Which anchors are boilerplate is not known yet, so take them all for rare.
            if self._long_runs(places, is_rare=np.ones(len(places), bool)):
                suspects.add(offset)
        return suspects

    def copies_in(self, split: SplitSource, suspects: set[int]) -> Iterator[Span]:
        """Yield the start and the end of each copy in the blocks at the offsets `suspects`.

        Both count the bytes of the training spans, end to end. Call this only after `count_anchors`
        has seen every split.
        """
        for offset, block in _blocks(split, "train", _CARRY_BYTES):
            if offset not in suspects:
                continue
            places, anchors = self._anchors.find(_window_hashes(block))
            is_rare = self._counts[anchors] <= MOST_COPIES
            # Runs are in bytes that count, so find where each of those lies among all bytes.
            values = np.frombuffer(_with_plain_spaces(block), np.uint8)
            positions = offset + np.flatnonzero(~np.isin(values, list(_IGNORED)))
            for start, end in self._long_runs(places, is_rare):
                yield int(positions[start]), int(positions[end - 1]) + 1

    def _long_runs(self, places: Indices, is_rare: NDArray[np.bool_]) -> list[Span]:
        """Return the unbroken runs among the anchors at these places that are copies.

        A run is a copy if its rare anchors cover `SHORTEST_COPY` bytes, or if it is too long for
        boilerplate. `is_rare` says for each anchor that training has it too seldom for boilerplate.
        """
        if len(places) < 2:
            return []
        # A run begins at the first anchor, and after each gap of more than the stride.
        gaps = np.diff(places, prepend=-self._stride - 1)
        begins_run = gaps > self._stride
        first_anchors = np.flatnonzero(begins_run)
        starts = places[first_anchors]
        ends = np.maximum.reduceat(places, first_anchors) + WINDOW

        # A run's first anchor covers a window, and each later one adds its gap.
        rare_gaps = np.where(is_rare & ~begins_run, gaps, 0)
        rare_bytes = WINDOW + np.add.reduceat(rare_gaps, first_anchors)
        is_copy = (rare_bytes >= SHORTEST_COPY) | (ends - starts > LONGEST_BOILERPLATE)
        return list(zip(starts[is_copy].tolist(), ends[is_copy].tolist(), strict=True))


def _blocks(split: SplitSource, part: Part, carry_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield the part's text in blocks, each with its offset in the part's spans end to end.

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
    """Yield the part's bytes. An example is blanked, so that no copy runs into it."""
    # In training, zeros break a run. In held-out text, spaces give no anchors.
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
    """Hash the window that starts at each of a block's bytes that count."""
    return PassageHashes(np.frombuffer(canonical(block), np.uint8)).of_length(WINDOW)


def canonical(text: bytes) -> bytes:
    """Return the bytes that count: in lower case, without white space and quotation marks."""
    return _with_plain_spaces(text).translate(_LOWER_CASE, _IGNORED)


def _with_plain_spaces(text: bytes) -> bytes:
    """Replace each ignored mark of several bytes, like a curly quote, with as many spaces.

    The length stays, so an offset in the result is also one in the text.
    """
    if text.isascii():  # a shortcut: "--" is the only such mark in ASCII
        return text.replace(b"--", b"  ")
    for mark in _WIDE_IGNORED:
        text = text.replace(mark, b" " * len(mark))
    return text
