"""Resuming in a run's folder: finding that it has ended, rewinding it, and branching from it.

The record is the run's `run.json`. A branch is a new run that goes on from another run's
checkpoint. A pruned run has ended and has had its `last.ckpt` removed, so its checkpoints may be
older than its end.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.errors import Interrupted, UserError
from steadygpt.runs.checkpoint import Checkpoint, read_checkpoint
from steadygpt.runs.checkpoint_file import EARLY_STOPPING_STATE, OUR_KEY, TOP_K_STATE
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.pruning import pruned_ending
from steadygpt.runs.record import Status, progress_of, read_record, write_record
from steadygpt.runs.rewinding import bring_top_k, later_files, make_last_checkpoint
from steadygpt.runs.setting_aside import set_aside
from steadygpt.support import display
from steadygpt.support.terminal import lossy_output
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed, loop
from steadygpt.training.resume.taking_up import require_optimizer
from steadygpt.training.state import state_of

log = logging.getLogger(__name__)


def conclude_if_ended(
    checkpoint: Checkpoint,
    folder: RunFolder | None,
    steps: int,
    patience: float,
    rebuild_facts: Callable[[], dict[str, Any]],
) -> dict[str, Any] | None:
    """If a resumed run has ended already, print why, and repair what a kill left out of date.

    Return the entries of `run.json` on its progress, or None if it has steps left to train.

    Args:
        steps: The run's length, as it is planned now.
        patience: The patience of early stopping, as it is set now.
        rebuild_facts: Makes the rest of `run.json`, in case that has been lost.
    """
    record = read_record(folder) if folder else {}
    if folder and _is_replaced(checkpoint):
        raise UserError("Another process wrote this run just now. Run the command again.")

    # How far the run came, and for how many validations it had waited for a new best.
    step = checkpoint.step
    stale_validations = checkpoint.callback_state(EARLY_STOPPING_STATE).get("wait_count", 0)
    # If the run has ended and its last.ckpt has been pruned, only the record knows how far it came.
    if folder and pruned_ending(checkpoint):
        step = record["step"]
        if record["status"] == "early_stopped":  # so it had waited for its whole patience
            stale_validations = (
                record["config"].get("early_stopping", {}).get("patience") or stale_validations
            )

    status: Status
    if step >= steps:
        status = "finished"
        reason = f"This run has already finished, at step {step:,}."
        remedy = "raise trainer.max_steps or trainer.max_epochs"
    elif stale_validations >= patience:
        status = "early_stopped"
        reason = (
            f"This run stopped early at step {step:,}, "
            f"after {stale_validations} validations with no new best."
        )
        remedy = f"set --early_stopping.patience above {stale_validations}"
    else:
        require_optimizer(checkpoint)
        if step > checkpoint.step:
            log.info("Its last checkpoint was pruned, so it goes on from step %d.", checkpoint.step)
        return None

    best_file = checkpoint.top_k[0] if checkpoint.top_k else None  # the list has the best first
    ending = progress_of(status, step, steps, checkpoint.extras["best"], best_file)
    # Finish what a kill has left undone, unless the folder has newer checkpoints than this one.
    if folder and _lacks_ending(record, steps) and not later_files(folder, checkpoint):
        make_last_checkpoint(folder, checkpoint)
        if not record:
            log.info("Wrote %s again, from the checkpoint.", display.short(folder.record))
        write_record(folder, (record or rebuild_facts()) | ending)
    print(f"{reason} To train on, {remedy}.")
    return ending


def _lacks_ending(record: dict[str, Any], planned_steps: int) -> bool:
    """Tell whether `run.json` must be rewritten to say that the run has ended.

    Either the file is lost, or the run was killed after its last save and before updating the file.
    """
    if not record:
        return True
    is_unfinished = record.get("status") in ("running", "failed")
    # A run that was planned for another length was stopped on its way, and did not end here.
    return is_unfinished and record["planned_steps"] == planned_steps


def _is_replaced(checkpoint: Checkpoint) -> bool:
    """Tell whether the checkpoint's file has been overwritten since it was read.

    The file is read before the run's folder is locked. In between, another process may have saved
    a newer checkpoint, or another run may have taken the folder's path.
    """
    on_disk = read_checkpoint(checkpoint.path, verify=False)
    # The probe is a few of the network's logits, so it tells one set of weights from another.
    has_other_weights = on_disk.extras.get("probe") != checkpoint.extras.get("probe")
    return on_disk.step != checkpoint.step or has_other_weights


def reusable_bytes(folder: RunFolder, checkpoint: Checkpoint) -> int:
    """Add up the sizes of the run's files that new checkpoints will replace.

    The check of the disk's room counts these as free. Later checkpoints are set aside and stay on
    the disk, so they do not count.
    """
    files = {folder.last, *folder.top_k()} - set(later_files(folder, checkpoint))
    return sum(file.stat().st_size for file in files if file.exists())


def rewind(folder: RunFolder, checkpoint: Checkpoint, is_new: bool) -> None:
    """Make a folder's checkpoints what they were when `checkpoint` was saved.

    Later checkpoints are set aside. `is_new` says that the folder was just made for a checkpoint
    from elsewhere. The best checkpoints from that other place are then copied into the folder.
    """
    if is_new:
        log.info("The checkpoint is in no run folder, so the run goes on in a new one.")
        bring_top_k(folder, checkpoint)
        return
    later = later_files(folder, checkpoint)
    if later:
        new_place = display.short(set_aside(folder, later))
        log.info("Moved %s to %s.", display.counted(len(later), "later checkpoint"), new_place)
    make_last_checkpoint(folder, checkpoint)


def check_branch(parent: Checkpoint, steps: int) -> None:
    """Refuse a new run from `parent` if that has no optimizer state, or leaves no step to train."""
    require_optimizer(parent)
    if parent.step >= steps:
        raise UserError(
            f"The branch would end at step {steps:,}, and its checkpoint is from step "
            f"{parent.step:,}. Raise trainer.max_steps or trainer.max_epochs."
        )


def start_branch(checkpoint: dict[str, Any], parent: dict[str, Any]) -> None:
    """Clear the best scores and the early-stopping count from a checkpoint that a branch loads.

    A branch is a new run, so it ranks only its own validations. `parent` names the run, the file
    and the step that the branch starts from, and is stored as its origin.
    """
    for key in (TOP_K_STATE, EARLY_STOPPING_STATE):
        checkpoint["callbacks"].pop(key, None)
    checkpoint[OUR_KEY].update(parent=parent, best={})


class FolderKeeper(Callback):
    """Under a user's own Trainer: times the run, locks its folder, and overwrites no other."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._held = ExitStack()  # what is undone when the run ends: the lock and the stopwatch

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Tell the other callbacks the folder. For `fit`, start the stopwatch and take the lock."""
        self._resumed: Checkpoint | None = None
        state_of(trainer).folder = self.folder
        if stage == "fit":
            stopwatch.start()
            self._held.callback(stopwatch.stop)
            self._held.enter_context(lossy_output())  # a failure to print must not end the run
            distributed.from_first(self._take_lock)  # in rank 0 alone

    def _take_lock(self) -> None:
        self.folder.checkpoints.mkdir(parents=True, exist_ok=True)
        self._held.enter_context(self.folder.writing())

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Note the checkpoint that is resumed, for `_prepare_folder`."""
        if loop.is_resuming(trainer):
            self._resumed = Checkpoint(Path(str(trainer.ckpt_path)), checkpoint).without_tensors()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        distributed.from_first(lambda: self._prepare_folder(trainer))

    def _prepare_folder(self, trainer: Trainer) -> None:
        """Refuse a folder that holds another run, and rewind it to any resumed checkpoint."""
        folder = self.folder
        resumed = self._resumed
        resumes_here = resumed is not None and resumed.path.parent.samefile(folder.checkpoints)
        has_trained = trainer.global_step > 0  # in an earlier `fit` of this Trainer
        holds_a_run = folder.last.exists() or folder.top_k()
        # Going on with the folder's own run is fine. Any other run would overwrite it.
        if holds_a_run and not (resumes_here or has_trained):
            raise UserError(
                f"{display.short(folder.path)} holds a run already. To resume it, pass "
                'ckpt_path="last" to trainer.fit. For another run, name another folder.'
            )
        if resumed:
            rewind(folder, resumed, is_new=not resumes_here)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._held.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Release the folder, and after a clean stop say how to resume."""
        if isinstance(exception, Interrupted) and trainer.is_global_zero:
            step = trainer.global_step
            print(f'\nStopped at step {step:,}, and saved. To resume, pass ckpt_path="last".')
        self._held.close()
