"""The seams that open a kind of file: a document gives its text, and an archive is a folder."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from steadygpt import seams

Documents = Iterator[Iterable[str]]  # each in blocks of text, with line feeds as its line ends
SkippedMembers = dict[str, list[str]]  # their names in the archive, by a reason like "a link"


class FileToOpen(NamedTuple):
    """What an opener is given. The file may be packed by gzip or zstd."""

    path: Path
    label: str  # what a message calls it
    encoding: str | None  # `data.encoding`
    note: Callable[[str], object]  # tells the user of anything that was inferred or left out


class Opener(NamedTuple):
    """How one kind of file gives its text."""

    kind: str  # as the data card names it, like "PDF"
    read: Callable[[FileToOpen], Documents]  # raises `NotText` for a file that a folder may skip
    # The packages whose versions decide the text. The cache and a resumed run follow them.
    libraries: tuple[str, ...] = ()
    reads_in_order: bool = False  # so a file's start can be read alone, as a mailbox's can


class OpensFiles(Protocol):
    def opener(self, path: Path, start: bytes) -> Opener | None:
        """Return what reads a file with this name and these first bytes, if this add-on can."""


class OpensArchives(Protocol):
    def has_archive_name(self, path: Path) -> bool:
        """Tell whether a file is named like an archive. A folder's other files are not unpacked."""

    def is_archive(self, path: Path, start: bytes) -> bool:
        """Tell whether this add-on can unpack a file with this name and these first bytes."""

    def unpack(self, archive: Path, label: str, folder: Path) -> SkippedMembers:
        """Write an archive's files into a new folder. Raise `NotText` if it cannot be read."""


def has_archive_name(path: Path) -> bool:
    """Tell whether any add-on takes this for the name of an archive."""
    return any(addon.has_archive_name(path) for addon in seams.addons_with(OpensArchives))
