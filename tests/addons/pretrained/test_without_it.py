"""Without the add-on, runs and a tokenizer.json work, and all of Hugging Face is refused."""

import shutil
from pathlib import Path

import pytest

from steadygpt import load, seams
from tests.support.families import tiny_model

REFUSAL = "needs the add-on pretrained: put back the folder src/steadygpt/addons/pretrained."


@pytest.fixture
def delete_addon(monkeypatch):
    """Returns a function after which the add-on is not found, as if its folder were gone."""

    def delete():
        others = {name: addon for name, addon in seams._found().items() if name != "pretrained"}
        monkeypatch.setattr(seams, "_found", lambda: others)
        seams.working.cache_clear()

    yield delete
    seams.working.cache_clear()


@pytest.mark.parametrize("name", ["some/model", "gpt2", "folder"])
def test_a_hub_name_and_a_folder_are_refused(name, project, steady, serve_hub, delete_addon):
    requests = serve_hub(lambda handler: handler.reply(b"", 404))
    Path("folder").mkdir()
    for file in ("config.json", "tokenizer.json"):
        Path("folder", file).write_text("{}")
    delete_addon()
    for result in (
        steady("generate", name),
        project.fit("--model.init_from", name),
        project.fit("--data.tokenizer", name),
    ):
        assert len(result.refused(REFUSAL, name).err.splitlines()) == 1
    assert not requests


def test_a_missing_run_is_not_blamed_on_the_addon(steady, delete_addon):
    delete_addon()
    result = steady("generate", "lightning_logs/version_3").refused("There is no model at")
    assert REFUSAL not in result.err


def test_tasks_are_refused_and_a_text_is_scored(unbroken, steady, delete_addon):
    command = "evaluate", unbroken.run(), "--text", unbroken.text, "--json"
    expected = steady(*command).json()
    delete_addon()
    assert steady(*command).json() == expected
    steady("evaluate", unbroken.run(), "--tasks", "piqa").refused(f"--tasks {REFUSAL}")


@pytest.mark.slow
def test_a_run_and_a_tokenizer_json_can_be_named(unbroken, project, delete_addon):
    Path("tokenizer.json").write_text(load(unbroken.run(), "cpu").tokenizer.definition)
    delete_addon()
    project.fit("--model.init_from", unbroken.run()).ok()
    project.fit("--data.tokenizer", unbroken.last).ok()
    project.fit("--data.tokenizer", "tokenizer.json").ok()


@pytest.mark.slow
def test_a_fine_tune_resumes_and_generates(bases, project, steady, delete_addon):
    shutil.copytree(bases["qwen2"], "model")
    project.fit("--model.init_from", "model").ok()
    project.interrupt(3, "--model.init_from", "model")
    delete_addon()
    steady("fit", "--ckpt_path", project.run(1)).ok()
    resumed = project.weights(1)
    assert all(weight.equal(resumed[name]) for name, weight in project.weights(0).items())
    steady("generate", project.run(1), "--max_new_tokens=2").ok()


def test_a_run_of_another_family_is_refused(project, steady, delete_addon):
    base = tiny_model("mistral", Path("base"))
    project.fit("--model.init_from", base, "--trainer.max_steps=4").ok()
    delete_addon()
    for result in (steady("generate", project.run()), project.resume("--trainer.max_steps=5")):
        assert len(result.refused(REFUSAL).err.splitlines()) == 1
