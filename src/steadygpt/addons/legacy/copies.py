"""How 0.3 took copies of held-out text out of training: documents, lines and long passages.

White space, quotation marks, dashes and the case of ASCII letters count for nothing, since editions
differ in them. Time is linear in the text, and memory does not grow with training.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np

from steadygpt.addons.legacy.split import OldSplit
from steadygpt.data.reading.spool import Span
from steadygpt.data.settings import HELD_OUT, PARTS, Part
from steadygpt.data.splitting.copies import COPY
from steadygpt.data.splitting.hashing import HashSet, Indices, PassageHashes
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT
from steadygpt.errors import UserError
from steadygpt.support import display

# These lengths are in bytes that count. A shared passage is found as a run of windows.
WINDOW = 96
SHORTEST_COPY = 160  # about 35 words
MOST_COPIES = 10  # what stands in training more often is boilerplate, and stays
LONGEST_BOILERPLATE = 1 << 13
LINES_BY_CHANCE = 0.2  # the share of a held-out file that may be lines of the training text
ANCHORS = 1 << 18  # held-out windows that are looked for: every one, or so many, evenly spaced
_BLOCK, _CARRY = 1 << 17, 2 * LONGEST_BOILERPLATE  # a block begins with the end of the one before
_IGNORED = b" \t\n\v\f\r\"'-"
_WIDE_IGNORED = [
    each.encode() for each in "\xa0\u2009\u202f\u3000\u2013\u2014\u2018\u2019\u201c\u201d"
]
_LOWER_CASE = bytes(range(256)).lower()


def remove_copies(splits: list[OldSplit], scratch: Path, has_other_training: bool) -> None:
    before = sum(split.sizes["train"] for split in splits)
    if sum(split.spool.documents for split in splits) > 1:
        with closing(sqlite3.connect(scratch / "held_out.sqlite")) as keys:
            _remove_documents(splits, keys)
    _remove_lines(splits)
    _remove_passages(splits)
    if sum(split.sizes["train"] for split in splits) <= before / 100 and not has_other_training:
        names = ", ".join(dict.fromkeys(split.spool.source.name for split in splits))
        raise UserError(
            f"{names}: nothing is left to train on, since all the text is held out or is a copy "
            "of held-out text. Add other text to data.path, or give other text as data.val_path."
        )


def _remove_documents(splits: list[OldSplit], keys: sqlite3.Connection) -> None:
    """The test set gives up its copies of validation documents too."""
    keys.executescript(
        """
        PRAGMA journal_mode = OFF;
        CREATE TABLE held (key BLOB, is_whole INTEGER, PRIMARY KEY (key, is_whole)) WITHOUT ROWID;
        """
    )

    def originals(split: OldSplit, part: Part) -> Iterator[list[Span]]:
        # Two documents that are both held out only in part are left to `_remove_passages`.
        query = "SELECT 1 FROM held WHERE key = ? AND (is_whole OR ?)"
        for spans, own in _with_keys(split, part):
            if any(keys.execute(query, key).fetchone() for key in own):
                split.spool.dropped[COPY] += 1
            else:
                yield spans

    for held, other in pairwise((*HELD_OUT, PARTS[0])):  # val and test, then test and train
        rows = (key for split in splits for _, own in _with_keys(split, held) for key in own)
        keys.executemany("INSERT OR IGNORE INTO held VALUES (?, ?)", rows)
        for split in splits:
            split.keep(other, originals(split, other))


def _with_keys(
    split: OldSplit, part: Part
) -> Iterator[tuple[list[Span], list[tuple[bytes, bool]]]]:
    """Yield each document's spans and digests, each with whether it covers the whole."""
    with split.spool.open() as file:
        for document, spans in split.documents(part):
            file.seek(document.start)
            digest, size = hashlib.sha256(), document.end - document.start
            stored = file.read(size).decode() if split.spool.has_examples else ""
            if stored.startswith(END_OF_TEXT):  # as only a chat does
                from steadygpt.addons.legacy.chats import copy_keys

                yield spans, copy_keys(stored, _canonical)
                continue
            file.seek(document.start)
            for done in range(0, size, _BLOCK):
                digest.update(_canonical(file.read(min(_BLOCK, size - done))))
            yield spans, [(digest.digest()[:16], split.is_undivided(document))]


