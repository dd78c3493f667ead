"""Matrix products in fp32, on the CPUs where there is a quicker way than torch's choice.

torch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN comes
with torch too, and is over twice as quick there. It rounds nothing to fewer bits. With AVX2 alone
MKL is the quicker, but it shares a small weight's gradient badly between two threads.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steadygpt.support.devices import CPU, device_name

FEWEST_MULTIPLY_ADDS = 2**23  # in a smaller product, oneDNN's set-up costs more than it saves
# The kinds of CPU on which the quicker ways were measured. They are constants, since the compiler
# cannot trace these questions. On an AMD CPU without AVX-512, MKL is the quicker of the two.
IS_AMD = "AMD" in device_name(CPU)
IS_AMD_WITH_AVX2 = IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX2"
IS_AMD_WITH_AVX512 = (
    IS_AMD
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
)


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Tell whether oneDNN should compute a (..., rows, inner) @ b (inner, columns)."""
    return (
        IS_AMD_WITH_AVX512
        and a.is_cpu
        and a.ndim > 1
        and a.dtype == b.dtype == torch.float32
        and a.numel() * b.size(1) >= FEWEST_MULTIPLY_ADDS
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


def multiply_add(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    """Compute a (rows, inner) @ b (inner, columns) + bias (columns,), with no gradient."""
    if suits_onednn(a, b):
        return _onednn_linear(a, b.T, bias)
    return torch.addmm(bias, a, b)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Compute a (rows, inner) @ b (inner, columns), where no gradient is needed."""
    if not suits_onednn(a, b):
        return a @ b
    # oneDNN takes either layout on the right, but a transposed matrix on the left is copied first.
    # So if `a` is transposed and the larger one, compute (b.T @ a.T).T, which copies `b` instead.
    if a.T.is_contiguous() and a.numel() > b.numel():
        return _onednn_linear(b.T, a, None).T.contiguous()
    return _onednn_linear(a, b.T, None)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias`. The other arguments say that no activation follows."""
    if torch.compiler.is_compiling():
        return _opaque_linear(x, weight, bias)
    # oneDNN has quick kernels only for a matrix without gaps, stored by rows or by columns.
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# The compiler cannot translate oneDNN's operation, so it gets one that it calls as it is. The name
# is this module's, since an exported model brings a copy of this file.
_opaque_linear = torch.library.custom_op(
    f"{__name__.replace('.', '_')}::linear", _onednn_linear, mutates_args=()
)
_opaque_linear.register_fake(F.linear)  # which tells the compiler the result's shape


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` through oneDNN, with its gradients."""
    rows = x.flatten(0, -2)  # (rows, inputs)
    return _Linear.apply(rows, weight, bias).unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    """oneDNN's linear layer, with the backward pass that torch does not give it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Turn x (rows, inputs) into (rows, outputs)."""
        _, weight_needs_grad, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_grad else None, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients of x, the weight and the bias, of those that need one."""
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        grad_x = multiply(grad, weight) if x_needs_grad else None
        grad_weight = multiply(grad.T, x) if weight_needs_grad else None
        grad_bias = grad.sum(0) if bias_needs_grad else None
        return grad_x, grad_weight, grad_bias


def suits_halves(x: Tensor, weight: Tensor) -> bool:
    """Tell whether `linear_by_halves` is quicker than `F.linear`, for x (..., inputs)."""
    if not (IS_AMD_WITH_AVX2 and x.is_cpu) or torch.compiler.is_compiling():
        return False
    rows = x.numel() // weight.size(1)
    return (
        torch.is_grad_enabled()
        and weight.requires_grad
        and torch.get_num_threads() == 2  # as measured
        and x.dtype == weight.dtype == torch.float32
        and rows % 2 == 0
        and rows >= 2 * max(weight.shape)  # so that adding the two gradients costs little
        and rows * weight.numel() >= FEWEST_MULTIPLY_ADDS
        and not torch.is_autocast_enabled("cpu")
    )


def linear_by_halves(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, with the weight's gradient summed over each half of the rows apart.

    Each thread then reads only its own half, where with MKL both would read all the rows.
    """
    rows = x.flatten(0, -2)  # (rows, inputs)
    return _LinearByHalves.apply(rows, weight, bias).unflatten(0, x.shape[:-1])


class _LinearByHalves(torch.autograd.Function):
    """torch's linear layer, with another way to the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Turn x (rows, inputs) into (rows, outputs)."""
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the weight's gradient, and those of x and the bias if they need one."""
        x, weight = ctx.saved_tensors
        x_needs_grad, _, bias_needs_grad = ctx.needs_input_grad
        grad_halves = grad.unflatten(0, (2, -1))
        x_halves = x.unflatten(0, (2, -1))
        grad_weight = torch.bmm(grad_halves.mT, x_halves).sum(0)  # (outputs, inputs)
        grad_x = grad @ weight if x_needs_grad else None
        grad_bias = grad.sum(0) if bias_needs_grad else None
        return grad_x, grad_weight, grad_bias
