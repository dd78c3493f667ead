"""Building the data module and the module from a command's settings."""

import inspect
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.model.protocol import is_stock
from steadygpt.seams.networks import AddsAdapters
from steadygpt.settings import Settings
from steadygpt.training.network.building import deferring_weights
from steadygpt.training.overrides import has_hook, is_gpt_module, overrides
from steadygpt.training.text.on_disk import TextOnDisk, text_in

SIZES = ("vocab_size", "context_length")  # which the module gets from the data
LARGE_NETWORK_PARAMETERS = 50e6


def build_data(settings: Settings) -> Any:
    data = settings.data_class(**settings.data)
    if text := text_in(data):
        _adapt_text(text, settings)
    return data


def _adapt_text(text: TextOnDisk, settings: Settings) -> None:
    """Have the text read as the resumed run read it, or framed as the tuned model expects it."""
    start = settings.start
    longest_context = settings.model.get("max_context_length")
    if start.checkpoint:
        text.resume_from(start.checkpoint.ours)
        if start.scores_other_text and longest_context:
            text.longest_fitted = longest_context
            text.context_length = max(text.context_length, text.context_for_examples())
    else:
        text.longest_fitted = longest_context or text.longest_fitted
        text.inherit(start.conventions, start.base_shape)
        text.reading = replace(text.reading, is_field_typed=start.is_field_typed)
    if start.may_lack_text:
        text.has_corpus = text.vocab_size_if_absent() is None
    if "context_length" in start.stored["data"]:
        start.stored["data"]["context_length"] = text.context_length  # which may have been fitted
        if start.base_shape and "max_context_length" in start.stored["model"]:
            positions = start.base_shape.positions_for(text.context_length)
            start.stored["model"]["max_context_length"] = positions


def build_module(
    settings: Settings, data: LightningDataModule, trainer: Trainer
) -> LightningModule:
    kind, arguments, start = settings.module_class, dict(settings.model), settings.start
    stated = {name: arguments.pop(name, None) for name in SIZES}
    for name in _sizes_taken_by(kind):
        arguments[name] = stated[name] or _size(name, settings, data, trainer)
    text = text_in(data)
    if text and text.has_corpus:
        for addon in seams.addons_with(AddsAdapters):
            from_text = addon.settings_from_text(arguments, text)
            arguments |= from_text
            start.stored["model"] |= from_text
    # As shapes alone, a large network takes no memory until it has been checked and is sharded.
    is_sharded = hasattr(trainer.strategy, "shard")
    with deferring_weights(0 if is_sharded else LARGE_NETWORK_PARAMETERS):
        module = _built_if_sound(kind, arguments)
    return module or kind(**arguments)


def _built_if_sound(kind: type, arguments: dict[str, Any]) -> LightningModule | None:
    """Build a `GPTModule`. None if its network is deferred, and the user's code needs its weights.

    The random state is then put back, so that building it again gives the same network.
    """
    may_use_weights = overrides(kind, "__init__") or overrides(kind, "configure_model")
    if not is_gpt_module(kind) or may_use_weights or has_hook(kind, "setup"):
        return None
    random_state = torch.get_rng_state()
    with suppress(RuntimeError, NotImplementedError):  # an edit has read a weight that has no value
        module = kind(**arguments)
        is_real = not module.weights_source.deferred
        if is_real or not (_copies_weights(module) or _sets_weights(kind)):
            return module
    torch.set_rng_state(random_state)
    return None


def _copies_weights(module: LightningModule) -> bool:
    """Tell whether anything beside a deferred network is on the meta device, as a copy would be."""
    seen = {id(module.network)}
    unseen: list[Any] = [module]
    while unseen:
        value = unseen.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and value.is_meta:
            return True
        if isinstance(value, torch.nn.Module):
            unseen += vars(value).values()
        elif isinstance(value, dict):
            unseen += value.values()
        elif isinstance(value, list | tuple | set):
            unseen += value
    return False


def _sizes_taken_by(kind: type) -> list[str]:
    """Itself, or through its `**kwargs`."""
    if inspect.signature(kind).parameters.keys() >= set(SIZES):
        return list(SIZES)
    keys = ArgumentParser().add_class_arguments(kind, "model", fail_untyped=False)
    return [name for name in SIZES if f"model.{name}" in keys]


def _size(name: str, settings: Settings, data: Any, trainer: Trainer) -> int:
    """A data module of the user's own may know it only once it is set up."""
    start = settings.start
    if name == "vocab_size" and start.checkpoint and start.checkpoint.has_shape:
        return start.checkpoint.base_architecture.vocab_size  # an imported one may be padded
    text: Any = text_in(data)
    if name == "vocab_size" and text and not text.has_corpus:
        return text.vocab_size_if_absent()
    if getattr(data, name, None) is None and name not in data.hparams:
        data.trainer = trainer
        data.prepare_data()
        data.setup("fit")
    if not (size := getattr(data, name, None) or data.hparams.get(name)):
        raise UserError(
            f"The network needs the data's {name}. Give {type(data).__name__} an attribute of that "
            f"name, or set --model.{name}."
        )
    return int(size)


def _sets_weights(kind: type) -> bool:
    """Tell whether an edit of the module's `__init__` changes its network. A tiny one shows it."""
    from steadygpt.model.deferred import has_initial_weights

    try:
        with torch.random.fork_rng(devices=[]), deferring_weights(math.inf):
            tiny = kind(vocab_size=32, context_length=8, n_layers=2, n_heads=1, emb_dim=8)
    except Exception:  # an edit may fit only the real sizes
        return True
    has_more = len(tiny.state_dict()) > len(tiny.network.state_dict())
    is_as_built = is_stock(tiny.network) and has_initial_weights(tiny.network)
    return has_more or not is_as_built or not all(p.requires_grad for p in tiny.parameters())
