import re
from pathlib import Path

import pytest
import yaml
from pytest import approx

from steadygpt import GPT
from steadygpt.addons.review.checks import CHECKS
from steadygpt.addons.review.data_checks import effective_tokens
from tests.commands.test_launching import python
from tests.helpers import ROOT, unavailable

SOUND = """
parameters: 1.3B
layers: 24
emb_dim: 2048
vocab_size: 32k
tokens: 26B
sources: {web: 80%, code: 20%}
dedup: minhash
quality_filter: true
val_overlap: 0.1%
context_length: 2048
batch_size: 4
global_batch_size: 512
gpu: A100
utilization: 40%
nodes: 2
devices_per_node: 8
zero_stage: 1
precision: bf16
gradient_clip: 1.0
warmup_steps: 500
decay_steps: 24800
checkpoint_minutes: 60
validate_every: 1000
val_tokens: 10M
test_tokens: 10M
plan: {from_scratch: No open model knows this language.}
"""


@pytest.fixture
def review(steady):
    """The findings by check, for a plan of these keys on top of `base`."""

    def run(base="{}", **keys):
        Path("plan.yaml").write_text(yaml.safe_dump(yaml.safe_load(base) | keys))
        return by_check(steady("review", "--plan", "plan.yaml", "--json"))

    return run


def by_check(result):
    found = result.json()
    return {finding["check"]: finding for finding in found["findings"]} | found


def test_a_sound_plan_passes_and_has_a_budget(review, steady):
    found = review(SOUND)
    assert found["passes"] and [f["check"] for f in found["findings"]] == list(CHECKS)
    assert all(finding["source"] and finding["message"] for finding in found["findings"])
    assert found["budget"]["flops"] == approx(6 * 1.3e9 * 26e9)
    assert found["budget"]["seconds"] == approx(6 * 1.3e9 * 26e9 / (16 * 312e12 * 0.4))
    steady("review", "--plan", "plan.yaml", "--strict").ok()


def test_too_few_tokens_and_tensor_parallel_across_nodes_are_both_challenged(review, steady):
    cluster = {"nodes": 2, "devices_per_node": 8, "zero_stage": 2, "tensor_parallel": 16}
    found = review(parameters="50B", tokens="400B", **cluster)
    ratio, split = found["tokens_per_parameter"], found["parallelism"]
    assert ratio["status"] == split["status"] == "warn"
    assert ratio["message"].startswith("8.0 tokens") and "20B" in ratio["remedy"]
    assert "across nodes" in split["message"]
    assert steady("review", "--plan", "plan.yaml", "--strict").status == 1


@pytest.mark.parametrize(
    ("parameters", "tokens", "status"),
    [("70B", "1.4T", "ok"), ("280B", "300B", "warn"), ("8e9", 15_000_000_000_000, "warn")],
)
def test_chinchilla_passes_the_ratio_and_gopher_does_not(review, parameters, tokens, status):
    assert review(parameters=parameters, tokens=tokens)["tokens_per_parameter"]["status"] == status


def test_repeats_are_discounted():
    assert effective_tokens(50, 100) == 50 and effective_tokens(400, 100) == approx(372.6, abs=0.1)
    assert effective_tokens(1e9, 100) == approx(1639)


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120.0), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_the_zero_papers_figures(review, stage, gigabytes):
    cluster = {"nodes": 8, "devices_per_node": 8, "device_memory_gb": 80}
    memory = review(parameters="7.5B", zero_stage=stage, precision="fp16", **cluster)["memory"]
    assert f"needs {gigabytes} GB" in memory["message"]
    assert memory["status"] == ("ok" if stage else "fail")
    assert "fits is ZeRO stage 1" in memory["message"] + memory["remedy"]


@pytest.mark.parametrize(
    ("check", "change", "status", "words"),
    [
        ("data", {"sources": ["web", "code"]}, "unstated", "share"),
        ("dedup", {"dedup": False}, "warn", "not removed"),
        ("dedup", {"val_overlap": 0.2}, "warn", "20.0%"),
        ("tokenizer", {"vocab_size": "256k"}, "warn", "81% of the parameters"),
        ("tokens_per_parameter", {"unique_tokens": "1B"}, "warn", "too few"),
        ("memory", {"batch_size": 64}, "fail", "has 80.0 GB"),
        ("memory", {"gpu": None}, "unstated", "device_memory_gb"),
        ("parallelism", {"pipeline_parallel": 3}, "fail", "do not make 16"),
        ("parallelism", {"data_parallel": 8}, "fail", "do not make 16"),
        ("precision", {"loss_scaling": "dynamic"}, "warn", "8 exponent bits"),
        ("precision", {"precision": "fp16", "loss_scaling": False}, "warn", "5 exponent bits"),
        ("precision", {"precision": "16-mixed"}, "unstated", "needs loss scaling"),
        ("precision", {"precision": "bf16-true"}, "warn", "rounded away"),
        ("precision", {"master_weights": False, "stochastic_rounding": True}, "ok", "bf16"),
        ("precision", {"gpu": "V100"}, "fail", "no bf16"),
        ("clipping", {"gradient_clip": None}, "unstated", "clipping"),
        ("clipping", {"gradient_clip": False}, "warn", "not clipped"),
        ("clipping", {"parameters": "280B"}, "warn", "0.25"),
        ("schedule", {"warmup_steps": 0}, "warn", "no warmup"),
        ("schedule", {"decay_steps": 50_000}, "warn", "102% longer"),
        ("checkpoints", {"hours_between_failures": 2, "save_seconds": 9}, "warn", "every 6 min"),
        ("checkpoints", {"disk_gb": 20}, "fail", "31.2 GB"),
        ("validation", {"patience": 30}, "warn", "never stop"),
        ("validation", {"test_tokens": 0}, "warn", "no test set"),
        ("from_scratch", {"plan": None}, "unstated", "fine-tuning"),
    ],
)
def test_each_flaw_is_found_by_its_check(review, check, change, status, words):
    finding = review(SOUND, **change)[check]
    assert finding["status"] == status and words in finding["message"] + finding["remedy"]
    assert bool(finding["remedy"]) == (status != "ok")


