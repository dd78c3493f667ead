import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from steadygpt.model.kernels.head_loss import head_loss


@given(
    count=st.integers(1, 30),
    rows=st.integers(1, 40),
    vocab_multiple=st.sampled_from([1, 8, 64]),
    scale=st.sampled_from([1.0, 100.0]),  # at 100 a target's probability rounds to zero
)
def test_loss_and_gradients_match_cross_entropy(count, rows, vocab_multiple, scale):
    torch.manual_seed(count)
    features = (scale * torch.randn(count, 8)).requires_grad_()
    weight = torch.randn(21, 8, requires_grad=True)
    targets = torch.randint(21, (count,))
    targets[2::3] = -100
    fused = head_loss(features, weight, targets, rows, vocab_multiple)
    plain = F.cross_entropy(features @ weight.T, targets, reduction="sum")
    assert_close(fused, plain)
    assert_close(
        torch.autograd.grad(0.3 * fused, (features, weight)),
        torch.autograd.grad(0.3 * plain, (features, weight)),
        atol=1e-4 * scale,
        rtol=1e-4,
    )
    with torch.no_grad():
        assert_close(head_loss(features, weight, targets, rows, vocab_multiple), plain)


@pytest.mark.parametrize("vocab_multiple", [1, 8])
def test_a_bias_is_added_to_the_logits(vocab_multiple):
    torch.manual_seed(0)
    leaves = [torch.randn(rows, 8, requires_grad=True) for rows in (30, 21)]
    bias = torch.randn(21)
    targets = torch.randint(21, (30,))
    fused = head_loss(*leaves, targets, 7, vocab_multiple, bias=bias)
    plain = F.cross_entropy(F.linear(*leaves, bias), targets, reduction="sum")
    assert_close(fused, plain)
    assert_close(torch.autograd.grad(fused, leaves), torch.autograd.grad(plain, leaves))


def test_it_never_holds_all_the_logits():
    features, weight = torch.randn(512, 4, requires_grad=True), torch.randn(1000, 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        head_loss(features, weight, torch.zeros(512, dtype=torch.long), rows=32).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 32 * 1000 * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_sums_stay_in_fp32_and_a_loss_scale_is_safe(dtype):
    torch.manual_seed(0)
    features, weight = torch.randn(40, 8), torch.randn(21, 8, requires_grad=True)
    targets = torch.randint(21, (40,))
    with torch.autocast("cpu", dtype):
        loss = head_loss(features, weight, targets, rows=16, vocab_multiple=8)
    plain = F.cross_entropy(features @ weight.T, targets, reduction="sum")
    assert loss.dtype == torch.float32
    (scaled,) = torch.autograd.grad(65536 * loss, weight)
    assert_close(scaled / 65536, torch.autograd.grad(plain, weight)[0], atol=0.1, rtol=0.05)
