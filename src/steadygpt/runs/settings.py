"""A run's settings by their dotted keys: the rule of each on resuming, and a change to one."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.settings import RULES, NetworkSettings
from steadygpt.support import display
from steadygpt.support.declaring import Decides, OnResume
from steadygpt.support.places import scrubbed

# Those that a network's weights depend on. Dropout has no weights, so it may change.
NETWORK_SETTINGS = tuple(field.name for field in fields(NetworkSettings) if field.name != "dropout")


def declared(kind: Decides | OnResume) -> tuple[str, ...]:
    """Return the keys of the settings of one kind, like `Decides.SPLIT` or `OnResume.FIXED`."""
    return tuple(key for key, rule in RULES.items() if kind in (rule.decides, rule.resume))


def on_resume(key: str) -> OnResume:
    """Return what another value of this setting does to a stored run."""
    if key in RULES:
        return RULES[key].resume
    # Without a rule, a Trainer's setting may change freely, and any other makes a new experiment.
    return OnResume.FREE if key.startswith("trainer.") else OnResume.APPLIES


# These hold for one start or resume alone, and are not restored from a checkpoint.
OF_ONE_LAUNCH = declared(OnResume.NOT_KEPT)


@dataclass(frozen=True)
class Change:
    """A setting's old and new value. It prints without any secret."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {self._shown(self.old)} -> {self._shown(self.new)}"

    def _shown(self, value: Any) -> str:
        public_value = scrubbed({self.key: value})[self.key]  # the key's name can mark a secret
        return display.as_typed(public_value)


def flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn groups into dotted keys. What lies deeper, like a class's arguments, stays one value."""
    flat: dict[str, Any] = {}
    for group, values in settings.items():
        if isinstance(values, dict):
            flat |= {f"{group}.{name}": value for name, value in values.items()}
        else:
            flat[group] = values
    return flat


def cannot_resume(reason: str, checkpoint: Path, first: str = "") -> UserError:
    """Return the error that refuses a resume.

    `first` is a step to take before trying again. It goes into the middle of a sentence, so it
    reads like "undo any change to its text and ".
    """
    return UserError(
        f"Cannot resume, since {reason}\n"
        f"To go on with the run's own settings, {first}pass --ckpt_path alone. To start a new run "
        f"from its weights, pass --model.init_from {display.short(checkpoint)} instead."
    )
