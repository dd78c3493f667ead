"""A run's TensorBoard logger, with the settings, and with no gap or overlap after a kill."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard import SummaryWriter

from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import EVENTS
from steadygpt.runs.settings import flatten
from steadygpt.support.display import valid_unicode
from steadygpt.support.held_folders import require_in_place
from steadygpt.training.logs.dashboard import write_dashboard
from steadygpt.training.loop import name_version


def keep_loggers_inside(run: RunFolder, loggers: Iterable[Any]) -> None:
    """Move the folder of any logger that would write beside the runs into this run's folder.

    Lightning's loggers name their folders `version_N` too, and such a folder would pass for a run.
    """
    for logger in loggers:
        root = getattr(logger, "root_dir", None)
        if root and Path(root).resolve() == run.path.parent.resolve():
            name = _unused_name(run.path, type(logger).__name__)
            name_version(logger, f"{run.path.name}/{name}")


def _unused_name(folder: Path, stem: str) -> str:
    """Return the first name like `CSVLogger_0` that nothing in the folder has."""
    number = 0
    while (folder / f"{stem}_{number}").exists():
        number += 1
    return f"{stem}_{number}"


def date_event_files_before_now(run: RunFolder) -> None:
    """Rename the run's event files where needed, so that a new one sorts behind them all.

    TensorBoard reads the files in the order of their names, which hold a timestamp in seconds:
    `events.out.tfevents.1700000000.host.123.0`. Another machine's clock may have been ahead.
    """
    require_in_place(run.path)
    ten_digits = "[0-9]" * 10
    newest_first = sorted(run.path.glob(f"{EVENTS}.{ten_digits}.*"), reverse=True)
    # Going back in time, each file must be dated at least a second before the file after it.
    latest_allowed = int(time.time()) - 1
    for file in newest_first:
        digits, _, rest = file.name.removeprefix(f"{EVENTS}.").partition(".")
        timestamp = int(digits)
        if timestamp > latest_allowed:
            timestamp = latest_allowed
            file.rename(file.with_name(f"{EVENTS}.{timestamp:010}.{rest}"))
        latest_allowed = timestamp - 1


def tensorboard_writers(trainer: Trainer) -> list[SummaryWriter]:
    """Return the writer of each TensorBoard logger. Only the first process has any."""
    if not trainer.is_global_zero:
        return []
    loggers = trainer.loggers
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]


def log_launch(trainer: Trainer, settings: dict[str, Any]) -> None:
    """Log the settings and the dashboard as training starts or resumes.

    A killed run may have logged steps past its checkpoint. Those are trained again, so TensorBoard
    is told to hide what it has for them.
    """
    # TensorBoard takes only numbers and text. The keys are dotted, like `model.peak_lr`.
    values: dict[str, float | str] = {}
    for key, value in flatten(settings).items():
        if isinstance(value, bool | int | float):
            values[key] = value
        elif value is not None:
            values[key] = valid_unicode(str(value))
    for logger in trainer.loggers:
        logger.log_hyperparams(values)
    for writer in tensorboard_writers(trainer):
        write_dashboard(writer, values)
        assert writer.file_writer  # which is open now, even if an earlier `trainer.fit` closed it
        # TensorBoard hides what it has read for the step of this event and for later ones.
        start = Event(session_log=SessionLog(status=SessionLog.START))
        writer.file_writer.add_event(start, step=trainer.global_step + 1)
