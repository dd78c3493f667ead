"""Building the module's network from its settings, and preparing it for the devices.

A large network is "deferred": it is built on the meta device and gets its memory and weights later,
so that it can be checked and sharded first.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.adapter_layers import adapter_names, has_adapters
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family, FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import shape_of, takes_shape
from steadygpt.model.size import count_parameters, fits_formula, flops_per_token, note_flops
from steadygpt.seams.networks import AddsAdapters, ChangesNetwork
from steadygpt.support.timing import stopwatch
from steadygpt.training.devices.fast_paths import should_compile
from steadygpt.training.devices.fast_trial import proved_paths, validation_shape
from steadygpt.training.loop import trainer_of
from steadygpt.training.overrides import tokens_to_logits
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of, tokenizer_of

Weights = Callable[[], Iterable[tuple[str, Tensor]]]  # gives a network's weights, with their names

# The fewest parameters at which the built-in network is built on the meta device.
_deferred_from: ContextVar[float] = ContextVar("deferred_from", default=math.inf)


@contextmanager
def deferring_weights(fewest_parameters: float) -> Iterator[None]:
    """Within the block, build a built-in GPT of `fewest_parameters` or more on the meta device.

    It takes no memory until `materialize`. Any other layers of the module are allocated as usual.
    """
    token = _deferred_from.set(fewest_parameters)
    try:
        yield
    finally:
        _deferred_from.reset(token)


def is_large_enough_to_defer(shape: Architecture) -> bool:
    """Tell whether a built-in network of this shape is so large that it starts on the meta device.

    `deferring_weights` sets that size, and outside its block no network is.
    """
    return shape.matrix_weights >= _deferred_from.get()


def architecture_from(settings: Mapping[str, Any]) -> Architecture:
    """Return the shape that `model.*` describes.

    `max_context_length` may give it more positions than the training sequences have tokens.
    """
    values = {field.name: settings[field.name] for field in fields(Architecture)}
    values["context_length"] = settings["max_context_length"] or settings["context_length"]
    return Architecture(**values)


def check_network_settings(
    settings: Mapping[str, Any], network_class: Any, is_new_run: bool = False
) -> None:
    """Refuse settings from which no network can be built. It needs no data, and builds nothing.

    `network_class` is the user's class of `model.network`, if there is one.
    """
    is_gpt = not network_class or takes_shape(network_class)  # our GPT, or a subclass
    for addon in seams.addons_with(AddsAdapters):  # LoRA checks its own settings
        addon.check_settings(settings, is_gpt, is_new_run)
    if not is_gpt and (settings["init_from"] or settings["activation_checkpointing"]):
        raise UserError(
            "model.init_from and model.activation_checkpointing are for the GPT and its "
            "subclasses. Leave them out, or leave out model.network."
        )


def check_shape_settings(settings: Mapping[str, Any], network_class: Any) -> None:
    """Refuse sizes that do not fit together, if a new GPT is to be built from them."""
    if settings["init_from"]:  # the sizes come from that model
        return
    is_gpt = not network_class or takes_shape(network_class)
    if is_gpt:
        architecture_from(settings)  # an `Architecture` checks its sizes as it is made


@dataclass
class WeightsSource:
    """Where a network's first weights come from."""

    tokenizer: str | None = None  # the `tokenizer.json` of the model of `init_from`, as text
    conventions: Conventions | None = None  # that model's special tokens and chat template
    deferred: Weights | None = None  # gives the weights, while the network is on the meta device
    check: Callable[[nn.Module], None] | None = None  # to call once the network has them


def build_network(
    settings: MutableMapping[str, Any], network_class: Any, family: Mapping[str, Any] | None = None
) -> tuple[Any, WeightsSource]:
    """Build the network, with any LoRA adapters. Return it and the source of its first weights.

    `network_class` is the user's `model.network`, if any. `family` is a checkpoint's description of
    a transformers model, which is built without weights for the checkpoint to fill in. `settings`
    are updated with the sizes of any model of `init_from`, and with any `family`.
    """
    check_network_settings(settings, network_class)
    network: GPT | FamilyNetwork
    with stopwatch.during("building"):
        if network_class and not takes_shape(network_class):  # it is no GPT
            network = network_class(settings["vocab_size"], settings["context_length"])
            return network, WeightsSource()
        if settings["init_from"]:
            from steadygpt.training.network.from_base import build_from_base

            network, source = build_from_base(settings, network_class)
        elif family:
            network = Family(**family).build()
            source = WeightsSource()
        else:
            network, source = _build_from_scratch(architecture_from(settings), network_class)
        if isinstance(network, FamilyNetwork):
            settings["family"] = asdict(network.shape)
        for addon in seams.addons_with(ChangesNetwork):
            addon.change_network(network, settings)
        # A network on the meta device gets its weights later, and so must any adapters just added.
        if source.deferred and isinstance(network, GPT) and has_adapters(network):
            source.deferred = _with_adapters(network, source.deferred)

    positions = network.shape.context_length
    if settings["context_length"] > positions:
        raise UserError(
            f"data.context_length is {settings['context_length']}, and the network has "
            f"{positions} positions. Lower data.context_length."
        )
    return network, source


