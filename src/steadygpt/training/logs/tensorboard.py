"""A run's TensorBoard logger, with the settings, and with no gap or overlap after a kill."""

import time
from collections.abc import Iterable
from itertools import count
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
    """Lightning's loggers number their folders too, so one beside the runs would pass for a run."""
    for logger in loggers:
        home = getattr(logger, "root_dir", None)
        if home and Path(home).resolve() == run.path.parent.resolve():
            names = (f"{type(logger).__name__}_{number}" for number in count())
            unused = next(name for name in names if not (run.path / name).exists())
            name_version(logger, f"{run.path.name}/{unused}")


def date_event_files_before_now(run: RunFolder) -> None:
    """TensorBoard reads them in the order of their names, and clocks differ between machines."""
    require_in_place(run.path)
    limit = int(time.time())
    for file in sorted(run.path.glob(f"{EVENTS}.{'[0-9]' * 10}.*"), reverse=True):
        second, _, rest = file.name.removeprefix(f"{EVENTS}.").partition(".")
        limit = min(limit - 1, int(second))
        if limit != int(second):
            file.rename(file.with_name(f"{EVENTS}.{limit:010}.{rest}"))


def tensorboard_writers(trainer: Trainer) -> list[SummaryWriter]:
    if not trainer.is_global_zero:
        return []
    return [each.experiment for each in trainer.loggers if isinstance(each, TensorBoardLogger)]


def log_launch(trainer: Trainer, settings: dict[str, Any]) -> None:
    """Log the settings and the dashboard, and supersede what was logged after this step."""
    values = {
        key: value if isinstance(value, bool | int | float) else valid_unicode(str(value))
        for key, value in flatten(settings).items()
        if value is not None
    }
    for logger in trainer.loggers:
        logger.log_hyperparams(values)
    for writer in tensorboard_writers(trainer):
        write_dashboard(writer, values)
        assert writer.file_writer  # which is open now, even if an earlier `trainer.fit` closed it
        start = Event(session_log=SessionLog(status=SessionLog.START))
        writer.file_writer.add_event(start, step=trainer.global_step + 1)
