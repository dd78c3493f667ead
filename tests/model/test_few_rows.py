import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from steadygpt import LanguageModel
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import Linear, few_rows
from tests.helpers import tokenizer_named


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", [(1, 256), (1, 1, 256), (3, 2, 256)])
@torch.no_grad()
def test_a_few_rows_give_the_plain_product(shape, threads, monkeypatch):
    monkeypatch.setattr(few_rows, "reads_with_one_core", lambda: True)
    layer, x = Linear(256, 1031), torch.randn(shape)
    with mock.patch("torch.get_num_threads", return_value=threads) as asked:
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    assert asked.called


@pytest.mark.parametrize(
    ("amd", "mkl", "sliced"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_the_weights_are_sliced_only_where_that_is_quicker(amd, mkl, sliced, monkeypatch):
    monkeypatch.setattr(few_rows, "IS_AMD", amd)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: mkl)
    assert few_rows.reads_with_one_core.__wrapped__() == sliced


@pytest.fixture
def from_bf16(monkeypatch):
    """A loaded model whose weights came from bf16. Three of them are large."""
    if not {"fbgemm", "x86"} & set(torch.backends.quantized.supported_engines):
        pytest.skip("This build of torch has no FBGEMM.")
    monkeypatch.setattr(few_rows, "reads_with_one_core", lambda: True)
    monkeypatch.setattr(few_rows, "memory_bytes", lambda device: 2**30)
    torch.manual_seed(0)
    shape = Architecture(257, 16, emb_dim=320, n_heads=4, n_layers=1, architecture="gpt2")
    network = GPT(shape)
    for weight in network.parameters():
        weight.data.normal_(std=0.1).copy_(weight.data.bfloat16())
    return LanguageModel(network, tokenizer_named("bytes"), 16, 10, is_for_inference=True)


def checked_half_products(model):
    """Generate, hold the logits against fp64's, and count the products of a token read in fp16."""
    logits = []
    hook = model.network.head.register_forward_hook(lambda _, __, output: logits.append(output))
    operator = torch.ops.quantized.linear_dynamic_fp16
    with mock.patch.object(operator, "default", wraps=operator.default) as half_product:
        model.generate("abc", 2, temperature=0)
    hook.remove()
    tokens = torch.tensor([[*b"abc", int(logits[0].argmax())]])
    exact = copy.deepcopy(model.network).double().eval()(tokens)[:, -1]
    assert (logits[1] - exact).norm() < 3e-6 * exact.norm()
    return half_product.call_count


def test_weights_from_bf16_are_read_in_16_bits_with_the_exactness_of_fp32(from_bf16):
    assert checked_half_products(from_bf16) == 3


@pytest.mark.parametrize(
    ("edit", "half_products"),
    [
        pytest.param(lambda weight: weight[7].neg_(), 3, id="still fits"),
        pytest.param(lambda weight: weight[1:].mul_(1.001), 2, id="more digits"),
        pytest.param(lambda weight: weight[7, 7].fill_(2**17), 2, id="too large"),
        pytest.param(lambda weight: weight.mul_(2**-16), 2, id="too small"),
    ],
)
def test_an_edited_weight_is_not_read_from_its_old_copy(from_bf16, edit, half_products):
    from_bf16.generate("abc", 2, temperature=0)
    weight = from_bf16.network.blocks[0].mlp.output.weight.data
    edit(weight)
    before = weight.clone()
    assert checked_half_products(from_bf16) == half_products
    assert torch.equal(weight, before)


def test_no_copies_are_made_while_training_or_where_memory_is_short(from_bf16, monkeypatch):
    assert checked_half_products(replace(from_bf16, is_for_inference=False)) == 0
    monkeypatch.setattr(few_rows, "memory_bytes", lambda device: 2**24)
    assert checked_half_products(from_bf16) == 0


def test_a_network_can_be_trained_while_its_text_is_half_written(from_bf16):
    pieces = from_bf16.stream("abc", 12, temperature=0)
    next(pieces), next(pieces)
    tokens = torch.tensor([list(b"abc")])
    from_bf16.network.loss(tokens, tokens).backward()
    assert all(weight.grad.any() for weight in from_bf16.network.parameters())
