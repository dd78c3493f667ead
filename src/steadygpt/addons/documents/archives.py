"""Unpacking a zip or tar file, and those inside it, within limits and into one folder only.

Only plain files are written, never a link, and each under a name that cannot leave the folder.

A *member* is a file in an archive. A `label` is what messages call the archive.
"""

import bz2
import errno
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

from steadygpt.addons.documents import limits
from steadygpt.addons.documents.limits import PastLimit
from steadygpt.data.reading.decoding import BLOCK, DamagedPacking, NotText, open_unpacked, start_of
from steadygpt.seams.files import SkippedMembers
from steadygpt.seams.shipped_files import ARCHIVE, ZIP_MAGIC, is_named_archive, kind_of
from steadygpt.support import display

_LINK_REASON = "a link or a device in an archive"
_REMEDY = "Unpack it yourself and name the folder"
_HEADER_BYTES = 512  # counted for each member, so that empty ones have a limit too
_MOST_HEADER_BYTES = 2**24  # of a tar member's name and attributes
_ZIP_IS_ENCRYPTED = 0x1  # among a member's flags

# What the libraries raise for bytes that break their format.
_FORMAT_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, ValueError, DamagedPacking),
)
# What the system says to names that no folder can hold, like both "a" and "a/b". bzip2's errors
# have no number.
_ERRNOS_OF_DAMAGE = (None, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)


def unpack(archive: Path, label: str, folder: Path) -> SkippedMembers:
    """Write an archive's files into `folder`, and return the skipped members by their reason.

    An archive inside the archive becomes a subfolder.
    """
    unpacking = _Unpacking(archive, label, folder)
    unpacking.unpack(archive, folder, depth=1)
    return dict(unpacking.skipped)


