"""Measuring how much text a source holds, and how long reading it takes, before it is read.

A source is one path or data set of the text. A file's size tells that only for plain text: a PDF
may be mostly pictures, and a mailbox mostly attachments. So a few files of each kind are probed,
which is to read them, or their start, as the run will. They stand for the others of their kind.

What is probed depends on the files alone, so every launch and process finds the same sizes.
"""

import os
import random
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

from steadygpt.data.reading.decoding import NotText, open_unpacked
from steadygpt.data.reading.documents import FileFormat, Select, inspect_file
from steadygpt.data.reading.formats import is_parquet
from steadygpt.data.reading.opening import OPENING_FORMATS, opener_for
from steadygpt.data.reading.pretokenized import holds_tokens
from steadygpt.data.reading.sources import Source, find_source
from steadygpt.data.settings import Format, TextSettings
from steadygpt.errors import UserError
from steadygpt.seams.datasets import dataset_named

PLAIN_BYTES_PER_SECOND = 2e8  # that one core reads
# The probing of one kind of file ends at the first of these limits.
ENOUGH_TEXT_BYTES = 2_000_000
MOST_PROBED_BYTES = 50_000_000  # on disk
MOST_PROBED_FILES = 50
ENOUGH_PLAIN_FILES = 3  # if no other has turned up
MOST_KINDS = 12  # the rarer ones are taken as one more
# Of a long file, ever longer starts are read, until one has half of `ENOUGH_TEXT_BYTES`.
START_BYTES = (2**16, 2**21, 2**24)  # once unpacked
START_ROWS = (2**8, 2**11, 2**14, 2**17)  # of Parquet, which cannot be cut by bytes
# What is assumed of packed plain text, and of a dataset's files, which are not at hand.
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".parquet")
_COMPRESSION_RATIO = 3
_TOKEN_SUFFIXES = (".bin", ".npy")


class SourceSize(NamedTuple):
    """What a source is expected to give, and to cost."""

    text_bytes: int
    holds_text: bool  # and not tokens
    read_bytes: int = 0  # of the files that are read whole, even for a sample
    read_seconds: float = 0.0


class TooSlowToRead(Exception):
    """Reading a single file has taken longer than reading all of them may."""


def size_of_source(reading: TextSettings, index: int, most_seconds: float | None) -> SourceSize:
    """Estimate the text bytes and reading time of the path or dataset `reading.all_paths[index]`.

    A dataset is judged by its file listing, and local files by trial reads of a few. A trial read
    of over `most_seconds` raises `TooSlowToRead`. With None, plain text's speed is assumed.
    """
    name = reading.all_paths[index]
    dataset = dataset_named(name)
    if dataset:
        # The bytes of each file that would be read, by its path in the dataset.
        listing = dataset.file_sizes(reading, reading.part_of_each_source[index])
        listed_bytes = sum(_unpacked_bytes(file, size) for file, size in listing.items())
        if all(file.endswith(_TOKEN_SUFFIXES) for file in listing):
            return _size_of_tokens(listed_bytes)
        return SourceSize(max(1, listed_bytes), holds_text=True)

    source = find_source(name, exclude=reading.exclude)
    sizes = {file: _unpacked_bytes(file.name, file.stat().st_size) for file in source.files}
    if holds_tokens(source, reading.format_of(index)):
        return _size_of_tokens(sum(sizes.values()))

    text_bytes = 0.0
    read_seconds = 0.0
    with TemporaryDirectory() as scratch:
        prober = _Prober(source, reading, reading.format_of(index), Path(scratch), most_seconds)
        for kind_sizes in _by_kind(sizes):
            kind_bytes, kind_seconds = _measure_kind(kind_sizes, prober)
            text_bytes += kind_bytes
            read_seconds += kind_seconds
    if most_seconds is None:
        read_seconds = text_bytes / PLAIN_BYTES_PER_SECOND
    # The fields are text_bytes, holds_text, read_bytes and read_seconds.
    return SourceSize(max(1, round(text_bytes)), True, sum(sizes.values()), read_seconds)


def _unpacked_bytes(name: str, size_bytes: int) -> int:
    """Return a file's size, or its likely size once unpacked."""
    return size_bytes * _COMPRESSION_RATIO if name.endswith(_COMPRESSED_SUFFIXES) else size_bytes


def _size_of_tokens(size_bytes: int) -> SourceSize:
    """Estimate the text behind token files of this size. Text takes about twice their bytes."""
    return SourceSize(max(1, 2 * size_bytes), holds_text=False)


