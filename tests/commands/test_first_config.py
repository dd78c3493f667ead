"""The config of a first run trains without excuses, and without advice meant for large models."""

import pytest
import yaml

from tests.helpers import ROOT, STORY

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
