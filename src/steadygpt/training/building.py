"""Building the data module and the module from a command's settings."""

import inspect
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.seams.networks import AddsAdapters
from steadygpt.settings import Settings
from steadygpt.training.network.building import deferring_weights
from steadygpt.training.overrides import has_hook, is_gpt_module, overrides
from steadygpt.training.text.on_disk import TextOnDisk, text_in

SIZES = ("vocab_size", "context_length")  # which the module gets from the data
LARGE_NETWORK_PARAMETERS = 50e6  # from here on, a network is first built without its weights


def build_data(settings: Settings) -> Any:
    """Build the data module. For ours, also apply inherited settings and record the context."""
    data = settings.data_class(**settings.data)
    text = text_in(data)
    if text:
        _adapt_text(text, settings)
        _store_context_length(text, settings)
    return data


def _adapt_text(text: TextOnDisk, settings: Settings) -> None:
    """Set how the text is read and tokenized, to match a checkpoint or the model being tuned."""
    start = settings.start
    # With chats, the context length is that of the longest, capped at `text.longest_fitted`.
    longest_context = settings.model.get("max_context_length")
    if start.checkpoint:
        text.resume_from(start.checkpoint.extras)
        # A new text to score may have longer chats than the run's own, so let the context grow.
        if start.scores_other_text and longest_context:
            text.longest_fitted = longest_context
            text.context_length = max(text.context_length, text.context_for_examples())
    else:
        text.longest_fitted = longest_context or text.longest_fitted
        text.inherit(start.conventions, start.base_shape)
        # A `data.text_field` that the user typed counts as a choice, even if it is the default.
        text.reading = replace(text.reading, is_field_typed=start.is_field_typed)
    if start.may_lack_text:  # a command that only estimates a run works without the corpus's files
        assumed_vocab_size = text.vocab_size_if_absent()  # None if the files are here
        text.has_corpus = assumed_vocab_size is None


def _store_context_length(text: TextOnDisk, settings: Settings) -> None:
    """Write the context's length into the run's stored settings, since the text may decide it."""
    stored = settings.start.stored
    base_shape = settings.start.base_shape
    if "context_length" not in stored["data"]:  # the user's class does not take it
        return
    stored["data"]["context_length"] = text.context_length
    # A model that is fine-tuned (`base_shape`) gets more positions if the context needs them.
    if base_shape and "max_context_length" in stored["model"]:
        stored["model"]["max_context_length"] = base_shape.positions_for(text.context_length)


def build_module(
    settings: Settings, data: LightningDataModule, trainer: Trainer
) -> LightningModule:
    """Build the module from `model.*`, with the sizes and any settings that the data decides."""
    module_class = settings.module_class
    arguments = dict(settings.model)
    # Pass `vocab_size` and `context_length` only if the class takes them. A stated value wins.
    stated_sizes = {name: arguments.pop(name, None) for name in SIZES}
    for name in _sizes_taken_by(module_class):
        arguments[name] = stated_sizes[name] or _size_from_data(name, settings, data, trainer)
    checkpoint = settings.start.checkpoint
    if checkpoint and checkpoint.family:  # the shape of a network that is not our GPT
        arguments["family"] = asdict(checkpoint.family)

    text = text_in(data)
    if text and text.has_corpus:
        # An add-on may work settings out from the text, which the run's saved config gets too.
        for addon in seams.addons_with(AddsAdapters):
            from_text = addon.settings_from_text(arguments, text)
            arguments |= from_text
            settings.start.stored["model"] |= from_text

    # Build a large or sharded network without its weights, so that it takes no memory until the
    # run has been checked. If the user's code needs the weights at once, build it with them.
    is_sharded = hasattr(trainer.strategy, "shard")
    fewest_parameters_to_defer = 0 if is_sharded else LARGE_NETWORK_PARAMETERS
    with deferring_weights(fewest_parameters_to_defer):
        module = _build_if_safe_to_defer(module_class, arguments)
    return module or module_class(**arguments)


def _build_if_safe_to_defer(
    module_class: type, arguments: dict[str, Any]
) -> LightningModule | None:
    """Build a `GPTModule` whose weights are made later, or return None if that is not safe.

    Inside `deferring_weights`, a large network's tensors have no values for the user's code to read
    or set. With None, the random state is restored, so the same network can be built with them.
    """
    may_use_weights = (
        not is_gpt_module(module_class)
        or overrides(module_class, "__init__")
        or overrides(module_class, "configure_model")
        or has_hook(module_class, "setup")
    )
    if may_use_weights:
        return None
    # The user may also have edited `GPTModule` itself, which only building it shows.
    random_state = torch.get_rng_state()
    with suppress(RuntimeError, NotImplementedError):
        module = module_class(**arguments)
        if not module.weights_source.deferred:  # a small network gets its weights at once
            return module
        from steadygpt.training.network.edits import copies_weights, sets_weights

        # Deferring is safe unless `__init__` keeps a copy of the weights, or changes them.
        if not copies_weights(module) and not sets_weights(module_class):
            return module
    torch.set_rng_state(random_state)
    return None


def _sizes_taken_by(module_class: type) -> list[str]:
    """Return which of `vocab_size` and `context_length` the class's `__init__` accepts."""
    parameters = inspect.signature(module_class).parameters
    if all(name in parameters for name in SIZES):  # the usual case, which needs no parser
        return list(SIZES)
    # jsonargparse follows `**kwargs` to the parent classes.
    keys = ArgumentParser().add_class_arguments(module_class, "model", fail_untyped=False)
    return [name for name in SIZES if f"model.{name}" in keys]


def _size_from_data(name: str, settings: Settings, data: Any, trainer: Trainer) -> int:
    """Return the data's `vocab_size` or `context_length`, or raise if the data module lacks it."""
    if name == "vocab_size":
        checkpoint = settings.start.checkpoint
        # A checkpoint's size comes first, since an imported model may have a padded vocabulary.
        if checkpoint and checkpoint.has_shape:  # it records its network's sizes
            return checkpoint.base_shape.vocab_size
        text: Any = text_in(data)
        if text and not text.has_corpus:  # a run is being planned without its text
            return text.vocab_size_if_absent()

    # A data module of the user's own may know the size only after its `setup`.
    if getattr(data, name, None) is None and name not in data.hparams:
        data.trainer = trainer
        data.prepare_data()
        data.setup("fit")
    size = getattr(data, name, None) or data.hparams.get(name)
    if not size:
        raise UserError(
            f"The network needs the data's {name}. Give {type(data).__name__} an attribute of that "
            f"name, or set --model.{name}."
        )
    return int(size)
