"""Skipping a spike, and going back to the last good checkpoint after a blow-up.

Every decision follows from figures that are the same in all ranks and from state that is saved. So
the ranks agree, and a resumed run decides as an unbroken one would.

A *spike* is one step with an unusually high loss or gradient norm. A *blow-up* is a loss that is
not finite or stays far too high. `good.ckpt` is the latest checkpoint from before any such trouble.
An *event* records one skip, one going back, or giving up.

`settings.window` is a number of recent steps. Elsewhere, a *window* is one training sequence.
`checkpoint.extras`, under `OUR_KEY`, is what steadygpt adds to Lightning's checkpoint.
"""

import math
from collections import deque
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from steadygpt.addons.recovery import RecoverySettings
from steadygpt.errors import Diverged, RunError, UserError, agreed
from steadygpt.model.protocol import is_pair
from steadygpt.runs.checkpoint import Checkpoint, read_checkpoint
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.runs.events import Event, summary_of
from steadygpt.runs.layout import step_in_name
from steadygpt.seams.callbacks import Row
from steadygpt.support import display
from steadygpt.support.files import make_folder, remove, write_text
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import require
from steadygpt.training.checkpoints.keeping import LastCheckpoint
from steadygpt.training.checkpoints.saving import store_of
from steadygpt.training.devices.hardware import loss_scaler
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.network.parameters import free_gradients
from steadygpt.training.optimizers.hooks import before_update
from steadygpt.training.resume.steps import Steps
from steadygpt.training.run import Run
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import tokenizer_of

STEPS_IN_THE_BEST = 16  # the best loss is a mean over this many steps, so that no luck sets it
# Steady values have a tiny deviation, so a spike must also be this many times their mean.
LEAST_LOSS_FACTOR = 1.1
LEAST_GRADIENT_FACTOR = 3.0


class _Figures(NamedTuple):
    """What is remembered of a recent step."""

    loss: float
    grad_norm: float


