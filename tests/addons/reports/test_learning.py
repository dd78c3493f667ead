"""Each planted fault of learning is named, and a healthy run has none."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from steadygpt.addons.reports.history import Logged
from steadygpt.addons.reports.learning import faults
from tests.helpers import STORY, during_step, without_plots
from tests.support.run_state import curves, differences

LONGER = (
    "--trainer.max_steps=150",
    "--trainer.accumulate_grad_batches=1",
    "--trainer.val_check_interval=15",
)
LONGER += "--data.batch_size=16", "--early_stopping.patience=null", "--sample.max_new_tokens=0"
PLENTY = "--data.path", STORY, "--trainer.limit_val_batches=2"


def found(project):
    with without_plots():
        (run,) = project.steady("report", project.run(), "--json").json()["runs"]
    assert run["val_loss"] and run["train_loss"] and run["best_val_loss"]
    return {fault["kind"]: fault["step"] for fault in run["learning"]}


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (
            "overfitting",
            [
                "--model.emb_dim=64",
                "--model.dropout=0",
                "--model.peak_lr=0.01",
                "--model.min_lr=0.01",
            ],
        ),
        ("still_improving", [*PLENTY, "--model.peak_lr=0.002"]),
        ("rate_too_high", [*PLENTY, "--model.peak_lr=0.5"]),
        ("worse_than_chance", [*PLENTY, "--model.peak_lr=9", "--model.min_lr=9"]),
        ("clipping", [*PLENTY, "--trainer.gradient_clip_val=0.01"]),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_named(project, kind, flags):
    project.fit(*LONGER, *flags).ok()
    assert kind in found(project)
    assert "Learning" in project.steady("report", project.run()).ok().out


@pytest.mark.slow
def test_a_spike_is_named_with_its_step(project):
    def blow(module):
        handle = module.network.final_norm.register_forward_hook(
            lambda *call: (handle.remove(), -3 * call[2])[1]
        )

    with during_step(70, blow):
        project.fit(*LONGER, *PLENTY).ok()
    assert found(project)["spike"] == 70


def test_a_healthy_run_gets_no_warning(project):
    project.fit(*LONGER, "--model.peak_lr=0.01", "--trainer.max_steps=75").ok()
    assert found(project) == {}


@pytest.mark.slow
def test_the_layers_sizes_add_up_and_change_nothing(project, unbroken):
    project.fit("--layer_sizes.every_n_steps=4").ok()
    logged = {tag: dict(points) for tag, points in curves(project.run()).items()}
    norms = torch.tensor([points[8] for tag, points in logged.items() if "grad_norm_by" in tag])
    assert norms.norm().item() == pytest.approx(logged["grad_norm"][8], rel=1e-4)
    assert 0 < logged["update_by_layer/blocks.0"][8] < 1
    assert differences(project.run(), unbroken.run()) == ["logged curves"]
    project.steady("report", project.run()).ok()
    assert (project.run() / "layers.png").exists()


def test_ten_times_the_steps_take_ten_times_the_comparisons():
    made = [0]

    def counting(kind):
        def counted(name):
            def compare(a, b):
                made[0] += 1
                return getattr(kind, name)(a, b)

            return compare

        names = ("__lt__", "__le__", "__gt__", "__ge__")
        return type("Counted", (kind,), {name: counted(name) for name in names})

    def comparisons(count):
        step, value = counting(int), counting(float)
        losses = 3 - np.linspace(0, 1, count) + np.random.default_rng(0).normal(0, 0.01, count)
        curve = {step(n): value(loss) for n, loss in enumerate(losses, 1)}
        tags = dict.fromkeys(("train_loss", "val_loss", "lr"), curve | {step(count): value(1.9)})
        record = {"status": "finished", "data": None, "step": count}
        made[0] = 0
        found = faults(SimpleNamespace(record=record, settings={}, logged=Logged(tags, {})))
        assert [fault.kind for fault in found] == ["still_improving"]  # so every rule was tried
        return made[0]

    assert comparisons(2000) < 11 * comparisons(200)  # the windows at the ends are shorter
