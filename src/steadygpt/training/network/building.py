"""Building the module's network from its settings, and preparing it for the devices."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import UserError
from steadygpt.inference.base_model import starting_weights
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.loading import (
    conventions_of,
    open_model,
    other_network,
    require_itself,
)
from steadygpt.model.adapter_layers import adapter_names, has_adapters
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import shape_of, takes_shape
from steadygpt.model.size import count_parameters, fits_formula, flops_per_token, note_flops
from steadygpt.seams.examples import MOST_FRAMING_TOKENS
from steadygpt.seams.networks import AddsAdapters, ChangesNetwork
from steadygpt.support.timing import stopwatch
from steadygpt.training.devices.fast_paths import should_compile
from steadygpt.training.devices.fast_trial import proved_paths, validation_shape
from steadygpt.training.loop import trainer_of
from steadygpt.training.overrides import tokens_to_logits
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of, tokenizer_of

Weights = Callable[[], Iterable[tuple[str, Tensor]]]

# The fewest parameters at which the built-in network is built as shapes alone, if it may be.
_deferred_from: ContextVar[float] = ContextVar("deferred_from", default=math.inf)

log = logging.getLogger(__name__)


@contextmanager
def deferring_weights(fewest_parameters: float) -> Iterator[None]:
    """Let the built-in network take no memory until `materialize`, if it is at least that large.

    Whatever else a module makes meanwhile is real.
    """
    token = _deferred_from.set(fewest_parameters)
    try:
        yield
    finally:
        _deferred_from.reset(token)


def architecture_from(settings: Mapping[str, Any]) -> Architecture:
    positions = settings["max_context_length"] or settings["context_length"]
    values = {field.name: settings[field.name] for field in fields(Architecture)}
    return Architecture(**values | {"context_length": positions})


def check_network_settings(settings: Mapping[str, Any], own: Any, is_new_run: bool = False) -> None:
    """Refuse settings from which no network can be built. It needs no data, and builds nothing."""
    is_gpt = not own or takes_shape(own)
    for addon in seams.addons_with(AddsAdapters):
        addon.check_settings(settings, is_gpt, is_new_run)
    if not is_gpt:
        if settings["init_from"] or settings["activation_checkpointing"]:
            raise UserError(
                "model.init_from and model.activation_checkpointing are for the GPT and its "
                "subclasses. Leave them out, or leave out model.network."
            )
    elif not settings["init_from"]:
        architecture_from(settings)


@dataclass
class WeightsSource:
    """Where a network's first weights come from."""

    tokenizer: str | None = None  # of the model of `init_from`
    conventions: Conventions | None = None  # likewise
    deferred: Weights | None = None  # while the network is on the meta device
    check: Callable[[nn.Module], None] | None = None  # for once it has those


def build_network(settings: MutableMapping[str, Any], own: Any) -> tuple[Any, WeightsSource]:
    """Build the network that the settings describe, or the user's `own`, with any adapters."""
    check_network_settings(settings, own)
    with stopwatch.during("building"):
        if own and not takes_shape(own):
            return own(settings["vocab_size"], settings["context_length"]), WeightsSource()
        if settings["init_from"]:
            gpt, source = _take_over(settings, own)
        else:
            gpt, source = _start_afresh(architecture_from(settings), own)
        for addon in seams.addons_with(ChangesNetwork):
            addon.change_network(gpt, settings)
        if source.deferred and has_adapters(gpt):
            source.deferred = _with_adapters(gpt, source.deferred)
    if settings["context_length"] > (positions := gpt.shape.context_length):
        raise UserError(
            f"data.context_length is {settings['context_length']}, and the network has "
            f"{positions} positions. Lower data.context_length."
        )
    return gpt, source


def _start_afresh(shape: Architecture, own: type[GPT] | None) -> tuple[GPT, WeightsSource]:
    if own or shape.matrix_weights < _deferred_from.get():
        return (own or GPT)(shape), WeightsSource()
    from steadygpt.model.deferred import can_defer, initial_weights

    if not can_defer(shape):
        return GPT(shape), WeightsSource()
    with torch.device("meta"):
        gpt = GPT(shape)
    return gpt, WeightsSource(deferred=partial(initial_weights, gpt))


def _with_adapters(gpt: GPT, frozen_weights: Weights) -> Weights:
    """Extend a deferred network's first weights by those of its adapters."""

    def all_weights() -> Iterator[tuple[str, Tensor]]:
        adapters = adapter_names(gpt)
        for name, weight in frozen_weights():
            if name not in adapters:
                yield name, weight
        for addon in seams.addons_with(AddsAdapters):
            yield from addon.first_weights(gpt)

    return all_weights


