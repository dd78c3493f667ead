"""Editing a line in a copy of the core changes the run as that line suggests."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.run_state import curves
from tests.extending.test_module import values
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def edited(project):
    """Runs `fit` from a copy of the source, in which the first `old` of a file is `new`."""
    shutil.copytree(ROOT / "src", "clone/src", ignore=shutil.ignore_patterns("*.egg-info"))

    def command(*arguments):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        words = [sys.executable, "-m", "src.cli", *map(str, arguments)]
        done = subprocess.run(words, cwd="clone", env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def fit(file, old, new, *arguments):
        source = Path("clone/src/steadygpt", file)
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new, 1))
        return command("fit", "--config", project.config, *arguments)

    fit.command = command
    return fit


def test_the_logged_training_loss(project, edited, unbroken):
    edited("module.py", 'self.log("train_loss", loss)', 'self.log("train_loss", loss / 2)')
    halves = [value / 2 for value in values(unbroken.run(), "train_loss")]
    assert values(project.run(), "train_loss") == pytest.approx(halves)


def test_the_logged_validation_loss_ranks_the_checkpoints(project, edited, unbroken):
    edited("module.py", 'self.log("val_loss", loss)', 'self.log("val_loss", -loss)')
    assert project.record()["best_step"] == 4
    first = values(unbroken.run(), "val_loss")[0]
    assert project.record()["best_val_loss"] == pytest.approx(-first)


def test_a_new_metric_is_shown_and_can_be_watched(project, edited):
    logged = 'self.log("val_loss", loss)'
    more = '\n        self.log("val/gain", 9 - loss, prog_bar=True)'
    watching = "--checkpoint.monitor=val/gain", "--checkpoint.mode=max"
    assert "  val/gain " in edited("module.py", logged, logged + more, *watching)
    assert "val_gain=" in project.record()["best_checkpoint"]


def test_the_optimizer(project, edited):
    shown = edited("module.py", "import AdamW, Optimizer", "import Adam as AdamW, Optimizer")
    assert "Adam, up to 0.02" in shown
    assert not project.saved()["optimizer_states"][0]["param_groups"][0]["decoupled_weight_decay"]


def test_the_optimizers_rate_and_weight_decay(project, edited):
    edited("module.py", 'lr=settings["peak_lr"],', "lr=0.004,", "--trainer.max_steps=4")
    edited("module.py", 'weight_decay=settings["weight_decay"]', "weight_decay=0.5")
    assert max(values(project.run(1), "lr")) == pytest.approx(0.004)
    assert project.saved(1)["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.5


def test_the_scheduler(project, edited):
    shown = edited("module.py", "self.lr_schedule.factor)", "lambda step: 0.5**step)")
    assert values(project.run(), "lr")[:3] == pytest.approx([0.02, 0.01, 0.005])
    assert "cosine" not in shown


def test_the_cosine(project, edited):
    edited("optim.py", "0.5 * (1 + math.cos(math.pi * progress))", "1 - progress")
    assert values(project.run(), "lr")[9] == pytest.approx(0.001 + 0.019 * 0.75)


def test_the_split(project, edited):
    edited("datamodule.py", "val_fraction=self.settings.val_fraction", "val_fraction=0.3")
    parts = project.record()["data"]["parts"]
    held_out = parts["val"]["bytes"] / (parts["val"]["bytes"] + parts["train"]["bytes"])
    assert held_out == pytest.approx(0.3, abs=0.01)


def test_the_loaders_seed_and_shuffle(project, edited, unbroken):
    edited("datamodule.py", "seed=run_seed()", "seed=5")
    edited("datamodule.py", "shuffle=True", "shuffle=False")
    records = unbroken.record(), project.record(0), project.record(1)
    assert len({record["hashes"]["first_batches"] for record in records}) == 3
    assert len({record["hashes"]["initial_weights"] for record in records}) == 1


def test_the_loaders_collation(project, edited):
    zeros = "collate_fn=lambda rows: [torch.zeros(len(rows), 16, dtype=int)] * 2,"
    source = Path("clone/src/steadygpt/datamodule.py")
    source.write_text(source.read_text().replace("from typing", "import torch\nfrom typing"))
    edited("datamodule.py", "pin_memory=", f"{zeros} pin_memory=")
    assert values(project.run(), "train_loss")[-1] < 0.2 < math.log(257) / 2


def test_the_loaders_batch_size(project, edited):
    shown = edited("datamodule.py", "batch_size=self.batch_size,", "batch_size=5,")
    assert "10 x 16 tokens" in shown and project.record()["tokens_per_step"] == 160


def test_the_clipping(project, edited, unbroken):
    edited("fit.py", 'clip_val=settings.trainer["gradient_clip_val"]', "clip_val=0.01")
    project.fit("--trainer.gradient_clip_val=0.01").ok()
    losses = [values(run, "train_loss") for run in (project.run(0), project.run(1), unbroken.run())]
    assert losses[0] == losses[1] != losses[2]
    assert project.record(0)["config"]["trainer"]["gradient_clip_val"] == 0.01


def test_a_trainer_argument_is_recorded_as_it_ran(project, edited):
    edited("fit.py", "        max_steps=", "        accumulate_grad_batches=1,\n        max_steps=")
    record = project.record()
    assert record["config"]["trainer"]["accumulate_grad_batches"] == 1
    assert record["tokens_per_step"] == 3 * 16


def test_the_best_checkpoints(project, edited):
    edited("fit.py", "save_top_k=checkpoint.save_top_k", "save_top_k=4")
    assert len(project.top_k()) == 4


def test_the_last_checkpoint(project, edited):
    lines = Path("clone/src/steadygpt/fit.py").read_text().partition("LastCheckpoint(")[2]
    edited("fit.py", "LastCheckpoint(" + lines[: lines.index("),") + 2], "")
    assert project.top_k() and not project.last.exists()


def test_early_stopping(project, edited):
    edited("fit.py", "min_delta=stopping.min_delta", "min_delta=10", "--early_stopping.patience=2")
    assert (project.record()["status"], project.record()["step"]) == ("early_stopped", 12)


def test_weights_that_the_module_sets_stay(project, edited):
    built = 'build_network(self.hparams, given["network"])'
    more = "\n        self.network.head.weight.data.zero_()"
    edited("module.py", built, built + more)
    assert values(project.run(), "train_loss")[0] == pytest.approx(math.log(257))


def test_a_changed_forward_is_trained_and_generates_by_the_printed_command(project, edited):
    shown = edited("module.py", "return self.network(tokens)", "return 0 * self.network(tokens)")
    assert values(project.run(), "train_loss")[-1] == pytest.approx(math.log(257))
    assert "--network steadygpt.GPTModule" in shown
    edited.command("generate", project.run(), "--network=steadygpt.GPTModule", "--max_new_tokens=2")


def test_a_new_setting_is_a_flag_a_hyperparameter_and_in_the_help(project, edited):
    source = Path("clone/src/steadygpt/module.py")
    source.write_text(
        source.read_text().replace("return loss", "return loss + self.hparams.tax", 1)
    )
    declared = 'tax: float = setting(0.0, least=0)\n    """Added to the loss."""\n    peak_lr:'
    edited("settings.py", "peak_lr:", declared, "--model.tax=2")
    assert curves(project.run())["auxiliary_loss"][0][1] == pytest.approx(2)
    assert "Added to the loss. Default: 0.0." in edited.command("fit", "--help")
    assert torch.load(project.last)["hyper_parameters"]["tax"] == 2
    project.resume("--trainer.max_steps=25").refused("model.tax (2.0)")  # this source lacks it


def test_an_edit_is_kept_and_is_told_on_comparing_and_resuming(project, edited, unbroken):
    edited("module.py", "return loss", "return 2 * loss")
    compared = project.steady("compare", unbroken.run(), project.run()).ok().out
    core = Path(os.environ["STEADYGPT_CODE"], project.record()["kept_code"]["core"])
    assert "core_code" in compared and f"B {core}" in compared
    assert f"The earlier is in {core}" in project.resume("--trainer.max_steps=25").ok().err
    assert "return 2 * loss" in (core / "module.py").read_text()
    assert (core / "model/kernels/__init__.py").is_file()
    assert "earlier_cores" in project.steady("compare", unbroken.run(), project.run()).ok().out


def test_a_refused_resume_leaves_the_config_as_it_was(project, edited):
    edited("module.py", "return self.network(tokens)", "return 2 * self.network(tokens)")
    before = (project.run() / "config.yaml").read_text()
    project.resume("--trainer.max_steps=25", "--model.peak_lr=0.5").refused("not the one")
    assert (project.run() / "config.yaml").read_text() == before
