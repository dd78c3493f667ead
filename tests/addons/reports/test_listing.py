"""Naming runs, listing them, and pruning their checkpoints."""

import json
from pathlib import Path

import pytest

import steadygpt
from tests.helpers import without_plots
from tests.support.run_state import differences

NAME = "<b>a & b</b>"


def listed(steady, *arguments):
    return {row["name"]: row for row in steady("runs", *arguments, "--json").json()}


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_name_outlasts_a_resume_and_is_taken_once(project, steady, unbroken):
    project.interrupt(6, "--name=one")
    project.fit("--name=one").refused("called one already", "--ckpt_path lightning_logs")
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
    with project.written_by_another():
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
    for name in ("best", "last"):
        steady("generate", name, "--max_new_tokens=2").ok()


def test_pruning_spares_the_base_of_another_run(project, steady):
    project.fit().ok()
    project.fit("--model.init_from=last", "--trainer.max_steps=6").ok()
    steady("runs", "--prune", "--only_best", "--yes").ok()
    assert [(project.run(n) / "checkpoints/last.ckpt").exists() for n in (0, 1)] == [True, False]


def test_pruning_counts_only_what_it_has_removed(project, steady, monkeypatch):
    project.fit("--checkpoint.save_top_k=3").ok()
    base, spare, _ = project.top_k()

    def agree_after_a_fine_tune_has_begun(question):
        assert "2 checkpoints" in question
        project.fit("--model.init_from", base, "--trainer.max_steps=6").ok()
        return "y"

    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", agree_after_a_fine_tune_has_begun)
    assert "Removed 1 checkpoint " in steady("runs", "--prune").ok().out
    assert base.exists() and not spare.exists()


def test_a_repeated_command_cannot_start_from_the_newest_run(project):
    project.fit().ok()
    project.fit("--model.init_from=best", "--auto_resume").refused("version_0", "--auto_resume")


def test_runs_of_one_name_on_other_texts_are_not_ranked(project, steady, story):
    for root, size in (("a", 3000), ("b", 4000)):
        project.text.write_text(story[:size])
        project.fit("--name=same", f"--trainer.default_root_dir={root}").ok()
    with without_plots():
        said = steady("report", *(f"{root}/lightning_logs/version_0" for root in "ab")).ok().out
    assert "they are not ranked" in " ".join(said.split())


@pytest.mark.slow
def test_a_sweep_starts_from_a_named_run_and_its_trials_are_listed(project, steady):
    project.fit("--name=base").ok()
    flags = "--model.init_from=base", f"--data.path={project.text}", "--data.context_length=16"
    steady("sweep", *flags, "--trainer.max_steps=2", "--model.warmup=0").ok()
    (trial,) = steady("runs", *Path("lightning_logs").glob("sweep_*"), "--json").json()
    assert trial["status"] == "finished"


@pytest.mark.slow
def test_remote_runs_are_listed_and_found_by_name(project, steady, s3):
    root = f"{s3.url}/project"
    project.fit("--name=far", f"--trainer.default_root_dir={root}", "--trainer.max_steps=6").ok()
    assert listed(steady, root)["far"]["status"] == "finished"
    steady("validate", "--ckpt_path=far", f"--trainer.default_root_dir={root}").ok()
    steady("runs", root, "--prune").refused("local runs")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("root", [".", "tuned"])
def test_pruning_from_a_subfolder_spares_the_base_of_a_lora_run(project, steady, monkeypatch, root):
    project.fit().ok()
    lora = "--model.init_from=lightning_logs/version_0/checkpoints/last.ckpt", "--model.lora_rank=2"
    project.fit(*lora, "--trainer.max_steps=6", f"--trainer.default_root_dir={root}").ok()
    tuned = max(Path(root, "lightning_logs").absolute().iterdir())
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    steady("runs", "..", "--prune", "--only_best", "--yes").ok()
    assert project.last.exists()
    steady("export", tuned, "--format=peft", "--output=adapters").ok()


FIRST_IS_BEST = "--checkpoint.mode=max", "--early_stopping.mode=max"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "flags, ending",
    [
        ([], "already finished"),
        (["--early_stopping.patience=1"], "stopped early"),
        (["--checkpoint.weights_only=true"], "already finished"),
    ],
)
def test_a_run_that_was_pruned_to_its_best_has_ended(project, steady, flags, ending):
    project.fit(*FIRST_IS_BEST, *flags).ok()
    steady("runs", "--prune", "--only_best", "--yes").ok()
    before = project.record()
    assert before["best_step"] < before["step"] and not project.last.exists()
    assert ending in project.fit(*FIRST_IS_BEST, *flags, "--auto_resume").ok().out
    assert ending in steady("fit", "--ckpt_path=last").ok().out
    assert project.record() == before and not (project.last.exists() or project.run(1).exists())


@pytest.mark.slow
def test_a_pruned_run_keeps_its_final_length_and_trains_on_when_asked(project, steady):
    project.interrupt(23, *FIRST_IS_BEST, "--early_stopping.patience=9", "--trainer.max_steps=40")
    project.resume("--trainer.max_steps=24").ok()
    steady("runs", "--prune", "--only_best", "--yes").ok()
    assert "already finished" in steady("fit", "--ckpt_path=last").ok().out
    assert "was pruned" in steady("fit", "--ckpt_path=last", "--trainer.max_steps=26").ok().err
    assert project.record()["step"] == 26
