"""From what the user named (a file, folder, glob or URL) to files in a fixed order."""

import difflib
import functools
import glob
import os
import re
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from steadygpt.data import cache
from steadygpt.data.reading.download import download
from steadygpt.data.reading.ignoring import EXCLUDED, IGNORED, Skipping, git_rules_for, is_checkout
from steadygpt.errors import UserError
from steadygpt.seams.storage import storage_for
from steadygpt.support import files
from steadygpt.support.display import first_and_more, progress, quoted
from steadygpt.support.files import EXPORT_MANIFEST, LOGS, write_text
from steadygpt.support.places import Place

# A filesystem may round times to 2 s, so a file this fresh can still change without a trace.
SETTLED_NS = 2 * 10**9
NEWER_THAN_THE_RUN = "written since the run began"
HIDDEN = "hidden"
BROKEN_LINK = "a broken link"
FRONT_MATTER = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    left_out: dict[str, int] = field(default_factory=dict)  # how many files, by the reason
    # A file that the user named must be text. One that a folder or glob brought may be skipped.
    is_collection: bool = False
    noted: dict[str, list[Path]] = field(default_factory=dict)  # skipped ones that a notice names
    used_patterns: frozenset[str] = frozenset()  # of `data.exclude`

    def label(self, file: Path) -> str:
        return str(Place.of(file)) if self.is_collection else self.name

    def notices(self) -> list[str]:
        uses = {
            BROKEN_LINK: "skipped, as a broken link",
            IGNORED: "skipped, as git does. A pattern with ! in data.exclude brings a file back",
        }
        return [
            f"{first_and_more([str(path) for path in self.noted[why]])}: {use}."
            for why, use in uses.items()
            if self.noted.get(why)
        ]

    def with_only(self, is_listed: Callable[[Path], bool]) -> "Source":
        """Without the files that have come since a run began."""
        older = tuple(filter(is_listed, self.files))
        if len(older) in (0, len(self.files)):
            return self
        newer = {NEWER_THAN_THE_RUN: len(self.files) - len(older)}
        return replace(self, files=older, left_out=self.left_out | newer)

    def without_by_products(self) -> "Source":
        """Reports, exports and an editor's locks and backups may lie among the text."""
        kept = tuple(file for file in self.files if not _is_by_product(file))
        if not self.is_collection or len(kept) in (0, len(self.files)):
            return self
        others = {"a report, an export, a lock or a backup": len(self.files) - len(kept)}
        return replace(self, files=kept, left_out=self.left_out | others)


def _is_by_product(file: Path) -> bool:
    if file.name == "report.html" or file.suffix == ".Modelfile":
        with file.open("rb") as opened:
            return b"steadygpt" in opened.read(1000)
    if (manifest := file.with_name(EXPORT_MANIFEST)).exists():
        return file == manifest or f'"{file.name}"' in manifest.read_text(errors="replace")
    return bool(re.fullmatch(r"~\$.*|.*~|#.*#|.*\.bak", file.name, re.IGNORECASE))


def file_ids(sources: list[Source]) -> str:
    return " ".join(id_of(file) for each in sources if each.is_collection for file in each.files)


def id_of(file: Path) -> str:
    """The same on any machine, unlike its time."""
    return cache.key(sort_key(Path(file.name))[0][0], file.stat().st_size)[:10]


# From a source's name, the paths that it matches and the folder that they lie in, to its files.
Collect = Callable[[str, list[Path], Path], Source]


def find_source(
    name: str, also_from: Path | None = None, exclude: str | Sequence[str] | None = None
) -> Source:
    """Find the files of a source, without those that `exclude` matches."""
    patterns = [exclude] if isinstance(exclude, str) else exclude or []
    collect = functools.partial(_collect, exclude=patterns)
    return locate(name, also_from, collect).without_by_products()


def locate(name: str, also_from: Path | None, collect: Collect) -> Source:
    """`also_from` is tried for a relative name: the folder in which a resumed run began."""
    if (place := Place(name)).is_http:
        return Source(str(place), (download(place),))
    storage = storage_for(place.path()) if place.is_storage else None
    if storage:
        top, copies = storage.fetch_text(place.path())
        if not copies:
            raise UserError(f"No file matches {name}. Check data.path.")
        return Source(name, (top,)) if top in copies else collect(name, copies, top)
    path = files.locate(str(place.path()))
    for base in (Path(), also_from) if also_from else (Path(),):
        found = base / path
        if found.is_file():
            return Source(name, (found,))
        if found.is_dir():
            return collect(name, [found], found)
        if found.exists():
            raise UserError(f"{name} is a pipe or a device. Save its text to a file first.")
        if found.is_symlink():
            target = found.readlink()
            raise UserError(f"{name} is a broken link, to {target}. Fix it, or check data.path.")
        if matches := glob.glob(str(path), root_dir=base, recursive=True):
            named = split_pattern(path)[0]
            return collect(name, [base / match for match in matches], base / named)
    neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
    similar = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    hint = (
        f"Did you mean {quoted(str(path.with_name(similar[0])))}?"
        if similar
        else "Check data.path."
    )
    raise UserError(f"No file or folder matches {name} (looking from {Path.cwd()}). {hint}")


