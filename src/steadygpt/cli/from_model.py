"""A command that takes a stored model: its architecture and tokenizer override the config's.

The stored model is either a checkpoint that is resumed or scored, or the base model of a fine-tune,
which `model.init_from` names.
"""

import logging
from typing import Any

import torch

from steadygpt import seams
from steadygpt.cli.parsing import defaults_of
from steadygpt.cli.request import Request
from steadygpt.inference.loading import base_shape_of, open_model
from steadygpt.model.family import Family
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.settings import NETWORK_SETTINGS, Change
from steadygpt.seams.choosing import ChoosesBaseModel
from steadygpt.seams.models import NotesBase
from steadygpt.seams.networks import AddsAdapters
from steadygpt.seams.stored_model import StoredModel

log = logging.getLogger(__name__)


def adopt_model(request: Request, device: torch.device | None) -> StoredModel | None:
    """Write the settings of the checkpoint's model, or of `model.init_from`, into the config.

    `model.init_from` names the base model of a fine-tune. Return that model, or None if there is
    none or a checkpoint supplies the weights. `device` only serves to resolve `init_from: auto`.
    """
    config = request.config
    if config.get("model.init_from") == "auto":
        config.model.init_from = _choose_base_model(request, device)
    init_from = config.get("model.init_from")
    if request.checkpoint:
        # A plain resume has the checkpoint's settings already. Two cases must overwrite the config:
        is_fine_tune = bool(init_from)  # its config file may state sizes that the base overrode
        only_scores = request.command != "fit"  # nothing else checks its sizes against the model's
        if is_fine_tune or only_scores:
            _adopt_checkpoint(request, request.checkpoint)
        return None
    if not init_from:
        return None
    base = open_model(init_from)
    if not request.has_other_network:  # a network that is no GPT takes none of these settings
        _adopt_base(request, base, init_from)
    return base


def _choose_base_model(request: Request, device: torch.device | None) -> str | None:
    """Return what `model.init_from auto` stands for. A resumed run keeps its choice."""
    if request.checkpoint:
        return request.saved_settings.get("model", {}).get("init_from")
    choosers = seams.addons_with(ChoosesBaseModel)
    if not choosers:
        raise seams.refusal("budget", "model.init_from auto")  # it needs the add-on `budget`
    return choosers[0].choose_base_model(request, device)


def _adopt_checkpoint(request: Request, checkpoint: Checkpoint) -> None:
    """Copy the checkpoint's architecture settings and its tokenizer into the config."""
    if not checkpoint.has_shape or request.has_other_network:
        return  # the user's own kind of network, which our architecture settings do not describe
    tokenizer = request.saved_settings.get("data", {}).get("tokenizer")
    adopted = _settings_of(checkpoint, tokenizer or str(checkpoint.path))
    # A checkpoint from a user's own Trainer stores no settings.
    if checkpoint.has_adapters and "settings" not in checkpoint.extras:
        for addon in seams.addons_with(AddsAdapters):
            for name, value in addon.settings_of(checkpoint).items():
                adopted[f"model.{name}"] = value
    # A resumed `fit` stays quiet, since its first launch has logged the replaced settings.
    _write_settings(request, checkpoint, adopted, announce=request.command != "fit")


def _adopt_base(request: Request, base: StoredModel, name: str) -> None:
    """Copy the base model's architecture settings, tokenizer and dropout into the config.

    `name` is the value of `model.init_from`. A dropout that the user has set is kept.
    """
    adopted = _settings_of(base, tokenizer=name)
    if base.family:  # a model like Gemma, whose dropout is in its own config.json
        _warn_of_gpt_settings(request, base.family, adopted)
        _write_settings(request, base, adopted, announce=True)
        return
    base_dropout = base.base_architecture.dropout
    if "model.dropout" not in request.stated:
        adopted["model.dropout"] = base_dropout
    elif request.config.get("model.dropout") and not base_dropout:
        log.warning(
            "model.dropout is %g, and this model was trained with none. That can wreck it. "
            "Leave model.dropout out, or set it to 0.",
            request.config.model.dropout,
        )
    _write_settings(request, base, adopted, announce=True)


def _warn_of_gpt_settings(request: Request, family: Family, adopted: dict[str, Any]) -> None:
    """Warn of each changed setting that only our GPT reads, when fine-tuning a model like Gemma.

    `adopted` has the settings that the base model overwrites. Those get a notice of their own.
    """
    defaults = defaults_of(request.parser)
    keys = [f"model.{name}" for name in (*NETWORK_SETTINGS, "dropout")]
    changed = [key for key in keys if request.config.get(key) != defaults.get(key)]
    unused = [key for key in changed if key not in adopted]
    if unused:
        log.warning(
            "No effect, since a %s model follows its own config.json: %s.",
            family.name,
            ", ".join(unused),
        )


def _settings_of(model: StoredModel, tokenizer: str) -> dict[str, Any]:
    """Return the settings that a model's weights depend on, by their dotted keys.

    `tokenizer` is the name or path by which `data.tokenizer` finds the model's tokenizer.
    """
    if model.family:  # a model like Gemma, which transformers runs in place of our GPT
        sizes = model.family.as_settings()
    else:
        sizes = {name: getattr(model.base_architecture, name) for name in NETWORK_SETTINGS}
    settings = {f"model.{name}": value for name, value in sizes.items()}
    return settings | {"data.tokenizer": tokenizer}


def _write_settings(
    request: Request, model: StoredModel, adopted: dict[str, Any], announce: bool
) -> None:
    """Overwrite the config with `adopted`, the stored model's settings by their dotted keys.

    With `announce`, log each value of the user's that is overwritten. For a fine-tune, this also
    sets `model.max_context_length` from the stored `model`.
    """
    config = request.config
    stated = request.stated
    replaced = []
    for key, value in adopted.items():
        if not request.takes(key):  # a class of the user's may lack the setting
            continue
        if key in stated and config[key] != value:
            replaced.append(str(Change(key, config[key], value)))
        config[key] = value
    if announce and replaced:
        log.info("The model's own settings replace yours: %s.", "; ".join(replaced))
    # A fine-tune keeps the stored model's context length. It grows to `data.context_length` only
    # if the model's kind of positions allows that, as rotary ones do.
    if config.get("model.init_from") and request.takes("model.max_context_length"):
        context_length = config.get("data.context_length") or 0
        config.model.max_context_length = base_shape_of(model).positions_for(context_length)


def notes_on(base: StoredModel) -> dict[str, Any]:
    """Collect what add-ons want a fine-tune to record of its base model, which may be deleted."""
    notes: dict[str, Any] = {}
    for addon in seams.addons_with(NotesBase):
        notes |= addon.notes_on_base(base)
    return notes