def _by_kind(sizes: dict[Path, int]) -> list[dict[Path, int]]:
    """Group the files that are not empty by suffix. Each group maps its files to their bytes.

    Each group is probed apart, so a few texts among many photos are not missed. Beyond the
    `MOST_KINDS` largest groups, the rest are merged into one.
    """
    by_suffix: dict[str, dict[Path, int]] = defaultdict(dict)
    for file, size_bytes in sizes.items():
        if size_bytes:
            by_suffix[file.suffix.lower()][file] = size_bytes
    kinds = sorted(by_suffix.values(), key=lambda kind: sum(kind.values()), reverse=True)
    rare_files: dict[Path, int] = {}
    for kind in kinds[MOST_KINDS:]:
        rare_files |= kind
    return [*kinds[:MOST_KINDS], rare_files] if rare_files else kinds


class _Probe(NamedTuple):
    """What reading one file, or its start, has given."""

    text_bytes: int
    seconds: float
    share: float = 1.0  # of the file, that was read
    is_plain: bool = False  # then nothing was read, since its size tells all


def _measure_kind(sizes: dict[Path, int], prober: "_Prober") -> tuple[float, float]:
    """Estimate the bytes of text in all files of one kind, and the seconds of reading them.

    A few of the files are probed (read in whole or in part), and the results are scaled up.
    """
    probes = _probe_some(sizes, prober)
    text_bytes = {}
    seconds = {}
    for file, probe in probes.items():
        if probe.is_plain:
            text_bytes[file] = float(sizes[file])
            seconds[file] = sizes[file] / PLAIN_BYTES_PER_SECOND
        else:  # scale up from the share that was read to the whole file
            text_bytes[file] = probe.text_bytes / probe.share
            seconds[file] = probe.seconds / probe.share

    # The files that were not probed are like the mean of those that were, byte for byte.
    other_bytes = sum(size_bytes for file, size_bytes in sizes.items() if file not in probes)
    text_per_byte = fmean(text_bytes[file] / sizes[file] for file in probes)
    # The first file's time includes importing its reader, so it counts only if it is alone.
    timed_files = list(probes)[1:] or list(probes)
    seconds_per_byte = fmean(seconds[file] / sizes[file] for file in timed_files)
    return (
        sum(text_bytes.values()) + other_bytes * text_per_byte,
        sum(seconds.values()) + other_bytes * seconds_per_byte,
    )


def _probe_some(sizes: dict[Path, int], prober: "_Prober") -> dict[Path, _Probe]:
    """Trial-read files of one suffix in a random order, until there is enough to judge the rest."""
    # Sorting by an exponential draw, with the size as its rate, is a weighted shuffle: a file's
    # chance to come next is in proportion to its size.
    draws = random.Random(0)
    drawn_files = sorted(sizes, key=lambda file: draws.expovariate(sizes[file]))
    probes = {}
    text_bytes = 0
    probed_bytes = 0.0
    for file in drawn_files[:MOST_PROBED_FILES]:
        probe = prober.probe(file)
        probes[file] = probe
        text_bytes += probe.text_bytes
        if not probe.is_plain:  # a plain text file is not read, since its size tells all
            probed_bytes += probe.share * sizes[file]
        are_all_plain = all(earlier.is_plain for earlier in probes.values())
        if are_all_plain and len(probes) >= ENOUGH_PLAIN_FILES:
            break
        if text_bytes >= ENOUGH_TEXT_BYTES or probed_bytes >= MOST_PROBED_BYTES:
            break
    return probes


_PLAIN = _Probe(0, 0.0, is_plain=True)


