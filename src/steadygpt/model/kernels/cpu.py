"""Quicker ways on a CPU for dropout, attention, RoPE and RMSNorm."""

import math
from typing import Any

import torch
from torch import Tensor

from steadygpt.model.kernels.products import IS_AMD_WITH_AVX2, IS_AMD_WITH_AVX512
from steadygpt.support.devices import has_quick_bf16

# Attention by products holds its weights for the backward pass, and those grow with the square of
# the context. Up to this length they take no more memory than a block's other activations.
LONGEST_HELD_CONTEXT = 1024
# In fp32 they take twice the memory, so the limit is half. Contexts under 64 were not measured.
HELD_FP32_CONTEXTS = range(64, LONGEST_HELD_CONTEXT // 2 + 1)
HAS_QUICK_BF16_PRODUCTS = IS_AMD_WITH_AVX512 and has_quick_bf16()
DROPOUT_LEVELS = 2**16  # the rate is rounded to a multiple of 1 / DROPOUT_LEVELS


def takes(x: Tensor) -> bool:
    """Tell whether this file's kernels apply to x: it is in fp32 on a CPU, and is not compiled.

    Compiled code is better off with torch's plain operations, which the compiler fuses.
    """
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def takes_dropout(x: Tensor) -> bool:
    """Tell whether `dropout` applies to x: as in `takes`, and also in a quick bf16."""
    if x.dtype == torch.bfloat16 and HAS_QUICK_BF16_PRODUCTS:
        return x.is_cpu and not torch.compiler.is_compiling()
    return takes(x)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Apply dropout with 16 random bits for each element, where torch draws 64.

    Drawing random bits is the slowest part of dropout. With other draws, a stored run would no
    longer resume to the weights that its release reached.
    """
    # Give each element a random int16, its "level". One random int64 supplies four levels.
    draw_count = math.ceil(x.numel() / 4)
    lowest_int64 = -(2**63)  # from here up, so that all 64 bits are random
    draws = torch.empty(draw_count, dtype=torch.int64).random_(lowest_int64, None)
    levels = draws.view(torch.int16)[: x.numel()].view(x.shape)

    # An element is dropped if its level is among the lowest `rate` of all levels.
    dropped_levels = min(round(rate * DROPOUT_LEVELS), DROPOUT_LEVELS - 1)  # keep at least one
    kept_levels = DROPOUT_LEVELS - dropped_levels
    lowest_level = -(DROPOUT_LEVELS // 2)  # an int16 is signed
    lowest_kept_level = lowest_level + dropped_levels
    scale = DROPOUT_LEVELS / kept_levels  # so that the mean of x stays the same
    # The mask is 0 for a dropped element, and `scale` for a kept one.
    mask = levels.ge_(lowest_kept_level).float().mul_(scale)
    return (x * mask).type_as(x)  # in bf16, the scale would be off by up to 0.4%


def prefers_products(q: Tensor, dropout_rate: float) -> bool:
    """Tell whether `attention_by_products` is quicker than torch's attention for these queries."""
    if dropout_rate:  # the fused attention has none, so torch too would hold all the weights
        return takes_dropout(q)
    if takes(q):  # in fp32 the gain is in the backward pass, which reuses the held weights
        return IS_AMD_WITH_AVX2 and q.requires_grad and q.size(2) in HELD_FP32_CONTEXTS
    is_short = q.size(2) <= LONGEST_HELD_CONTEXT
    return q.is_cpu and q.dtype == torch.bfloat16 and is_short and HAS_QUICK_BF16_PRODUCTS


def attention_by_products(q: Tensor, k: Tensor, v: Tensor, dropout_rate: float) -> Tensor:
    """Compute causal attention as two matrix products with a softmax between them.

    `q`, `k` and `v` are (batch, heads, time, head_dim), and `k` and `v` may have fewer heads.
    The queries go in slices, each against the keys up to its end, which skips most masked scores.
    """
    batch, heads, length, head_dim = q.shape
    group_size = heads // k.size(1)  # the query heads that share one key and value head
    keys = k.flatten(0, 1)  # (batch * kv_heads, time, head_dim)
    values = v.flatten(0, 1)
    queries_per_slice = 128 if length <= 256 else 256  # as measured
    is_one_slice = length <= queries_per_slice  # splitting and joining would only make copies
    query_slices = [q] if is_one_slice else q.split(queries_per_slice, dim=2)

    mixed_slices = []
    end = 0
    for query_slice in query_slices:
        count = query_slice.size(2)
        start = end
        end += count
        # A group's query heads stand one above the other, so that they meet their keys together.
        queries = query_slice.reshape(len(keys), group_size * count, head_dim)
        future = q.new_full((count, end), -torch.inf).triu_(start + 1)  # -inf for each later key
        future = future.expand(group_size, count, end).flatten(0, 1)
        # scores = future + queries @ keys.T / sqrt(head_dim)
        scores = torch.baddbmm(future, queries, keys[:, :end].mT, alpha=head_dim**-0.5)
        weights = scores.softmax(-1)  # (batch * kv_heads, group_size * count, end)
        if dropout_rate:
            weights = dropout(weights, dropout_rate)
        mixed = torch.bmm(weights, values[:, :end]).view(batch, heads, count, head_dim)
        if is_one_slice:
            return mixed
        mixed_slices.append(mixed.transpose(1, 2))
    # Joined as (batch, time, heads, head_dim), which is the order that the next layer reads.
    return torch.cat(mixed_slices, dim=1).transpose(1, 2)


def rotate(pairs: Tensor, rope: Tensor) -> Tensor:
    """Rotate each pair (a, b) of `pairs` (..., 2) by the (cos, sin) that `rope` has for it.

    That is one complex product, (a + ib) * (cos + i sin), in place of seven strided operations.
    """
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))


class RMSNorm(torch.autograd.Function):
    """RMSNorm with a backward pass written by hand, since torch's has no fused kernel on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Compute `x / sqrt(mean(x²) + eps) * weight` over the last dimension."""
        x = x.contiguous()
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        mean_square = norm.square_().div_(x.size(-1))
        inverse_rms = mean_square.add_(eps).rsqrt_()  # (..., 1)
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        """Compute the gradients of x and the weight, by borrowing LayerNorm's fused kernel.

        With g = grad * weight, n = x * inverse_rms, and means over the last dimension:

            RMSNorm needs      grad_x = inverse_rms * (g - n * mean(g * n))
            the kernel gives   grad_x = inverse_rms * (g - n * mean(g * n) - mean(g))

        So `inverse_rms * mean(g)` is added to the kernel's grad_x. Its grad_weight is right as is.
        """
        x, weight, inverse_rms = ctx.saved_tensors
        grad = grad.contiguous()
        _, weight_needs_grad, _ = ctx.needs_input_grad  # for x, the weight and eps

        # LayerNorm normalizes x to (x - mean) * rstd, which is n for these two arguments.
        mean = torch.zeros_like(inverse_rms)
        rstd = inverse_rms
        bias = None
        wanted_gradients = [True, weight_needs_grad, False]  # of x, the weight and the bias
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, mean, rstd, weight, bias, wanted_gradients
        )

        # Add inverse_rms * mean(g), where mean(g) = sum(g) / width.
        width = x.size(-1)
        sum_of_g = (grad @ weight).unsqueeze_(-1)  # (..., 1)
        grad_x.add_(sum_of_g.mul_(inverse_rms), alpha=1 / width)
        return grad_x, grad_weight, None
