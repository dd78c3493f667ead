"""Tokens on disk: a file of them, and the segments of files that make up one part of a corpus."""

import hashlib
import os
import weakref
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.data.tokens.tokenizer import Tokens
from steadygpt.errors import RunError
from steadygpt.support.files import stamp

_HASHED_BLOCK_BYTES = 1 << 20


class TokenFile:
    """A file of token ids, after a `header` of so many bytes. Each read checks it for changes.

    It is read and not mapped, since a mapped file that is cut short ends the process.

    A file in our cache (`is_ours`) is held open, so that a run outlives its removal. The user's own
    shards may be more than a process can hold open, so those are opened for each read.
    """

    def __init__(
        self, path: Path, dtype: np.dtype[Any], sha256: str, header: int = 0, is_ours: bool = True
    ) -> None:
        self.path = path
        self.dtype = dtype
        self.sha256 = sha256
        self.header = header
        self.is_ours = is_ours
        if is_ours:
            self._hold_open()
        self._stamp = stamp(self._descriptor if is_ours else path)  # size and modification time

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open the file again in a loader worker that was not forked, and has no descriptor."""
        vars(self).update(state)
        if self.is_ours:
            self._hold_open()

    def _open(self) -> int:
        # Only Windows has `O_BINARY`, and without that flag it would translate line ends.
        return os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def _hold_open(self) -> None:
        """Open the file, until this object is collected."""
        self._descriptor = self._open()
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, starts: list[int], length: int) -> Tokens:
        """Read `length` tokens from each start, into an array of shape (len(starts), length)."""
        token_bytes = self.dtype.itemsize
        try:
            descriptor = self._descriptor if self.is_ours else self._open()
            try:
                rows = [
                    _read_at(descriptor, self.header + start * token_bytes, length * token_bytes)
                    for start in starts
                ]
                # Check after reading, so that a change during the read is seen too.
                is_unchanged = self._is_unchanged(descriptor)
            finally:
                if not self.is_ours:
                    os.close(descriptor)
        except OSError:  # opening or reading fails if the file is gone, as on a shared disk
            is_unchanged = False
        if not is_unchanged:
            raise self._changed_error()
        return np.frombuffer(b"".join(rows), self.dtype).reshape(len(starts), length)

    def _is_unchanged(self, descriptor: int) -> bool:
        """Tell whether the file still has its content.

        It is hashed only if its stamp, which is its size and modification time, has changed. A new
        time alone, as from `touch`, does no harm.
        """
        current_stamp = stamp(descriptor)
        if current_stamp == self._stamp:
            return True
        digest = hashlib.sha256()
        for offset in range(0, os.fstat(descriptor).st_size, _HASHED_BLOCK_BYTES):
            digest.update(_read_at(descriptor, offset, _HASHED_BLOCK_BYTES))
        if digest.hexdigest() != self.sha256:
            return False
        self._stamp = current_stamp  # so that the next read need not hash it again
        return True

    def _changed_error(self) -> RunError:
        """Return the error that ends a run whose tokens are no longer those that it began with."""
        # A file in our cache can be made again. The user's own file must be put back.
        remedy = "resuming makes them again" if self.is_ours else "it resumes once they are back"
        return RunError(
            f"The tokens in {self.path} were changed or lost while they were in use. No step "
            f"has used the changed ones, and {remedy}."
        )


def _read_at(descriptor: int, offset: int, size_bytes: int) -> bytes:
    """Read bytes at an offset.

    Forked loader workers share a descriptor's position, so `pread` is used, which leaves it alone.
    """
    if hasattr(os, "pread"):
        return os.pread(descriptor, size_bytes, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)  # on Windows, which does not fork
    return os.read(descriptor, size_bytes)


@dataclass(frozen=True)
class Segment:
    """`count` tokens of a file, from its token number `start`."""

    file: TokenFile
    start: int
    count: int


class TokenChain:
    """Segments of files, read as one array."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = [segment for segment in segments if segment.count]
        # Where each segment starts in the chain, and at last where the chain ends.
        self._offsets = list(accumulate((segment.count for segment in self.segments), initial=0))

    def __len__(self) -> int:
        return self._offsets[-1]

    def read(self, starts: list[int], length: int) -> Tokens:
        """Read `length` tokens from each start, into an array of shape (len(starts), length).

        If the last start is nearer than that to the chain's end, the rows are shorter.
        """
        tokens_after_last_start = len(self) - max(starts)
        length = max(0, min(length, tokens_after_last_start))
        if len(self.segments) == 1:  # the usual case, in which one call reads all rows
            segment = self.segments[0]
            return segment.file.read([segment.start + start for start in starts], length)
        return np.stack([self._read_range(start, start + length) for start in starts])

    def _read_range(self, start: int, end: int) -> Tokens:
        """Read the chain's tokens from `start` to before `end`, across any number of segments."""
        pieces: list[Tokens] = [np.empty(0, np.uint8)]  # so that an empty range gives an array
        while start < end:
            index = bisect_right(self._offsets, start) - 1
            segment = self.segments[index]
            start_in_segment = start - self._offsets[index]
            start_in_file = segment.start + start_in_segment
            segment_end_in_chain = self._offsets[index + 1]
            count = min(end, segment_end_in_chain) - start
            pieces.append(segment.file.read([start_in_file], count)[0])
            start += count
        return np.concatenate(pieces)
