"""Bringing a run's checkpoint files into line with the one that it is resumed from.

A top-k file is one of the run's best checkpoints, with its step in its name. `good.ckpt` is the
checkpoint that a diverged run can go back to.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint, read_without_advice
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import SHARDS, step_in_name
from steadygpt.support.files import atomic_copy, link_or_copy


def later_files(run: RunFolder, resumed: Checkpoint) -> list[Path]:
    """List the checkpoints that training on from `resumed` would overwrite or prune."""
    later = [path for path in run.top_k() if (step_in_name(path) or 0) > resumed.step]
    for path in (run.last, run.good):
        if not path.exists() or path.samefile(resumed.path):
            continue
        try:
            if _step_of(path) > resumed.step:
                later.append(path)
        except UserError:  # damaged, but the user may want to look at it
            later.append(path)
    return later


def finish_interrupted_save(run: RunFolder, resumed: Checkpoint) -> None:
    """Make `resumed` the run's `last.ckpt`, and do any pruning that a kill has cut off.

    A save writes the top-k file, removes those that it displaces, and then writes `last.ckpt`.
    """
    if resumed.path.absolute() == run.last.absolute():
        return
    with suppress(UserError):  # a damaged last.ckpt does not show that the save was cut off
        was_cut_off = not run.last.exists() or _step_of(run.last) < resumed.step
        if was_cut_off:
            for path in run.top_k():  # "retired" lists the files that this save displaced
                if path.name in resumed.extras.get("retired", ()):
                    path.unlink()
    atomic_copy(resumed.path, run.last)


def bring_top_k(run: RunFolder, resumed: Checkpoint) -> None:
    """Copy into a new run the top-k files that `resumed` lists and that lie beside it.

    A checkpoint that was copied out of its run goes on in a new folder, and would otherwise lose
    its best files.
    """
    for name in resumed.top_k:
        step = step_in_name(Path(name))
        # The checkpoint may itself be on its list, under another name.
        source = resumed.path if step == resumed.step else resumed.path.with_name(name)
        if step is None or not source.is_file():
            continue
        with suppress(UserError):  # a damaged one stays behind
            shard_folder = read_without_advice(source, verify=False).shard_folder
            if shard_folder:
                target = run.checkpoints / SHARDS / shard_folder.name
                shutil.copytree(shard_folder, target, copy_function=link_or_copy)
            atomic_copy(source, run.checkpoints / name)


def _step_of(path: Path) -> int:
    return read_without_advice(path, verify=False).step
