"""How 0.3 took copies of held-out text out of training: documents, lines and long passages.

White space, quotation marks, dashes and the case of ASCII letters count for nothing, since editions
differ in them. Text without those is called canonical here. A position in a part counts the bytes
of that part's spans, end to end.

Time is linear in the text, and memory does not grow with the training text.

A split is one source's text in a scratch file (the spool), with the byte spans of it that each part
(train, val or test) has.
"""

import hashlib
import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadygpt.addons.legacy.split import OldSplit
from steadygpt.data.reading.spool import Span, Spool
from steadygpt.data.settings import HELD_OUT, Part
from steadygpt.data.splitting.copies import COPY
from steadygpt.data.splitting.hashing import HashSet, Indices, PassageHashes
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT
from steadygpt.errors import UserError
from steadygpt.support import display

# These three lengths are in canonical bytes. A shared passage is found as a run of windows.
WINDOW = 96
SHORTEST_COPY = 160  # about 35 words
LONGEST_BOILERPLATE = 1 << 13  # a longer passage is a copy, however often it occurs
MOST_COPIES = 10  # what stands in training more often is boilerplate, and stays
LINES_BY_CHANCE = 0.2  # the share of a held-out file that may be lines of the training text
ANCHORS = 1 << 18  # held-out windows that are looked for: every one, or so many, evenly spaced

_BLOCK_BYTES = 1 << 17
_OVERLAP_BYTES = 2 * LONGEST_BOILERPLATE  # a training block begins with the end of the one before
_BLOCK_LINES = 1 << 14
_DIGEST_BYTES = 16  # the part of a SHA-256 that is compared
_NO_MORE_COPIES = (1 << 62, 1 << 62)  # a span beyond any text

_IGNORED = b" \t\n\v\f\r\"'-"
# Typographic spaces, dashes and quotation marks, each of several bytes.
_WIDE_IGNORED = [
    char.encode() for char in "\xa0\u2009\u202f\u3000\u2013\u2014\u2018\u2019\u201c\u201d"
]
_LOWER_CASE = bytes(range(256)).lower()

# A digest of a document, and whether what it covers is a whole document that lies in one part.
Key = tuple[bytes, bool]


def remove_copies(splits: list[OldSplit], scratch: Path, has_other_training: bool) -> None:
    """Remove copies of held-out text from training, and raise if at most 1% of training is left.

    Each split is one source's text, already divided into train, val and test. Nothing is raised if
    `has_other_training`, which means that the run also trains on token files.
    """
    bytes_before = sum(split.sizes["train"] for split in splits)
    if sum(split.spool.documents for split in splits) > 1:  # a lone document has no duplicate
        with closing(sqlite3.connect(scratch / "held_out.sqlite")) as database:
            _remove_documents(splits, database)
    _remove_lines(splits)
    _remove_passages(splits)

    bytes_left = sum(split.sizes["train"] for split in splits)
    if bytes_left <= bytes_before / 100 and not has_other_training:
        names = ", ".join(dict.fromkeys(split.spool.source.name for split in splits))
        raise UserError(
            f"{names}: nothing is left to train on, since all the text is held out or is a copy "
            "of held-out text. Add other text to data.path, or give other text as data.val_path."
        )


# Whole documents


def _remove_documents(splits: list[OldSplit], database: sqlite3.Connection) -> None:
    """Take copies of validation documents out of the test set, and of both out of training."""
    database.executescript(
        """
        PRAGMA journal_mode = OFF;
        CREATE TABLE held (key BLOB, is_whole INTEGER, PRIMARY KEY (key, is_whole)) WITHOUT ROWID;
        """
    )
    parts: tuple[Part, ...] = (*HELD_OUT, "train")
    # Two passes: (val, test), then (test, train). The table keeps the keys of val for the second
    # pass, so training is checked against both sets.
    for held_out_part, next_part in pairwise(parts):
        for split in splits:
            for _, keys in _documents_with_keys(split, held_out_part):
                database.executemany("INSERT OR IGNORE INTO held VALUES (?, ?)", keys)
        for split in splits:
            split.keep(next_part, _documents_not_held(split, next_part, database))


