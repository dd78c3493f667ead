"""Exact resume: a step's batches and random draws follow from the seed and the step's number."""

import logging
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.parsing import lightning_getattr
from torch import Tensor

from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import callbacks_of
from steadygpt.training.devices.hardware import loss_scaler
from steadygpt.training.resume.length import RunLength
from steadygpt.training.resume.planning import plan_steps
from steadygpt.training.resume.seeding import (
    ENDING_EPOCH,
    MOVING_BATCH,
    STARTING_EPOCH,
    reseed,
    run_seed,
)
from steadygpt.training.resume.streams import Stream
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of

if TYPE_CHECKING:
    from steadygpt.runs.extras import Extras
    from steadygpt.training.resume.batch_weights import BatchWeights

log = logging.getLogger(__name__)


class Steps(Callback):
    """Feeds the planned steps to Lightning as one long epoch.

    It reseeds before each batch, calls the hooks at the ends of the data's epochs, weighs the
    batches of a step by their tokens, and saves its place in the data.
    """

    def __init__(self) -> None:
        # Set by the command, for the coming `trainer.fit`
        self.is_planned_ahead = False  # True if the run's steps are worked out before `setup`
        self.branch_of: dict[str, Any] | None = None  # until the parent's checkpoint is loaded

        # The place in the run
        self.epoch = 0
        self.skipped_windows = 0  # left out by a callback, after the loss blew up
        self.tuned: dict[str, Any] = {}  # what Lightning's finders have set
        self.fingerprint: str | None = None  # of a dataset of the user's own

        # The current batch
        self.begins_step = True  # whether it is the first of the batches that a step accumulates
        self.loss_weight = 1.0
        self._reset_step_state()

    def _reset_step_state(self) -> None:
        """Clear what is known of the step under way, before a `trainer.fit` begins."""
        # The loader's state before and after the current step, keyed by `global_step`.
        self._loader_states: dict[int, Any] = {}
        self._sized_at_step = -1  # `global_step` when the current step's size was fixed
        self._accumulation: int | None = None  # the batches in the current step
        self._deferred_accumulation: int | None = None  # requested in mid-step, for the next step

    # Before and after training

    def _impose_plan(self, trainer: Trainer) -> None:
        """Set the Trainer's limits so that it runs the planned steps as one long epoch."""
        loop.impose_limits(trainer, state_of(trainer).length.as_limits(trainer.enable_validation))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Prepare a `fit`: plan the steps, set the Trainer's limits, and wrap the user's loader."""
        loop.log_by_optimizer_step(trainer)
        if stage != "fit":
            return
        if not self.is_planned_ahead:  # the command line plans before it calls `trainer.fit`
            _plan(trainer)
        self._impose_plan(trainer)
        self._reset_step_state()
        self.epoch = state_of(trainer).length.epoch_after(trainer.global_step)
        self.loss_weight = 1.0
        if not trainer.global_step:  # a new run has skipped no windows yet
            self.skipped_windows = 0
        loop.replace_train_loader(trainer, lambda: _RunLoader(self, trainer))
        # The settings that a batch-size or learning-rate finder will change, for `on_fit_start`.
        names = (loop.tuned_setting(trainer, callback) for callback in callbacks_of(trainer))
        self._names_to_tune = [name for name in names if name]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Plan again if one of Lightning's finders has run, and fingerprint the dataset."""
        if any(isinstance(callback, loop.FINDERS) for callback in callbacks_of(trainer)):
            self.tuned = {name: lightning_getattr(pl_module, name) for name in self._names_to_tune}
            _plan(trainer)
            self._impose_plan(trainer)
            loop.forget_trials(trainer)
        stream = state_of(trainer).stream
        assert stream is not None
        self.fingerprint = stream.fingerprint()
        if stream.caveat and trainer.is_global_zero:
            log.warning(stream.caveat)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the last changes to Lightning's loop, and bring DDP past its first pass."""
        loop.show_epochs(trainer, math.ceil(state_of(trainer).length.epochs))
        # This runs after every `on_train_batch_start`, any of which may change the accumulation.
        loop.before_each_batch(trainer, lambda: self._defer_size_change(trainer))
        for callback in callbacks_of(trainer):
            if type(callback).__module__.startswith("steadygpt."):
                loop.skip_empty_hooks(callback)  # saves Lightning's overhead on every batch
        # Lightning refuses to clip with a fused optimizer, which is unsafe only under fp16 scaling.
        if not loss_scaler(trainer):
            loop.allow_clipping(trainer.optimizers[0])

        # A dry run uses up DDP's first pass, which rounds differently.
        needs_dry_run = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 2
        if needs_dry_run:
            from steadygpt.training.resume.dry_run import dry_run_on_weights

            dry_run_on_weights(trainer)

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Give the Trainer its own settings back, and forget what held for this `fit` alone."""
        loop.restore(trainer)
        state = state_of(trainer)
        state.resumed = {}
        state.resumed_step = 0
        self.is_planned_ahead = False
        self._accumulation = None

    on_exception = teardown

    # Batches

    def batches(self, trainer: Trainer) -> Iterator[Any]:
        """Yield this process's batches, one step's after another, from the current step on.

        Lightning asks for a step's first batch right after the previous step. So this is also where
        an epoch is ended, and where the next step's size is fixed.

        This must be a generator: Lightning may call `iter` before it has restored `global_step`.
        """
        state = state_of(trainer)
        stream = state.stream
        assert stream is not None
        # Lightning's batch-size and learning-rate finders remove the callbacks for their trials.
        is_finders_trial = self not in callbacks_of(trainer)

        skipped_windows = self.skipped_windows
        saved_states = state.resumed.get("loader_states")
        loader_state = saved_states[trainer.global_rank] if saved_states else None
        batches = stream.batches(trainer, state.length, skipped_windows, loader_state)
        self._weights: BatchWeights | None = None
        # The run's length and the accumulation that Lightning has been given.
        self._imposed_size = (state.length, state.length.accumulation)
        if state.resumed:
            self._reenter_epoch(trainer)
        length_in_stream = state.length  # as it was when the stream was last started

        while True:
            step = trainer.global_step
            if not is_finders_trial:
                if not self._advance_to_epoch(trainer, state.length.epoch_after(step)):
                    return  # a callback has stopped the run at an epoch's end
                self._settle_step_size(trainer)

            # The stream has worked out at which window the sources' weights change, or augmentation
            # ends. A new step size moves those windows, so the stream must then be started again.
            depends_on_step_size = stream.has_weight_changes or stream.augmented_share
            if depends_on_step_size and state.length != length_in_stream:
                length_in_stream = state.length
                batches = stream.batches(trainer, state.length, skipped_windows, loader_state)

            batches_of_step: Iterator[Any] = islice(batches, trainer.accumulate_grad_batches)
            if not stream.scores_every_token:  # or else they need no weights, and save no state
                batches_of_step = self._weighted_batches(trainer, stream, batches_of_step)
            for index_in_step, batch in enumerate(batches_of_step):
                # `on_before_batch_transfer` and its like run before `on_train_batch_start` seeds.
                place = _place_in_step(trainer, index_in_step)
                reseed(trainer.strategy.root_device, MOVING_BATCH, step, place)
                yield batch

    def _weighted_batches(
        self, trainer: Trainer, stream: Stream, batches_of_step: Iterator[Any]
    ) -> Iterator[Any]:
        """Read a whole step's batches ahead, and yield each with `loss_weight` set for it.

        Padding leaves batches with different numbers of scored tokens. Each weight depends on the
        whole step's count.
        """
        # A checkpoint may be saved before or after this step, so keep the loader's state for both.
        step = trainer.global_step
        state_before = stream.state()
        batches = list(batches_of_step)
        self._loader_states = {step: state_before, step + 1: stream.state()}

        from steadygpt.training.resume.batch_weights import BatchWeights

        self._weights = self._weights or BatchWeights()
        for batch, weight in zip(batches, self._weights.of_step(trainer, batches), strict=True):
            self.loss_weight = weight
            yield batch

    # The data's epochs

    def _advance_to_epoch(self, trainer: Trainer, epoch: int) -> bool:
        """Call the epochs' hooks until `epoch` has begun. Return False if one stops the run."""
        while self.epoch < epoch:
            reseed(trainer.strategy.root_device, ENDING_EPOCH, self.epoch)
            loop.end_epoch(trainer)
            self.epoch += 1
            if trainer.should_stop:
                return False
            self._start_epoch(trainer, callbacks_of(trainer))
        return True

    def _start_epoch(self, trainer: Trainer, callbacks: list[Callback]) -> None:
        """Call `on_train_epoch_start` of these callbacks and the module, with the epoch's seed."""
        reseed(trainer.strategy.root_device, STARTING_EPOCH, self.epoch)
        loop.start_epoch(trainer, self.epoch, callbacks)

    def _reenter_epoch(self, trainer: Trainer) -> None:
        """After a resume, restore the accumulation and call `on_train_epoch_start` again.

        Whatever those hooks set up for the epoch was lost with the old process. A callback with a
        `state_dict` is not called, since the checkpoint has restored that callback already.
        """
        length = state_of(trainer).length
        trainer.accumulate_grad_batches = length.accumulation_after(trainer.global_step)
        stateless = [callback for callback in callbacks_of(trainer) if not _saves_state(callback)]
        self._start_epoch(trainer, stateless)

    # A step's size, which a callback may change through `trainer.accumulate_grad_batches`

    def _defer_size_change(self, trainer: Trainer) -> None:
        """Undo a change of the accumulation within a step, and keep it for the next step.

        Lightning finds a step's end by the accumulation, so that must not change within a step.
        """
        if self._accumulation and trainer.accumulate_grad_batches != self._accumulation:
            self._deferred_accumulation = trainer.accumulate_grad_batches
            trainer.accumulate_grad_batches = self._accumulation

    def _plan_with_requested_accumulation(self, trainer: Trainer) -> RunLength:
        """Return the run's length, with the latest requested accumulation from this step on."""
        requested = trainer.accumulate_grad_batches
        has_newer_request = requested != self._accumulation
        if self._deferred_accumulation and not has_newer_request:
            requested = self._deferred_accumulation
        length = state_of(trainer).length
        step = trainer.global_step
        if requested == length.accumulation_after(step):
            return length
        return length.with_accumulation(step, requested)

    def _settle_step_size(self, trainer: Trainer) -> None:
        """Settle the size of the step that begins now, and tell Lightning if that has changed."""
        state = state_of(trainer)
        step = trainer.global_step
        state.change_length(trainer, self._plan_with_requested_accumulation(trainer))
        length = state.length
        accumulation = length.accumulation_after(step)
        self._accumulation = accumulation
        self._deferred_accumulation = None
        self._sized_at_step = step

        if self._imposed_size != (length, accumulation):  # what Lightning was last told
            self._imposed_size = (length, accumulation)
            loop.resize_steps(trainer, accumulation, length.steps)
            loop.show_epochs(trainer, math.ceil(length.epochs))
        # Lightning validates every so many batches, which is wrong once the step size has changed.
        if length.sizes and trainer.enable_validation:  # `sizes` lists the changes of size
            loop.validate_after_this_step(trainer, length.validates_at(step + 1))

    def _plan_pending_size(self, trainer: Trainer) -> None:
        """Put into the plan any step size that a callback asked for during the step just ended.

        Normally the plan is updated when the next step begins. But a checkpoint is saved before
        that, and must hold the new size: after a resume, the callback will not ask again.
        """
        state = state_of(trainer)
        # `_accumulation` is the size of the step just ended, or None if no step has begun.
        has_changed = self._accumulation not in (None, trainer.accumulate_grad_batches)
        is_pending = self._deferred_accumulation or has_changed
        # The next step's size must still be open, and the run must have a next step.
        is_before_next_step = self._sized_at_step < trainer.global_step < state.length.steps
        if is_pending and is_before_next_step:
            state.change_length(trainer, self._plan_with_requested_accumulation(trainer))

    # Training

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Note whether this batch begins a step, and seed its random draws, like dropout's."""
        loop.count_logged_steps(trainer)  # corrects a counter that a resume may leave too high
        self._defer_size_change(trainer)  # the next line needs this step's own accumulation
        index_in_step = batch_idx % trainer.accumulate_grad_batches
        self.begins_step = index_in_step == 0
        place = _place_in_step(trainer, index_in_step)
        reseed(trainer.strategy.root_device, trainer.global_step, place)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Scale the batch's gradient by its weight. This hook cannot replace the loss itself."""
        weight = self.loss_weight
        if weight != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step >= state_of(trainer).length.steps:
            trainer.should_stop = True  # which also makes Lightning validate this step

    # Checkpoints

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Save the steps' sizes and the place in the data."""
        state = state_of(trainer)
        if not (state.planned and state.stream):  # it has only validated
            return
        self._plan_pending_size(trainer)
        step = trainer.global_step
        stated_accumulation = loop.stated_limits(trainer).accumulate_grad_batches
        sizes_so_far = [(start, windows) for start, windows in state.length.sizes if start <= step]

        extras: Extras = checkpoint.setdefault(OUR_KEY, {})
        # In sequences: a step over all processes, and one process's part by the user's settings.
        extras["windows_per_step"] = state.length.windows_per_step
        extras["windows_per_process"] = state.stream.batch_size * stated_accumulation
        extras["step_sizes"] = sizes_so_far
        extras["epoch"] = self.epoch
        extras["seed"] = run_seed()
        extras["tuned"] = self.tuned  # a batch size or learning rate that Lightning has found
        extras["dataset"] = self.fingerprint
        extras["passed_over_sequences"] = self.skipped_windows

        # Only a loader with its own `state_dict` has a state. The checkpoint has one for each rank.
        loader_state = self._loader_states.get(step)
        if loader_state is not None:
            extras["loader_states"] = distributed.gather(loader_state)
        elif "loader_states" in state.resumed:  # no batch has been read since the resume
            extras["loader_states"] = state.resumed["loader_states"]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Go on from a checkpoint's place, and rewrite the counters that Lightning loads next."""
        from steadygpt.runs.checkpoint import Checkpoint

        path = Path(str(trainer.ckpt_path))
        text = text_of(trainer)
        # `validate` and `test` must split and tokenize the text as the checkpoint's run did.
        if text and trainer.state.fn != "fit" and OUR_KEY in checkpoint:
            text.resume_from(Checkpoint(path, checkpoint).extras)
        if not loop.is_resuming(trainer):
            return
        from steadygpt.training.resume import taking_up

        loaded = Checkpoint(path, checkpoint)
        if self.branch_of:  # this is a new run that goes on from another run's checkpoint
            from steadygpt.training.resume.resuming import start_branch

            start_branch(checkpoint, self.branch_of)
            self.branch_of = None  # any checkpoint that is loaded later is the branch's own
        # Unless the command planned the steps, `setup` had to plan them without the checkpoint.
        if not self.is_planned_ahead:
            taking_up.resume_from(trainer, pl_module, loaded)
            _plan(trainer)
            self._impose_plan(trainer)
            taking_up.refuse_other_data(trainer, path)

        state = state_of(trainer)
        self.tuned = taking_up.findings_kept(state)
        self.skipped_windows = loaded.extras.get("passed_over_sequences", 0)
        self.epoch = loaded.extras.get("epoch", state.length.epoch_after(loaded.step))
        loop.restate_progress(checkpoint, state.length.accumulation, self.epoch)


