"""Runs of earlier releases keep the tokens that those read, with all that they read wrongly."""

import json
import shutil

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from safetensors.torch import load_file

from steadygpt import GPTModule, TextDataModule
from tests.helpers import ROOT


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["misread", "copies", "tokens"])
def test_a_run_resumes_on_its_own_tokens_with_an_empty_cache(steady, tmp_path, own_cache, name):
    """Each was stopped at step 6 of 12.

    `misread` has a raw table, an unquoted TSV, damaged UTF-8, a licence and an unlike end. `copies`
    trains on its validation text, a `test.txt` and a stripped e-book, and `tokens` on a `test.bin`.
    """
    shutil.copytree(ROOT / "tests/fixtures/v2_reading", tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / name / "run.json").read_text())["data"]
    steady("fit", "--ckpt_path", name).ok()
    weights = torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    released = load_file(f"{name}_at_step_12.safetensors")
    torch.testing.assert_close(dict(weights), released, atol=1e-4, rtol=0)  # processors round apart
    card = json.loads((tmp_path / name / "run.json").read_text())["data"]
    assert card["tokens_sha256"] == stored["tokens_sha256"]
    anew = steady("prepare", "--config", f"{name}/config.yaml", "--json")
    assert anew.status == 2 or anew.json()["tokens_sha256"] != stored["tokens_sha256"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["folder", "chats", "pairs"])
@pytest.mark.needs_addon("chat")
def test_a_run_of_the_third_release_resumes_on_its_own_tokens(steady, tmp_path, own_cache, name):
    """Each was stopped at step 6 of 12, and is resumed twice.

    `folder` has an ignored file, a lock file, doubtful names, a split column and sums with signs.
    `chats` ask the same, and have prose as `source` and end tokens. `pairs` follow two prompts.
    """
    shutil.copytree(ROOT / "tests/fixtures/v3_reading", tmp_path, dirs_exist_ok=True)
    (tmp_path / "pages/.gitignore").write_text("private.txt")
    stored = json.loads((tmp_path / name / "run.json").read_text())["data"]["tokens_sha256"]
    anew = "prepare", "--config", f"{name}/config.yaml", "--json", "--data.ignore_fields+=source"
    anew += ("--data.split=interleaved",) * (name == "folder")
    assert steady(*anew).json()["tokens_sha256"] != stored

    steady("fit", "--ckpt_path", name, "--trainer.max_steps=8").ok()
    steady("cache", "--clear").ok()
    steady("fit", "--ckpt_path", name, "--trainer.max_steps=12").ok()
    resumed = torch.load(tmp_path / name / "checkpoints/last.ckpt", weights_only=True)
    assert resumed["steadygpt"]["format_version"] == 4
    assert resumed["steadygpt"]["data"]["tokens_sha256"] == stored
    released = load_file(f"{name}_at_step_12.safetensors")
    torch.testing.assert_close(dict(resumed["state_dict"]), released, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.needs_addon("chat")
def test_the_cache_keeps_todays_tokens_and_a_releases_apart(steady, tmp_path, own_cache):
    shutil.copytree(ROOT / "tests/fixtures/v3_reading", tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "pairs/run.json").read_text())["data"]["tokens_sha256"]
    for _ in range(2):
        assert steady("prepare", "--ckpt_path=pairs", "--json").json()["tokens_sha256"] == stored
        anew = steady("prepare", "--config=pairs/config.yaml", "--json").json()
        assert anew["tokens_sha256"] != stored
    assert anew["from_cache"]


@pytest.fixture
def copies(tmp_path, own_cache):
    shutil.copytree(ROOT / "tests/fixtures/v2_reading", tmp_path, dirs_exist_ok=True)
    return tmp_path / "copies"


def test_a_run_resumes_with_its_own_config_and_then_again(steady, copies):
    config = copies / "config.yaml"
    old = config.read_text().replace("reading_version: null", "reading_version: 2")
    config.write_text(old)
    first = steady("fit", "--config", config, "--ckpt_path", copies, "--trainer.max_steps=8").ok()
    assert "data.reading_version has no effect" in first.out + first.err
    assert "reading_version" not in config.read_text() + (copies / "run.json").read_text()
    steady("cache", "--clear").ok()
    assert "from step 8" in steady("fit", "--ckpt_path", copies, "--trainer.max_steps=9").ok().out


def test_a_field_that_was_typed_as_its_default_counts_on_resuming(project):
    column = project.folder / "one.dat"  # a table only to one who names its column
    column.write_text("text\n" + "".join(f"Row {n} has {n * n} words.\n" for n in range(200)))
    project.interrupt(6, "--data.path", column, "--data.text_field=text")
    assert project.record()["data"]["parts"]["train"]["documents"] > 1
    project.steady("fit", "--ckpt_path", project.run(), "--trainer.max_steps=7").ok()


def test_a_new_run_cannot_ask_for_the_old_rules(steady, copies):
    steady("prepare", "--data.path=named", "--data.reading_version=2").refused("reading_version")


def test_a_stored_config_may_name_a_strategy_that_is_gone(steady, copies):
    config = copies / "config.yaml"
    config.write_text(config.read_text().replace("strategy: auto", "strategy: ddp_notebook"))
    assert "strategy: ddp\n" in steady("fit", "--config", config, "--print_config").ok().out


@pytest.mark.parametrize("name", ["encodings", "with_runs"])
def test_a_folder_of_the_first_release_keeps_its_files_and_their_encodings(
    steady, tmp_path, own_cache, name
):
    """`encodings` mixes three code pages, UTF-16 and tokens. `with_runs` holds another run."""
    shutil.copytree(ROOT / "tests/fixtures/v1_folders", tmp_path, dirs_exist_ok=True)
    steady("fit", "--ckpt_path", f"{name}.ckpt", "--trainer.max_steps=3").ok()


def test_a_trainer_of_ones_own_scores_a_run_on_its_own_split(steady, tmp_path, own_cache):
    """The first release read this table as plain text."""
    shutil.copytree(ROOT / "tests/fixtures/v1_reading", tmp_path, dirs_exist_ok=True)
    path = "table/checkpoints/last.ckpt"
    settings = yaml.safe_load((tmp_path / "table/config.yaml").read_text())["data"]
    data = TextDataModule(**settings | {"tokenizer": path})
    module = GPTModule(**torch.load(path, weights_only=True)["hyper_parameters"])
    (scores,) = Trainer(accelerator="cpu", logger=False).validate(module, data, ckpt_path=path)
    expected = steady("validate", "--ckpt_path", path, "--json").json()["val_loss"]
    assert scores["val_loss"] == pytest.approx(expected)