class Recovery(Callback):
    """Skips the update of a spike, keeps `good.ckpt`, and goes back to it after a blow-up.

    Switched off on a resume, it only keeps up what an earlier launch has decided.
    """

    def __init__(self, settings: RecoverySettings) -> None:
        self.settings = settings
        self.events: list[Event] = []
        self._recent: deque[_Figures] = deque(maxlen=settings.window)
        self._best_loss = math.inf
        self._steps_far_above_best = 0  # in a row, up to now
        self._has_updated = True  # whether any update has been applied since the last going back
        self._step_batches: list[Any] = []
        self._windows_to_skip: int | None = None  # in the whole run; set while it goes back
        self._starts_branch = False  # a new run, from another run's checkpoint

    def join(self, run: Run) -> None:
        """Refuse a run without checkpoints, and read a resumed run's events for its summary.

        This is called before training starts, and so before Lightning loads the checkpoint.
        """
        if self.settings.enabled and not run.callback(LastCheckpoint):
            raise UserError("recovery needs checkpoints. Leave trainer.enable_checkpointing on.")
        self._starts_branch = run.start.is_branch  # a new run from another run's checkpoint
        stored = run.checkpoint.extras.get("recovery", {}) if run.checkpoint else {}
        self.events = [Event(**event) for event in stored.get("events", ())]

    def summary_rows(self) -> list[Row]:
        """Return a row on the events so far for the run's printed summary, or no row."""
        return [("Recovery", summary_of(self.events))] if self.events else []

    def as_recorded(self) -> dict[str, Any]:
        """Return recovery's entries of `run.json`."""
        return {"events": [asdict(event) for event in self.events]}

    @property
    def lr_scale(self) -> float:
        """What the schedule's learning rate is multiplied by, after the tries so far."""
        return self.events[-1].lr_scale if self.events else 1.0

    # State

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Store the events and the recent losses, so that a resumed run judges steps alike."""
        checkpoint.setdefault(OUR_KEY, {})["recovery"] = {
            "events": [asdict(event) for event in self.events],
            "recent": [tuple(figures) for figures in self._recent],
            "best": self._best_loss,
            "bad_steps": self._steps_far_above_best,
            "has_updated": self._has_updated,
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore the recent losses and gradient norms, on a resume or a rollback to `good.ckpt`.

        A rollback keeps the events in memory, since the checkpoint lacks the latest of them.
        """
        if not loop.is_resuming(trainer):
            return
        stored = checkpoint[OUR_KEY].get("recovery", {})
        self._recent.clear()
        self._recent.extend(_Figures(*figures) for figures in stored.get("recent", ()))
        self._best_loss = stored.get("best", math.inf)
        self._steps_far_above_best = stored.get("bad_steps", 0)
        if self._windows_to_skip is None:  # only `go_back` sets it, so this is an ordinary resume
            self.events = [Event(**event) for event in stored.get("events", ())]
            self._has_updated = stored.get("has_updated", True)
        else:  # a rollback: skip the training sequences ("windows") that led up to the blow-up
            require(trainer, Steps).skipped_windows = self._windows_to_skip
            self._windows_to_skip = None
            self._has_updated = False
        if self._starts_branch:  # a new run from another run's checkpoint
            self._starts_branch = False
            for event in self.events:
                event.batch = None  # the file with the batch's text stays in the parent's folder

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Have each step judged before its update, and apply any lowered learning rate."""
        self._state = state_of(trainer)
        assert self._state.folder is not None
        self.folder = self._state.folder
        self._steps = require(trainer, Steps)
        self._step_logger = require(trainer, StepLogger)
        # Rank 0 looks for the file, and tells the other ranks.
        self._has_good_checkpoint = distributed.from_first(self.folder.good.exists)
        optimizer = trainer.optimizers[0]
        if self.settings.enabled:
            before_update(optimizer, lambda: self._judge_step(trainer))
        if self.lr_scale != 1:
            _scale_rates(optimizer, self.lr_scale)
            # Under fp16, the logger reads the rate before it is scaled, so it needs the factor too.
            if loss_scaler(trainer):
                self._step_logger.lr_scale = self.lr_scale

    # The good checkpoint

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Save `good.ckpt`, the rollback point, at the start and after each good validation.

        Also collect this step's batches, whose text is written out if the step goes wrong.
        """
        if not self.settings.enabled:
            return
        if self._steps.begins_step:  # the first of the batches that one update accumulates
            self._step_batches = []
            if not self._has_good_checkpoint or self._has_just_validated_well(trainer):
                # `good.ckpt` is a copy of a `last.ckpt` that is saved just now.
                require(trainer, LastCheckpoint).save(trainer)
                if trainer.is_global_zero:
                    store_of(trainer.strategy).copy_checkpoint(self.folder.last, self.folder.good)
                self._has_good_checkpoint = True
        self._step_batches.append(batch)

    def _has_just_validated_well(self, trainer: Trainer) -> bool:
        """Tell whether this step was validated, with a loss within `margin` of the best so far.

        `good.ckpt` is renewed only then. Validations come at fixed steps, unlike timed saves, so
        a rollback is reproducible.
        """
        step = trainer.global_step
        # Weights whose training loss is far above its best are not good, however they validate.
        if not self._state.length.validates_at(step) or self._steps_far_above_best:
            return False
        scores = require(trainer, Scores)
        best_val_loss = scores.best.get("val_loss", math.inf)
        val_loss = scores.of_step(step).get("val_loss", 0)  # without a validation loss, it passes
        return val_loss <= best_val_loss + self.settings.margin

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the run's final save, and then remove `good.ckpt`.

        The save comes first, since it may find non-finite weights, and the run must then go back.
        """
        if self._has_good_checkpoint:
            require(trainer, LastCheckpoint).save_at_the_end(trainer)
            trainer.strategy.remove_checkpoint(self.folder.good)

    # Skipping

    def _judge_step(self, trainer: Trainer) -> None:
        """Skip the coming update if it is a spike, and raise once the loss has stayed too high.

        This runs between the backward pass and the optimizer's step. It also tracks the recent
        losses and gradient norms and the best loss, against which later steps are judged.
        """
        metrics = self._step_logger.metrics_before_update(trainer)
        if metrics is None:  # `training_step` has returned no loss
            return
        figures = _Figures(metrics.trained_loss, metrics.grad_norm)  # the backpropagated loss

        is_far_above = figures.loss > self._best_loss + self.settings.margin
        if is_far_above:
            self._steps_far_above_best += 1
        else:
            self._steps_far_above_best = 0
        if self._steps_far_above_best >= self.settings.patience:
            reason = f"the loss has been far above its best for {self.settings.patience} steps"
            losses = f"{figures.loss:.3g} to {self._best_loss:.3g}"
            raise Diverged("loss", metrics.step, f"{reason} ({losses})")

        spike = self._describe_spike(figures)
        if spike:
            free_gradients(trainer.optimizers[0])  # so that the optimizer's step does nothing
            self._record(trainer, Event(metrics.step, "skipped", spike, lr_scale=self.lr_scale))
        else:
            self._has_updated = True

        # A mild spike joins the recent figures, so that a lasting change of level is soon accepted.
        # A severe spike or a non-finite norm stays out, since it would distort their mean.
        is_severe_spike = spike and is_far_above
        if not is_severe_spike and math.isfinite(figures.grad_norm):
            self._recent.append(figures)
            latest = list(self._recent)[-STEPS_IN_THE_BEST:]
            mean_loss = sum(step.loss for step in latest) / len(latest)
            self._best_loss = min(self._best_loss, mean_loss)

    def _describe_spike(self, figures: _Figures) -> str | None:
        """Return a message if this step's loss or gradient norm lies far above its recent values.

        None means no spike, or too few recent steps to tell.
        """
        is_window_half_full = 2 * len(self._recent) >= self.settings.window
        if not is_window_half_full:
            return None
        recent = np.array(self._recent)  # (steps, 2): the loss and the gradient norm
        means = recent.mean(0)
        deviations = recent.std(0)
        kinds = [("loss", LEAST_LOSS_FACTOR), ("gradient norm", LEAST_GRADIENT_FACTOR)]
        for column, (name, least_factor) in enumerate(kinds):
            mean = means[column]
            limit_by_deviation = mean + self.settings.deviations * deviations[column]
            limit_by_factor = least_factor * mean  # a floor, in case the deviation is tiny
            limit = max(limit_by_deviation, limit_by_factor)
            if limit < figures[column] < math.inf:  # infinity is no spike, but causes a rollback
                return f"the {name} is {figures[column]:.3g}, and has lately been {mean:.3g}"
        return None

    # Going back

    def go_back(self, trainer: Trainer, blow_up: Diverged) -> Checkpoint:
        """Return `good.ckpt` to resume from, with the batches since then marked to be skipped.

        The run calls this when it diverges. Without recovery or a `good.ckpt`, the blow-up is
        raised again. After `max_tries` rollbacks to one checkpoint, this gives up with an error.
        """
        if not self.settings.enabled:
            raise blow_up
        store_of(trainer.strategy).wait()  # for a save that is still being written
        if not distributed.from_first(self.folder.good.exists):  # rank 0 answers for all ranks
            raise blow_up
        good = read_checkpoint(self.folder.good)
        step, reason = _repeatable_step_and_reason(blow_up)

        # Count how often the run has gone back without getting a newer `good.ckpt` since.
        events_since_good = [event for event in self.events if event.step > good.step]
        tries = sum(event.action == "went_back" for event in events_since_good)
        if tries >= self.settings.max_tries:
            self._record(trainer, Event(step, "gave_up", reason, lr_scale=self.lr_scale))
            raise agreed(self._giving_up(step, reason, tries))  # all ranks raise, and one prints

        # A repeated blow-up lowers the learning rate. But if no update was applied since the last
        # try, the rate cannot be the cause, and skipping the data is enough.
        lr_scale = self.lr_scale
        if tries and self._has_updated:
            lr_scale *= self.settings.lr_factor
        self._record(
            trainer, Event(step, "went_back", reason, to_step=good.step, lr_scale=lr_scale)
        )

        # Skip the data up to the blow-up, on top of what earlier tries have skipped. It is counted
        # in windows, which are training sequences. `on_load_checkpoint` applies the count.
        length = self._state.length
        windows_since_good = length.windows_before(step) - length.windows_before(good.step)
        self._windows_to_skip = self._steps.skipped_windows + windows_since_good
        distributed.from_first(lambda: self._remove_top_k_after(good.step))
        return good.without_tensors()  # so that the file is not kept mapped, and can be replaced

    def _giving_up(self, step: int, reason: str, tries: int) -> RunError:
        """Return the failure of a run that has gone back too often."""
        return RunError(
            f"Recovery gave up at step {step:,}, after going back "
            f"{display.counted(tries, 'time')}: {reason}.\nRead the batches in "
            f"{display.short(self.folder.batches)}. If they look right, start a new "
            "run with a lower model.peak_lr, or raise recovery.max_tries."
        )

    def _remove_top_k_after(self, step: int) -> None:
        """Remove the best-scoring checkpoints from after `step`, whose training is being undone."""
        for file in self.folder.top_k():
            if (step_in_name(file) or 0) > step:
                remove(file)

    def _record(self, trainer: Trainer, event: Event) -> None:
        """Note and print an event, and write the text of its step's batches into the run folder."""
        text_of_this_rank = "".join(_text_of(trainer, batch) for batch in self._step_batches)
        text_of_all_ranks = "".join(distributed.gather(text_of_this_rank))
        event_number = len(self.events) + 1
        file = self.folder.batches / f"{event_number}-step={event.step}.txt"
        event.batch = file.relative_to(self.folder.path).as_posix()
        line = event.describe(self.lr_scale)  # before the append, so this is the earlier scale
        self.events.append(event)
        if trainer.is_global_zero:
            with suppress(OSError):  # failing to write the text must not end the run
                make_folder(file.parent)
                write_text(file, text_of_all_ranks)
            bar = trainer.progress_bar_callback
            show = bar.print if bar else print
            show(f"{line} Its batch: {display.short(file)}")


