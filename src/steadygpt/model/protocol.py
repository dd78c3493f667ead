"""What may be asked of a network, with a plain fallback for any module from tokens to logits.

A network is the stock GPT, a changed GPT (a subclass, or one with other parts), or anything else.
"""

import inspect
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.errors import UserError
from steadygpt.model.adapter_layers import adapter_names, is_adapter_class
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT

MINIATURE_POSITIONS = 256


def is_pair(batch: Any) -> bool:
    """Whether it is (inputs, targets): token ids of one shape, with -100 where none is scored."""
    return (
        isinstance(batch, list | tuple)
        and len(batch) == 2
        and all(isinstance(half, Tensor) and not half.is_floating_point() for half in batch)
        and batch[0].shape == batch[1].shape
    )


def scored_count(batch: Any) -> Tensor:
    """What a batch's loss is the mean over: its scored tokens, or its pairs of sequences."""
    if not is_pair(batch):
        return torch.tensor(1)
    is_scored = batch[1] >= 0
    return is_scored.flatten(1).any(1).sum() if is_scored.ndim == 3 else is_scored.sum()


def inputs_and_targets(batch: Any) -> tuple[Tensor, Tensor]:
    """Return a batch's two halves as int64, or say what a batch must be."""
    if not is_pair(batch) or batch[0].ndim != 2:
        raise UserError(
            "A batch must be (inputs, targets): two tensors of token ids, each (batch, time), with "
            "the targets one token ahead. Change the loader, or override the module's steps."
        )
    return batch[0].long(), batch[1].long()


def summed_loss(network: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    if isinstance(network, GPT):
        return network.loss(tokens, targets)
    logits = network(tokens).flatten(0, 1).float()
    return F.cross_entropy(logits, targets.flatten(), reduction="sum")


def shape_of(network: nn.Module) -> Architecture | None:
    """Of a GPT, stock or changed."""
    return network.shape if isinstance(network, GPT) else None


def takes_shape(network: Any) -> bool:
    """Whether it is a class of GPT that is built from the `model.*` settings."""
    network = network.func if isinstance(network, partial) else network
    is_gpt = isinstance(network, type) and issubclass(network, GPT)
    return is_gpt and "context_length" not in inspect.signature(network).parameters


def miniature(shape: Architecture) -> GPT:
    """A narrow GPT with the same parts, on which to try what the source of `gpt.py` does."""
    widths: dict[str, Any] = {"emb_dim": 4 * shape.n_heads, "head_dim": None, "mlp_dim": 16}
    positions = min(shape.context_length, MINIATURE_POSITIONS)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return GPT(replace(shape, vocab_size=32, context_length=positions, **widths))


def is_stock(network: nn.Module) -> bool:
    """Whether its shape alone says what it computes, so that it can be built again from that."""
    shape = shape_of(network)
    return shape is not None and _parts(network) == _stock_parts(shape)


@lru_cache(maxsize=8)
def _stock_parts(shape: Architecture) -> list[Any]:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return _parts(GPT(shape))


def _parts(network: nn.Module) -> list[Any]:
    """List a network's weights and layers, without any adapters, which merge into the weights."""
    adapters = adapter_names(network)
    parts: list[Any] = [
        (name, tuple(weight.shape))
        for name, weight in network.named_parameters()
        if name not in adapters
    ]
    for name, layer in network.named_modules():
        # A fast path stands in for a block's `forward`, and computes the same.
        forward = vars(layer).get("forward")
        is_patched = forward is not None and getattr(forward, "block", None) is not layer
        parts.append((name, _written_class(layer), is_patched, layer.extra_repr()))
    return parts


def _written_class(layer: nn.Module) -> type:
    """Return a layer's class as it was before FSDP or an adapter gave it a subclass."""
    return next(
        kind
        for kind in type(layer).__mro__
        if not (is_adapter_class(kind) or kind.__name__.startswith("FSDP"))
    )
