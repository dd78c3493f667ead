"""Telling the user where the code is that a run was trained with, and how to use it again.

The machine that trains a run keeps two copies of source, each in a folder named by its hash. `core`
is steadygpt's files that users may edit in place, and `own` is the user's own files. The run's
record (`run.json`) and its checkpoints' extras (our entries in them) name those folders.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.kept_code import KEPT_CODE, code_root, core_name
from steadygpt.runs.own_code import core_code
from steadygpt.runs.record import read_record
from steadygpt.support import display

# How a network shows that it is not the one of a checkpoint.
OTHER_LOGITS = "it gives other logits than were recorded"
OTHER_WEIGHTS = "it has other weights"
_COPY_NAME = re.compile(r"(core|own)_[0-9a-f]{12}")  # like core_3f9a0c12be47


def copy_names(stored: Mapping[str, Any]) -> dict[str, str]:
    """Read the folder names of a run's source snapshots from `run.json` or a checkpoint's extras.

    The keys are "core" (steadygpt's editable files) and "own" (the user's), if recorded. A run may
    come from anyone, so a name that could lead out of `code_root()` is left out.
    """
    names = stored.get(KEPT_CODE)
    if not isinstance(names, dict):
        return {}
    return {kind: name for kind, name in names.items() if _COPY_NAME.fullmatch(str(name))}


def place_of(name: str, run: RunFolder | None) -> str:
    """Say where a kept copy of source code lies, for a message. `name` is like core_3f9a0c12be47.

    The result is the copy's path, or, if the copy is not on this machine, a phrase that says so.
    """
    folders = [code_root()]
    if run:
        folders.append(run.code)  # where an earlier release kept its copies
    for folder in folders:
        if _COPY_NAME.fullmatch(name) and (folder / name).is_dir():
            return display.quoted(display.short(folder / name))
    return f"{display.printable(name)}, in the code folder of the machine that trained it"


def how_to_restore(stored: Mapping[str, Any], run: RunFolder | None = None) -> str:
    """Say how to use again the code that a run was trained with, for the end of a refusal.

    `stored` is `run.json` or a checkpoint's extras. It names up to two source snapshots: "core" of
    steadygpt's editable files, and "own" of the user's.
    """
    names = copy_names(stored)
    if not names and run and run.code.is_dir():  # an earlier release copied it into the run
        copy = display.quoted(display.short(run.code))
        return (
            f"If you trust the run's copy of that code, set PYTHONPATH={copy} for its classes. "
            "For its core, copy the files of a core_* there into src/steadygpt of a clean clone."
        )
    if not names:
        return "No copy of that code is recorded."
    is_on_this_machine = all((code_root() / name).is_dir() for name in names.values())
    if not is_on_this_machine:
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
    """Return the refusal of a network that differs from the one that a checkpoint was saved from.

    `name` is what the message calls the checkpoint, and `stored` is the checkpoint's extras. `sign`
    says how the difference showed.
    """
    run = RunFolder.holding(checkpoint) if checkpoint else None
    return UserError(
        f"The network here is not the one of {name}: {sign}. "
        "Its class or steadygpt's source has been edited, here or where it was trained, or it "
        "draws a buffer at random and does not save it. Use the code that it was trained with.\n"
        f"{how_to_restore(stored, run)}\n"
        "To train a changed GPT from those weights, give fit --model.init_from, and name its "
        "class with --model.network (steadygpt.GPT for the built-in one)."
    )


def core_edit(run: RunFolder) -> str | None:
    """Return a notice if steadygpt's editable files have changed since the run last trained."""
    recorded_digest = read_record(run).get("hashes", {}).get("core")
    current_digest, _ = core_code()
    if recorded_digest in (None, current_digest):
        return None
    return (
        "The core's source has changed since this run last trained, and any further steps use "
        f"the new one. The earlier is in {place_of(core_name(recorded_digest), run)}."
    )
