"""The guarantees. Each is a callback that owns its state, and `fit.py` lists them in order."""

from collections.abc import Collection
from typing import TypeVar

from lightning.pytorch import Callback, Trainer

from steadygpt.errors import UserError

Kind = TypeVar("Kind")


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def find(trainer: Trainer, kind: type[Kind]) -> Kind | None:
    """Return the Trainer's callback of that kind, if it has one."""
    return next((each for each in callbacks_of(trainer) if isinstance(each, kind)), None)


def require(trainer: Trainer, kind: type[Kind]) -> Kind:
    """Return the Trainer's callback of a kind that another one builds on."""
    callback = find(trainer, kind)
    if callback is None:
        raise UserError(
            f"This run needs steadygpt's callback {kind.__name__}. Put it back in fit.py. Under a "
            "Trainer of your own, call super().configure_callbacks() or use steadygpt.guarantees."
        )
    return callback


def require_logged(logged: Collection[str], setting: str, metric: str) -> None:
    if metric not in logged:
        raise UserError(
            f"{setting} is {metric}, and nothing logs that. Log it with self.log, or choose "
            f"from: {', '.join(logged)}."
        )
