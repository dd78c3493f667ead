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
    # Whether a stored run would train on otherwise without it.
    has_trained: Callable[[Stored], object] = lambda stored: False
    is_needed_to_score: bool = False  # such a run, and not only to train it on


def _has_chats(stored: Stored) -> bool:
    parts = (stored.get("data") or {}).get("parts", {})
    return any(amount.get("chats") for amount in parts.values())


def _has_documents(stored: Stored) -> bool:
    """Tell whether the add-on `documents` has opened any of a run's files."""
    sources = (stored.get("data") or {}).get("sources", [])
    kinds = set(shipped_files.KINDS)
    return any(kinds & set(source.get("opened_files", {})) for source in sources)


def _has_small_text_recipe(stored: Stored) -> bool:
    """Tell whether a run has BPE dropout, the sampled softmax or related tokens."""
    model = stored.get("settings", {}).get("model", {})
    data = stored.get("settings", {}).get("data", {})
    shape = stored.get("base_architecture") or {}
    auto_relates_tokens = (
        model.get("optimizer") == "muon"
        and 512 <= shape.get("vocab_size", 0) <= 16_384
        and not (shape.get("tie_weights") or model.get("lora_rank"))
    )
    related = model.get("related_tokens")
    relates_tokens = auto_relates_tokens if related == "auto" else related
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
        has_trained=_has_chats,
        is_needed_to_score=True,
    ),
    "documents": Shipped(has_trained=_has_documents),
    "export": Shipped(commands=("export",)),
    "lora": Shipped(
        settings={"model.lora_rank": None, "model.lora_alpha": None, "model.lora_tokens": None},
        public_names=("adapters_off",),
        has_trained=lambda stored: stored.get("lora"),
        is_needed_to_score=True,
    ),
    "pretrained": Shipped(has_trained=lambda stored: stored.get("family"), is_needed_to_score=True),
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
        has_trained=lambda stored: "recovery" in stored,
    ),
    "reports": Shipped(commands=("runs", "report", "compare")),
    "review": Shipped(commands=("review", "bench", "cost"), settings={"plan.": None}),
    "small_text": Shipped(
        settings={
            "model.related_tokens": "auto",
            "model.sampled_softmax": None,
            "data.bpe_dropout": 0.0,
        },
        has_trained=_has_small_text_recipe,
    ),
    "sweeps": Shipped(commands=("sweep",)),
}


def _not_working() -> dict[str, Shipped]:
    """Return what each add-on would bring that has been deleted, or that needs a deleted one."""
    absent = {name: entry for name, entry in SHIPPED.items() if not seams.has_addon(name)}
    for name, addon in seams.lacking_another().items():
        defaults = {
            f"{group}.{field.name}": field.default
            for group, kind in addon.settings.items()
            for field in fields(kind)
        }
        absent.setdefault(name, Shipped(tuple(addon.commands), defaults, tuple(addon.public_names)))
    return absent


def refuse_deleted_command(command: str) -> None:
    for name, entry in _not_working().items():
        if command in entry.commands:
            raise seams.refusal(name, f"The command {command}")


def refuse_deleted_public_name(public_name: str) -> None:
    for name, entry in _not_working().items():
        if public_name in entry.public_names:
            raise seams.refusal(name, f"steadygpt.{public_name}")


def refuse_run_of_deleted_addon(stored: Stored, trains: bool = True) -> None:
    """Refuse a stored run that would be trained on, or scored, otherwise than it has been."""
    for name, entry in _not_working().items():
        if (trains or entry.is_needed_to_score) and entry.has_trained(stored):
            raise seams.refusal(name, "This run")


def deleted_addon_of(key: str) -> str | None:
    """Name the deleted add-on that has this dotted key, or this group of keys."""
    group = key.partition(".")[0]
    for name, entry in _not_working().items():
        has_group = group not in ("model", "data") and any(
            known.startswith(f"{group}.") for known in entry.settings
        )
        if key in entry.settings or has_group:
            return name
    return None


def is_idle_without_addon(key: str, value: Any) -> bool:
    """Tell whether this is a deleted add-on's setting that is off, or at its default.

    A run's `config.yaml` lists every setting, so such a one is no wish of the user's.
    """
    name = deleted_addon_of(key)
    if name is None:
        return False
    defaults = _not_working()[name].settings
    is_note = f"{key.partition('.')[0]}." in defaults
    return is_note or not value or value == defaults.get(key)


def without_deleted_settings(group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the idle settings of deleted add-ons, and refuse their others."""
    kept = {}
    for field, value in values.items():
        key = f"{group}.{field}"
        name = deleted_addon_of(key)
        if name is None:
            kept[field] = value
        elif not is_idle_without_addon(key, value):
            raise seams.refusal(name, key)
    return kept
