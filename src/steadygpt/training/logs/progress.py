"""Showing how training goes: a line for each validation, and on a terminal a bar."""

import sys
import time
from typing import Any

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
_IN_COLUMNS = ("train_loss", "val_loss", "val_perplexity", "val_bits_per_byte")


def _line(*cells: str) -> str:
    return "".join(f"{cell:>11}" for cell in cells)


class Progress(ProgressBar):
    """Counts optimizer steps over the whole run, and costs a step nothing between redraws."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._enabled:
            tqdm.write(" ".join(map(str, args)), file=sys.stdout)
            sys.stdout.flush()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state = state_of(trainer)
        self._logger = require(trainer, StepLogger)
        self._first: tuple[int, float] | None = None
        self._shown_at = time.monotonic()
        self.print(_line(*_HEADINGS))
        if self._enabled and sys.stdout.isatty():
            self._bar = tqdm(
                total=self._state.length.steps,
                initial=trainer.global_step,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}% |{bar}| {n}/{total}{postfix}",
            )

    def _yours(self) -> str:
        """What is logged with `prog_bar`, and has no column."""
        shown = self.trainer.progress_bar_metrics.items()
        return "".join(f"  {name} {value:.4g}" for name, value in shown if name not in _IN_COLUMNS)

    def _time_left(self, step: int) -> str:
        """From the pace since the first step, which is slower than the rest."""
        if self._first is None or step <= self._first[0]:
            return "?"
        pace = (time.monotonic() - self._first[1]) / (step - self._first[0])
        return duration(pace * (self._state.length.steps - step))

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        now = time.monotonic()
        step = trainer.global_step
        latest = self._logger.steps.latest
        if latest is None:
            return
        self._first = self._first or (step, now)
        if self._bar is not None and now - self._shown_at >= REDRAW_SECONDS:
            self._bar.n, self._bar.total, self._shown_at = step, self._state.length.steps, now
            self._bar.set_postfix_str(
                f"loss {latest.train_loss:.3f}, lr {latest.lr:.2e}, {self._time_left(step)} left"
                + self._yours()
            )
        elif now - self._shown_at >= QUIET_SECONDS:
            self._print_row(step, "", "")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            scores = require(trainer, Scores).latest
            names = ("val_loss", "val_bits_per_byte")
            cells = (f"{scores[name]:.4f}" if name in scores else "" for name in names)
            self._print_row(trainer.global_step, *cells)

    def _print_row(self, step: int, *validation: str) -> None:
        if latest := self._logger.steps.latest:
            length = self._state.length
            epoch = f"{length.windows_before(step) / length.windows_per_epoch:.2f}"
            cells = str(step), epoch, f"{latest.train_loss:.4f}", *validation, f"{latest.lr:.2e}"
            self.print(_line(*cells, self._time_left(step)) + self._yours())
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
