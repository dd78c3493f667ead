"""Opening a run's folder: a new one, or that of the run that goes on, brought into line with it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.errors import Interrupted, UserError
from steadygpt.runs.checkpoint import (
    EARLY_STOPPING_STATE,
    OUR_KEY,
    TOP_K_STATE,
    Checkpoint,
    bring_top_k,
    finish_interrupted_save,
    later_files,
    read_checkpoint,
)
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.pruning import pruned_ending
from steadygpt.runs.record import Status, progress_of, read_record, write_record
from steadygpt.support import display
from steadygpt.support.terminal import lossy_output
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed, loop
from steadygpt.training.resume.planning import require_optimizer
from steadygpt.training.state import state_of

log = logging.getLogger(__name__)


def ending_of(
    checkpoint: Checkpoint,
    folder: RunFolder | None,
    steps: int,
    patience: float,
    facts: Callable[[], dict[str, Any]],
) -> dict[str, Any] | None:
    """If there is nothing left to train under today's settings, say so, and give the record."""
    record, step = read_record(folder) if folder else {}, checkpoint.step
    if folder and _is_replaced(checkpoint):
        raise UserError("Another process wrote this run just now. Run the command again.")
    waited = checkpoint.callback_state(EARLY_STOPPING_STATE).get("wait_count", 0)
    if folder and pruned_ending(checkpoint):
        step = record["step"]
        if record["status"] == "early_stopped":
            waited = record["config"].get("early_stopping", {}).get("patience") or waited
    status: Status
    if step >= steps:
        status, reason = "finished", f"This run has already finished, at step {step:,}."
        remedy = "raise trainer.max_steps or trainer.max_epochs"
    elif waited >= patience:
        status = "early_stopped"
        reason = (
            f"This run stopped early at step {step:,}, after {waited} validations with no new best."
        )
        remedy = f"set --early_stopping.patience above {waited}"
    else:
        require_optimizer(checkpoint)
        if step > checkpoint.step:
            log.info("Its last checkpoint was pruned, so it goes on from step %d.", checkpoint.step)
        return None

    ending = progress_of(status, step, steps, checkpoint.ours["best"], *checkpoint.top_k[:1])
    # It may have been killed between its last save and its last record.
    unrecorded = record.get("status") in ("running", "failed") and record["planned_steps"] == steps
    if folder and (unrecorded or not record) and not later_files(folder, checkpoint):
        finish_interrupted_save(folder, checkpoint)
        if not record:
            log.info("Wrote %s again, from the checkpoint.", display.short(folder.record))
        write_record(folder, (record or facts()) | ending)
    print(f"{reason} To train on, {remedy}.")
    return ending


def _is_replaced(checkpoint: Checkpoint) -> bool:
    """Whether the file is no longer the one that was read before the run's lock was taken.

    An earlier writer may still have been saving, or another run may have taken the folder's path.
    """
    now = read_checkpoint(checkpoint.path, verify=False)
    return now.step != checkpoint.step or now.ours.get("probe") != checkpoint.ours.get("probe")


def reusable_bytes(folder: RunFolder, checkpoint: Checkpoint) -> int:
    """The size of the run's files that new checkpoints will replace."""
    files = {folder.last, *folder.top_k()} - set(later_files(folder, checkpoint))
    return sum(file.stat().st_size for file in files if file.exists())


def rewind(folder: RunFolder, checkpoint: Checkpoint, is_new: bool) -> None:
    if is_new:
        log.info("The checkpoint is in no run folder, so the run goes on in a new one.")
        bring_top_k(folder, checkpoint)
        return
    if later := later_files(folder, checkpoint):
        aside = display.short(folder.set_aside(later))
        log.info("Moved %s to %s.", display.counted(len(later), "later checkpoint"), aside)
    finish_interrupted_save(folder, checkpoint)


def check_branch(parent: Checkpoint, steps: int) -> None:
    require_optimizer(parent)
    if parent.step >= steps:
        raise UserError(
            f"The branch would end at step {steps:,}, and its checkpoint is from step "
            f"{parent.step:,}. Raise trainer.max_steps or trainer.max_epochs."
        )


def start_branch(checkpoint: dict[str, Any], parent: dict[str, Any]) -> None:
    """As the parent's is loaded. A branch has best checkpoints and patience of its own."""
    for key in (TOP_K_STATE, EARLY_STOPPING_STATE):
        checkpoint["callbacks"].pop(key, None)
    checkpoint[OUR_KEY].update(parent=parent, best={})


class FolderKeeper(Callback):
    """Under a user's own Trainer: times the run, locks its folder, and overwrites no other."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._lock = folder, ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resumed: Checkpoint | None = None
        state_of(trainer).folder = self.folder
        if stage == "fit":
            stopwatch.start()
            self._lock.callback(stopwatch.stop)
            self._lock.enter_context(lossy_output())
            distributed.from_first(self._take_lock)

    def _take_lock(self) -> None:
        self.folder.checkpoints.mkdir(parents=True, exist_ok=True)
        self._lock.enter_context(self.folder.writing())

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if loop.is_resuming(trainer):
            self._resumed = Checkpoint(Path(str(trainer.ckpt_path)), checkpoint).without_tensors()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        distributed.from_first(lambda: self._make_way(trainer))

    def _make_way(self, trainer: Trainer) -> None:
        folder, resumed = self.folder, self._resumed
        is_inside = resumed is not None and resumed.path.parent.samefile(folder.checkpoints)
        if (folder.last.exists() or folder.top_k()) and not (is_inside or trainer.global_step):
            raise UserError(
                f"{display.short(folder.path)} holds a run already. To resume it, pass "
                'ckpt_path="last" to trainer.fit. For another run, name another folder.'
            )
        if resumed:
            rewind(folder, resumed, is_new=not is_inside)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._lock.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, Interrupted) and trainer.is_global_zero:
            step = trainer.global_step
            print(f'\nStopped at step {step:,}, and saved. To resume, pass ckpt_path="last".')
        self._lock.close()
