"""What attention and the linear layers do differently on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLASH_MAX_HEAD_DIM = 192  # some GPUs reach 256, but not all of them in the backward pass


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_flash_attention(device: torch.device) -> bool:
    """Tell whether flash attention can run: on Ampere or later, and not in torch for Windows."""
    return (
        torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def needs_equal_heads(q: Tensor, mask: Tensor | None) -> bool:
    """Tell whether shared keys and values must be repeated, to keep attention's memory linear.

    Several query heads may share one key and value head. Flash attention accepts that, but CUDA's
    memory-efficient kernel does not. So where flash attention cannot run, torch would fall back to
    plain attention, which holds every (time, time) matrix of scores.
    """
    if not q.is_cuda:
        return False
    is_16_bit = q.dtype.itemsize == 2
    fits_flash = is_16_bit and q.size(-1) <= FLASH_MAX_HEAD_DIM and mask is None
    return not (fits_flash and _has_flash_attention(q.device))


def refuses_dropout(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Tell whether torch would take Apple's fused attention, which has no dropout.

    torch takes that kernel if no gradient is needed, as in a frozen block of a network that trains.
    """
    if not q.is_mps:
        return False
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    return not needs_gradient


def attention_with_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rate: float) -> Tensor:
    """Compute attention step by step. `mask` (queries, keys) marks what each query may see.

    This stands in for torch's attention where `refuses_dropout` holds.
    """
    _, heads, _, head_dim = q.shape
    group_size = heads // k.size(1)  # the query heads that share one key and value head
    k = k.repeat_interleave(group_size, dim=1)
    v = v.repeat_interleave(group_size, dim=1)
    scores = (q * head_dim**-0.5) @ k.mT  # (batch, heads, queries, keys)
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return F.dropout(weights, rate) @ v


class _EarlierCast(torch.autograd.Function):
    """A cast of a weight whose result is at hand already, so only its backward pass does work."""

    @staticmethod
    def forward(ctx: Any, cast: Tensor, weight: Tensor) -> Tensor:
        """Return `cast` unchanged. `weight` is an argument only so that it gets the gradient."""
        ctx.dtype = weight.dtype
        return cast.view_as(cast)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        """Give the cast no gradient, and the weight all of it, in the weight's own type."""
        return None, grad.to(ctx.dtype)


def with_gradient_to(weight: Tensor, cast: Tensor) -> Tensor:
    """Return `cast`, a 16-bit copy of `weight`, such that its gradient flows on to `weight`.

    A linear layer can so reuse one copy for many passes, where autocast would cast it in each.
    """
    return _EarlierCast.apply(cast, weight)
