"""What attention and the linear layers do differently on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLASH_MAX_HEAD_DIM = 192  # some GPUs reach 256, but not all of them in the backward pass


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_flash_attention(device: torch.device) -> bool:
    """It needs an Ampere GPU or a later one, and Windows builds of torch lack it."""
    return (
        torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def needs_equal_heads(q: Tensor, mask: Tensor | None) -> bool:
    """Whether grouped keys and values must be repeated, to keep attention's memory linear.

    Of CUDA's fused kernels, flash attention takes groups, and the memory-efficient one does not.
    Given groups where flash cannot run, torch would hold every (time, time) matrix of scores.
    """
    if not q.is_cuda:
        return False
    fits_flash = q.dtype.itemsize == 2 and q.size(-1) <= FLASH_MAX_HEAD_DIM and mask is None
    return not (fits_flash and _has_flash_attention(q.device))


def refuses_dropout(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether torch would take Apple's fused attention, which has no dropout.

    It does where no gradient is needed, as in a frozen block of a network that trains.
    """
    return q.is_mps and not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))


def attention_with_dropout(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float
) -> Tensor:
    """Compute attention step by step. Without a mask it is causal, with the queries last."""
    _, heads, new, head_dim = q.shape
    total = k.size(2)
    if mask is None:
        mask = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
    k, v = (x.repeat_interleave(heads // x.size(1), dim=1) for x in (k, v))
    scores = (q * head_dim**-0.5) @ k.mT  # (batch, heads, new, total)
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return F.dropout(weights, rate) @ v


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cast: Tensor, weight: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return cast.view_as(cast)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad.to(ctx.dtype)


def stand_in(cast: Tensor, weight: Tensor) -> Tensor:
    """`weight.to(cast.dtype)` with its gradient, from a cast that was made earlier."""
    return _StandIn.apply(cast, weight)
