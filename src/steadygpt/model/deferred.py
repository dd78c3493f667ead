"""The first weights of a GPT that was built as shapes alone, on the meta device.

A large GPT is *deferred*: it is built with no memory for its weights, and gets them later, so that
under FSDP no process ever holds them all. They must equal those of an ordinary build.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT, Initializer
from steadygpt.model.protocol import miniature
from steadygpt.model.size import fits_formula


def initial_weights(gpt: GPT) -> Iterator[tuple[str, Tensor]]:
    """Yield (name, initial weight) for a GPT on the meta device, as a normal build would draw it.

    They come a layer at a time, so that a process can keep its share and never hold them all.
    """
    is_tied = gpt.shape.tie_weights
    initialize = Initializer(gpt.shape, gpt.seed)
    for layer_name, layer in gpt.named_modules():
        if is_tied and layer_name == "head":  # its weight is the token embedding's
            continue
        if isinstance(layer, nn.Linear | nn.Embedding):
            # `Initializer` draws the weights in place. These flags are those that `gpt.py` passes.
            real_layer = initialize(
                _empty_like(layer),
                is_output=layer_name.endswith(".output"),
                is_head=is_tied and layer_name == "token_embedding",
            )
            for name, weight in real_layer.named_parameters(layer_name):
                yield name, weight.detach()
        else:  # a norm, which starts with a scale of one and no bias
            for name, weight in layer.named_parameters(layer_name, recurse=False):
                fill = torch.zeros if name.endswith("bias") else torch.ones
                yield name, fill(weight.shape, device="cpu")


def _empty_like(layer: nn.Linear | nn.Embedding) -> nn.Linear | nn.Embedding:
    """Make a plain layer on the CPU with uninitialized weights of the same sizes as `layer`'s.

    The first weights are drawn into this copy, since `layer` may be sharded or have adapters.
    """
    # Build a 1 x 1 layer on the meta device, where torch draws no weights. Then swap its tensors.
    with torch.device("meta"):
        empty = nn.Linear(1, 1, bias=False) if isinstance(layer, nn.Linear) else nn.Embedding(1, 1)
    for name in ("weight", "bias"):
        parameter = getattr(layer, name, None)
        if parameter is not None:
            setattr(empty, name, nn.Parameter(torch.empty(parameter.shape, device="cpu")))
    return empty


def can_defer(shape: Architecture) -> bool:
    """Tell whether a GPT can be built without memory for its weights, and get the weights later.

    It cannot if the user has edited `gpt.py` to set weights or buffers (`has_initial_weights`), or
    to add or resize matrices in the blocks (`fits_formula`).
    """
    try:
        gpt = miniature(shape)  # a tiny GPT with the same parts, and with real weights
    except Exception:  # edited code may work only at the real sizes
        return False
    return has_initial_weights(gpt) and fits_formula(gpt)


def has_initial_weights(gpt: GPT) -> bool:
    """Tell whether `initial_weights` reproduces this newly built GPT's weights exactly.

    If not, edited code has set some weights itself, and a deferred build would lose them.
    """
    expected = dict(initial_weights(gpt))
    for name, weight in gpt.named_parameters():
        if name not in expected or not torch.equal(weight, expected[name].to(weight.dtype)):
            return False
    # A deferred build recomputes only RoPE's table, so any other buffer would be lost too.
    return all(name == "rope" for name, _ in gpt.named_buffers())
