"""The paths that only a CUDA card takes. They need no network."""

import copy
import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from steadygpt import GPTModule
from steadygpt.model import kernels
from tests.distributed.job import OVERLAYS, Job, largest_gap
from tests.helpers import SHAPES, STORY, TUNED, during_step, random_network
from tests.support.run_state import curves, differences

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_GPU = ["--trainer.accelerator", "cuda", "--model.dropout", 0, "--model.peak_lr", 0.005]


@pytest.fixture
def bf16():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bf16")


def test_it_trains_in_16_bits_with_fp32_weights_and_logs_its_utilization(project):
    seen = {}

    def look(module):
        seen.update(dtype=torch.get_autocast_dtype("cuda"), weight=next(module.parameters()))

    with during_step(3, look):
        project.fit(*ON_GPU).ok()
    assert seen["dtype"].itemsize == 2 and seen["weight"].dtype == torch.float32
    assert project.record()["device"] == "cuda" and torch.backends.cuda.matmul.allow_tf32
    assert all(0 < value < 1 for _, value in curves(project.run())["utilization"])
    (launch,) = json.loads((project.run() / "timing.json").read_text())["launches"]
    assert all(seconds >= 0 for epoch in launch["epochs"] for seconds in epoch["seconds"].values())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_it_follows_the_cpu_and_clips_the_true_gradient(
    project, request, monkeypatch, precision, optimizer
):
    if precision == "bf16-mixed":
        request.getfixturevalue("bf16")
    settings = [*ON_GPU, "--model.optimizer", optimizer, "--trainer.gradient_clip_val", 0.1]
    project.fit(*settings, "--trainer.accelerator", "cpu").ok()
    norms, stock = [], GPTModule.configure_gradient_clipping

    def clip(self, *arguments, **options):
        stock(self, *arguments, **options)
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())

    monkeypatch.setattr(GPTModule, "configure_gradient_clipping", clip)
    project.fit(*settings, "--trainer.precision", precision).ok()
    assert norms[-1] == pytest.approx(0.1, rel=1e-3)
    assert largest_gap(project.run(0), project.run(1), "train_loss") < 0.1


@pytest.mark.parametrize("shape", SHAPES)
def test_flash_attention_and_the_padded_head_give_the_cpus_loss(shape, bf16):
    network, tokens = random_network(shape).train(), torch.randint(50, (2, 4, 12))
    on_gpu = copy.deepcopy(network).cuda()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.autocast("cuda", torch.bfloat16):
        loss = on_gpu.loss(*tokens.cuda())
    loss.backward()
    assert loss.item() == pytest.approx(network.loss(*tokens).item(), rel=0.02)
    assert all(parameter.grad.isfinite().all() for parameter in on_gpu.parameters())


def test_forward_and_backward_never_wait_for_the_device():
    network, tokens = random_network("llama").cuda().train(), torch.randint(50, (2, 4, 12)).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        network.loss(*tokens).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert network.head.weight.grad.is_cuda


def test_compiled_training_follows_eager_training(project):
    project.fit(*ON_GPU).ok()
    project.fit(*ON_GPU, "--model.compile", "true").ok()
    assert largest_gap(project.run(0), project.run(1), "train_loss") < 0.05


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_the_fast_paths_prove_themselves_and_follow_the_plain_ones(project, compiled):
    settings = [*ON_GPU, *TUNED, "--model.emb_dim=128"]  # heads of 64, which cuDNN takes
    project.fit(*settings, "--model.fast_gpu=false").ok()
    out = project.fit(*settings, "--model.compile", compiled).ok().out
    assert project.record(1)["fast_paths"]["left_out"] == {}
    assert "weights cast once a step" in out
    for tag in ("train_loss", "val_loss"):
        assert largest_gap(project.run(0), project.run(1), tag) < 0.05


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_deterministic_resumes_on_the_same_bits_with_every_fast_path(project, compiled):
    settings = [*ON_GPU, *TUNED, "--model.compile", compiled]
    # Long enough that attention's backward pass adds up several blocks.
    settings += ["--data.path", STORY, "--data.context_length=512", "--model.emb_dim=128"]
    settings += ["--trainer.deterministic=true", "--model.dropout=0.1"]
    project.interrupt(18, *settings)
    project.resume().ok()
    project.fit(*settings).ok()
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grouped_queries_never_hold_the_scores(dtype):
    heads, time = 8, 4096
    q, k, v = (
        torch.randn(1, count, time, 64, device="cuda", dtype=dtype, requires_grad=True)
        for count in (heads, 2, 2)
    )
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kernels.causal_attention(q, k, v, 0.0).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < heads * time**2 * dtype.itemsize / 2


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_each_overlay_resumes_one_process_over_nccl(project, overlay):
    settings = [*ON_GPU, "--trainer.precision", "32-true"]
    project.fit(*settings).ok()
    project.interrupt(6, *settings)
    processes = min(2, torch.cuda.device_count())
    job = Job.fit(project, *settings, *OVERLAYS[overlay], "--auto_resume", processes=processes)
    job.ends_with(0)
    assert largest_gap(project.run(0), project.run(1), "train_loss") < 0.01


@pytest.mark.needs_addon("review")
def test_a_product_is_timed_and_not_its_launch():
    from steadygpt.addons.review.device_bench import Device

    device = Device(torch.device("cuda"))
    small, large = (device.time(device.product(size, "float32")).median for size in (2048, 8192))
    assert large > 8 * small  # 64 times the work, where a launch would cost the same
