"""Copies of the code that runs were trained with, on the machine that trained them.

Source may hold API keys, so none goes into a run, which people share and upload. A run only names
its copies: the folders `core_DIGEST` and `own_DIGEST` in `code_root()`.
"""

import hashlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from platformdirs import user_data_dir

from steadygpt.runs.own_code import Sources, core_code, own_sources
from steadygpt.support.files import atomic_write

KEPT_CODE = "kept_code"  # in a checkpoint and in run.json: the `core` and `own` copies' names

log = logging.getLogger(__name__)


def code_root() -> Path:
    """Return the folder of runs' source snapshots. They cannot be rebuilt, so it is no cache."""
    stated = os.environ.get("STEADYGPT_CODE")
    root = Path(stated) if stated else Path(user_data_dir("steadygpt"), "code")
    return root.expanduser()


def core_name(digest: str) -> str:
    """Name the copy of the core that has this SHA-256."""
    return f"core_{digest[:12]}"


class LaunchCode:
    """A snapshot of the source code, taken when a run starts or resumes.

    The files are read at once, since they may be edited while the run trains.
    """

    def __init__(self, objects: Iterable[object]) -> None:
        """Read steadygpt's editable files ("core"), and the user's code of `objects` ("own")."""
        core_digest, core = core_code()
        own = own_sources(objects)
        self.names = {"core": core_name(core_digest), "own": _own_name(own) if own else None}
        self._sources = {"core": core, "own": own}

    def keep(self) -> None:
        """Write the copies that this machine lacks. If that fails, only warn."""
        root = code_root()
        try:
            for kind, name in self.names.items():
                if name:
                    _write_copy(root / name, self._sources[kind])
        except OSError as error:
            log.warning(
                "No copy of this run's code is kept, since %s cannot be written (%s). "
                "To keep one, set STEADYGPT_CODE to a folder that can.",
                root,
                error.strerror,
            )


def _own_name(sources: Sources) -> str:
    """Name the copy of the user's files by a hash of their paths and contents."""
    listed = sorted((place.as_posix(), source) for place, source in sources.items())
    return f"own_{hashlib.sha256(repr(listed).encode()).hexdigest()[:12]}"


def _write_copy(folder: Path, sources: Sources) -> None:
    """Write the source files into `folder`, skipping any that are there with the same contents."""
    # Only the user may read it, since source may hold API keys.
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for relative_path, source in sources.items():
        file = folder / relative_path
        if file.is_file() and file.read_bytes() == source:
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as copy:
            copy.write(source)
        file.chmod(0o600)


def earlier_cores(record: dict[str, Any]) -> list[str] | None:
    """List the other versions of the core that trained a run, by its `run.json`. None if none.

    Comparing runs then shows that this one's code changed midway.
    """
    names = set(record.get("earlier_cores") or ())
    recorded_digest = record.get("hashes", {}).get("core")
    if recorded_digest:
        names.add(core_name(recorded_digest))
    current_digest, _ = core_code()
    names.discard(core_name(current_digest))
    return sorted(names) or None
