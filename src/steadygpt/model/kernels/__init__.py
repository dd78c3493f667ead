"""The one door to the fast paths. Nothing outside this package imports the files behind it.

Each operation here ends in the plain computation, and takes a quicker way first if there is one
for its input. The tests hold each quicker way against the plain one, gradients included.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.errors import require_at_least
from steadygpt.model.kernels import cpu, gpu
from steadygpt.model.kernels.blocks import compile_blocks, prefer_cudnn, recompute_blocks
from steadygpt.model.kernels.head_loss import head_loss

__all__ = [
    "Head",
    "Linear",
    "RMSNorm",
    "causal_attention",
    "compile_blocks",
    "dropout",
    "head_loss",
    "is_head_of_features",
    "prefer_cudnn",
    "recompute_blocks",
    "rotate",
]


class Linear(nn.Linear):
    # The weight in 16 bits, for training. Whoever sets it keeps it up to date. It is no buffer,
    # since DDP would send a buffer with every batch.
    cast_weight: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if (cast := self._cast_for_training()) is not None:
            return F.linear(x, gpu.stand_in(cast, self.weight), self.bias)
        if cpu.is_bound_by_reading(x, self.weight):
            return cpu.linear_on_all_cores(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias)

    def _cast_for_training(self) -> Tensor | None:
        return self.cast_weight if self.training and torch.is_grad_enabled() else None


class Head(Linear):
    """The layer that gives the logits."""

    one_pass = False  # whether `loss` takes the Triton kernel
    # From features, the weight and targets to an estimate of `loss`, which training takes instead.
    estimated_loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """`F.cross_entropy(self(features), targets, reduction="sum")`, in less memory."""
        if self.estimated_loss and self.training and torch.is_grad_enabled():
            return self.estimated_loss(features, self.weight, targets)
        cast = self._cast_for_training()
        return head_loss(features, self.weight, targets, cast_weight=cast, one_pass=self.one_pass)


def is_head_of_features(network: nn.Module) -> bool:
    """Tell whether `forward` is `head(features(tokens))` and no more, so the two may run apart."""
    return _only_calls_head(type(network).forward)


@cache
def _only_calls_head(forward: Any) -> bool:
    """Run it on markers in place of tensors, so any other step raises or gives another result."""
    tokens, features, logits = object(), object(), object()
    stand_in: Any = SimpleNamespace(
        features=lambda given, caches=None: {tokens: features}[given],
        head=lambda given: {features: logits}[given],
    )
    try:
        return forward(stand_in, tokens) is logits
    except Exception:
        return False


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if cpu.takes(x := x.type_as(self.weight)):
            return cpu.RMSNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    return cpu.dropout(x, rate) if cpu.takes(x) else F.dropout(x, rate)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE: rotate each pair of x (batch, time, heads, head_dim) by its position's angle."""
    pairs = x.unflatten(-1, (-1, 2))
    if cpu.takes(rope) and x.itemsize <= rope.itemsize:
        return cpu.rotate(pairs.float(), rope).flatten(-2).type_as(x)
    (a, b), (cos, sin) = pairs.unbind(-1), rope.unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).type_as(x)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_rate: float, window: int | None = None
) -> Tensor:
    """Each is (batch, heads, time, head_dim). Behind a cache, the queries are the last few.

    With a `window`, a query sees only that many keys, its own included.
    """
    if q.is_cpu and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):  # its backward pass is twice as quick in fp32
            return causal_attention(q.float(), k.float(), v.float(), dropout_rate, window).type_as(
                q
            )
    new = q.size(2)
    if window is not None:
        require_at_least(1, "attention.", window=window)
        k, v = k[:, :, -(new + window - 1) :], v[:, :, -(new + window - 1) :]
    total, mask = k.size(2), None
    if window is not None and window < total:
        mask = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
        mask = mask.triu(total - new - window + 1)
    elif 1 < new < total:  # `is_causal` would align the first query with the first key
        mask = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
    is_causal = mask is None and new == total
    if dropout_rate and is_causal and cpu.takes(q):
        return cpu.causal_attention_with_dropout(q, k, v, dropout_rate)
    if dropout_rate and gpu.refuses_dropout(q, k, v):
        return gpu.attention_with_dropout(q, k, v, mask, dropout_rate)
    if q.size(1) != k.size(1) and gpu.needs_equal_heads(q, mask):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    grouped = q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout_p=dropout_rate, is_causal=is_causal, enable_gqa=grouped
    )
