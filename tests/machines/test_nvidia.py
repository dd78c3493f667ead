"""NVIDIA's cards, by the rules that the simulated ones keep."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from steadygpt import GPTModule
from steadygpt.model.kernels.head_loss import head_loss
from steadygpt.model.probe import Probe, forward_of
from tests.helpers import ROOT
from tests.machines.simulated import SimulatedDevice, reset_tf32
from tests.support.run_state import curves, differences

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the real thing")
AUTO = "--trainer.accelerator=auto"
P100, T4, H100 = (6, 0), (7, 5), (9, 0)


# fp16


@pytest.mark.parametrize("rows", [4096, 1000])
def test_the_heads_gradient_is_right_where_its_sum_would_overflow_fp16(rows):
    torch.manual_seed(0)
    features = torch.randn(4096, 8)
    features[:, 0] = 200  # as a few of GPT-2's are
    weight = (0.01 * torch.randn(32, 8)).requires_grad_()
    targets = torch.randint(2, (4096,))  # as code is mostly spaces
    (plain,) = torch.autograd.grad(F.cross_entropy(features @ weight.T, targets), weight)
    with SimulatedDevice("cuda", T4), torch.autocast("cuda", torch.float16):
        loss = head_loss(features.to("cuda"), weight.to("cuda"), targets.to("cuda"), rows) / 4096
        gradient = torch.autograd.grad(loss, weight)[0].cpu()
    assert_close(gradient, plain, rtol=0.01, atol=1e-4)


@contextlib.contextmanager
def overflowing_on_a_t4(steps):
    """The gradients of these steps are infinite at any loss scale, and their loss is finite."""
    stock = GPTModule.loss

    def loss(module, batch):
        result = stock(module, batch)
        if result.requires_grad and module.global_step + 1 in steps:
            result.register_hook(lambda gradient: gradient * torch.inf)
        return result

    with SimulatedDevice("cuda", T4), mock.patch.object(GPTModule, "loss", loss):
        yield


@pytest.mark.slow
def test_skipped_steps_are_counted_exactly_across_a_resume(project):
    settings = [AUTO, "--trainer.max_steps=12"]
    with overflowing_on_a_t4({1, 2, 5, 9}):
        project.interrupt(5, *settings)
        assert project.record()["skipped_steps"] == 3
        assert "4 of 12 steps" in project.resume().ok().out
        project.fit(*settings).ok()
    assert project.record(0)["skipped_steps"] == project.record(1)["skipped_steps"] == 4
    assert differences(project.run(0), project.run(1)) == []
    norms = curves(project.run())["grad_norm"]
    assert [step for step, norm in norms if not math.isfinite(norm)] == [1, 2, 5, 9]
    assert "NaN" not in project.steady("report", project.run(), "--json").ok().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "count"),
    [
        (["--trainer.max_steps=6"], "6 of 6 steps"),
        (["--trainer.max_steps=40"], "31 of 31 steps"),  # it does not wait for the end
        (["--trainer.max_steps=40", "--early_stopping.patience=1"], "8 of 8 steps"),
    ],
)
def test_a_run_that_skips_most_steps_fails_and_its_remedy_works(project, settings, count):
    with overflowing_on_a_t4(range(100)):
        result = project.fit(AUTO, "--early_stopping.patience=null", *settings)
    result.refused(count, "overflowed in fp16", "--trainer.precision 32-true", status=1)
    assert "Finished" not in result.out
    assert project.record()["status"] == "failed"
    with SimulatedDevice("cuda", T4):
        project.fit(AUTO, *settings, "--trainer.precision=32-true").ok()
    assert project.record(1)["skipped_steps"] == 0


# TF32


class Convolved(nn.Module):
    def __init__(self, vocab_size: int, context_length: int):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 16)
        self.layers = nn.ModuleList(nn.Conv1d(16, 16, 3) for _ in range(3))
        self.head = nn.Linear(16, vocab_size, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens).mT
        for layer in self.layers:
            x = layer(F.pad(x, (2, 0)))
        return self.head(x.mT)


class Recurrent(nn.Module):
    def __init__(self, vocab_size: int, context_length: int):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 16)
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, vocab_size, bias=False)

    def forward(self, tokens):
        return self.head(self.gru(self.embedding(tokens))[0])


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
@pytest.mark.parametrize("kind", [Convolved, Recurrent])
def test_a_network_that_trained_under_cudnns_tf32_is_itself_on_a_cpu(project, steady, kind):
    name = f"{__name__}.{kind.__name__}"
    settings = ["--trainer.max_steps=4", "--trainer.precision=32-true", f"--model.network={name}"]
    with SimulatedDevice("cuda", H100):
        project.fit(AUTO, *settings).ok()
    steady("generate", project.run(), "--network", name, "--max_new_tokens=2").ok()
    saved = project.saved()
    network = kind(saved["hyper_parameters"]["vocab_size"], 16)
    network.load_state_dict({k.partition(".")[2]: v for k, v in saved["state_dict"].items()})
    assert Probe(**saved["steadygpt"]["probe"]).gap(forward_of(network)) < 1e-5


def test_only_a_probe_that_was_stored_with_cudnns_tf32_is_allowed_its_rounding():
    torch.manual_seed(0)
    network = Convolved(50, 16)
    with SimulatedDevice("cuda", H100):
        network.to("cuda")
        probe = Probe.take(lambda tokens: network(tokens.to("cuda")), 50, 16)
        network.to("cpu")
    stored = Probe(probe.tokens, probe.columns, probe.logits, probe.rounding)
    assert stored.accepts_network(network)
    assert not probe.accepts_network(network)
    assert not stored.accepts_network(Convolved(50, 16))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("switch", "value"),
    [(torch.backends, "tf32"), (torch.backends.cuda.matmul, "tf32"), (torch.backends, "ieee")],
)
def test_tf32_may_be_set_by_torchs_newer_switches(project, steady, switch, value):
    settings = ["--trainer.max_steps=4", "--trainer.precision=32-true"]
    switch.fp32_precision = value
    try:
        project.fit(*settings).ok()
        assert switch.fp32_precision == value
        with SimulatedDevice("cuda", H100):
            project.fit(AUTO, *settings).ok()
            assert torch.backends.cuda.matmul.fp32_precision == value
            assert torch.get_float32_matmul_precision()  # Lightning reads it, and it may raise
    finally:
        reset_tf32()
    steady("generate", project.run(1), "--max_new_tokens=2").ok()


def test_a_probe_leaves_the_switches_following_the_general_one():
    forward_of(nn.Embedding(4, 4))(torch.zeros(1, 1, dtype=torch.long))
    torch.backends.fp32_precision = "tf32"
    try:
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        reset_tf32()


# cuDNN and Triton


@pytest.mark.slow_after_first
@pytest.mark.parametrize("fast_gpu", ["auto", "false"])
def test_on_an_h100_chats_of_many_widths_take_no_cudnn(project, fast_gpu):
    chats = [f"--data.path={ROOT}/configs/texts/ferry_chats.jsonl", "--data.context_length=400"]
    with SimulatedDevice("cuda", H100) as device:
        project.fit(AUTO, *chats, "--trainer.max_steps=4", f"--model.fast_gpu={fast_gpu}").ok()
    assert device.cudnn_shapes == set()
    assert torch.backends.cuda.cudnn_sdp_enabled()  # for the rest of the process


def test_on_an_h100_text_gives_cudnn_one_shape(project):
    with SimulatedDevice("cuda", H100) as device:
        project.fit(AUTO, "--trainer.max_steps=4").ok()
    assert len(device.cudnn_shapes) == 1


def test_a_pascal_card_does_not_compile(project):
    is_long = mock.patch.dict("steadygpt.training.devices.fast_paths.REPAID_AFTER_FLOPS", cuda=0)
    with SimulatedDevice("cuda", P100, cuda="12.6"), is_long:
        project.fit(AUTO, "--trainer.max_steps=4").ok()
        project.fit(AUTO, "--model.compile=true").refused("too old for Triton")
    assert project.record()["fast_paths"] == {"taken": ["cast_once", "host_ahead"], "left_out": {}}


# Checks


def test_a_probe_that_cannot_be_taken_does_not_end_the_run(project):
    no_room = mock.patch.object(Probe, "take", side_effect=torch.OutOfMemoryError)
    with SimulatedDevice("cuda", H100), no_room:
        project.fit(AUTO, "--trainer.max_steps=4").ok()
    assert project.saved()["steadygpt"]["probe"] is None
