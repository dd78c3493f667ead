"""The files of a folder, as the releases up to 0.3 listed them: also those that git ignores."""

import functools
from pathlib import Path

from steadygpt.data.reading.by_products import is_our_output
from steadygpt.data.reading.sources import BROKEN_LINK, Source, sort_key
from steadygpt.errors import UserError


def collect(name: str, paths: list[Path], named: Path, skips_runs: bool = True) -> Source:
    """Walk these paths, and return their files as the source `name`, without hidden files.

    Args:
        name: The source's name in messages.
        paths: The files and folders to begin with.
        named: The folder that the user named, in which `paths` lie.
        skips_runs: Leave out the folders below it that we wrote, like those of runs.
    """
    files: set[Path] = set()
    hidden: set[Path] = set()
    visited_folders: set[Path] = set()  # since links may form a circle
    broken_links: list[Path] = []

    @functools.cache
    def is_in_our_output(folder: Path) -> bool:
        """Tell whether we wrote this folder, or any between it and the one that the user named."""
        is_filesystem_root = folder == folder.parent
        if folder == named or is_filesystem_root:
            return False
        return is_our_output(folder) or is_in_our_output(folder.parent)

    # The stack is in reverse order, so that the first name is taken first.
    pending = sorted(paths, key=sort_key, reverse=True)
    while pending:
        path = pending.pop()
        if skips_runs and is_in_our_output(path if path.is_dir() else path.parent):
            continue
        if path.is_file():
            files.add(path)
        elif not path.exists():
            broken_links.append(path)
        elif path.is_dir() and path.resolve() not in visited_folders:
            visited_folders.add(path.resolve())
            for child in sorted(path.iterdir(), key=sort_key, reverse=True):
                if child.name.startswith("."):
                    hidden.add(child)
                else:
                    pending.append(child)

    if not files:
        others = "broken links" if broken_links else "hidden ones and runs"
        raise UserError(f"{name} holds no files, other than {others}. Check data.path.")
    # For the user: how many entries were left out for each reason, and which links are broken.
    counts = {"hidden": len(hidden), "a broken link": len(broken_links)}
    left_out = {reason: count for reason, count in counts.items() if count}
    sorted_files = tuple(sorted(files, key=sort_key))
    noted = {BROKEN_LINK: broken_links}
    return Source(name, sorted_files, left_out, is_collection=True, noted=noted)
