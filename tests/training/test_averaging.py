import pytest
import torch
from lightning.pytorch import Callback
from torch.testing import assert_close

from tests.helpers import TUNED
from tests.support.run_state import curves, differences

WEIGHTS = {}


class Watcher(Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        WEIGHTS[trainer.global_step] = {k: v.clone() for k, v in module.state_dict().items()}


@pytest.mark.parametrize(("last", "first_step"), [(0.25, 19), (3, 22), (100, 1)])
@pytest.mark.slow
def test_the_final_model_is_the_mean_and_is_what_was_scored(project, unbroken, last, first_step):
    project.fit("--trainer.callbacks+", f"{__name__}.Watcher").ok()
    project.fit("--averaging.last", last).ok()
    steps = [WEIGHTS[step] for step in range(first_step, 25)]
    mean = {name: torch.stack([each[name] for each in steps]).mean(0) for name in steps[0]}
    assert_close(dict(project.saved(1)["state_dict"]), mean, atol=1e-6, rtol=0)
    logged = curves(project.run(1))
    assert logged["train_loss"] == curves(unbroken.run())["train_loss"]
    last_file = project.run(1) / "checkpoints/last.ckpt"
    scores = project.steady("validate", "--ckpt_path", last_file, "--json").json()
    assert logged["val_loss"][-1] == (24, pytest.approx(scores["val_loss"]))


# Before the average begins, at its first step, inside it, and before the last step.
@pytest.mark.parametrize("step", [14, 15, 18, 23])
@pytest.mark.slow
def test_the_tuned_recipe_resumes_on_the_same_bits(project, step):
    project.interrupt(step, *TUNED)
    project.resume().ok()
    project.fit(*TUNED).ok()
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.slow
def test_a_finished_run_trains_on_from_its_trained_weights_and_not_from_the_mean(project):
    project.fit("--averaging.last=4").ok()
    project.resume("--trainer.max_steps=32").ok()
    project.fit("--averaging.last=4", "--trainer.max_steps=32", "--model.decay_steps=24").ok()
    assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"], atol=0, rtol=0)


def test_an_average_that_is_asked_for_late_says_where_it_begins(project):
    project.interrupt(20)
    assert "begins at step 21, not 13" in project.resume("--averaging.last=0.5").ok().err
    assert project.saved()["callbacks"]["averaging"]["count"] == 4


def test_a_run_that_stops_early_keeps_its_trained_weights(project):
    stops = ["--early_stopping.min_delta=100", "--early_stopping.patience=3"]
    project.fit(*stops).ok()
    project.fit(*stops, "--averaging.last=0.9").ok()
    assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"], atol=0, rtol=0)


@pytest.mark.parametrize("last", ["-1", "2.5", ".nan", ".inf"])
def test_a_length_that_means_nothing_is_refused(project, last):
    project.fit("--averaging.last", last).refused("averaging.last")
