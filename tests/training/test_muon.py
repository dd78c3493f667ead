import pytest
import torch
from torch.testing import assert_close

from steadygpt.training.optimizers.muon import MuonAdamW, orthogonalize, orthogonalize_by_gram
from tests.helpers import TUNED, during_step


def plain_orthogonalize(matrix):
    """The iteration applied to the singular values, which is what it means."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ vh).float()


@pytest.mark.parametrize("method", [orthogonalize, orthogonalize_by_gram])
@pytest.mark.parametrize("rank", [3, 16])
def test_batched_orthogonalizing_matches_the_plain_one(method, rank):
    torch.manual_seed(0)
    batch = (
        torch.randn(3, 16, rank)
        @ torch.randn(3, rank, 40)
        * torch.tensor([1e-6, 1, 1e4]).view(3, 1, 1)
    )
    assert_close(
        method(batch), torch.stack([plain_orthogonalize(m) for m in batch]), atol=2e-3, rtol=0
    )
    assert torch.equal(method(torch.zeros(1, 4, 8)), torch.zeros(1, 4, 8))


@pytest.mark.parametrize("fused", [False, True])
def test_steps_match_plain_muon_and_torchs_adamw(fused):
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(8, 24), (24, 8), (8, 8), (8, 8), (5, 8)]]
    plain = [weight.clone() for weight in ours]
    groups = [
        {"params": ours[:4], "muon": True, "weight_decay": 0.1},
        {"params": ours[4:], "lr": 0.01, "weight_decay": 0.2},
    ]
    optimizer = MuonAdamW(groups, lr=0.05, momentum=0.9, fused=fused)
    adamw = torch.optim.AdamW(plain[4:], lr=0.01, weight_decay=0.2)
    momenta = [torch.zeros_like(weight) for weight in plain[:4]]
    for _ in range(4):
        for a, b in zip(ours, plain, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        adamw.step()
        for weight, momentum in zip(plain, momenta, strict=False):
            momentum.mul_(0.9).add_(weight.grad)
            update = plain_orthogonalize(weight.grad + 0.9 * momentum)
            weight.mul_(1 - 0.05 * 0.1).sub_(
                0.05 * max(1, len(weight) / weight.size(1)) ** 0.5 * update
            )
    assert_close(ours, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("neuron_norm", [False, True])
@pytest.mark.parametrize("split_rows", [None, [16, 4, 4]])
def test_normuon_and_split_matrices_match_the_plain_rule_for_each_part(neuron_norm, split_rows):
    torch.manual_seed(0)
    ours = torch.randn(24, 8)
    plain = list(ours.clone().split(split_rows or 24))
    group = {"params": [ours], "muon": True, "neuron_norm": neuron_norm, "split_rows": split_rows}
    optimizer = MuonAdamW([group], lr=0.05, momentum=0.9)
    momenta, sizes = [torch.zeros_like(w) for w in plain], [torch.zeros(len(w), 1) for w in plain]
    for _ in range(4):
        ours.grad = torch.randn_like(ours) * torch.rand(24, 1)
        optimizer.step()
        gradients = ours.grad.split(split_rows or 24)
        for weight, gradient, momentum, size in zip(plain, gradients, momenta, sizes, strict=True):
            momentum.mul_(0.9).add_(gradient)
            update = plain_orthogonalize(gradient + 0.9 * momentum)
            if neuron_norm:
                size.mul_(0.95).add_(0.05 * update.square().mean(1, keepdim=True))
                even = update / size.sqrt()
                update = even * update.norm() / even.norm()
            weight.sub_(0.05 * max(1, len(weight) / weight.size(1)) ** 0.5 * update)
    assert_close(ours, torch.cat(plain), atol=1e-4, rtol=0)


@pytest.mark.parametrize("neuron_norm", [False, True])
@pytest.mark.parametrize("convolution", [False, True])
@pytest.mark.parametrize("size", [(3, 12, 4), (1, 4, 12), (20, 2, 3, 3)])
def test_a_stack_steps_as_its_matrices_and_a_convolution_as_one(neuron_norm, convolution, size):
    def matrices(weight):
        return [weight.flatten(1)] if convolution else list(weight.flatten(0, -3))

    torch.manual_seed(0)
    whole = torch.randn(size)
    apart = [matrix.clone() for matrix in matrices(whole)]
    rule = {"muon": True, "neuron_norm": neuron_norm, "weight_decay": 0.1}
    groups = [rule | {"params": [whole], "convolution": convolution}, rule | {"params": apart}]
    optimizer = MuonAdamW(groups, lr=0.05)
    for _ in range(4):
        whole.grad = torch.randn(size) * torch.rand(*size[:-1], 1)
        for matrix, gradient in zip(apart, matrices(whole.grad), strict=True):
            matrix.grad = gradient.clone()
        optimizer.step()
    assert_close(matrices(whole), apart, atol=1e-5, rtol=0)


def test_normuon_leaves_a_matrix_with_no_gradient_alone():
    """As behind an output projection that starts at zero."""
    weight = torch.ones(6, 4)
    weight.grad = torch.zeros_like(weight)
    MuonAdamW([{"params": [weight], "muon": True, "neuron_norm": True}], lr=0.05).step()
    assert torch.equal(weight, torch.ones(6, 4))


def test_the_momentum_rises_in_a_line_and_q_k_and_v_are_split_by_their_heads(project):
    seen = []

    def look(module):
        seen.append(module.trainer.optimizers[0].param_groups[0]["momentum"])

    with during_step(2, look), during_step(8, look), during_step(14, look):  # the step before's
        project.fit(*TUNED, "--model.muon_momentum=0.95", "--model.muon_momentum_warmup=12").ok()
    assert seen == pytest.approx([0.85, 0.9, 0.95])
    groups = {
        group["name"]: group for group in project.saved()["optimizer_states"][0]["param_groups"]
    }
    assert groups["qkv"]["split_rows"] == [16, 8, 8] and groups["hidden"]["split_rows"] is None


def test_only_hidden_matrices_take_muon_steps_and_the_others_have_their_own_rates(project):
    rates = "--model.optimizer muon --model.embedding_lr 0.3 --model.head_lr 0.004"
    project.fit(*rates.split(), "--trainer.max_steps", 4).ok()
    groups = project.saved()["optimizer_states"][0]["param_groups"]
    assert [(g["name"], g["muon"], g["initial_lr"], len(g["params"])) for g in groups] == [
        ("hidden", True, 0.02, 3),
        ("qkv", True, 0.02, 1),
        ("embedding", False, 0.3, 2),
        ("head", False, 0.004, 1),
        ("vector", False, 0.004, 9),
    ]
