"""Putting the callbacks together: those that every run needs, and those that keep a run folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from steadygpt.engine.callbacks import callbacks_of, in_order
from steadygpt.engine.callbacks.checkpoints import LastCheckpoint, Mode, TopK
from steadygpt.engine.callbacks.contents import Contents
from steadygpt.engine.callbacks.figures import Figures
from steadygpt.engine.callbacks.identity import Identity
from steadygpt.engine.callbacks.optimizer_state import OptimizerState
from steadygpt.engine.callbacks.progress import Progress
from steadygpt.engine.callbacks.recorder import Recorder, Timekeeper
from steadygpt.engine.callbacks.scores import Scores
from steadygpt.engine.callbacks.source_scores import SourceScores
from steadygpt.engine.callbacks.steps import Steps
from steadygpt.engine.callbacks.stopping import CleanStop
from steadygpt.engine.callbacks.tensorboard import TensorBoardUpkeep, TextSamples, run_logger
from steadygpt.engine.resuming import FolderKeeper
from steadygpt.engine.saving import AtomicCheckpointIO, Background
from steadygpt.errors import UserError, require_at_least
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.mirror import pulled

# Exact resume, the logged figures, and checkpoints that describe themselves.
CORE: tuple[type[Callback], ...] = (
    Steps,
    Figures,
    Scores,
    SourceScores,
    OptimizerState,
    Contents,
    Identity,
)


def _with_missing(callbacks: Iterable[Callback], kinds: Iterable[type[Callback]]) -> list[Callback]:
    present = list(callbacks)
    missing = [kind() for kind in kinds if not any(isinstance(each, kind) for each in present)]
    return in_order([*present, *missing])


def add_callbacks(trainer: Trainer, *callbacks: Callback) -> None:
    """With those of the core that the Trainer lacks, and all in their declared order."""
    trainer.callbacks = _with_missing([*callbacks_of(trainer), *callbacks], CORE)  # type: ignore[attr-defined]


@dataclass
class CheckpointSettings:
    """Which checkpoints are kept. `last.ckpt` is also saved at each validation and at any stop.

    Args:
        save_top_k: How many of the best to keep. -1 keeps all.
        monitor: The metric that ranks them, as it stands after each validation.
        mode: Whether the lowest or the highest is best.
        every_n_train_steps: Save `last.ckpt` after this many optimizer steps.
        every_n_seconds: Save `last.ckpt` when it is this old.
        weights_only: Keep only the weights in the best checkpoints, which then cannot be resumed.
        background: Write a copy while training goes on. `auto` does if the checkpoint is over
            20 MB, and the run with that copy takes at most half the machine's memory.
        sharded: Under FSDP or ZeRO, each process writes its own part, and none holds the whole.
    """

    save_top_k: int = 2
    monitor: str = "val_loss"
    mode: Mode = "min"
    every_n_train_steps: int | None = None
    every_n_seconds: float | None = 600.0
    weights_only: bool = False
    background: Background = "auto"
    sharded: bool = False

    def __post_init__(self) -> None:
        require_at_least(-1, "checkpoint.", save_top_k=self.save_top_k)
        require_at_least(1, "checkpoint.", every_n_train_steps=self.every_n_train_steps)
        require_at_least(0, "checkpoint.", every_n_seconds=self.every_n_seconds)


def folder_callbacks(
    folder: RunFolder, keep: CheckpointSettings | None, settings: dict[str, Any] | None
) -> list[Callback]:
    """The best checkpoints and the last, `run.json`, `timing.json` and TensorBoard's extras."""
    callbacks = [Timekeeper(folder), TensorBoardUpkeep(settings), Recorder(folder, settings)]
    if keep:
        callbacks += [
            TopK(folder.checkpoints, keep.save_top_k, keep.monitor, keep.mode, keep.weights_only),
            LastCheckpoint(folder.last, keep.every_n_train_steps, keep.every_n_seconds),
        ]
    return callbacks


def guarantees(
    folder: str | Path, callbacks: Iterable[Callback] = (), **checkpoint: Any
) -> dict[str, Any]:
    """Arguments for a Trainer of your own, which keep its run in `folder` as `fit` would.

    `callbacks` are your own, and the other arguments are the `checkpoint.*` settings.
    """
    run, own = RunFolder(pulled(folder).absolute()), list(callbacks)
    keep = CheckpointSettings(**checkpoint)
    if keep.sharded:
        raise UserError("Sharded checkpoints need the strategies of fit. Leave `sharded` out.")
    ours = [*folder_callbacks(run, keep, None), FolderKeeper(run)]
    has_bar = any(isinstance(callback, ProgressBar) for callback in own)
    kinds = (*CORE, CleanStop, TextSamples, *(() if has_bar else (Progress,)))
    return {
        "callbacks": _with_missing([*ours, *own], kinds),
        "plugins": [AtomicCheckpointIO(keep.background)],
        "logger": run_logger(run),
        "enable_autolog_hparams": False,
    }
