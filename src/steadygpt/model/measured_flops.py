"""Measuring the FLOPs of a network that no formula describes, by running it on a few tokens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from steadygpt.model.probe import evaluating, is_sharded
from steadygpt.model.size import TokenFlops, count_parameters

MEASURED_TOKENS = 64


def measure_flops(network: nn.Module, context_length: int) -> TokenFlops:
    """Count a token's FLOPs at two short lengths, and draw a line through the two counts.

    A network that cannot be run here gets the usual estimate, of 6 FLOPs for each weight.
    """
    estimate = TokenFlops(fixed=6.0 * count_parameters(network), per_position=0.0)
    if is_sharded(network):  # its pass would wait for processes that may not be making it
        return estimate

    length = min(context_length, MEASURED_TOKENS)
    half_length = length // 2
    try:
        with torch.random.fork_rng(devices=[]):
            flops_at_half = _count_per_token(network, half_length)
            flops_at_length = _count_per_token(network, length)
    except Exception:  # it may take other input than tokens, or only whole contexts
        return estimate

    # What a token costs more in the longer sequence is attention's, and grows with the context.
    per_position = max(0.0, flops_at_length - flops_at_half) / (length - half_length)
    return TokenFlops(fixed=flops_at_length - per_position * length, per_position=per_position)


@torch.no_grad()
def _count_per_token(network: nn.Module, length: int) -> float:
    """Count the FLOPs of the matrix products that training on `length` tokens takes for each."""
    # The ids must fit into every embedding table, since any of them may be the tokens'.
    embeddings = [layer for layer in network.modules() if isinstance(layer, nn.Embedding)]
    id_limit = min((len(embedding.weight) for embedding in embeddings), default=2)
    tokens = torch.arange(length).unsqueeze(0) % id_limit

    formulas = {torch.ops.aten._grouped_mm: _grouped_product_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with evaluating(network) as device, _without_fused_kernels(), counter:
        network(tokens.to(device))
    # The backward pass takes twice as many as the forward pass.
    return 3 * counter.get_total_flops() / length


def _grouped_product_flops(
    input_shape: torch.Size, *_: object, out_shape: torch.Size, **options: object
) -> int:
    """Count the FLOPs of `_grouped_mm`, for which torch's counter has no formula.

    A mixture of experts uses that product to take each row through its own expert. The counter
    calls this with the shapes of the operation's arguments and of its result.
    """
    return 2 * input_shape[-1] * out_shape.numel()


@contextmanager
def _without_fused_kernels() -> Iterator[None]:
    """Turn off the CPU's fused attention, layers and LSTMs, whose products the counter misses."""
    mha = torch.backends.mha
    mkldnn = torch.backends.mkldnn
    with ExitStack() as undo:
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
        mkldnn.enabled = False  # type: ignore[assignment]
        yield
