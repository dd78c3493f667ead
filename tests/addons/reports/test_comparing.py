import json
import shutil

import pytest
import torch

from tests.helpers import STORY

PLANTED = {
    "seed": "--seed_everything 8",
    "precision": "--trainer.precision 64-true",
    "model.n_layers": "--model.n_layers 2",
    "model.initialization": "--model.initialization torch",
    "data.text": "--data.path other.txt",
    "data.val_fraction": "--data.val_fraction 0.2",
    "data.tokenizer": "--data.tokenizer char",
    "data.context_length": "--data.context_length 12",
    "data.stride": "--data.stride 8",
    "data.batch_size": "--data.batch_size 4",
    "model.peak_lr": "--model.peak_lr 0.01",
    "model.dropout": "--model.dropout 0",
    "trainer.gradient_clip_val": "--trainer.gradient_clip_val 0.1",
}


def compared(project, unbroken):
    return project.steady("compare", unbroken.run(), project.run(), "--json").json()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("key", PLANTED)
def test_a_planted_difference_is_named_first(project, unbroken, key):
    (project.folder / "other.txt").write_text(STORY.read_text()[2000:3010])
    project.fit(*PLANTED[key].split()).ok()
    found = compared(project, unbroken)
    assert [d["key"] for d in found["differences"] if not d["follows_from"]] == [key]
    assert found["differences"][0]["key"] == key and found["curves_part_at"] <= 3


def test_other_threads_and_other_first_weights_are_named(project, unbroken):
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        project.fit("--model.init_from", unbroken.last).ok()
    finally:
        torch.set_num_threads(before)
    keys = [difference["key"] for difference in compared(project, unbroken)["differences"]]
    assert keys[:2] == ["threads", "model.init_from"] and "initial_weights" in keys


def test_the_curves_part_where_the_schedules_do(project, unbroken):
    project.fit("--model.min_lr", 0.01).ok()  # the fifth update is the last at the same rate
    assert compared(project, unbroken)["curves_part_at"] == 7


def test_twins_differ_in_nothing_though_one_was_resumed_renamed_and_mailed(project, unbroken):
    project.interrupt(9)
    project.resume().ok()
    shutil.copytree(project.run(), "mailed", ignore=lambda *_: ["checkpoints"])
    found = project.steady("compare", unbroken.run(), "mailed", "--json").json()
    assert found["differences"] == [] and found["curves_part_at"] is None
    assert "the same, up to step 24" in project.steady("compare", "mailed", unbroken.run()).out


def test_the_device_comes_first_and_speed_is_held_against_its_spread(project, unbroken):
    project.fit("--seed_everything", 8).ok()
    record = project.record() | {"device": "cuda"}
    record["versions"]["torch"] = "2.11.0"
    (project.run() / "run.json").write_text(json.dumps(record))
    timing = json.loads((unbroken.run() / "timing.json").read_text())
    for factor, exceeds in ((1, False), (1000, True)):
        step = timing["launches"][0]["step_seconds"]
        step.update({name: step[name] * factor for name in ("low", "median", "high")})
        (project.run() / "timing.json").write_text(json.dumps(timing))
        found = compared(project, unbroken)
        assert found["tokens_per_second"]["exceeds_spread"] == exceeds
    assert [d["key"] for d in found["differences"]][:3] == ["device", "seed", "versions.torch"]


@pytest.mark.slow
def test_no_secret_of_a_url_is_in_what_would_be_mailed(project, serve):
    url, _ = serve(lambda request: request.reply(project.text.read_bytes()))
    secret = url.replace("//", "//ann:hunter2@") + "/text.txt?token=sesame"
    result = project.interrupt(5, "--data.path", secret)
    project.resume().ok()
    project.steady("report", project.run()).ok()
    mailed = b"".join(file.read_bytes() for file in project.run().iterdir() if file.is_file())
    everything = mailed + (result.out + result.err).encode()
    assert b"/text.txt" in mailed and b"hunter2" not in everything and b"sesame" not in everything
