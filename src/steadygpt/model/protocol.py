"""What may be asked of a network, with a plain fallback for any module from tokens to logits.

A network is the *stock* GPT (as `gpt.py` builds it), a *changed* GPT (a subclass, or one with other
parts), a model of another *family* (like a Gemma, which transformers computes), or anything else.
Its *shape* is the sizes and options that it is built from.
"""

import inspect
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.errors import UserError
from steadygpt.model.adapter_layers import adapter_names, is_adapter_class
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import is_head_of_features

MINIATURE_POSITIONS = 256


def is_pair(batch: Any) -> bool:
    """Tell whether a batch is (inputs, targets): two tensors of token ids, of one shape."""
    return (
        isinstance(batch, list | tuple)
        and len(batch) == 2
        and all(isinstance(half, Tensor) and not half.is_floating_point() for half in batch)
        and batch[0].shape == batch[1].shape
    )


def scored_count(batch: Any) -> Tensor:
    """Count the items over which a batch's loss is averaged. These are usually its scored tokens.

    The count is the batch's weight when the losses of several batches are combined.
    """
    if not is_pair(batch):  # a batch of an unknown form, so each such batch gets the same weight
        return torch.tensor(1)
    _, targets = batch
    is_scored = targets >= 0  # a target of -100 is not scored
    if is_scored.ndim == 3:
        # The targets are (batch, 2, time) for a loss that compares two sequences. Count the pairs.
        is_pair_scored = is_scored.flatten(1).any(1)  # (batch,)
        return is_pair_scored.sum()
    return is_scored.sum()


def inputs_and_targets(batch: Any) -> tuple[Tensor, Tensor]:
    """Return a batch's two halves as int64, or say what a batch must be."""
    if not is_pair(batch) or batch[0].ndim != 2:
        raise UserError(
            "A batch must be (inputs, targets): two tensors of token ids, each (batch, time), with "
            "the targets one token ahead. Change the loader, or override the module's steps."
        )
    return batch[0].long(), batch[1].long()


def before_padding(targets: Tensor) -> Tensor:
    """Mark the positions (batch, time) up to each row's last scored target."""
    is_scored = targets >= 0  # a negative target is ignored by the loss
    scored_from_here_on = is_scored.flip(1).cumsum(1).flip(1)  # a count, (batch, time)
    is_text = scored_from_here_on > 0
    is_text[:, 0] = True  # so that a mean over a batch without scored tokens is finite
    return is_text


def summed_loss(network: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    """Sum the cross-entropy over the targets, in nats. Our networks do so in less memory."""
    if isinstance(network, GPT | FamilyNetwork):
        return network.loss(tokens, targets)
    logits = network(tokens).flatten(0, 1).float()
    return F.cross_entropy(logits, targets.flatten(), reduction="sum")


def shape_of(network: nn.Module) -> Architecture | None:
    """Return the architecture of a `GPT` or a subclass of it, and None for any other network."""
    return network.shape if isinstance(network, GPT) else None


def splits_at_head(network: nn.Module) -> TypeGuard[GPT | FamilyNetwork]:
    """Tell whether the logits are `head(features(tokens))`, so that the two may run apart.

    A caller that needs only some positions' logits can then run the head on those alone.
    """
    if isinstance(network, FamilyNetwork):
        return True
    return isinstance(network, GPT) and is_head_of_features(network)


def takes_shape(network: Any) -> bool:
    """Tell whether this class, or `partial` of one, is a GPT built from an `Architecture`.

    Any other class, and a subclass of `GPT` that has a `context_length` argument, is built from
    `vocab_size` and `context_length`.
    """
    network_class = network.func if isinstance(network, partial) else network
    if not (isinstance(network_class, type) and issubclass(network_class, GPT)):
        return False
    return "context_length" not in inspect.signature(network_class).parameters


def miniature(shape: Architecture) -> GPT:
    """Build a tiny GPT with the same parts, on which to try what the source of `gpt.py` does.

    The user may have edited that file. A trial on the real network could be slow, or not fit.
    """
    tiny_shape = replace(
        shape,
        vocab_size=32,
        context_length=min(shape.context_length, MINIATURE_POSITIONS),
        emb_dim=4 * shape.n_heads,
        head_dim=None,
        mlp_dim=16,
    )
    # `fork_rng` restores the random state afterwards, so that the run's own draws are unaffected.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return GPT(tiny_shape)


def is_stock(network: nn.Module) -> bool:
    """Tell whether this is the built-in GPT or a transformers model, with no part changed.

    Only then can it be rebuilt from its stored configuration, without any of the user's code.
    """
    if isinstance(network, FamilyNetwork):
        return list_parts(network) == network.stock_parts
    shape = shape_of(network)
    return shape is not None and list_parts(network) == _stock_parts(shape)


@lru_cache(maxsize=8)
def _stock_parts(shape: Architecture) -> list[Any]:
    """List the parts of the unchanged GPT, which is built without memory for its weights."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return list_parts(GPT(shape))


def list_parts(network: nn.Module) -> list[Any]:
    """List the names and sizes of a network's weights, and the classes and options of its layers.

    `is_stock` compares two such lists to see whether a part has been added or replaced. Adapters
    are left out, since they merge into the weights.
    """
    adapters = adapter_names(network)
    parts: list[Any] = []
    for name, weight in network.named_parameters():
        if name not in adapters:
            parts.append((name, tuple(weight.shape)))
    for name, layer in network.named_modules():
        parts.append((name, _original_class(layer), _is_patched(layer), layer.extra_repr()))
    return parts


def _is_patched(layer: nn.Module) -> bool:
    """Tell whether the user has set another `forward` on this very layer."""
    forward = vars(layer).get("forward")
    if forward is None:
        return False
    # To compile or recompute a block, steadygpt also replaces its `forward`, by a runner that gives
    # the same results. A runner's attribute `block` is the layer that it runs.
    is_our_runner = getattr(forward, "block", None) is layer
    return not is_our_runner


def _original_class(layer: nn.Module) -> type:
    """Return a layer's class as it was before FSDP or an adapter gave it a subclass."""
    # `__mro__` lists the layer's own class first, and then its base classes in order.
    return next(
        kind
        for kind in type(layer).__mro__
        if not (is_adapter_class(kind) or kind.__name__.startswith("FSDP"))
    )