def _remove_lines(splits: list[OldSplit]) -> None:
    """For held-out files that were made by drawing lines from the training text."""
    texts = [split for split in splits if not split.spool.has_examples]
    given = [split for split in texts if "train" not in split.parts]
    blocks = [block for split in given for part in HELD_OUT for block in _lines(split, part)]
    if not blocks:
        return
    hashes, spans = (np.concatenate(each) for each in zip(*blocks, strict=True))
    held = HashSet(hashes)
    counts = np.zeros(len(held.hashes), np.int64)  # how often each stands in training
    for block, _ in (block for split in texts for block in _lines(split, "train")):
        np.add.at(counts, held.find(block)[1], 1)
    is_copy, sizes = (counts > 0) & (counts <= MOST_COPIES), spans[:, 1] - spans[:, 0]
    if sizes[is_copy[held.find(hashes)[1]]].sum() <= LINES_BY_CHANCE * sizes.sum():
        return

    def copies_in(split: OldSplit) -> Iterator[Span]:
        for block, spans in _lines(split, "train"):
            places, found = held.find(block)
            yield from map(tuple, spans[places[is_copy[found]]].tolist())

    for split in texts:
        _remove_spans(split, copies_in(split), "lines")


def _lines(split: OldSplit, part: Part) -> Iterator[tuple[np.ndarray, Indices]]:
    """In blocks: each line's hash, and (lines, 2) where it lies in the part's spans end to end."""

    def each() -> Iterator[tuple[int, int, int]]:
        position = 0
        with split.spool.open() as file:
            for start, end in chain.from_iterable(split.spans(part)):
                file.seek(start)
                last = position + end - start
                while line := file.readline(min(last - position, _BLOCK)):
                    if text := _canonical(line):
                        yield hash(text), position, position + len(line)
                    position += len(line)

    lines = each()
    while len(block := np.array(list(islice(lines, 1 << 14)), np.int64)):
        yield block[:, 0].view(np.uint64), block[:, 1:]


