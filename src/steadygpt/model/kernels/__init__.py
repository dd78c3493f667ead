"""The operations that `gpt.py` is made of, each by the quickest way that the device has.

Each one ends in the plain computation, and takes a quicker way first if there is one for its input.
The tests hold each quicker way against the plain one, gradients included.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.errors import require_at_least
from steadygpt.model.kernels import cpu, few_rows, gpu, products, scoring

FEW_NUMBERS = 2**13  # so few take less time to normalize than an autograd Function takes to call


class Linear(nn.Linear):
    """`nn.Linear`, with quicker ways for mixed precision and for fp32 on a CPU."""

    # The weight in 16 bits, for training. Whoever sets it keeps it up to date. It is no buffer,
    # since DDP would send a buffer with every batch.
    cast_weight: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        """Compute `x @ weight.T + bias`."""
        weight = self.weight
        cast_weight = self._cast_for_training()
        if cast_weight is not None:
            # Reuse the 16-bit copy, to save a cast per micro-batch. `weight` gets the gradient.
            return F.linear(x, gpu.with_gradient_to(weight, cast_weight), self.bias)
        if few_rows.is_bound_by_reading(x, weight):  # a few rows, as in generation
            return few_rows.linear_on_all_cores(x, weight, self.bias)
        if products.suits_onednn(x, weight.T):
            return products.linear(x, weight, self.bias)
        if products.suits_halves(x, weight):
            return products.linear_by_halves(x, weight, self.bias)
        return F.linear(x, weight, self.bias)

    def _cast_for_training(self) -> Tensor | None:
        """Return the 16-bit weight if there is one and this is a training pass."""
        return self.cast_weight if self.training and torch.is_grad_enabled() else None


class Head(Linear):
    """The layer that gives the logits."""

    one_pass = False  # whether `loss` computes the cross-entropy with the Triton kernel
    # A cheaper estimate of `loss`, called with (features, weight, targets).
    estimated_loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Compute `F.cross_entropy(self(features), targets, reduction="sum")` in less memory.

        `features` is (tokens, emb_dim), and `targets` is (tokens,). Negative targets are ignored.
        If `estimated_loss` is set (to a sampled softmax), training uses that estimate instead.
        """
        from steadygpt.model.kernels.head_loss import head_loss

        is_training_pass = self.training and torch.is_grad_enabled()
        if self.estimated_loss and is_training_pass:  # validation always gets the exact loss
            return self.estimated_loss(features, self.weight, targets)
        if scoring.suits_head_loss(features, self.weight):
            return scoring.head_loss(features, self.weight, targets)
        cast = self._cast_for_training()
        return head_loss(features, self.weight, targets, cast_weight=cast, one_pass=self.one_pass)


def is_head_of_features(network: nn.Module) -> bool:
    """Tell whether `forward` is `head(features(tokens))` and no more, so the two may run apart.

    The fused loss and cached generation go around `forward`, and would miss an edit to it.
    """
    return _only_calls_head(type(network).forward)


