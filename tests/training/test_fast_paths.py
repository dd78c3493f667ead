"""What `model.fast_gpu` turns on, as far as a CPU takes it, against the plain computation."""

import copy
import random
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer
from torch.testing import assert_close

from steadygpt import GPT, GPTModule
from steadygpt.model import kernels
from steadygpt.model.kernels.blocks import CUDNN_FIRST
from steadygpt.training.devices import fast_paths, fast_trial, path_comparison
from steadygpt.training.devices.fast_paths import FastPaths
from steadygpt.training.network import network_checks
from tests.distributed.job import OVERLAYS, Job, largest_gap
from tests.helpers import SHAPES, TUNED, posix_only, random_network
from tests.support.run_state import curves, differences

MIXED = [*TUNED, "--trainer.precision=bf16-mixed", "--trainer.max_steps=8"]


def loss_and_gradients(network, paths):
    network, batches = copy.deepcopy(network).train(), torch.arange(72).view(2, 3, 12) % 50
    paths.apply(network, (3, 12))
    paths.begin_step(network)
    for tokens in batches:
        with torch.autocast("cpu", torch.bfloat16):
            loss = network.loss(tokens, tokens.flip(1))
        loss.backward()
    paths.end_step(network)
    return loss, {name: parameter.grad for name, parameter in network.named_parameters()}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "paths", [FastPaths(cast_once=torch.bfloat16), FastPaths(cudnn_attention=True)], ids=str
)
def test_casting_once_and_preferring_cudnn_change_no_bit(shape, paths):
    network = random_network(shape)
    plain = loss_and_gradients(network, FastPaths())
    assert_close(loss_and_gradients(network, paths), plain, atol=0, rtol=0)


def test_a_run_that_casts_once_and_reads_late_is_the_plain_run(project):
    rarely = [*MIXED, "--trainer.log_every_n_steps=3", "--trainer.gradient_clip_val=0.1"]
    assert "weights cast once a step" in project.fit(*rarely, "--model.fast_gpu=true").ok().out
    project.fit(*rarely).ok()
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.slow
def test_compiled_with_every_path_it_follows_the_eager_run_and_resumes_exactly(project, compiler):
    plain = [*MIXED, "--model.dropout=0", "--trainer.deterministic=true"]
    fast = [*plain, "--model.fast_gpu=true", "--model.compile=true"]
    with mock.patch("steadygpt.training.devices.fast_paths._prefers_cudnn", return_value=True):
        assert "compiled validation" in project.interrupt(5, *fast).out
        project.resume().ok()
        project.fit(*fast).ok()
    assert differences(project.run(0), project.run(1)) == []
    project.fit(*plain).ok()
    for tag in ("train_loss", "val_loss", "grad_norm"):
        assert largest_gap(project.run(1), project.run(2), tag) < 0.03, tag


def test_a_loss_that_is_read_late_names_its_own_step_and_is_never_saved(project, monkeypatch):
    stock = GPTModule.on_after_backward

    def spoil(self):
        if self.global_step == 5:
            self.network.head.weight.grad.fill_(torch.nan)
        stock(self)

    monkeypatch.setattr(GPTModule, "on_after_backward", spoil)
    late = ["--model.fast_gpu=true", "--trainer.log_every_n_steps=4"]
    project.fit(*late, "--checkpoint.every_n_train_steps=7").refused("at step 6", status=1)
    assert project.saved()["global_step"] == curves(project.run())["train_loss"][-1][0] == 4


SHORT = [*MIXED, "--trainer.max_steps=3", "--model.warmup=1", "--model.fast_gpu=true"]


class Changed(GPT):
    pass


def other_attention(scale=1.0):
    """A stand-in for cuDNN that rounds differently, and is right at a scale of one."""
    stock = kernels.causal_attention

    def attention(q, k, v, rate, window):
        if torch._C._get_sdp_priority_order()[0] != int(CUDNN_FIRST[0]):
            return stock(q, k, v, rate)
        with torch.autocast("cpu", enabled=False):
            return stock(scale * q.float(), k.float(), v.float(), rate).to(v.dtype)

    return mock.patch.object(kernels, "causal_attention", attention)


