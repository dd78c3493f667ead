import math
import signal
from unittest import mock

import pytest
from torch.testing import assert_close

from steadygpt import GPTModule
from steadygpt.addons.recovery.callback import Recovery
from tests.helpers import TUNED, Project, during_step
from tests.support.run_state import curves, differences

ON = "--recovery.enabled=true"
TROUBLED = [
    *(
        ON,
        "--model=tests.support.trouble.Troubled",
        "--recovery.window=12",
        "--recovery.patience=3",
    ),
    "--checkpoint.every_n_train_steps=1",
]


def events_of(project, version=0):
    return [(e["step"], e["action"], e["to_step"]) for e in project.record(version)["events"]]


@pytest.fixture(scope="module")
def recovered(tmp_path_factory, steady):
    project = Project(tmp_path_factory.mktemp("recovered"), steady)
    project.result = project.fit(*TROUBLED, *TUNED).ok()
    return project


def test_a_healthy_run_has_no_event_and_the_same_bits(project, unbroken):
    project.fit(ON, "--recovery.window=12").ok()
    assert differences(project.run(), unbroken.run()) == []
    assert not (project.run() / "checkpoints/good.ckpt").exists()


@pytest.mark.slow
def test_each_event_is_printed_and_recorded_with_its_batch(recovered):
    assert events_of(recovered) == [
        (10, "skipped", None),
        (14, "went_back", 12),  # from here on, the data is two steps ahead
        *((18, "skipped", None), (19, "skipped", None), (20, "went_back", 16)),
        (17, "skipped", None),
    ]
    text = recovered.text.read_text()
    for event in recovered.record()["events"]:
        assert f"Step {event['step']}: {event['reason']}" in recovered.result.out
        windows = (recovered.run() / event["batch"]).read_text().split(f"\n{'-' * 40}\n")[:-1]
        assert len(windows) == 6 and all(window in text for window in windows)
    losses = curves(recovered.run())["train_loss"]
    assert [step for step, loss in losses if math.isfinite(loss)] == [*range(1, 25)]
    assert "went back 2 times" in recovered.steady("report", recovered.run()).ok().out


def test_a_skipped_update_changes_neither_the_weights_nor_the_optimizer(project):
    saved = []
    for step in (9, 10):
        project.fit(*TROUBLED, f"--trainer.max_steps={step}", "--model.decay_steps=24").ok()
        last = project.saved(len(saved))
        saved.append((last["state_dict"], last["optimizer_states"][0]["state"]))
    assert_close(*saved, rtol=0, atol=0)


@pytest.mark.parametrize("stop", ["before going back", "after going back", "among bad steps"])
@pytest.mark.slow
def test_a_run_that_recovers_resumes_to_the_same_bits(project, recovered, monkeypatch, stop):
    stock, done = Recovery._record, []

    def record(self, trainer, event):
        stock(self, trainer, event)
        if event.step == (18 if stop == "among bad steps" else 14) and not done:
            done.append(event)
            if stop == "before going back":
                raise SystemExit(137)
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Recovery, "_record", record)
    assert project.fit(*TROUBLED, *TUNED).status in (137, 143)
    project.fit(*TROUBLED, *TUNED, "--auto_resume").ok()
    assert differences(project.run(), recovered.run()) == []


@pytest.mark.slow
def test_a_rate_that_blows_up_is_lowered_until_it_does_not(project):
    wild = "--model.peak_lr=3", "--recovery.patience=3", "--early_stopping.patience=null"
    assert "times the schedule's" in project.fit(ON, *wild).ok().out
    scales = [event["lr_scale"] for event in project.record()["events"]]
    assert scales[:3] == [1, 0.5, 0.25]
    assert curves(project.run())["lr"][-1][1] < 0.1 * scales[-1]
    assert project.record()["best_val_loss"] < 4


def test_it_gives_up_and_says_so(project):
    def break_for_good(module):
        module.network.head.weight.register_hook(lambda gradient: gradient * math.inf)

    with during_step(6, break_for_good):
        result = project.fit(ON, "--recovery.max_tries=2")
    result.refused("gave up at step 5", "2 times", "non-finite gradient", "Resume with", status=1)
    assert events_of(project) == [(6, "went_back", 4), (5, "went_back", 4), (5, "gave_up", None)]
    assert project.record()["status"] == "failed"


@pytest.mark.parametrize("kind", ["indexed", "stateful", "weighted"])
@pytest.mark.slow
def test_other_loaders_pass_over_the_same_batches_after_a_resume(project, kind):
    fit = *TROUBLED, "--data=tests.extending.edits.Data", f"--data.kind={kind}"
    project.fit(*fit).ok()
    assert (14, "went_back", 12) in events_of(project)
    project.fit(*fit, "--trainer.max_steps=16", "--model.decay_steps=24").ok()
    project.fit(*fit, "--auto_resume").ok()
    assert differences(project.run(0), project.run(1)) == []
    texts = [(project.run() / event["batch"]).read_text() for event in project.record()["events"]]
    assert len(set(texts)) > 1


def test_mistakes_with_recovery(project):
    project.fit(ON, "--trainer.enable_checkpointing=false").refused("needs checkpoints")
    project.fit(ON, "--recovery.lr_factor=2").refused("recovery.lr_factor")
    idle = project.fit("--recovery.patience=3", "--trainer.max_steps=4").ok()
    assert "recovery.enabled is false: recovery.patience" in idle.err


@pytest.mark.slow
def test_sigterm_while_a_run_starts_again_is_a_clean_stop(project, unbroken):
    """Lightning has put in its own handler by then, which would exit with 0."""
    project.interrupt(4)
    stock = GPTModule.on_train_start

    def on_train_start(*arguments):
        signal.raise_signal(signal.SIGTERM)
        stock(*arguments)

    with mock.patch.object(GPTModule, "on_train_start", on_train_start):
        assert project.resume().status == 128 + signal.SIGTERM
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []
