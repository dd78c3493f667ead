"""Clocks for the runs that are measured. They use only Lightning's hooks, so any version has them.

A suite names them in `--trainer.callbacks`, and does not import them, since they load torch.
"""

import copy
import statistics
import time
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.child import report


class StepClock(Callback):
    """Reports the median seconds of a whole step, and of its forward and backward passes."""

    UNTIMED_STEPS = 2  # these compile, and allocate the optimizer's state

    def __init__(self) -> None:
        self.step_starts: list[float] = []
        self.passes_seconds: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.step_starts.append(time.perf_counter())

    def on_after_backward(self, *_: Any) -> None:
        self.passes_seconds.append(time.perf_counter() - self.step_starts[-1])

    def on_train_end(self, *_: Any) -> None:
        """Report the medians, which a pause for a validation does not move."""
        step_seconds = [later - earlier for earlier, later in pairwise(self.step_starts)]
        report(
            {
                "step_seconds": statistics.median(step_seconds[self.UNTIMED_STEPS :]),
                "passes_seconds": statistics.median(self.passes_seconds[self.UNTIMED_STEPS :]),
            }
        )


class SaveClock(Callback):
    """Reports how long training waits for the saves that follow a validation."""

    def __init__(self) -> None:
        self.validation_ended: float | None = None
        self.waits_seconds: list[float] = []

    def on_validation_end(self, *_: Any) -> None:
        self.validation_ended = time.perf_counter()  # Lightning calls the savers last

    def on_train_batch_start(self, *_: Any) -> None:
        """Note the wait, if this is the first step after a validation."""
        if self.validation_ended:
            self.waits_seconds.append(time.perf_counter() - self.validation_ended)
        self.validation_ended = None

    def on_train_end(self, *_: Any) -> None:
        report({"wait_seconds": statistics.median(self.waits_seconds)})


class BareLoopTurns(Callback):
    """Lets a bare loop on a copy of the network take turns with the trainer, and times both."""

    TURN_STEPS = 10

    def __init__(self) -> None:
        self.trainer_turns_seconds: list[float] = []
        self.bare_turns_seconds: list[float] = []
        self.trainer_turn_began: float | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.network = copy.deepcopy(module.network)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), fused=True)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        """End the trainer's turn if it is over, and take the bare loop's on this batch."""
        if trainer.global_step % self.TURN_STEPS:
            return
        began = time.perf_counter()
        if self.trainer_turn_began:
            self.trainer_turns_seconds.append(began - self.trainer_turn_began)
        inputs, targets = batch
        for _ in range(self.TURN_STEPS):
            loss = self.network.loss(inputs, targets) / targets.numel()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.trainer_turn_began = time.perf_counter()
        self.bare_turns_seconds.append(self.trainer_turn_began - began)

    def on_train_end(self, *_: Any) -> None:
        """Report the medians, without the first turns, which warm up."""
        trainer_seconds = self.trainer_turns_seconds[1:]
        bare_seconds = self.bare_turns_seconds[1:]
        pairs = zip(trainer_seconds, bare_seconds, strict=False)  # the last turn has no end
        report(
            {
                "trainer_ms": 1000 * statistics.median(trainer_seconds) / self.TURN_STEPS,
                "bare_ms": 1000 * statistics.median(bare_seconds) / self.TURN_STEPS,
                "ratio": statistics.median(trainer / bare for trainer, bare in pairs),
            }
        )
