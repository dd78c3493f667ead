"""Editing a line in a copy of the core changes the run as that line suggests."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.extending.test_module import values
from tests.extending.test_template_edits import LARGE_VOCABULARY
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


END_OF_INIT = "self.held_out_scores = TextScores()  # over a whole validation or test set"


def edit_only(file, old, new):
    source = Path("clone/src/steadygpt", file)
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new, 1))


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
        edit_only(file, old, new)
        return command("fit", "--config", project.config, *arguments)

    fit.command = command
    return fit


def test_the_logged_training_loss(project, edited, unbroken):
    edited("module.py", "self.train_loss.compute())", "self.train_loss.compute() / 2)")
    halves = [value / 2 for value in values(unbroken.run(), "train_loss")]
    assert values(project.run(), "train_loss") == pytest.approx(halves)


def test_the_logged_validation_loss_ranks_the_checkpoints(project, edited, unbroken):
    edited("module.py", 'self.log("val_loss", scores["loss"],', 'self.log("val_loss", -loss,')
    assert project.record()["best_step"] == 4
    first = values(unbroken.run(), "val_loss")[0]
    assert project.record()["best_val_loss"] == pytest.approx(-first)


def test_a_new_metric_is_shown_and_can_be_watched(project, edited):
    logged = 'self.log("val_perplexity", scores["perplexity"])'
    more = '\n        self.log("val/gain", 9 - loss, prog_bar=True)'
    watching = "--checkpoint.monitor=val/gain", "--checkpoint.mode=max"
    assert "  val/gain " in edited("module.py", logged, logged + more, *watching)
    assert "val_gain=" in project.record()["best_checkpoint"]


def test_another_name_for_the_validation_loss_has_the_same_value(project, edited, unbroken):
    edited("module.py", 'self.log("val_loss"', 'self.log("val/loss"')
    assert values(project.run(), "val/loss") == values(unbroken.run(), "val_loss")


def test_a_torchmetrics_metric_in_init(project, edited):
    logged = 'self.log("val_perplexity", scores["perplexity"])'
    more = '\n        self.worst.update(loss)\n        self.log("val_worst", self.worst)'
    edit_only("module.py", logged, logged + more)
    edit_only("module.py", "import torch\n", "import torch\nfrom torchmetrics import MaxMetric\n")
    edited("module.py", END_OF_INIT, END_OF_INIT + "\n        self.worst = MaxMetric()")
    pairs = zip(values(project.run(), "val_worst"), values(project.run(), "val_loss"), strict=True)
    assert all(mean < worst < mean + 1 for worst, mean in pairs)


# Under FSDP the network is built as shapes alone at any size, as a large one always is.
@pytest.mark.parametrize("arguments", [[], LARGE_VOCABULARY, ["--trainer.strategy=fsdp2"]])
@pytest.mark.parametrize(
    "zeros", ["torch.zeros(vocab_size)", "torch.zeros_like(self.network.head.weight[:, 0])"]
)
def test_a_tensor_from_init_is_added_to_the_logits(project, edited, arguments, zeros):
    made = f"\n        self.bias = {zeros}\n        self.bias[255] = 30"
    edit_only("module.py", END_OF_INIT, END_OF_INIT + made)
    added = "return self.network(tokens).clone().add_(self.bias)"
    edited("module.py", "return self.network(tokens)", added, *arguments, "--trainer.max_steps=4")
    assert values(project.run(), "train_loss")[0] == pytest.approx(30, abs=0.5)
    assert values(project.run(), "val_loss")[0] > 25


@pytest.mark.parametrize("arguments", [[], LARGE_VOCABULARY])
def test_label_smoothing_is_trained_on_and_not_scored(project, edited, arguments):
    plain_line = 'targets.flatten(), reduction="sum"'
    edited("module.py", plain_line, f"{plain_line}, label_smoothing=0.3", *arguments)
    scores = project.steady("validate", "--ckpt_path", project.last, "--json").json()
    for tag in ("val_loss", "val_bits_per_byte"):  # by the source as it is shipped
        assert values(project.run(), tag)[-1] == pytest.approx(scores[tag], rel=1e-5)
    project.fit(*arguments).ok()
    smoothed, plain = (values(project.run(version), "train_loss")[-1] for version in (0, 1))
    assert smoothed > plain + 0.05


def test_an_edit_that_acts_only_later_is_not_passed_over_by_the_fused_loss(project, edited):
    plain_line = "return summed / tokens"
    edited(
        "module.py", plain_line, f"{plain_line} + 10 * (self.global_step > 3)", *LARGE_VOCABULARY
    )
    assert [loss > 10 for loss in values(project.run(), "train_loss")] == [False] * 4 + [True] * 4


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
    edited(
        "datamodule.py", "train_end = 1 - val_share - test_share", "train_end, val_share = 0.7, 0.3"
    )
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
    built = 'build_network(self.hparams, given["network"], family)'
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
        source.read_text().replace("= self.loss(batch)", "= self.loss(batch) + self.hparams.tax")
    )
    declared = 'tax: float = setting(0.0, least=0)\n    """Added to the loss."""\n    peak_lr:'
    edited("settings.py", "peak_lr:", declared, "--model.tax=2")
    assert values(project.run(), "train_loss")[0] == pytest.approx(math.log(257) + 2, abs=0.05)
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
