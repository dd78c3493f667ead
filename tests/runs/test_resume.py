import os
import shutil
import signal
from unittest import mock

import pytest
from lightning.pytorch import Callback

from steadygpt import AtomicCheckpointIO, LastCheckpoint, ResumableEarlyStopping
from tests.helpers import during_step
from tests.support.run_state import curves, differences, events

NEVER_IMPROVES = ["--early_stopping.min_delta", 100, "--early_stopping.patience", 3]


class Killed(BaseException):
    """Ends a run with no chance to save."""


def kill(*arguments, **options):
    raise Killed


# Before the first validation, on one, just after one, at an epoch's end, and on the last but one.
@pytest.mark.parametrize("step", [1, 4, 5, 10, 23])
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_bits_in_the_same_folder(project, unbroken, step):
    project.interrupt(step)
    assert (project.record()["status"], project.record()["step"]) == ("interrupted", step)
    assert project.saved()["global_step"] == step
    assert f"from step {step}" in project.resume().ok().out
    assert differences(project.run(), unbroken.run()) == []
    assert not project.run(1).exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "--data.num_workers 2",
        "--model.architecture modern --model.qk_norm true --model.optimizer muon",
        "--model.activation_checkpointing true --model.schedule wsd --model.tie_weights true",
        "--data.tokenizer bpe --trainer.max_steps -1 --trainer.max_epochs 2",
        "--data.path+ configs/texts/the_ferry.txt --data.weights [2,1] --data.val_fraction 0.01",
    ],
)
def test_each_way_of_training_resumes_exactly(project, settings):
    project.interrupt(6, *settings.split(), number=signal.SIGINT)
    project.resume().ok()
    project.fit(*settings.split()).ok()
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.slow
def test_replayed_steps_are_logged_once(project, unbroken):
    with during_step(12, kill), pytest.raises(Killed):
        project.fit("--checkpoint.every_n_train_steps", 9)
    assert project.saved()["global_step"] == 9
    assert curves(project.run())["lr"][-1][0] == 11
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []
    assert [e.step for e in events(project.run()).Tensors("sample/text_summary")] == [
        4,
        8,
        12,
        16,
        20,
        24,
    ]


def test_last_is_saved_on_a_time_interval(project):
    with during_step(3, kill), pytest.raises(Killed):
        project.fit("--checkpoint.every_n_seconds", 1e-9)
    assert project.saved()["global_step"] == 2


@pytest.mark.parametrize("step", [12, 24])
@pytest.mark.parametrize(
    "before", [(AtomicCheckpointIO, "remove_checkpoint"), (LastCheckpoint, "on_validation_end")]
)
@pytest.mark.slow_after_first
def test_a_kill_between_the_saves_of_one_validation_loses_nothing(project, unbroken, before, step):
    patch = mock.patch.object(*before, kill)
    with during_step(step, lambda module: patch.start()), pytest.raises(Killed):
        project.fit()
    patch.stop()
    assert project.saved()["global_step"] == step - 4
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []


def test_a_moved_folder_resumes_from_another_working_folder(project, unbroken, steady, tmp_path):
    project.interrupt(14, "--data.path", "text.txt")
    moved = shutil.move(project.run(), tmp_path / "else where")
    os.chdir(tmp_path.parent)
    steady("fit", "--ckpt_path", moved).ok()
    assert differences(moved, unbroken.run()) == []


def test_going_back_keeps_the_later_checkpoints_and_replays_the_same_run(project, unbroken):
    project.fit().ok()
    earlier, later = project.top_k()
    kept = {path.name: path.read_bytes() for path in (later, project.last)}
    assert "Moved 2 later checkpoints" in project.steady("fit", "--ckpt_path", earlier).ok().err
    aside = project.run() / "checkpoints" / "set_aside_1"
    assert {path.name: path.read_bytes() for path in aside.glob("*.ckpt")} == kept
    assert differences(project.run(), unbroken.run()) == []


