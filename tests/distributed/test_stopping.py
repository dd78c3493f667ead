"""Stopping a job of several processes, and resuming it on as many or on others."""

import functools
import signal

import pytest

from steadygpt import GPTModule
from tests.distributed.job import OVERLAYS, Job, largest_gap
from tests.helpers import posix_only
from tests.support.run_state import differences

pytestmark = posix_only


def signal_at(step, number):
    stock = GPTModule.on_before_optimizer_step

    def hook(self, optimizer):
        if self.global_step + 1 == step:
            signal.raise_signal(number)
        stock(self, optimizer)

    GPTModule.on_before_optimizer_step = hook


def at(step, number):
    return functools.partial(signal_at, step, number)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overlay", "processes", "optimizer"),
    [("ddp", 2, "adamw"), ("zero", 2, "adamw"), ("fsdp", 2, "adamw"), ("zero", 3, "muon")],
)
def test_it_resumes_bit_for_bit_after_a_signal_to_one(project, overlay, processes, optimizer):
    settings = [*OVERLAYS[overlay], "--trainer.max_steps", 14, "--model.optimizer", optimizer]
    start = functools.partial(Job.fit, project, *settings, processes=processes)
    start().ok()

    job = start(setups={1: at(6, signal.SIGTERM)}).ends_with(143)
    assert job.output.count("Interrupted at step 6, and saved") == 1
    assert project.record(1)["status"] == "interrupted"

    job = start("--ckpt_path", "last", setups={1: at(11, signal.SIGKILL)})
    assert job.statuses()[:2] == [1, 137], job.output
    assert "Another process of this job has ended" in job.output and "from step 8" in job.output

    start("--auto_resume").ok()
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.slow
def test_a_run_moves_from_two_processes_to_one_and_back(project, overlay):
    """With no global batch stated: the accumulation follows by itself."""
    settings = [*OVERLAYS[overlay], "--trainer.max_steps", 14, "--model.tie_weights", "true"]
    Job.fit(project, *settings).ok()
    Job.fit(project, *settings, setups={0: at(5, signal.SIGINT)}).ends_with(130)
    alone = ["--ckpt_path", "last", "--trainer.devices", 1, "--trainer.strategy", "auto"]
    moved = project.interrupt(9, *alone, "--trainer.max_steps", 14)
    assert "each step is 4 x 3 sequences" in moved.out and "trainer.devices: 2 -> 1" in moved.out
    Job.fit(project, *settings, "--ckpt_path", "last").ok()
    for tag in ("train_loss", "val_loss"):
        assert largest_gap(project.run(0), project.run(1), tag) < 1e-4


def poison_step_six():
    stock = GPTModule.training_step

    def training_step(self, batch):
        return stock(self, batch) * (float("nan") if self.global_step == 5 else 1)

    GPTModule.training_step = training_step


@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_a_nan_in_one_process_ends_them_all(project, overlay):
    job = Job.fit(project, *OVERLAYS[overlay], setups={1: poison_step_six}).ends_with(1)
    assert job.output.count("diverged at step 6") == 1
    assert project.saved()["global_step"] == 4 and project.record()["status"] == "failed"


def test_what_the_first_process_finds_ends_them_all(project):
    project.fit("--trainer.max_steps", 4).ok()
    job = Job(project.folder, "fit", "--ckpt_path", project.last).ok()
    assert job.output.count("already finished") == 1
    job = Job.fit(project, "--trainer.default_root_dir", project.text).ends_with(2)
    assert job.output.count("Cannot make a run folder") == 1
