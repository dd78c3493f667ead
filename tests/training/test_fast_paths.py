"""What `model.fast_gpu` turns on, as far as a CPU takes it, against the plain computation."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from benchmarks.run_state import curves, differences
from steadygpt.training.fast_paths import FastPaths
from steadygpt.training.module import GPTModule
from tests.distributed.job import largest_gap
from tests.helpers import SHAPES, TUNED, random_network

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
    with mock.patch("steadygpt.training.fast_paths._prefers_cudnn", return_value=True):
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
