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

_BLOCK_BYTES = 1 << 20


class TokenFile:
    """It is read and not mapped, since a mapped file that is cut short ends the process.

    A file in the cache is held open, so that a run outlives its removal. The user's own shards may
    be more than a process can hold, so those are opened for each read.
    """

    def __init__(
        self, path: Path, dtype: np.dtype[Any], sha256: str, header: int = 0, is_ours: bool = True
    ) -> None:
        self.path, self.dtype, self.sha256 = path, dtype, sha256
        self.header, self.is_ours = header, is_ours
        self._hold()
        self._stamp = stamp(self._descriptor if is_ours else path)

    def _open(self) -> int:
        return os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def _hold(self) -> None:
        if self.is_ours:
            self._descriptor = self._open()
            weakref.finalize(self, os.close, self._descriptor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a loader worker that was not forked."""
        vars(self).update(state)
        self._hold()

    def read(self, starts: list[int], length: int) -> Tokens:
        """(len(starts), length)."""
        size = self.dtype.itemsize
        try:
            file = self._descriptor if self.is_ours else self._open()
            try:
                runs = [_read_at(file, self.header + at * size, length * size) for at in starts]
                is_whole = stamp(file) == self._stamp or self._has_same_content(file)
            finally:
                if not self.is_ours:
                    os.close(file)
        except OSError:  # another machine has removed it
            is_whole = False
        if not is_whole:
            remedy = (
                "resuming makes them again" if self.is_ours else "it resumes once they are back"
            )
            raise RunError(
                f"The tokens in {self.path} were changed or lost while they were in use. No step "
                f"has used the changed ones, and {remedy}."
            )
        return np.frombuffer(b"".join(runs), self.dtype).reshape(len(starts), length)

    def _has_same_content(self, file: int) -> bool:
        """A new time alone, as from `touch`, does no harm."""
        before, digest = stamp(file), hashlib.sha256()
        for offset in range(0, os.fstat(file).st_size, _BLOCK_BYTES):
            digest.update(_read_at(file, offset, _BLOCK_BYTES))
        if is_same := digest.hexdigest() == self.sha256:
            self._stamp = before
        return is_same


def _read_at(file: int, offset: int, count: int) -> bytes:
    if hasattr(os, "pread"):  # forked workers share the file's position
        return os.pread(file, count, offset)
    os.lseek(file, offset, os.SEEK_SET)
    return os.read(file, count)


@dataclass(frozen=True)
class Segment:
    file: TokenFile
    start: int
    count: int


class TokenChain:
    """Segments of files, read as one array."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = [segment for segment in segments if segment.count]
        self._offsets = list(accumulate((each.count for each in self.segments), initial=0))

    def __len__(self) -> int:
        return self._offsets[-1]

    def read(self, starts: list[int], length: int) -> Tokens:
        """(len(starts), length), or shorter for one run of tokens that meets the end."""
        length = max(0, min(length, len(self) - max(starts)))
        if len(self.segments) == 1:
            (only,) = self.segments
            return only.file.read([only.start + start for start in starts], length)
        return np.stack([self._run(start, start + length) for start in starts])

    def _run(self, start: int, end: int) -> Tokens:
        pieces: list[Tokens] = [np.empty(0, np.uint8)]
        while start < end:
            index = bisect_right(self._offsets, start) - 1
            segment, offset = self.segments[index], self._offsets[index]
            count = min(end, offset + segment.count) - start
            pieces.append(segment.file.read([segment.start + start - offset], count)[0])
            start += count
        return np.concatenate(pieces)