def _documents_not_held(
    split: OldSplit, part: Part, database: sqlite3.Connection
) -> Iterator[list[Span]]:
    """Yield the spans of each document of the part that is no copy of a held-out one.

    The table `held` has the keys of the held-out documents. The copies are counted as dropped.
    """
    # Equal digests count as a copy only if at least one of the two documents lies wholly in one
    # part. If both are divided between parts, `_remove_passages` deals with their shared text.
    # Each key is (digest, is_whole), which fills the two placeholders.
    query = "SELECT 1 FROM held WHERE key = ? AND (is_whole OR ?)"
    for spans, keys in _documents_with_keys(split, part):
        if any(database.execute(query, key).fetchone() for key in keys):
            split.spool.dropped[COPY] += 1
        else:
            yield spans


def _documents_with_keys(split: OldSplit, part: Part) -> Iterator[tuple[list[Span], list[Key]]]:
    """Yield each document's spans in the part, and the keys by which copies are recognized.

    A key is (digest, is_whole). A plain document has one, which is whole unless the document is
    divided between train, val and test. A chat has one for each answer, and the last is whole.
    """
    with split.spool.open() as file:
        for document, spans in split.documents(part):
            size_bytes = document.end - document.start
            if split.spool.has_examples:  # the source has chats, perhaps among plain documents
                file.seek(document.start)
                text = file.read(size_bytes).decode()
                if text.startswith(END_OF_TEXT):  # as only a chat does
                    from steadygpt.addons.legacy.chats import copy_keys

                    yield spans, copy_keys(text, _canonical)
                    continue

            digest = hashlib.sha256()
            file.seek(document.start)
            for offset in range(0, size_bytes, _BLOCK_BYTES):
                block = file.read(min(_BLOCK_BYTES, size_bytes - offset))
                digest.update(_canonical(block))
            yield spans, [(digest.digest()[:_DIGEST_BYTES], split.is_undivided(document))]


# Lines


class _Lines(NamedTuple):
    """Some of a part's lines."""

    hashes: np.ndarray  # (lines,), of their canonical text
    spans: Indices  # (lines, 2): the positions in the part at which each begins and ends


def _remove_lines(splits: list[OldSplit]) -> None:
    """Remove held-out lines from training, if the held-out files largely repeat training lines."""
    texts = [split for split in splits if not split.spool.has_examples]  # all but the chats
    held_out = _lines_of_held_out_files(texts)
    if held_out is None:
        return

    held_hashes = HashSet(held_out.hashes)
    times_in_training = np.zeros(len(held_hashes.hashes), np.int64)
    for split in texts:
        for lines in _line_blocks(split, "train"):
            # For each training line that is also held out, its index in `held_hashes.hashes`.
            _, held_indices = held_hashes.find(lines.hashes)
            np.add.at(times_in_training, held_indices, 1)
    # A held-out line that occurs in training very often is boilerplate, and no copy.
    is_copy = (times_in_training > 0) & (times_in_training <= MOST_COPIES)

    # Any two texts have a few lines in common by chance, so remove nothing for a small overlap.
    line_bytes = held_out.spans[:, 1] - held_out.spans[:, 0]
    _, held_index_of_line = held_hashes.find(held_out.hashes)
    copied_bytes = line_bytes[is_copy[held_index_of_line]].sum()
    if copied_bytes <= LINES_BY_CHANCE * line_bytes.sum():
        return
    for split in texts:
        _remove_spans(split, _copied_lines(split, held_hashes, is_copy), "lines")


def _lines_of_held_out_files(splits: list[OldSplit]) -> _Lines | None:
    """Return all lines of the files that are held out whole, or None if there are none."""
    blocks: list[_Lines] = []
    for split in splits:
        if "train" not in split.parts:
            for part in HELD_OUT:
                blocks += _line_blocks(split, part)
    if not blocks:
        return None
    hashes = np.concatenate([block.hashes for block in blocks])
    spans = np.concatenate([block.spans for block in blocks])
    return _Lines(hashes, spans)


def _copied_lines(split: OldSplit, held_hashes: HashSet, is_copy: np.ndarray) -> Iterator[Span]:
    """Yield the start and end of each training line that is a copy of a held-out line.

    `is_copy` has a flag for each hash in `held_hashes`. Lines with an unflagged hash stay.
    """
    for lines in _line_blocks(split, "train"):
        # For each match: the index of the line in this block, and of its hash in `held_hashes`.
        matching_lines, held_indices = held_hashes.find(lines.hashes)
        copied_lines = matching_lines[is_copy[held_indices]]
        yield from map(tuple, lines.spans[copied_lines].tolist())


