"""Putting the callbacks together: those that every run needs, and those that keep a run folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from steadygpt.engine.callbacks import callbacks_of, in_order
from steadygpt.engine.callbacks.checkpoints import LastCheckpoint, TopK
from steadygpt.engine.callbacks.description import Description
from steadygpt.engine.callbacks.folder_guard import FolderGuard
from steadygpt.engine.callbacks.optimizer_state import OptimizerState
from steadygpt.engine.callbacks.progress import Progress
from steadygpt.engine.callbacks.recorder import Recorder
from steadygpt.engine.callbacks.samples import TextSamples
from steadygpt.engine.callbacks.scores import Scores
from steadygpt.engine.callbacks.skipped_steps import SkippedSteps
from steadygpt.engine.callbacks.step_logger import StepLogger
from steadygpt.engine.callbacks.steps import Steps
from steadygpt.engine.callbacks.stopping import CleanStop
from steadygpt.engine.callbacks.timekeeper import Timekeeper
from steadygpt.engine.resuming import FolderKeeper
from steadygpt.engine.saving import AtomicCheckpointIO
from steadygpt.engine.tensorboard import run_logger
from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.mirror import pulled
from steadygpt.settings import CheckpointSettings
from steadygpt.support.devices import cuda_starts

# Exact resuming, the logged metrics, and checkpoints that describe themselves.
_OF_EVERY_RUN: tuple[type[Callback], ...] = (
    Steps,
    StepLogger,
    Scores,
    SkippedSteps,
    OptimizerState,
    Description,
)
# For a run with a folder: `timing.json` and `run.json`.
RECORDING: tuple[type[Callback], ...] = (FolderGuard, Timekeeper, Recorder)


def _with_missing(callbacks: Iterable[Callback], kinds: Iterable[type[Callback]]) -> list[Callback]:
    present = list(callbacks)
    for kind in (*_OF_EVERY_RUN, *kinds):
        if not any(isinstance(each, kind) for each in present):
            present.append(kind())
    return in_order(present)


def add_callbacks(
    trainer: Trainer, *callbacks: Callback, kinds: Iterable[type[Callback]] = ()
) -> None:
    """With one of each kind that the Trainer lacks, and all in their declared order."""
    trainer.callbacks = _with_missing([*callbacks_of(trainer), *callbacks], kinds)  # type: ignore[attr-defined]


def guarantees(
    folder: str | Path, callbacks: Iterable[Callback] = (), **checkpoint: Any
) -> dict[str, Any]:
    """Arguments for a Trainer of your own, which keep its run in `folder` as `fit` would.

    `callbacks` are your own, and the other arguments are the `checkpoint.*` settings.
    """
    cuda_starts()  # or Lightning would try to start a CUDA that cannot, even for a run on the CPU
    run, own = RunFolder(pulled(folder).absolute()), list(callbacks)
    keep = CheckpointSettings(**checkpoint)
    if keep.sharded:
        raise UserError("Sharded checkpoints need the strategies of fit. Leave `sharded` out.")
    ours = [
        FolderKeeper(run),
        TopK(run.checkpoints, keep.save_top_k, keep.monitor, keep.mode, keep.weights_only),
        LastCheckpoint(run.last, keep.every_n_train_steps, keep.every_n_seconds),
    ]
    kinds: list[type[Callback]] = [*RECORDING, CleanStop, TextSamples]
    if not any(isinstance(callback, ProgressBar) for callback in own):
        kinds.append(Progress)
    return {
        "callbacks": _with_missing([*ours, *own], kinds),
        "plugins": [AtomicCheckpointIO(keep.background)],
        "logger": run_logger(run),
        "enable_autolog_hparams": False,
    }
