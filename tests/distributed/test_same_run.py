"""Any strategy on any number of processes trains the run that one process would."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch

from steadygpt import GPTModule
from tests.distributed.job import ANY_WIDTH, OVERLAYS, Job, largest_gap
from tests.helpers import TUNED, posix_only

pytestmark = posix_only
RECIPES = {
    "adamw": "--model.dropout 0 --trainer.gradient_clip_val 0.5 --model.peak_lr 0.01",
    "muon": "--model.dropout 0 --model.optimizer muon --model.architecture modern "
    "--model.qk_norm true --model.tie_weights true --model.activation_checkpointing true",
    "tuned": " ".join([*TUNED, "--model.dropout=0", "--model.fast_gpu=true"]),
}


def assert_same_run(project, record_property, rtol=0):
    for tag in ("train_loss", "grad_norm", "val_loss"):
        record_property(tag, gap := largest_gap(project.run(0), project.run(1), tag))
        assert gap < 1e-5, tag
    alone, several = project.record(0)["hashes"], project.record(1)["hashes"]
    assert alone == several
    one, other = project.saved(0), project.saved(1)
    torch.testing.assert_close(one["state_dict"], other["state_dict"], atol=2e-4, rtol=0)
    states = [saved["optimizer_states"][0]["state"] for saved in (one, other)]
    torch.testing.assert_close(*states, atol=1e-5, rtol=rtol)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.slow_after_first
def test_two_processes_match_one(project, overlay, recipe, record_property):
    settings = [*ANY_WIDTH, *RECIPES[recipe].split()]
    project.fit(*settings).ok()
    job = Job.fit(project, *OVERLAYS[overlay], *settings).ok()
    assert job.output.count("Finished") == 1 and "Warning" not in job.output
    assert "each step is 2 x 3 sequences in each of 2 processes" in job.output
    assert len(list(project.run(1).glob("events.*"))) == 1 and not project.run(2).exists()
    # NorMuon's running means are near 1, where the other states are near 0. They are of the
    # orthogonalized update, which magnifies the rounding of another order of sums.
    rtol = {"adamw": 0, "muon": 1e-5, "tuned": 1e-3}[recipe]
    assert_same_run(project, record_property, rtol)


@pytest.mark.parametrize("overlay", ["zero", "fsdp"])
def test_the_tuned_recipe_moves_from_one_process_to_two_inside_its_average(project, overlay):
    settings = [*ANY_WIDTH, *RECIPES["tuned"].split()]
    project.fit(*settings).ok()
    project.interrupt(16, *settings)
    Job.fit(project, *OVERLAYS[overlay], *settings, "--ckpt_path", project.run(1)).ok()
    one, two = project.saved(0), project.saved(1)
    torch.testing.assert_close(one["state_dict"], two["state_dict"], atol=2e-4, rtol=0)
    averages = [saved["callbacks"]["averaging"] for saved in (one, two)]
    torch.testing.assert_close(*averages, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_slicing_within_two_machines_matches_one_process(project, record_property):
    """Dropout is on: a window's mask depends on its batch's place in the step, not on its rank."""
    project.fit(*ANY_WIDTH).ok()
    job = Job.fit(project, "--trainer.strategy=fsdp2_hybrid", *ANY_WIDTH, processes=4, machines=2)
    job.ok()
    assert_same_run(project, record_property)


@pytest.mark.slow
@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_validation_with_fewer_windows_than_processes(project, overlay):
    project.fit("--data.val_fraction", 0.012, "--trainer.max_steps", 4).ok()
    arguments = ["validate", "--ckpt_path", project.last, "--json"]
    alone = project.steady(*arguments).json()
    several = json.loads(Job(project.folder, *arguments, *OVERLAYS[overlay]).ok().output)
    assert several == pytest.approx(alone, rel=1e-6)


def watch_the_first_step(name):
    """Note whether the weights were real before sharding, and each batch's gradient."""
    seen = {"gradients": []}
    configure, after_backward = GPTModule.configure_model, GPTModule.on_after_backward

    def configure_model(self):
        seen["whole"] = not all(weight.is_meta for weight in self.parameters())
        configure(self)

    def on_after_backward(self):
        gradient = self.network.blocks[0].mlp.up.weight.grad
        seen["gradients"].append(None if gradient is None else gradient.abs().sum().item())
        Path(name).write_text(json.dumps(seen))
        after_backward(self)

    GPTModule.configure_model, GPTModule.on_after_backward = configure_model, on_after_backward


@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_gradients_are_shared_only_at_the_end_of_a_step(project, overlay):
    setups = {rank: functools.partial(watch_the_first_step, f"seen{rank}") for rank in (0, 1)}
    short = ["--trainer.max_steps=1", "--model.warmup=0"]
    Job.fit(project, *OVERLAYS[overlay], *short, setups=setups).ok()
    first, second = (json.loads(Path(f"seen{rank}").read_text()) for rank in (0, 1))
    if overlay == "ddp":
        assert first["gradients"][0] != second["gradients"][0]
        assert first["gradients"][1] == second["gradients"][1]
    else:  # a slice gets its gradient when it is reduced
        assert first["gradients"][0] is None and first["gradients"][1] > 0
        assert not first["whole"] and not second["whole"]


def test_processes_that_were_told_different_things_stop_before_writing(project):
    job = Job.fit(project, *OVERLAYS["ddp"], of_rank={1: ["--model.peak_lr", 0.03]}).ends_with(2)
    assert job.output.count("disagree on model.peak_lr: 0.02 in process 0, and 0.03") == 1
    assert not project.run().exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--trainer.strategy fsdp", "Choose from: auto, ddp"),
        ("--trainer.strategy ddp_spawn", "Choose from"),
        ("--trainer.accelerator gpu", "finds no such GPU"),
        ("--trainer.num_nodes 2", "Start each machine with torchrun"),
        ("--data.global_batch_size 12", "decides the accumulation"),
        (
            "--data.global_batch_size 7 --trainer.accumulate_grad_batches 1 --trainer.devices 2",
            "a multiple of 2, like 8",
        ),
    ],
)
def test_mistakes_are_refused_before_any_process_starts(project, monkeypatch, arguments, words):
    if "gpu" in arguments and torch.accelerator.is_available():
        pytest.skip("there is a GPU")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    project.fit(*arguments.split()).refused(words)
    assert not project.run().exists() and "LOCAL_RANK" not in os.environ
