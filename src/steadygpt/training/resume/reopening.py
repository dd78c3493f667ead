"""Opening the folder of a run that `fit` resumes, or finding that the run has ended."""

import logging
import math
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from steadygpt import seams
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.finding import parent_of
from steadygpt.runs.finding_code import core_edit
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import RunResult
from steadygpt.seams.callbacks import SeesEndedRun
from steadygpt.support import display
from steadygpt.training import opening
from steadygpt.training.callbacks import require
from steadygpt.training.checkpoints.saving import require_room
from steadygpt.training.failures import explaining_failures
from steadygpt.training.logs.recorder import facts_of, recorded_by_callbacks
from steadygpt.training.resume import resuming
from steadygpt.training.resume.steps import Steps
from steadygpt.training.scores.source_scores import by_source
from steadygpt.training.state import state_of
from steadygpt.training.stopping import ResumableEarlyStopping
from steadygpt.training.text.on_disk import text_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run

log = logging.getLogger(__name__)


def reopen_folder(run: "Run", checkpoint: Checkpoint, held: ExitStack) -> RunFolder | None:
    """Lock the checkpoint's run folder, and set aside what is later than the checkpoint.

    A checkpoint that lies in no run gets a new folder. `held` keeps the lock until the command
    ends. Returns None if nothing is left to train.
    """
    folder = RunFolder.holding(checkpoint.path)  # None for a checkpoint copied out of its run
    if folder:
        opening.lock(run, folder, held)
        _warn_of_surprises(run, folder)
    if _report_if_ended(run, checkpoint, folder):
        return None

    is_new = folder is None
    if folder is None:
        folder = opening.new_folder(run, held)
    elif run.checkpoints_kept:  # check the disk's room, as `new_folder` does for a new run
        reusable_bytes = resuming.reusable_bytes(folder, checkpoint)
        count = opening.full_checkpoints(run)
        require_room(folder.path, opening.checkpoint_bytes(run), count, reusable_bytes)
    with explaining_failures(folder):
        resuming.rewind(folder, checkpoint, is_new)
    return folder


def plan_branch(trainer: Trainer, parent: Checkpoint) -> None:
    """Check that a new run can go on from another run's checkpoint, and record that origin."""
    resuming.check_branch(parent, state_of(trainer).length.steps)
    require(trainer, Steps).branch_of = parent_of(parent)


def _warn_of_surprises(run: "Run", folder: RunFolder) -> None:
    """Warn of edits to our source since the run last trained, or an ignored `default_root_dir`."""
    notice = core_edit(folder)
    if notice:
        log.warning(notice)
    is_root_stated = run.settings["trainer"]["default_root_dir"]
    if is_root_stated and not folder.path.resolve().is_relative_to(run.root.resolve()):
        log.warning(
            "A run resumes in its own folder, so trainer.default_root_dir has no effect. "
            "To go on in a new run in %s, add --branch.",
            display.short(run.root),
        )


def _report_if_ended(run: "Run", checkpoint: Checkpoint, folder: RunFolder | None) -> bool:
    """If the run has nothing left to train, tell the user, set `run.result` and return True."""
    early_stopping = run.callback(ResumableEarlyStopping)
    patience = early_stopping.patience if early_stopping else math.inf
    rebuild_facts = partial(_facts_from_checkpoint, run, checkpoint)  # if `run.json` is lost
    steps = run.state.length.steps
    ending = resuming.conclude_if_ended(checkpoint, folder, steps, patience, rebuild_facts)
    if not ending:
        return False

    # List the changed settings, and any new `--name`, that have had no effect.
    for change in run.start.changes:
        print(display.printable(f"Not applied, since nothing was trained: {change}"))
    stored_name = checkpoint.extras.get("request", {}).get("name")
    if run.start.request.get("name") != stored_name:
        print("Not applied, since nothing was trained: --name")
    # An add-on may still have work to do after training, if the settings are the run's own.
    if folder and not run.start.changes:
        for addon in seams.addons_with(SeesEndedRun):
            addon.on_found_ended(run, folder, ending["step"])
    run.result = RunResult.of(folder.path if folder else None, ending)
    return True


def _facts_from_checkpoint(run: "Run", checkpoint: Checkpoint) -> dict[str, Any]:
    """Collect the facts for `run.json` again, for a run that has ended and has lost that file."""
    stored = checkpoint.extras
    facts = facts_of(run.trainer, run.module, run.settings)
    facts["hashes"]["initial_weights"] = stored.get("initial_weights_sha256")
    facts["parent"] = stored.get("parent")
    facts["events"] = recorded_by_callbacks(run.trainer)["events"]
    text = text_of(run.trainer)
    if text:
        facts["val_by_source"] = by_source(text.card, stored["best"])
    return facts | run.state.sizes_until(checkpoint.step)
