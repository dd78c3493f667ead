"""A model's parameters and FLOPs, wherever they are shown or used."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from steadygpt.model.adapter_layers import adapter_names
from steadygpt.model.probe import evaluating, is_sharded
from steadygpt.model.protocol import is_stock, shape_of

MEASURED_TOKENS = 64

# A token's FLOPs, forward and backward: a fixed part, and a part for each position of the context.
_flops: WeakKeyDictionary[nn.Module, tuple[float, float]] = WeakKeyDictionary()


def model_parameters(module: nn.Module) -> list[nn.Parameter]:
    """All of the module's `network`, and whatever trains beside it. A frozen teacher is neither."""
    network = getattr(module, "network", None)
    own = set(network.parameters()) if network is not None else set()
    return [each for each in module.parameters() if each.requires_grad or each in own]


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model_parameters(module))


def flops_per_token(network: nn.Module, context_length: int) -> float:
    """Forward and backward."""
    if network not in _flops:
        note_flops(network, context_length)
    fixed, per_position = _flops[network]
    return round(fixed + per_position * context_length)


def note_flops(network: nn.Module, context_length: int) -> None:
    """By the formula if that describes the network as it is now, and otherwise by measuring."""
    if (shape := shape_of(network)) and fits_formula(network):
        fixed = shape.training_flops_per_token(0)
        _flops[network] = fixed, shape.training_flops_per_token(1) - fixed
    else:
        _flops[network] = _measure(network, min(context_length, MEASURED_TOKENS))


def fits_formula(network: nn.Module) -> bool:
    """Whether it is the stock GPT, and no edit of `gpt.py` has given its blocks other matrices."""
    if not ((shape := shape_of(network)) and is_stock(network)):
        return False
    blocks = network.get_submodule("blocks")
    adapters = adapter_names(blocks)
    weights = blocks.named_parameters()
    matrices = [weight for name, weight in weights if weight.ndim > 1 and name not in adapters]
    return sum(matrix.numel() for matrix in matrices) == shape.n_layers * shape.block_weights


def _measure(network: nn.Module, length: int) -> tuple[float, float]:
    """At two short lengths, since attention's share grows in a line with the context."""
    each_weight_once = 6.0 * count_parameters(network), 0.0
    # A sharded network's pass would wait for processes that may not be making it.
    if is_sharded(network):
        return each_weight_once
    try:
        with torch.random.fork_rng(devices=[]):
            at_half, at_length = _count(network, length // 2), _count(network, length)
    except Exception:  # it may take other input than tokens, or only whole contexts
        return each_weight_once
    per_position = max(0.0, at_length - at_half) / (length - length // 2)
    return at_length - per_position * length, per_position


@torch.no_grad()
def _count(network: nn.Module, length: int) -> float:
    """The matrix products of a forward pass, and twice as many for the backward pass."""
    tables = [len(layer.weight) for layer in network.modules() if isinstance(layer, nn.Embedding)]
    tokens = torch.arange(length).unsqueeze(0) % min(tables, default=2)
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: _grouped})
    with evaluating(network) as device, _unfused(), counter:
        network(tokens.to(device))
    return 3 * counter.get_total_flops() / length


def _grouped(rows: torch.Size, *_: object, out_shape: torch.Size, **options: object) -> int:
    """The counter has no formula for the product that takes each row through its own expert."""
    return 2 * rows[-1] * out_shape.numel()


@contextmanager
def _unfused() -> Iterator[None]:
    """The counter does not see the products inside the CPU's fused attention, layers and LSTMs."""
    mha, mkldnn = torch.backends.mha, torch.backends.mkldnn
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
        mkldnn.enabled = False  # type: ignore[assignment]
        yield
