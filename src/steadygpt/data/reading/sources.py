"""From what the user named (a file, folder, glob or URL) to files in a fixed order.

A *source* is one such name with its files. A *collection* is a source that lists its files, like a
folder, a glob or an archive.
"""

import difflib
import glob
import os
import re
import time
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from steadygpt.data import cache
from steadygpt.data.settings import Part
from steadygpt.errors import UserError
from steadygpt.seams.datasets import dataset_like
from steadygpt.seams.files import has_archive_name
from steadygpt.seams.storage import storage_for
from steadygpt.support import files
from steadygpt.support.display import first_and_more, progress, quoted
from steadygpt.support.files import write_text
from steadygpt.support.places import Place

# A filesystem may round times to 2 s, so a file this fresh can still change without a trace.
SETTLED_NS = 2 * 10**9

# Why a file was left out of a source.
NEWER_THAN_THE_RUN = "written since the run began"
HIDDEN = "hidden"
HIDDEN_MAIL = "a hidden folder of mail"
OF_MAIL_SERVER = "a mail server's own file"
BROKEN_LINK = "a broken link"
EXCLUDED = "matched by data.exclude"
IGNORED = "ignored by git"
LOCK_FILE = "a lock file"
BY_PRODUCT = "a report, an export, a lock or a backup"

# The name of a file that describes a folder, like README.md or LICENSE.
README_OR_LICENCE = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?", re.IGNORECASE)
# How a web page begins: any comments or declarations, and then a tag like <html>.
HTML = re.compile(r"[\s\ufeff]*(<[?!][^>]*>\s*)*<(!doctype html|html|head|body)\b", re.IGNORECASE)
_KEY_LENGTH = 32  # of what `cache.key` returns
_FILE_ID_LENGTH = 10  # short, since a checkpoint stores an id for each file


@dataclass(frozen=True)
class Source:
    """The files that one name in `data.path` stands for."""

    name: str
    files: tuple[Path, ...]
    left_out: dict[str, int] = field(default_factory=dict)  # how many files, by the reason
    # A file that the user named must be text. One that a folder or glob brought may be skipped.
    is_collection: bool = False
    noted: dict[str, list[Path]] = field(default_factory=dict)  # skipped ones that a notice names
    used_patterns: frozenset[str] = frozenset()  # of `data.exclude`
    # Each folder in the cache that holds an archive's files, with that archive's label.
    archives: dict[Path, str] = field(default_factory=dict)
    # Of a dataset of the hub: each file's set, and the word by which it is opened again as it is.
    declared_sets: Mapping[Path, Part] | None = None
    revision: str = ""

    def label(self, file: Path) -> str:
        """Return what a message calls one of these files."""
        if not self.is_collection:
            return self.name
        # An archive's member is named by the archive, and not by its copy in the cache.
        if self.archives:
            for folder in file.parents:
                if folder in self.archives:
                    return f"{self.archives[folder]}/{file.relative_to(folder).as_posix()}"
        return str(Place.of(file))

    def notices(self) -> list[str]:
        """Report skipped files in one line per reason, like "a.txt: skipped, as a broken link"."""
        lines = []
        for reason, paths in self.noted.items():
            why = reason
            if reason == IGNORED:
                # The line then reads "skipped, as git does. A pattern ...".
                why = "git does. A pattern with ! in data.exclude brings a file back"
            elif reason == HIDDEN_MAIL:
                why += ". To read one, name it in data.path"
            if paths:
                labels = [self.label(path) for path in paths]
                lines.append(f"{first_and_more(labels)}: skipped, as {why}.")
        return lines

    def with_only(self, is_listed: Callable[[Path], bool]) -> "Source":
        """Keep only the files that a resumed run began with, as `is_listed` tells them."""
        return self._keeping(tuple(filter(is_listed, self.files)), NEWER_THAN_THE_RUN)

    def without_by_products(self) -> "Source":
        """Leave out the reports, exports, and editors' locks and backups among a folder's text."""
        if not self.is_collection:
            return self
        from steadygpt.data.reading.by_products import is_by_product

        texts = tuple(file for file in self.files if not is_by_product(file))
        return self._keeping(texts, BY_PRODUCT)

    def _keeping(self, remaining: tuple[Path, ...], reason: str) -> "Source":
        """Keep only the `remaining` files, and count the others as left out for `reason`.

        If `remaining` is empty, all files are kept, so that a source never loses all its files.
        """
        dropped = len(self.files) - len(remaining)
        if not remaining or not dropped:
            return self
        return replace(self, files=remaining, left_out=self.left_out | {reason: dropped})


