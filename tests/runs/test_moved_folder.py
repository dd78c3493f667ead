"""A run whose folder is moved stops, and leaves alone the run that has taken its path."""

import functools
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from tensorboard.summary.writer import event_file_writer
from tensorboard.summary.writer.record_writer import RecordWriter

import steadygpt
from steadygpt import GPTModule
from tests.distributed.job import OVERLAYS, Job
from tests.extending.test_own_trainer import parts, trainer
from tests.helpers import during_step, posix_only

pytestmark = posix_only  # Windows cannot move a folder with an open file
LOGS, RUN = Path("lightning_logs"), Path("lightning_logs/version_0")
MOVED = "was moved, renamed or deleted"


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")
    }


def replace_logs(other_logs):
    """The other run has the same settings, and so the names that the first would prune."""
    LOGS.rename("moved")
    shutil.copytree(other_logs, LOGS)


def assert_same_weights(first, second):
    weights = [torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--checkpoint.background=true", "--recovery.enabled=true"],
        ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=.", "--trainer.max_steps=20"],
    ],
    ids=["plain", "background", "another logger"],
)
def test_it_stops_and_resumes_from_its_new_place(project, unbroken, flags):
    other = unbroken.folder / LOGS
    with during_step(10, lambda module: replace_logs(other)):
        result = project.fit(*flags).refused(MOVED, "--ckpt_path", status=1)
    assert "last good checkpoint" not in result.err
    assert contents(LOGS) == contents(other)
    project.steady("fit", "--ckpt_path=moved/version_0").ok()
    assert contents(RUN) == contents(unbroken.run())
    if not flags:
        assert_same_weights(Path("moved/version_0"), unbroken.run())


@pytest.mark.parametrize(
    "change",
    [lambda: LOGS.rename("moved"), lambda: RUN.rename("moved"), lambda: shutil.rmtree(LOGS)],
    ids=["logs renamed", "run renamed", "deleted"],
)
def test_it_does_not_make_its_old_path_again(project, change):
    with during_step(6, lambda module: change()):
        project.fit().refused(MOVED, status=1)
    assert not RUN.exists()


def test_a_second_run_trains_at_the_old_path_while_the_first_is_paused(project, monkeypatch):
    """A parent of the current folder moves, so the relative path follows and the whole does not."""
    first, second = project.folder / "work", {}
    first.mkdir()
    monkeypatch.chdir(first)

    def move_and_train(module):
        first.rename(project.folder / "moved")
        project.fit(f"--trainer.default_root_dir={first}", "--trainer.max_steps=4").ok()
        second.update(contents(first))

    with during_step(6, move_and_train):
        project.fit("--trainer.default_root_dir=.").refused(MOVED, status=1)
    assert Path(RUN, "checkpoints/last.ckpt") in second and contents(first) == second


class MovesIn(Callback):
    """Between the checks of a step, just before that hook's saves, removals and records."""

    def __init__(self, hook: str, other_logs: str):
        self.other_logs = other_logs
        setattr(self, hook, self.move)

    def move(self, trainer, *args, **kwargs):
        if trainer.global_step >= 12 and not Path("moved").exists():
            replace_logs(self.other_logs)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "hook", ["on_validation_end", "on_save_checkpoint", "on_train_end", "on_fit_end", "teardown"]
)
def test_no_write_or_removal_follows_a_move(project, unbroken, hook):
    other = unbroken.folder / LOGS
    callback = {"class_path": f"{__name__}.MovesIn"}
    callback["init_args"] = {"hook": hook, "other_logs": str(other)}
    project.fit(f"--trainer.callbacks=[{callback}]").refused(MOVED, status=1)
    assert contents(LOGS) == contents(other)


def test_a_save_in_the_background_replaces_and_prunes_nothing(project, unbroken):
    other, stock = unbroken.folder / LOGS, torch.save

    def save(checkpoint, file):
        stock(checkpoint, file)
        if checkpoint["global_step"] == 16:
            assert threading.current_thread() is not threading.main_thread()
            replace_logs(other)

    with mock.patch("torch.save", save):
        project.fit("--checkpoint.background=true").refused(MOVED, status=1)
    assert contents(LOGS) == contents(other)


def test_a_resume_does_not_go_on_in_a_run_that_took_the_path_as_it_planned(project, unbroken):
    project.fit("--model.peak_lr=0.01").ok()
    other, stock = unbroken.folder / LOGS, GPTModule.plan_schedule

    def plan_schedule(self, *args):
        if not Path("moved").exists():
            replace_logs(other)
        return stock(self, *args)

    with mock.patch.object(GPTModule, "plan_schedule", plan_schedule):
        project.resume("--trainer.max_steps=26").refused("Run the command again")
    assert contents(LOGS) == contents(other)


def test_a_trainer_of_ones_own_stops_too(project, unbroken):
    other = unbroken.folder / LOGS
    with during_step(6, lambda module: replace_logs(other)), pytest.raises(Exception, match=MOVED):
        trainer(**steadygpt.guarantees(RUN)).fit(*parts(project))
    assert contents(LOGS) == contents(other)


def move_at_a_save(other_logs):
    def on_validation_end(self):
        if self.global_step == 8:
            replace_logs(other_logs)

    GPTModule.on_validation_epoch_end = on_validation_end


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [OVERLAYS["ddp"], [*OVERLAYS["fsdp"], "--checkpoint.sharded=true"]]
)
def test_no_process_of_a_job_writes_to_the_old_path(project, unbroken, flags):
    other = unbroken.folder / LOGS
    setups = {0: functools.partial(move_at_a_save, other)}
    job = Job.fit(project, *flags, setups=setups).ends_with(1)
    assert job.output.count("error:") == 1 and MOVED in job.output
    assert contents(LOGS) == contents(other)


def test_a_tensorboard_with_other_private_names_fails_no_run(project, monkeypatch):
    class RenamedWriter:
        def __init__(self, file):
            records = RecordWriter(file)
            self.write = records.write
            self.flush = records.flush
            self.close = records.close

    monkeypatch.setattr(event_file_writer, "RecordWriter", RenamedWriter)
    project.fit("--trainer.max_steps=4").ok()
    assert list(project.run().glob("events.*"))
