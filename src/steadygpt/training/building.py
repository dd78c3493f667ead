"""Building the data module and the module from a command's settings.

`text` is our data module's text, and is None for any other data module. `settings.start` has what
the command line has found out, with the settings to be `stored` for the run. A deferred network is
built as shapes alone, and gets its weights later. Examples are texts like chats, of which each is
one sequence, and the context is fitted to the longest.
"""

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
    """Build the data module: a `TextDataModule`, unless the settings name another class."""
    data = settings.data_class(**settings.data)
    text = text_in(data)
    if text:
        _adapt_text(text, settings)
        _store_context_length(text, settings)
    return data


def _adapt_text(text: TextOnDisk, settings: Settings) -> None:
    """Tell the text what it takes over from a checkpoint, or from the model that is tuned.

    With a checkpoint, it is read as that run read it. In a new run, it gets the special tokens and
    the chat template of the model of `init_from`.
    """
    start = settings.start
    longest_context = settings.model.get("max_context_length")
    if start.checkpoint:
        text.resume_from(start.checkpoint.extras)
        # Another text than the run's own may have longer examples, so its context may grow.
        if start.scores_other_text and longest_context:
            text.longest_fitted = longest_context
            text.context_length = max(text.context_length, text.context_for_examples())
    else:
        text.longest_fitted = longest_context or text.longest_fitted
        text.inherit(start.conventions, start.base_shape)
        text.reading = replace(text.reading, is_field_typed=start.is_field_typed)
    if start.may_lack_text:  # a vocabulary size is assumed only for a text that is not here
        text.has_corpus = text.vocab_size_if_absent() is None


def _store_context_length(text: TextOnDisk, settings: Settings) -> None:
    """Write the context's length into the run's stored settings, since the text may decide it."""
    stored = settings.start.stored
    base_shape = settings.start.base_shape
    if "context_length" not in stored["data"]:  # the user's class does not take it
        return
    stored["data"]["context_length"] = text.context_length
    # A tuned model gets more positions if that context is longer than its own.
    if base_shape and "max_context_length" in stored["model"]:
        stored["model"]["max_context_length"] = base_shape.positions_for(text.context_length)


def build_module(
    settings: Settings, data: LightningDataModule, trainer: Trainer
) -> LightningModule:
    """Build the module from `model.*`, with the sizes and any settings that the data decides."""
    module_class = settings.module_class
    arguments = dict(settings.model)
    stated_sizes = {name: arguments.pop(name, None) for name in SIZES}
    for name in _sizes_taken_by(module_class):
        arguments[name] = stated_sizes[name] or _size_from_data(name, settings, data, trainer)
    checkpoint = settings.start.checkpoint
    if checkpoint and checkpoint.family:
        arguments["family"] = asdict(checkpoint.family)

    text = text_in(data)
    if text and text.has_corpus:
        # LoRA must know which tokens the text adds to the model, to train their rows.
        for addon in seams.addons_with(AddsAdapters):
            from_text = addon.settings_from_text(arguments, text)
            arguments |= from_text
            settings.start.stored["model"] |= from_text

    # As shapes alone, a large network takes no memory until it has been checked and is sharded.
    is_sharded = hasattr(trainer.strategy, "shard")
    with deferring_weights(0 if is_sharded else LARGE_NETWORK_PARAMETERS):
        module = _build_if_safe_to_defer(module_class, arguments)
    return module or module_class(**arguments)  # if that was not safe, with all its weights


def _build_if_safe_to_defer(
    module_class: type, arguments: dict[str, Any]
) -> LightningModule | None:
    """Build a `GPTModule` inside `deferring_weights`, if nothing needs its weights that early.

    Return None if the user's code may need them. The random state is then as it was before the
    call, so that building the module again gives the same network.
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
    with suppress(RuntimeError, NotImplementedError):  # an edit has read a weight that has no value
        module = module_class(**arguments)
        if not module.weights_source.deferred:  # it has its weights after all, as a small one does
            return module
        from steadygpt.training.network.edits import copies_weights, sets_weights

        if not copies_weights(module) and not sets_weights(module_class):
            return module
    torch.set_rng_state(random_state)
    return None


def _sizes_taken_by(module_class: type) -> list[str]:
    """Name those of `SIZES` that a module's class takes, itself or through its `**kwargs`."""
    parameters = inspect.signature(module_class).parameters
    if all(name in parameters for name in SIZES):
        return list(SIZES)
    # jsonargparse follows `**kwargs` to the parent classes.
    keys = ArgumentParser().add_class_arguments(module_class, "model", fail_untyped=False)
    return [name for name in SIZES if f"model.{name}" in keys]


def _size_from_data(name: str, settings: Settings, data: Any, trainer: Trainer) -> int:
    """Return one of `SIZES` as the data module has it, or refuse one that does not say.

    A checkpoint's vocabulary size comes first, and a text that is not here has an assumed one.
    """
    if name == "vocab_size":
        checkpoint = settings.start.checkpoint
        if checkpoint and checkpoint.has_shape:  # an imported model's vocabulary may be padded
            return checkpoint.base_shape.vocab_size
        text: Any = text_in(data)
        if text and not text.has_corpus:
            return text.vocab_size_if_absent()

    # A data module of the user's own may know it only once it is set up.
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
