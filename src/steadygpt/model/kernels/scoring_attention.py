"""Attention in fp32 through oneDNN, for long sequences that need no gradient, as in scoring.

torch's fused attention multiplies with MKL, so it is slow on the CPUs that `products` is for.
"""

import torch
from torch import Tensor

from steadygpt.model.kernels import products

QUERIES_PER_SLICE = 256  # as measured. Only one slice's scores are held at a time
# With fewer scores for each key and value head, the many small products are no quicker.
FEWEST_SCORES = 2**19


def suits(q: Tensor, k: Tensor) -> bool:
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

    `k` and `v` may have fewer heads. oneDNN's product takes no batch, so they go one at a time.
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
