"""A model's parameters and FLOPs, wherever they are shown or used."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from steadygpt.model.adapter_layers import adapter_names
from steadygpt.model.protocol import is_stock, shape_of


class TokenFlops(NamedTuple):
    """The FLOPs that training on one token takes, forward and backward."""

    fixed: float
    per_position: float  # of the context, which attention reads


_flops_cache: WeakKeyDictionary[nn.Module, TokenFlops] = WeakKeyDictionary()


def model_parameters(module: nn.Module) -> list[nn.Parameter]:
    """List the parameters that count towards the model's size.

    These are all the parameters of `module.network`, frozen or not, and any other trainable ones. A
    frozen teacher beside the network is left out, and so are the frozen parameters of a module that
    has no `network`.
    """
    network = getattr(module, "network", None)
    in_network = set(network.parameters()) if network is not None else set()
    return [
        parameter
        for parameter in module.parameters()
        if parameter.requires_grad or parameter in in_network
    ]


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model_parameters(module))


def flops_per_token(network: nn.Module, context_length: int) -> float:
    """Return the FLOPs that training on one token takes, forward and backward."""
    if network not in _flops_cache:  # compute them on first use
        note_flops(network, context_length)
    flops = _flops_cache[network]
    return round(flops.fixed + flops.per_position * context_length)


def note_flops(network: nn.Module, context_length: int) -> None:
    """Work out the FLOPs of the network as it is now, and keep them for `flops_per_token`.

    A run calls this before it shards the network, which can then no longer be measured.
    """
    shape = shape_of(network)
    if shape and fits_formula(network):  # an unmodified GPT, whose FLOPs follow from its sizes
        # They are linear in the context length, so two points give the intercept and the slope.
        fixed = shape.training_flops_per_token(context_length=0)
        per_position = shape.training_flops_per_token(context_length=1) - fixed
        _flops_cache[network] = TokenFlops(fixed, per_position)
    else:
        from steadygpt.model.measured_flops import measure_flops

        _flops_cache[network] = measure_flops(network, context_length)


def fits_formula(network: nn.Module) -> bool:
    """Tell whether `Architecture`'s formulas for parameters and FLOPs apply to this network.

    They apply to the built-in GPT with no part replaced. But the user may have added or resized
    matrices by editing `gpt.py`, so this also counts the blocks' weights, without LoRA's.
    """
    shape = shape_of(network)
    if shape is None or not is_stock(network):
        return False
    blocks = network.get_submodule("blocks")
    adapters = adapter_names(blocks)
    matrix_weights = 0
    for name, weight in blocks.named_parameters():
        if weight.ndim > 1 and name not in adapters:
            matrix_weights += weight.numel()
    return matrix_weights == shape.n_layers * shape.block_weights
