"""The files of a folder, as the releases up to 0.3 listed them: whatever git ignores."""

import functools
from pathlib import Path

from steadygpt.data.reading.sources import BROKEN_LINK, Source, is_our_output, sort_key
from steadygpt.errors import UserError


def collect(name: str, paths: list[Path], named: Path, skips_runs: bool = True) -> Source:
    """`named` is the folder that the user named, in which `paths` lie."""
    found: set[Path] = set()
    hidden: set[Path] = set()
    visited: set[Path] = set()
    broken: list[Path] = []

    @functools.cache
    def is_ours(folder: Path) -> bool:
        is_inside = folder not in (named, folder.parent)
        return is_inside and (is_our_output(folder) or is_ours(folder.parent))

    pending = sorted(paths, key=sort_key, reverse=True)
    while pending:
        path = pending.pop()
        if skips_runs and is_ours(path if path.is_dir() else path.parent):
            continue
        if path.is_file():
            found.add(path)
        elif not path.exists():
            broken.append(path)
        elif path.is_dir() and path.resolve() not in visited:  # links may form a circle
            visited.add(path.resolve())
            for child in sorted(path.iterdir(), key=sort_key, reverse=True):
                if child.name.startswith("."):
                    hidden.add(child)
                else:
                    pending.append(child)
    if not found:
        others = "broken links" if broken else "hidden ones and runs"
        raise UserError(f"{name} holds no files, other than {others}. Check data.path.")
    left_out = {why: len(of) for why, of in (("hidden", hidden), ("a broken link", broken)) if of}
    return Source(name, tuple(sorted(found, key=sort_key)), left_out, True, {BROKEN_LINK: broken})
