import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from steadygpt.model import kernels
from steadygpt.model.kernels import products, scoring
from tests.helpers import random_network


@pytest.mark.parametrize(("kv_heads", "length"), [(6, 768), (2, 513), (1, 300)])
@torch.no_grad()
def test_it_gives_what_torchs_attention_does(kv_heads, length, monkeypatch):
    monkeypatch.setattr(products, "IS_AMD_WITH_AVX512", torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    qkv = torch.randn(2, length, 6 + 2 * kv_heads, 64).transpose(1, 2)
    q, k, v = qkv.split([6, kv_heads, kv_heads], dim=1)
    plain = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert scoring.suits_attention(q, k) == torch.backends.mkldnn.is_available()
    assert_close(scoring.causal_attention(q, k, v), plain)
    assert_close(kernels.causal_attention(q, k, v, 0.0), plain)


def test_a_long_text_has_the_same_loss_with_and_without_gradients(monkeypatch):
    monkeypatch.setattr(products, "IS_AMD_WITH_AVX512", torch.backends.mkldnn.is_available())
    network = random_network("llama", context_length=800)
    tokens = torch.randint(50, (1, 801))
    trained_on = network.loss(tokens[:, :-1], tokens[:, 1:])
    trained_on.backward()
    with torch.no_grad():
        assert_close(network.loss(tokens[:, :-1], tokens[:, 1:]), trained_on)


@pytest.mark.parametrize("scored_rows", [0, 1, 1100])
@pytest.mark.parametrize("logit_size", [1, 100])
@torch.no_grad()
def test_the_loss_by_tiles_is_torchs_cross_entropy(scored_rows, logit_size, monkeypatch):
    monkeypatch.setattr(products, "IS_AMD_WITH_AVX512", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(products, "IS_AMD", True)
    monkeypatch.setattr(scoring, "LARGE_VOCABULARY", 2000)
    torch.manual_seed(0)
    head = kernels.Head(16, 2100, bias=False)
    features = logit_size * torch.randn(1200, 16)
    targets = torch.randint(2100, (1200,))
    targets[0] = 2099
    targets[scored_rows:] = -100
    plain = F.cross_entropy(features.double() @ head.weight.double().T, targets, reduction="sum")
    assert_close(head.loss(features, targets), plain.float())
