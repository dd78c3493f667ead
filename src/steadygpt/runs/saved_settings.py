"""Saving a run's settings without their secrets, and taking them from a checkpoint safely."""

import logging
import re
from pathlib import Path
from typing import Any

from steadygpt.data.reading.download import pinned
from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.kept_code import how_to_restore
from steadygpt.runs.settings import OF_ONE_LAUNCH, flatten, on_resume
from steadygpt.seams.choosing import options_of_addons
from steadygpt.seams.shipped import is_idle_without_addon
from steadygpt.support import display
from steadygpt.support.declaring import OnResume
from steadygpt.support.places import REMOVED, Place, scrubbed

# These settings can name a class, which would be imported and called.
_OBJECT_KEYS = {
    f"trainer.{name}"
    for name in ("accelerator", "strategy", "logger", "callbacks", "profiler", "plugins")
} | {"model.class_path", "data.class_path", "model.network", "model.optimizer", "model.schedule"}
_OF_THE_JOB = ("trainer.strategy", "trainer.devices", "trainer.num_nodes")
_FOR_TRAINING_ALONE = ("trainer.", "model.optimizer", "model.schedule")
SHIPPED_MODULES = ("steadygpt.PreferenceModule",)
_HARMLESS_CLASSES = {
    *(f"lightning.pytorch.loggers.{name}Logger" for name in ("CSV", "TensorBoard", "Wandb")),
    *(
        f"lightning.pytorch.callbacks.{name}"
        for name in ("LearningRateMonitor", "DeviceStatsMonitor", "ModelSummary", "TQDMProgressBar")
    ),
}
# Options of the command, which are not settings of the run.
NOT_SAVED = (
    "config",
    "ckpt_path",
    "auto_resume",
    "branch",
    "name",
    "json",
    "output",
    "show",
    "print_config",
    *options_of_addons(),
)

log = logging.getLogger(__name__)


def without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Once the run has downloaded what it names."""

    def with_pins(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: with_pins(item) for name, item in value.items()}
        if isinstance(value, list):
            return [with_pins(item) for item in value]
        return pinned(Place(value)) if isinstance(value, str) else value

    return scrubbed(with_pins(settings))


def refuse_removed_secrets(settings: Any, key: str = "") -> None:
    if settings == REMOVED:
        raise UserError(f"A run saves no secret, so it lacks {key}. Give it again: --{key} VALUE")
    if isinstance(settings, dict):
        for name, value in settings.items():
            refuse_removed_secrets(value, f"{key}.{name}".lstrip("."))
    for item in settings if isinstance(settings, list) else ():
        refuse_removed_secrets(item, key)


def restorable_settings(
    checkpoint: Checkpoint,
    known_keys: list[str],
    own_keys: list[str],
    unstated: dict[str, Any],
    training: bool,
) -> dict[str, Any]:
    """The saved settings by dotted key, without any that could name code to import.

    `own_keys` are the arguments of a user's classes, any of which may take a class. `unstated` has
    the settings that the user has left at their defaults. Scoring takes one process by default.
    """
    left_out = NOT_SAVED + OF_ONE_LAUNCH + (() if training else _OF_THE_JOB)
    saved = flatten(checkpoint.ours.get("settings", {}))
    saved = {
        key: value for key, value in saved.items() if key in known_keys and key not in left_out
    }
    for key in [key for key in saved if key in _OBJECT_KEYS or key in own_keys]:
        if _is_harmless(saved[key]):
            continue
        value, needed = saved.pop(key), training or not key.startswith(_FOR_TRAINING_ALONE)
        if needed and unstated.get(key, value) != value:
            run = RunFolder.holding(checkpoint.path)
            config = display.short(run.config) if run else "RUN/config.yaml"
            raise UserError(
                f"The run's {key} names code to import, and a checkpoint is not trusted to do "
                f"that. If you trust the run, add --config {config}."
            )
    return saved


def check_lost_settings(checkpoint: Checkpoint, given: dict[str, Any], is_resumed: bool) -> None:
    """Name the run's settings that today's source lacks. It does not resume without a stated one.

    `given` has each of today's settings, by its dotted key.
    """
    saved = flatten(scrubbed(checkpoint.ours.get("settings", {})))
    if any(saved.get(key) != given.get(key) for key in ("model.class_path", "data.class_path")):
        return  # another class has other settings, and that change is told by itself
    lost = {
        key: f"{key} ({display.as_typed(value)})"
        for key, value in saved.items()
        if key not in given and key not in NOT_SAVED and not is_idle_without_addon(key, value)
    }
    stated = checkpoint.ours.get("request", {}).get("stated", ())
    needed = [lost[key] for key in lost if key in stated and on_resume(key) is not OnResume.FREE]
    if needed and is_resumed:
        restore = how_to_restore(checkpoint.ours, RunFolder.holding(checkpoint.path))
        raise UserError(
            f"Cannot resume, since the run was trained with {', '.join(needed)}, and the source "
            "has no such setting now. To go on without it in a new run, add --branch. "
            f"Or use the code that it was trained with.\n{restore}"
        )
    if lost:
        log.warning("No effect, since the source no longer has them: %s.", ", ".join(lost.values()))


def resume_command(checkpoint: Path, settings: dict[str, Any], *more: str) -> str:
    """With the run's config, if the checkpoint alone would not be trusted."""
    flat, run = flatten(settings), RunFolder.holding(checkpoint)
    names_code = not all(_is_harmless(flat.get(key)) for key in _OBJECT_KEYS)
    config: list[str | Path] = ["--config", run.config] if run and names_code else []
    return display.command("fit", *config, "--ckpt_path", checkpoint, *more)


def _is_harmless(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_harmless, value))
    if isinstance(value, dict):
        return str(value.get("class_path")) in _HARMLESS_CLASSES and "dict_kwargs" not in value
    if isinstance(value, str):  # a plain word like "auto", and not a class or a file that names one
        is_word = bool(re.fullmatch("[a-z0-9_]+", value)) and not Path(value).is_file()
        return is_word or value in (REMOVED, *SHIPPED_MODULES)
    return value is None or isinstance(value, int | float)
