"""Reading an archive as a folder: an add-on unpacks it into the cache, where it is listed.

A *member* is a file in an archive. A *route* is an archive's path from the folder that the user
named, which the patterns of `exclude` see in front of its members' paths.
"""

import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from steadygpt import seams
from steadygpt.data import cache
from steadygpt.data.reading.decoding import NotText, start_of
from steadygpt.data.reading.ignoring import Names
from steadygpt.data.reading.sources import Source, fingerprint, local_source
from steadygpt.data.reading.walking import collect_files
from steadygpt.errors import UserError
from steadygpt.seams.files import OpensArchives, SkippedMembers, has_archive_name
from steadygpt.support.files import UNPACKED

_FILES = "files"  # in an archive's entry in the cache, beside the manifest
_MANIFEST = "manifest.json"


class _Unpacked(NamedTuple):
    folder: Path
    skipped: SkippedMembers


def archive_as_folder(source: Source, exclude: Sequence[str]) -> Source:
    """Turn a source that is one archive into a source of the files in it.

    If the source's file is no archive, return the source unchanged.
    """
    return _members(source.files[0], source.name, exclude, route=()) or source


def with_archives_as_folders(source: Source, top: Path, exclude: Sequence[str]) -> Source:
    """Replace each archive among a folder's files with the files in it. `top` is the folder."""
    source_per_file = []
    for file in source.files:
        members = None
        try:
            if has_archive_name(file):
                route = file.parts[len(top.parts) :]
                members = _members(file, source.label(file), exclude, route)
        except NotText as error:  # a damaged or locked archive is skipped, and named in a notice
            members = Source(
                source.name, files=(), left_out={error.kind: 1}, noted={error.kind: [file]}
            )
        source_per_file.append(members or Source(source.name, (file,)))

    joined = _joined(replace(source, files=()), source_per_file)
    if not joined.files:
        reasons = "; ".join(joined.left_out) or "empty archives"
        raise UserError(f"{source.name} holds no files to read ({reasons}). Check data.path.")
    return joined


def find_in_archive(name: str, path: Path, base: Path, exclude: Sequence[str]) -> Source | None:
    """Find what a path like `books.zip/novels` names, looking from the folder `base`.

    Return None if the path leads through no archive, or matches nothing in it.
    """
    for archive in path.parents:
        if not (has_archive_name(archive) and (base / archive).is_file()):
            continue
        unpacked = _unpack(base / archive, str(archive))
        if unpacked:
            # The empty route says that the user named this archive, and no folder around it.
            collect = partial(collect_files, exclude=exclude, route_to_archive=())
            source = local_source(name, path.relative_to(archive), unpacked.folder, collect)
            return replace(source, archives={unpacked.folder: str(archive)}) if source else None
    return None


def _members(archive: Path, label: str, exclude: Sequence[str], route: Names) -> Source | None:
    """List an archive's files as those of a folder. Return None if no add-on unpacks it.

    `label` is the archive's name in messages. `route` is its path inside the folder that the user
    named, for the patterns of `exclude`, or () if the user named the archive itself.
    """
    unpacked = _unpack(archive, label)
    if unpacked is None:
        return None
    folder = unpacked.folder
    members = collect_files(label, [folder], folder, exclude, route)
    # A source without files carries what the unpacking left out, and the archive's label.
    skipped = Source(
        label,
        files=(),
        left_out={reason: len(names) for reason, names in unpacked.skipped.items()},
        noted={
            reason: [folder / name for name in names] for reason, names in unpacked.skipped.items()
        },
        archives={folder: label},
    )
    return _joined(members, [skipped])


def _joined(source: Source, others: list[Source]) -> Source:
    """Add the files of other sources to a source, with all that those have left out."""
    files: list[Path] = []
    left_out: Counter[str] = Counter()
    noted: dict[str, list[Path]] = defaultdict(list)
    used_patterns: set[str] = set()
    archives: dict[Path, str] = {}
    for each_source in (source, *others):
        files += each_source.files
        left_out.update(each_source.left_out)
        for reason, paths in each_source.noted.items():
            noted[reason] += paths
        used_patterns |= each_source.used_patterns
        archives |= each_source.archives
    return replace(
        source,
        files=tuple(files),
        left_out=dict(left_out),
        noted=dict(noted),
        used_patterns=frozenset(used_patterns),
        archives=archives,
    )


def _unpack(archive: Path, label: str) -> _Unpacked | None:
    """Return the cache's copy of an archive's files, and make it first if need be.

    Return None if no add-on takes the file for an archive.
    """
    first_bytes = start_of(archive, label)
    addons = seams.addons_with(OpensArchives)
    unpacker = next((addon for addon in addons if addon.is_archive(archive, first_bytes)), None)
    if unpacker is None:
        return None
    # The key has the archive's path too. Two equal archives must not share a folder, since a
    # member's path in the cache is what tells which archive it came from.
    content_hash = fingerprint(Source(label, (archive,)), suffix_of=lambda file: "")
    entry = cache.entry(UNPACKED, cache.key(content_hash, str(archive.resolve())))
    unpacked = _open_if_complete(entry)
    if unpacked:
        return unpacked

    with cache.building(entry.name) as scratch:
        unpacked = _open_if_complete(entry)  # another process may have made it meanwhile
        if unpacked:
            return unpacked
        draft = scratch / "entry"
        draft.mkdir()
        skipped = unpacker.unpack(archive, label, draft / _FILES)
        manifest = {"size": _size_of(draft / _FILES), "skipped": skipped}
        (draft / _MANIFEST).write_text(json.dumps(manifest))
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    return _Unpacked(entry / _FILES, skipped)


def _open_if_complete(entry: Path) -> _Unpacked | None:
    """Open an unpacked archive in the cache. Return None if it is missing or incomplete."""
    # A missing or damaged manifest raises one of these, and the caller then unpacks again.
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((entry / _MANIFEST).read_bytes())
        if manifest["size"] == _size_of(entry / _FILES):
            return _Unpacked(entry / _FILES, manifest["skipped"])
    return None


def _size_of(folder: Path) -> dict[str, int]:
    """Count the files below a folder, and their bytes.

    The manifest records both, so that a copy that has lost files is noticed.
    """
    size = {"files": 0, "bytes": 0}
    for parent, _, names in os.walk(folder):
        size["files"] += len(names)
        size["bytes"] += sum(Path(parent, name).stat().st_size for name in names)
    return size
