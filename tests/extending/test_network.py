"""A GPT with parts of the user's own is never taken for the stock one."""

import math

import pytest
import torch
from torch.testing import assert_close

import steadygpt
from tests.distributed.job import OVERLAYS, Job
from tests.extending import edits
from tests.extending.test_module import EDITS, resumes_exactly
from tests.helpers import peer, posix_only


def named(name):
    return "--model" if name.endswith("Module") else "--model.network", f"{EDITS}.{name}"


@pytest.mark.parametrize(
    "name", ["ReluGPT", "ReluModule", "ShiftedGPT", "CappedGPT", "CappedModule"]
)
@pytest.mark.slow
def test_it_keeps_the_settings_and_is_evaluated_as_it_was_trained(project, monkeypatch, name):
    result = resumes_exactly(project, monkeypatch, *named(name))
    assert "1 layer of width 16" in result.out and f"--network {EDITS}.{name}" in result.out
    held_out = project.folder / "end.txt"
    held_out.write_text(project.text.read_text()[909:])
    evaluate = ["evaluate", project.run(), "--text", held_out, "--json"]
    project.steady(*evaluate).refused("changed GPT", "--network")
    scores = project.steady(*evaluate, "--network", f"{EDITS}.{name}").json()
    assert scores["loss"] == pytest.approx(project.record()["best_val_loss"], rel=1e-5)
    assert not name.startswith("Capped") or scores["loss"] > math.log(257) - 0.2


def test_it_generates_what_its_forward_gives_and_keeps_its_own_first_weights(project):
    project.fit(
        *named("ShiftedGPT"), "--model.network.share=0.25", "--trainer.max_time=00:00:00:00"
    ).ok()
    assert project.saved()["state_dict"]["network.blocks.0.mlp.share"] == 0.25
    project.fit(*named("ShiftedGPT")).ok()
    model, tokens = steadygpt.load(project.run(1), network=edits.ShiftedGPT), list(b"The ")
    for _ in range(8):
        tokens.append(int(model.network(torch.tensor([tokens]))[0, -1].argmax()))
    assert "The " + model.generate("The ", 8, temperature=0) == bytes(tokens).decode()


def test_a_subclass_that_takes_the_sizes_keeps_its_arguments(project):
    project.fit(*named("SizedGPT"), "--model.network.depth", 2).ok()
    assert len(steadygpt.load(project.run(), network=edits.SizedGPT).network.blocks) == 2


@pytest.mark.parametrize("name", ["ReluGPT", "ReluModule", "ShiftedGPT"])
@pytest.mark.slow_after_first
def test_it_starts_from_the_weights_that_still_match(project, unbroken, name):
    start = [
        "--model.init_from",
        unbroken.last,
        "--model.emb_dim=64",
        "--trainer.max_time=00:00:00:00",
    ]
    assert ("start afresh" in project.fit(*named(name), *start).ok().err) == (name == "ShiftedGPT")
    ours, base = project.saved()["state_dict"], unbroken.saved()["state_dict"]
    shared = [key for key in base if "mlp." not in key or name != "ShiftedGPT"]
    assert_close({key: ours[key] for key in shared}, {key: base[key] for key in shared})
    project.resume("--config", project.run() / "config.yaml").ok()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("ReluGPT", "modern"), ("ReluModule", "gpt2")])
def test_another_activation_is_exported_where_the_format_can_say_it(project, name, family):
    project.fit(*named(name), "--model.architecture", family).ok()
    export = ["export", project.run(), "--output", "out", "--format"]
    project.steady(*export, "hf").refused("--network")
    project.steady(*export, "gguf", "--network", f"{EDITS}.{name}").refused("relu", "--format hf")
    project.steady(*export, "hf", "--network", f"{EDITS}.{name}").ok()
    theirs = peer("transformers").AutoModelForCausalLM.from_pretrained("out").eval()
    ours, tokens = steadygpt.load(project.run(), network=f"{EDITS}.{name}"), torch.arange(16)[None]
    assert_close(theirs(tokens).logits, ours.network(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["ShiftedGPT", "CappedGPT", "CappedModule"])
def test_no_other_change_is_exported_as_a_stock_network(project, name):
    project.fit(*named(name), "--trainer.max_steps=4").ok()
    form = "hf" if name == "CappedModule" else "gguf"  # a network's class would bring its code
    export = ["export", project.run(), "--output", "out", "--format", form]
    project.steady(*export, "--network", f"{EDITS}.{name}").refused("cannot be exported")
    assert not (project.folder / "out").exists()


@posix_only
@pytest.mark.slow
def test_it_trains_the_same_when_it_is_sharded(project):
    settings = [*named("ReluGPT"), "--model.dropout=0", "--trainer.max_steps=4"]
    project.fit(*settings, "--trainer.accumulate_grad_batches=4").ok()
    Job.fit(project, *OVERLAYS["fsdp"], *settings).ok()
    assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"], atol=1e-4, rtol=0)
    assert project.saved(1)["steadygpt"]["architecture"] is None
