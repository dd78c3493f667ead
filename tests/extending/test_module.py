"""A module of the user's own, and Lightning's own tools, through `fit`."""

import functools
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
import torch
import yaml

from tests.distributed.job import OVERLAYS, Job
from tests.helpers import posix_only, without_plots
from tests.support.run_state import curves, differences

EDITS = "tests.extending.edits"
STOPPABLE = f"--trainer.callbacks+={EDITS}.StopsAt"


def values(run, tag):
    return [value for _, value in curves(run)[tag]]


def resumes_exactly(project, monkeypatch, *settings, step=14):
    """Run 0 is stopped and resumed by the printed command, and run 1 is unbroken."""
    with monkeypatch.context() as stopping:
        stopping.setenv("STOP_AT", f"{step} SIGTERM")
        stopped = project.fit(*settings, STOPPABLE)
    assert stopped.status == 143, stopped.out + stopped.err
    project.steady(*shlex.split(re.search("^Resume +steadygpt (.*)", stopped.out, re.M)[1])).ok()
    unbroken = project.fit(*settings, STOPPABLE).ok()
    assert differences(project.run(0), project.run(1)) == []
    with without_plots():
        project.steady("report", project.run(0), project.run(1)).ok()
    return unbroken


def stop_at(when):
    os.environ["STOP_AT"] = when


@posix_only
@pytest.mark.parametrize("overlay", [None, *OVERLAYS])
@pytest.mark.slow
def test_its_own_loss_and_optimizer_are_killed_and_resume_to_the_same_bits(project, overlay):
    processes = {None: 1, "zero": 3}.get(overlay, 2)
    settings = ["--model", f"{EDITS}.OwnLossAndOptimizer", "--model.z_loss", 0.02, STOPPABLE]
    settings += [*OVERLAYS.get(overlay, []), "--trainer.log_every_n_steps", 2]
    start = functools.partial(Job.fit, project, *settings, processes=processes)
    killer = {processes - 1: functools.partial(stop_at, "11 SIGKILL")}
    assert start(setups=killer).statuses()[-1] == 128 + signal.SIGKILL
    assert "from step 8" in start("--ckpt_path", "last").ok().output
    start().ok()
    assert differences(project.run(0), project.run(1)) == []
    logged = curves(project.run())
    assert [step for step, _ in logged["penalty"]] == [step for step, _ in logged["train_loss"]]
    assert logged["lr"][0] == (
        2,
        pytest.approx(0.004 * (1 + torch.cos(torch.tensor(torch.pi / 24))) / 2),
    )


@pytest.mark.slow
def test_a_changed_argument_applies_to_its_own_optimizer_on_resuming(project):
    own = ["--model", f"{EDITS}.OwnLossAndOptimizer"]
    project.fit(*own).ok()
    project.fit(*own, "--trainer.max_time=00:00:00:00").ok()
    resume = ["--ckpt_path", project.run(1), "--model.peak_lr", 0.01]
    project.fit(*resume).refused("model.class_path", "--config")
    project.fit(*own, *resume).ok()
    halved = [rate / 2 for rate in values(project.run(0), "lr")]
    assert values(project.run(1), "lr") == pytest.approx(halved)


def test_the_logged_rate_is_the_optimizers(project, unbroken):
    project.fit("--model", f"{EDITS}.HalvedRates").ok()
    assert values(project.run(), "lr") == pytest.approx(
        [r / 2 for r in values(unbroken.run(), "lr")]
    )


@pytest.mark.parametrize("step", [10, 14])
@pytest.mark.slow
def test_epoch_hooks_and_schedulers_follow_the_datas_epochs(project, monkeypatch, step):
    resumes_exactly(project, monkeypatch, "--model", f"{EDITS}.ByEpoch", step=step)
    assert values(project.run(), "lr") == pytest.approx([0.8] * 10 + [0.4] * 9 + [0.2] * 5)
    assert curves(project.run())["ended_epoch"] == [(10, 0), (19, 1), (24, 2)]


@pytest.mark.parametrize("step", [10, 14])
@pytest.mark.slow
def test_what_a_hook_sets_up_for_an_epoch_is_there_after_a_resume(project, monkeypatch, step):
    own = ["--model", f"{EDITS}.SetsUpEachEpoch", "--trainer.val_check_interval=1.0"]
    resumes_exactly(project, monkeypatch, *own, step=step)


@pytest.mark.parametrize("step", [6, 14, 21])
@pytest.mark.slow
def test_weights_that_a_callback_has_unfrozen_stay_so(project, monkeypatch, step):
    own = ["--model", f"{EDITS}.TrainsWhatIsNotFrozen", f"--trainer.callbacks+={EDITS}.Unfreezes"]
    resumes_exactly(project, monkeypatch, *own, step=step)
    assert len(project.saved()["optimizer_states"][0]["param_groups"]) == 2


