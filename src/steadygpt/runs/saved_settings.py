"""Finding the checkpoint that a command starts from, and taking settings from it safely."""

import logging
import re
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint, read_best, read_checkpoint, read_latest
from steadygpt.runs.folder import LOGS, RunFolder
from steadygpt.runs.mirror import fetched
from steadygpt.runs.record import read_record
from steadygpt.runs.settings import OF_ONE_LAUNCH, flatten
from steadygpt.support import display
from steadygpt.support.files import url_of

# These settings can name a class, which would be imported and called.
_OBJECT_KEYS = {
    f"trainer.{name}"
    for name in ("accelerator", "strategy", "logger", "callbacks", "profiler", "plugins")
} | {"model.class_path", "data.class_path", "model.network", "model.optimizer", "model.schedule"}
_OF_THE_JOB = ("trainer.strategy", "trainer.devices", "trainer.num_nodes")
_FOR_TRAINING_ALONE = ("trainer.", "model.optimizer", "model.schedule")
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
    "budget",
    "json",
    "output",
    "print_config",
)

log = logging.getLogger(__name__)


def find_checkpoint(
    ckpt_path: str | None, root: Path, *, training: bool, optional: bool
) -> Checkpoint | None:
    """`optional` is `--auto_resume`: the newest run if there is one."""
    if ckpt_path not in (None, "last", "best"):
        path = fetched(ckpt_path, "all" if training else "one")
        if optional and not path.exists():
            return None
        if training and (RunFolder(path).last.exists() or RunFolder(path).top_k()):
            return read_latest(RunFolder(path))
        run = RunFolder.holding(path)
        if training and run and path.name == run.last.name and path.exists():
            return read_latest(run)
        return read_best(path) if path.is_dir() else read_checkpoint(path)
    if ckpt_path is None and not optional:
        return None
    run = RunFolder.newest(root)
    if run is None:
        if optional:
            return None
        raise UserError(
            f"--ckpt_path {ckpt_path} found no run with a checkpoint in "
            f"{display.short(root / LOGS)}. Name a file, "
            "set --trainer.default_root_dir, or use --auto_resume to start a run if there is none."
        )
    log.info("The newest run is %s.", display.short(run.path))
    return read_best(run.path) if ckpt_path == "best" else read_latest(run)


def parent_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a branch records of where it began."""
    run, path = RunFolder.holding(checkpoint.path), checkpoint.path.absolute()
    folder = run and (url_of(run.path) or str(run.path))
    return {"run": folder, "checkpoint": url_of(path) or str(path), "step": checkpoint.step}


def find_branch(parent: Checkpoint, root: Path) -> Checkpoint | None:
    """For `--branch --auto_resume`: the newest run, if it is a branch of this checkpoint."""
    run = RunFolder.newest(root)
    began = (read_record(run).get("parent") or {}) if run else {}
    if run and began.get("checkpoint") == parent_of(parent)["checkpoint"]:
        return read_latest(run)
    return None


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
        return bool(re.fullmatch("[a-z0-9_]+", value)) and not Path(value).is_file()
    return value is None or isinstance(value, int | float)
