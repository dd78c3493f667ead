"""Finding a Trainer's callbacks. Each owns its state, and `fit.py` lists them in order."""

from collections.abc import Collection
from typing import TypeVar

from lightning.pytorch import Callback, Trainer

from steadygpt.errors import UserError

Kind = TypeVar("Kind")


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def find(trainer: Trainer, kind: type[Kind]) -> Kind | None:
    """Return the Trainer's callback of that kind, if it has one."""
    matches = (callback for callback in callbacks_of(trainer) if isinstance(callback, kind))
    return next(matches, None)


def require(trainer: Trainer, kind: type[Kind]) -> Kind:
    """Return the Trainer's callback of that kind, and refuse a run that lacks it."""
    callback = find(trainer, kind)
    if callback is None:
        raise UserError(
            f"This run needs steadygpt's callback {kind.__name__}. Put it back in fit.py. Under a "
            "Trainer of your own, call super().configure_callbacks() or use steadygpt.guarantees."
        )
    return callback


def require_logged(logged: Collection[str], setting: str, metric: str) -> None:
    """Refuse a setting that names a metric which is not among the logged ones."""
    if metric not in logged:
        raise UserError(
            f"{setting} is {metric}, and nothing logs that. Log it with self.log, or choose "
            f"from: {', '.join(logged)}."
        )