def _build_from_scratch(
    shape: Architecture, subclass: type[GPT] | None
) -> tuple[GPT, WeightsSource]:
    """Build a new GPT, or the user's subclass of it, to be trained from random weights.

    A large built-in GPT is deferred: it comes back on the meta device, together with a source that
    draws them later. Any other has its weights already, and its source is empty.
    """
    if subclass:  # never deferred, since its `__init__` may set weights in its own way
        return subclass(shape), WeightsSource()
    if is_large_enough_to_defer(shape):
        from steadygpt.model.deferred import can_defer, initial_weights

        # `can_defer` is false if an edited `gpt.py` starts from other weights than
        # `initial_weights` would draw.
        if can_defer(shape):
            with torch.device("meta"):
                gpt = GPT(shape)
            return gpt, WeightsSource(deferred=partial(initial_weights, gpt))
    return GPT(shape), WeightsSource()


def _with_adapters(gpt: GPT, frozen_weights: Weights) -> Weights:
    """Extend the function that gives a meta-device GPT its weights, to cover its LoRA adapters.

    Only the adapters' add-on knows how to initialize them, so any value that `frozen_weights`
    yields for an adapter is dropped.
    """

    def all_weights() -> Iterator[tuple[str, Tensor]]:
        """Yield the frozen weights, and then the adapters', each with its name."""
        adapters = adapter_names(gpt)
        for name, weight in frozen_weights():
            if name not in adapters:
                yield name, weight
        for addon in seams.addons_with(AddsAdapters):
            yield from addon.first_weights(gpt)

    return all_weights


def prepare_network(module: Any) -> None:
    """Make a built network ready for its devices. `configure_model` calls this.

    It sets up activation checkpointing, speed optimizations like compiling, and sharding, in that
    order. A network that was built on the meta device gets its weights at the end.
    """
    trainer = trainer_of(module)
    can_recompute = isinstance(module.network, GPT | FamilyNetwork)
    if module.hparams["activation_checkpointing"] and can_recompute:
        module.network.checkpoint_activations()
    if trainer and trainer.state.fn == "fit":
        _take_fast_paths(module, trainer)

    shard = getattr(trainer.strategy, "shard", None) if trainer else None  # only FSDP has it
    if not shard:
        materialize(module)
        return
    deferred = module.weights_source.deferred
    with stopwatch.during("building"):
        shard(module, deferred() if deferred else ())  # (name, weight) pairs to load into shards
    _end_deferral(module)


def _take_fast_paths(module: Any, trainer: Trainer) -> None:
    """Try which fast paths are sound on this device, and apply them. Compiling is one of them.

    A fast path is a quicker way to compute the same numbers.
    """
    state = state_of(trainer)
    # A rewind to a checkpoint calls `fit` again, on a network that already has its fast paths.
    if state.fast_paths and state.resumed:
        return
    # Count the network's FLOPs for later use, while it is not yet sharded.
    note_flops(module.network, module.hparams["context_length"])
    is_compiled = wants_compiling(module)
    with stopwatch.during("compiling" if is_compiled else "building"):
        state.fast_paths = proved_paths(module, is_compiled)
        state.fast_paths.apply(module.network, validation_shape(trainer))


def materialize(module: Any) -> None:
    """If the network is still on the meta device, allocate it and give it its first weights."""
    deferred = module.weights_source.deferred  # a function that yields the weights, or None
    if deferred:
        with stopwatch.during("building"):
            module.network.materialize(deferred())
        _end_deferral(module)


def _end_deferral(module: Any) -> None:
    """Mark the network as having its real weights, and run any check that had to wait for them.

    For a model of `init_from`, that check compares the network's logits with the recorded ones.
    """
    source = module.weights_source
    check = source.check
    source.check = None
    source.deferred = None
    if check:
        check(module.network)


def language_model_of(module: Any) -> LanguageModel:
    """Join a module's network with its tokenizer, as a model that generates and scores text.

    The tokenizer is that of the module's data, or else of its checkpoint.
    """
    tokenizer, start_token = tokenizer_of(module)
    if tokenizer is None:
        raise UserError(
            "The module has no tokenizer. Train it on a data module with a `tokenizer` attribute."
        )
    trainer = trainer_of(module)
    text = text_of(trainer) if trainer else None
    context_length = text.context_length if text else module.hparams["context_length"]
    return LanguageModel(tokens_to_logits(module), tokenizer, context_length, start_token)


def wants_compiling(module: Any) -> bool:
    """Tell whether to compile the network: as `model.compile` says, or if that will pay."""
    settings = module.hparams
    device = module.trainer.strategy.root_device
    # `shape_of` is None for a network that is no GPT, and the setting then gives the width.
    width = getattr(shape_of(module.network), "emb_dim", settings["emb_dim"])
    return should_compile(settings["compile"], device, _flops_to_speed_up(module), width)


def _flops_to_speed_up(module: Any) -> float:
    """Estimate the FLOPs of the whole run, by which `auto` decides whether to compile.

    Return 0 if compiling would not speed the run up. The steps counted are `decay_steps` if set,
    and else those that the run began with (`horizon`), so that a lengthened run decides as before.
    """
    state = state_of(module.trainer)
    text = text_of(module.trainer)
    # Batches of a user's DataModule, or of examples like chats, may vary in shape and so recompile.
    if not text or text.card.has_examples:
        return 0.0
    if not state.planned:  # the run's length is unknown
        return 0.0
    if isinstance(module.network, FamilyNetwork):  # a transformers model may fail, or gain nothing
        return 0.0
    steps = module.hparams["decay_steps"] or state.horizon
    sequences = state.length.windows_before(steps)
    tokens = sequences * text.context_length
    token_flops = flops_per_token(module.network, text.context_length)
    if fits_formula(module.network):  # it has the usual GPT's matrices
        # The rule of thumb: each parameter costs 2 FLOPs forward and 4 backward. Saved runs decided
        # by this rule, and must decide the same when they resume.
        token_flops = 6 * count_parameters(module)
    return tokens * token_flops
