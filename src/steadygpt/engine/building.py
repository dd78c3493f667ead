"""Building the data module and the module from a command's settings."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from steadygpt.engine.overrides import has_hook, is_gpt_module, overrides
from steadygpt.engine.text import TextOnDisk
from steadygpt.errors import UserError
from steadygpt.model.deferred import has_initial_weights
from steadygpt.model.protocol import is_stock
from steadygpt.settings import Settings

SIZES = ("vocab_size", "context_length")  # which the module gets from the data


def build_data(settings: Settings) -> Any:
    data, start = settings.data_class(**settings.data), settings.start
    if isinstance(data, TextOnDisk) and start.checkpoint:
        data.resume_from(start.checkpoint.ours)
        if start.scores_other_text and (most := settings.model.get("max_context_length")):
            data.longest_fitted = most
            data.context_length = max(data.context_length, data.context_for_chats())
    elif isinstance(data, TextOnDisk):
        data.longest_fitted = settings.model.get("max_context_length") or data.longest_fitted
        data.inherit(start.conventions, start.base_shape)
        data.text = replace(data.text, is_field_typed=start.is_field_typed)
    if start.command == "review" and start.stored["plan"]["unique_tokens"]:
        data.has_corpus = data.vocab_size_if_absent() is None
    if isinstance(data, TextOnDisk) and "context_length" in start.stored["data"]:
        start.stored["data"]["context_length"] = data.context_length  # which may have been fitted
        if start.base_shape and "max_context_length" in start.stored["model"]:
            positions = start.base_shape.positions_for(data.context_length)
            start.stored["model"]["max_context_length"] = positions
    if start.budget and not start.budget.recipe.was_cached:
        data.corpus.from_cache = False  # the planner has just put it there
    return data


def build_module(
    settings: Settings, data: LightningDataModule, trainer: Trainer
) -> LightningModule:
    kind, arguments, start = settings.module_class, dict(settings.model), settings.start
    stated = {name: arguments.pop(name, None) for name in SIZES}
    for name in _sizes_taken_by(kind):
        arguments[name] = stated[name] or _size(name, settings, data, trainer)
    is_open = arguments.get("lora_rank") and arguments.get("lora_tokens", ()) is None
    if is_open and isinstance(data, TextOnDisk) and data.has_corpus and data.new_tokens:
        arguments["lora_tokens"] = start.stored["model"]["lora_tokens"] = data.new_tokens
    if not is_gpt_module(kind) or arguments.get("network") or _sets_weights(kind):
        return kind(**arguments)
    # As shapes alone, a network takes no memory until it has been checked and can be sharded.
    with torch.device("meta"):
        return kind(**arguments)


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
    if name == "vocab_size" and not getattr(data, "has_corpus", True):
        return data.vocab_size_if_absent()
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
    """Whether the module may do more to its weights than `GPT` does. A tiny one shows an edit."""
    if has_hook(kind, "setup") or overrides(kind, "__init__") or overrides(kind, "configure_model"):
        return True
    try:
        with torch.random.fork_rng(devices=[]):
            tiny = kind(vocab_size=32, context_length=8, n_layers=2, n_heads=1, emb_dim=8)
    except Exception:  # an edit may fit only the real sizes
        return True
    has_more = len(tiny.state_dict()) > len(tiny.network.state_dict())
    is_as_built = is_stock(tiny.network) and has_initial_weights(tiny.network)
    return has_more or not is_as_built or not all(p.requires_grad for p in tiny.parameters())
