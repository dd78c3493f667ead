"""More of what a Lightning user does to the template, in subclasses and in a copy of the core."""

import os
import signal
import subprocess
import sys
from collections import UserDict
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.classification import MulticlassAccuracy

from steadygpt import GPTModule, TextDataModule
from steadygpt.model.protocol import inputs_and_targets
from steadygpt.training.devices.fused_loss import may_fuse_loss
from tests.extending.test_core_edits import END_OF_INIT, edit_only
from tests.extending.test_core_edits import edited as edited
from tests.extending.test_module import values
from tests.extending.test_template_edits import LARGE_VOCABULARY
from tests.helpers import ROOT, STORY
from tests.support.run_state import curves

SHORT = "--trainer.max_steps=4"


def own(kind, group="model"):
    return f"--{group}={__name__}.{kind.__name__}"


# The fused loss


def loss_with(plain_lines):
    """`GPTModule.loss`, with other plain lines."""

    def loss(self, batch):
        inputs, targets = inputs_and_targets(batch)
        if self.fuses_loss:
            return self.network.loss(inputs, targets) / (targets >= 0).sum()
        return plain_lines(self(inputs).float(), targets) / (targets >= 0).sum()

    return loss


def summed(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum", **options)


RARELY_ACTING_EDITS = {
    "a masked token": lambda logits, targets: summed(logits, targets.where(targets != 778, -100)),
    "a high cap": lambda logits, targets: summed(logits.clamp(max=500), targets),
    "the first positions": lambda logits, targets: summed(logits[:, :64], targets[:, :64]),
    "slight smoothing": lambda logits, targets: summed(logits, targets, label_smoothing=1e-7),
}


@pytest.mark.parametrize("edit", RARELY_ACTING_EDITS)
def test_the_fused_loss_passes_over_no_edit_that_a_trial_batch_would_miss(edit):
    module = GPTModule(2000, 128, n_layers=1, emb_dim=8)
    assert may_fuse_loss(module, loss_with(summed))
    assert not may_fuse_loss(module, loss_with(RARELY_ACTING_EDITS[edit]))


@pytest.mark.slow
def test_a_token_that_the_plain_lines_mask_is_not_trained_on(project, edited):
    data = TextDataModule(str(STORY), bpe_vocab_size=1200)
    (token,) = data.corpus.tokenizer.encode(" the")
    plain_line = "summed = F.cross_entropy(logits.flatten(0, 1), targets.flatten()"
    masked = f"{plain_line}.where(targets.flatten() != {token}, -100)"
    edited("module.py", plain_line, masked, *LARGE_VOCABULARY)
    project.fit(*LARGE_VOCABULARY).ok()
    with_edit, without = (sum(values(project.run(version), "train_loss")) for version in (0, 1))
    assert with_edit < without - 0.5


# Metrics


class LargestOf(CatMetric):
    """Its state is a list."""

    def compute(self):
        return super().compute().max()


class MetricsByEpoch(GPTModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.batches = SumMetric()
        self.largest = LargestOf()
        tops = {f"top_{k}": MulticlassAccuracy(257, top_k=k, average="micro") for k in (1, 5)}
        self.accuracies = MetricCollection(tops)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.batches.update(1)
        self.largest.update(loss.detach())
        self.accuracies.update(self(batch[0]).mT, batch[1])
        self.log("batches", self.batches, on_step=False, on_epoch=True)
        self.log("largest", self.largest, on_step=False, on_epoch=True)
        self.log_dict(self.accuracies, on_step=False, on_epoch=True)
        return loss


@pytest.mark.slow
def test_a_metric_that_is_logged_by_epoch_goes_on_through_a_resume(project):
    arguments = own(MetricsByEpoch), "--trainer.max_steps=12"
    project.fit(*arguments).ok()
    with during_update(6):
        assert project.fit(*arguments).status == 143
    project.fit(*arguments, "--ckpt_path=last").ok()
    assert values(project.run(1), "batches") == [20, 4]
    for tag in ("largest", "top_1", "top_5"):
        assert values(project.run(1), tag) == values(project.run(0), tag)


def during_update(step):
    """Send SIGTERM in the update that makes `step`."""

    def on_after_backward(self):
        if self.global_step + 1 == step and self.trainer.fit_loop.batch_idx % 2:
            signal.raise_signal(signal.SIGTERM)

    return mock.patch.object(GPTModule, "on_after_backward", on_after_backward)


class LogsInOneProcess(MetricsByEpoch):
    def training_step(self, batch, batch_idx):
        if self.trainer.is_global_zero:
            self.log("first", 1.0, on_step=False, on_epoch=True, rank_zero_only=True)
        return super().training_step(batch, batch_idx)


@pytest.mark.slow
def test_a_metric_goes_on_in_more_processes_of_which_one_logs_more(project):
    arguments = own(LogsInOneProcess), "--trainer.max_steps=12"
    with during_update(6):
        assert project.fit(*arguments).status == 143
    command = [sys.executable, "-m", "steadygpt", "fit", "--config", project.config, *arguments]
    command += ["--ckpt_path=last", "--trainer.devices=2"]
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=120)
    assert values(project.run(), "batches") == [20, 4]


def test_a_validation_step_needs_no_trainer():
    module = GPTModule(50, 8, n_layers=1, emb_dim=8).eval()
    inputs, targets = torch.randint(50, (2, 3, 8))
    with torch.no_grad(), pytest.warns(UserWarning, match="self.log"):
        loss = module.validation_step((inputs, targets), 0)
    assert_close(loss, F.cross_entropy(module(inputs).mT, targets))


class TwoLoaders(TextDataModule):
    def val_dataloader(self):
        seen = Subset(self.text.training_windows(), range(4))
        return [super().val_dataloader(), DataLoader(seen, 2)]


def test_the_loss_of_one_of_several_loaders_can_be_watched(project, unbroken):
    first = "val_loss/dataloader_idx_0"
    watching = f"--checkpoint.monitor={first}", f"--early_stopping.monitor={first}"
    project.fit(own(TwoLoaders, "data"), *watching).ok()
    assert values(project.run(), first) == values(unbroken.run(), "val_loss")
    assert values(project.run(), "val_loss/dataloader_idx_1") != values(project.run(), first)


# Steps and clipping


class ClipsAsLightningDoes(GPTModule):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


def test_lightnings_own_clipping_works_in_mixed_precision(project):
    arguments = SHORT, "--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=0.1"
    project.fit(*arguments).ok()
    project.fit(*arguments, own(ClipsAsLightningDoes)).ok()
    assert_close(project.weights(1), project.weights(0))


class SkipsTheThirdStep(GPTModule):
    def training_step(self, batch, batch_idx):
        return None if self.global_step == 2 else self.loss(batch)


def test_a_skipped_step_does_not_repeat_the_figures_of_the_one_before(project):
    project.fit(own(SkipsTheThirdStep), SHORT).ok()
    assert values(project.run(), "grad_norm")[2] == 0
    assert len(set(values(project.run(), "train_loss"))) == len(values(project.run(), "lr")) == 3


# Batches that are dicts


class Collated(pl.LightningDataModule):
    """As transformers' collator gives them, with labels that are not shifted."""

    vocab_size, context_length = 257, 16

    def train_dataloader(self):
        def collate(rows):
            tokens = torch.stack(rows)
            mask = torch.ones_like(tokens)
            return UserDict(input_ids=tokens, attention_mask=mask, labels=tokens.clone())

        rows = torch.tensor(list(STORY.read_bytes()[:320])).view(-1, 16)
        return DataLoader(list(rows), 4, collate_fn=collate)

    def val_dataloader(self):
        return self.train_dataloader()


class TakesDicts(GPTModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.batches = SumMetric()

    def pair(self, batch):
        return batch["input_ids"], batch.pop("labels")

    def training_step(self, batch, batch_idx):
        self.batches.update(1)
        self.log("batches", self.batches.compute())
        return super().training_step(self.pair(batch))

    def validation_step(self, batch, batch_idx):
        return super().validation_step(self.pair(batch))


class ShiftsDicts(TakesDicts):
    def pair(self, batch):
        inputs, labels = super().pair(batch)
        return inputs[:, :-1], labels[:, 1:]


def test_labels_in_a_dict_that_equal_the_inputs_are_refused(project):
    project.fit(own(Collated, "data"), own(TakesDicts)).refused("targets equal its inputs")


def test_a_module_that_shifts_them_trains_and_the_check_leaves_its_metrics_alone(project):
    project.fit(own(Collated, "data"), own(ShiftsDicts), SHORT).ok()
    assert values(project.run(), "batches") == [2, 4, 6, 8]


class OnlyItsLossTakesDicts(GPTModule):
    def loss(self, batch):
        return super().loss((batch["input_ids"][:, :-1], batch["labels"][:, 1:]))


def test_a_dict_that_reaches_a_stock_step_is_refused_in_a_sentence(project):
    refusal = project.fit(own(Collated, "data"), own(OnlyItsLossTakesDicts))
    refusal.refused("override the module's steps")


# In a copy of the core


@pytest.mark.slow
def test_a_copy_of_a_large_network_in_init_has_its_weights(project, edited):
    edit_only("training/building.py", "PARAMETERS = 50e6", "PARAMETERS = 50")
    edit_only("module.py", "import torch\n", "import copy\nimport torch\n")
    copied = "\n        self.average = copy.deepcopy(self.network)"
    edited("module.py", END_OF_INIT, END_OF_INIT + copied, SHORT, "--model.peak_lr=0.001")
    weights = project.weights()
    assert_close(weights["average.head.weight"], weights["network.head.weight"], atol=0.01, rtol=0)


@pytest.mark.slow
def test_the_norm_is_still_watched_without_the_modules_clipping(project, edited, unbroken):
    edited("module.py", "def configure_gradient_clipping", "def unused")
    expected = values(unbroken.run(), "grad_norm")
    assert values(project.run(), "grad_norm") == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_run_without_the_description_callback_resumes(project, edited):
    edited("fit.py", "        Description(),", "", SHORT)
    edited.command("fit", "--ckpt_path", project.last, "--trainer.max_steps=5")
    assert project.record()["step"] == 5


@pytest.mark.slow
def test_a_bar_and_a_second_logger_can_be_added_in_fit(project, edited):
    edit_only("fit.py", "from lightning", "import lightning.pytorch as pl\nfrom lightning")
    edit_only("fit.py", "return TensorBoardLogger(", "board = TensorBoardLogger(")
    both = "metric=False,\n    )\n    return [board, pl.loggers.CSVLogger(folder.path)]"
    edit_only("fit.py", "metric=False,\n    )", both)
    shown = edited("fit.py", " Progress(),", " Progress(), pl.callbacks.TQDMProgressBar(),", SHORT)
    assert "Epoch 0" in shown
    assert "val_loss" in next(project.run().rglob("metrics.csv")).read_text()
    assert "val_loss" in curves(project.run())
