"""We remove or replace only what we wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT

RUN = "lightning_logs/version_0"


def snapshot(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in found if path.name != ".lock"}


def test_overwriting_the_last_checkpoint_leaves_the_best(project):
    project.fit("--trainer.max_steps=4", "--recovery.enabled=true").ok()
    best = project.top_k()[-1].read_bytes()
    torch.save({}, project.last)
    assert project.top_k()[-1].read_bytes() == best


@pytest.mark.slow
def test_a_pruned_checkpoint_that_the_user_puts_back_stays(project):
    project.interrupt(5)
    kept = {path: path.read_bytes() for path in project.top_k()}
    project.resume("--trainer.max_steps=16").ok()
    for path, content in kept.items():
        assert not path.exists()
        path.write_bytes(content)
    project.resume("--trainer.max_steps=24").ok()
    assert all(path.exists() for path in kept)


# --auto_resume


@pytest.mark.slow
@pytest.mark.parametrize(
    "first, second",
    [((), ("--model.peak_lr=0.01", "--model.dropout=0")), (("--model.weight_decay=0",), ())],
)
def test_auto_resume_leaves_another_experiment_alone(project, first, second):
    project.interrupt(6, *first, "--auto_resume")
    before = snapshot(project.run())
    assert "not the experiment of" in project.interrupt(3, *second, "--auto_resume").err
    assert "from step 3" in project.fit(*second, "--auto_resume", "--trainer.max_steps=5").ok().out
    assert snapshot(project.run()) == before
    launch = "--data.batch_size=6", "--trainer.accumulate_grad_batches=1", "--trainer.max_steps=7"
    assert "from step 6" in project.fit(*first, "--auto_resume", *launch).ok().out
    assert not project.run(2).exists()


def test_auto_resume_knows_a_stored_run_whose_defaults_have_changed(steady):
    shutil.copytree(ROOT / "tests/fixtures/v1_runs/muon", RUN)
    shutil.copy(ROOT / "tests/fixtures/v1_runs/text.txt", ".")
    command = "fit", "--auto_resume", "--data.path=text.txt", "--model.optimizer=muon"
    for first, last in ((6, 8), (8, 9)):
        assert f"from step {first}" in steady(*command, f"--trainer.max_steps={last}").ok().out


@pytest.mark.slow
@pytest.mark.parametrize("start", ["a file", "last", "the folder"])
def test_a_branch_resumes_whatever_has_become_of_its_parent(project, start):
    project.interrupt(5)
    name = {"a file": project.top_k()[0], "last": "last", "the folder": project.run()}[start]
    branch = "fit", "--ckpt_path", name, "--branch", "--auto_resume", "--model.peak_lr=0.01"
    project.steady(*branch, "--trainer.max_steps=7").ok()
    project.resume().ok()
    assert "from step 7" in project.steady(*branch, "--trainer.max_steps=9").ok().out
    assert project.record(1)["step"] == 9 and not project.run(2).exists()


def test_a_logger_beside_the_runs_makes_no_second_folder(project):
    logger = "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."
    project.interrupt(6, *logger)
    project.resume().ok()
    assert [path.name for path in project.run().parent.iterdir()] == ["version_0"]
    assert len(list(project.run().rglob("metrics.csv"))) == 2
    assert json.loads(project.steady("compare", project.run(), project.run(), "--json").ok().out)
