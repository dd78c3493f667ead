"""Stating the checkpoints and the `run.json` of earlier releases in today's terms.

The extras are a checkpoint's entry `steadygpt`, which describes its run. The data card in them
describes the prepared text, and their `reader` names the old rules by which that text was read.
"""

import re
from typing import Any

from steadygpt.addons.legacy import REMOVED_SETTINGS, RENAMED_VALUES

# What each setting was by default before format version 3. A run that is older than the setting
# ran as this value does, so it resumes with it.
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {"shift_windows": False, "strip_gutenberg": False},
    "model": {
        "muon_neuron_norm": False,
        "muon_split_qkv": False,
        "fast_gpu": False,
        "related_tokens": False,
    },
    "trainer": {"gradient_clip_val": None},
}
# A data card's note on an inferred encoding, like "a.txt and 2 more: read as cp1252; if that ...".
_ENCODING_NOTE = re.compile(
    r"(?P<file>.*?)(?: and \d+ more)?: read as (?P<encoding>\S+);.*", re.DOTALL
)


def migrate_checkpoint(extras: Any, hyperparameters: dict[str, Any]) -> None:
    """Bring an old checkpoint's `steadygpt` entry (`extras`) and hyperparameters to format 4.

    Both are changed in place. The stored version number stays, and a second call changes nothing.
    """
    version = extras.get("format_version", 4)  # without a version, nothing is migrated
    was_migrated = "data_defaults" in extras  # which `_to_version_three` adds
    if version < 3 and not was_migrated:
        _to_version_three(extras, hyperparameters)
    if version < 4:
        _to_version_four(extras)


def _to_version_three(extras: Any, hyperparameters: dict[str, Any]) -> None:
    """Fill in what formats 1 and 2 did not store, with the values that their runs had."""
    # Only our own module has this setting. A module of the user's must not get our defaults.
    is_gpt_module = "muon_momentum" in hyperparameters
    if is_gpt_module:
        for name, default in OLD_DEFAULTS["model"].items():
            hyperparameters.setdefault(name, default)

    data_settings = OLD_DEFAULTS["data"]
    settings = extras.get("settings")
    if settings:  # a run under the user's own Trainer has none
        for group, defaults in OLD_DEFAULTS.items():
            settings[group] = defaults | settings.get(group, {})
        _migrate_settings(settings)
        data_settings = settings["data"]
        if extras["format_version"] == 1:  # the sequences that one process trains on in a step
            accumulation = settings["trainer"]["accumulate_grad_batches"]
            extras["windows_per_process"] = data_settings["batch_size"] * accumulation
    # Resuming under the user's own Trainer restores the data options from this entry.
    extras["data_defaults"] = {name: data_settings[name] for name in OLD_DEFAULTS["data"]}

    extras.setdefault("base_architecture", extras["architecture"])  # the GPT's sizes
    extras.setdefault("conventions", {})  # the tokenizer's, like its start token
    # The data that a rollback had skipped was counted in steps, and is now counted in sequences.
    skipped_steps = extras.pop("passed_over", 0)
    extras["passed_over_sequences"] = skipped_steps * extras.get("windows_per_step", 0)

    extras["listed_files"] = None  # which files the run began with was not recorded
    extras["reader"] = None  # the rules by which its text was read
    card = extras["data"]  # the description of the prepared text, if there is one
    if card:
        version = card.pop("reading_version", 1)
        extras["reader"] = {"version": version, "encodings": _noted_encodings(card)}


def _noted_encodings(card: dict[str, Any]) -> dict[str, str]:
    """Return the encodings that a data card notes as inferred, each with a file that had it.

    The old reader chooses among these, since the detector of 0.1 is gone.
    """
    encodings = {}
    for source in card["sources"]:
        for note in source["notes"]:
            match = _ENCODING_NOTE.match(note)
            if match:
                encodings[match["encoding"]] = match["file"]
    return encodings


def _to_version_four(extras: Any) -> None:
    """Upgrade a checkpoint of format 3, which release 0.3 wrote, to format 4.

    `reader` names the release whose rules turned the run's files into tokens. An empty `reader`
    means the release that wrote the checkpoint, so release 0.3 has to be named from now on.
    """
    used_text_data_module = extras.get("data")  # only that module stores a data card
    if used_text_data_module and not extras.get("reader"):
        extras["reader"] = {"version": 3}  # release 0.3


def migrate_record(record: dict[str, Any]) -> None:
    """Update the contents of a `run.json` in place."""
    if isinstance(record.get("data"), dict):
        record["data"].pop("reading_version", None)
    _migrate_settings(record["config"])
    # Each entry is [first step, size]. An old run had one size throughout, and 1 can stand for it,
    # since only the ratios between sizes are used.
    record.setdefault("step_sizes", [[0, 1]])
    # An earlier release said only in the error's words that a run had diverged.
    error = str(record.get("error"))
    record.setdefault("diverged", "diverged" in error or "gave up" in error)


def _migrate_settings(settings: dict[str, Any]) -> None:
    """Delete the settings that no longer exist, and give renamed values their new names."""
    for group, values in settings.items():
        if not isinstance(values, dict):  # a setting outside any group, like the seed
            continue
        for name, value in list(values.items()):
            setting = f"{group}.{name}"
            if setting in REMOVED_SETTINGS:
                del values[name]
            elif (setting, str(value)) in RENAMED_VALUES:
                values[name] = RENAMED_VALUES[setting, str(value)]
