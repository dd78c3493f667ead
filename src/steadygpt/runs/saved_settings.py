"""Saving a run's settings without their secrets, and which of them could name code to import."""

import re
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.settings import flatten
from steadygpt.seams.choosing import options_of_addons
from steadygpt.support import display
from steadygpt.support.places import REMOVED, Place, scrubbed

# These settings can name a class, which would be imported and called.
CLASS_KEYS = {
    "model.class_path",
    "model.network",
    "model.optimizer",
    "model.schedule",
    "data.class_path",
    "trainer.accelerator",
    "trainer.callbacks",
    "trainer.logger",
    "trainer.plugins",
    "trainer.profiler",
    "trainer.strategy",
}
_HARMLESS_CLASSES = {
    "lightning.pytorch.loggers.CSVLogger",
    "lightning.pytorch.loggers.TensorBoardLogger",
    "lightning.pytorch.loggers.WandbLogger",
    "lightning.pytorch.callbacks.DeviceStatsMonitor",
    "lightning.pytorch.callbacks.LearningRateMonitor",
    "lightning.pytorch.callbacks.ModelSummary",
    "lightning.pytorch.callbacks.TQDMProgressBar",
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


def is_module_of_addon(class_path: object) -> bool:
    """Tell whether this names an add-on's LightningModule, which a checkpoint may do safely."""
    if not str(class_path).startswith("steadygpt."):
        return False
    from steadygpt.seams.shipped import modules_of_addons

    return class_path in modules_of_addons()


def without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as a run saves them, with no password, key or secret part of a URL.

    Call it after the text is downloaded, since a URL's secret is replaced by the download's hash.
    """
    return scrubbed(_with_pins(settings))


def _with_pins(value: Any) -> Any:
    """Remove each URL's secrets, and pin a download by its hash, so that the cache finds it."""
    if isinstance(value, dict):
        return {name: _with_pins(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_pins(item) for item in value]
    if not isinstance(value, str):
        return value
    place = Place(value)
    if not place.is_http:
        return place.saved  # a bucket's URL loses its secrets, and a plain string stays as it is
    from steadygpt.data.reading.download import pinned

    return pinned(place)


def refuse_removed_secrets(settings: Any, key: str = "") -> None:
    """Refuse nested settings in which a saved run's placeholder still stands for a secret."""
    if settings == REMOVED:
        raise UserError(f"A run saves no secret, so it lacks {key}. Give it again: --{key} VALUE")
    if isinstance(settings, dict):
        for name, value in settings.items():
            refuse_removed_secrets(value, f"{key}.{name}".lstrip("."))
    elif isinstance(settings, list):
        for item in settings:
            refuse_removed_secrets(item, key)


def resume_command(checkpoint: Path, settings: dict[str, Any], *more: str) -> str:
    """Return the command that resumes a run, with its config if its settings name code.

    A checkpoint is not trusted to name code, so the user must then pass the config. `more` is
    further arguments.
    """
    flat_settings = flatten(settings)
    names_code = not all(is_harmless(flat_settings.get(key)) for key in CLASS_KEYS)
    run = RunFolder.holding(checkpoint)
    config: list[str | Path] = ["--config", run.config] if run and names_code else []
    return display.command("fit", *config, "--ckpt_path", checkpoint, *more)


def is_harmless(value: Any) -> bool:
    """Tell whether a setting's value from a checkpoint is safe to use without asking the user.

    A checkpoint may come from anyone, and a class that a setting names is imported and called. So
    a value is safe only if it names no class, or a class that we know.
    """
    if isinstance(value, list):
        return all(is_harmless(item) for item in value)
    if isinstance(value, dict):  # a class with its arguments
        is_known_class = str(value.get("class_path")) in _HARMLESS_CLASSES
        return is_known_class and "dict_kwargs" not in value  # the parser does not check those
    if isinstance(value, str):
        # A word like "auto" is safe, unless a file has that name: the file could name a class.
        is_word = bool(re.fullmatch("[a-z0-9_]+", value)) and not Path(value).is_file()
        return is_word or value == REMOVED or is_module_of_addon(value)
    return value is None or isinstance(value, int | float)
