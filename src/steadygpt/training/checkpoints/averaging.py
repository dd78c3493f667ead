"""Ending a run on the mean of its last steps' weights."""

import logging
import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from steadygpt.settings import AveragingSettings
from steadygpt.training.checkpoints.saving import writes_shards
from steadygpt.training.distributed import full_tensor, host_copy, is_sharded
from steadygpt.training.distributed.cutting import shard_like
from steadygpt.training.network.parameters import trained_parameters
from steadygpt.training.state import state_of

log = logging.getLogger(__name__)


class WeightAverage(Callback):
    """The mean of the last steps' weights, as the final model. See `AveragingSettings`."""

    def __init__(self, last: int | float = AveragingSettings.last) -> None:
        """Average the `last` so many steps, or below 1 that fraction of the run."""
        AveragingSettings(last)  # raises if `last` is not valid
        self.last = last
        # The mean so far. After the last step it changes places with the trained weights, which
        # are kept so that a longer run goes on from them.
        self._weights: list[Tensor] = []
        self._module_holds_mean = False
        self._first_step = 0  # the first step whose weights go into the mean
        self._count = 0  # of the steps in the mean so far
        self._run_steps = 0  # the run's length, for which the first step was chosen

    @property
    def state_key(self) -> str:
        return "averaging"

    def first_step(self, steps: int) -> int:
        """Return the first step that is averaged in a run of `steps`, counting from 1."""
        is_fraction = self.last < 1
        # The 1e-9 keeps 0.07 * 100, which is 7.000000000000001, from being rounded up to 8.
        averaged_steps = math.ceil(self.last * steps - 1e-9) if is_fraction else int(self.last)
        return max(1, steps - averaged_steps + 1)

    def follow_length(self, trainer: Trainer, steps_done: int) -> None:
        """Choose anew the step at which averaging starts, if the run's total steps have changed.

        A time budget, or a change in the tokens per step, can do that in mid-run. If averaging
        cannot start where `last` asks, update `last` and the saved config to match.
        """
        state = state_of(trainer)
        steps = state.length.steps
        if steps == self._run_steps:
            return
        planned_first = self.first_step(steps)
        earliest_possible = steps_done + 1  # the weights of earlier steps are gone
        is_averaging = self._count > 0  # then the mean keeps its first step
        actual_first = self._first_step if is_averaging else max(planned_first, earliest_possible)
        if actual_first != planned_first:
            self.last = steps - actual_first + 1
            state.change_settings(trainer, {"averaging.last": self.last})
        self._run_steps = steps
        self._first_step = actual_first

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the run's length and parameters, and move a checkpoint's mean to their device."""
        self._run_steps = state_of(trainer).length.steps
        self._strategy = trainer.strategy
        self._parameters: list[Tensor] = list(trained_parameters(pl_module).values())
        # `_weights` is empty unless a checkpoint has filled it, hence `strict=False`.
        self._weights = [
            shard_like(parameter, weight).to(parameter.device, parameter.dtype).clone()
            for parameter, weight in zip(self._parameters, self._weights, strict=False)
        ]
        self._has_begun = False  # `_begin` waits for the first batch

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        """Set the mean up at the first batch of a `fit`, and then follow the run's length.

        `_begin` may change the module's weights, so it waits until here. In `on_train_start`, a
        resumed run saves its checkpoint again, and that save must hold the weights as they were.
        """
        if self._has_begun:
            self.follow_length(trainer, trainer.global_step)
        else:
            self._has_begun = True
            self._begin(trainer)

    def _begin(self, trainer: Trainer) -> None:
        """Continue the mean from a checkpoint if it still fits the run, or else start a new one."""
        self._run_steps = state_of(trainer).length.steps
        planned_first = self.first_step(self._run_steps)
        steps_done = trainer.global_step
        # A finished run left the mean in the module. To train on, put the trained weights back.
        if self._module_holds_mean:
            self._swap()

        # A stored mean goes on only if it began at the planned step or later, since no step can be
        # taken out of a mean. A resume that lengthens the run moves the planned step later.
        can_go_on = self._weights and planned_first <= self._first_step <= steps_done
        if not can_go_on:
            self._weights = []
            self._count = 0
            self._first_step = max(planned_first, steps_done + 1)
        if self._first_step != planned_first:
            log.info(
                "The average begins at step %d, not %d, since the earlier weights are gone.",
                self._first_step,
                planned_first,
            )

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        """Add the weights to the mean, once after each optimizer step that is averaged."""
        next_step_to_add = self._first_step + self._count
        # This hook runs after every batch, so under accumulation it sees a step several times.
        if trainer.global_step == next_step_to_add:
            self._add_to_mean(trainer)
        self.follow_length(trainer, trainer.global_step)

    def _add_to_mean(self, trainer: Trainer) -> None:
        """Add this step's weights to the mean, and after the last step give it to the module."""
        self._count += 1
        if self._weights:  # mean += (parameter - mean) / count
            torch._foreach_lerp_(self._weights, self._parameters, 1 / self._count)
        else:
            self._weights = [parameter.detach().clone() for parameter in self._parameters]
        if trainer.global_step == self._run_steps:
            self._swap()  # before the last validation, which scores and saves the mean

    @torch.no_grad()
    def _swap(self) -> None:
        """Exchange the trained weights and the mean. The module holds one, and this the other."""
        for parameter, weight in zip(self._parameters, self._weights, strict=True):
            before = parameter.detach().clone()
            parameter.copy_(weight)
            weight.copy_(before)
        self._module_holds_mean = not self._module_holds_mean

    def _for_saving(self, weight: Tensor) -> Tensor | None:
        """Return a weight in the form in which the checkpoint stores it.

        For a checkpoint in one file, a sharded weight is gathered in the first process, and the
        other processes get None.
        """
        if not is_sharded(weight) or writes_shards(self._strategy):
            return weight
        gathered = full_tensor(weight)  # in which every process must take part
        return host_copy(gathered) if self._strategy.is_global_zero else None

    def state_dict(self) -> dict[str, Any]:
        """Save the mean so far, or the trained weights once the module itself holds the mean."""
        if not self._weights:
            return {}
        weights = [self._for_saving(weight) for weight in self._weights]
        key = "trained_weights" if self._module_holds_mean else "mean"
        return {"first_step": self._first_step, "count": self._count, key: weights}

    def on_load_checkpoint(self, trainer: Trainer, *args: Any) -> None:
        """Forget the mean, in case the checkpoint is from before the averaging began.

        Such a checkpoint has no state of ours, so Lightning will not call `load_state_dict`.
        """
        self._weights = []
        self._module_holds_mean = False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the mean so far, or the trained weights of a run that has ended on the mean."""
        self._first_step = state_dict["first_step"]
        self._count = state_dict["count"]
        self._module_holds_mean = "trained_weights" in state_dict
        self._weights = state_dict["trained_weights" if self._module_holds_mean else "mean"]
