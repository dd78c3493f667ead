"""Showing how training goes: a line for each validation, and on a terminal a bar."""

import sys
import time
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from steadygpt.support.display import duration
from steadygpt.training.callbacks import require
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.state import state_of

REDRAW_SECONDS = 0.2
QUIET_SECONDS = 60  # without a terminal, the longest that a log goes without a line
_HEADINGS = ("step", "epoch", "train loss", "val loss", "bits/byte", "lr", "time left")
# The table's columns cover these metrics, so they are not printed again behind a row.
_IN_COLUMNS = ("train_loss", "val_loss", "val_perplexity", "val_bits_per_byte")


def _table_row(*cells: str) -> str:
    return "".join(f"{cell:>11}" for cell in cells)


class _Moment(NamedTuple):
    step: int
    seconds: float  # by `time.monotonic`


class Progress(ProgressBar):
    """A table and a bar that count the whole run's steps, and cost nothing between redraws."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print a line above the bar."""
        if self._enabled:
            tqdm.write(" ".join(map(str, args)), file=sys.stdout)
            sys.stdout.flush()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the table's headings, and on a terminal open the bar."""
        self._state = state_of(trainer)
        self._logger = require(trainer, StepLogger)
        self._first_step_end: _Moment | None = None
        self._shown_at = time.monotonic()
        self.print(_table_row(*_HEADINGS))
        if self._enabled and sys.stdout.isatty():
            self._bar = tqdm(
                total=self._state.length.steps,
                initial=trainer.global_step,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}% |{bar}| {n}/{total}{postfix}",
            )

    def _extra_metrics(self) -> str:
        """Format what the module logs with `prog_bar=True` and the table has no column for."""
        shown = self.trainer.progress_bar_metrics.items()
        return "".join(f"  {name} {value:.4g}" for name, value in shown if name not in _IN_COLUMNS)

    def _time_left(self, step: int) -> str:
        """Estimate the time left, from the pace after the first step, which is slower than most."""
        start = self._first_step_end
        if start is None or step <= start.step:
            return "?"
        elapsed_seconds = time.monotonic() - start.seconds
        seconds_per_step = elapsed_seconds / (step - start.step)
        steps_left = self._state.length.steps - step
        return duration(seconds_per_step * steps_left)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        """Redraw the bar if that is due. With no bar, print a row after a long silence."""
        now = time.monotonic()
        step = trainer.global_step
        latest = self._logger.steps.latest
        if latest is None:  # no step has ended yet
            return
        if self._first_step_end is None:
            self._first_step_end = _Moment(step, now)
        quiet_seconds = now - self._shown_at
        if self._bar is not None and quiet_seconds >= REDRAW_SECONDS:
            self._shown_at = now
            self._bar.n = step
            self._bar.total = self._state.length.steps  # which may change on the way
            self._bar.set_postfix_str(
                f"loss {latest.train_loss:.3f}, lr {latest.lr:.2e}, {self._time_left(step)} left"
                + self._extra_metrics()
            )
        elif quiet_seconds >= QUIET_SECONDS:
            self._print_row(step, val_scores={})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._print_row(trainer.global_step, require(trainer, Scores).latest)

    def _print_row(self, step: int, val_scores: dict[str, float]) -> None:
        """Print a step's row of the table. The cell of a score that is not given stays empty.

        Nothing is printed until a step's figures have been read from the device.
        """
        latest = self._logger.steps.latest
        if latest:
            length = self._state.length
            sequences_read = length.windows_before(step)
            epochs = sequences_read / length.windows_per_epoch
            cells = [str(step), f"{epochs:.2f}", f"{latest.train_loss:.4f}"]
            for name in ("val_loss", "val_bits_per_byte"):
                cells.append(f"{val_scores[name]:.4f}" if name in val_scores else "")
            cells += [f"{latest.lr:.2e}", self._time_left(step)]
            self.print(_table_row(*cells) + self._extra_metrics())
        self._shown_at = time.monotonic()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()