@dataclass
class _Prober:
    """Reads a source's files as the run will, and only counts their text."""

    source: Source
    reading: TextSettings
    stated: Format  # `data.format`
    scratch: Path
    most_seconds: float | None

    def probe(self, file: Path) -> _Probe:
        """Measure a file's text, from its start if that can be read alone, or else from all of it.

        Any of the readers may refuse the file. That is no error here, where only sizes matter.
        """
        label = self.source.label(file)
        try:
            # An opener is an add-on's reader. Only `data.format` auto and lines allow one.
            opener = opener_for(file, label) if self.stated in OPENING_FORMATS else None
            if is_parquet(file):
                return self._probe_rows(file, label)
            # A truncated copy of a text or a mailbox can be read, but not one of a PDF.
            can_be_cut = not opener or opener.reads_in_order
            start_probe = self._probe_start(file, label) if can_be_cut else None
            return start_probe or self._read(file, label)
        except NotText:  # the run will skip or refuse the file, so it gives no text
            return _Probe(0, 0.0)
        except (UserError, PermissionError):  # the run's own reading will say what is wrong
            return _PLAIN  # until then, the file counts by its size

    def _probe_start(self, file: Path, label: str) -> _Probe | None:
        """Read ever longer copies of the file's start, until one has enough text.

        Return None if the file is short, or if no start can be read alone, as of a JSON array.
        """
        copy = self.scratch / file.name  # since a name may tell the format
        probe = None
        for size_bytes in START_BYTES:
            share = _copy_start(file, label, size_bytes, copy)
            if share is None:  # this start would be over half of the file
                return None
            try:
                probe = self._read(copy, label, share)
            except NotText:  # the whole file may still have text, so the caller reads it
                return None
            except UserError:  # the cut may have broken one of the first records
                continue
            if probe.is_plain or probe.text_bytes >= ENOUGH_TEXT_BYTES / 2:
                break
        return probe

    def _probe_rows(self, file: Path, label: str) -> _Probe:
        """Read ever more of a Parquet file's first rows, until they have enough text."""
        for row_count in START_ROWS:
            probe = self._read(file, label, select=_first_rows(row_count))
            # This follows `_read`, which raises a helpful error if pyarrow is not installed.
            from pyarrow.parquet import read_metadata

            share = min(1.0, row_count / max(1, read_metadata(file).num_rows))
            if share == 1 or probe.text_bytes >= ENOUGH_TEXT_BYTES / 2:
                break
        return probe._replace(share=share)

    def _read(
        self, file: Path, label: str, share: float = 1.0, select: Select | None = None
    ) -> _Probe:
        """Read a file's text, count its bytes and time that. A plain text file is left unread.

        With a `share` under 1, `file` is a copy of that share of a longer file, from its start.
        `select` picks the rows to read, and None reads all.
        """
        file_format = inspect_file(file, label, self.reading, self.stated, _drop_note)
        if _is_plain(file_format):
            return _PLAIN
        text_bytes = 0
        began = time.perf_counter()
        try:
            # `documents` yields pieces of text, with None after each document's last piece.
            for piece in filter(None, file_format.documents(file, label, _drop_note, select)):
                text_bytes += len(piece.encode())
                if self.most_seconds and time.perf_counter() - began > self.most_seconds:
                    raise TooSlowToRead(label)
        except UserError:
            # A copy may end inside a record. The records before that one are still a fair probe.
            is_cut_in_last_record = share != 1 and text_bytes > 0
            if not is_cut_in_last_record:
                raise
        return _Probe(text_bytes, time.perf_counter() - began, share)


def _is_plain(file_format: FileFormat) -> bool:
    """Tell whether a file is plain text, so that its size gives its text's without reading it."""
    return file_format.kind in ("text", "lines") and not file_format.opener


def _first_rows(count: int) -> Select:
    """Return a row filter for `FileFormat.documents` that keeps only the first `count` rows."""
    return lambda _file, rows, _note: islice(rows, count)


def _copy_start(file: Path, label: str, size_bytes: int, copy: Path) -> float | None:
    """Unpack about the first `size_bytes` of a file into `copy`, ending on a whole record.

    Return the share of the file that was copied. If that would be over half, copy nothing and
    return None, since the file is then best read whole.
    """
    with open_unpacked(file, label) as unpacked:
        start = unpacked.read(size_bytes)
        may_be_utf16 = b"\0" in start
        if not may_be_utf16:  # in UTF-16, reading up to the byte "\n" would split a character
            start += _rest_of_record(unpacked, start)
        # This is the place in the file on disk, which for a packed file is not `len(start)`.
        stored_bytes = os.lseek(unpacked.fileno(), 0, os.SEEK_CUR)
    share = stored_bytes / file.stat().st_size
    if share > 0.5:
        return None
    copy.write_bytes(start)
    return share


def _rest_of_record(file: BinaryIO, start: bytes) -> bytes:
    """Read on from `start`, the bytes read so far, to the end of the record that they end in.

    A record ends with a line, unless a quoted cell of a CSV file is still open, as an odd number of
    quotes shows. The search gives up after about as many bytes as `start` has.
    """
    rest = bytearray()
    quote_count = start.count(b'"')
    while len(rest) < len(start):
        line = file.readline(len(start))
        rest += line
        quote_count += line.count(b'"')
        if not line or quote_count % 2 == 0:
            break
    return bytes(rest)


def _drop_note(note: str) -> None:
    """Drop a note on a file. The same note is made again when the run reads it."""
