"""A budget's fine-tune of a large model, with a tiny one standing in for it."""

import signal

import pytest
import torch

from steadygpt import seams
from steadygpt.addons.budget import fine_tuning
from tests.helpers import STORY, during_step, posix_only
from tests.support.run_state import differences

TEXT = "--data.path", STORY, "--trainer.accelerator=cpu", "--sample.max_new_tokens=0"


@pytest.fixture
def tune(monkeypatch, unbroken):
    """The flags of a fine-tune whose base counts as large."""
    monkeypatch.setattr(fine_tuning, "LARGE_MODEL_WEIGHTS", 1)
    return *TEXT, "--model.init_from", unbroken.run(), "--budget=1e9"


def chosen(project, *flags):
    return project.steady("review", *flags, "--json").json()["chosen"]


@pytest.mark.needs_addon("lora")
def test_a_short_run_takes_lora_and_says_why(project, tune):
    said = project.steady("fit", *tune).ok().out
    assert "LoRA ends as well as whole weights" in said
    assert project.record()["config"]["model"]["lora_rank"] == fine_tuning.LORA_RANK
    project.steady("generate", project.run(), "--max_new_tokens=2").ok()


@pytest.mark.needs_addon("lora")
@pytest.mark.parametrize(
    "stated",
    ["lora_rank=null", "lora_rank=0", "lora_rank=2", "peak_lr=1e-4", "optimizer=adamw"],
)
def test_a_stated_rank_holds_and_a_stated_rate_is_for_whole_weights(project, tune, stated):
    assert not chosen(project, *tune, f"--model.{stated}").get("model.lora_rank")


@pytest.mark.needs_addon("lora")
def test_a_long_run_tunes_whole_weights(project, tune, monkeypatch):
    monkeypatch.setattr(fine_tuning, "MOST_LORA_TOKENS", 100)
    assert not chosen(project, *tune)["model.lora_rank"]


def test_without_the_lora_addon_it_tunes_whole_weights(project, tune, monkeypatch):
    has_addon = seams.has_addon
    monkeypatch.setattr(seams, "has_addon", lambda name: name != "lora" and has_addon(name))
    assert "model.lora_rank" not in chosen(project, *tune)


def test_of_whole_weights_only_the_last_checkpoint_holds_the_optimizer(project, tune):
    project.steady("fit", *tune, "--model.optimizer=adamw").ok()
    best, last = sorted((project.run() / "checkpoints").glob("*.ckpt"), reverse=True)
    assert "optimizer_states" not in torch.load(best)
    assert "optimizer_states" in torch.load(last)


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("--model.optimizer=adamw",)])
def test_a_stopped_fine_tune_and_its_config_end_on_the_same_weights(project, tune, more):
    with during_step(3, lambda module: signal.raise_signal(signal.SIGTERM)):
        assert project.steady("fit", *tune, *more, "--auto_resume").status == 143
    project.steady("fit", *tune, *more, "--auto_resume").ok()
    project.steady("fit", "--config", project.run() / "config.yaml").ok()
    assert differences(project.run(0), project.run(1)) == []