@cache
def _only_calls_head(forward: Any) -> bool:
    """Tell whether a network's `forward` only passes its features to its head.

    `forward` is called on a fake network, with plain objects in place of tensors. The fake can only
    turn `tokens` into `features`, and `features` into `logits`. So a `forward` that does anything
    more raises an error, or returns something other than `logits`.
    """
    tokens = object()
    features = object()
    logits = object()
    features_for = {tokens: features}  # any other input is a KeyError
    logits_for = {features: logits}
    stand_in: Any = SimpleNamespace(
        features=lambda given, caches=None: features_for[given],
        head=lambda given: logits_for[given],
    )
    try:
        return forward(stand_in, tokens) is logits
    except Exception:
        return False


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm`, with a quicker way on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalize x in the weight's type, also where autocast has made x 16 bits wide."""
        weight = self.weight
        x = x.type_as(weight)
        # `cpu.takes` holds for fp32 on a CPU, outside compiled code.
        if cpu.takes(x) and (torch.is_grad_enabled() or x.numel() > FEW_NUMBERS):
            return cpu.RMSNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Zero that share of x at random, and scale up the rest. Pass a rate of 0 to evaluate."""
    if rate == 0:
        return x
    return cpu.dropout(x, rate) if cpu.takes_dropout(x) else F.dropout(x, rate)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply RoPE: rotate each two neighbouring numbers of x by their position's angle.

    `x` is (batch, time, heads, head_dim). `rope` is (time, 1, head_dim / 2, 2), and holds the
    cosine and the sine of the angle for each position and pair.
    """
    pairs = x.unflatten(-1, (-1, 2))  # (batch, time, heads, head_dim / 2, 2)
    # `cpu.takes` holds only if `rope` is in fp32 on a CPU. So the size check lets an x of 16 or 32
    # bits through to the quicker fp32 kernel, and keeps out an x in fp64, which would lose digits.
    if cpu.takes(rope) and x.itemsize <= rope.itemsize:
        return cpu.rotate(pairs.float(), rope).flatten(-2).type_as(x)
    a, b = pairs.unbind(-1)
    cos, sin = rope.unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).type_as(x)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_rate: float, window: int | None = None
) -> Tensor:
    """Let each query attend to the keys up to its own. Each is (batch, heads, time, head_dim).

    With a KV cache there are more keys than queries, and the queries are those of the last tokens.
    With a `window`, a query sees only that many keys, its own included.
    """
    is_whole_sequence = q.size(2) == k.size(2) and window is None
    if is_whole_sequence and cpu.prefers_products(q, dropout_rate):
        return cpu.attention_by_products(q, k, v, dropout_rate)
    if is_whole_sequence and not dropout_rate and scoring.suits_attention(q, k):
        return scoring.causal_attention(q, k, v)
    if q.is_cpu and torch.is_autocast_enabled("cpu"):
        # On a CPU, the fused attention's backward pass is twice as quick in fp32 as in 16 bits.
        with torch.autocast("cpu", enabled=False):
            mixed = causal_attention(q.float(), k.float(), v.float(), dropout_rate, window)
            return mixed.type_as(q)

    queries = q.size(2)
    if window is not None:
        require_at_least(1, "attention.", window=window)
        seen_keys = queries + window - 1  # older keys lie outside every query's window
        k = k[:, :, -seen_keys:]
        v = v[:, :, -seen_keys:]
    keys = k.size(2)

    # A mask is needed for a window, and for several queries with a cache, where `is_causal` would
    # align the first query with the first key. One query alone sees every key.
    mask = None
    if window is not None and window < keys:
        first_query_position = keys - queries
        oldest_key_of_first_query = first_query_position - window + 1
        mask = _causal_mask(queries, keys, q.device).triu(oldest_key_of_first_query)
    elif 1 < queries < keys:
        mask = _causal_mask(queries, keys, q.device)
    is_causal = mask is None and queries == keys

    if dropout_rate and gpu.refuses_dropout(q, k, v):  # on Apple's GPU
        if mask is None:
            mask = _causal_mask(queries, keys, q.device)
        return gpu.attention_with_dropout(q, k, v, mask, dropout_rate)

    shares_keys = q.size(1) != k.size(1)  # several query heads use one key and value head
    if shares_keys and gpu.needs_equal_heads(q, mask):  # on CUDA, if flash attention can't run
        group_size = q.size(1) // k.size(1)
        k = k.repeat_interleave(group_size, dim=1)
        v = v.repeat_interleave(group_size, dim=1)
        shares_keys = False
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout_p=dropout_rate, is_causal=is_causal, enable_gqa=shares_keys
    )


def _causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """Return a mask (queries, keys) that is True for the keys up to each query's own position.

    The queries belong to the last tokens. With 2 queries and 5 keys, the first query sees 4 keys.
    """
    first_query_position = keys - queries
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(first_query_position)
