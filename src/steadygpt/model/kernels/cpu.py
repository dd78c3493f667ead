"""Quicker ways on a CPU in fp32, where torch composes an operation from many small ones."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from steadygpt.support.devices import device_name

DROPOUT_LEVELS = 2**16  # the rate is rounded to a multiple of 1 / DROPOUT_LEVELS
# A linear layer with so few rows of input and so many weights spends its time reading them.
FEW_ROWS, MANY_WEIGHTS = 8, 2**18


def takes(x: Tensor) -> bool:
    """The compiler fuses the plain operations itself."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def dropout(x: Tensor, rate: float) -> Tensor:
    """Drawing the mask costs the most. torch draws 64 bits for each element, and this 16."""
    draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    numbers = draws.view(torch.int16)[: x.numel()].view(x.shape)
    levels = DROPOUT_LEVELS
    dropped = min(round(rate * levels), levels - 1)
    mask = numbers.float().ge_(dropped - levels // 2).mul_(levels / (levels - dropped))
    return x * mask


def causal_attention_with_dropout(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
    """The CPU's fused attention has no dropout, so torch too would take these steps."""
    _, heads, length, head_dim = q.shape
    if k.size(1) != heads:
        k, v = (x.repeat_interleave(heads // x.size(1), dim=1) for x in (k, v))
    future = q.new_full((length, length), -torch.inf).triu_(1)
    scores = torch.baddbmm(future, (q * head_dim**-0.5).flatten(0, 1), k.flatten(0, 1).mT)
    return (dropout(scores.softmax(-1), rate) @ v.flatten(0, 1)).unflatten(0, (-1, heads))


def rotate(pairs: Tensor, rope: Tensor) -> Tensor:
    """One complex product in place of seven strided operations."""
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norm.square_().div_(x.size(-1)).add_(eps).rsqrt_()  # (..., 1)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        # LayerNorm's fused kernel, told that the mean is zero, does all the work. It also takes
        # off the gradient's own mean, which RMSNorm does not, so that is put back.
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        taken_off = (grad @ weight).unsqueeze_(-1).mul_(scale)
        return grad_x.add_(taken_off, alpha=1 / x.size(-1)), grad_weight, None


@cache
def reads_with_one_core() -> bool:
    """MKL does on AMD's CPUs. On Intel's it uses them all, and slicing would halve the speed."""
    return torch.backends.mkl.is_available() and "AMD" in device_name(torch.device("cpu"))


def is_bound_by_reading(x: Tensor, weight: Tensor) -> bool:
    """As a linear layer is in generation."""
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and x.is_cpu
        and x.numel() <= FEW_ROWS * weight.size(1)
        and weight.numel() >= MANY_WEIGHTS
        and reads_with_one_core()
    )


def linear_on_all_cores(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A batched product over slices of the weight, so that every core reads its share."""
    (outputs, inputs), threads = weight.shape, torch.get_num_threads()
    even = outputs // threads * threads
    columns = x.reshape(-1, inputs).T  # (inputs, rows)
    slices = weight[:even].view(threads, even // threads, inputs)
    y = torch.bmm(slices, columns.expand(threads, -1, -1)).flatten(0, 1)
    if even < outputs:
        y = torch.cat([y, weight[even:] @ columns])
    y = y.T.contiguous().view(*x.shape[:-1], outputs)
    return y if bias is None else y.add_(bias)
