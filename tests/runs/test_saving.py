"""Saves in the background, and top-k files with weights alone."""

import errno
import threading
import time
from unittest import mock

import pytest
import torch

from tests.helpers import TUNED, during_step
from tests.support.run_state import differences, run_state

BACKGROUND = "--checkpoint.background=true"


def test_a_slow_save_holds_its_own_step_and_a_stop_waits_for_it(project, unbroken):
    stock, gone_on, saves = torch.save, threading.Event(), []

    def slow_save(checkpoint, file):
        assert gone_on.wait(60)  # which a save that held up training would wait for in vain
        time.sleep(0.05)
        saves.append(checkpoint["global_step"])
        stock(checkpoint, file)

    with mock.patch("torch.save", slow_save), during_step(7, lambda module: gone_on.set()):
        project.interrupt(10, BACKGROUND, "--checkpoint.save_top_k=-1")
    assert saves == [4, 8, 10]  # once for the top-k file and last.ckpt together
    assert project.saved()["global_step"] == project.record()["step"] == 10
    project.steady("fit", "--ckpt_path", project.top_k()[0], "--checkpoint.save_top_k=2").ok()
    assert differences(project.run(), unbroken.run()) == []


def test_a_failed_background_save_stops_the_run_and_prunes_nothing(project, unbroken):
    stock = torch.save

    def save(checkpoint, file):
        if checkpoint["global_step"] == 12:
            raise OSError(errno.ENOSPC, "No space left on device")
        stock(checkpoint, file)

    with mock.patch("torch.save", save):
        project.fit(BACKGROUND).refused("No space left", "from step 8", status=1)
    assert len(project.top_k()) == 2
    assert (project.run() / project.record()["best_checkpoint"]).exists()
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []


@pytest.mark.slow
def test_a_background_save_has_the_same_contents(project):
    for background in ("true", "false"):
        tied = "--model.tie_weights=true", f"--checkpoint.background={background}"
        project.fit(*TUNED, *tied).ok()
    assert differences(project.run(0), project.run(1)) == []
    weights = project.saved()["state_dict"]
    assert weights["network.head.weight"].is_set_to(weights["network.token_embedding.weight"])


@pytest.mark.slow
def test_top_k_files_with_weights_alone(project, unbroken):
    light = "--checkpoint.weights_only=true"
    for step in (4, 12):  # as if killed between a top-k file and last.ckpt
        stock = torch.save

        def save(checkpoint, file, step=step, stock=stock):
            if checkpoint["global_step"] == step and "optimizer_states" in checkpoint:
                raise ZeroDivisionError
            stock(checkpoint, file)

        with mock.patch("torch.save", save), pytest.raises(ZeroDivisionError):
            project.fit(light, "--auto_resume")
    project.resume().ok()
    assert run_state(project.run()) == run_state(unbroken.run())
    best = project.top_k()[-1]
    assert best.stat().st_size < 0.6 * project.last.stat().st_size
    for command in (["generate", "--seed=1"], ["validate", "--json", "--ckpt_path"]):
        ours, full = (project.steady(*command, run.run()).ok().out for run in (project, unbroken))
        assert ours == full
    project.steady("fit", "--ckpt_path", best).refused("only weights", "init_from")
