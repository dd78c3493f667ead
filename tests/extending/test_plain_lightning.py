"""`fit` against a plain Lightning script, and against runs that an earlier release recorded."""

import copy
import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import yaml

from tests.extending import plain_lightning
from tests.helpers import ROOT, STORY
from tests.support.run_state import curves

RECORDED = json.loads((ROOT / "tests/fixtures/recorded_curves.json").read_text())


class Spy(pl.Callback):
    """Keeps a run's first weights and its batches."""

    latest = None

    def on_train_start(self, trainer, module):
        Spy.latest = self
        self.network = copy.deepcopy(module.network)
        self.training_batches = []
        self.validation_batches = list(trainer.val_dataloaders)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.training_batches.append(batch)


@pytest.mark.parametrize("steps", [40, pytest.param(900, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*many workers")
def test_the_default_recipe_gives_the_losses_of_a_plain_script(steady, steps, record_property):
    config = yaml.safe_load((ROOT / "configs/gpt_small.yaml").read_text())
    config["model"]["dropout"] = 0.0
    config["trainer"] |= {"max_steps": steps, "log_every_n_steps": 1}
    config["trainer"]["val_check_interval"] = min(100, steps // 2)
    Path("recipe.yaml").write_text(yaml.safe_dump(config))
    spy = f"--trainer.callbacks+={__name__}.Spy"
    steady("fit", "--config=recipe.yaml", "--trainer.accelerator=cpu", spy).ok()
    ours = curves(Path("lightning_logs/version_0"))
    assert max(norm for _, norm in ours["grad_norm"]) > 1  # so clipping is compared too

    data = plain_lightning.PlainData(Spy.latest.training_batches, Spy.latest.validation_batches)
    plain = plain_lightning.train(Spy.latest.network, data, config)
    gaps = [
        abs(loss - expected)
        for tag, losses in (("train_loss", plain.train_losses), ("val_loss", plain.val_losses))
        for (_, loss), expected in zip(ours[tag], losses, strict=True)
    ]
    record_property("largest_gap", max(gaps))
    assert max(gaps) < 1e-5


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", RECORDED)
def test_a_recipe_gives_the_curves_that_were_recorded_with_version_0_3(project, name):
    project.text.write_text(STORY.read_text())
    project.fit(*RECORDED[name]["arguments"]).ok()
    logged = curves(project.run())
    for tag, recorded in RECORDED[name]["curves"].items():
        assert dict(logged[tag]) == pytest.approx(dict(recorded), rel=2e-3), tag
