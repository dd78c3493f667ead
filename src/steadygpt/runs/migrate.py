"""Stating what an earlier version stored in today's terms."""

from typing import Any

# What each setting was by default before format version 3. A run that is older than the setting
# ran as this value does, so it resumes with it.
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {"shift_windows": False, "strip_gutenberg": False},
    "model": {"muon_neuron_norm": False, "muon_split_qkv": False, "fast_gpu": False},
    "trainer": {"gradient_clip_val": None},
}


def migrate(ours: Any, hyperparameters: dict[str, Any]) -> None:
    """In place, for a checkpoint's `steadygpt` and `hyper_parameters`."""
    if ours.get("format_version", 3) >= 3:
        return
    if settings := ours.get("settings"):
        for group, defaults in OLD_DEFAULTS.items():
            settings[group] = defaults | settings.get(group, {})
    if "muon_momentum" in hyperparameters:  # of a GPTModule
        hyperparameters.update(OLD_DEFAULTS["model"] | hyperparameters)
    data = settings["data"] if settings else OLD_DEFAULTS["data"]
    ours["data_defaults"] = {name: data[name] for name in OLD_DEFAULTS["data"]}
    ours["listed_files"] = ours.get("listed_ns")  # a time, where today there are the files' ids
