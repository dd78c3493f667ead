"""Keeping the loggers from writing to a run's old path, once its folder has been moved.

Our own writes check for themselves, in `support/files.py`. A logger's do not.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.errors import RunError
from steadygpt.support.held_folders import is_in_place, require_in_place
from steadygpt.training.callbacks import require
from steadygpt.training.checkpoints.saving import store_of
from steadygpt.training.logs.recorder import Recorder
from steadygpt.training.logs.tensorboard import tensorboard_writers
from steadygpt.training.state import state_of


class FolderGuard(Callback):
    """Stops a run whose folder has been moved or removed.

    It checks after each long piece of work, like a backward pass, before the result is logged.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Wrap each TensorBoard event file, so that it writes only while its folder is in place."""
        if stage != "fit":
            return
        for writer in tensorboard_writers(trainer):
            # TensorBoard's thread opens its file by path for each event, and offers no hook.
            # The private attributes below may be missing in another version of TensorBoard. The
            # file then stays unwrapped, and `_check` still stops the run.
            with suppress(AttributeError):
                events: Any = writer._get_file_writer().event_writer
                records = events._async_writer._writer
                records._writer = _EventFile(records._writer, Path(writer.log_dir))

    def _check(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Raise if the run's folder is no longer where it was opened."""
        folder = state_of(trainer).folder
        if folder:
            require_in_place(folder.path)

    on_train_start = _check
    on_after_backward = _check
    on_train_batch_end = _check
    on_validation_batch_end = _check

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Keep the run's clean-up from writing to the old path, if the folder has moved."""
        folder = state_of(trainer).folder
        if not folder or is_in_place(folder.path):
            return
        # Wait for any background save. It raises RunError, since its folder is gone too.
        with suppress(RunError):
            store_of(trainer.strategy).wait()
        for writer in tensorboard_writers(trainer):
            writer.close()
        trainer.loggers = []  # or Lightning would have each write what it has gathered
        require(trainer, Recorder).progress = {}  # with no progress, it writes no run.json


class _EventFile:
    """TensorBoard's file, which drops what comes after its folder has moved."""

    def __init__(self, file: Any, folder: Path) -> None:
        self._file = file
        self._folder = folder

    def write(self, record: bytes) -> None:
        if is_in_place(self._folder):
            self._file.write(record)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
