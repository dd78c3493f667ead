"""Exact resume: a step's batches and random draws follow from the seed and the step's number."""

import logging
import math
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.parsing import lightning_getattr
from lightning_utilities import apply_to_collection
from torch import Tensor

from steadygpt.model.protocol import scored_count
from steadygpt.runs.checkpoint import OUR_KEY, Checkpoint, Extras
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import callbacks_of
from steadygpt.training.devices.hardware import loss_scaler
from steadygpt.training.overrides import overrides
from steadygpt.training.resume.length import RunLength
from steadygpt.training.resume.planning import (
    findings_kept,
    plan_steps,
    refuse_other_data,
    resume_from,
)
from steadygpt.training.resume.resuming import start_branch
from steadygpt.training.resume.seeding import reseed, run_seed
from steadygpt.training.scores.metrics import keeping_metrics
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of

log = logging.getLogger(__name__)


class Steps(Callback):
    """Feeds the planned steps to Lightning as one long epoch."""

    def __init__(self) -> None:
        # Set by the command, for the coming `trainer.fit`
        self.is_planned_ahead = False
        self.branch_of: dict[str, Any] | None = None  # until the parent's checkpoint is loaded

        # The place in the run
        self.epoch = 0
        self.passed_over = 0  # the windows that recovery has left out
        self.tuned: dict[str, Any] = {}  # what Lightning's finders have set
        self.fingerprint: str | None = None  # of a dataset of the user's own

        # The current batch
        self.begins_step = True  # no gradient is half gathered, and any due validation is done
        self.loss_weight = 1.0
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._loader_states: dict[int, Any] = {}  # after each of the latest steps
        self._begun = -1  # the latest step whose size is fixed, by the steps before it
        self._accumulation: int | None = None  # of that step
        self._asked: int | None = None  # an accumulation that must wait for the next step

    def _impose_plan(self, trainer: Trainer, is_new: bool = True) -> None:
        if is_new:
            plan_steps(trainer, trainer.lightning_module, loop.given_train_loader(trainer))
        loop.impose_limits(trainer, state_of(trainer).length.as_limits(trainer.enable_validation))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        loop.log_by_optimizer_step(trainer)
        if stage != "fit":
            return
        self._impose_plan(trainer, is_new=not self.is_planned_ahead)
        self._forget_steps()
        self.epoch = state_of(trainer).length.epoch_after(trainer.global_step)
        self.loss_weight = 1.0
        if not trainer.global_step:
            self.passed_over = 0
        loop.replace_train_loader(trainer, lambda: _RunLoader(self, trainer))
        names = (loop.tuned_setting(trainer, callback) for callback in callbacks_of(trainer))
        self._to_tune = [name for name in names if name]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = state_of(trainer)
        if any(isinstance(callback, loop.FINDERS) for callback in callbacks_of(trainer)):
            self.tuned = {name: lightning_getattr(pl_module, name) for name in self._to_tune}
            self._impose_plan(trainer)
            loop.forget_trials(trainer)
        assert state.stream is not None
        self.fingerprint = state.stream.fingerprint()
        if state.stream.caveat and trainer.is_global_zero:
            log.warning(state.stream.caveat)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop.show_epochs(trainer, math.ceil(state_of(trainer).length.epochs))
        loop.before_each_batch(trainer, lambda: self._hold_accumulation(trainer))
        for callback in callbacks_of(trainer):
            if type(callback).__module__.startswith("steadygpt."):
                loop.skip_empty_hooks(callback)
        if not loss_scaler(trainer):
            loop.allow_clipping(trainer.optimizers[0])
        is_ddp = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 2
        if is_ddp and not takes_blank_batch(trainer):
            weights = [weight for weight in pl_module.parameters() if weight.requires_grad]
            dry_run(trainer, lambda: sum(weight.sum() for weight in weights))

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        loop.restore(trainer)
        state = state_of(trainer)
        state.resumed = {}
        state.resumed_step = 0
        self.is_planned_ahead = False
        self._accumulation = None

    on_exception = teardown

    # Batches

    def batches(self, trainer: Trainer) -> Iterator[Any]:
        """A generator, since Lightning may call `iter` before it has restored the step."""
        state, is_trial = state_of(trainer), self not in callbacks_of(trainer)  # of a finder
        stream, saved = state.stream, state.resumed.get("loader_states")
        assert stream is not None
        place = self.passed_over, saved and saved[trainer.global_rank]
        batches = stream.batches(trainer, state.length, *place)
        self._tokens = self._windows = 0
        self._imposed = state.length, state.length.accumulation
        if state.resumed:  # what the hook set up is gone, unless its owner has saved that
            trainer.accumulate_grad_batches = state.length.accumulation_after(trainer.global_step)
            unsaved = [each for each in callbacks_of(trainer) if not _saves_state(each)]
            self._start_epoch(trainer, unsaved)
        planned = state.length
        while True:
            step = trainer.global_step
            if not is_trial:
                if not self._enter_epoch(trainer, state.length.epoch_after(step)):
                    return
                self._fix_size(trainer)
            if (stream.has_weight_changes or stream.augmented_share) and state.length != planned:
                planned = state.length  # the weights and the dropout now change at other places
                batches = stream.batches(trainer, planned, *place)
            its_batches = islice(batches, trainer.accumulate_grad_batches)
            if stream.scores_every_token:
                yield from its_batches
                continue
            self._loader_states, listed = {step: stream.state()}, list(its_batches)
            self._loader_states[step + 1] = stream.state()
            for batch, weight in zip(listed, self._weigh(trainer, listed), strict=True):
                self.loss_weight = weight
                yield batch

    def _enter_epoch(self, trainer: Trainer, epoch: int) -> bool:
        """False if a callback stops the run at the end of the epoch before."""
        while self.epoch < epoch:
            reseed(trainer.strategy.root_device, -3, self.epoch)
            loop.end_epoch(trainer)
            self.epoch += 1
            if trainer.should_stop:
                return False
            self._start_epoch(trainer, callbacks_of(trainer))
        return True

    def _start_epoch(self, trainer: Trainer, callbacks: list[Callback]) -> None:
        reseed(trainer.strategy.root_device, -4, self.epoch)
        loop.start_epoch(trainer, self.epoch, callbacks)

    def _weigh(self, trainer: Trainer, batches: list[Any]) -> list[float]:
        """Factors for the batches' mean losses, which make their mean the mean over all tokens."""
        state, count = state_of(trainer), len(batches) * distributed.world_size()
        scored = [int(scored_count(batch)) for batch in batches]
        total, tokens = distributed.total(sum(scored), sum(map(_count_tokens, batches)))
        self._tokens += tokens
        self._windows += count * state.length.batch_size
        if not (state.stream and state.stream.gives_our_windows):
            state.tokens_per_window = self._tokens / self._windows
        return [each * count / max(1, total) for each in scored]

    # A step's size, which a callback may change through `trainer.accumulate_grad_batches`

    def _hold_accumulation(self, trainer: Trainer) -> None:
        if self._accumulation and trainer.accumulate_grad_batches != self._accumulation:
            self._asked = trainer.accumulate_grad_batches
            trainer.accumulate_grad_batches = self._accumulation

    def _length_as_asked(self, trainer: Trainer) -> RunLength:
        """With the size that the next step will have."""
        state, step, asked = state_of(trainer), trainer.global_step, trainer.accumulate_grad_batches
        if asked == self._accumulation:
            asked = self._asked or asked
        if asked == state.length.accumulation_after(step):
            return state.length
        return state.length.with_accumulation(step, asked)

    def _fix_size(self, trainer: Trainer) -> None:
        state, step = state_of(trainer), trainer.global_step
        state.change_length(trainer, self._length_as_asked(trainer))
        length, self._asked, self._begun = state.length, None, step
        accumulation = self._accumulation = length.accumulation_after(step)
        if self._imposed != (length, accumulation):
            self._imposed = length, accumulation
            loop.resize_steps(trainer, accumulation, length.steps)
            loop.show_epochs(trainer, math.ceil(length.epochs))
        if length.sizes and trainer.enable_validation:
            loop.validate_after_this_step(trainer, length.validates_at(step + 1))

    # Training

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        loop.count_logged_steps(trainer)
        self._hold_accumulation(trainer)
        in_step = batch_idx % trainer.accumulate_grad_batches
        self.begins_step = in_step == 0
        place = in_step * trainer.world_size + trainer.global_rank
        reseed(trainer.strategy.root_device, trainer.global_step, place)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if (weight := self.loss_weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step >= state_of(trainer).length.steps:
            trainer.should_stop = True  # which also makes Lightning validate this step

    # Checkpoints

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state, step = state_of(trainer), trainer.global_step
        if not (state.planned and state.stream):  # it has only validated
            return
        # A size that was asked for during the last step would not be asked for again.
        is_asked = self._asked or self._accumulation not in (None, trainer.accumulate_grad_batches)
        if is_asked and self._begun < step < state.length.steps:
            state.change_length(trainer, self._length_as_asked(trainer))
        ours: Extras = checkpoint.setdefault(OUR_KEY, {})
        stated = loop.stated_limits(trainer).accumulate_grad_batches
        ours["windows_per_step"] = state.length.windows_per_step
        ours["windows_per_process"] = state.stream.batch_size * stated
        ours["step_sizes"] = [each for each in state.length.sizes if each[0] <= step]
        ours["epoch"], ours["seed"], ours["tuned"] = self.epoch, run_seed(), self.tuned
        ours["dataset"], ours["passed_over_sequences"] = self.fingerprint, self.passed_over
        if (of_loader := self._loader_states.get(step)) is not None:
            ours["loader_states"] = distributed.gather(of_loader)
        elif "loader_states" in state.resumed:  # no batch has been read since
            ours["loader_states"] = state.resumed["loader_states"]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state, text, path = state_of(trainer), text_of(trainer), Path(str(trainer.ckpt_path))
        if text and trainer.state.fn != "fit" and OUR_KEY in checkpoint:
            text.resume_from(Checkpoint(path, checkpoint).ours)  # so it scores the run's own split
        if not loop.is_resuming(trainer):
            return
        loaded = Checkpoint(path, checkpoint)
        if self.branch_of:  # only once: recovery loads the branch's own checkpoints
            start_branch(checkpoint, self.branch_of)
            self.branch_of = None
        if not self.is_planned_ahead:
            resume_from(trainer, pl_module, loaded)
            self._impose_plan(trainer)
            refuse_other_data(trainer, path)
        self.tuned = findings_kept(state)
        self.passed_over = loaded.ours.get("passed_over_sequences", 0)
        self.epoch = loaded.ours.get("epoch", state.length.epoch_after(loaded.step))
        loop.restate_progress(checkpoint, state.length.accumulation, self.epoch)


class _RunLoader:
    """Every batch of the run, from the Trainer's current step on."""

    def __init__(self, steps: Steps, trainer: Trainer) -> None:
        if steps not in callbacks_of(trainer):  # a finder has put them aside, and tries a size
            plan_steps(trainer, trainer.lightning_module, loop.given_train_loader(trainer))
        self.steps, self.trainer, self.state = steps, trainer, state_of(trainer)
        self.dataset = range(self.state.length.windows_per_epoch)  # where BatchSizeFinder stops

    def __len__(self) -> int:
        steps = max(self.state.length.steps, self.trainer.max_steps)
        return steps * self.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Any]:
        return self.steps.batches(self.trainer)

    # Lightning warns about resuming a loader that lacks these two.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def takes_blank_batch(trainer: Trainer) -> bool:
    """Whether a dry run may call the step. One of the user's own must see real batches alone."""
    stream = state_of(trainer).stream
    has_own_batches = text_of(trainer) and not (stream and stream.gives_our_windows)
    return not (has_own_batches or overrides(trainer.lightning_module, "training_step"))


def dry_run(trainer: Trainer, loss: Callable[[], Any]) -> None:
    """A forward and backward pass that leaves no trace in weights, buffers, metrics or gradients.

    DDP regroups the gradients once, after its first pass, which changes the order in which three or
    more processes add them up. A resumed run's first step would round unlike an unbroken run's.
    """
    module = trainer.lightning_module
    buffers = [buffer.clone() for buffer in module.buffers()]
    with keeping_metrics(module):
        loop.as_step(trainer, loss).backward()
    module.zero_grad()
    for buffer, before in zip(module.buffers(), buffers, strict=True):
        buffer.copy_(before)


def _saves_state(callback: Callback) -> bool:
    return type(callback).state_dict is not Callback.state_dict


def _count_tokens(batch: Any) -> int:
    """The batch's first tensor is taken for its inputs."""
    sizes: list[int] = []
    apply_to_collection(batch, Tensor, lambda tensor: sizes.append(tensor.numel()))
    return next(iter(sizes), 0)
