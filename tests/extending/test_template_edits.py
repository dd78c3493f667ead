"""The edits that a Lightning user makes to the template, here in subclasses."""

import math
import re
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate
from torchmetrics.classification import MulticlassAccuracy

import steadygpt
from steadygpt import GPT, GPTModule, TextDataModule
from tests.extending.test_module import values
from tests.helpers import STORY
from tests.support.run_state import curves

LARGE_VOCABULARY = ["--data.tokenizer=bpe", "--data.bpe_vocab_size=1200", f"--data.path={STORY}"]
LARGE_VOCABULARY += ["--trainer.limit_val_batches=4", "--trainer.max_steps=8"]


def own(kind, group="model"):
    return f"--{group}={__name__}.{kind.__name__}"


class WithAccuracy(GPTModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.accuracy = MulticlassAccuracy(257, average="micro", ignore_index=-100)

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]).mT, batch[1])
        self.log("val_accuracy", self.accuracy)
        return super().validation_step(batch, batch_idx)


def held_out_logits(project, checkpoint):
    """The logits of the validation windows, with their targets, by a plain loop."""
    network = steadygpt.load(checkpoint, "cpu").network
    tokens = torch.tensor(list(project.text.read_bytes()[-101:]))
    with torch.no_grad():
        return torch.cat([network(row[None])[0] for row in tokens[:-1].split(16)]), tokens[1:]


def test_a_torchmetrics_metric_is_logged(project):
    project.fit(own(WithAccuracy)).ok()
    logits, targets = held_out_logits(project, project.last)
    right = (logits.argmax(-1) == targets).float().mean()
    assert values(project.run(), "val_accuracy")[-1] == pytest.approx(float(right))


class Smoothed(GPTModule):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).mT, batch[1], label_smoothing=0.3)


class SmoothedInValidation(Smoothed):
    def validation_step(self, batch, batch_idx):
        return self.loss(batch)


@pytest.mark.parametrize("kind", [Smoothed, SmoothedInValidation])
def test_bits_per_byte_is_that_of_the_logits_whatever_the_loss(project, kind):
    project.fit(own(kind)).ok()
    bits = F.cross_entropy(*held_out_logits(project, project.last)) / math.log(2)
    assert values(project.run(), "val_bits_per_byte")[-1] == pytest.approx(float(bits), rel=1e-5)


class WithOtherName(GPTModule):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))


def test_another_name_for_the_validation_loss_has_the_same_value(project, unbroken):
    project.fit(own(WithOtherName)).ok()
    expected = values(unbroken.run(), "val_loss")
    assert values(project.run(), "val/loss") == pytest.approx(expected, rel=1e-6)


class Same(GPTModule):
    """It adds nothing."""


class SameData(TextDataModule):
    pass


class SameGPT(GPT):
    pass


@pytest.mark.needs_addon("budget", "small_text")
@pytest.mark.slow
def test_an_empty_subclass_trains_as_its_parent_under_a_budget(steady):
    budget = ["fit", f"--data.path={STORY}", "--budget=2e10", "--sample.max_new_tokens=0"]
    classes = [own(Same), own(SameData, "data"), own(SameGPT, "model.network")]
    results = [steadygpt.run(budget), steadygpt.run(budget + classes)]
    weights = [torch.load(each.best_checkpoint)["state_dict"] for each in results]
    assert_close(*weights, rtol=0, atol=0)
    assert "bpe_dropout: 0.0" not in (results[1].folder / "config.yaml").read_text()


class Unshifted(TextDataModule):
    def train_dataloader(self):
        def collate(rows):
            inputs, _ = default_collate(rows)
            return inputs, inputs.clone()

        return DataLoader(super().train_dataloader().dataset, self.batch_size, collate_fn=collate)


class WithOwnStep(GPTModule):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]).mT, batch[1], label_smoothing=0.1)


class Shifts(GPTModule):
    def loss(self, batch):
        return super().loss((batch[0][:, :-1], batch[1][:, 1:]))


@pytest.mark.parametrize("kind", [Same, WithOwnStep])
def test_targets_that_equal_the_inputs_are_refused(project, kind):
    project.fit(own(Unshifted, "data"), own(kind)).refused("targets equal its inputs")
    assert not project.last.exists()


def test_they_are_taken_by_a_module_that_shifts_them(project):
    project.fit(own(Unshifted, "data"), own(Shifts)).ok()
    assert project.record()["best_val_loss"] < 4


def test_a_module_that_lightning_has_loaded_writes_text(unbroken):
    written = GPTModule.load_from_checkpoint(unbroken.last).language_model()
    expected = steadygpt.load(unbroken.last)
    for prompt in ("The", ""):
        assert written.generate(prompt, 12, seed=0) == expected.generate(prompt, 12, seed=0)


def test_stochastic_weight_averaging_is_refused_with_a_remedy_that_works(project):
    swa = ["--trainer.callbacks+=StochasticWeightAveraging", "--trainer.callbacks.swa_lrs=0.01"]
    refusal = project.fit(*swa, "--trainer.max_steps=-1", "--trainer.max_epochs=5").refused()
    assert not project.run().exists()
    project.fit(*re.search(r"(--averaging.last) (\S+)\.", refusal.err).groups()).ok()


class NotesTheBar(pl.callbacks.RichProgressBar):
    shown = None

    def on_train_start(self, *arguments):
        super().on_train_start(*arguments)
        NotesTheBar.shown = []

    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        task = next(each for each in self.progress.tasks if each.id == self.train_progress_bar_id)
        self.shown.append(
            (re.search(r"Epoch \S+", task.description)[0], task.completed, task.total)
        )


def test_lightnings_rich_bar_shows_true_counts(project):
    project.fit(f"--trainer.callbacks+={__name__}.NotesTheBar").ok()
    # 48 batches of 3 windows, in epochs of 56. Lightning counts the epochs from 0.
    assert NotesTheBar.shown[0] == ("Epoch 0/2", 1, 48)
    assert NotesTheBar.shown[-1] == ("Epoch 2/2", 48, 48)


# The fused loss


def takes_plain_lines(project, *arguments):
    with mock.patch.object(GPT, "loss", autospec=True, side_effect=GPT.loss) as fused:
        project.fit(*arguments, "--sample.max_new_tokens=0").ok()
    return not any(call.args[1].size(1) == 16 for call in fused.call_args_list)


def test_a_small_vocabulary_takes_the_plain_loss_and_a_large_one_the_fused(project):
    assert takes_plain_lines(project)
    assert not takes_plain_lines(project, *LARGE_VOCABULARY)


class Capped(GPTModule):
    def forward(self, tokens):
        return 30 * (self.network(tokens) / 30).tanh()


class AddsAPenalty(GPTModule):
    def loss(self, batch):
        return super().loss(batch) + 0.5


@pytest.mark.parametrize(("kind", "is_plain"), [(Capped, True), (AddsAPenalty, False)])
def test_a_subclass_keeps_the_fused_loss_only_where_that_is_the_same(project, kind, is_plain):
    assert takes_plain_lines(project, *LARGE_VOCABULARY, own(kind)) == is_plain


def test_the_modules_losses_go_through_lightnings_own_log(project):
    assert "log" not in vars(GPTModule)
    stock = pl.LightningModule.log
    with mock.patch.object(pl.LightningModule, "log", autospec=True, side_effect=stock) as log:
        project.fit().ok()
    names = {call.args[1] for call in log.call_args_list}
    assert names == {"train_loss", "grad_norm", "val_loss", "val_perplexity", "val_bits_per_byte"}
    assert names <= curves(Path(project.run())).keys()
