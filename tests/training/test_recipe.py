import math
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from steadygpt import GPTModule, load
from steadygpt.optim import Schedule
from steadygpt.training.scores.metrics import TextScores
from tests.helpers import corpus_of, during_step
from tests.support.run_state import curves, differences


def values(run, tag):
    return [value for _, value in curves(run)[tag]]


def steps(run, tag):
    return [step for step, _ in curves(run)[tag]]


def gradients_applied(project, *arguments):
    """At each step, what the optimizer is given, after clipping."""
    seen, stock = [], GPTModule.configure_gradient_clipping

    def spy(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        seen.append(torch.cat([p.grad.flatten() for p in self.parameters()]))

    with mock.patch.object(GPTModule, "configure_gradient_clipping", spy):
        project.fit(*arguments).ok()
    return torch.stack(seen)


def test_the_logged_rate_rises_in_a_line_and_falls_by_a_cosine(unbroken):
    falling = [0.001 + 0.019 * (1 + math.cos(math.pi * i / 20)) / 2 for i in range(20)]
    assert values(unbroken.run(), "lr") == pytest.approx([0, 0.005, 0.01, 0.015, *falling])
    assert unbroken.saved()["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.001)


def test_warmup_stable_decay_holds_the_peak_and_then_falls_in_a_line():
    schedule = Schedule(0, 1, 0.2, warmup_steps=2, horizon=10, decay="wsd", cooldown_fraction=0.5)
    expected = [0, 0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]
    assert [schedule.rate(step) for step in range(12)] == pytest.approx(expected)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("arguments", "validated_at"),
    [
        ("--trainer.max_epochs 3 --trainer.val_check_interval null", [10, 20, 28]),  # 3 x 56 / 6
        ("--trainer.max_epochs 1 --trainer.val_check_interval 0.5", [5, 10]),
        (
            "--trainer.max_epochs 3 --trainer.val_check_interval null "
            "--trainer.check_val_every_n_epoch 2",
            [19, 28],
        ),
        ("--trainer.max_epochs 3 --trainer.max_steps 7 --trainer.val_check_interval 5", [3, 6, 7]),
        ("--trainer.max_epochs 2 --trainer.limit_train_batches 6", [4, 6]),
    ],
)
def test_the_length_and_the_validations_are_right_under_accumulation(
    project, arguments, validated_at
):
    project.fit("--trainer.max_steps", -1, "--model.warmup", 0.25, *arguments.split()).ok()
    total, rates = validated_at[-1], values(project.run(), "lr")
    assert steps(project.run(), "val_loss") == validated_at
    assert (project.record()["step"], len(rates)) == (total, total)
    assert rates.index(max(rates)) == total // 4
    assert project.saved()["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.001)


def test_batch_8_equals_batch_2_accumulated_four_times_across_an_epochs_end(project):
    shared = "--model.dropout 0 --data.stride 17 --trainer.max_steps 16 --model.peak_lr 0.003"
    whole, accumulated = (
        gradients_applied(
            project,
            *shared.split(),
            "--data.batch_size",
            size,
            "--trainer.accumulate_grad_batches",
            8 // size,
        )
        for size in (8, 2)
    )  # 53 windows, so the seventh step spans two epochs
    assert_close(accumulated, whole, atol=1e-5, rtol=1e-3)
    for tag in ("train_loss", "grad_norm"):
        assert values(project.run(1), tag) == pytest.approx(values(project.run(0), tag), rel=1e-5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("after_warmup", [False, True])
def test_clipping_applies_when_asked_and_the_norm_before_it_is_logged(
    project, after_warmup, precision
):
    arguments = f"--trainer.gradient_clip_val 0.1 --model.clip_after_warmup {after_warmup}"
    arguments += f" --trainer.max_steps 6 --trainer.precision {precision}"
    applied = gradients_applied(project, *arguments.split()).norm(dim=1).tolist()
    logged, free = values(project.run(), "grad_norm"), 4 * after_warmup
    assert min(logged) > 0.2
    assert applied == pytest.approx(logged[:free] + [0.1] * (6 - free), rel=1e-4)


def test_clipping_by_value(project):
    arguments = "--trainer.gradient_clip_val 0.01 --trainer.gradient_clip_algorithm value"
    assert gradients_applied(project, *arguments.split()).abs().max() == pytest.approx(0.01)


@pytest.mark.parametrize("decay_all", [False, True])
def test_adamw_is_fused_and_spares_norms_and_biases_by_default(project, decay_all):
    optimizers = []
    with during_step(1, lambda module: optimizers.extend(module.trainer.optimizers)):
        project.fit(f"--model.decay_all={decay_all}", "--trainer.max_steps=4").ok()
    (optimizer,) = optimizers
    assert type(optimizer) is torch.optim.AdamW
    for group in optimizer.param_groups:
        assert group["fused"]
        for parameter in group["params"]:
            assert group["weight_decay"] == (0.1 if parameter.ndim == 2 or decay_all else 0)


@pytest.mark.slow
def test_the_same_seed_gives_the_same_run_and_sampling_does_not_disturb_it(project, unbroken):
    project.fit("--sample.max_new_tokens", 0, "--trainer.num_sanity_val_steps", 2).ok()
    assert differences(project.run(), unbroken.run()) == []
    project.fit("--seed_everything", 8).ok()
    assert "weights" in differences(project.run(1), unbroken.run())


def test_each_batch_draws_its_own_dropout(project):
    seeds, stock = [], GPTModule.training_step

    def spy(self, batch):
        seeds.append(torch.initial_seed())
        return stock(self, batch)

    with mock.patch.object(GPTModule, "training_step", spy):
        project.fit().ok()
    assert len(set(seeds)) == 48


@pytest.mark.parametrize("batch_size", [1, 4, 100])
def test_validation_is_the_exact_mean_over_tokens_at_any_batch_size(steady, unbroken, batch_size):
    scores = steady(
        "validate", "--ckpt_path", unbroken.last, "--data.batch_size", batch_size, "--json"
    ).json()
    network = load(unbroken.last).network
    tokens = torch.tensor(corpus_of(unbroken.text).tokens("val").tolist())
    logits = torch.cat([network(window[None])[0] for window in tokens[:-1].split(16)])
    loss = F.cross_entropy(logits, tokens[1:]).item()
    expected = {
        "val_loss": loss,
        "val_perplexity": math.exp(loss),
        "val_bits_per_byte": loss / math.log(2),
    }
    assert scores == pytest.approx(expected, rel=1e-5)


def test_the_metric_sums_in_float64_also_in_a_module_that_has_been_cast():
    metric = TextScores().to(torch.bfloat16)
    metric.add(torch.tensor(2.0**24), torch.tensor(2**23), 4 * 2**23)
    for _ in range(1000):  # each of which float32 would round away
        metric.add(torch.tensor(1.0, dtype=torch.bfloat16), torch.tensor(0), 0)
    loss = (2**24 + 1000) / 2**23
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss / 4 / math.log(2)}
    assert {k: v.item() for k, v in metric.compute().items()} == pytest.approx(expected, rel=1e-7)


def test_the_validation_loss_falls(unbroken):
    assert all(a > b for a, b in pairwise(values(unbroken.run(), "val_loss")[:4]))


def test_a_partial_validation_counts_the_bytes_that_it_scored(project):
    Path("val.txt").write_text("the and " * 40 + "qzx" * 200)
    flags = "--data.tokenizer=bpe", "--data.bpe_vocab_size=300", "--data.val_path=val.txt"
    project.fit(*flags, "--trainer.limit_val_batches=1").ok()
    tokenizer, record = load(project.run()).tokenizer, project.record()
    scored = tokenizer.encode(Path("val.txt").read_text())[1:49]  # 3 windows of 16
    bits = record["best_val_loss"] * 48 / len(tokenizer.decode(scored)) / math.log(2)
    assert record["best_val_bits_per_byte"] == pytest.approx(bits)
