"""Taking out of training the documents and lines of the sets that the user has named as held out.

Only such sets can share these with training, since our own split keeps equal documents together.

A split is one source's text with the spans of it that each part (train, val or test) has. It is
"named" if all of it is held out, as `data.val_path` or a file called `test.txt` is.
"""

import sqlite3
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.reading.spool import Span
from steadygpt.data.settings import HELD_OUT, Part
from steadygpt.data.splitting.copies import BLOCK_BYTES, COPY, MOST_COPIES, canonical
from steadygpt.data.splitting.cutting import cut_out_of_training
from steadygpt.data.splitting.equality import keyed_documents
from steadygpt.data.splitting.hashing import Hashes, HashSet, Indices
from steadygpt.data.splitting.split_source import SplitSource

LINES_BY_CHANCE = 0.2  # the share of a held-out file that may be lines of the training text
_LINES_AT_ONCE = 1 << 14


def remove_named_documents(splits: list[SplitSource], database: sqlite3.Connection) -> None:
    """Drop each training document that is also in the user's own validation or test files.

    The test files also lose each document that the validation files have.
    """
    database.execute("CREATE TABLE named (key BLOB PRIMARY KEY) WITHOUT ROWID")
    validation = [split for split in splits if split.is_held_out and "val" in split.parts]
    test = [split for split in splits if split.is_held_out and "test" in split.parts]
    training = [split for split in splits if not split.is_held_out]

    _remember_documents(validation, database)
    _drop_remembered(test, database)
    _remember_documents(test, database)
    _drop_remembered(training, database)


def _remember_documents(splits: list[SplitSource], database: sqlite3.Connection) -> None:
    """Add each document's key, a digest that equal documents share, to the table `named`."""
    for split in splits:
        rows = ((key,) for _, key in keyed_documents(split.spool))
        database.executemany("INSERT OR IGNORE INTO named VALUES (?)", rows)


def _drop_remembered(splits: list[SplitSource], database: sqlite3.Connection) -> None:
    """Drop the splits' documents whose keys are in the table `named`."""

    def is_remembered(key: bytes) -> bool:
        return bool(database.execute("SELECT 1 FROM named WHERE key = ?", [key]).fetchone())

    for split in splits:
        keyed = keyed_documents(split.spool)
        others = (document for document, key in keyed if not is_remembered(key))
        split.spool.keep_only(others, reason=COPY)


class _Lines(NamedTuple):
    """Some lines of a part that are not blank."""

    hashes: Hashes  # (lines,)
    spans: Indices  # (lines, 2): the start and the end of each, in the part's spans end to end


def remove_named_lines(splits: list[SplitSource]) -> None:
    """Cut out of training the lines that the user's held-out files also have.

    This is done only if the held-out files seem to be sampled from the training text, which shows
    in more shared lines than chance would give.
    """
    blocks: list[_Lines] = []
    for split in splits:
        if split.is_held_out:
            for part in HELD_OUT:
                blocks += _line_blocks(split, part)
    if not blocks:
        return
    hashes = np.concatenate([block.hashes for block in blocks])
    spans = np.concatenate([block.spans for block in blocks])
    distinct_hashes, hash_index_by_line = np.unique(hashes, return_inverse=True)
    held_out = HashSet(distinct_hashes)  # they are sorted already, so they keep their indices

    # A line that training has very often is boilerplate, and no copy.
    counts = _count_in_training(held_out, splits)
    is_copy = (counts > 0) & (counts <= MOST_COPIES)  # for each distinct hash

    # Any two texts share some lines. Only a large share shows that one was drawn from the other.
    line_bytes = spans[:, 1] - spans[:, 0]
    copied_bytes = line_bytes[is_copy[hash_index_by_line]].sum()
    if copied_bytes > LINES_BY_CHANCE * line_bytes.sum():
        for split in splits:
            cut_out_of_training(split, _copied_lines(split, held_out, is_copy), "lines")


def _count_in_training(held_out: HashSet, splits: list[SplitSource]) -> Indices:
    """Count how often each of `held_out.hashes` is a line of the training text."""
    counts = np.zeros(len(held_out.hashes), np.int64)
    for split in splits:
        for block in _line_blocks(split, "train"):
            _, indices_in_set = held_out.find(block.hashes)
            np.add.at(counts, indices_in_set, 1)  # unlike +=, this counts a repeated index again
    return counts


def _copied_lines(
    split: SplitSource, held_out: HashSet, is_copy: NDArray[np.bool_]
) -> Iterator[Span]:
    """Yield the span of each training line that is a copy of a held-out one.

    `is_copy` has a flag for each of `held_out.hashes`, which is false for boilerplate.
    """
    for block in _line_blocks(split, "train"):
        line_indices, indices_in_set = held_out.find(block.hashes)
        copied_line_indices = line_indices[is_copy[indices_in_set]]
        yield from map(tuple, block.spans[copied_line_indices].tolist())


def _line_blocks(split: SplitSource, part: Part) -> Iterator[_Lines]:
    """Yield a part's lines as arrays, many at a time.

    The arrays hold the hash and the (start, end) of each line that is not blank.
    """
    lines = _lines(split, part)
    while rows := list(islice(lines, _LINES_AT_ONCE)):
        table = np.array(rows, np.int64)  # (lines, 3): the hash, the start and the end
        yield _Lines(hashes=table[:, 0].view(np.uint64), spans=table[:, 1:])


def _lines(split: SplitSource, part: Part) -> Iterator[tuple[int, int, int]]:
    """Yield the hash, the start and the end of each line that is not blank.

    The start and the end are offsets in the part's text, which is its spans laid end to end.
    """
    offset_in_text = 0
    with split.spool.open() as file:
        for start_in_file, end_in_file in split.all_spans(part):
            file.seek(start_in_file)
            span_end_in_text = offset_in_text + end_in_file - start_in_file
            # Never read past the span's end, and read an enormous line in pieces.
            while line := file.readline(min(span_end_in_text - offset_in_text, BLOCK_BYTES)):
                text = canonical(line)  # without white space, quotation marks and case
                if text:
                    yield hash(text), offset_in_text, offset_in_text + len(line)
                offset_in_text += len(line)
