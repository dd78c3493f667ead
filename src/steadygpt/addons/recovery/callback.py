"""Skipping a spike, and going back to the last good checkpoint after a blow-up.

Every decision follows from figures that are the same in all ranks and from state that is saved. So
the ranks agree, and a resumed run decides as an unbroken one would.
"""

import math
from collections import deque
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from steadygpt.addons.recovery import RecoverySettings
from steadygpt.errors import Diverged, RunError, UserError, agreed
from steadygpt.model.protocol import is_pair
from steadygpt.runs.checkpoint import OUR_KEY, Checkpoint, read_checkpoint
from steadygpt.runs.layout import step_in_name
from steadygpt.runs.record import Event, summary_of
from steadygpt.seams.callbacks import Row
from steadygpt.support import display
from steadygpt.support.files import make_folder, remove, write_text
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import require
from steadygpt.training.checkpoints.keeping import LastCheckpoint
from steadygpt.training.checkpoints.saving import store_of
from steadygpt.training.devices.hardware import loss_scaler
from steadygpt.training.logs.step_log import StepMetrics
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.network.parameters import free_gradients
from steadygpt.training.optimizers import before_update
from steadygpt.training.resume.steps import Steps
from steadygpt.training.run import Run
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import tokenizer_of

STEPS_IN_THE_BEST = 16  # the best loss is a mean over this many steps, so that no luck sets it
# Very even figures have a tiny deviation, and a value must also be this many times their mean.
LEAST_FACTORS = {"loss": 1.1, "gradient norm": 3.0}