def test_lightnings_callbacks_are_not_taken_for_changed(project):
    project.interrupt(5, "--trainer.callbacks+=LearningRateMonitor")
    assert "Changed" not in project.resume().ok().out


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ("--model.schedule constant", [0, 0.005, 0.01, 0.015] + [0.02] * 20),
        ("--model.schedule constant --model.warmup 0 --model.optimizer torch.optim.SGD "
         "--model.optimizer.momentum 0.9", [0.02] * 24),
        ("--model.schedule constant --model.warmup 0 --model.optimizer torch.optim.Adam "
         "--model.optimizer.lr 0.001", [0.001] * 24),
        ("--model.schedule torch.optim.lr_scheduler.StepLR --model.schedule.step_size 12",
         [0.02] * 12 + [0.002] * 12),
        ("--model.schedule torch.optim.lr_scheduler.ReduceLROnPlateau --model.schedule.patience 1 "
         "--model.schedule.threshold 0.99", [0.02] * 12 + [0.002] * 8 + [0.0002] * 4),
    ],
)  # fmt: skip
@pytest.mark.slow
def test_optimizers_and_schedules_by_name(project, monkeypatch, settings, rates):
    resumes_exactly(project, monkeypatch, *settings.split(), step=12)
    assert values(project.run(), "lr") == pytest.approx(rates)
    project.steady("generate", project.run(), "--max_new_tokens", 2).ok()
    project.steady("validate", "--ckpt_path", project.run()).ok()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "key", ["model.optimizer", "model.schedule", "model.class_path", "data.class_path"]
)
def test_a_checkpoint_imports_none_of_them(steady, unbroken, monkeypatch, tmp_path, key):
    Path("planted.py").write_text("import os; os.mkdir('ran')")
    monkeypatch.syspath_prepend(tmp_path)
    saved, (group, name) = unbroken.saved(), key.split(".")
    for value in ("planted.Class", {"class_path": "planted.Class"}):
        saved["steadygpt"]["settings"][group][name] = value
        torch.save(saved, "strange.ckpt")
        steady("fit", "--ckpt_path", "strange.ckpt").refused(key, "--config")
        steady("validate", "--ckpt_path", "strange.ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "model",
    [
        {"class_path": f"{EDITS}.OwnLossAndOptimizer", "z_loss": 0.5},
        {"class_path": f"{EDITS}.OwnLossAndOptimizer", "init_args": {"z_loss": 0.5}},
    ],
)
def test_a_config_names_the_class_in_either_form(project, model):
    Path("more.yaml").write_text(yaml.safe_dump({"model": model}))
    printed = project.fit("--config", "more.yaml", "--model.init_args.n_heads=4", "--print_config")
    expected = {"class_path": model["class_path"], "z_loss": 0.5, "n_heads": 4, "emb_dim": 16}
    assert expected.items() <= yaml.safe_load(printed.ok().out)["model"].items()


@pytest.mark.slow
def test_a_users_names_win_and_rank_the_checkpoints(project, monkeypatch):
    watched = [f"--{group}.{key}" for group in ("checkpoint", "early_stopping")
               for key in ("monitor=val/peak", "mode=max")]  # fmt: skip
    own = [
        "--model",
        f"{EDITS}.LogsItsOwn",
        "--checkpoint.save_top_k=1",
        "--early_stopping.patience=2",
    ]
    assert "Stopped early at step 20" in resumes_exactly(project, monkeypatch, *own, *watched).out
    record, logged = project.record(), curves(project.run())
    assert logged["train_loss"] == [(step, 7) for step in range(1, 21)]
    assert (record["best_step"], record["best_checkpoint"]) == (
        12,
        "checkpoints/step=12-val_peak=-0.0000.ckpt".replace("-0.", "0."),
    )
    assert record["best_val_loss"] == pytest.approx(dict(logged["val_loss"])[12])


def test_a_returned_validation_loss_is_summed_up_as_ours_is(project, unbroken):
    project.fit("--model", f"{EDITS}.ReturnsItsValidationLoss").ok()
    for tag in ("val_loss", "val_bits_per_byte"):
        assert values(project.run(), tag) == pytest.approx(values(unbroken.run(), tag), rel=1e-5)


def test_lightnings_early_stopping_sees_the_training_loss(project):
    stopping = ["EarlyStopping", *(f"--trainer.callbacks.{key}" for key in
                ("monitor=train_loss", "min_delta=100", "patience=2"))]  # fmt: skip
    assert "Stopped early at step 12" in project.fit("--trainer.callbacks+", *stopping).ok().out


