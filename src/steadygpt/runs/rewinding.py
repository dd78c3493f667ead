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


def make_last_checkpoint(run: RunFolder, resumed: Checkpoint) -> None:
    """Copy `resumed` to the run's `last.ckpt`, and delete any files that its save left behind.

    `resumed` is another file than `last.ckpt` in two cases: the user has gone back to an earlier
    checkpoint, or the run was killed in the middle of a save. Only the kill leaves files behind.
    """
    if resumed.path.absolute() == run.last.absolute():
        return
    displaced_names = _displaced_since_last(run, resumed)
    for path in run.top_k():
        if path.name in displaced_names:
            path.unlink()
    atomic_copy(resumed.path, run.last)


def _displaced_since_last(run: RunFolder, resumed: Checkpoint) -> set[str]:
    """Name the files that left the best k after `last.ckpt` was saved, up to `resumed`'s save.

    A save ends by writing `last.ckpt`, so after a kill in mid-save `last.ckpt` is missing or older
    than `resumed`. In a remote run it may be several saves older, since uploads skip saves.
    """
    displaced_by_resumed = set(resumed.extras.get("retired", ()))
    if not run.last.exists():
        return displaced_by_resumed
    try:
        last = read_without_advice(run.last, verify=False)
    except UserError:  # `last.ckpt` is unreadable, so its step is unknown
        return set()
    if last.step >= resumed.step:  # no kill: the user has gone back to an earlier checkpoint
        return set()
    return displaced_by_resumed | (set(last.top_k) - set(resumed.top_k))


def bring_top_k(run: RunFolder, resumed: Checkpoint) -> None:
    """Copy into a new run the top-k files that `resumed` lists and that lie beside it.

    A checkpoint that was copied out of its run goes on in a new folder, and would otherwise lose
    its best files.
    """
    for name in resumed.top_k:
        step = step_in_name(Path(name))
        # `resumed` may itself be one of the top-k files, though the user has renamed it.
        source = resumed.path if step == resumed.step else resumed.path.with_name(name)
        if step is None or not source.is_file():  # not a top-k file's name, or no such file
            continue
        with suppress(UserError):  # reading a damaged file raises, and that file is not copied
            shard_folder = read_without_advice(source, verify=False).shard_folder
            if shard_folder:  # some of its tensors lie outside the file, and must come along
                target = run.checkpoints / SHARDS / shard_folder.name
                shutil.copytree(shard_folder, target, copy_function=link_or_copy)
            atomic_copy(source, run.checkpoints / name)


def _step_of(path: Path) -> int:
    return read_without_advice(path, verify=False).step