class _Unpacking:
    """The unpacking of one archive. Those inside it count towards the same limit."""

    def __init__(self, archive: Path, label: str, top: Path) -> None:
        """Limit the unpacked size, against zip bombs. `top` is the outermost output folder."""
        self.skipped: SkippedMembers = defaultdict(list)
        self._label = label
        self._top = top
        self._unpacked_bytes = 0
        proportional_bytes = limits.MOST_ARCHIVE_GROWTH * archive.stat().st_size
        allowed_bytes = max(proportional_bytes, limits.ARCHIVE_BYTES_ALWAYS_ALLOWED)
        self._most_bytes = min(allowed_bytes, limits.MOST_ARCHIVE_BYTES)

    def unpack(self, archive: Path, folder: Path, depth: int) -> None:
        """Unpack one archive, and then each archive inside it. The outermost has `depth` 1.

        An error that the archive causes becomes `NotText`, our error for an unreadable file. Any
        other error, like a full disk, is raised as it is.
        """
        if depth > limits.MOST_NESTED_ARCHIVES:
            excess = f"has archives nested past the limit of {limits.MOST_NESTED_ARCHIVES} levels"
            raise PastLimit(self._label, excess, _REMEDY)
        folder.mkdir()
        inner_archives = set()
        try:
            is_zip = start_of(archive, self._label).startswith(ZIP_MAGIC)
            members = self._zip_members if is_zip else self._tar_members
            for path, content in members(archive, folder):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file, BLOCK)
                if is_named_archive(path):
                    inner_archives.add(path)
        except (PastLimit, NotText):  # these are ValueErrors, which the next clause would catch
            raise
        except _FORMAT_ERRORS:
            raise limits.damaged(self._label, "archive") from None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                kind = "an archive with a name that is too long for this system"
                raise NotText(self._label, kind, _REMEDY) from None
            if error.errno in _ERRNOS_OF_DAMAGE:
                raise limits.damaged(self._label, "archive") from None
            raise
        for path in sorted(inner_archives):
            self._unpack_in_place(path, depth + 1)

    def _unpack_in_place(self, path: Path, depth: int) -> None:
        """Replace an archive by a folder of its files, or skip it if it cannot be read."""
        # A file that is only named like an archive stays a file.
        if kind_of(path, start_of(path, self._label)) != ARCHIVE:
            return
        # Move it out of the top folder, so that the folder of its files can take its name.
        packed = path.rename(self._top.with_name(f"packed_{depth}"))
        try:
            self.unpack(packed, path, depth)
        except NotText as error:  # damaged or locked. `PastLimit` still refuses the outer archive
            shutil.rmtree(path)
            self._skip(path, error.kind)
        packed.unlink()

    def _zip_members(self, archive: Path, folder: Path) -> Iterator[tuple[Path, IO[bytes]]]:
        """Yield where each file of a zip goes, and its content."""
        with zipfile.ZipFile(archive) as opened:
            members = [member for member in opened.infolist() if not _is_folder(member)]
            # The stated sizes can be trusted, since `zipfile` reads no more of a member than that.
            for member in members:
                self._count_towards_limit(member.file_size)
            if any(member.flag_bits & _ZIP_IS_ENCRYPTED for member in members):
                raise limits.locked(self._label, "archive")
            for member in members:
                path = self._path_in(folder, member.filename)
                unix_mode = member.external_attr >> 16  # zip keeps it in the upper 16 bits
                if stat.S_ISLNK(unix_mode):
                    self._skip(path, _LINK_REASON)
                    continue
                try:
                    content = opened.open(member)
                except NotImplementedError:
                    kind = "an archive with a rare kind of compression, like Deflate64"
                    raise NotText(self._label, kind, _REMEDY) from None
                with content:
                    yield path, content

    def _tar_members(self, archive: Path, folder: Path) -> Iterator[tuple[Path, IO[bytes]]]:
        """Yield where each file of a tar goes, and its content, in one pass."""
        with ExitStack() as stack:
            stream = self._open_tar_stream(archive, stack)
            opened = stack.enter_context(
                tarfile.TarFile(fileobj=cast(Any, _SizeCappedReader(stream)))
            )
            for member in opened:
                self._count_towards_limit(member.size)
                if member.isfile():
                    content = cast(IO[bytes], opened.extractfile(member))
                    yield self._path_in(folder, member.name), content
                elif not member.isdir():
                    self._skip(self._path_in(folder, member.name), _LINK_REASON)

            # `tarfile` takes a broken or missing header for the end. A true end is all zeros.
            # So the archive is damaged if nothing follows, or if anything but zeros follows.
            rest = stream.read(_MOST_HEADER_BYTES)
            if not rest or rest.strip(b"\0"):
                raise tarfile.ReadError

    def _open_tar_stream(self, archive: Path, stack: ExitStack) -> IO[bytes]:
        """Open a tar for its bytes, whether gzip, zstd, xz, bzip2 or nothing has packed it."""
        start = start_of(archive, self._label)
        if start.startswith(b"\xfd7zXZ"):  # how xz begins
            return stack.enter_context(lzma.open(archive))
        if re.match(rb"BZh\d1AY", start):  # how bzip2 begins
            return stack.enter_context(bz2.open(archive))
        return stack.enter_context(open_unpacked(archive, self._label))

    def _count_towards_limit(self, size_bytes: int) -> None:
        """Add a member's stated size to the total, and refuse an archive that is past its limit.

        Its header counts too, which limits empty members. A forged negative size counts as 0.
        """
        self._unpacked_bytes += _HEADER_BYTES + max(size_bytes, 0)
        if self._unpacked_bytes > self._most_bytes:
            limit = display.size(self._most_bytes)
            excess = f"unpacks to more than {limit}, the limit for an archive of its size"
            raise PastLimit(self._label, excess, _REMEDY)

    def _path_in(self, folder: Path, name: str) -> Path:
        """Return where a member goes: inside the folder, even for "/etc/a", "../a" or "C:\\a"."""
        # The name goes to the disk as UTF-8, even under a locale that cannot spell it.
        name = os.fsdecode(name.encode("utf-8", "surrogateescape"))
        if os.name == "nt":  # Windows forbids these characters
            name = re.sub(r'[:<>"|?*]', "_", name)
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if len(parts) > limits.MOST_FOLDER_LEVELS:
            excess = f"has folders nested past the limit of {limits.MOST_FOLDER_LEVELS} levels"
            raise PastLimit(self._label, excess, _REMEDY)
        # A part of only dots and spaces becomes "__". On Windows ".. " leads upwards, like "..".
        safe_parts = [part if part.strip(". ") else "__" for part in parts]
        return folder.joinpath(*safe_parts)

    def _skip(self, path: Path, reason: str) -> None:
        """Record a member that is not unpacked, so that a notice can name it."""
        self.skipped[reason].append(path.relative_to(self._top).as_posix())


def _is_folder(member: zipfile.ZipInfo) -> bool:
    """Tell whether a zip's entry is a folder. Zips from Windows may use a backslash."""
    return not member.filename or member.filename.endswith(("/", "\\"))


class _SizeCappedReader:
    """A tar's stream that refuses huge reads.

    `tarfile` reads a header in one piece, so a header that claims a huge size would fill the
    memory.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.seek = stream.seek
        self.tell = stream.tell

    def read(self, size: int) -> bytes:
        """Read as the stream does, unless more is asked for than any sound header has."""
        if not 0 <= size <= _MOST_HEADER_BYTES:
            raise tarfile.ReadError
        return self._stream.read(size)