def test_a_lone_checkpoint_goes_on_in_a_new_folder(project, unbroken):
    project.interrupt(6)
    shutil.copy(project.last, "mailed.ckpt")
    project.steady("fit", "--ckpt_path", "mailed.ckpt").ok()
    assert differences(project.run(1), unbroken.run()) == ["logged curves"]
    assert project.saved(0)["global_step"] == 6


def test_last_finds_the_newest_run_and_says_which(project, unbroken):
    project.fit("--ckpt_path", "last").refused("found no run", "--auto_resume")
    project.interrupt(2)
    project.interrupt(3)
    assert "version_1" in project.fit("--ckpt_path", "last").ok().err
    assert differences(project.run(1), unbroken.run()) == []


@pytest.mark.slow
def test_auto_resume_starts_resumes_and_then_says_it_is_finished(project, unbroken):
    project.interrupt(9, "--auto_resume")
    project.fit("--auto_resume").ok()
    saved = project.last.read_bytes()
    assert "already finished" in project.fit("--auto_resume").ok().out
    assert project.last.read_bytes() == saved
    assert differences(project.run(), unbroken.run()) == []


@pytest.mark.slow
def test_the_early_stopping_count_goes_on_and_a_stopped_run_stays_stopped(project):
    project.interrupt(13, *NEVER_IMPROVES)
    assert "Stopped early at step 16" in project.resume().ok().out
    assert "stopped early at step 16" in project.resume().ok().out
    assert (project.record()["status"], project.saved()["global_step"]) == ("early_stopped", 16)
    assert "patience: 3 -> 4" in project.resume("--early_stopping.patience", 4).ok().out
    assert (project.record()["status"], project.record()["step"]) == ("early_stopped", 20)


def test_a_renamed_callback_keeps_its_state():
    assert type("Renamed", (ResumableEarlyStopping,), {})().state_key == "early_stopping"


class AsksForTheLength(Callback):
    def setup(self, trainer, pl_module, stage):
        assert trainer.estimated_stepping_batches == 24


@pytest.mark.slow
def test_a_callback_that_starts_the_loader_early_does_not_move_it(project, unbroken):
    callback = ["--trainer.callbacks+", f"{__name__}.AsksForTheLength", "--data.num_workers", 1]
    project.interrupt(6, *callback)
    project.resume().refused("trainer.callbacks", "config.yaml")
    project.resume("--config", project.run() / "config.yaml").ok()
    assert differences(project.run(), unbroken.run()) == []


def test_max_time_stops_cleanly_and_applies_to_one_launch(project, unbroken):
    assert "max_time is up" in project.fit("--trainer.max_time", "00:00:00:00").ok().out
    assert project.record()["status"] == "interrupted"
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []


@pytest.mark.slow
def test_a_drawn_seed_is_kept(project):
    project.interrupt(6, "--seed_everything", "true")
    seed = project.record()["seed"]
    project.fit("--seed_everything", "true", "--ckpt_path", "last").ok()
    project.fit("--seed_everything", seed).ok()
    assert differences(project.run(0), project.run(1)) == []


def test_a_resume_from_a_top_k_file_of_several_saves_later_leaves_no_displaced_file(
    project, unbroken
):
    """As when an upload is cut after the newest top-k file, and has skipped the one before."""
    project.interrupt(8)
    shutil.copytree(project.run(), "as_uploaded")
    with during_step(16, lambda module: signal.raise_signal(signal.SIGTERM)):
        assert project.resume().status == 128 + signal.SIGTERM
    newest = project.top_k()[-1]
    assert newest.name.startswith("step=16")
    shutil.copy(newest, "as_uploaded/checkpoints")
    shutil.rmtree(project.run())
    shutil.move("as_uploaded", project.run())

    project.resume().ok()

    assert [file.name for file in project.top_k()] == [file.name for file in unbroken.top_k()]