def _line_blocks(split: OldSplit, part: Part) -> Iterator[_Lines]:
    """Yield the part's lines in arrays of limited size."""
    lines = _hashed_lines(split, part)
    while rows := list(islice(lines, _BLOCK_LINES)):
        table = np.array(rows, np.int64)  # (lines, 3): hash, start and end
        yield _Lines(hashes=table[:, 0].view(np.uint64), spans=table[:, 1:])


def _hashed_lines(split: OldSplit, part: Part) -> Iterator[tuple[int, int, int]]:
    """Yield (hash, start, end) for each line of the train, val or test text.

    The hash ignores case, white space, quotes and dashes. Lines with nothing else are skipped.
    """
    position_in_part = 0
    with split.spool.open() as file:
        for start_in_spool, end_in_spool in chain.from_iterable(split.spans(part)):
            file.seek(start_in_spool)
            span_end_in_part = position_in_part + end_in_spool - start_in_spool
            # No read goes past the span's end, and a very long line comes in pieces.
            while line := file.readline(min(span_end_in_part - position_in_part, _BLOCK_BYTES)):
                text = _canonical(line)
                if text:
                    yield hash(text), position_in_part, position_in_part + len(line)
                position_in_part += len(line)


# Long passages


def _remove_passages(splits: list[OldSplit]) -> None:
    """Take long passages of held-out text out of training, unless they are boilerplate.

    They are found by searching training for "anchors": short, evenly spaced held-out snippets.
    """
    held_out_bytes = 0
    for split in splits:
        held_out_bytes += sum(split.sizes[part] for part in HELD_OUT)
    stride = math.ceil(held_out_bytes / ANCHORS)  # keeps at most about `ANCHORS` of them
    anchor_hashes = _held_out_windows(splits, stride)
    if not any(len(hashes) for hashes in anchor_hashes):
        return

    # All of the training text must be counted before boilerplate can be told from a copy.
    search = _PassageSearch(HashSet(np.concatenate(anchor_hashes)), stride)
    suspects_by_split = [search.count_anchors(split) for split in splits]
    for split, suspect_offsets in zip(splits, suspects_by_split, strict=True):
        if suspect_offsets:
            _remove_spans(split, search.copies_in(split, suspect_offsets), "passages")


def _held_out_windows(splits: list[OldSplit], stride: int) -> list[np.ndarray]:
    """Hash a `WINDOW`-byte snippet at every `stride` bytes of held-out text, an array per block."""
    hashes = []
    for split in splits:
        for part in HELD_OUT:
            # The blocks overlap, so that snippets across their boundaries are hashed too.
            for _, block in _blocks(split, part, overlap=2 * WINDOW):
                # A slice without `copy` would keep the hashes in between in memory.
                hashes.append(_window_hashes(block)[::stride].copy())
    return hashes


