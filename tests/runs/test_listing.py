"""Naming runs, listing them, and pruning their checkpoints."""

import json
from pathlib import Path

import pytest

import steadygpt
from benchmarks.run_state import differences
from steadygpt.runs.folder import RunFolder

NAME = "<b>a & b</b>"


def listed(steady, *arguments):
    return {row["name"]: row for row in steady("runs", *arguments, "--json").json()}


def test_a_name_last_and_best_stand_for_a_run_or_a_model(project, steady):
    project.fit("--name", NAME, "--model.peak_lr=0.01").ok()
    project.fit().ok()

    def text(model):
        return steady("generate", model, "--seed=1", "--max_new_tokens=20").ok().out

    assert text(NAME) == text(project.run(0)) != text(project.run(1)) == text("best")
    assert text("last") == text(project.run(1) / "checkpoints/last.ckpt")
    assert steadygpt.load(NAME).score("The ferry") == steadygpt.load(project.run()).score(
        "The ferry"
    )
    assert "model.peak_lr" in steady("compare", NAME, "last").ok().out
    scored = steady("validate", "--ckpt_path", NAME, "--json").json()
    assert scored["val_loss"] == pytest.approx(project.record()["best_val_loss"])
    steady("export", NAME, "--format=hf", "--output=out").ok()
    project.fit("--model.init_from=best", "--trainer.max_steps=6").ok()
    assert Path(project.record(2)["config"]["model"]["init_from"]).samefile(project.run(1))


def test_a_name_outlasts_a_resume_and_is_taken_once(project, steady, unbroken):
    project.interrupt(6, "--name=one")
    project.fit("--name=one").refused("called one already", "--ckpt_path one")
    project.fit("--name=best").refused("--name cannot be")
    project.run().joinpath("run.json").write_text("{")
    project.resume("--trainer.max_time=00:00:00:00").ok()
    project.fit("--name=two", "--auto_resume", "--trainer.max_steps=6").ok()
    project.fit("--name=one", "--auto_resume").ok()
    assert list(listed(steady)) == ["one", "two"]
    assert not differences(project.run(), unbroken.run())
    steady("fit", "--ckpt_path=one", "--branch", "--trainer.max_steps=26").ok()
    assert list(listed(steady)) == ["one", "two", "version_2"]


def test_a_killed_run_is_not_listed_as_running(project, steady):
    project.fit().ok()
    row = listed(steady)["version_0"]
    assert (row["status"], row["folder"]) == ("finished", str(Path("lightning_logs/version_0")))
    assert row["best_val_bits_per_byte"] == project.record()["best_val_bits_per_byte"]
    assert row["bytes"] > project.last.stat().st_size
    project.run().joinpath("run.json").write_text(
        json.dumps(project.record() | {"status": "running"})
    )
    with RunFolder(project.run()).writing():
        assert listed(steady, "lightning_logs")["version_0"]["status"] == "running"
    assert listed(steady, project.run())["version_0"]["status"] == "killed"
    assert "killed" in steady("runs").ok().out
    assert "nothing to prune" in steady("runs", "--prune", "--yes").ok().out


def test_pruning_shows_what_goes_and_the_run_still_resumes(project, steady, unbroken):
    project.interrupt(18, "--checkpoint.save_top_k=3")
    (notes := project.last.with_name("mine.ckpt")).write_text("kept")
    *spare, best = project.top_k()
    shown = steady("runs", "--prune").ok().out
    assert all(file.name in shown and file.exists() for file in spare) and best.name not in shown
    steady("runs", "--prune", "--only_best", "--yes").ok()
    assert project.top_k() == [best] and notes.exists()
    notes.unlink()
    project.resume().ok()
    assert "weights" not in differences(project.run(), unbroken.run())
    steady("runs", "--prune", "--only_best", "--yes").ok()
    assert [*project.last.parent.iterdir()] == [project.run() / project.record()["best_checkpoint"]]
    steady("generate", "best", "--max_new_tokens=2").ok()


def test_remote_runs_are_listed_and_found_by_name(project, steady, s3):
    root = f"{s3.url}/project"
    project.fit("--name=far", f"--trainer.default_root_dir={root}", "--trainer.max_steps=6").ok()
    assert listed(steady, root)["far"]["status"] == "finished"
    steady("validate", "--ckpt_path=far", f"--trainer.default_root_dir={root}").ok()
    steady("runs", root, "--prune").refused("local runs")
