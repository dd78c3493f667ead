"""Bringing a checkpoint's optimizer and schedulers into line with settings that have changed.

An entry is a dict: an optimizer's parameter group, or a scheduler's state. A list of entries has
all the groups first, and then the schedulers.
"""

import logging
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import LambdaLR

from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.runs.settings import cannot_resume
from steadygpt.settings import RULES
from steadygpt.support.declaring import Decides, OnResume
from steadygpt.training.resume.optimizer_state import Entry, settings_as_text

log = logging.getLogger(__name__)


# Under Muon, a resumed run keeps these settings as they were when it began. They are the model's
# training settings that may not change on a resume, except the two that the optimizer's own stored
# state answers for.
_FIXED_UNDER_MUON = [
    key.removeprefix("model.")
    for key, rule in RULES.items()
    if (rule.decides, rule.resume) == (Decides.RECIPE, OnResume.FIXED)
    and key not in ("model.optimizer", "model.decay_all")
    and key.startswith("model.")
]


def apply_changed_settings(
    trainer: Trainer, checkpoint: dict[str, Any], new_entries: list[Entry]
) -> None:
    """Write each changed setting into a checkpoint, before Lightning loads it.

    Loading would otherwise bring back the old value. `new_entries` are the parameter groups and
    then the schedulers' states, as just built. A checkpoint that does not match them is refused.
    """
    saved_groups = []
    for optimizer_state in checkpoint["optimizer_states"]:
        saved_groups += optimizer_state["param_groups"]
    saved_schedulers = checkpoint["lr_schedulers"]
    saved_entries = [*saved_groups, *saved_schedulers]
    if _parameter_counts(saved_entries) != _parameter_counts(new_entries):
        reason = "the optimizer's parameter groups or its schedulers are not the run's own."
        raise cannot_resume(reason, Path(str(trainer.ckpt_path)))

    old_settings = _settings_as_first_built(checkpoint, new_entries)
    for saved, old, new in zip(saved_entries, old_settings, new_entries, strict=True):
        _update_entry(saved, old, new)

    # A LambdaLR's rate is a function of the step alone, so a changed schedule applies at once.
    for config, saved in zip(trainer.lr_scheduler_configs, saved_schedulers, strict=True):
        scheduler = config.scheduler
        if type(scheduler) is LambdaLR:
            step = saved["last_epoch"]  # torch's name for a scheduler's count of steps
            for group, factor in zip(saved_groups, scheduler.lr_lambdas, strict=False):
                group["lr"] = group["initial_lr"] * factor(step)


def _parameter_counts(entries: list[Entry]) -> list[int]:
    """Count each entry's parameters, by which two optimizers are compared. A scheduler has none."""
    return [len(entry.get("params", ())) for entry in entries]


def _settings_as_first_built(
    checkpoint: dict[str, Any], new_entries: list[Entry]
) -> list[dict[str, str]]:
    """Return the settings that each parameter group and scheduler of the checkpoint was built with.

    The saved entries cannot tell that, since training changes values like the learning rate.
    """
    recorded = checkpoint[OUR_KEY].get("configured")  # `OptimizerState` has saved this
    if not recorded:  # then every setting counts as changed
        return [{}] * len(new_entries)

    # Both lists hold the parameter groups first, and then the schedulers.
    scheduler_count = len(checkpoint["lr_schedulers"])
    group_count = len(new_entries) - scheduler_count
    recorded_group_count = len(recorded) - scheduler_count
    recorded_groups = recorded[:recorded_group_count]
    recorded_schedulers = recorded[recorded_group_count:]

    # A group that was added during training has no record. Use its current settings, so that the
    # group counts as unchanged and keeps its saved values.
    added_groups = new_entries[recorded_group_count:group_count]
    added_settings = [settings_as_text(group) for group in added_groups]
    return [*recorded_groups, *added_settings, *recorded_schedulers]


def _update_entry(saved: Entry, old_settings: dict[str, str], new: Entry) -> None:
    """Update a saved parameter group or scheduler state with the settings changed by the user.

    `old_settings` has the `repr` of each setting as the `saved` entry was first built. `new` is the
    same entry, built from the current settings.
    """
    changes = {}
    for name, text in settings_as_text(new).items():
        if text != old_settings.get(name):
            changes[name] = new[name]
    if saved.get("initial_lr") and "initial_lr" in new:
        # `initial_lr` is the peak rate. If the peak has doubled, the current rate doubles too.
        peak_ratio = new["initial_lr"] / saved["initial_lr"]
        changes["lr"] = saved["lr"] * peak_ratio
    saved.update(changes)


def keep_muon_settings(settings: MutableMapping[str, Any], checkpoint: dict[str, Any]) -> None:
    """Give a resumed Muon run back each setting that may not change.

    Some of those, like `muon_split_qkv`, decide the layout of the optimizer's saved state.
    """
    # The command line refuses a change of these settings, but a user's own Trainer does not.
    saved = checkpoint.get("hyper_parameters", {})
    for name in _FIXED_UNDER_MUON:
        if name in saved and settings.get(name) != saved[name]:
            log.warning("The run keeps %s=%s, as it was begun.", name, saved[name])
            settings[name] = saved[name]