class _PassageSearch:
    """Looks in the training text for the anchors: held-out windows, one every `stride` bytes."""

    def __init__(self, anchors: HashSet, stride: int) -> None:
        self._anchors = anchors
        self._stride = stride
        self._times_in_training = np.zeros(len(anchors.hashes), np.int64)  # of each anchor

    def count_anchors(self, split: OldSplit) -> set[int]:
        """Count how often each anchor (a hashed held-out snippet) occurs in the training text.

        Return the offsets of the blocks that may hold a copy, which `copies_in` then reads again.
        """
        suspect_offsets = set()
        for offset, block in _blocks(split, "train", _OVERLAP_BYTES):
            # For each match: where the window begins in the block, and the index of its anchor.
            window_starts, anchors = self._anchors.find(_window_hashes(block))
            if len(window_starts) == 0:
                continue
            # A window that lies within the overlap has been counted with the block before.
            # Matches are positions in the canonical text: without white space, quotes and dashes.
            canonical_overlap = len(_canonical(block[:_OVERLAP_BYTES])) if offset else 0
            window_ends = window_starts + WINDOW
            is_new = window_ends > canonical_overlap
            np.add.at(self._times_in_training, anchors[is_new], 1)
            # Until all is counted, frequent anchors (boilerplate) are unknown, so assume none.
            if self._long_runs(window_starts, is_rare=np.ones(len(window_starts), bool)):
                suspect_offsets.add(offset)
        return suspect_offsets

    def copies_in(self, split: OldSplit, suspect_offsets: set[int]) -> Iterator[Span]:
        """Yield the positions of the copied passages in the training blocks at these offsets."""
        for offset, block in _blocks(split, "train", _OVERLAP_BYTES):
            if offset not in suspect_offsets:
                continue
            # For each match of a held-out snippet (an anchor): its start, and the anchor's index.
            window_starts, anchors = self._anchors.find(_window_hashes(block))
            is_rare = self._times_in_training[anchors] <= MOST_COPIES  # and so no boilerplate

            # Matching skipped white space, quotes and dashes, so map back to the original text.
            all_bytes = np.frombuffer(_with_plain_spaces(block), np.uint8)
            is_canonical = ~np.isin(all_bytes, list(_IGNORED))
            position_in_part = offset + np.flatnonzero(is_canonical)
            for run_start, run_end in self._long_runs(window_starts, is_rare):
                last_byte = int(position_in_part[run_end - 1])
                yield int(position_in_part[run_start]), last_byte + 1

    def _long_runs(self, window_starts: Indices, is_rare: np.ndarray) -> list[Span]:
        """Join neighbouring matched windows into runs, and return the runs that count as copies.

        A window is `WINDOW` bytes that match held-out text. It `is_rare` unless it occurs often
        enough in training to be boilerplate. A run is a copy if rare windows cover `SHORTEST_COPY`
        bytes of it, or if it is too long to be boilerplate.
        """
        if len(window_starts) < 2:
            return []
        # A run begins at the first window, and wherever the gap is wider than the stride.
        gaps = np.diff(window_starts, prepend=-self._stride - 1)
        begins_run = gaps > self._stride
        first_window_indices = np.flatnonzero(begins_run)
        run_starts = window_starts[first_window_indices]
        # `reduceat` reduces each run's windows by themselves, here to the start of its last window.
        run_ends = np.maximum.reduceat(window_starts, first_window_indices) + WINDOW

        # A run's first window counts whole. Each later one that is rare adds the bytes it advances.
        added_bytes = np.where(is_rare & ~begins_run, gaps, 0)
        rare_bytes = WINDOW + np.add.reduceat(added_bytes, first_window_indices)
        is_copy = (rare_bytes >= SHORTEST_COPY) | (run_ends - run_starts > LONGEST_BOILERPLATE)
        return list(zip(run_starts[is_copy].tolist(), run_ends[is_copy].tolist(), strict=True))


def _blocks(split: OldSplit, part: Part, overlap: int) -> Iterator[tuple[int, bytes]]:
    """Yield the part's text in blocks that share `overlap` bytes, each with its position."""
    offset = 0
    block = bytearray()
    for piece in _searched_pieces(split, part):
        block += piece
        while len(block) > _BLOCK_BYTES:
            yield offset, bytes(block[:_BLOCK_BYTES])
            del block[: _BLOCK_BYTES - overlap]
            offset += _BLOCK_BYTES - overlap
    yield offset, bytes(block)


def _searched_pieces(split: OldSplit, part: Part) -> Iterator[bytes]:
    """Yield the text in which passages are compared, with as many bytes as the part has.

    For a chat, only its answers are yielded, padded with spaces to the size of the stored chat.
    """
    # The fence byte opens each chat. It differs between training and held-out text, so that a
    # matching passage cannot run from one chat into the next.
    fence = b"\0" if part == "train" else b"\1"
    with split.spool.open() as file:
        for start, end in chain.from_iterable(split.spans(part)):
            file.seek(start)
            if not split.spool.has_examples:  # the source has no chats
                for offset in range(start, end, _BLOCK_BYTES):
                    yield file.read(min(_BLOCK_BYTES, end - offset))
                continue

            size_bytes = end - start
            text = file.read(size_bytes).decode()
            if text.startswith(END_OF_TEXT):  # as only a chat does
                from steadygpt.addons.legacy.chats import answers_of

                text = answers_of(text)
            # Keep the stored size, so that positions in the part stay valid.
            yield (fence + text.encode()).ljust(size_bytes)[:size_bytes]


