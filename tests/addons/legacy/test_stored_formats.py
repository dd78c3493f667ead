"""What an earlier version stored still opens. Never write a fixture anew: add another beside it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.distributed.job import Job
from tests.helpers import ROOT, posix_only
from tests.support.run_state import whole_checkpoint


@pytest.fixture
def version_one(tmp_path, own_cache):
    """A run that was interrupted at step 6 of 12, with its text and its cache."""
    shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def test_its_run_resumes_to_the_loss_of_the_unbroken_run(steady, version_one):
    assert "from step 6" in steady("fit", "--ckpt_path", version_one).ok().out
    record = json.loads((version_one / "run.json").read_text())
    assert record["status"] == "finished" and record["hashes"]["initial_weights"]
    assert record["best_val_loss"] == pytest.approx(5.34106, abs=1e-4)
    assert len(json.loads((version_one / "timing.json").read_text())["launches"]) == 2


def test_its_checkpoints_score_generate_and_export(steady, version_one):
    scores = steady("validate", "--ckpt_path", version_one, "--json").json()
    assert scores["val_loss"] == pytest.approx(5.51187, abs=1e-4)
    greedy = ["--prompt", "The", "--temperature", 0, "--max_new_tokens", 3]
    assert steady("generate", version_one, *greedy).ok().out.startswith("ThenS]")
    steady("export", version_one, "--format", "hf", "--output", "exported").ok()


def test_its_records_and_config_are_read(steady, version_one):
    assert "interrupted at step 6" in steady("report", version_one).ok().out
    assert steady("compare", version_one, version_one, "--json").json()["tokens_per_second"]
    assert steady("prepare", "--config", version_one / "config.yaml", "--json").json()["val_tokens"]


@pytest.fixture
def stored_runs(tmp_path):
    """Runs of the first release, stopped at step 6, each with the weights that it then reached."""
    shutil.copytree(ROOT / "tests/fixtures/v1_runs", tmp_path, dirs_exist_ok=True)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "name", ["adamw", "muon", "finetuned", pytest.param("sharded", marks=posix_only)]
)
def test_each_kind_of_run_resumes_to_the_weights_that_its_release_reached(
    steady, stored_runs, tmp_path, name
):
    if name == "sharded":
        Job(tmp_path, "fit", "--ckpt_path", name).ok()
    else:
        steady("fit", "--ckpt_path", name).ok()
    weights = torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    released = load_file(f"{name}_at_step_12.safetensors")
    torch.testing.assert_close(dict(weights), released, atol=1e-4, rtol=0)  # processors round apart


@pytest.mark.parametrize("setting", ["model.muon_neuron_norm", "model.muon_split_qkv"])
def test_a_stored_muon_run_keeps_its_own_rule(steady, stored_runs, setting):
    steady("fit", "--ckpt_path", "muon", f"--{setting}=true").refused(setting, "false")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["table", "hindi", "misread", "stated"])
def test_a_run_resumes_on_the_tokens_that_its_release_read(steady, tmp_path, own_cache, name):
    """Today's rules read each of these texts another way, and the cache is empty."""
    shutil.copytree(ROOT / "tests/fixtures/v1_reading", tmp_path, dirs_exist_ok=True)
    steady("fit", "--ckpt_path", name).ok()
    weights = torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    released = load_file(f"{name}_at_step_12.safetensors")
    torch.testing.assert_close(dict(weights), released, atol=1e-4, rtol=0)
    card = json.loads((tmp_path / name / "run.json").read_text())["data"]
    anew = "prepare", "--config", f"{name}/config.yaml", "--json"
    assert steady(*anew).json()["tokens_sha256"] != card["tokens_sha256"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["plain", "lora", pytest.param("shards", marks=posix_only)])
@pytest.mark.needs_addon("chat")
def test_a_version_two_run_opens_and_resumes_to_its_stored_weights(steady, tmp_path, name):
    shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path, dirs_exist_ok=True)
    last = tmp_path / name / "checkpoints/last.ckpt"
    assert torch.load(last, weights_only=True)["steadygpt"]["format_version"] == 2
    steady(
        "chat" if name == "lora" else "generate", name, "--prompt=The", "--max_new_tokens=2"
    ).ok()
    if name == "shards":
        Job(tmp_path, "fit", "--ckpt_path", name, "--checkpoint.sharded=false").ok()
    else:
        steady("fit", "--ckpt_path", name).ok()
    resumed = whole_checkpoint(last)
    weights = resumed["state_dict"]
    stored = load_file(f"{name}_at_step_12.safetensors")
    if name == "lora":  # its chats are no longer packed, so it goes on with other batches
        assert resumed["global_step"] == 12 and weights.keys() == stored.keys()
        stored = {key: weights[key] if "lora_" in key else each for key, each in stored.items()}
    torch.testing.assert_close(dict(weights), stored, atol=1e-4, rtol=0)


def assert_resumes_to_its_stored_weights(steady, folder, name):
    steady("generate", name, "--prompt=The", "--max_new_tokens=2").ok()
    if name == "shards":
        Job(folder, "fit", "--ckpt_path", name, "--checkpoint.sharded=false").ok()
    else:
        steady("fit", "--ckpt_path", name).ok()
    weights = whole_checkpoint(folder / name / "checkpoints/last.ckpt")["state_dict"]
    released = load_file(f"{name}_at_step_12.safetensors")
    torch.testing.assert_close(dict(weights), released, atol=1e-4, rtol=0)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["muon", "lora", "dpo", pytest.param("shards", marks=posix_only)])
@pytest.mark.needs_addon("chat")
def test_a_version_three_run_opens_and_resumes_to_its_stored_weights(steady, tmp_path, name):
    shutil.copytree(ROOT / "tests/fixtures/v3", tmp_path, dirs_exist_ok=True)
    last = tmp_path / name / "checkpoints/last.ckpt"
    stored = torch.load(last, weights_only=True)
    assert stored["global_step"] == 6
    assert stored["steadygpt"]["format_version"] == 3 and stored["steadygpt"]["probe"]
    assert_resumes_to_its_stored_weights(steady, tmp_path, name)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("muon", marks=pytest.mark.needs_addon("small_text")),
        pytest.param("lora", marks=pytest.mark.needs_addon("chat", "lora")),
        pytest.param("dpo", marks=pytest.mark.needs_addon("chat")),
        pytest.param("documents", marks=pytest.mark.needs_addon("documents")),
        pytest.param("gemma", marks=pytest.mark.needs_addon("pretrained")),
        pytest.param("shards", marks=posix_only),
    ],
)
def test_a_version_four_run_opens_and_resumes_to_its_stored_weights(
    steady, tmp_path, own_cache, name
):
    shutil.copytree(ROOT / "tests/fixtures/v4", tmp_path, dirs_exist_ok=True)
    stored = torch.load(tmp_path / name / "checkpoints/last.ckpt", weights_only=True)
    assert stored["global_step"] == 6
    assert stored["steadygpt"]["format_version"] == 4 and stored["steadygpt"]["probe"]
    assert_resumes_to_its_stored_weights(steady, tmp_path, name)
