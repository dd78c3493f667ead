"""Telling the stopwatch what the loop is doing, for `timing.json`."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.runs.launches import EPOCHS_APART, Epoch, Launch, read_launches, write_launches
from steadygpt.support.timing import stopwatch
from steadygpt.training.callbacks import find, require
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of


class Timekeeper(Callback):
    """Switches the stopwatch to each part of a step, and adds its seconds up for each epoch."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []  # one for each start or resume. The last is this one

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Append a `Launch`, the timings of this start or resume, to the run's earlier ones."""
        self._state = state_of(trainer)
        self._step = trainer.global_step
        assert self._state.folder is not None
        text = text_of(trainer)
        self._launch = Launch(
            first_step=self._step,
            cache_hit=not text or text.corpus.from_cache,  # we had nothing to tokenize
            tokens_per_step=0,  # until `write_timing`
            epochs=[Epoch(self._next_steps_epoch())],
        )
        self.launches = [*read_launches(self._state.folder), self._launch]
        if pl_module.device.type == "cuda":
            from steadygpt.training.devices.cuda_queue import CudaClock

            stopwatch.use(CudaClock())

    def _next_steps_epoch(self) -> int:
        """Return the next step's epoch, from 1. Those after `EPOCHS_APART` share one number."""
        finished_epochs = self._state.length.epoch_after(self._step)
        return min(finished_epochs, EPOCHS_APART) + 1

    def _switch_within_step(self, category: str) -> None:
        """Count time as `category`, except in the slow first step after a start or resume."""
        is_first_step = self._step == self._launch.first_step
        stopwatch.switch("first_step" if is_first_step else category)

    def on_train_batch_start(self, *args: Any) -> None:
        """Time the forward pass, in a new epoch's record if one has begun."""
        if self._next_steps_epoch() != self._launch.epochs[-1].number:
            self._begin_epoch()
        self._switch_within_step("forward")

    def _begin_epoch(self) -> None:
        """Open the next epoch's record.

        Of the time since the last step, the wait for data belongs to the new epoch. The rest, like
        a validation, belongs to the old epoch.
        """
        seconds = stopwatch.take()  # by category
        data_seconds = seconds.pop("data", 0.0)  # the wait for the new epoch's first batch
        self._launch.epochs[-1].add(seconds)
        epoch = Epoch(self._next_steps_epoch())
        epoch.add({"data": data_seconds})
        self._launch.epochs.append(epoch)

    def on_before_backward(self, *args: Any) -> None:
        self._switch_within_step("backward")

    def on_after_backward(self, *args: Any) -> None:
        self._switch_within_step("optimizer")

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        """Count the optimizer step if this batch ended one. At an epoch's end, store its times."""
        stopwatch.switch("other")
        epoch = self._launch.epochs[-1]
        epoch.steps += trainer.global_step - self._step
        self._step = trainer.global_step
        has_epoch_ended = self._next_steps_epoch() != epoch.number
        if has_epoch_ended:
            epoch.add(stopwatch.take())  # the seconds since they were last taken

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
    launch = keeper.launches[-1]  # the timings since the latest start or resume
    launch.tokens_per_step = state.tokens_per_step(trainer.global_step)
    launch.epochs[-1].add(stopwatch.take())  # the seconds that are not yet recorded
    launch.step_seconds = require(trainer, StepLogger).steps.step_seconds()
    with suppress(OSError):  # a run must not fail for the sake of these figures
        write_launches(state.folder, keeper.launches)
