"""`mps` and `cuda`, as far as a machine without them can tell."""

import signal
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from steadygpt import GPTModule
from steadygpt.model import kernels
from steadygpt.training.optimizers.muon import MuonAdamW
from tests.helpers import TUNED, during_step, random_network
from tests.machines.simulated import SimulatedDevice, without_kernel_on_mps
from tests.support.run_state import curves, differences

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the real thing")
each_kind = pytest.mark.parametrize("kind", ["mps", "cuda"])
SHORT = ["--trainer.max_steps", 8, "--trainer.accelerator", "auto"]


@each_kind
@pytest.mark.parametrize("muon", [False, True])
def test_fake_tensors_take_an_update_with_no_value_read(kind, muon):
    with FakeTensorMode(), mock.patch("torch.cuda.is_bf16_supported", return_value=True):
        weights = [torch.empty(shape, device=kind) for shape in ((8, 24), (24, 8))]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        group = {"params": weights, "muon": True, "neuron_norm": True}
        optimizer = MuonAdamW([group], 0.01) if muon else torch.optim.AdamW(weights)
        module = mock.Mock(_waits_to_clip=lambda: False)
        GPTModule.configure_gradient_clipping(module, optimizer, 1.0, "norm")
        optimizer.step()
    moment = optimizer.state[weights[0]]["momentum" if muon else "exp_avg"]
    assert module.log.call_args.args[1].device.type == moment.device.type == kind


@each_kind
@pytest.mark.parametrize("recipe", [[], TUNED], ids=["adamw", "tuned"])
@pytest.mark.slow
def test_fit_generate_and_evaluate_give_the_cpus_results(project, steady, kind, recipe):
    settings = [*SHORT, *recipe, "--model.dropout", 0, "--trainer.precision", "32-true"]

    def use(run):
        greedy = ["--prompt", "The old", "--temperature", 0, "--max_new_tokens", 20]
        scores = steady("evaluate", run, "--text", project.text, "--json").json()
        return steady("generate", run, *greedy).ok().out, yaml.safe_dump(scores)

    project.fit(*settings, "--trainer.accelerator", "cpu").ok()
    on_cpu = use(project.run(0))
    with SimulatedDevice(kind) as device:
        assert "a GPU needs --trainer.deterministic true" in project.fit(*settings).ok().out
        assert use(project.run(0))[0] == on_cpu[0]
        scores = steady("validate", "--ckpt_path", project.run(1), "--json").json()
    assert project.record(1)["device"] == kind
    assert scores["val_loss"] == pytest.approx(project.record(0)["best_val_loss"], abs=0.02)
    assert torch.ops.aten.embedding_dense_backward.default in device.operations
    assert kind != "mps" or without_kernel_on_mps(device.operations) == []


@each_kind
@pytest.mark.slow
def test_a_run_with_dropout_and_every_fast_path_resumes_on_the_same_bits(project, kind):
    settings = [*SHORT, *TUNED, "--model.fast_gpu=true", "--trainer.deterministic=true"]
    with SimulatedDevice(kind), mock.patch("importlib.util.find_spec", return_value=None):
        assert "a GPU needs" not in project.interrupt(7, *settings, number=signal.SIGINT).out
        assert "cuDNN" not in project.resume().ok().out
        project.fit(*settings).ok()
    assert differences(project.run(0), project.run(1)) == []
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("fast", "waits"), [("false", 4), ("auto", 0)])
def test_with_fast_gpu_the_host_waits_only_on_a_step_that_is_logged(project, fast, waits):
    counts, rarely = [], ["--trainer.log_every_n_steps=8", "--trainer.val_check_interval=16"]
    with (
        SimulatedDevice("cuda") as device,
        mock.patch("importlib.util.find_spec", return_value=None),
        during_step(3, lambda module: counts.append(device.waits)),
        during_step(7, lambda module: counts.append(device.waits)),
    ):
        out = project.fit(*SHORT, *TUNED, *rarely, "--model.fast_gpu", fast).ok().out
    assert counts[1] - counts[0] == waits
    assert ("cuDNN's attention, weights cast once a step" in out) == (fast == "auto")
    assert [step for step, _ in curves(project.run())["train_loss"]] == [8]


def test_on_mps_a_recomputed_block_draws_the_same_dropout_masks():
    def gradients(network):
        torch.mps.manual_seed(2)
        network.zero_grad()
        network.loss(tokens, tokens).backward()
        return [
            parameter.grad.cpu() for parameter in network.parameters()
        ], torch.mps.get_rng_state()

    with SimulatedDevice("mps"):
        network = random_network("llama", dropout=0.2).train().to("mps")
        tokens = torch.randint(50, (3, 12)).to("mps")
        stored = gradients(network)
        network.checkpoint_activations()
        recomputed = gradients(network)
    assert_close(recomputed, stored, atol=0, rtol=0)


def test_on_a_mac_float64_is_refused(project):
    with SimulatedDevice("mps"):
        project.fit(*SHORT, "--trainer.precision=64-true").refused("no float64")


@pytest.mark.parametrize(
    ("capability", "dtype", "new", "grouped"),
    [
        ((9, 0), torch.bfloat16, 6, True),
        ((9, 0), torch.float32, 6, False),
        ((7, 5), torch.float16, 6, False),  # a T4
        ((9, 0), torch.bfloat16, 3, False),  # behind a cache, which takes a mask
    ],
)
def test_groups_are_passed_on_only_where_flash_attention_can_run(capability, dtype, new, grouped):
    torch.manual_seed(0)
    shapes = (2, 4, new, 8), (2, 2, 6, 8), (2, 2, 6, 8)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def result_and_gradients(device):
        mixed = kernels.causal_attention(*(x.to(device) for x in inputs), 0.0)
        return [x.cpu() for x in (mixed, *torch.autograd.grad(mixed.square().sum(), inputs))]

    plain = result_and_gradients("cpu")
    watching = mock.patch.object(
        F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention
    )
    with SimulatedDevice("cuda", capability), watching as attention:
        found = result_and_gradients("cuda")
    assert attention.call_args.kwargs["enable_gqa"] == grouped
    assert attention.call_args.args[1].size(1) == (2 if grouped else 4)
    assert_close(found, plain, atol=8 * torch.finfo(dtype).eps, rtol=8 * torch.finfo(dtype).eps)
