"""Apple's GPU, by the rules that the simulated one keeps."""

import pytest
import torch
import torch.nn.functional as F
from packaging.requirements import Requirement
from torch import nn
from torch.testing import assert_close

from steadygpt.model import kernels
from steadygpt.model.kernels.head_loss import head_loss
from tests.helpers import ROOT
from tests.machines.simulated import SimulatedDevice

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
SHORT = ["--trainer.max_steps=4", "--trainer.accelerator=auto"]


class Attending(nn.Module):
    """Its attention has dropout, which Apple's GPU refuses where no gradient is needed."""

    looks_ahead_in_training = False

    def __init__(self, vocab_size: int, context_length: int):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 8)
        self.head = nn.Linear(8, vocab_size)

    def forward(self, tokens):
        x = self.embedding(tokens).unsqueeze(1)
        rate = 0.1 if self.training else 0.0
        is_causal = not (self.training and self.looks_ahead_in_training)
        mixed = F.scaled_dot_product_attention(x, x, x, dropout_p=rate, is_causal=is_causal)
        return self.head(mixed.squeeze(1))


class Leaking(Attending):
    looks_ahead_in_training = True


class NeedingGradients(Attending):
    """No device can try it in training mode."""

    def forward(self, tokens):
        logits = super().forward(tokens)
        if self.training:
            logits.register_hook(lambda gradient: gradient)
        return logits


def test_a_check_that_the_gpu_refuses_is_made_on_the_cpu(project):
    with SimulatedDevice("mps"):
        project.fit(*SHORT, f"--model.network={__name__}.Attending").ok()
        project.fit(*SHORT, f"--model.network={__name__}.Leaking").refused("in training mode")
    assert project.record()["device"] == "mps"
    assert project.record()["checks_not_made"] == {}


def test_a_check_that_no_device_can_make_is_recorded_and_the_run_goes_on(project):
    network = f"--model.network={__name__}.NeedingGradients"
    with SimulatedDevice("mps"):
        assert "looks ahead was not checked" in project.fit(*SHORT, network).ok().err
        project.resume(network, "--trainer.max_steps=8").ok()
    assert "raised RuntimeError" in project.record()["checks_not_made"]["causality"]


@pytest.mark.parametrize("window", [None, 3])
def test_a_frozen_block_has_dropout_in_its_attention(window):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8)
    plain = kernels.causal_attention(q, k, v, 0.0, window)
    with SimulatedDevice("mps"):
        inputs = [x.to("mps") for x in (q, k, v)]
        barely_dropped = kernels.causal_attention(*inputs, 1e-9, window).cpu()
        dropped = kernels.causal_attention(*inputs, 0.5, window).cpu()
    assert_close(barely_dropped, plain)
    assert not torch.allclose(dropped, plain)


def test_on_macos_14_a_batch_of_several_slices_has_the_right_gradient():
    torch.manual_seed(0)
    features = torch.randn(64, 8, requires_grad=True)
    weight = torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(50, (64,))
    targets[::5] = -100
    plain = F.cross_entropy(features @ weight.T, targets, reduction="sum")
    with SimulatedDevice("mps", torch_version="2.13.0", macos=14):
        loss = head_loss(features.to("mps"), weight.to("mps"), targets.to("mps"), rows=16)
        gradients = [each.cpu() for each in torch.autograd.grad(loss, (features, weight))]
    assert_close(gradients, list(torch.autograd.grad(plain, (features, weight))))


def test_under_an_older_torch_the_gpu_is_taken_only_on_request_and_with_a_warning(project):
    with SimulatedDevice("mps", torch_version="2.13.0"):
        assert "the CPU does the work" in project.fit(*SHORT).ok().err
        assert "wrong results" in project.fit(*SHORT, "--trainer.accelerator=mps").ok().err
    assert [project.record(version)["device"] for version in (0, 1)] == ["cpu", "mps"]


def test_the_torch_that_is_pinned_for_a_mac_takes_its_gpu(project):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line.partition("#")[0]) for line in lines if line.startswith("torch==")]
    (pin,) = [each for each in pins if each.marker.evaluate({"sys_platform": "darwin"})]
    with SimulatedDevice("mps", torch_version=str(pin.specifier).removeprefix("==")):
        project.fit(*SHORT, "--model.fast_gpu=true").ok()
    assert project.record()["device"] == "mps"
    assert project.record()["fast_paths"]["taken"] == ["host_ahead"]  # and no kernel of ours
