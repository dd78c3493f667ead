"""The file of `--journal`, by which a long suite goes on after an interruption."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.processes import Figures


def remembered(journal: Path | None, key: list, measure: Callable[[], Figures]) -> Figures:
    """Return the figures that the journal has for `key`, or else measure them and add them.

    The key must name all that the figures depend on, but for the machine. Without a journal,
    everything is measured.
    """
    if journal is None:
        return measure()
    journal.touch()
    for line in journal.read_text("utf-8").splitlines():
        entry = json.loads(line)
        if entry["key"] == key:
            return entry["figures"] | {"from_journal": True}
    figures = measure()
    with journal.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"key": key, "figures": figures}) + "\n")
    return figures


@functools.cache
def fingerprint(path: Path) -> str:
    """Hash a file, or a folder's Python files, so that a key changes when they do."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:12]