def file_ids(sources: list[Source]) -> str:
    """List the ids of all files that folders and globs have brought, with spaces between.

    A checkpoint stores them, so that a resumed run can leave out files that have come since.
    """
    ids = []
    for source in sources:
        if source.is_collection:
            ids += [id_of(file) for file in source.files]
    return " ".join(ids)


def id_of(file: Path) -> str:
    """Return a short id by which a resumed run recognizes a file: a hash of its name and size.

    The file's time and folder are left out, since they differ from one machine to another.
    """
    return cache.key(_portable_name(os.fsencode(file.name)), file.stat().st_size)[:_FILE_ID_LENGTH]


def sort_key(path: Path) -> list[tuple[str, bytes]]:
    """Order paths by code point, whatever the locale, the separator, or the form of accents."""
    raw_names = [os.fsencode(name) for name in path.parts]
    # The raw bytes break a tie between names that differ only in the form of their accents.
    return [(_portable_name(raw), raw) for raw in raw_names]


def _portable_name(raw: bytes) -> str:
    """Decode a file's name alike on every system: as UTF-8 in Unicode's composed form (NFC)."""
    return unicodedata.normalize("NFC", raw.decode("utf-8", "replace"))


# Finding a source

# From a source's name, the paths that it matches and the folder that they lie in, to its files.
Collect = Callable[[str, list[Path], Path], Source]


def find_source(
    name: str, also_from: Path | None = None, exclude: str | Sequence[str] | None = None
) -> Source:
    """Find the files of a source, without those that `exclude` matches. An archive is a folder.

    A relative name is also tried from `also_from`, the folder in which a resumed run began.
    """
    patterns = [exclude] if isinstance(exclude, str) else list(exclude or [])

    def collect(name: str, paths: list[Path], top: Path) -> Source:
        """List the files of a folder or a glob, with each archive replaced by its members."""
        from steadygpt.data.reading.walking import collect_files

        source = collect_files(name, paths, top, patterns)
        if not any(map(has_archive_name, source.files)):
            return source
        from steadygpt.data.reading.unpacking import with_archives_as_folders

        return with_archives_as_folders(source, top, patterns)

    source = _inside_archive(name, also_from, patterns) or locate(name, also_from, collect)
    # A source that is no collection has exactly one file.
    if not source.is_collection and _may_be_archive(source.files[0]):
        from steadygpt.data.reading.unpacking import archive_as_folder

        source = archive_as_folder(source, patterns)
    return source.without_by_products()


def _may_be_archive(file: Path) -> bool:
    """Tell by a file's name whether its content should be checked for being an archive.

    A name without any suffix qualifies too, since a downloaded archive may have no suffix.
    """
    return has_archive_name(file) or not file.suffix


def _inside_archive(name: str, also_from: Path | None, patterns: list[str]) -> Source | None:
    """Find a source whose path leads through a local archive, like `books.zip/novels`.

    Return None for any other path, and for one that matches nothing in the archive.
    """
    place = Place(name)
    if not (place.is_local and any(map(has_archive_name, place.path().parents))):
        return None
    from steadygpt.data.reading.unpacking import find_in_archive

    source = find_in_archive(name, place.path(), Path(), patterns)  # from the current folder
    if not source and also_from:
        source = find_in_archive(name, place.path(), also_from, patterns)
    return source


