"""Each source's own validation loss, and weights that change."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from steadygpt import TextDataModule, load
from tests.distributed.job import Job
from tests.helpers import posix_only
from tests.support.run_state import curves, differences

SOURCES = "--data.path=[a.txt, b.txt, c.txt]"


@pytest.fixture(autouse=True)
def texts(story):
    Path("a.txt").write_text(story[:1500])
    Path("b.txt").write_text("".join(f"{n * n} " for n in range(40)))
    Path("c.txt").write_text(story[3000:3900].upper())


def loss_of_each(run):
    """Token by token, over the same windows."""
    corpus = TextDataModule(["a.txt", "b.txt", "c.txt"], tokenizer="bytes").corpus
    ids, network = torch.tensor(corpus.tokens("val").astype(int)), load(run, "cpu").network
    windows = zip(ids[:-1].split(16), ids[1:].split(16), strict=True)
    nats = torch.cat(
        [F.cross_entropy(network(x[None])[0], y, reduction="none") for x, y in windows]
    )
    first, *rest = (source.parts["val"].tokens for source in corpus.card.sources)
    return [part.mean().item() for part in nats.split([first - 1, *rest])]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=[posix_only, pytest.mark.slow])])
def test_each_source_has_its_own_validation_loss(project, processes):
    if processes == 1:
        project.fit(SOURCES).ok()
    else:
        overlay = "--config", "configs/fsdp.yaml", "--trainer.devices=2"
        Job(project.folder, "fit", "--config", project.config, SOURCES, *overlay).ok()
    record = project.record()
    assert [entry["name"] for entry in record["val_by_source"]] == ["a.txt", "b.txt", "c.txt"]
    losses = [entry["val_loss"] for entry in record["val_by_source"]]
    assert losses == pytest.approx(loss_of_each(project.run()), rel=1e-5)
    assert len(curves(project.run())["val_loss_by_source/b.txt"]) == 6
    assert f"b.txt: loss {losses[1]:.4f}" in project.steady("report", project.run()).ok().out


def test_a_single_source_has_the_runs_loss(unbroken):
    (entry,) = unbroken.record()["val_by_source"]
    assert entry["val_loss"] == unbroken.record()["best_val_loss"]


def test_the_weights_change_at_their_step_and_each_source_goes_on_where_it_was():
    changes = {5: [0, 1], 7: [1, 0]}
    data = TextDataModule(
        ["a.txt", "c.txt"],
        tokenizer="bytes",
        context_length=16,
        weights=[1, 1],
        weight_changes=changes,
    )
    sampler = data.train_dataloader().sampler
    sampler.plan(lambda step: 4 * step)
    starts = np.array([window.start for window in sampler.at(0, 60)])
    from_second = starts >= data.corpus.card.sources[0].parts["train"].tokens
    assert from_second[:20].sum() == 10 and from_second[20:28].all() and not from_second[28:].any()
    assert len(set(starts)) == 60


@pytest.mark.slow
def test_a_run_with_changing_weights_resumes_exactly_and_only_the_future_may_change(project):
    both = "--data.weight_changes=" + json.dumps({4: [1, 0, 3], 12: [0, 1, 0]})
    project.fit(SOURCES, both).ok()
    project.interrupt(6, SOURCES, "--data.weight_changes={4: [1, 0, 3]}")
    resume = "fit", "--ckpt_path", project.run(1)
    project.steady(*resume, "--data.weight_changes={5: [1, 0, 3]}").refused("cannot change")
    project.steady(*resume, both).ok()
    assert differences(project.run(0), project.run(1)) == []
    project.fit(SOURCES).ok()
    assert differences(project.run(0), project.run(2))


@pytest.mark.parametrize(
    "changes", ["{4: [1, 1]}", "{4: [0, 0, 0]}", "{0: [1, 1, 1]}", "{4: [1, -1, 1]}"]
)
def test_a_wrong_change_is_refused(project, changes):
    project.fit(SOURCES, f"--data.weight_changes={changes}").refused("data.weight_changes")


def test_a_change_after_the_end_is_named(project):
    assert "No effect" in project.fit(SOURCES, "--data.weight_changes={99: [1, 1, 1]}").ok().err