class Recovery(Callback):
    """`RecoverySettings` describes it. Switched off, it keeps what an earlier launch decided."""

    def __init__(self, settings: RecoverySettings) -> None:
        self.settings = settings
        self.events: list[Event] = []
        # The loss and the gradient norm of each.
        self._recent: deque[tuple[float, float]] = deque(maxlen=settings.window)
        self._best, self._bad_steps, self._has_updated = math.inf, 0, True
        self._batches: list[Any] = []  # of the current step
        self._passing_over: int | None = None  # set while it goes back
        self._starts_branch = False

    def join(self, run: Run) -> None:
        """Take what a run has recovered from so far, before its checkpoint is loaded."""
        if self.settings.enabled and not run.callback(LastCheckpoint):
            raise UserError("recovery needs checkpoints. Leave trainer.enable_checkpointing on.")
        self._starts_branch = run.start.is_branch
        stored = run.checkpoint.ours.get("recovery", {}) if run.checkpoint else {}
        self.events = [Event(**event) for event in stored.get("events", ())]

    def summary_rows(self) -> list[Row]:
        return [("Recovery", summary_of(self.events))] if self.events else []

    def as_recorded(self) -> dict[str, Any]:
        return {"events": [asdict(event) for event in self.events]}

    @property
    def lr_scale(self) -> float:
        return self.events[-1].lr_scale if self.events else 1.0

    # State

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(OUR_KEY, {})["recovery"] = {
            "events": [asdict(event) for event in self.events],
            "recent": list(self._recent),
            "best": self._best,
            "bad_steps": self._bad_steps,
            "has_updated": self._has_updated,
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not loop.is_resuming(trainer):
            return
        state = checkpoint[OUR_KEY].get("recovery", {})
        self._recent = deque(state.get("recent", ()), self._recent.maxlen)
        self._best, self._bad_steps = state.get("best", math.inf), state.get("bad_steps", 0)
        if self._passing_over is None:
            self.events = [Event(**event) for event in state.get("events", ())]
            self._has_updated = state.get("has_updated", True)
        else:  # what has been learned since that checkpoint stays
            require(trainer, Steps).passed_over = self._passing_over
            self._passing_over, self._has_updated = None, False
        if self._starts_branch:
            self._starts_branch = False
            for event in self.events:
                event.batch = None  # that file stays with the parent

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self._state = state_of(trainer)
        assert state.folder is not None
        self.folder = state.folder
        self._feed = require(trainer, Steps)
        self._logger = require(trainer, StepLogger)
        if self.settings.enabled:
            before_update(trainer.optimizers[0], lambda: self._judge_step(trainer))
        self._has_good = distributed.from_first(self.folder.good.exists)
        if self.lr_scale != 1:
            _scale_rates(trainer.optimizers[0], self.lr_scale)
            if loss_scaler(trainer):  # then the rate is read before the optimizer's step begins
                self._logger.lr_scale = self.lr_scale

    # The good checkpoint

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.settings.enabled and self._feed.begins_step:
            if not self._has_good or self._is_good(trainer):
                require(trainer, LastCheckpoint).save(trainer)
                if trainer.is_global_zero:
                    store_of(trainer.strategy).copy_checkpoint(self.folder.last, self.folder.good)
                self._has_good = True
            self._batches = []
        if self.settings.enabled:
            self._batches.append(batch)

    def _is_good(self, trainer: Trainer) -> bool:
        """Only at a validation: when else `last.ckpt` is saved depends on clocks and signals."""
        state, step = self._state, trainer.global_step
        if not state.length.validates_at(step) or self._bad_steps:
            return False
        scores = require(trainer, Scores)
        best = scores.best.get("val_loss", math.inf)
        return scores.of_step(step).get("val_loss", 0) <= best + self.settings.margin

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_good:
            require(trainer, LastCheckpoint).save_at_the_end(trainer)  # which may yet diverge
            trainer.strategy.remove_checkpoint(self.folder.good)

    # Skipping

    def _judge_step(self, trainer: Trainer) -> None:
        """Before the update: skip a spike, and raise once the loss has stayed far too high."""
        metrics = self._logger.metrics_before_update(trainer)
        if metrics is None:
            return
        step = metrics.step
        is_far_above = metrics.trained_loss > self._best + self.settings.margin
        self._bad_steps = self._bad_steps + 1 if is_far_above else 0
        if self._bad_steps >= self.settings.patience:
            reason = f"the loss has been far above its best for {self.settings.patience} steps"
            losses = f"{metrics.trained_loss:.3g} to {self._best:.3g}"
            raise Diverged("loss", step, f"{reason} ({losses})")
        if spike := self._spike(metrics):
            free_gradients(trainer.optimizers[0])  # an optimizer leaves out what has no gradient
            self._record(trainer, Event(step, "skipped", spike, lr_scale=self.lr_scale))
        self._has_updated = self._has_updated or not spike
        # A mild spike counts as recent, so that a lasting change of level is soon accepted.
        if not (spike and is_far_above) and math.isfinite(metrics.grad_norm):
            self._recent.append((metrics.trained_loss, metrics.grad_norm))
            latest = range(-min(STEPS_IN_THE_BEST, len(self._recent)), 0)
            self._best = min(self._best, sum(self._recent[n][0] for n in latest) / len(latest))

    def _spike(self, metrics: StepMetrics) -> str | None:
        if 2 * len(self._recent) < (self._recent.maxlen or 0):
            return None
        recent, values = np.array(self._recent), (metrics.trained_loss, metrics.grad_norm)
        columns = zip(LEAST_FACTORS.items(), values, recent.mean(0), recent.std(0), strict=True)
        for (name, factor), value, mean, deviation in columns:
            if max(mean + self.settings.deviations * deviation, factor * mean) < value < math.inf:
                return f"the {name} is {value:.3g}, and has lately been {mean:.3g}"
        return None

    # Going back

    def go_back(self, trainer: Trainer, blow_up: Diverged) -> Checkpoint:
        """After `trainer.fit` has raised: the checkpoint to resume from."""
        if not self.settings.enabled:
            raise blow_up
        store_of(trainer.strategy).wait()
        if not distributed.from_first(self.folder.good.exists):
            raise blow_up
        good, step, reason = read_checkpoint(self.folder.good), blow_up.step, blow_up.reason
        if blow_up.what in ("loss", "weights") and blow_up.is_non_finite:
            # A save finds such weights one step sooner than the loss does, if one happens to come.
            step, reason = step + (blow_up.what == "weights"), "non-finite loss or weights"
        tries = sum(e.action == "went_back" and e.step > good.step for e in self.events)
        if tries >= self.settings.max_tries:
            self._record(trainer, Event(step, "gave_up", reason, lr_scale=self.lr_scale))
            raise agreed(
                RunError(
                    f"Recovery gave up at step {step:,}, after going back "
                    f"{display.counted(tries, 'time')}: {reason}.\nRead the batches in "
                    f"{display.short(self.folder.batches)}. If they look right, start a new "
                    "run with a lower model.peak_lr, or raise recovery.max_tries."
                )
            )
        # With no update since the last try, the data is to blame, and not the rate.
        scale = self.lr_scale * (self.settings.lr_factor if tries and self._has_updated else 1)
        self._record(trainer, Event(step, "went_back", reason, None, good.step, scale))
        windows_before = self._state.length.windows_before
        self._passing_over = (
            self._feed.passed_over + windows_before(step) - windows_before(good.step)
        )
        distributed.from_first(lambda: self._drop_files_after(good.step))
        return good.without_tensors()

    def _drop_files_after(self, step: int) -> None:
        for file in self.folder.top_k():
            if (step_in_name(file) or 0) > step:
                remove(file)

    def _record(self, trainer: Trainer, event: Event) -> None:
        texts = distributed.gather([_text_of(trainer, batch) for batch in self._batches])
        file = self.folder.batches / f"{len(self.events) + 1}-step={event.step}.txt"
        event.batch = file.relative_to(self.folder.path).as_posix()
        line = event.describe(self.lr_scale)
        self.events.append(event)
        if trainer.is_global_zero:
            with suppress(OSError):  # the text is not worth a run
                make_folder(file.parent)
                write_text(file, "".join(text for of_rank in texts for text in of_rank))
            bar = trainer.progress_bar_callback
            (bar.print if bar else print)(f"{line} Its batch: {display.short(file)}")


def _text_of(trainer: Trainer, batch: Any) -> str:
    tokenizer = tokenizer_of(trainer.lightning_module)[0]
    if tokenizer is None or not is_pair(batch):
        return f"{batch}\n"
    return "".join(f"{tokenizer.decode(row)}\n{'-' * 40}\n" for row in batch[0].tolist())


def _scale_rates(optimizer: Optimizer, scale: float) -> None:
    """Only while the optimizer steps, so that any scheduler goes on as if nothing had changed."""
    rates: list[Any] = []

    def lower(*_: Any) -> None:
        rates[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * scale

    def restore(*_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

    optimizer.register_step_pre_hook(lower)
    optimizer.register_step_post_hook(restore)
