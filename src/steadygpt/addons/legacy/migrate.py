"""Stating what earlier releases stored in today's terms. `legacy/` has how they read text."""

import re
from typing import Any

from steadygpt.addons.legacy import REMOVED_SETTINGS, RENAMED_VALUES

# What each setting was by default before format version 3. A run that is older than the setting
# ran as this value does, so it resumes with it.
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {"shift_windows": False, "strip_gutenberg": False},
    "model": {"muon_neuron_norm": False, "muon_split_qkv": False, "fast_gpu": False}
    | {"related_tokens": False},
    "trainer": {"gradient_clip_val": None},
}
_INFERRED = re.compile(r"(.*?)(?: and \d+ more)?: read as (\S+);.*", re.DOTALL)


def migrate_checkpoint(ours: Any, hyperparameters: dict[str, Any]) -> None:
    """In place, for its `steadygpt` and `hyper_parameters`. A second time changes nothing."""
    version = ours.get("format_version", 4)
    if version < 3 and "data_defaults" not in ours:
        _to_version_three(ours, hyperparameters)
    if version < 4:
        _to_version_four(ours)


def _to_version_four(ours: Any) -> None:
    """Version 3 named a reader only for a run that an even earlier release had begun."""
    if ours.get("data") and not ours.get("reader"):
        ours["reader"] = {"version": 3}


def _to_version_three(ours: Any, hyperparameters: dict[str, Any]) -> None:
    if "muon_momentum" in hyperparameters:  # of a GPTModule
        hyperparameters.update(OLD_DEFAULTS["model"] | hyperparameters)
    data = OLD_DEFAULTS["data"]
    if settings := ours.get("settings"):
        for group, defaults in OLD_DEFAULTS.items():
            settings[group] = defaults | settings.get(group, {})
        _migrate_settings(settings)
        data = settings["data"]
        if ours["format_version"] == 1:
            accumulation = settings["trainer"]["accumulate_grad_batches"]
            ours["windows_per_process"] = data["batch_size"] * accumulation
    ours["data_defaults"] = {name: data[name] for name in OLD_DEFAULTS["data"]}
    ours.setdefault("base_architecture", ours["architecture"])
    ours.setdefault("conventions", {})
    ours["passed_over_sequences"] = ours.pop("passed_over", 0) * ours.get("windows_per_step", 0)
    ours |= {"listed_files": None, "reader": None}
    if card := ours["data"]:
        notes = (_INFERRED.match(note) for each in card["sources"] for note in each["notes"])
        ours["reader"] = {
            "version": card.pop("reading_version", 1),
            "encodings": {match[2]: match[1] for match in notes if match},
        }


def migrate_record(record: dict[str, Any]) -> None:
    """In place, for `run.json`."""
    if isinstance(record.get("data"), dict):
        record["data"].pop("reading_version", None)
    _migrate_settings(record["config"])
    record.setdefault("step_sizes", [[0, 1]])  # only their proportions are used
    # An earlier release said so only in the error's words.
    error = str(record.get("error"))
    record.setdefault("diverged", "diverged" in error or "gave up" in error)


def _migrate_settings(settings: dict[str, Any]) -> None:
    for group, values in settings.items():
        for name in list(values) if isinstance(values, dict) else ():
            if f"{group}.{name}" in REMOVED_SETTINGS:
                del values[name]
            elif renamed := RENAMED_VALUES.get((f"{group}.{name}", str(values[name]))):
                values[name] = renamed
