"""Run by test_triton.py in a process of their own, since Triton reads its mode at import."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from steadygpt.model.kernels import triton_loss
from steadygpt.model.kernels.head_loss import head_loss
from tests.distributed.job import largest_gap
from tests.helpers import STORY, TUNED
from tests.support.run_state import differences

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@settings(max_examples=15)
@given(
    vocab_size=st.integers(2, 700),
    padding=st.integers(0, 63),
    scale=st.sampled_from([1.0, 100.0]),  # at 100 a target's probability rounds to zero
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
@example(vocab_size=50257, padding=47, scale=3.0, dtype=torch.bfloat16)
@example(vocab_size=8192, padding=1, scale=3.0, dtype=torch.float16)  # a block of padding alone
def test_the_kernel_gives_cross_entropy_and_its_gradient(vocab_size, padding, scale, dtype):
    torch.manual_seed(vocab_size)
    logits = (scale * torch.randn(3, vocab_size + padding)).to(DEVICE, dtype)
    targets = torch.tensor([[0], [vocab_size // 2], [vocab_size - 1]], device=DEVICE)
    exact = logits.double().requires_grad_()
    plain = F.cross_entropy(exact[:, :vocab_size], targets.flatten(), reduction="none")
    plain.sum().backward()
    losses, untouched = triton_loss.cross_entropy(logits.clone(), targets, vocab_size, False)
    assert torch.equal(untouched, logits)
    assert_close(losses.flatten(), plain.float(), atol=1e-4, rtol=1e-5)
    again, gradients = triton_loss.cross_entropy(logits, targets, vocab_size, True)
    assert torch.equal(again, losses)
    rounding = max(1e-5, torch.finfo(dtype).eps)
    assert_close(gradients.double(), exact.grad, atol=1e-6, rtol=rounding)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_logit_that_is_not_finite_shows_in_the_loss(bad):
    logits, targets = torch.tensor([[0.0, bad, 1.0]]), torch.tensor([[0]])
    assert not triton_loss.cross_entropy(logits.to(DEVICE), targets.to(DEVICE), 3, True)[
        0
    ].isfinite()


def test_the_head_gives_the_plain_gradients_over_slices_and_masked_targets():
    torch.manual_seed(0)
    inputs = [torch.randn(n, 8, device=DEVICE, requires_grad=True) for n in (11, 21)]
    targets = torch.randint(21, (11,), device=DEVICE)
    targets[2::3] = -100
    fast = head_loss(*inputs, targets, rows=4, vocab_multiple=8, one_pass=True)
    plain = F.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="sum")
    assert_close(fast, plain, atol=0.02, rtol=1e-3)
    assert_close(*(torch.autograd.grad(y, inputs) for y in (fast, plain)), atol=0.01, rtol=1e-3)


SHORT = [*TUNED, "--trainer.max_steps=4", "--model.warmup=1", "--data.batch_size=1"]
SHORT += ["--trainer.limit_val_batches=1", "--trainer.deterministic=true"]
SHORT += ["--trainer.accelerator", DEVICE, "--trainer.precision=32-true"]
SHORT += ["--data.tokenizer=bpe", "--data.bpe_vocab_size=1100", f"--data.path={STORY}"]  # fused


def test_the_default_takes_the_kernel_follows_the_plain_run_and_resumes_exactly(project):
    assert "the loss in one pass" in project.interrupt(3, *SHORT).out
    project.resume().ok()
    assert project.record()["fast_paths"]["taken"] == ["one_pass_loss", "host_ahead"]
    project.fit(*SHORT).ok()
    assert differences(project.run(0), project.run(1)) == []
    project.fit(*SHORT, "--model.fast_gpu=false").ok()
    assert largest_gap(project.run(1), project.run(2), "train_loss") < 1e-3


@pytest.mark.parametrize(
    ("spoil", "named", "setting"),
    [
        (lambda losses, errors, training: (losses + 0.02, errors), "loss is off", "auto"),
        (lambda losses, errors, training: (losses * training, errors), "loss is off", "auto"),
        (lambda losses, errors, training: (losses, errors * 1.02), "gradient of", "auto"),
        (lambda losses, errors, training: (losses, errors * torch.nan), "gradient of", "true"),
        (lambda losses, errors, training: 1 / 0, "raised ZeroDivisionError", "auto"),
    ],
)
def test_a_kernel_that_is_made_wrong_is_left_out(project, monkeypatch, spoil, named, setting):
    stock = triton_loss.cross_entropy
    monkeypatch.setattr(triton_loss, "cross_entropy", lambda *args: spoil(*stock(*args), args[3]))
    printed = project.fit(*SHORT, "--model.fast_gpu", setting).ok().err
    assert "left out: the loss in one pass" in printed and named in printed
    assert list(project.record()["fast_paths"]["left_out"]) == ["one_pass_loss"]
    project.fit(*SHORT, "--model.fast_gpu=false").ok()
    assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"], atol=0, rtol=0)
