"""The changes that a researcher makes to a network, and how the run counts and shows them."""

import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import steadygpt
from steadygpt import GPTModule
from tests.distributed.job import OVERLAYS, Job
from tests.extending import edits
from tests.extending.test_module import EDITS, resumes_exactly, values
from tests.helpers import ROOT, TUNED, posix_only
from tests.support.run_state import curves

NO_STEP = "--trainer.max_time=00:00:00:00"
EXAMPLES = {
    "ExpertsGPT": ["--model=mine.Balanced", *TUNED],
    "ValueGPT": [*TUNED, "--model.activation_checkpointing=true"],
    "WindowGPT": ["--model.network.window=3"],
}


@pytest.fixture
def mine(project, monkeypatch):
    """The manual's examples, as the file that it says to put them in."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    assert max(example.count("\n") for example in examples) < 40
    (project.folder / "mine.py").write_text("\n".join(examples))
    monkeypatch.syspath_prepend(project.folder)


def example(name):
    settings = EXAMPLES[name]
    module = [each for each in settings if each.startswith("--model=")]
    return [*module, f"--model.network=mine.{name}", *(s for s in settings if s not in module)]


def uses_the_cache_for_the_right_text(model, count=12):
    """Fails if the greedy text is not that of a plain loop. True if it read single tokens."""
    tokens, lengths = list(b"The "), []
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model.network(torch.tensor([tokens]))[0, -1].argmax()))
    embedding = model.network.token_embedding
    with embedding.register_forward_pre_hook(lambda _, given: lengths.append(given[0].size(1))):
        assert "The " + model.generate("The ", count, temperature=0) == bytes(tokens).decode()
    return lengths[-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_manuals_example_resumes_and_generates_with_the_cache(project, monkeypatch, mine, name):
    resumes_exactly(project, monkeypatch, *example(name))
    losses = values(project.run(), "train_loss")
    assert losses[-1] < losses[0] - 1
    assert ("imbalance" in curves(project.run())) == (name == "ExpertsGPT")
    assert uses_the_cache_for_the_right_text(steadygpt.load(project.run(), network=f"mine.{name}"))
    export = ["export", project.run(), "--output=out", "--format=gguf", f"--network=mine.{name}"]
    project.steady(*export).refused("cannot be exported")


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ExpertsGPT", "ValueGPT"])
def test_the_manuals_example_trains_the_same_when_it_is_sharded(project, mine, name):
    settings = [*example(name), "--model.dropout=0", "--trainer.max_steps=4"]
    project.fit(*settings, "--trainer.accumulate_grad_batches=4").ok()
    Job.fit(project, *OVERLAYS["fsdp"], *settings).ok()
    assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"], atol=1e-3, rtol=0)
    assert project.record(0)["flops_per_token"] == project.record(1)["flops_per_token"]


@pytest.mark.slow
def test_a_convolution_trains_under_muon_and_generates_without_the_cache(project, monkeypatch):
    resumes_exactly(project, monkeypatch, f"--model.network={EDITS}.ConvolvedGPT", *TUNED)
    groups = project.saved()["optimizer_states"][0]["param_groups"]
    assert [len(group["params"]) for group in groups if group.get("convolution")] == [1]
    model = steadygpt.load(project.run(), network=edits.ConvolvedGPT)
    assert not uses_the_cache_for_the_right_text(model)


def test_weights_that_are_set_in_make_block_stay(project):
    project.fit(NO_STEP).ok()
    project.fit(NO_STEP, f"--model.network={EDITS}.InitializedGPT").ok()
    expected, block = project.saved(0)["state_dict"], "network.blocks.0."
    found = project.saved(1)["state_dict"]
    expected[block + "mlp.up.weight"].fill_(0.25)
    expected[block + "attention.qkv.weight"].mul_(2)
    expected[block + "mlp.output.weight"] = torch.eye(16, 64)
    del expected[block + "mlp.output.bias"], found[block + "mlp.output.bias"]
    assert_close(found, expected, atol=0, rtol=0)


# The auxiliary loss


@pytest.mark.parametrize("name", ["WithPenalty", "NamesItsMainLoss"])
def test_an_auxiliary_loss_leaves_the_curves_as_they_are(project, unbroken, name):
    project.fit(f"--model={EDITS}.{name}").ok()
    for tag in ("train_loss", "val_loss", "val_bits_per_byte"):
        assert values(project.run(), tag) == pytest.approx(values(unbroken.run(), tag), rel=1e-4)


def test_an_auxiliary_loss_is_trained_on(project, mine):
    settings = ["--model.network=mine.ExpertsGPT", "--trainer.max_steps=4"]
    project.fit(*settings).ok()
    project.fit("--model=mine.Balanced", *settings).ok()
    without, balanced = (values(project.run(version), "train_loss") for version in (0, 1))
    assert without[0] == balanced[0] and without[-1] != balanced[-1]


# Parameters and FLOPs


def test_a_frozen_teacher_is_not_counted_but_takes_memory(project, unbroken):
    teacher = f"--model={EDITS}.WithTeacher"
    printed = project.fit(teacher, "--trainer.max_steps=4").ok().out
    assert f"{unbroken.record()['parameters']:,} parameters" in printed
    for key in ("parameters", "flops_per_token"):
        assert project.record()[key] == unbroken.record()[key]
    review = ["review", "--config", project.config, "--json"]
    alone, beside = (project.steady(*review, *more).json()["budget"] for more in ([], [teacher]))
    assert beside["flops"] == alone["flops"]
    assert beside["memory_bytes"] - alone["memory_bytes"] == pytest.approx(4 * 1001 * 1000)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("context", [16, 80])
def test_only_the_experts_that_a_token_uses_count_as_flops(project, mine, context):
    settings = [f"--data.context_length={context}", "--trainer.max_steps=4"]
    project.fit(*settings).ok()
    settings += ["--model.network=mine.ExpertsGPT"]
    project.fit(*settings).ok()
    dense, sparse = project.record(0), project.record(1)
    # Two experts of half the width do the dense MLP's work, and the router is the rest.
    assert sparse["flops_per_token"] == dense["flops_per_token"] + 6 * 16 * 8
    assert sparse["parameters"] > dense["parameters"] + 6000
    review = project.steady("review", "--config", project.config, *settings, "--json").json()
    assert review["budget"]["flops"] == sparse["flops_per_token"] * sparse["tokens_per_step"] * 4


# Edits of gpt.py in place


def test_the_loss_of_a_large_vocabulary_never_holds_the_logits():
    module, tokens = GPTModule(5000, 8, n_layers=1, emb_dim=16), torch.randint(5000, (2, 8))
    expected = F.cross_entropy(module(tokens).mT, tokens)
    module.configure_model()
    with mock.patch.object(type(module.network.head), "forward", side_effect=AssertionError):
        assert_close(module.loss((tokens, tokens)), expected)


CHECK = """
import sys, torch, steadygpt
from tests.extending.test_research import uses_the_cache_for_the_right_text

