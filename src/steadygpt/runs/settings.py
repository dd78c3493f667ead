"""A run's settings: what each decides, which may change on resuming, and which are safe to keep."""

from dataclasses import dataclass, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.support import display
from steadygpt.support.places import Place, scrubbed

# Dropout has no weights, so it may change.
NETWORK_SETTINGS = tuple(
    field.name
    for field in fields(Architecture)
    if field.name not in ("dropout", "vocab_size", "context_length")
)


class Decides(Enum):
    """What a setting decides. `compare` lists the likeliest causes of a difference first."""

    NETWORK = auto()
    SPLIT = auto()
    TOKENIZER = auto()
    BATCHES = auto()
    RECIPE = auto()
    NOTHING = auto()  # a place, a wish whose outcome is recorded, or how the run is shown


class OnResuming(Enum):
    APPLIES = auto()
    FIXED = auto()  # it fixes the weights, the optimizer's state, the tokens or their order
    NOT_KEPT = auto()  # it was for one launch, so it is neither restored nor counted as changed


def _declare(
    decides: Decides, resuming: OnResuming, **groups: str
) -> dict[str, tuple[Decides, OnResuming]]:
    keys = (f"{group}.{name}" for group, names in groups.items() for name in names.split())
    return dict.fromkeys(keys, (decides, resuming))


# Any other setting is part of the recipe, and may change on resuming. The text is compared by its
# tokens and the batch by its total, so the settings behind those may change too.
_DECLARED = {
    "seed_everything": (Decides.NOTHING, OnResuming.FIXED),  # the record has the seed itself
    **_declare(
        Decides.NETWORK,
        OnResuming.FIXED,
        model=" ".join(NETWORK_SETTINGS) + " class_path init_from network max_context_length"
        " lora_rank lora_alpha lora_tokens",
    ),
    **_declare(
        Decides.SPLIT,
        OnResuming.APPLIES,
        data="text_field encoding split split_seed val_fraction test_fraction dedup min_chars "
        "max_symbol_share max_repeated_lines format strip_gutenberg max_train_bytes chats",
    ),
    **_declare(Decides.TOKENIZER, OnResuming.FIXED, data="tokenizer bpe_vocab_size"),
    **_declare(
        Decides.BATCHES,
        OnResuming.FIXED,
        data="class_path context_length stride shift_windows weights",
        model="context_length vocab_size",
    ),
    **_declare(
        Decides.BATCHES,
        OnResuming.APPLIES,
        data="batch_size global_batch_size weight_changes",
        trainer="accumulate_grad_batches limit_train_batches overfit_batches",
    ),
    **_declare(
        Decides.RECIPE,
        OnResuming.FIXED,
        model="optimizer decay_all muon_neuron_norm muon_split_qkv",
        checkpoint="monitor mode",
        early_stopping="monitor mode",
    ),
    **_declare(
        Decides.NOTHING,
        OnResuming.APPLIES,
        data="path val_path",
        trainer="accelerator devices num_nodes precision logger enable_progress_bar",
    ),
    **_declare(Decides.NOTHING, OnResuming.NOT_KEPT, trainer="default_root_dir max_time"),
}


def declared(kind: Decides | OnResuming) -> tuple[str, ...]:
    return tuple(key for key, declaration in _DECLARED.items() if kind in declaration)


OF_ONE_LAUNCH = declared(OnResuming.NOT_KEPT)


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (scrubbed({self.key: value})[self.key] for value in (self.old, self.new))
        return f"{self.key}: {display.as_typed(old)} -> {display.as_typed(new)}"


def flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """Groups to dotted keys. What lies deeper, like a callback's arguments, stays one value."""
    flat: dict[str, Any] = {}
    for group, values in settings.items():
        if isinstance(values, dict):
            flat |= {f"{group}.{name}": value for name, value in values.items()}
        else:
            flat[group] = values
    return flat


def changes(old: dict[str, Any], new: dict[str, Any], defaults: dict[str, Any]) -> list[Change]:
    """A run that is older than a setting ran as that setting's default does."""
    before, after = flatten(defaults) | flatten(old) if old else {}, flatten(new)
    keys = [key for key in after if key in before and key not in OF_ONE_LAUNCH]
    return [
        Change(key, before[key], after[key]) for key in keys if not is_same(before[key], after[key])
    ]


def is_same(old: Any, new: Any) -> bool:
    """A URL is the same without its secrets, or the pin that stands in for them."""

    def bare(value: Any) -> Any:
        if isinstance(value, list):
            return [bare(item) for item in value]
        return str(Place(value)) if isinstance(value, str) else scrubbed(value)

    return bool(bare(old) == bare(new))


def refuse_fixed_changes(found: list[Change], checkpoint: Path, step: int) -> None:
    def so_far(weights: Any) -> dict[int, Any]:
        return {int(first): each for first, each in (weights or {}).items() if int(first) < step}

    def is_fixed(change: Change) -> bool:
        old, new = change.old, change.new
        if change.key == "data.weight_changes":  # those still to come may change
            return so_far(old) != so_far(new)
        if change.key == "model.optimizer" and isinstance(old, dict) and isinstance(new, dict):
            return old.get("class_path") != new.get("class_path")  # its arguments may change
        return change.key in declared(OnResuming.FIXED)

    if fixed := list(filter(is_fixed, found)):
        lines = ["these settings cannot change:", *map(str, fixed)]
        if any(change.key == "data.weight_changes" for change in fixed):
            lines.append(f"(keep its entries before step {step:,}; the later ones may change)")
        raise cannot_resume("\n  ".join(lines), checkpoint)


def cannot_resume(reason: str, checkpoint: Path, first: str = "") -> UserError:
    return UserError(
        f"Cannot resume, since {reason}\n"
        f"To go on with the run's own settings, {first}pass --ckpt_path alone. To start a new run "
        f"from its weights, pass --model.init_from {display.short(checkpoint)} instead."
    )
