"""Telling the stopwatch what the loop is doing, for `timing.json`."""

from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.runs.record import EPOCHS_APART, Epoch, Launch, read_launches, write_launches
from steadygpt.support.timing import Clock, stopwatch
from steadygpt.training.callbacks import find, require
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of


class CudaClock(Clock):
    """Marks go into the GPU's queue, so work is timed when it runs, and nothing waits for it."""

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, earlier: Any, later: Any) -> float:
        later.synchronize()
        return earlier.elapsed_time(later) / 1000


class Timekeeper(Callback):
    def __init__(self) -> None:
        self.launches: list[Launch] = []  # the last is this one

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state, text = state_of(trainer), text_of(trainer)
        assert state.folder is not None
        self._state, self._step = state, trainer.global_step
        cache_hit = not text or text.corpus.from_cache
        self._launch = Launch(self._step, cache_hit, 0, [Epoch(self._epoch())])
        self.launches = [*read_launches(state.folder), self._launch]
        if pl_module.device.type == "cuda":
            stopwatch.use(CudaClock())

    def _epoch(self) -> int:
        """The one in which the next step begins."""
        return min(self._state.length.epoch_after(self._step), EPOCHS_APART) + 1

    def _switch_within_step(self, category: str) -> None:
        stopwatch.switch("first_step" if self._step == self._launch.first_step else category)

    def on_train_batch_start(self, *args: Any) -> None:
        if self._epoch() != self._launch.epochs[-1].number:
            since_its_last_step = stopwatch.take()
            waited = {"data": since_its_last_step.pop("data", 0.0)}  # for the new epoch's batch
            self._launch.epochs[-1].add(since_its_last_step)
            self._launch.epochs.append(Epoch(self._epoch()))
            self._launch.epochs[-1].add(waited)
        self._switch_within_step("forward")

    def on_before_backward(self, *args: Any) -> None:
        self._switch_within_step("backward")

    def on_after_backward(self, *args: Any) -> None:
        self._switch_within_step("optimizer")

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        stopwatch.switch("other")
        self._launch.epochs[-1].steps += trainer.global_step - self._step
        self._step = trainer.global_step
        if self._epoch() != self._launch.epochs[-1].number:
            self._launch.epochs[-1].add(stopwatch.take())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            stopwatch.switch("validation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            stopwatch.switch("other")


def write_timing(trainer: Trainer) -> None:
    """Bring `timing.json` up to date, if the run keeps one and has begun to train."""
    state = state_of(trainer)
    keeper = find(trainer, Timekeeper)
    if not (keeper and keeper.launches and state.folder and trainer.is_global_zero):
        return
    launch = keeper.launches[-1]
    launch.tokens_per_step = state.tokens_per_step(trainer.global_step)
    launch.epochs[-1].add(stopwatch.take())
    launch.step_seconds = require(trainer, StepLogger).steps.step_seconds()
    with suppress(OSError):  # these figures are not worth a run
        write_launches(state.folder, keeper.launches)