def locate(name: str, also_from: Path | None, collect: Collect) -> Source:
    """Find or fetch what a name stands for, and let `collect` list a folder's or a glob's files."""
    place = Place(name)
    if place.is_http:
        from steadygpt.data.reading.download import download

        return Source(str(place), (download(place),))

    storage = storage_for(place.path()) if place.is_storage else None
    if storage:
        # Remote files are copied into the cache, where `top` is the named file or folder.
        top, copies = storage.fetch_text(place.path())
        if not copies:
            raise UserError(f"No file matches {name}. Check data.path.")
        is_one_file = top in copies
        return Source(name, (top,)) if is_one_file else collect(name, copies, top)

    path = files.locate(str(place.path()))
    source = local_source(name, path, Path(), collect)  # from the current folder
    if not source and also_from:
        source = local_source(name, path, also_from, collect)
    if not source:
        raise _no_match(name, path)
    return source


def local_source(name: str, path: Path, base: Path, collect: Collect) -> Source | None:
    """Look for `path` from the folder `base`: as a file, as a folder, and then as a glob.

    Return None if nothing matches. `name` is the path as the user typed it.
    """
    full_path = base / path
    if full_path.is_file():
        return Source(name, (full_path,))
    if full_path.is_dir():
        return collect(name, [full_path], full_path)
    if full_path.exists():
        raise UserError(f"{name} is a pipe or a device. Save its text to a file first.")
    if full_path.is_symlink():
        target = full_path.readlink()
        raise UserError(f"{name} is a broken link, to {target}. Fix it, or check data.path.")
    matches = glob.glob(str(path), root_dir=base, recursive=True)
    if not matches:
        return None
    top, _ = split_pattern(path)
    return collect(name, [base / match for match in matches], base / top)


def _no_match(name: str, path: Path) -> UserError:
    """Return the error for a missing path. It suggests a similar file or a Hugging Face dataset."""
    neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
    similar = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    hint = "Check data.path."
    if similar:
        hint = f"Did you mean {quoted(str(path.with_name(similar[0])))}?"
    elif dataset_like(name):
        hint = f"If you mean the hub's dataset, write {dataset_like(name)}"
    return UserError(f"No file or folder matches {name} (looking from {Path.cwd()}). {hint}")


def split_pattern(path: Path) -> tuple[Path, str]:
    """Cut a glob into the folder before its first wildcard, and the rest."""
    for depth, name in enumerate(path.parts):
        if glob.has_magic(name):
            return Path(*path.parts[:depth]), "/".join(path.parts[depth:])
    return path, ""


# Telling whether a source has changed


def fingerprint(source: Source, suffix_of: Callable[[Path], str]) -> str:
    """Hash a source's content. The hash is remembered while no file's size or times change.

    `suffix_of` gives the part of a file's name that changes how it is read.
    """
    suffixes = [suffix_of(file) for file in source.files]
    stats = [file.stat() for file in source.files]
    listing = [
        (str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        for file, stat in zip(source.files, stats, strict=True)
    ]
    memo = cache.entry("fingerprints", cache.key(listing, suffixes))
    remembered = memo.read_text(errors="replace") if memo.exists() else ""
    if len(remembered) == _KEY_LENGTH:  # a shorter memo is missing or was cut off
        return remembered

    # File times are coarse, so a file that was just written can change again and keep its times.
    # The hash is remembered only if all files are older than that.
    is_settled = all(time.time_ns() - stat.st_ctime_ns > SETTLED_NS for stat in stats)
    contents = []
    with progress("Checking", sum(stat.st_size for stat in stats)) as bar:
        for file, stat, suffix in zip(source.files, stats, suffixes, strict=True):
            contents.append((cache.file_sha256(file), suffix))
            bar.update(stat.st_size)
    digest = cache.key(contents)
    if is_settled:
        with suppress(OSError):  # the memo only saves time, so a read-only cache is no error
            write_text(memo, digest)
    return digest
