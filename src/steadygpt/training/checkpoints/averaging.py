"""Ending a run on the mean of its last steps' weights."""

import logging
import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from steadygpt.settings import AveragingSettings
from steadygpt.training.checkpoints.saving import writes_shards
from steadygpt.training.distributed import full_tensor, host_copy, is_sharded, shard_like
from steadygpt.training.network.parameters import trained_parameters
from steadygpt.training.state import state_of

log = logging.getLogger(__name__)


class WeightAverage(Callback):
    """The mean of the last steps' weights, as the final model. See `AveragingSettings`."""

    def __init__(self, last: int | float = AveragingSettings.last) -> None:
        AveragingSettings(last)  # which checks it
        self.last = last
        # The mean so far. After the last step it changes places with the trained weights, which
        # are kept so that a longer run goes on from them.
        self._weights: list[Tensor] = []
        self._swapped = False
        self._first_step = self._count = self._steps = 0

    @property
    def state_key(self) -> str:
        return "averaging"

    def first_step(self, steps: int) -> int:
        """The first step whose weights count, in a run of `steps`."""
        count = int(self.last) if self.last >= 1 else math.ceil(self.last * steps - 1e-9)
        return max(1, steps - count + 1)

    def follow_length(self, trainer: Trainer, done: int) -> None:
        """For a new length in mid-run. `last` then gives the same first step from the start."""
        state = state_of(trainer)
        if (steps := state.length.steps) == self._steps:
            return
        first = self._first_step if self._count else max(self.first_step(steps), done + 1)
        if first != self.first_step(steps):
            self.last = steps - first + 1
            state.change_settings(trainer, {"averaging.last": self.last})
        self._steps, self._first_step = steps, first

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps, self._strategy = state_of(trainer).length.steps, trainer.strategy
        self._parameters: list[Tensor] = list(trained_parameters(pl_module).values())
        self._weights = [
            shard_like(parameter, weight).to(parameter.device, parameter.dtype).clone()
            for parameter, weight in zip(self._parameters, self._weights, strict=False)
        ]
        self._has_begun = False

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        """Not earlier: a resumed run first saves its checkpoint again, as it found it."""
        if self._has_begun:
            self.follow_length(trainer, trainer.global_step)
            return
        self._steps = state_of(trainer).length.steps
        self._has_begun, planned, done = True, self.first_step(self._steps), trainer.global_step
        if self._swapped:
            self._swap()
        if not (self._weights and planned <= self._first_step <= done):
            self._weights, self._first_step, self._count = [], max(planned, done + 1), 0
        if self._first_step != planned:
            log.info(
                "The average begins at step %d, not %d, since the earlier weights are gone.",
                *(self._first_step, planned),
            )

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step == self._first_step + self._count:  # not while it accumulates
            self._add(trainer)
        self.follow_length(trainer, trainer.global_step)

    def _add(self, trainer: Trainer) -> None:
        self._count += 1
        if self._weights:
            torch._foreach_lerp_(self._weights, self._parameters, 1 / self._count)
        else:
            self._weights = [parameter.detach().clone() for parameter in self._parameters]
        if trainer.global_step == self._steps:
            self._swap()  # before the last validation, which scores and saves the mean

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, weight in zip(self._parameters, self._weights, strict=True):
            before = parameter.detach().clone()
            parameter.copy_(weight)
            weight.copy_(before)
        self._swapped = not self._swapped

    def _gathered(self, weight: Tensor) -> Tensor | None:
        if not is_sharded(weight) or writes_shards(self._strategy):
            return weight
        gathered = full_tensor(weight)
        return host_copy(gathered) if self._strategy.is_global_zero else None

    def state_dict(self) -> dict[str, Any]:
        if not self._weights:
            return {}
        weights = [self._gathered(weight) for weight in self._weights]
        which = "trained_weights" if self._swapped else "mean"
        return {"first_step": self._first_step, "count": self._count, which: weights}

    def on_load_checkpoint(self, trainer: Trainer, *args: Any) -> None:
        self._weights, self._swapped = [], False  # one from before the mean began has no state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_step, self._count = state_dict["first_step"], state_dict["count"]
        self._swapped = "trained_weights" in state_dict
        self._weights = state_dict["trained_weights" if self._swapped else "mean"]
