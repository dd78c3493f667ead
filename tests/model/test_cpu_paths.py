from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from steadygpt.model.kernels import cpu


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    x = torch.ones(999, 401, requires_grad=True)
    y = cpu.dropout(x, rate)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    by_draw = (y.flatten()[:400_000] == 0).float().view(-1, 4).T  # four share one draw
    assert_close(by_draw.mean(1), torch.full((4,), rate), atol=0.005, rtol=0)
    assert_close(by_draw.corrcoef(), torch.eye(4), atol=0.015, rtol=0)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention_with_dropout_matches_torchs_given_the_same_mask(kv_heads):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, h, 7, 8, requires_grad=True) for h in (4, kv_heads, kv_heads))
    mask = cpu.dropout(torch.ones(8, 7, 7), 0.3)
    with mock.patch.object(cpu, "dropout", lambda x, rate: x * mask):
        ours = cpu.causal_attention_with_dropout(q, k, v, 0.3)
    identity = torch.eye(7).expand(2, kv_heads, 7, 7)
    weights = F.scaled_dot_product_attention(q, k, identity, is_causal=True, enable_gqa=True)
    plain = (weights * mask.view(2, 4, 7, 7)) @ v.repeat_interleave(4 // kv_heads, dim=1)
    assert_close(ours, plain)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (ours, plain)),
        atol=1e-4,
        rtol=1e-4,
    )
