"""Finding the checkpoint that a command starts from."""

import os
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint, read_best, read_checkpoint, read_latest
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import LAST
from steadygpt.runs.locating import fetched, pulled
from steadygpt.runs.names import OF_THE_NEWEST, did_you_mean, run_called
from steadygpt.runs.pruning import with_final_limits
from steadygpt.support import display
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place


def find_checkpoint(ckpt_path: str, root: Path, *, latest: bool, writes: bool) -> Checkpoint:
    """Read the checkpoint that `--ckpt_path` means: a file, a run, `last` or `best`.

    A run stands for its latest checkpoint if `latest` is true, and else for its best. `writes` says
    that the command will train on in that run's folder.
    """
    if ckpt_path in OF_THE_NEWEST:  # `last` or `best`, which both mean the newest run
        if not RunFolder.newest(root):
            raise UserError(
                f"--ckpt_path {ckpt_path} found no run with a checkpoint in "
                f"{display.short(root / LOGS)}. Name a file, set --trainer.default_root_dir, or "
                "use --auto_resume to start a run if there is none."
            )
        latest = ckpt_path == "last"
    path = _local_path(ckpt_path, root, latest=latest, writes=writes)
    # A path to `last.ckpt` stands for its run, since a killed save may have left a newer file.
    is_last_of_run = path.name == LAST and path.exists()
    run = RunFolder.holding(path) if is_last_of_run else RunFolder(path)
    # `run` is None or has no checkpoints if the path is just a file. That is then read as it is.
    if latest and run and (run.last.exists() or run.top_k()):
        # If pruning has deleted `last.ckpt`, an older file gets the run's final `max_steps` etc.
        return with_final_limits(read_latest(run))
    return read_best(path) if path.is_dir() else read_checkpoint(path)


def _local_path(ckpt_path: str, root: Path, *, latest: bool, writes: bool) -> Path:
    """Return where that run or file lies on this machine, once any remote one has been fetched.

    `writes` says that the command will train on in the run's folder. `latest` says that it wants
    the run's latest checkpoint, and not its best.
    """
    named_run = run_called(ckpt_path, root)
    place = named_run.path if named_run else ckpt_path
    if writes:
        path = pulled(place)  # the whole run, since training goes on in its folder
    elif latest:
        path = fetched(place, checkpoints="all")  # in case the last checkpoint is damaged
    else:
        path = fetched(place, checkpoints="one")
    if not os.path.exists(path):
        hint = did_you_mean(ckpt_path, root)
        if hint:  # with no hint to add, the caller's attempt to read the path raises the error
            raise UserError(f"There is no checkpoint at {Place(ckpt_path)}. {hint.rstrip()}")
    return path


def parent_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what a branch, a new run from this checkpoint, records of where it began."""
    run = RunFolder.holding(checkpoint.path)
    return {
        "run": full_name(run.path) if run else None,
        "checkpoint": full_name(checkpoint.path),
        "step": checkpoint.step,
    }


def full_name(path: Path) -> str:
    """Return the absolute path, or the URL of which the path is a local copy.

    A branch records its parent by this name, which does not depend on the current folder.
    """
    return str(Place.of(path.absolute()))
