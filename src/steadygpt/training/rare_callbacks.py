"""Finding the callbacks that few runs have, without importing their files in all the others."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from steadygpt.training.callbacks import callbacks_of

if TYPE_CHECKING:
    from steadygpt.training.checkpoints.averaging import WeightAverage
    from steadygpt.training.devices.skipped_steps import SkippedSteps


def weight_average_of(trainer: Trainer) -> "WeightAverage | None":
    return _with_state_key(trainer, "averaging")


def skipped_steps_of(trainer: Trainer) -> "SkippedSteps | None":
    return _with_state_key(trainer, "SkippedSteps")


def _with_state_key(trainer: Trainer, state_key: str) -> Any:
    """Return the callback with this `state_key`, or None. Finding it by class needs an import."""
    for callback in callbacks_of(trainer):
        if callback.state_key == state_key:
            return callback
    return None
