"""Building a network with the shape and the weights of the base model, `model.init_from`."""

import logging
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from steadygpt.inference.base_model import starting_weights, starting_weights_for
from steadygpt.inference.loading import (
    conventions_of,
    open_model,
    other_network,
    require_recorded_logits,
)
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family, FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.seams.examples import MOST_FRAMING_TOKENS
from steadygpt.seams.stored_model import StoredModel
from steadygpt.training.network.building import Weights, WeightsSource, is_large_enough_to_defer

AnyShape = TypeVar("AnyShape", Architecture, Family)

log = logging.getLogger(__name__)


def build_from_base(
    settings: MutableMapping[str, Any], subclass: type[GPT] | None
) -> tuple[GPT | FamilyNetwork, WeightsSource]:
    """Build the model of `init_from` (the base), or the user's GPT subclass, with its weights.

    `settings` are the module's, and are changed to hold the base's sizes. A large GPT is returned
    on the meta device, and the `WeightsSource` then reads its weights later.
    """
    base = open_model(settings["init_from"])
    source = WeightsSource()
    if base.has_tokenizer:
        source.tokenizer = base.tokenizer.definition
        source.conventions = conventions_of(base)
    if base.family and not subclass:  # an architecture that transformers runs, and not our GPT
        family = _fitted_to_run(base.family, base, settings)
        return _build_family(base, family, settings), source

    # Both properties give the base's shape. `architecture` also refuses a base that was trained as
    # an edited GPT, since only the user's subclass can load such a base.
    shape = base.base_architecture if subclass else base.architecture
    shape = replace(_fitted_to_run(shape, base, settings), dropout=settings["dropout"])

    # From here on the settings describe the network, and the base is not needed to build it again.
    sequence_length = settings["context_length"]  # the run's, which the next line overwrites
    settings.update(asdict(shape))
    settings["context_length"] = sequence_length
    settings["max_context_length"] = shape.context_length
    settings["init_from"] = None

    if subclass:
        gpt = subclass(shape)
        _load_matching_weights(gpt, starting_weights(base, shape))
        return gpt, source

    with torch.device("meta"):
        gpt = GPT(shape)
    weights = _weights_for(gpt, base, shape)
    if is_large_enough_to_defer(shape):
        source.deferred = weights
        source.check = partial(require_recorded_logits, base)
    else:
        gpt.materialize(weights())
        require_recorded_logits(base, gpt)
    return gpt, source


def _build_family(
    base: StoredModel, family: Family, settings: MutableMapping[str, Any]
) -> FamilyNetwork:
    """Build a transformers model with the pretrained weights, and put its sizes in `settings`."""
    settings.update(family.as_settings())
    settings["vocab_size"] = family.vocab_size
    settings["max_context_length"] = family.context_length
    settings["init_from"] = None  # the settings now describe the network without the base

    network = family.build()
    network.load_state_dict(starting_weights_for(network, base))
    require_recorded_logits(base, network)
    return network


def _fitted_to_run(shape: AnyShape, base: StoredModel, settings: Mapping[str, Any]) -> AnyShape:
    """Return the pretrained model's sizes, grown to hold the run's vocabulary and context."""
    if base.has_tokenizer:
        # Data like chats may add up to `MOST_FRAMING_TOKENS` special tokens. A larger vocabulary
        # means another tokenizer, which `NetworkChecks` refuses later.
        run_vocab_size = settings["vocab_size"]
        added_tokens = run_vocab_size - base.tokenizer.vocab_size
        # The base's embedding may have spare rows already, so it never shrinks.
        if added_tokens <= MOST_FRAMING_TOKENS:
            shape = replace(shape, vocab_size=max(shape.vocab_size, run_vocab_size))

    # Rotary positions can grow to the run's context. Learned positions stay as many as they are.
    positions = shape.positions_for(settings["context_length"])
    if positions > shape.context_length:
        log.info(
            "The model has seen %d positions, and now learns to use more.", shape.context_length
        )
    return replace(shape, context_length=positions)


def _weights_for(gpt: GPT, base: StoredModel, shape: Architecture) -> Weights:
    """Return a function that reads the base's weights, and refuses them if they do not fit.

    It is a function so that a large network's weights are read only when it gets its memory.
    """
    # These are noted now, since an add-on may add weights to the GPT before the function is called.
    parameter_names = [name for name, _ in gpt.named_parameters()]
    wanted_shapes = {name: weight.shape for name, weight in gpt.state_dict().items()}

    def read_weights() -> Iterator[tuple[str, Tensor]]:
        """Give the base's weights with their names, in the order of the GPT's parameters."""
        weights = starting_weights(base, shape)
        stored_shapes = {name: weight.shape for name, weight in weights.items()}
        if stored_shapes != wanted_shapes:
            from steadygpt.runs.finding_code import OTHER_WEIGHTS

            raise other_network(base, OTHER_WEIGHTS)
        return ((name, weights[name]) for name in parameter_names)

    return read_weights


def _load_matching_weights(gpt: GPT, stored: Mapping[str, Tensor]) -> None:
    """Give a changed GPT each stored weight of the same name and shape, and warn of the others."""
    wanted = gpt.state_dict()
    matching = {}
    for name, weight in stored.items():
        if name in wanted and wanted[name].shape == weight.shape:
            matching[name] = weight
    gpt.load_state_dict(matching, strict=False)
    _warn_of([name for name in wanted if name not in matching], "start afresh")
    _warn_of([name for name in stored if name not in matching], "of model.init_from are not used")


def _warn_of(weight_names: list[str], fate: str) -> None:
    """Say what becomes of these weights, if there are any, and name the first three.

    `fate` is the message's verb phrase, like "start afresh".
    """
    if weight_names:
        log.warning("%d weights %s, like %s.", len(weight_names), fate, ", ".join(weight_names[:3]))
