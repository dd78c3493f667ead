"""The guarantees. Each is a callback that owns its state, and shares only the `RunState`."""

from collections.abc import Collection, Iterable
from enum import IntEnum, auto

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from steadygpt.engine.loop import FINDERS
from steadygpt.errors import UserError


class Order(IntEnum):
    GUARD = auto()  # before any other writes to the run's folder, or lets go of it
    FINDER = auto()  # its trials come before the run is planned for good
    TIMING = auto()  # so that the other callbacks' work counts as theirs
    PLAN = auto()
    METRICS = auto()  # in `callback_metrics` before any callback looks there
    PACE = auto()  # the others see the new length in the same step
    STATE = auto()
    YOURS = auto()
    RECOVERY = auto()  # yours see the gradients of a step that is then skipped
    OPTIMIZER = auto()  # once yours have put back any parameter groups that they added
    YOUR_SAVING = auto()  # a checkpoint must hold the other callbacks' state for its own step
    TOP_K = auto()
    LAST = auto()  # it holds the top-k list
    RECORD = auto()  # it must name no file that is not there yet


def in_order(callbacks: Iterable[Callback]) -> list[Callback]:
    def order(callback: Callback) -> Order:
        if isinstance(declared := getattr(callback, "order", None), Order):
            return declared
        if isinstance(callback, FINDERS):
            return Order.FINDER
        return Order.YOUR_SAVING if isinstance(callback, Checkpoint) else Order.YOURS

    return sorted(callbacks, key=order)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def require_logged(logged: Collection[str], setting: str, metric: str) -> None:
    if metric not in logged:
        raise UserError(
            f"{setting} is {metric}, and nothing logs that. Log it with self.log, or choose "
            f"from: {', '.join(logged)}."
        )
