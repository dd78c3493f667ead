"""Stopping: early, when the monitored metric no longer improves, and cleanly, on a signal."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from steadygpt.errors import Interrupted
from steadygpt.runs.checkpoint import EARLY_STOPPING_STATE
from steadygpt.settings import EarlyStoppingSettings, Mode
from steadygpt.support import ranks
from steadygpt.support.terminal import stop_signals
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import find, require, require_logged
from steadygpt.training.checkpoints.keeping import LastCheckpoint
from steadygpt.training.checkpoints.saving import store_of
from steadygpt.training.resume.steps import Steps

log = logging.getLogger(__name__)


class ResumableEarlyStopping(EarlyStopping):
    """Checked after each validation. `EarlyStoppingSettings` describes the arguments."""

    def __init__(
        self,
        patience: int | None = EarlyStoppingSettings.patience,
        min_delta: float = EarlyStoppingSettings.min_delta,
        monitor: str = EarlyStoppingSettings.monitor,
        mode: Mode = EarlyStoppingSettings.mode,
    ) -> None:
        EarlyStoppingSettings(patience, min_delta, monitor, mode)  # which checks them
        super().__init__(
            monitor=monitor,
            mode=mode,
            patience=sys.maxsize if patience is None else max(1, patience),
            min_delta=min_delta,
            check_on_train_epoch_end=False,
        )

    @property
    def state_key(self) -> str:
        return EARLY_STOPPING_STATE  # not the class's name, so that a subclass keeps the count

    @property
    def exhausted(self) -> bool:
        return self.wait_count >= self.patience

    def state_dict(self) -> dict[str, Any]:
        """Without the patience, so that the configured one applies to a resumed run."""
        return {"wait_count": self.wait_count, "best_score": float(self.best_score)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.wait_count = state_dict["wait_count"]
        self.best_score = torch.tensor(state_dict["best_score"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_set = self.patience < sys.maxsize
        if is_set and trainer.overfit_batches and self.monitor == "val_loss":  # type: ignore[attr-defined]
            log.info("Early stopping is off, since trainer.overfit_batches is meant to overfit.")
            self.patience = sys.maxsize
        trainer.should_stop = trainer.should_stop or self.exhausted

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.patience < sys.maxsize:
            require_logged(trainer.callback_metrics, "early_stopping.monitor", self.monitor)
        if self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)


def _say(line: bytes) -> None:
    if ranks.is_first():
        with suppress(OSError):
            os.write(2, b"\n" + line + b"\n")  # `print` is not safe inside a signal handler


class CleanStop(Callback):
    """On SIGINT, SIGTERM, SIGHUP or after `max_seconds`: finish the step, save and exit.

    The handler only notes the signal: a save from inside it could catch an update half applied.
    It does not use `trainer.should_stop`, since the extra validation that this brings would change
    the top-k list and the early-stopping count.
    """

    def __init__(self, max_seconds: float | None = None) -> None:
        self.signal_number: int | None = None
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds
        self._has_ended = False  # the training, though an upload may go on
        self._earlier_handlers: dict[int, Any] = {}

    def _note(self, number: int, frame: Any) -> None:
        if number == self.signal_number == signal.SIGINT:
            _say(b"Stopped at once. The checkpoints saved so far are whole.")
            os._exit(128 + number)
        if self.signal_number is None:
            hint = b" Ctrl-C again stops at once." if number == signal.SIGINT else b""
            _say((b"Stopping." if self._has_ended else b"Finishing this step, then saving.") + hint)
        self.signal_number = number

    def _take_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self._earlier_handlers.setdefault(number, signal.signal(number, self._note))

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        """To cover the time before training too. From then on, Lightning gives them back."""
        self._take_signals()
        try:
            yield
        finally:
            while self._earlier_handlers:
                signal.signal(*self._earlier_handlers.popitem())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_ended = False
        self._feed = require(trainer, Steps)
        loop.take_over_sigterm(trainer, self._take_signals)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._has_ended = True

    on_exception = teardown

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._feed.begins_step:
            return
        out_of_time = self._deadline is not None and time.monotonic() >= self._deadline
        reason = distributed.highest(self.signal_number or (0 if out_of_time else -1))
        if reason >= 0:
            if last := find(trainer, LastCheckpoint):
                last.save(trainer)
            store_of(trainer.strategy).wait()
            self.signal_number = None
            raise Interrupted(int(reason), agreed=True)
