"""The first weights of a GPT that was built as shapes alone, on the meta device."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT, Initializer
from steadygpt.model.protocol import miniature
from steadygpt.model.size import fits_formula


def initial_weights(gpt: GPT) -> Iterator[tuple[str, Tensor]]:
    """A layer at a time, so that a process can keep its share of each and never hold them all."""
    shape = gpt.shape
    initialize = Initializer(shape, gpt.seed)
    for name, layer in gpt.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            if shape.tie_weights and name == "head":
                continue
            is_head = shape.tie_weights and name == "token_embedding"
            drawn = initialize(_empty_like(layer), name.endswith(".output"), is_head)
            for full_name, weight in drawn.named_parameters(name):
                yield full_name, weight.detach()
        else:  # a norm
            for full_name, weight in layer.named_parameters(name, recurse=False):
                fill = torch.zeros if full_name.endswith("bias") else torch.ones
                yield full_name, fill(weight.shape, device="cpu")


def _empty_like(layer: nn.Linear | nn.Embedding) -> nn.Linear | nn.Embedding:
    """A plain layer on the CPU, though `layer` may be sharded or have adapters."""
    with torch.device("meta"):
        empty = nn.Linear(1, 1, bias=False) if isinstance(layer, nn.Linear) else nn.Embedding(1, 1)
    for name in ("weight", "bias"):
        if (parameter := getattr(layer, name, None)) is not None:
            setattr(empty, name, nn.Parameter(torch.empty(parameter.shape, device="cpu")))
    return empty


def can_defer(shape: Architecture) -> bool:
    """Not once `gpt.py` has been edited to set weights or buffers, or to hold other matrices."""
    try:
        gpt = miniature(shape)
    except Exception:  # an edit may fit only the real widths
        return False
    return has_initial_weights(gpt) and fits_formula(gpt)


def has_initial_weights(gpt: GPT) -> bool:
    """Whether it is just as `initial_weights` would make it."""
    drawn = dict(initial_weights(gpt))
    for name, weight in gpt.named_parameters():
        if name not in drawn or not torch.equal(weight, drawn[name].to(weight.dtype)):
            return False
    return all(name == "rope" for name, _ in gpt.named_buffers())