def _repeatable_step_and_reason(blow_up: Diverged) -> tuple[int, str]:
    """Return the step and reason of a divergence, the same whichever check happened to find it.

    Non-finite weights are found by a checkpoint save at step N, or else by the loss at step N + 1.
    Saves depend on the clock, so both are reported as N + 1, and a rerun skips the same data.
    """
    is_non_finite_loss_or_weights = blow_up.is_non_finite and blow_up.what in ("loss", "weights")
    if not is_non_finite_loss_or_weights:
        return blow_up.step, blow_up.reason
    step = blow_up.step + 1 if blow_up.what == "weights" else blow_up.step
    return step, "non-finite loss or weights"


def _text_of(trainer: Trainer, batch: Any) -> str:
    """Decode a batch's inputs for the user to read, with a line of dashes after each sequence.

    A batch that is not (inputs, targets), or has no tokenizer, is given as Python prints it.
    """
    tokenizer, _ = tokenizer_of(trainer.lightning_module)
    if tokenizer is None or not is_pair(batch):
        return f"{batch}\n"
    inputs = batch[0]
    dashes = "-" * 40
    return "".join(f"{tokenizer.decode(row)}\n{dashes}\n" for row in inputs.tolist())


def _scale_rates(optimizer: Optimizer, scale: float) -> None:
    """Scale the learning rates only while the optimizer steps, so that no scheduler notices."""
    scheduled_rates: list[Any] = []

    def lower(*_: Any) -> None:
        """Remember each group's rate, and scale it."""
        scheduled_rates[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * scale

    def restore(*_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, scheduled_rates, strict=False):
            group["lr"] = rate

    optimizer.register_step_pre_hook(lower)
    optimizer.register_step_post_hook(restore)