def split_pattern(path: Path) -> tuple[Path, str]:
    """Cut a glob into the folder before its first wildcard, and the rest."""
    for depth, name in enumerate(path.parts):
        if glob.has_magic(name):
            return Path(*path.parts[:depth]), "/".join(path.parts[depth:])
    return path, ""


def is_our_output(folder: Path) -> bool:
    """A run's own files would change its text, and it could not be resumed."""
    is_run = (folder / "run.json").is_file() and (folder / "checkpoints").is_dir()
    return is_run or folder.name == LOGS or folder.absolute() == files.cache_root().absolute()


def _collect(name: str, paths: list[Path], named: Path, exclude: Sequence[str]) -> Source:
    """List `paths` as git would. They lie in `named`, the folder that the user named."""
    # A copy of remote storage lies in the cache, where no checkout's rules apply.
    for git in [None] if Place(name).is_storage else git_rules_for(named):
        skipping = Skipping(named, exclude, git)
        found, skipped = _walk(paths, named, skipping)
        has_only_readme = all(FRONT_MATTER.fullmatch(file.name) for file in found)
        is_ignored = not found or (has_only_readme and skipping.ignores_any_name)
        is_whole_checkout = (paths == [named] or "**" in name) and is_checkout(named)
        if not (is_ignored and skipped[IGNORED]) or is_whole_checkout:
            break
    if not found and skipped[EXCLUDED]:
        raise UserError(f"data.exclude leaves no file of {name}. Check its patterns.")
    if not found and skipped[IGNORED]:
        ignored = first_and_more([str(path) for path in sorted(skipped[IGNORED], key=sort_key)])
        raise UserError(
            f"{name} holds no files, other than ignored ones: git ignores {ignored}. "
            "To train on such a file or folder, name it itself in data.path."
        )
    if not found:
        others = "broken links" if skipped[BROKEN_LINK] else "hidden ones, ignored ones and runs"
        raise UserError(f"{name} holds no files, other than {others}. Check data.path.")
    return Source(
        name,
        tuple(sorted(found, key=sort_key)),
        left_out={why: len(of) for why, of in skipped.items() if of},
        is_collection=True,
        noted={why: sorted(skipped[why], key=sort_key) for why in (BROKEN_LINK, IGNORED)},
        used_patterns=frozenset(skipping.used_patterns),
    )


def _walk(
    paths: list[Path], named: Path, skipping: Skipping
) -> tuple[set[Path], dict[str, set[Path]]]:
    """Return the files in and below `paths`, and by the reason what is skipped."""
    found: set[Path] = set()
    skipped: dict[str, set[Path]] = defaultdict(set)
    visited: set[Path] = set()
    depth = len(named.parts)

    @functools.cache
    def is_open(folder: Path) -> bool:
        """A glob may reach into a skipped folder, so each folder on the way is asked."""
        if len(folder.parts) <= depth:
            return True
        return is_open(folder.parent) and not is_our_output(folder) and is_kept(folder, True)

    def is_kept(path: Path, is_folder: bool) -> bool:
        if reason := skipping.reason(path.parts[depth:], is_folder):
            skipped[reason].add(path)
        return not reason

    pending = sorted(paths, key=sort_key, reverse=True)
    while pending:
        path = pending.pop()
        if path.is_dir():
            if is_open(path) and path.resolve() not in visited:  # links may form a circle
                visited.add(path.resolve())
                for child in sorted(path.iterdir(), key=sort_key, reverse=True):
                    if child.name.startswith("."):
                        skipped[HIDDEN].add(child)
                    else:
                        pending.append(child)
        elif is_open(path.parent) and is_kept(path, False):
            if path.is_file():
                found.add(path)
            elif not path.exists():
                skipped[BROKEN_LINK].add(path)
    return found, skipped


def sort_key(path: Path) -> list[tuple[str, bytes]]:
    """By code point, whatever the locale, the separator, or how the system stores accents."""
    names = [os.fsencode(part) for part in path.parts]
    return [(unicodedata.normalize("NFC", raw.decode("utf-8", "replace")), raw) for raw in names]


def fingerprint(source: Source, suffix_of: Callable[[Path], str]) -> str:
    """A hash of the content, remembered for as long as no file's size or times change.

    `suffix_of` gives the part of a file's name that changes how it is read.
    """
    suffixes = [suffix_of(file) for file in source.files]
    stats = [file.stat() for file in source.files]
    listing = [
        (str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        for file, stat in zip(source.files, stats, strict=True)
    ]
    memo = cache.entry("fingerprints", cache.key(listing, suffixes))
    if memo.exists() and len(remembered := memo.read_text(errors="replace")) == 32:
        return remembered
    settled = all(time.time_ns() - stat.st_ctime_ns > SETTLED_NS for stat in stats)
    contents = []
    with progress("Checking", sum(stat.st_size for stat in stats)) as bar:
        for file, stat, suffix in zip(source.files, stats, suffixes, strict=True):
            contents.append((cache.file_sha256(file), suffix))
            bar.update(stat.st_size)
    digest = cache.key(contents)
    if settled:
        with suppress(OSError):  # a cache that is full or read-only may still hold the tokens
            write_text(memo, digest)
    return digest
