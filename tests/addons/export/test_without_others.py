"""Export works without verdict, chat and lora, and says what it then has not done."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from steadygpt import seams
from tests.helpers import ROOT
from tests.support.tuning import tuning


@pytest.fixture
def delete_addon(monkeypatch):
    """Returns a function after which an add-on is not found, as if its folder were gone."""

    def delete(deleted):
        others = {name: addon for name, addon in seams._found().items() if name != deleted}
        monkeypatch.setattr(seams, "_found", lambda: others)
        seams.working.cache_clear()

    yield delete
    seams.working.cache_clear()


def test_without_verdict_it_is_scored_and_said_to_be_unchecked(steady, unbroken, delete_addon):
    delete_addon("verdict")
    said = steady("export", unbroken.run(), "--format=hf", "--output=out").ok().out
    for text in (said, Path("out/README.md").read_text()):
        assert "As written, in f32: loss" in text
        assert "was not checked, since that needs steadygpt's add-on verdict" in text
    assert not Path("out/steadygpt_lineage.json").exists()


def test_without_chat_it_has_no_score_and_no_modelfile(project, bases, delete_addon):
    project.fit(*tuning(bases["gpt2"], "--trainer.max_steps=2")).ok()
    delete_addon("chat")
    result = project.steady("export", project.run(), "--format=gguf", "--output=a.gguf").ok()
    assert "was not scored" in result.out and "needs the add-on chat" in result.err
    assert "no Modelfile. Translating its chat template needs the add-on chat" in result.out
    assert Path("a.gguf").exists() and not Path("a.Modelfile").exists()


@pytest.mark.parametrize("format", ["hf", "gguf", "peft"])
def test_without_lora_a_run_with_adapters_is_refused(steady, tuned, delete_addon, format):
    run = tuned("gpt2")
    delete_addon("lora")
    steady("export", run, "--format", format, "--output=out").refused("needs the add-on lora")
    assert os.listdir() == []


@pytest.mark.slow
def test_with_all_three_folders_deleted_it_writes_the_same_file(steady, unbroken, tmp_path):
    shutil.copytree(ROOT / "src/steadygpt", tmp_path / "src/steadygpt")
    for name in ("verdict", "chat", "lora"):
        shutil.rmtree(tmp_path / "src/steadygpt/addons" / name)
    export = ["export", unbroken.run(), "--format=gguf", "--dtype=f16"]
    steady(*export, "--output=with/a.gguf").ok()
    subprocess.run(
        [sys.executable, "-m", "steadygpt", *export, "--output=without/a.gguf"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "src")},
        check=True,
    )
    for name in ("a.gguf", "a.Modelfile"):
        assert Path("without", name).read_bytes() == Path("with", name).read_bytes()
