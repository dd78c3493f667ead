"""Copies of the code that runs were trained with, on the machine that trained them.

Source may hold keys, so none goes into a run, which people share and upload. A run only names its
copies: the folders `core_DIGEST` and `own_DIGEST` in `code_root()`.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_data_dir

from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.own_code import Sources, core_code, own_sources
from steadygpt.runs.record import read_record
from steadygpt.support import display
from steadygpt.support.files import atomic_write

KEPT_CODE = "kept_code"  # in a checkpoint and in run.json: the `core` and `own` copies' names
OTHER_LOGITS = "it gives other logits than were recorded"
OTHER_WEIGHTS = "it has other weights"
_COPY_NAME = re.compile(r"(core|own)_[0-9a-f]{12}")

log = logging.getLogger(__name__)


def code_root() -> Path:
    """Return the folder of the copies. It is not in the cache, since they cannot be made again."""
    stated = os.environ.get("STEADYGPT_CODE")
    root = Path(stated) if stated else Path(user_data_dir("steadygpt"), "code")
    return root.expanduser()


def core_name(digest: str) -> str:
    return f"core_{digest[:12]}"


class LaunchCode:
    """The code behind these objects, read as a launch begins, since it may be edited later."""

    def __init__(self, objects: Iterable[object]) -> None:
        core_digest, core = core_code()
        own = own_sources(objects)
        self.names = {"core": core_name(core_digest), "own": _own_name(own) if own else None}
        self._sources = {"core": core, "own": own}

    def keep(self) -> None:
        """Write the copies that this machine lacks. A run goes on without them if it must."""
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
    listed = sorted((place.as_posix(), source) for place, source in sources.items())
    return f"own_{hashlib.sha256(repr(listed).encode()).hexdigest()[:12]}"


def _write_copy(folder: Path, sources: Sources) -> None:
    """Write each file that is missing, or that someone has edited in the copy."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for place, source in sources.items():
        file = folder / place
        if file.is_file() and file.read_bytes() == source:
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as copy:
            copy.write(source)
        file.chmod(0o600)


# Telling where a copy is


def copy_names(stored: Mapping[str, Any]) -> dict[str, str]:
    """Return the copies that a record, or a checkpoint's extras, name, by `core` and `own`.

    A run may come from anyone, so a name that could lead out of `code_root()` is left out.
    """
    names = stored.get(KEPT_CODE)
    if not isinstance(names, dict):
        return {}
    return {kind: name for kind, name in names.items() if _COPY_NAME.fullmatch(str(name))}


def place_of(name: str, run: RunFolder | None) -> str:
    """Say where the copy of that name is, as in "It is in ..."."""
    folders = [code_root(), run.code] if run else [code_root()]
    for folder in folders:
        if _COPY_NAME.fullmatch(name) and (folder / name).is_dir():
            return display.quoted(display.short(folder / name))
    return f"{display.printable(name)}, in the code folder of the machine that trained it"


def how_to_restore(stored: Mapping[str, Any], run: RunFolder | None = None) -> str:
    """Say how to use the code that a record, or a checkpoint's extras, were trained with."""
    names = copy_names(stored)
    if not names and run and run.code.is_dir():
        copy = display.quoted(display.short(run.code))
        return (
            f"If you trust the run's copy of that code, set PYTHONPATH={copy} for its classes. "
            "For its core, copy the files of a core_* there into src/steadygpt of a clean clone."
        )
    if not names:
        return "No copy of that code is recorded."
    if not all((code_root() / name).is_dir() for name in names.values()):
        return (
            f"The machine that trained it keeps that code as {' and '.join(names.values())}, in "
            f"the folder that `steadygpt cache` shows there. Copy that to {code_root()}."
        )
    lines = []
    if "own" in names:
        lines.append(f"For your classes as they were, set PYTHONPATH={place_of(names['own'], run)}")
    if "core" in names:
        core = place_of(names["core"], run)
        lines.append(f"For its core, copy the files of {core} into src/steadygpt of a clean clone.")
    return "\n".join(lines)


def another_model(
    name: str,
    stored: Mapping[str, Any],
    checkpoint: Path | None = None,
    sign: str = OTHER_LOGITS,
) -> UserError:
    """Return the refusal of a network that is not that of a checkpoint with the extras `stored`."""
    run = RunFolder.holding(checkpoint) if checkpoint else None
    return UserError(
        f"The network here is not the one of {name}: {sign}. "
        "Its class or steadygpt's source has been edited, here or where it was trained, or it "
        "draws a buffer at random and does not save it. Use the code that it was trained with.\n"
        f"{how_to_restore(stored, run)}\n"
        "To train a changed GPT from those weights, give fit --model.init_from, and name its "
        "class with --model.network (steadygpt.GPT for the built-in one)."
    )


# A run that goes on under another core


def earlier_cores(record: dict[str, Any]) -> list[str] | None:
    """Name the other cores that have trained a run which this core now goes on with."""
    names = set(record.get("earlier_cores") or ())
    if latest := record.get("hashes", {}).get("core"):
        names.add(core_name(latest))
    names.discard(core_name(core_code()[0]))
    return sorted(names) or None


def core_edit(run: RunFolder) -> str | None:
    """Return a notice if the run has last trained with another core."""
    before = read_record(run).get("hashes", {}).get("core")
    if before in (None, core_code()[0]):
        return None
    return (
        "The core's source has changed since this run last trained, and any further steps use "
        f"the new one. The earlier is in {place_of(core_name(before), run)}."
    )