config, run, cached = sys.argv[1:]
steadygpt.run(["fit", "--config", config])
model = steadygpt.load(run)
assert str(uses_the_cache_for_the_right_text(model)) == cached
with torch.no_grad():
    logits = model.network(torch.tensor([list(b"The ol")]))[0, 3:].log_softmax(-1)
expected = float(logits[range(3), list(b"old")].sum())
assert abs(model.log_likelihoods([("The ", "old")])[0] - expected) < 1e-4
"""


def fit_edited(project, line, edited, cached):
    shutil.copytree(ROOT / "src/steadygpt", "clone/steadygpt")
    source = project.folder / "clone/steadygpt/model/gpt.py"
    assert source.read_text().count(line) == 1
    source.write_text(source.read_text().replace(line, edited))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["clone", str(ROOT)])}
    command = [sys.executable, "-c", CHECK, project.config, project.run(), str(cached)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.slow
def test_a_cap_on_the_logits_in_place_changes_the_loss_and_the_text(project):
    line = "return self.head(self.features(tokens, caches))\n"
    fit_edited(
        project, line, "return 0.5 * self.head(self.features(tokens, caches)).tanh()\n", True
    )
    least = torch.tensor(257.0).log() - 1
    assert min(values(project.run(), "train_loss") + values(project.run(), "val_loss")) > least


@pytest.mark.slow
def test_a_token_shift_in_place_generates_without_the_cache(project):
    line = "self.mlp(self.mlp_norm(x))"
    fit_edited(project, line, "self.mlp(self.mlp_norm(x + F.pad(x, (0, 0, 1, -1))))", False)


@pytest.mark.slow
def test_weights_that_are_set_in_place_stay(project):
    line = "            self.initialize(self.head)\n"
    fit_edited(project, line, "            self.head.weight.data.zero_()\n", True)
    assert values(project.run(), "train_loss")[0] == pytest.approx(torch.tensor(257.0).log())
