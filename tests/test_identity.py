"""A model proves that it is itself: other code than it was trained with is refused."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging

import steadygpt
from steadygpt import GPT, GPTModule, TextDataModule, UserError
from steadygpt.model import kernels
from tests.helpers import ROOT

REFUSAL = "is not the one of"
SUBCLASS = """
from steadygpt import GPT

class Mine(GPT):
    def features(self, tokens, caches=None):
        return super().features(tokens, caches) * {}
"""


def scaled_features():
    stock = GPT.features
    return mock.patch.object(GPT, "features", lambda *arguments: stock(*arguments) * 1.01)


def sliding_window():
    """It changes only the last positions of a sequence."""

    def attention(q, k, v, rate, window):
        mask = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril().triu(-13)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)

    return mock.patch.object(kernels, "causal_attention", attention)


def documents_apart():
    """It acts only where a document ends."""
    stock = GPT.features

    def features(self, tokens, caches=None):
        has_ended = (tokens == self.shape.vocab_size - 1).cumsum(1) > 0
        return stock(self, tokens, caches) * (1 + has_ended[..., None])

    return mock.patch.object(GPT, "features", features)


def another_weight():
    stock = GPT.make_block

    def make_block(self, index):
        block = stock(self, index)
        block.gain = torch.nn.Parameter(torch.ones(1))
        return block

    return mock.patch.object(GPT, "make_block", make_block)


def ways_to_load(project, run):
    yield "generate", run
    yield "evaluate", run, "--text", project.text
    yield "validate", "--ckpt_path", run
    yield "fit", "--ckpt_path", run, "--trainer.max_steps=26"
    yield "fit", "--config", project.config, "--model.init_from", run


@pytest.mark.slow_after_first
@pytest.mark.parametrize("edit", [scaled_features, sliding_window, documents_apart, another_weight])
def test_an_edited_network_is_refused_however_it_is_loaded(project, unbroken, edit):
    shutil.copytree(unbroken.run(), project.run())
    before = project.last.read_bytes()
    with edit():
        for command in ways_to_load(project, project.run()):
            project.steady(*command).refused(REFUSAL, "--model.init_from")
        with pytest.raises(RuntimeError if edit is another_weight else UserError):
            GPTModule.load_from_checkpoint(project.last)
    assert project.last.read_bytes() == before and not project.run(1).exists()


def test_the_way_out_trains_the_edited_network_from_the_weights(project, unbroken):
    with scaled_features():
        way_out = "--model.init_from", unbroken.run(), "--model.network", "steadygpt.GPT"
        project.fit(*way_out, "--trainer.max_steps=4").ok()
        project.steady("generate", project.run(), "--max_new_tokens=1").ok()
    project.steady("generate", project.run()).refused(REFUSAL)


@pytest.mark.slow
def test_an_edited_subclass_is_refused(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(factor):
        Path("edited_later.py").write_text(SUBCLASS.format(factor))
        sys.modules.pop("edited_later", None)
        importlib.invalidate_caches()

    write("2")
    project.interrupt(6, "--model.network=edited_later.Mine")
    evaluate = "evaluate", project.run(), "--text", project.text, "--network=edited_later.Mine"
    config, score = ("--config", project.run() / "config.yaml"), project.steady(*evaluate).ok().out
    write("2.5")
    project.steady(*evaluate).refused(REFUSAL)
    project.resume(*config).refused(REFUSAL)
    write("2.0  # an edit that changes nothing")
    assert project.steady(*evaluate).ok().out == score
    project.resume(*config, "--trainer.max_steps=7").ok()


@pytest.mark.needs_addon("export")
@pytest.mark.slow
def test_a_source_that_is_edited_in_place_gives_no_wrong_model(project):
    shutil.copytree(ROOT / "src", "clone/src")
    source = Path("clone/src/steadygpt/model/gpt.py")
    source.write_text(source.read_text().replace("self.final_norm(x)", "self.final_norm(x) * 1.5"))

    def edited(*arguments):
        command = [sys.executable, "-m", "src.cli", *map(str, arguments)]
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        return subprocess.run(command, cwd="clone", env=environment, capture_output=True, text=True)

    assert edited("fit", "--config", project.config, "--trainer.max_steps=4").returncode == 0
    assert edited("generate", project.run(), "--max_new_tokens=1").returncode == 0
    for kind in ("hf", "gguf"):
        assert edited("export", project.run(), "--format", kind, "--output=out").returncode == 2
        assert not list(Path("clone").glob("out*"))
    project.steady("generate", project.run()).refused(REFUSAL)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_another_precision_only_rounds(project, unbroken, precision):
    project.steady(
        "validate", "--ckpt_path", unbroken.run(), f"--trainer.precision={precision}"
    ).ok()
    project.fit(f"--trainer.precision={precision}", "--trainer.max_steps=4").ok()
    assert project.saved()["steadygpt"]["probe"]
    project.steady("generate", project.run(), "--max_new_tokens=1").ok()


class Annealed(GPTModule):
    temperature = 1.0

    def forward(self, tokens):
        return self.network(tokens) / self.temperature

    def on_train_epoch_start(self):
        self.temperature = 2.0 + self.current_epoch


def test_a_run_resumes_whose_network_depends_on_what_a_hook_sets(project):
    project.interrupt(6, f"--model={__name__}.Annealed")
    project.resume("--config", project.run() / "config.yaml", "--trainer.max_steps=7").ok()


def test_a_save_of_the_weights_alone_has_a_probe_and_a_moving_average_opens(project):
    data = TextDataModule(str(project.text), tokenizer="bytes", context_length=16)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = Trainer(max_steps=4, accelerator="cpu", callbacks=[EMAWeightAveraging()], **quiet)
    trainer.fit(GPTModule(257, 16, n_layers=1, emb_dim=16, peak_lr=0.1), data)
    trainer.save_checkpoint("whole.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    steadygpt.load("whole.ckpt"), steadygpt.load("weights.ckpt")
    with scaled_features(), pytest.raises(UserError, match=REFUSAL):
        steadygpt.load("weights.ckpt")