def test_a_reason_answers_a_challenge_but_cannot_excuse_what_will_not_run(review, steady):
    reasons = {"tokens_per_parameter": "Cheap to serve | <b>", "memory": "Trust me."}
    found = review(SOUND, tokens="1T", device_memory_gb=4, plan=reasons)
    assert found["tokens_per_parameter"]["status"] == "ok" and found["memory"]["status"] == "fail"
    assert "Accepted: Cheap to serve" in found["tokens_per_parameter"]["message"]
    markdown = steady("review", "--plan", "plan.yaml", "--markdown").ok().out
    assert r"serve \| \<b\>" in markdown and "| accepted |" in markdown


def test_a_plan_with_only_a_total_cost_is_not_reviewable(review):
    found = review(total_cost="$5M")
    assert {finding["status"] for finding in found["findings"]} == {"unstated"}
    done = python("-X", "importtime", "-m", "src.cli", "review", "--plan", Path.cwd() / "plan.yaml")
    assert "not reviewable" in done.stdout and "$5M" in done.stdout and "torch" not in done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("paramters: 1B", "Did you mean parameters?"),
        ("tokens: lots", "like 1.5, 50B or 5e10"),
        ("zero_stage: 4", "up to 3"),
        ("nodes: 0", "whole number"),
        ("precision: fp9", "bf16"),
        ("tokens: 1B\ntokens: 2B", "twice"),
        ("plan: {memroy: x}", "Did you mean memory?"),
        ("model: {n_layers: 2}", "--config"),
    ],
)
def test_mistakes_in_a_plan(steady, text, words):
    Path("plan.yaml").write_text(text)
    steady("review", "--plan", "plan.yaml").refused(words)


@pytest.mark.slow
def test_a_config_is_measured_and_its_parameters_counted_without_memory(project, monkeypatch):
    monkeypatch.delattr(GPT, "materialize")
    huge = ["--model.n_layers", "96", "--model.emb_dim", "12288", "--model.n_heads", "96"]
    found = by_check(project.steady("review", "--config", project.config, *huge, "--json"))
    assert (
        "174B parameters" in found["memory"]["working"][0] and found["memory"]["status"] == "fail"
    )
    unseen = 257 - len(set(project.text.read_bytes()[:909]))
    assert f"{unseen} tokens are never seen in training" in found["tokenizer"]["working"]
    project.fit(*huge, "--trainer.precision=32").refused("Each device needs 2.", "smaller model")
    assert not project.run().exists()


def test_a_step_is_measured_on_request(project):
    found = project.steady("review", "--config", project.config, "--measure", "--json").json()
    assert found["budget"]["seconds"] == approx(24 * found["budget"]["step_seconds"])


def test_fit_says_in_a_few_lines_what_matters_unless_it_has_a_reason(project):
    flags = "--trainer.max_steps=8", "--model.warmup=0"
    assert re.search("^Review +There is no warmup", project.fit(*flags).ok().out, re.M)
    assert "There is no warmup" not in project.fit(*flags, "--plan.schedule=It is short.").ok().out


def test_a_config_can_give_a_reason_for_each_check(project):
    reasons = [f"--plan.{check}=It is a test." for check in CHECKS]
    project.steady("review", "--config", project.config, "--strict", *reasons).ok()


SHIPPED = [p.stem for p in sorted((ROOT / "configs").glob("*.yaml")) if "data:" in p.read_text()]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_passes_strictly(steady, request, name):
    arguments = ["review", "--config", f"configs/{name}.yaml", "--strict"]
    if name == "gpt_small":  # which gives no reasons, and trains a tiny model on one story
        checks = ("tokens_per_parameter", "validation", "from_scratch")
        arguments += [f"--plan.{check}=It is a first run." for check in checks]
    if name in ("the_verdict", "finetune_gpt2", "finetune_chat", "gpt2_124m"):
        request.getfixturevalue("gpt2_tokenizer")
    if name == "the_verdict" or name.startswith("shakespeare"):  # in place of the download
        text = request.getfixturevalue("verdict")
        text = text if name == "the_verdict" else text.with_name("tinyshakespeare.txt")
        if not text.exists():
            unavailable(f"{text.name} is not among the reference texts")
        arguments += ["--data.path", text]
    steady(*arguments).ok()
    if name in ("gpt_small", "gpt2_124m"):
        for overlay in ("ddp", "zero", "fsdp"):
            steady(*arguments, "--config", f"configs/{overlay}.yaml").ok()


def test_the_copy_for_a_background_save_is_counted(project):
    def needed(background):
        flags = "--config", project.config, f"--checkpoint.background={background}", "--json"
        return project.steady("review", *flags).json()["budget"]["memory_bytes"]

    project.fit("--trainer.max_steps=4").ok()
    assert needed("true") - needed("false") == 12 * project.record()["parameters"]
    assert needed("auto") == needed("false")  # so small a file is written at once
