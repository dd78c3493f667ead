"""What may happen around a run: to its folder of text, to the cache, and to its own records."""

import json
import os
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator

from tests.helpers import during_step, posix_only
from tests.support.run_state import differences


@pytest.mark.parametrize("path", [".", "**/*"])
@pytest.mark.slow
def test_a_run_inside_its_own_text_resumes(project, own_cache, path):
    project.fit("--data.path", path).ok()
    Path("log").touch()  # as `tee` makes it
    project.interrupt(6, "--data.path", path)
    Path("log").write_text("What the run has printed since.")
    assert "written since the run began" in project.steady("fit", "--ckpt_path", "last").ok().err
    assert (
        project.record(1)["data"]["sources"][0]["parts"]
        == (project.record(0)["data"]["sources"][0]["parts"])
    )
    assert differences(project.run(0), project.run(1)) == []


@posix_only
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow_after_first
def test_clearing_the_cache_does_not_touch_a_run(project, unbroken, own_cache, workers):
    with during_step(2, lambda module: project.steady("cache", "--clear").ok()):
        project.fit("--data.num_workers", workers).ok()
    assert not list(own_cache.rglob("*.bin"))
    assert differences(project.run(), unbroken.run()) == []


def overwrite(file):
    file.write_bytes(file.read_bytes()[::-1])


@pytest.mark.parametrize("part", ["train", "val"])
@pytest.mark.parametrize("damage", [overwrite, lambda file: os.truncate(file, 10)])
@pytest.mark.slow_after_first
def test_changed_tokens_stop_the_run_before_they_are_used(
    project, unbroken, own_cache, part, damage
):
    with during_step(6, lambda module: damage(next(own_cache.rglob(f"{part}.bin")))):
        project.fit().refused(f"{part}.bin", "changed or lost", "from step 4", status=1)
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []


def test_a_new_time_on_the_tokens_does_no_harm(project, own_cache):
    with during_step(2, lambda module: os.utime(next(own_cache.rglob("train.bin")), (1, 1))):
        project.fit("--trainer.max_steps=4").ok()


DAMAGE = [
    *(None, "", "[1]", '{"format_version": 1}', '{"format_version": "x"}'),
    *({"hashes": None}, {"best_checkpoint": 3}, {"step": "x"}, {"data": {}}, {"config": []}),
]


@pytest.mark.parametrize("damage", DAMAGE, ids=str)
@pytest.mark.slow_after_first
def test_resuming_mends_a_damaged_record_also_of_a_finished_run(project, unbroken, damage):
    shutil.copytree(unbroken.run(), project.run())
    file, whole = project.run() / "run.json", unbroken.record()
    file.unlink()
    if damage is not None:
        file.write_text(damage if isinstance(damage, str) else json.dumps(whole | damage))
    project.steady("generate", project.run(), "--max_new_tokens=1").ok()
    refusal = project.steady("compare", project.run(), unbroken.run()).refused("run.json is dam")
    project.steady("fit", *refusal.err.split()[-2:]).ok()
    assert (
        project.steady("compare", project.run(), unbroken.run(), "--json").json()["differences"]
        == []
    )
    assert differences(project.run(), unbroken.run()) == []


def test_the_times_do_not_grow_with_the_epochs(project):
    short = "--trainer.limit_train_batches=2", "--trainer.val_check_interval=100"
    project.fit(*short, "--trainer.max_steps=50").ok()
    (launch,) = json.loads((project.run() / "timing.json").read_text())["launches"]
    assert [epoch["steps"] for epoch in launch["epochs"]] == [1] * 30 + [20]


def test_tensorboards_python_loader_shows_each_step_once(project):
    with during_step(7, lambda module: 1 / 0), pytest.raises(ZeroDivisionError):
        project.fit()
    project.resume().ok()
    loader = plugin_event_accumulator.EventAccumulator(str(project.run()), {"tensors": 0})
    assert [point.step for point in loader.Reload().Tensors("train_loss")] == [*range(1, 25)]
