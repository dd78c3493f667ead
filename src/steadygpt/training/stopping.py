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
from steadygpt.runs.checkpoint_file import EARLY_STOPPING_STATE
from steadygpt.settings import EarlyStoppingSettings, Mode
from steadygpt.support import ranks
from steadygpt.support.terminal import stop_signals
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import find, require, require_logged
from steadygpt.training.checkpoints.keeping import LastCheckpoint
from steadygpt.training.checkpoints.saving import store_of
from steadygpt.training.resume.steps import Steps

_NO_PATIENCE_LIMIT = sys.maxsize  # Lightning wants a number

# Why a run stops, beside a signal's number. The processes agree on the highest.
_NO_REASON = -1
_OUT_OF_TIME = 0

_STDERR_DESCRIPTOR = 2

log = logging.getLogger(__name__)


class ResumableEarlyStopping(EarlyStopping):
    """Lightning's EarlyStopping, whose patience may change when a run is resumed.

    It checks after each validation. `EarlyStoppingSettings` describes the arguments.
    """

    def __init__(
        self,
        patience: int | None = EarlyStoppingSettings.patience,
        min_delta: float = EarlyStoppingSettings.min_delta,
        monitor: str = EarlyStoppingSettings.monitor,
        mode: Mode = EarlyStoppingSettings.mode,
    ) -> None:
        EarlyStoppingSettings(patience, min_delta, monitor, mode)  # which checks them
        # A patience of 0 counts as 1, or the run would be `exhausted` before it has trained.
        super().__init__(
            monitor=monitor,
            mode=mode,
            patience=_NO_PATIENCE_LIMIT if patience is None else max(1, patience),
            min_delta=min_delta,
            check_on_train_epoch_end=False,
        )

    @property
    def state_key(self) -> str:
        return EARLY_STOPPING_STATE  # not the class's name, so that a subclass keeps the count

    @property
    def exhausted(self) -> bool:
        """Whether the run has gone without a new best for as long as its patience allows."""
        return self.wait_count >= self.patience

    def state_dict(self) -> dict[str, Any]:
        """Save the count and the best score. A resumed run keeps its configured patience."""
        return {"wait_count": self.wait_count, "best_score": float(self.best_score)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.wait_count = state_dict["wait_count"]
        self.best_score = torch.tensor(state_dict["best_score"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Disable early stopping under `overfit_batches`. Stop a run that has no patience left."""
        is_on = self.patience < _NO_PATIENCE_LIMIT
        if is_on and trainer.overfit_batches and self.monitor == "val_loss":  # type: ignore[attr-defined]
            log.info("Early stopping is off, since trainer.overfit_batches is meant to overfit.")
            self.patience = _NO_PATIENCE_LIMIT
        if self.exhausted:  # Lightning would train a resumed run for one more interval
            trainer.should_stop = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run Lightning's early-stopping check, after a validation during training.

        With a patience limit, a missing metric is an error. Without a limit the check never stops
        the run, but keeps the count and the best score, in case a resume sets a limit.
        """
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.patience < _NO_PATIENCE_LIMIT:
            require_logged(trainer.callback_metrics, "early_stopping.monitor", self.monitor)
        if self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)


def _print_from_handler(line: bytes) -> None:
    """Write a line to stderr in the first process. `print` is not safe in a signal handler."""
    if ranks.is_first():
        with suppress(OSError):  # the terminal may be gone, as after SIGHUP
            os.write(_STDERR_DESCRIPTOR, b"\n" + line + b"\n")


class CleanStop(Callback):
    """On SIGINT, SIGTERM, SIGHUP or after `max_seconds`: finish the step, save and exit.

    The handler only notes the signal: a save from inside it could catch an update half applied.
    It does not use `trainer.should_stop`, since the extra validation that this brings would change
    the top-k list and the early-stopping count.
    """

    def __init__(self, max_seconds: float | None = None) -> None:
        self.signal_number: int | None = None
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds
        self._training_has_ended = False  # though the command may still be at work
        self._earlier_handlers: dict[int, Any] = {}

    def _handle_signal(self, number: int, frame: Any) -> None:
        """Note a signal for the next step's start, or exit at once on a second Ctrl-C."""
        is_ctrl_c = number == signal.SIGINT
        if is_ctrl_c and self.signal_number == signal.SIGINT:
            _print_from_handler(b"Stopped at once. The checkpoints saved so far are whole.")
            os._exit(128 + number)  # the shell's status for an end by a signal
        if self.signal_number is None:  # only the first signal is announced
            line = b"Finishing this step, then saving."
            if self._training_has_ended:
                line = b"Stopping."
            if is_ctrl_c:
                line += b" Ctrl-C again stops at once."
            _print_from_handler(line)
        self.signal_number = number

    def _take_signals(self) -> None:
        """Set our handler for each signal that stops a run. Only the main thread may do so."""
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                replaced = signal.signal(number, self._handle_signal)
                # On a second call, keep the original handler that the first call has noted.
                self._earlier_handlers.setdefault(number, replaced)

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        """Install our signal handlers for the block, and restore the original handlers afterwards.

        This protects the work before and after `trainer.fit`. Under a user's own Trainer, the
        handlers are set only within `fit`, and Lightning restores the originals.
        """
        self._take_signals()
        try:
            yield
        finally:
            while self._earlier_handlers:
                number, handler = self._earlier_handlers.popitem()
                signal.signal(number, handler)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Arrange for our signal handlers to replace the ones that Lightning is about to set."""
        self._training_has_ended = False
        self._steps = require(trainer, Steps)
        loop.take_over_sigterm(trainer, self._take_signals)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._training_has_ended = True

    on_exception = teardown

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Save and stop between two steps, if any process has a reason to."""
        if not self._steps.begins_step:  # in the middle of gradient accumulation
            return
        # `_NO_REASON` is the lowest value, so one process's reason stops them all.
        reason = distributed.highest(self._reason_to_stop())  # over all processes
        if reason == _NO_REASON:
            return
        last_checkpoint = find(trainer, LastCheckpoint)
        if last_checkpoint:
            last_checkpoint.save(trainer)
        store_of(trainer.strategy).wait()  # for a save in the background
        # Forget the handled signal, or it would also cut short the wait for uploads at exit.
        self.signal_number = None
        # The number is the signal's, or 0 for the time limit. `agreed`: every process raises this.
        raise Interrupted(int(reason), agreed=True)

    def _reason_to_stop(self) -> int:
        """Return the number of a signal that has come, `_OUT_OF_TIME` or `_NO_REASON`."""
        if self.signal_number:
            return self.signal_number
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return _OUT_OF_TIME
        return _NO_REASON
