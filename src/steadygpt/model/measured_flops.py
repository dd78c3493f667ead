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
    if is_sharded(network):  # a forward pass would hang unless every other process ran one too
        return estimate

    length = min(context_length, MEASURED_TOKENS)
    half_length = length // 2
    try:
        with torch.random.fork_rng(devices=[]):
            flops_at_half = _count_per_token(network, half_length)
            flops_at_length = _count_per_token(network, length)
    except Exception:  # the network may need other input than tokens, or a whole context
        return estimate

    # Fit FLOPs = fixed + per_position * length. The slope is the cost of attention.
    extra_flops = max(0.0, flops_at_length - flops_at_half)
    per_position = extra_flops / (length - half_length)
    fixed = flops_at_length - per_position * length
    return TokenFlops(fixed, per_position)


@torch.no_grad()
def _count_per_token(network: nn.Module, length: int) -> float:
    """Count the training FLOPs per token in a sequence of `length`. Only matrix products count."""
    # It is unknown which embedding looks up the tokens, so use ids that fit the smallest table.
    embeddings = [layer for layer in network.modules() if isinstance(layer, nn.Embedding)]
    id_limit = min((len(embedding.weight) for embedding in embeddings), default=2)
    tokens = torch.arange(length).unsqueeze(0) % id_limit

    formulas = {torch.ops.aten._grouped_mm: _grouped_product_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with evaluating(network) as device, _without_fused_kernels(), counter:
        network(tokens.to(device))
    forward_flops = counter.get_total_flops()
    backward_flops = 2 * forward_flops
    return (forward_flops + backward_flops) / length


def _grouped_product_flops(
    input_shape: torch.Size, *_: object, out_shape: torch.Size, **options: object
) -> int:
    """Count the FLOPs of `_grouped_mm`, for which torch's counter has no formula.

    A mixture of experts uses that product to take each row through its own expert. The counter
    calls this with the shapes of the operation's arguments and of its result.
    """
    multiply_adds = input_shape[-1] * out_shape.numel()  # one dot product for each output number
    return 2 * multiply_adds


@contextmanager
def _without_fused_kernels() -> Iterator[None]:
    """Turn off the CPU's fused attention, layers and LSTMs, whose products the counter misses.

    Each `undo.callback` records a switch's present value, and puts it back after the block.
    """
    mha = torch.backends.mha
    mkldnn = torch.backends.mkldnn
    with ExitStack() as undo:
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
        mkldnn.enabled = False  # type: ignore[assignment]
        yield
