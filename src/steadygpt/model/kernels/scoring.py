"""Attention and the head's loss in fp32 where no gradient is needed, as in scoring and validation.

Both work on one small slice at a time, which stays in the CPU's cache.
"""

import torch
from torch import Tensor

from steadygpt.model.kernels import products

QUERIES_PER_SLICE = 256  # as measured. Only one slice's scores are held at a time
# With fewer scores for each key and value head, the many small products are no quicker.
FEWEST_SCORES = 2**19
LARGE_VOCABULARY = 2**14  # from here up, even a few rows of logits overflow the CPU's cache
TILE_SIZE = 1024  # the rows, and the vocabulary's tokens, in one tile of logits


def suits_attention(q: Tensor, k: Tensor) -> bool:
    """Tell whether `causal_attention` is quicker than torch's, for as many queries as keys."""
    _, heads, length, _ = q.shape
    group_size = heads // k.size(1)
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and group_size * length**2 >= FEWEST_SCORES
        and products.suits_onednn(q[0, :group_size], k[0, 0].T)
    )


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Let each query attend to the keys up to its own. Each is (batch, heads, time, head_dim).

    torch's fused attention multiplies with MKL. oneDNN's product takes no batch, so the heads of
    `k` and `v`, which may be fewer than those of `q`, go one at a time.
    """
    batch, heads, length, head_dim = q.shape
    kv_heads = k.size(1)
    grouped_q = q.unflatten(1, (kv_heads, -1))  # (batch, kv_heads, group_size, time, head_dim)
    # The result is stored with time before heads, which is the order that the next layer reads.
    mixed = q.new_empty(batch, length, kv_heads, heads // kv_heads, head_dim)
    future = q.new_full((QUERIES_PER_SLICE, QUERIES_PER_SLICE), -torch.inf).triu_(1)
    for row in range(batch):
        for head in range(kv_heads):
            scaled_keys = (k[row, head] * head_dim**-0.5).contiguous()  # (time, head_dim)
            values = v[row, head].contiguous()
            for start in range(0, length, QUERIES_PER_SLICE):
                end = min(start + QUERIES_PER_SLICE, length)
                count = end - start
                queries = grouped_q[row, head, :, start:end].reshape(-1, head_dim)
                scores = products.multiply(queries, scaled_keys[:end].T)  # (queries, end)
                # Only the slice's own keys can lie after a query. Those get a score of -inf.
                scores.view(-1, count, end)[:, :, start:].add_(future[:count, :count])
                weights = torch.softmax(scores, dim=1, out=scores)
                mixed_slice = products.multiply(weights, values[:end]).view(-1, count, head_dim)
                mixed[row, start:end, head] = mixed_slice.transpose(0, 1)
    return mixed.flatten(2, 3).transpose(1, 2)


def suits_head_loss(features: Tensor, weight: Tensor) -> bool:
    """Tell whether this file's `head_loss` is quicker than the one that training uses."""
    return (
        products.IS_AMD
        and features.is_cpu
        and len(weight) >= LARGE_VOCABULARY
        and features.dtype == weight.dtype == torch.float32
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def head_loss(features: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Sum the cross-entropy of features (n, dim) @ weight (vocab, dim).T against targets (n,).

    Negative targets are ignored.
    """
    is_scored = targets >= 0
    tiles = zip(
        features[is_scored].split(TILE_SIZE), targets[is_scored].split(TILE_SIZE), strict=True
    )
    return torch.cat([_losses(rows, weight, row_targets) for rows, row_targets in tiles]).sum()


def _losses(features: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Compute each row's loss (rows,), from the logits of one part of the vocabulary at a time."""
    columns = targets.unsqueeze(1) % TILE_SIZE  # each target's place within its part
    top_logits = []  # each of these lists gets a (rows, 1) for each part
    exp_sums = []  # of exp(logit - the part's top logit)
    logits_at_column = []
    for part in weight.split(TILE_SIZE):
        logits = products.multiply(features, part.T)  # (rows, part)
        logits_at_column.append(logits.gather(1, columns.clamp(max=len(part) - 1)))
        top_logit = logits.amax(1, keepdim=True)
        top_logits.append(top_logit)
        exp_sums.append(logits.sub_(top_logit).exp_().sum(1, keepdim=True))

    target_parts = targets.unsqueeze(1) // TILE_SIZE
    target_logits = torch.cat(logits_at_column, 1).gather(1, target_parts)
    # loss = log(sum(exp(logit - the target's logit))), summed first in each part, then over them.
    log_sums = torch.cat(top_logits, 1) - target_logits + torch.cat(exp_sums, 1).log()
    return log_sums.logsumexp(1)
