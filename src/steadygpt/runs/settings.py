"""How a run's settings have changed since it was stored, and which changes it cannot take."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.settings import RULES, NetworkSettings
from steadygpt.support import display
from steadygpt.support.declaring import Decides, OnResume
from steadygpt.support.places import Place, scrubbed

# Dropout has no weights, so it may change.
NETWORK_SETTINGS = tuple(each.name for each in fields(NetworkSettings) if each.name != "dropout")


def declared(kind: Decides | OnResume) -> tuple[str, ...]:
    return tuple(key for key, rule in RULES.items() if kind in (rule.decides, rule.resume))


def on_resume(key: str) -> OnResume:
    if key in RULES:
        return RULES[key].resume
    return OnResume.FREE if key.startswith("trainer.") else OnResume.APPLIES


OF_ONE_LAUNCH = declared(OnResume.NOT_KEPT)


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (scrubbed({self.key: value})[self.key] for value in (self.old, self.new))
        return f"{self.key}: {display.as_typed(old)} -> {display.as_typed(new)}"


def flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """Groups to dotted keys. What lies deeper, like a callback's arguments, stays one value."""
    flat: dict[str, Any] = {}
    for group, values in settings.items():
        if isinstance(values, dict):
            flat |= {f"{group}.{name}": value for name, value in values.items()}
        else:
            flat[group] = values
    return flat


def changes(old: dict[str, Any], new: dict[str, Any], defaults: dict[str, Any]) -> list[Change]:
    """A run that is older than a setting ran as that setting's default does."""
    before, after = flatten(defaults) | flatten(old) if old else {}, flatten(new)
    keys = [key for key in after if key in before and key not in OF_ONE_LAUNCH]
    return [
        Change(key, before[key], after[key]) for key in keys if not is_same(before[key], after[key])
    ]


def is_same(old: Any, new: Any) -> bool:
    """A URL is the same without its secrets, or the pin in their place, and a path without ./"""

    def bare(value: Any) -> Any:
        if isinstance(value, list):
            return [bare(item) for item in value]
        if isinstance(value, str):
            return str(Place(value)).removeprefix("./")
        return scrubbed(value)

    return bool(bare(old) == bare(new))


def refuse_fixed_changes(found: list[Change], checkpoint: Path, step: int) -> None:
    def so_far(weights: Any) -> dict[int, Any]:
        return {int(first): each for first, each in (weights or {}).items() if int(first) < step}

    def is_fixed(change: Change) -> bool:
        old, new = change.old, change.new
        if change.key == "data.weight_changes":  # those still to come may change
            return so_far(old) != so_far(new)
        if change.key == "model.optimizer" and isinstance(old, dict) and isinstance(new, dict):
            return old.get("class_path") != new.get("class_path")  # its arguments may change
        return on_resume(change.key) is OnResume.FIXED

    if fixed := list(filter(is_fixed, found)):
        lines = ["these settings cannot change:", *map(str, fixed)]
        if any(change.key == "data.weight_changes" for change in fixed):
            lines.append(f"(keep its entries before step {step:,}; the later ones may change)")
        raise cannot_resume("\n  ".join(lines), checkpoint)


def cannot_resume(reason: str, checkpoint: Path, first: str = "") -> UserError:
    return UserError(
        f"Cannot resume, since {reason}\n"
        f"To go on with the run's own settings, {first}pass --ckpt_path alone. To start a new run "
        f"from its weights, pass --model.init_from {display.short(checkpoint)} instead."
    )
