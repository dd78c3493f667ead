"""Counting the steps that fp16's loss scaling skips, and failing a run that skips most of them."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.errors import RunError, agreed
from steadygpt.training.devices.hardware import loss_scaler

# The scale starts at 2**16, and each skipped step halves it. Below this, no scale will help.
LOWEST_SCALE = 2**-14


class SkippedSteps(Callback):
    """A count of the steps whose gradient overflowed, which torch's GradScaler skips in silence."""

    def __init__(self) -> None:
        self.count = 0
        self._scaler: Any = None
        self._scale_before_step: float | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the count. A run that has never used fp16 stores nothing."""
        return {"count": self.count} if self._scaler or self.count else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.count = state_dict["count"]

    def as_recorded(self) -> dict[str, Any]:
        """Give the callback's entries of `run.json`."""
        return {"skipped_steps": self.count}

    def describe(self, steps: int) -> str:
        return f"{self.count:,} of {steps:,} steps, whose gradients overflowed in fp16"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scaler = loss_scaler(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, *args: Any) -> None:
        if self._scaler:
            self._scale_before_step = self._scaler.get_scale()

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        """Count the step if fp16's scaler has skipped it, and fail the run after too many."""
        if self._scale_before_step is None:  # no fp16, or it is still accumulating
            return
        scale = self._scaler.get_scale()
        was_skipped = scale < self._scale_before_step  # the only sign that the scaler gives
        self._scale_before_step = None
        if was_skipped:
            self.count += 1
            if scale < LOWEST_SCALE:
                raise self._failure(trainer, "No loss scale has helped.")
        # At the last step, fail before the checkpoint that would say that the run has finished.
        if trainer.should_stop:
            self._fail_if_most_were_skipped(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the count again, since early stopping ends a run only after its last batch."""
        if self._scaler:
            self._fail_if_most_were_skipped(trainer)

    def _fail_if_most_were_skipped(self, trainer: Trainer) -> None:
        """Fail a run that has skipped over half of its steps, unless it is a `fast_dev_run`."""
        is_dev_run = trainer.fast_dev_run  # type: ignore[attr-defined]
        has_skipped_most = self.count > trainer.global_step / 2
        if has_skipped_most and not is_dev_run:
            raise self._failure(trainer, "A few are usual while the loss scale settles.")

    def _failure(self, trainer: Trainer, remark: str) -> Exception:
        """Make the error for too many skipped steps, which all processes raise together."""
        return agreed(
            RunError(
                f"Training skipped {self.describe(trainer.global_step)}. {remark}\n"
                "Train with --trainer.precision 32-true, or with bf16-mixed on a GPU that has it."
            )
        )
