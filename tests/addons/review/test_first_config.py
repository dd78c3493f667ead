"""What a review says of the config of a first run."""

import pytest

from steadygpt.addons.review.before_fit import review_before_fit
from steadygpt.training.resume.planning import plan_steps
from tests.commands.test_first_config import CONFIG
from tests.helpers import built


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
