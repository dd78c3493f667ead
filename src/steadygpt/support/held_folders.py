"""Writing only to the folder that this process has locked.

A lock moves with its folder, and a path does not. If the folder is renamed, moved or deleted,
another run may take its path. So each change to a file of a run asks `require_in_place` first.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from steadygpt.errors import RunError


class FolderMoved(RunError, OSError):
    """The run's folder is no longer at its path.

    It is an OSError too, so that a write which may fail, like that of the timings, still may.
    """


@dataclass(frozen=True, eq=False)
class _HeldFolder:
    """A folder that this process has locked."""

    spellings: frozenset[Path]  # the folder's path as it was given, absolute, and without links
    identity: os.stat_result  # no other folder gets its inode while the lock's file is open

    def is_in_place(self) -> bool:
        """Tell whether each spelling of the path still leads to this very folder."""
        try:
            return all(os.path.samestat(os.stat(path), self.identity) for path in self.spellings)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a disk error is no sign of a move. If it lasts, the write reports it
            return True


_held_folders: list[_HeldFolder] = []


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Remember which folder the path leads to, for as long as this process has its lock."""
    spellings = frozenset({folder, folder.absolute(), folder.resolve()})
    held = _HeldFolder(spellings, os.stat(folder))
    _held_folders.append(held)
    try:
        yield
    finally:
        _held_folders.remove(held)


def is_in_place(path: Path) -> bool:
    """Tell whether `path` lies outside every locked folder, or in one that has not moved."""
    # Newest first: a folder that was locked later may stand at the path of an earlier, moved one.
    for held in _held_folders[::-1]:
        if any(path.is_relative_to(spelling) for spelling in held.spellings):
            return held.is_in_place()
    return True


def require_in_place(path: Path) -> None:
    """Stop the run before it changes `path`, if its locked folder is no longer there."""
    if not is_in_place(path):
        raise FolderMoved(
            "This run's folder was moved, renamed or deleted while it trained, so the run has "
            "stopped, and has left the old path alone.\nIf you moved it, its checkpoints are "
            "whole. Resume with: steadygpt fit --ckpt_path ITS_NEW_FOLDER"
        )
