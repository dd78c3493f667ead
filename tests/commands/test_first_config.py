"""The config of a first run trains without excuses, and without advice meant for large models."""

import pytest
import yaml

from steadygpt.addons.review.before_fit import review_before_fit
from steadygpt.training.resume.planning import plan_steps
from tests.helpers import ROOT, STORY, built

CONFIG = ROOT / "configs" / "gpt_small.yaml"


def test_it_has_only_the_groups_of_a_plain_lightning_run():
    groups = {"seed_everything", "data", "model", "trainer", "checkpoint", "early_stopping"}
    assert set(yaml.safe_load(CONFIG.read_text())) == groups


@pytest.mark.slow
@pytest.mark.parametrize("characters", [None, 6000])
def test_fit_neither_challenges_it_nor_warns(steady, tmp_path, characters):
    flags = ["--trainer.max_steps=20"]
    if characters:
        (tmp_path / "my.txt").write_text(STORY.read_text()[-characters:])
        flags.append("--data.path=my.txt")
    result = steady("fit", "--config", CONFIG, *flags).ok()
    assert "\nReview" not in result.out
    assert result.err == ""


def test_review_still_says_that_the_text_is_short(steady):
    assert "tokens for each parameter is too few" in steady("review", "--config", CONFIG).ok().out


@pytest.mark.parametrize(("layers", "is_challenged"), [(9, False), (10, True)])
def test_fit_applies_the_scaling_laws_from_70m_parameters(layers, is_challenged):
    size = f"--model.n_layers={layers}", "--model.emb_dim=768"  # 7.1M parameters a layer
    run = built("fit", "--config", CONFIG, *size, "--plan.device_memory_gb=100")
    run.data.prepare_data()
    run.data.setup("fit")
    plan_steps(run.trainer, run.module, run.data.train_dataloader())
    challenges = " ".join(review_before_fit(run))
    assert ("tokens for each parameter is too few" in challenges) == is_challenged