class _RunLoader:
    """The loader that Lightning is given: every batch of the run, from the current step on."""

    def __init__(self, steps: Steps, trainer: Trainer) -> None:
        """Plan the steps again in a trial of Lightning's tuner, which may change the batch size."""
        is_finders_trial = steps not in callbacks_of(trainer)  # a finder removes the callbacks
        if is_finders_trial:
            _plan(trainer)
        self.steps = steps
        self.trainer = trainer
        self.state = state_of(trainer)
        # BatchSizeFinder tries no batch that is larger than this.
        self.dataset = range(self.state.length.windows_per_epoch)

    def __len__(self) -> int:
        """Count the run's batches. Lightning's tuner may set `max_steps` above the run's steps."""
        steps = max(self.state.length.steps, self.trainer.max_steps)
        return steps * self.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Any]:
        return self.steps.batches(self.trainer)

    # Lightning warns about resuming a loader that lacks these two.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _plan(trainer: Trainer) -> None:
    """Plan the run's steps from the user's training loader, and keep the plan in its state."""
    plan_steps(trainer, trainer.lightning_module, loop.given_train_loader(trainer))


def _place_in_step(trainer: Trainer, index_in_step: int) -> int:
    """Number a batch among all processes' in its step, to seed it alike on any number of them."""
    return index_in_step * trainer.world_size + trainer.global_rank


def _saves_state(callback: Callback) -> bool:
    """Tell whether the callback overrides `state_dict`, so that a checkpoint restores it."""
    return type(callback).state_dict is not Callback.state_dict