@pytest.fixture
def cudnn(monkeypatch):
    monkeypatch.setattr(fast_paths, "_prefers_cudnn", lambda device: True)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("start", ["zero outputs", "lora", "subclass"])
def test_wrong_attention_is_left_out_though_zero_weights_hide_it(project, unbroken, cudnn, start):
    flags = {
        "zero outputs": ["--model.zero_init_outputs=true"],
        "lora": ["--model.init_from", unbroken.run(), "--model.lora_rank=2"],
        "subclass": ["--model.zero_init_outputs=true", f"--model.network={__name__}.Changed"],
    }[start]
    with other_attention():
        assert "left out" not in project.fit(*SHORT, *flags).ok().err
    assert "cudnn_attention" in project.record(0)["fast_paths"]["taken"]
    with other_attention(scale=1.2):
        assert "left out: cuDNN's attention" in project.fit(*SHORT, *flags).ok().err
    assert project.record(1)["fast_paths"]["taken"] == ["cast_once", "host_ahead"]
    project.fit(*SHORT, *flags, "--model.fast_gpu=false").ok()
    assert_close(project.weights(1), project.weights(2), atol=0, rtol=0)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choice_until_the_setting_changes(project, cudnn):
    with other_attention(scale=1.2):
        project.interrupt(1, *SHORT)
    chosen = project.record()["fast_paths"]
    assert project.saved()["steadygpt"]["fast_paths"] == chosen
    assert "cuDNN" not in project.resume().ok().out
    assert project.record()["fast_paths"] == chosen
    project.resume("--trainer.max_steps=4", "--model.fast_gpu=false").ok()
    assert project.record()["fast_paths"] == {"taken": [], "left_out": {}}
    assert "cuDNN" in project.resume("--trainer.max_steps=5", "--model.fast_gpu=true").ok().out


def test_a_resumed_run_drops_what_its_new_device_lacks(project):
    with mock.patch.object(fast_paths, "_prefers_cudnn", return_value=True):
        project.interrupt(1, *SHORT)
    assert "left out: cuDNN's attention" in project.resume().ok().err


def test_by_default_a_cpu_tries_nothing(project, monkeypatch):
    monkeypatch.setattr(path_comparison, "PathComparison", None)
    assert "Fast paths" not in project.fit(*MIXED).ok().out
    assert project.record()["fast_paths"] == {"taken": [], "left_out": {}}


def test_the_checks_leave_no_trace(cudnn):
    def state():
        gradients = [weight.grad for weight in module.parameters()]
        draws = torch.get_rng_state(), torch.tensor(random.getstate()[1])
        return copy.deepcopy((module.state_dict(), gradients, draws, module.network.training))

    module = GPTModule(50, 8, emb_dim=16, dropout=0.1, zero_init_outputs=True, fast_gpu=True)
    module.trainer = Trainer(accelerator="cpu", precision="bf16-mixed", logger=False)
    before = state()
    with mock.patch.object(fast_trial, "validation_shape", return_value=(2, 8)):
        assert fast_trial.proved_paths(module, compiled=False).cudnn_attention
    network_checks._check_causality(module.trainer, module)
    assert_close(state(), before, atol=0, rtol=0)


def with_cudnn():
    fast_paths._prefers_cudnn = lambda device: True


def with_wrong_cudnn():
    with_cudnn()
    other_attention(scale=1.2).start()


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_path_that_is_wrong_in_one_process_is_left_out_in_all(project, overlay):
    setups = {0: with_cudnn, 1: with_wrong_cudnn}
    job = Job.fit(project, *SHORT, *OVERLAYS[overlay], setups=setups).ok()
    assert "left out: cuDNN's attention" in job.output
    Job.fit(project, *SHORT, *OVERLAYS[overlay], "--model.fast_gpu=false").ok()
    assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"], atol=0, rtol=0)
