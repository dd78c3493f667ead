"""A data module of the user's own, through `fit`."""

import functools
import json

import pytest
import torch
from torch.testing import assert_close

from tests.distributed.job import OVERLAYS, Job
from tests.extending.test_module import EDITS, STOPPABLE, resumes_exactly, stop_at, values
from tests.helpers import posix_only
from tests.support.run_state import differences

DATA = ["--data", f"{EDITS}.Data"]


@pytest.mark.parametrize(
    ("kind", "workers", "is_read_again"),
    [
        ("indexed", 0, False),
        ("indexed", 2, False),
        ("stateful", 0, False),
        ("weighted", 0, True),
        ("endless", 0, True),
        ("endless", 1, True),
    ],
)
@pytest.mark.slow
def test_each_kind_of_loader_resumes_exactly(project, monkeypatch, kind, workers, is_read_again):
    settings = [*DATA, "--data.kind", kind, "--data.workers", workers]
    result = resumes_exactly(project, monkeypatch, *settings, step=7)  # at the end of a pass
    assert ("has no state_dict" in result.err) == is_read_again
    assert "no `tokenizer`" in result.err
    assert project.record()["best_val_loss"] < 4.5  # 5.5 when untrained
    project.steady("compare", project.run(0), project.run(1)).ok()
    project.steady("generate", project.run()).refused("no tokenizer")


@posix_only
@pytest.mark.parametrize("kind", ["indexed", "stateful", "weighted"])
@pytest.mark.slow
def test_they_resume_exactly_on_two_processes(project, kind):
    settings = [*DATA, "--data.kind", kind, *OVERLAYS["ddp"], STOPPABLE, "--trainer.max_steps=12"]
    start = functools.partial(Job.fit, project, *settings)
    start(setups={1: functools.partial(stop_at, "6 SIGTERM")}).ends_with(143)
    start("--auto_resume").ok()
    start().ok()
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.slow
@posix_only
def test_the_loss_is_the_mean_over_a_steps_scored_tokens_however_it_is_divided(project):
    settings = [*DATA, "--data.kind=ordered", "--data.size=24", "--model.dropout=0"]
    settings += ["--model.optimizer=torch.optim.SGD", "--trainer.max_steps=6"]
    project.fit(*settings, "--data.batch_size=8", "--trainer.accumulate_grad_batches=1").ok()
    project.fit(*settings, "--data.batch_size=2", "--trainer.accumulate_grad_batches=4").ok()
    Job.fit(project, *settings, *OVERLAYS["ddp"], "--data.batch_size=2").ok()
    for divided in (1, 2):
        for tag in ("train_loss", "grad_norm"):
            assert values(project.run(divided), tag) == pytest.approx(
                values(project.run(0), tag), rel=1e-5
            )
        assert_close(project.saved(divided)["state_dict"], project.saved(0)["state_dict"])


def test_epochs_count_the_loaders_batches(project):
    by_epochs = [
        "--trainer.max_steps=-1",
        "--trainer.max_epochs=3",
        "--trainer.accumulate_grad_batches=1",
    ]
    project.fit(*DATA, *by_epochs).ok()
    assert project.record()["step"] == 3 * 7
    project.fit(*DATA, *by_epochs, "--data.kind=endless").refused("no length", "trainer.max_steps")


def test_other_data_is_refused_on_resuming(project):
    project.fit(*DATA, "--trainer.max_steps=4").ok()
    project.fit(*DATA, "--ckpt_path=last", "--data.size=21").refused("20 items", "21 items")


def test_with_a_tokenizer_it_samples_generates_and_exports(project):
    assert "Sample" in project.fit("--data", f"{EDITS}.WithTokenizer").ok().out
    project.steady("generate", project.run()).ok()
    project.steady("export", project.run(), "--format=hf", "--output=out").ok()
    scores = project.steady(
        "validate", "--config", project.run() / "config.yaml", "--ckpt_path=best", "--json"
    )
    assert scores.json()["val_loss"] == pytest.approx(project.record()["best_val_loss"])


@pytest.mark.slow
def test_a_bare_one_is_told_what_it_lacks(project):
    bare = ["--data", f"{EDITS}.Bare", "--model.context_length=16"]
    project.fit(*bare).refused("--model.vocab_size")
    project.fit(*bare, "--model.vocab_size=10").refused("the vocabulary has 10")
    assert "no best checkpoint" in project.fit(*bare, "--model.vocab_size=50").ok().err
    assert project.record(1)["status"] == "finished" and torch.is_tensor(
        project.saved(1)["state_dict"]["network.head.weight"]
    )
    project.steady("report", project.run(1)).ok()


@pytest.mark.slow
def test_a_subclass_of_ours_keeps_its_text_and_changes_its_batches(project, monkeypatch):
    assert "bits per byte" in resumes_exactly(project, monkeypatch, "--data", f"{EDITS}.Masked").out
    project.steady("generate", project.run()).ok()


@posix_only
@pytest.mark.slow
def test_validation_scores_each_item_once_on_any_number_of_processes(project):
    project.fit(*DATA, "--trainer.max_steps=4").ok()  # 8 items, which 3 cannot share evenly
    scoring = "validate", "--config", project.run() / "config.yaml", "--ckpt_path=last", "--json"
    output = Job(project.folder, *scoring, *OVERLAYS["ddp"], processes=3).ok().output
    shared = json.loads(output.splitlines()[-1])
    assert shared["val_loss"] == pytest.approx(project.record()["best_val_loss"], rel=1e-6)
