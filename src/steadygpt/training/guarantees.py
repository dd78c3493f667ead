"""The callbacks of `fit.py` for a Trainer that the user builds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.locating import pulled
from steadygpt.seams.callbacks import AddsCallbacksToOwnTrainer
from steadygpt.settings import CheckpointSettings
from steadygpt.support import ranks
from steadygpt.support.devices import cuda_starts
from steadygpt.training.callbacks import callbacks_of, find, require
from steadygpt.training.checkpoints.description import Description
from steadygpt.training.checkpoints.keeping import LastCheckpoint, TopK
from steadygpt.training.checkpoints.saving import AtomicCheckpointIO
from steadygpt.training.devices.skipped_steps import SkippedSteps
from steadygpt.training.logs.folder_guard import FolderGuard
from steadygpt.training.logs.progress import Progress
from steadygpt.training.logs.recorder import Recorder
from steadygpt.training.logs.samples import TextSamples
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.logs.tensorboard import date_event_files_before_now
from steadygpt.training.logs.timekeeper import Timekeeper
from steadygpt.training.loop import FINDERS
from steadygpt.training.network.network_checks import NetworkChecks
from steadygpt.training.resume.optimizer_state import OptimizerState
from steadygpt.training.resume.steps import Steps
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.state import state_of
from steadygpt.training.stopping import CleanStop


def _with_resume_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Put what exact resuming needs before and behind the user's callbacks, as in `fit.py`."""
    callbacks = list(callbacks)
    # Lightning's finders of a batch size or a rate run first, and whatever saves runs last.
    finders = [callback for callback in callbacks if isinstance(callback, FINDERS)]
    savers = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
    others = [callback for callback in callbacks if callback not in finders + savers]
    # Move `LastCheckpoint` to the end (False sorts before True), since last.ckpt holds the list of
    # the best checkpoints, which the other savers update.
    savers.sort(key=lambda saver: isinstance(saver, LastCheckpoint))
    return [
        *finders,
        Steps(),
        StepLogger(),
        Scores(),
        SkippedSteps(),
        *others,
        *_callbacks_of_addons(),
        OptimizerState(),
        Description(),
        *savers,
    ]


def _callbacks_of_addons() -> list[Callback]:
    """List the callbacks that make the add-ons' settings work in a Trainer that the user built."""
    callbacks: list[Callback] = []
    for addon in seams.addons_with(AddsCallbacksToOwnTrainer):
        callbacks += addon.callbacks_for_own_trainer()
    return callbacks


def complete_callbacks(trainer: Trainer) -> None:
    """Add what a `GPTModule` needs to the callbacks of a Trainer that `fit.py` has not built."""
    is_built_by_fit = bool(state_of(trainer).settings)  # no other Trainer has stored settings
    if is_built_by_fit:
        return
    has_resume_callbacks = find(trainer, Steps)  # from `guarantees`, or from an earlier call
    if not has_resume_callbacks:
        trainer.callbacks = _with_resume_callbacks(callbacks_of(trainer))  # type: ignore[attr-defined]
    if not find(trainer, NetworkChecks):
        callbacks = callbacks_of(trainer)
        after_steps = callbacks.index(require(trainer, Steps)) + 1
        callbacks.insert(after_steps, NetworkChecks())


def guarantees(
    folder: str | Path, callbacks: Iterable[Callback] = (), **checkpoint: Any
) -> dict[str, Any]:
    """Return arguments for a Trainer of your own, which keep its run in `folder` as `fit` would.

    `callbacks` are your own, and the other arguments are the `checkpoint.*` settings.
    """
    from steadygpt.training.resume.resuming import FolderKeeper  # here, so that `fit` skips it

    # Called for its side effect: Lightning must not try to start a broken CUDA, even for a CPU run.
    cuda_starts()
    run = RunFolder(pulled(folder).absolute())  # a remote run is fetched first
    saving = CheckpointSettings(**checkpoint)
    if saving.sharded:
        raise UserError("Sharded checkpoints need the strategies of fit. Leave `sharded` out.")
    callbacks = list(callbacks)
    defaults = _default_callbacks(callbacks)
    savers = [
        TopK(run.checkpoints, saving.save_top_k, saving.monitor, saving.mode, saving.weights_only),
        LastCheckpoint(run.last, saving.every_n_train_steps, saving.every_n_seconds),
    ]
    if ranks.is_first():
        date_event_files_before_now(run)  # so that TensorBoard reads the new log last
    return {
        "callbacks": [
            FolderGuard(),
            FolderKeeper(run),
            Timekeeper(),
            *_with_resume_callbacks([*defaults, *callbacks, *savers]),
            Recorder(),
        ],
        "plugins": [AtomicCheckpointIO(saving.background)],
        "logger": TensorBoardLogger(
            save_dir=run.path.parent, name="", version=run.path.name, default_hp_metric=False
        ),
        "enable_autolog_hparams": False,
    }


def _default_callbacks(users_callbacks: list[Callback]) -> list[Callback]:
    """Make our callbacks for samples, stopping and progress, except kinds that the user has."""
    # Each key is a base class to look for, and its value is our class to add if none is found.
    default_by_kind = {TextSamples: TextSamples, CleanStop: CleanStop, ProgressBar: Progress}
    defaults: list[Callback] = []
    for kind, default in default_by_kind.items():
        if not any(isinstance(callback, kind) for callback in users_callbacks):
            defaults.append(default())
    return defaults