def _window_hashes(block: bytes) -> np.ndarray:
    """Hash every `WINDOW` consecutive bytes, ignoring case, white space, quotes and dashes."""
    return PassageHashes(np.frombuffer(_canonical(block), np.uint8)).of_length(WINDOW)


# Cutting copies out of the training text


def _remove_spans(split: OldSplit, copies: Iterator[Span], what: str) -> None:
    """Cut the copies out of the training text, and tell the user how many bytes have gone.

    `what` is "lines" or "passages", for that notice.
    """
    bytes_before = split.sizes["train"]
    split.keep("train", _documents_without(split, copies))
    removed_bytes = bytes_before - split.sizes["train"]
    if removed_bytes and not split.spool.has_examples:  # chats are counted as dropped instead
        split.notices.append(
            f"{split.spool.source.name}: {what} that are also held out are not trained on "
            f"({display.size(removed_bytes)})."
        )


def _documents_without(split: OldSplit, copies: Iterator[Span]) -> Iterator[list[Span]]:
    """Yield the spans that are left of each training document once the copies are cut out.

    A chat is never cut, so one with any copy in it is dropped whole.
    """
    spool = split.spool
    cutter = _Cutter(spool, copies)
    for spans in split.spans("train"):
        remaining: list[Span] = []
        for start, end in spans:
            remaining += cutter.cut(start, end)
        if remaining != spans:  # something was cut out
            remaining = [span for span in remaining if not _is_blank_scrap(spool, span)]

        is_untouched = remaining == spans
        # A document that was cut stays only if it is plain text, and some of it is left.
        if is_untouched or (remaining and not spool.has_examples):
            yield remaining
        else:
            spool.dropped[COPY] += 1


class _Cutter:
    """Walks through the training spans and the copies together. Both must come in their order."""

    def __init__(self, spool: Spool, copies: Iterator[Span]) -> None:
        self._spool = spool
        self._copies = copies
        self._copy = next(copies, _NO_MORE_COPIES)  # the first that is not wholly cut out yet
        self._position = 0  # in the part, after the spans so far

    def cut(self, start: int, end: int) -> list[Span]:
        """Return what is left of the next training span once the copies are cut out.

        The span and the returned pieces are byte offsets in the spool (the file with all the text).
        The copies are offsets in its training part alone. Some pieces may be empty.
        """
        part_to_spool = start - self._position
        self._position += end - start
        span_end_in_part = self._position
        whole_character = self._spool.whole_character  # moves a cut that would split a character

        pieces = []
        piece_start = start
        while True:
            copy_start_in_part, copy_end_in_part = self._copy
            if copy_start_in_part >= span_end_in_part:  # the copy lies in a later span
                break
            # Cut only where the copy overlaps the rest of this span.
            cut_start = max(piece_start, copy_start_in_part + part_to_spool)
            cut_end = max(piece_start, copy_end_in_part + part_to_spool)
            cut_end = min(cut_end, end)
            pieces.append((piece_start, whole_character(cut_start)))
            piece_start = whole_character(cut_end)
            if copy_end_in_part > span_end_in_part:  # the copy goes on in the next span
                break
            self._copy = next(self._copies, _NO_MORE_COPIES)
        pieces.append((piece_start, end))
        return pieces


def _is_blank_scrap(spool: Spool, span: Span) -> bool:
    """Tell whether a span is short, and has only white space or nothing.

    Cutting often leaves such a span between two copies, and it is dropped.
    """
    start, end = span
    return end - start <= WINDOW and not spool.bytes_at(start, end - start).strip()


# Canonical text


def _canonical(text: bytes) -> bytes:
    """Return the text with ASCII in lower case, and no white space, quotation marks or dashes."""
    return _with_plain_spaces(text).translate(_LOWER_CASE, _IGNORED)


def _with_plain_spaces(text: bytes) -> bytes:
    """Replace each byte of an ignored wide character with a space, so that no position moves."""
    if text.isascii():
        return text
    for wide in _WIDE_IGNORED:
        text = text.replace(wide, b" " * len(wide))
    return text
