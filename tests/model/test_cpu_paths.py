from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from steadygpt.model import kernels
from steadygpt.model.kernels import cpu, products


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
    with mock.patch.object(cpu, "dropout", lambda x, rate: x * mask.view_as(x)):
        ours = kernels.causal_attention(q, k, v, 0.3)
    identity = torch.eye(7).expand(2, kv_heads, 7, 7)
    weights = F.scaled_dot_product_attention(q, k, identity, is_causal=True, enable_gqa=True)
    plain = (weights * mask.view(2, 4, 7, 7)) @ v.repeat_interleave(4 // kv_heads, dim=1)
    assert_close(ours, plain)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (ours, plain)),
        atol=1e-4,
        rtol=1e-4,
    )


def relative_error(ours, exact):
    return ((ours.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("kv_heads", [6, 2, 1])
@pytest.mark.parametrize("length", [1, 7, 128, 129, 256, 300, 600])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.01)])
def test_attention_by_products_matches_torchs(kv_heads, length, dtype, tolerance):
    torch.manual_seed(0)
    heads = (6, kv_heads, kv_heads)
    inputs = [torch.randn(2, length, h, 8).to(dtype).transpose(1, 2) for h in heads]
    inputs = [x.requires_grad_() for x in inputs]
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    ours = cpu.attention_by_products(*inputs, 0.0)
    exact = F.scaled_dot_product_attention(*exact_inputs, is_causal=True, enable_gqa=True)
    assert relative_error(ours, exact) < tolerance
    grad = torch.randn_like(ours)
    our_grads = torch.autograd.grad(ours, inputs, grad)
    exact_grads = torch.autograd.grad(exact, exact_inputs, grad.double())
    joined = [torch.cat([g.flatten() for g in grads]) for grads in (our_grads, exact_grads)]
    assert relative_error(*joined) < tolerance


def test_attention_holds_memory_in_proportion_to_a_long_context():
    def held_bytes(length):
        q, k, v = torch.randn(3, 1, 1, length, 64, dtype=torch.bfloat16, requires_grad=True)
        sizes = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id)
        with torch.autocast("cpu"), hooks:
            kernels.causal_attention(q, k, v, 0.0)
        return sum(sizes)

    assert held_bytes(4096) == 2 * held_bytes(2048)


@pytest.fixture
def through_onednn(monkeypatch):
    """Take oneDNN on any CPU that has it, and for products of any size."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(products, "IS_AMD_WITH_AVX512", True)
    monkeypatch.setattr(products, "FEWEST_MULTIPLY_ADDS", 1)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (1, 9), (33, 129), (129, 33), (64, 1)])
@pytest.mark.parametrize("rows", [(), (1,), (50,), (3, 17), (2, 3, 5)])
def test_a_linear_layer_keeps_fp32s_exactness(through_onednn, rows, inputs, outputs, bias):
    assert_linear_is_exact(rows, inputs, outputs, bias)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(40,), (3, 14), (3, 15)])  # an odd count has no halves
def test_a_weights_gradient_by_halves_keeps_fp32s_exactness(monkeypatch, rows, bias):
    monkeypatch.setattr(products, "IS_AMD_WITH_AVX512", False)
    monkeypatch.setattr(products, "IS_AMD_WITH_AVX2", True)
    monkeypatch.setattr(products, "FEWEST_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with mock.patch.object(products, "linear_by_halves", wraps=products.linear_by_halves) as way:
        assert_linear_is_exact(rows, 7, 19, bias)
    assert way.called == (rows != (3, 15))


def assert_linear_is_exact(rows, inputs, outputs, bias):
    torch.manual_seed(0)
    layer = kernels.Linear(inputs, outputs, bias)
    x = torch.randn(*rows, 2 * inputs)[..., ::2].requires_grad_()  # with gaps
    ours = layer(x)
    leaves = [x, *layer.parameters()]
    exact_leaves = [leaf.detach().double().requires_grad_() for leaf in leaves]
    exact = F.linear(*exact_leaves)
    assert_close(ours.double(), exact, atol=3e-6, rtol=0)
    grad = torch.randn_like(ours)
    our_grads = torch.autograd.grad(ours.mul_(1), leaves, grad)  # LoRA changes it in place
    exact_grads = torch.autograd.grad(exact, exact_leaves, grad.double())
    for our_grad, exact_grad in zip(our_grads, exact_grads, strict=True):
        assert_close(our_grad.double(), exact_grad, atol=2e-5, rtol=0)


def test_a_product_with_a_bias_keeps_fp32s_exactness(through_onednn):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(50, 33), torch.randn(129, 33), torch.randn(129)
    exact = F.linear(x.double(), weight.double(), bias.double())
    assert relative_error(products.multiply_add(x, weight.T, bias), exact) < 1e-6


def test_the_fused_loss_keeps_fp32s_exactness(through_onednn):
    torch.manual_seed(0)
    head = kernels.Head(48, 3000, bias=False)
    features = torch.randn(600, 48, requires_grad=True)
    targets = torch.randint(3000, (600,))
    exact_leaves = [leaf.detach().double().requires_grad_() for leaf in (features, head.weight)]
    exact = F.cross_entropy(F.linear(*exact_leaves), targets, reduction="sum")
    ours = head.loss(features, targets)
    assert relative_error(ours, exact) < 1e-6
    our_grads = torch.autograd.grad(ours, (features, head.weight))
    exact_grads = torch.autograd.grad(exact, exact_leaves)
    assert max(map(relative_error, our_grads, exact_grads)) < 1e-6