def _remove_passages(splits: list[OldSplit]) -> None:
    stride = -(-sum(split.sizes[part] for split in splits for part in HELD_OUT) // ANCHORS)
    windows = [
        _windows(block)[::stride].copy()
        for split in splits
        for part in HELD_OUT
        for _, block in _blocks(split, part, carry=2 * WINDOW)
    ]
    if not sum(map(len, windows)):
        return
    held = HashSet(np.concatenate(windows))
    counts = np.zeros(len(held.hashes), np.int64)  # how often each stands in training
    suspects: list[set[int]] = [set() for _ in splits]  # the blocks that may hold a copy
    for split, offsets in zip(splits, suspects, strict=True):
        for offset, block in _blocks(split, "train", _CARRY):
            places, anchors = held.find(_windows(block))
            carried = len(_canonical(block[:_CARRY])) if offset and len(places) else 0
            np.add.at(counts, anchors[places + WINDOW > carried], 1)
            if _copies_among(places, np.ones(len(places), bool), stride):
                offsets.add(offset)

    def copies_in(split: OldSplit, offsets: set[int]) -> Iterator[Span]:
        for offset, block in _blocks(split, "train", _CARRY):
            if offset in offsets:
                places, anchors = held.find(_windows(block))
                is_ignored = np.isin(
                    np.frombuffer(_with_plain_spaces(block), np.uint8), list(_IGNORED)
                )
                positions = offset + np.flatnonzero(~is_ignored)
                for start, end in _copies_among(places, counts[anchors] <= MOST_COPIES, stride):
                    yield int(positions[start]), int(positions[end - 1]) + 1

    for split, offsets in zip(splits, suspects, strict=True):
        if offsets:
            _remove_spans(split, copies_in(split, offsets), "passages")


def _remove_spans(split: OldSplit, copies: Iterator[Span], what: str) -> None:
    before = split.sizes["train"]
    split.keep("train", _without(split, copies))
    if (removed := before - split.sizes["train"]) and not split.spool.has_examples:
        split.notices.append(
            f"{split.spool.source.name}: {what} that are also held out are not trained on "
            f"({display.size(removed)})."
        )


def _copies_among(places: Indices, is_rare: np.ndarray, stride: int) -> list[Span]:
    """The unbroken runs of these windows that are long enough, not counting boilerplate."""
    if len(places) < 2:
        return []
    gaps = np.diff(places, prepend=-stride - 1)
    firsts = np.flatnonzero(gaps > stride)
    starts = places[firsts]
    ends = np.maximum.reduceat(places, firsts) + WINDOW
    rare = WINDOW + np.add.reduceat(np.where(is_rare & (gaps <= stride), gaps, 0), firsts)
    is_copy = (rare >= SHORTEST_COPY) | (ends - starts > LONGEST_BOILERPLATE)
    return list(zip(starts[is_copy].tolist(), ends[is_copy].tolist(), strict=True))


def _without(split: OldSplit, copies: Iterator[Span]) -> Iterator[list[Span]]:
    """`copies` count the bytes of the training spans, end to end. A chat goes whole."""
    none = (1 << 62, 1 << 62)
    position, (low, high) = 0, next(copies, none)
    for spans in split.spans("train"):
        kept = []
        for start, end in spans:
            shift = start - position
            position += end - start
            while low < position:
                kept.append((start, split.spool.whole_character(max(start, low + shift))))
                start = split.spool.whole_character(min(max(start, high + shift), end))
                if high > position:
                    break
                low, high = next(copies, none)
            kept.append((start, end))
        if kept != spans:
            kept = [
                (start, end)
                for start, end in kept
                if end - start > WINDOW or split.spool.bytes_at(start, end - start).strip()
            ]
        if kept == spans or (kept and not split.spool.has_examples):
            yield kept
        else:
            split.spool.dropped[COPY] += 1


def _blocks(split: OldSplit, part: Part, carry: int) -> Iterator[tuple[int, bytes]]:
    """The part's spans end to end, in blocks that overlap by `carry`, each with its offset."""
    offset = 0
    block = bytearray()
    for piece in _pieces(split, part):
        block += piece
        while len(block) > _BLOCK:
            yield offset, bytes(block[:_BLOCK])
            del block[: _BLOCK - carry]
            offset += _BLOCK - carry
    yield offset, bytes(block)


def _pieces(split: OldSplit, part: Part) -> Iterator[bytes]:
    """Of a chat only the answers, padded to its size, and fenced so that no copy runs into it."""
    fence = b"\0" if part == "train" else b"\1"
    with split.spool.open() as file:
        for start, end in chain.from_iterable(split.spans(part)):
            file.seek(start)
            if split.spool.has_examples:
                text = file.read(end - start).decode()
                if text.startswith(END_OF_TEXT):  # as only a chat does
                    from steadygpt.addons.legacy.chats import answers_of

                    text = answers_of(text)
                yield (fence + text.encode()).ljust(end - start)[: end - start]
            else:
                yield from (file.read(min(_BLOCK, end - at)) for at in range(start, end, _BLOCK))


def _windows(block: bytes) -> np.ndarray:
    return PassageHashes(np.frombuffer(_canonical(block), np.uint8)).of_length(WINDOW)


def _canonical(text: bytes) -> bytes:
    return _with_plain_spaces(text).translate(_LOWER_CASE, _IGNORED)


def _with_plain_spaces(text: bytes) -> bytes:
    """With as many plain spaces in place of the bytes of each wide character that is ignored."""
    if text.isascii():
        return text
    for wide in _WIDE_IGNORED:
        text = text.replace(wide, b" " * len(wide))
    return text
