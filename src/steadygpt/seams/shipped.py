"""What the shipped add-ons bring, so that a deleted one can be named in a refusal.

Only refusals read this. An add-on of your own needs no entry.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from steadygpt import seams
from steadygpt.seams import shipped_files

Stored = Mapping[str, Any]  # what a checkpoint holds under `steadygpt`


class Shipped(NamedTuple):
    """The words that belong to one add-on, and how to know a run that needs it."""

    commands: tuple[str, ...] = ()
    # The default of each setting or option. `plan.` is a whole group, which changes no run.
    settings: Mapping[str, Any] = {}
    public_names: tuple[str, ...] = ()
    # Whether a stored run was trained with the add-on, and so needs it to train further.
    is_used_by: Callable[[Stored], object] = lambda stored: False
    is_needed_to_score: bool = False  # whether even scoring such a run needs the add-on


def _has_chats(stored: Stored) -> bool:
    """Tell whether a run's training, validation or test set has any chats."""
    counts_by_set = (stored.get("data") or {}).get("parts", {})
    return any(counts.get("chats") for counts in counts_by_set.values())


def _has_documents(stored: Stored) -> bool:
    """Tell whether the add-on `documents` has opened any of a run's files."""
    sources = (stored.get("data") or {}).get("sources", [])
    kinds = set(shipped_files.KINDS)
    return any(kinds & set(source.get("opened_files", {})) for source in sources)


def _has_small_text_recipe(stored: Stored) -> bool:
    """Tell whether a run uses any of the three settings of the add-on `small_text`."""
    model = stored.get("settings", {}).get("model", {})
    data = stored.get("settings", {}).get("data", {})
    shape = stored.get("base_architecture") or {}
    relates_tokens = model.get("related_tokens")
    if relates_tokens == "auto":
        # The add-on's own rule for `auto` is repeated here, since the add-on may be deleted.
        relates_tokens = (
            model.get("optimizer") == "muon"
            and 512 <= shape.get("vocab_size", 0) <= 16_384
            and not shape.get("tie_weights")
            and not model.get("lora_rank")
        )
    return bool(relates_tokens or model.get("sampled_softmax") or data.get("bpe_dropout"))


SHIPPED = {
    "budget": Shipped(settings={"budget": None}),
    "chat": Shipped(
        commands=("chat",),
        settings={
            "data.chats": None,
            "data.special_tokens": False,
            "data.chat_template": None,
        },
        public_names=("PreferenceModule",),
        is_used_by=_has_chats,
        is_needed_to_score=True,
    ),
    "documents": Shipped(is_used_by=_has_documents),
    "export": Shipped(commands=("export",)),
    "lora": Shipped(
        settings={"model.lora_rank": None, "model.lora_alpha": None, "model.lora_tokens": None},
        public_names=("adapters_off",),
        is_used_by=lambda stored: stored.get("lora"),
        is_needed_to_score=True,
    ),
    "pretrained": Shipped(is_used_by=lambda stored: stored.get("family"), is_needed_to_score=True),
    "recovery": Shipped(
        settings={
            "recovery.enabled": False,
            "recovery.deviations": 6.0,
            "recovery.window": 128,
            "recovery.margin": 1.0,
            "recovery.patience": 20,
            "recovery.lr_factor": 0.5,
            "recovery.max_tries": 8,
        },
        is_used_by=lambda stored: "recovery" in stored,
    ),
    "reports": Shipped(commands=("runs", "report", "compare")),
    "review": Shipped(commands=("review", "bench", "cost"), settings={"plan.": None}),
    "small_text": Shipped(
        settings={
            "model.related_tokens": "auto",
            "model.sampled_softmax": None,
            "data.bpe_dropout": 0.0,
        },
        is_used_by=_has_small_text_recipe,
    ),
    "sweeps": Shipped(commands=("sweep",)),
}


def _not_working() -> dict[str, Shipped]:
    """Return what belongs to each add-on that is deleted, or needs a deleted one."""
    absent = {name: entry for name, entry in SHIPPED.items() if not seams.has_addon(name)}
    # An add-on that is still there may have no entry in `SHIPPED`, so read what it declares.
    for name, addon in seams.lacking_another().items():
        defaults: dict[str, Any] = {}
        for group, settings_class in addon.settings.items():
            defaults |= {f"{group}.{field.name}": field.default for field in fields(settings_class)}
        absent.setdefault(name, Shipped(tuple(addon.commands), defaults, tuple(addon.public_names)))
    return absent


def refuse_deleted_command(command: str) -> None:
    """If this command belongs to a deleted add-on, raise an error that names the add-on."""
    for name, entry in _not_working().items():
        if command in entry.commands:
            raise seams.refusal(name, f"The command {command}")


def refuse_deleted_public_name(public_name: str) -> None:
    """If `steadygpt.NAME` belongs to a deleted add-on, raise an error that names the add-on."""
    for name, entry in _not_working().items():
        if public_name in entry.public_names:
            raise seams.refusal(name, f"steadygpt.{public_name}")


def refuse_run_of_deleted_addon(stored: Stored, trains: bool = True) -> None:
    """Refuse a stored run that needs a deleted add-on to train on, or else to be scored."""
    for name, entry in _not_working().items():
        is_needed = trains or entry.is_needed_to_score
        if is_needed and entry.is_used_by(stored):
            raise seams.refusal(name, "This run")


def deleted_addon_of(key: str) -> str | None:
    """Name the deleted add-on that has this dotted key or its group, or return None."""
    group = key.partition(".")[0]
    # Several add-ons have keys in `model` and `data`, so there the exact key must match. Any other
    # group, like `recovery`, belongs to one add-on, so the group's name is enough.
    is_shared_group = group in ("model", "data")
    for name, entry in _not_working().items():
        has_keys_in_group = any(known.startswith(f"{group}.") for known in entry.settings)
        if key in entry.settings or (has_keys_in_group and not is_shared_group):
            return name
    return None


def is_idle_without_addon(key: str, value: Any) -> bool:
    """Tell whether this is a deleted add-on's setting that is off, or at its default.

    Callers ignore such a setting. It is there only because a run's `config.yaml` lists them all.
    """
    name = deleted_addon_of(key)
    if name is None:
        return False
    defaults = _not_working()[name].settings
    group = key.partition(".")[0]
    # An entry like "plan." marks a config section that training never reads, so any value will do.
    is_unused_in_training = f"{group}." in defaults
    return is_unused_in_training or not value or value == defaults.get(key)


def without_deleted_settings(group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of a config section, like `model`, without deleted add-ons' settings.

    Raise if such a setting is in use: neither off nor at its default.
    """
    remaining = {}
    for field, value in values.items():
        key = f"{group}.{field}"
        deleted_addon = deleted_addon_of(key)
        if deleted_addon is None:
            remaining[field] = value
        elif not is_idle_without_addon(key, value):
            raise seams.refusal(deleted_addon, key)
    return remaining


def modules_of_addons() -> tuple[str, ...]:
    """Return the class paths of the add-ons' LightningModules.

    They are recognized by a name that ends in "Module", so nothing is imported. A deleted add-on's
    modules are listed too, since importing one gives an error that names the missing add-on.
    """
    names: list[str] = []
    for addon in seams.working().values():
        names += addon.public_names
    for entry in SHIPPED.values():  # every add-on that comes with steadygpt, even if deleted
        names += entry.public_names
    modules = {name for name in names if name.endswith("Module") and "DataModule" not in name}
    return tuple(f"steadygpt.{name}" for name in sorted(modules))
