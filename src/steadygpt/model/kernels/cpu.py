"""Quicker ways on a CPU in fp32, where torch composes an operation from many small ones."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from steadygpt.support.devices import device_name

DROPOUT_LEVELS = 2**16  # the rate is rounded to a multiple of 1 / DROPOUT_LEVELS
# A linear layer with so few rows of input and so many weights spends its time reading them.
FEW_ROWS = 8
MANY_WEIGHTS = 2**18


def takes(x: Tensor) -> bool:
    """Tell whether the ways of this file apply. The compiler fuses the plain operations itself."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def dropout(x: Tensor, rate: float) -> Tensor:
    """Apply dropout with 16 random bits for each element, where torch draws 64.

    Drawing them is what costs the most.
    """
    # Each random int64 is four int16, which are uniform from -DROPOUT_LEVELS / 2 up.
    draws = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: x.numel()].view(x.shape)

    # An element is dropped if it has drawn one of the lowest levels.
    dropped_levels = min(round(rate * DROPOUT_LEVELS), DROPOUT_LEVELS - 1)
    lowest_kept_level = dropped_levels - DROPOUT_LEVELS // 2
    scale = DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped_levels)  # which keeps the mean
    mask = levels.float().ge_(lowest_kept_level).mul_(scale)
    return x * mask


def causal_attention_with_dropout(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
    """Compute attention step by step, with the quicker `dropout` above.

    The CPU's fused attention has no dropout, so torch too would take these steps.
    """
    _, heads, length, head_dim = q.shape
    if k.size(1) != heads:  # give each query head its own copy of the shared keys and values
        group_size = heads // k.size(1)
        k = k.repeat_interleave(group_size, dim=1)
        v = v.repeat_interleave(group_size, dim=1)
    future_mask = q.new_full((length, length), -torch.inf).triu_(1)  # -inf for each later key
    # future_mask + q @ k.T / sqrt(head_dim), as (batch * heads, time, time)
    scores = torch.baddbmm(future_mask, (q * head_dim**-0.5).flatten(0, 1), k.flatten(0, 1).mT)
    weights = dropout(scores.softmax(-1), rate)
    return (weights @ v.flatten(0, 1)).unflatten(0, (-1, heads))


def rotate(pairs: Tensor, rope: Tensor) -> Tensor:
    """Rotate pairs (..., 2) by one complex product, in place of seven strided operations."""
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))


class RMSNorm(torch.autograd.Function):
    """RMSNorm with a backward pass written by hand, since torch's has no fused kernel on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Compute `x / sqrt(mean(x²) + eps) * weight` over the last dimension."""
        x = x.contiguous()
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norm.square_().div_(x.size(-1)).add_(eps).rsqrt_()  # (..., 1)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        """Compute the gradients of x and the weight with LayerNorm's fused kernel."""
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        # RMSNorm is a LayerNorm without a bias, whose mean is taken to be zero.
        mean = torch.zeros_like(scale)
        wanted_gradients = [True, ctx.needs_input_grad[1], False]  # x, the weight, the bias
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, mean, scale, weight, None, wanted_gradients
        )
        # The kernel also subtracts the gradient's own mean. RMSNorm does not, so add it back.
        grad_sum = (grad @ weight).unsqueeze_(-1).mul_(scale)  # (..., 1)
        return grad_x.add_(grad_sum, alpha=1 / x.size(-1)), grad_weight, None


@cache
def reads_with_one_core() -> bool:
    """Tell whether torch multiplies a few rows on one core alone, as MKL does on AMD's CPUs.

    On Intel's it uses them all, and `linear_on_all_cores` would halve the speed.
    """
    return torch.backends.mkl.is_available() and "AMD" in device_name(torch.device("cpu"))


def is_bound_by_reading(x: Tensor, weight: Tensor) -> bool:
    """Tell whether a linear layer would wait for one core to read its weight, as in generation."""
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and x.is_cpu
        and x.numel() <= FEW_ROWS * weight.size(1)
        and weight.numel() >= MANY_WEIGHTS
        and reads_with_one_core()
    )


def linear_on_all_cores(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` as a batched product, in which each core reads a slice of the weight."""
    outputs, inputs = weight.shape
    threads = torch.get_num_threads()
    outputs_per_thread = outputs // threads
    sliced_outputs = threads * outputs_per_thread

    columns = x.reshape(-1, inputs).T  # (inputs, rows)
    slices = weight[:sliced_outputs].view(threads, outputs_per_thread, inputs)
    y = torch.bmm(slices, columns.expand(threads, -1, -1)).flatten(0, 1)  # (sliced_outputs, rows)
    if sliced_outputs < outputs:  # the few that do not divide among the threads
        y = torch.cat([y, weight[sliced_outputs:] @ columns])
    y = y.T.contiguous().view(*x.shape[:-1], outputs)
    return y if bias is None else y.add_(bias)
