"""Taking copies of held-out text out of training: whole documents, lines, and long passages.

White space, quotation marks and case count for nothing. An example goes only if it equals one that
the user has named as held out. Time is linear in the text, and memory does not grow with training.
"""

import sqlite3
from collections.abc import Iterator
from itertools import islice

import numpy as np

from steadygpt.data.reading.spool import Span
from steadygpt.data.settings import HELD_OUT, Part
from steadygpt.data.splitting.equality import keyed_documents
from steadygpt.data.splitting.hashing import HashSet, Indices, PassageHashes
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT
from steadygpt.errors import UserError
from steadygpt.support import display

COPY = "a copy of held-out text"

# These lengths are in bytes that count. A shared passage is found as a run of windows.
WINDOW = 96
SHORTEST_COPY = 160  # about 35 words
MOST_COPIES = 10  # what stands in training more often is boilerplate, and stays
LONGEST_BOILERPLATE = 1 << 13
LINES_BY_CHANCE = 0.2  # the share of a held-out file that may be lines of the training text
ANCHORS = 1 << 18  # held-out windows that are looked for: every one, or so many, evenly spaced
_BLOCK, _CARRY = 1 << 17, 2 * LONGEST_BOILERPLATE  # a block begins with the end of the one before
_IGNORED = b" \t\n\v\f\r\"'"
# Editions write a long dash in either way. A single hyphen may be a minus sign, so it counts.
_WIDE_IGNORED = [
    each.encode() for each in (*"\xa0\u2009\u202f\u3000\u2018\u2019\u201c\u201d\u2014", "--")
]
_LOWER_CASE = bytes(range(256)).lower()


def remove_named_documents(splits: list[SplitSource], database: sqlite3.Connection) -> None:
    """Drop each document that equals one which the user has named as held out.

    A named test set gives up its copies of named validation documents too.
    """
    if not any(split.is_named for split in splits):
        return
    database.execute("CREATE TABLE named (key BLOB PRIMARY KEY) WITHOUT ROWID")

    def is_named(key: bytes) -> bool:
        return bool(database.execute("SELECT 1 FROM named WHERE key = ?", [key]).fetchone())

    def drop_copies(split: SplitSource) -> None:
        originals = (each for each, key in keyed_documents(split.spool) if not is_named(key))
        split.spool.keep_only(originals, COPY)

    for part in HELD_OUT:
        of_part = [split for split in splits if split.is_named and part in split.parts]
        for split in of_part if part == "test" else ():
            drop_copies(split)
        keys = (key for split in of_part for _, key in keyed_documents(split.spool))
        database.executemany("INSERT OR IGNORE INTO named VALUES (?)", zip(keys))
    for split in splits:
        if not split.is_named:
            drop_copies(split)


def remove_held_out_passages(splits: list[SplitSource], has_other_training: bool) -> None:
    """Cut held-out lines and long passages out of the plain text that is trained on."""
    before = sum(split.sizes["train"] for split in splits)
    _remove_lines([split for split in splits if not split.spool.has_examples])
    _remove_passages([split for split in splits if split.spool.has_plain_text])
    if sum(split.sizes["train"] for split in splits) <= before / 100 and not has_other_training:
        names = ", ".join(dict.fromkeys(split.spool.source.name for split in splits))
        raise UserError(
            f"{names}: nothing is left to train on, since all the text is held out or is a copy "
            "of held-out text. Add other text to data.path, or give other text as data.val_path. "
            "If a column 'split' holds it all out, add --data.ignore_fields+ split"
        )


def _remove_lines(texts: list[SplitSource]) -> None:
    """For held-out files that were made by drawing lines from the training text."""
    given = [split for split in texts if split.is_named]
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

    def copies_in(split: SplitSource) -> Iterator[Span]:
        for block, spans in _lines(split, "train"):
            places, found = held.find(block)
            yield from map(tuple, spans[places[is_copy[found]]].tolist())

    for split in texts:
        _remove_spans(split, copies_in(split), "lines")


def _lines(split: SplitSource, part: Part) -> Iterator[tuple[np.ndarray, Indices]]:
    """In blocks: each line's hash, and (lines, 2) where it lies in the part's spans end to end."""

    def each() -> Iterator[tuple[int, int, int]]:
        position = 0
        with split.spool.open() as file:
            for start, end in split.all_spans(part):
                file.seek(start)
                last = position + end - start
                while line := file.readline(min(last - position, _BLOCK)):
                    if text := _canonical(line):
                        yield hash(text), position, position + len(line)
                    position += len(line)

    lines = each()
    while len(block := np.array(list(islice(lines, 1 << 14)), np.int64)):
        yield block[:, 0].view(np.uint64), block[:, 1:]


def _remove_passages(splits: list[SplitSource]) -> None:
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

    def copies_in(split: SplitSource, offsets: set[int]) -> Iterator[Span]:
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


def _remove_spans(split: SplitSource, copies: Iterator[Span], what: str) -> None:
    before = split.sizes["train"]
    split.keep("train", _without(split, copies))
    if removed := before - split.sizes["train"]:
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


def _without(split: SplitSource, copies: Iterator[Span]) -> Iterator[list[Span]]:
    """`copies` count the bytes of the training spans, end to end."""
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
        if kept:
            yield kept
        else:
            split.spool.dropped[COPY] += 1


def _blocks(split: SplitSource, part: Part, carry: int) -> Iterator[tuple[int, bytes]]:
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


def _pieces(split: SplitSource, part: Part) -> Iterator[bytes]:
    """Yield the part's bytes. An example is blanked, so that no copy runs into it."""
    blank = b"\0" if part == "train" else b" "
    opens_an_example = END_OF_TEXT.encode()
    with split.spool.open() as file:
        for start, end in split.all_spans(part):
            file.seek(start)
            if split.spool.has_examples:
                document = file.read(end - start)
                yield blank * len(document) if document.startswith(opens_an_example) else document
            else:
                yield from (file.read(min(_BLOCK, end - at)) for at in range(start, end, _BLOCK))


def _windows(block: bytes) -> np.ndarray:
    return PassageHashes(np.frombuffer(_canonical(block), np.uint8)).of_length(WINDOW)


def _canonical(text: bytes) -> bytes:
    return _with_plain_spaces(text).translate(_LOWER_CASE, _IGNORED)


def _with_plain_spaces(text: bytes) -> bytes:
    """With as many plain spaces in place of the bytes of each wide character that is ignored."""
    if text.isascii():
        return text.replace(b"--", b"  ")
    for wide in _WIDE_IGNORED:
        text = text.replace(wide, b" " * len(wide))
    return text