def test_gradients_that_a_hook_changes_are_clipped_as_they_then_are(project):
    sgd = ["--model.optimizer=torch.optim.SGD", "--model.warmup=0", "--trainer.max_steps=3"]
    project.fit(
        *sgd, "--trainer.gradient_clip_val=0.01", "--model", f"{EDITS}.ScalesGradients"
    ).ok()
    project.fit(*sgd, "--trainer.gradient_clip_val=0.01").ok()
    torch.testing.assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"])


@pytest.mark.slow
def test_any_lightning_module_gets_the_guarantees(project, monkeypatch):
    result = resumes_exactly(project, monkeypatch, "--model", f"{EDITS}.Plain", "--model.width", 12)
    assert "your class does not take them: model.n_layers" in result.err
    assert project.record()["best_val_loss"] < 4
    project.steady("generate", project.run(), "--network", f"{EDITS}.Plain").ok()


@pytest.mark.slow
def test_a_run_is_planned_anew_for_the_batch_size_that_is_found(project, monkeypatch):
    by_epochs = ["--trainer.max_steps=-1", "--trainer.max_epochs=6"]
    finder = ["--trainer.callbacks+=BatchSizeFinder", "--trainer.callbacks.max_trials=3"]
    assert "21 steps of 16 x 16" in resumes_exactly(project, monkeypatch, *by_epochs, *finder).out
    project.fit(*by_epochs, "--data.batch_size", 8).ok()
    assert differences(project.run(0), project.run(2)) == []
    assert not list(project.folder.glob(".*.ckpt"))


@pytest.mark.slow
def test_the_learning_rate_that_is_found_is_the_peak(project, monkeypatch):
    finder = [
        "--trainer.callbacks+=LearningRateFinder",
        "--trainer.callbacks.num_training_steps=30",
    ]
    resumes_exactly(project, monkeypatch, *finder, "--model.min_lr=1e-9")
    found = project.saved()["steadygpt"]["tuned"]["peak_lr"]
    project.fit("--model.min_lr=1e-9", "--model.peak_lr", found).ok()
    assert found != 0.02 and differences(project.run(0), project.run(2)) == []


@pytest.mark.slow
def test_overfit_batches_learns_those_batches_by_heart(project, monkeypatch):
    settings = ["--trainer.overfit_batches=2", "--model.dropout=0", "--trainer.max_steps=60"]
    resumes_exactly(project, monkeypatch, *settings, "--model.peak_lr=0.05")
    assert (
        values(project.run(), "train_loss")[-1] < 0.5 and project.record()["status"] == "finished"
    )


def test_predict_saves_the_logits_of_the_validation_part(steady, unbroken):
    steady("predict", "--ckpt_path", unbroken.last, "--output", "logits.pt").ok()
    logits = torch.cat([batch.flatten(0, 1) for batch in torch.load("logits.pt")])
    targets = torch.tensor(list(unbroken.text.read_bytes()[-100:]))
    loss = torch.nn.functional.cross_entropy(logits, targets)
    assert loss == pytest.approx(values(unbroken.run(), "val_loss")[-1], rel=1e-5)
    steady("predict", "--ckpt_path", unbroken.last, "--output", "logits.pt").refused("exists")


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (f"--model {EDITS}.Manual", "Manual optimization"),
        (f"--model {EDITS}.Nothing", "Could not import"),
        (f"--model {EDITS}.ReluGPT", "--model.network"),
        (f"--data {EDITS}.Cropped", "not a LightningDataModule"),
        (f"--model {EDITS}.OwnLossAndOptimizer --model.zloss 1", "Did you mean model.z_loss"),
        (f"--model {EDITS}.Plain --trainer.strategy fsdp2", "trainer.strategy to ddp"),
        ("--model.optimizer nowhere.Lion", "No module named 'nowhere'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(project, mistake, named):
    project.fit(*mistake.split()).refused(named)
    assert not project.run().exists()


@pytest.mark.parametrize("group", ["checkpoint", "early_stopping"])
def test_a_monitor_that_nothing_logs_is_refused_after_the_first_step(project, group):
    project.fit(f"--{group}.monitor=accuracy").refused("nothing logs that", "val_bits_per_byte")
    assert project.record()["step"] == 1


def test_a_checkpoint_that_could_not_be_loaded_is_not_written(project):
    project.fit("--trainer.callbacks+", f"{EDITS}.KeepsAnObject").refused("random.Random")
    assert not list(project.run().rglob("*.ckpt"))


@pytest.mark.slow
def test_what_is_logged_by_epoch_survives_a_resume(project, monkeypatch):
    resumes_exactly(project, monkeypatch, f"--model={EDITS}.LogsByEpoch")
    assert len(values(project.run(), "mean")) == 3
