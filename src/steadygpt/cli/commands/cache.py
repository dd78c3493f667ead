"""`cache`: see what the cache holds, or empty it."""

import logging
import os
import shutil
from json import dumps
from pathlib import Path

from filelock import Timeout

from steadygpt.data.cache import entry
from steadygpt.runs.kept_code import code_root
from steadygpt.support import display, locks
from steadygpt.support.files import (
    REMOTE,
    REMOTE_FOR_READING,
    UNPACKED,
    UNSENT,
    cache_root,
    cache_section,
)

SECTIONS = (
    "tokens",
    "tokenizers",
    "downloads",
    "fingerprints",
    UNPACKED,
    REMOTE,
    REMOTE_FOR_READING,
)

log = logging.getLogger(__name__)


def cache(*, clear: bool = False, json: bool = False) -> None:
    """Show the size of the cache of tokens and downloads, or clear it.

    Example: steadygpt cache --clear

    Args:
        clear: Remove it all. Runs and their code are not touched, and rebuild what they need.
        json: Print one JSON object.
    """
    bytes_before = sum(_section_sizes().values())
    if clear:
        clear_cache()
    sizes = _section_sizes()
    total_bytes = sum(sizes.values())
    if json:
        folders = {"path": str(cache_root()), "code_path": str(code_root())}
        print(dumps(folders | {"bytes": total_bytes, "sections": sizes}))
    elif clear:
        print(f"Removed {display.size(bytes_before - total_bytes)} from {cache_root()}.")
    else:
        print(f"{cache_root()}: {display.size(total_bytes)}")
        for section, size_bytes in sizes.items():
            if size_bytes:
                print(f"  {section:<14}{display.size(size_bytes):>10}")
        print(f"The code of this machine's runs is kept apart, in {code_root()}")


def _section_sizes() -> dict[str, int]:
    """Add up the bytes of the files in each section of the cache."""
    sizes = {}
    for section in (*SECTIONS, "scratch"):
        paths = cache_section(section).rglob("*")
        sizes[section] = sum(path.stat().st_size for path in paths if path.is_file())
    return sizes


def clear_cache() -> None:
    """Remove what steadygpt put in the cache's folder, other than work in progress."""
    # A run in a bucket is written to a local copy first. While that has the marker file `UNSENT`,
    # it may hold checkpoints that exist nowhere else.
    unsent_runs = [
        Path(folder) for folder, _, names in os.walk(cache_section(REMOTE)) if UNSENT in names
    ]
    for section in SECTIONS:
        _remove_all_but(cache_section(section), unsent_runs)
    for run in unsent_runs:
        log.info("Left %s, a run that is being written or has not been uploaded.", run)

    # A scratch folder is in use for as long as the lock of the same name is held.
    for scratch in cache_section("scratch").glob("*"):
        try:
            lock = locks.acquire(entry("locks", scratch.name), timeout=0)
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
        except Timeout:
            log.info("Left %s, which another process is writing.", scratch)


def _remove_all_but(path: Path, spared: list[Path]) -> None:
    """Remove a file or a folder tree, except for the `spared` folders and their parent folders."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if path in spared:
        return
    contains_spared = any(folder.is_relative_to(path) for folder in spared)
    if not contains_spared:
        shutil.rmtree(path, ignore_errors=True)
    else:
        for child in path.iterdir():
            _remove_all_but(child, spared)