def _take_over(
    settings: MutableMapping[str, Any], own: type[GPT] | None
) -> tuple[GPT, WeightsSource]:
    source = open_model(settings["init_from"])
    shape = source.base_architecture if own else source.architecture
    tokenizer, conventions = None, None
    if source.has_tokenizer:
        tokenizer, conventions = source.tokenizer.definition, conventions_of(source)
        if settings["vocab_size"] <= source.tokenizer.vocab_size + MOST_FRAMING_TOKENS:
            shape = replace(shape, vocab_size=max(shape.vocab_size, settings["vocab_size"]))
    positions = shape.positions_for(settings["context_length"])
    if positions > shape.context_length:
        log.info(
            "The model has seen %d positions, and now learns to use more.", shape.context_length
        )
    shape = replace(shape, dropout=settings["dropout"], context_length=positions)
    # From here on the settings describe the network, and the source is not needed.
    windows = {"context_length": settings["context_length"], "init_from": None}
    settings.update(asdict(shape) | windows, max_context_length=shape.context_length)
    if own:
        gpt = _with_matching_weights(own(shape), starting_weights(source, shape))
        return gpt, WeightsSource(tokenizer, conventions)
    with torch.device("meta"):
        gpt = GPT(shape)
    names = [name for name, _ in gpt.named_parameters()]
    shapes = {name: weight.shape for name, weight in gpt.state_dict().items()}

    def stored_weights() -> Iterator[tuple[str, Tensor]]:
        weights = starting_weights(source, shape)
        if {k: v.shape for k, v in weights.items()} != shapes:
            from steadygpt.runs.finding_code import OTHER_WEIGHTS

            raise other_network(source, OTHER_WEIGHTS)
        return ((name, weights[name]) for name in names)

    check = partial(require_itself, source)
    if shape.matrix_weights >= _deferred_from.get():
        return gpt, WeightsSource(tokenizer, conventions, stored_weights, check)
    gpt.materialize(stored_weights())
    check(gpt)
    return gpt, WeightsSource(tokenizer, conventions)


def _with_matching_weights(gpt: GPT, stored: Mapping[str, Tensor]) -> GPT:
    """A changed GPT takes each weight that has the same name and shape."""
    own = gpt.state_dict()
    matching = {k: v for k, v in stored.items() if k in own and own[k].shape == v.shape}
    gpt.load_state_dict(matching, strict=False)
    for names, what in ((own, "start afresh"), (stored, "of model.init_from are not used")):
        if left := [name for name in names if name not in matching]:
            log.warning("%d weights %s, like %s.", len(left), what, ", ".join(left[:3]))
    return gpt


def prepare_network(module: Any) -> None:
    """Set up recomputing, compile the network and shard it, in that order."""
    network, trainer = module.network, trainer_of(module)
    if module.hparams["activation_checkpointing"] and isinstance(network, GPT):
        network.checkpoint_activations()
    if trainer and trainer.state.fn == "fit":
        state = state_of(trainer)
        if not (state.fast_paths and state.resumed):  # else recovery has gone back
            note_flops(network, module.hparams["context_length"])  # before it is sharded
            compiled = wants_compiling(module)
            with stopwatch.during("compiling" if compiled else "building"):
                state.fast_paths = proved_paths(module, compiled)
                state.fast_paths.apply(network, validation_shape(trainer))
    if trainer and (shard := getattr(trainer.strategy, "shard", None)):
        deferred = module.weights_source.deferred
        with stopwatch.during("building"):
            shard(module, deferred() if deferred else ())
        _after_first_weights(module)
    else:
        materialize(module)


def materialize(module: Any) -> None:
    """Give a network that was built as shapes alone its memory and its first weights."""
    if deferred := module.weights_source.deferred:
        with stopwatch.during("building"):
            module.network.materialize(deferred())
        _after_first_weights(module)


def _after_first_weights(module: Any) -> None:
    source = module.weights_source
    check, source.check, source.deferred = source.check, None, None
    if check:
        check(module.network)


def language_model_of(module: Any) -> LanguageModel:
    """Join a module's network with the tokenizer of its data, or else of its checkpoint."""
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
    """By the length that the run began with, so that a longer one goes on as it was."""
    trainer, settings = module.trainer, module.hparams
    state, text, flops = state_of(trainer), text_of(trainer), 0.0
    # Other batches vary in shape, and each shape would be compiled anew.
    if state.planned and text and not text.card.has_examples:
        windows = state.length.windows_before(settings["decay_steps"] or state.horizon)
        per_token = flops_per_token(module.network, text.context_length)
        if fits_formula(module.network):  # a stored run must make the choice that it made before
            per_token = 6 * count_parameters(module)
        flops = windows * text.context_length * per_token
    width = getattr(shape_of(module.network), "emb_dim", settings["emb_dim"])
    return should_compile(settings["compile"], trainer.strategy.root_device, flops, width)
