import json
from pathlib import Path

import pytest

from tests.helpers import Project
from tests.support.run_state import curves, run_state


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parent(tmp_path_factory, steady):
    project = Project(tmp_path_factory.mktemp("parent"), steady)
    project.fit("--checkpoint.save_top_k=-1").ok()
    return project


@pytest.mark.slow
def test_a_branch_goes_on_as_its_parent_did_and_leaves_it_alone(parent, steady):
    before, start = contents(parent.run()), parent.top_k()[1]
    steady("fit", "--ckpt_path", start, "--branch", "--trainer.default_root_dir=other").ok()
    branch = Path("other/lightning_logs/version_0")
    assert contents(parent.run()) == before
    ours, theirs = run_state(branch), run_state(parent.run())
    assert all(ours[part] == theirs[part] for part in ("weights", "optimizer state"))
    assert set(ours["top-k files"]) == {file.name for file in parent.top_k()[2:]}
    assert json.loads((branch / "run.json").read_text())["parent"] == {
        "run": str(parent.run()),
        "checkpoint": str(start),
        "step": 8,
    }
    assert start.name in steady("report", branch).ok().out


@pytest.mark.slow
def test_a_branch_takes_another_rate_and_is_requeued_as_itself(parent, project):
    branch = "--ckpt_path", parent.top_k()[1], "--branch", "--auto_resume"
    rate = "--model.schedule=constant", "--model.peak_lr=0.005"
    project.interrupt(14, *branch, *rate)
    assert "from step 14" in project.fit(*branch, *rate).ok().out
    assert dict(curves(project.run())["lr"]) == pytest.approx(dict.fromkeys(range(9, 25), 0.005))
    assert project.record()["parent"]["step"] == 8 and not project.run(1).exists()


@pytest.mark.slow
def test_mistakes_with_branches(parent, project):
    project.fit("--branch").refused("--ckpt_path")
    project.steady("fit", "--ckpt_path", parent.last, "--branch").refused("trainer.max_steps")
    assert not project.run().exists()
    project.interrupt(5)
    assert "add --branch" in project.resume("--trainer.default_root_dir=other").ok().err
