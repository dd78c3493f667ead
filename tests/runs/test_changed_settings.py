import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch.testing import assert_close

from tests.support.run_state import curves, differences


@pytest.fixture
def stopped(project):
    project.interrupt(14)
    return project


def rates(project):
    return [rate for _, rate in curves(project.run())["lr"]]


def test_a_new_rate_and_decay_apply_and_are_shown(stopped, unbroken):
    out = stopped.resume("--model.peak_lr", 0.002, "--model.weight_decay", 0.3).ok().out
    assert "model.peak_lr: 0.02 -> 0.002" in out
    assert "the learning rate of the next step: 0.0105 -> 0.0015" in out
    assert rates(stopped)[:15] == pytest.approx([*rates(unbroken)[:14], 0.0015])
    group = stopped.saved()["optimizer_states"][0]["param_groups"][0]
    assert (group["initial_lr"], group["weight_decay"]) == (0.002, 0.3)
    assert yaml.safe_load((stopped.run() / "config.yaml").read_text())["model"]["peak_lr"] == 0.002


def test_the_first_resumed_step_already_takes_the_new_rate(stopped):
    before = stopped.saved()["state_dict"]
    stopped.resume("--model.peak_lr", 1e-9, "--model.min_lr", 0, "--trainer.max_steps", 15).ok()
    assert_close(stopped.saved()["state_dict"], before, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("top_k", "files"), [(0, 0), (1, 1), (4, 4), (-1, 5)])
@pytest.mark.slow_after_first
def test_a_new_top_k_applies(stopped, top_k, files):
    stopped.resume("--checkpoint.save_top_k", top_k).ok()
    assert len(stopped.top_k()) == files


@pytest.mark.slow
def test_a_longer_run_keeps_its_horizon_so_the_rate_does_not_jump(project, unbroken):
    project.fit().ok()
    assert "--model.decay_steps 30" in project.resume("--trainer.max_steps", 30).ok().out
    project.resume("--trainer.max_steps", 32).ok()
    assert rates(project) == pytest.approx(rates(unbroken) + [0.001] * 8)


def test_a_stretched_decay_shows_the_jump(project):
    project.fit().ok()
    out = project.resume("--trainer.max_steps", 44, "--model.decay_steps", 44).ok().out
    assert "the learning rate of the next step: 0.001 -> 0.0105" in out


def test_steps_at_a_rate_of_zero_are_refused(stopped):
    stopped.resume("--trainer.max_steps", 30, "--model.min_lr", 0).refused("would learn nothing")


@pytest.mark.slow
def test_the_batch_may_be_divided_another_way(project):
    project.interrupt(6, "--model.dropout", 0)
    another_way = (
        "--data.batch_size 1 --trainer.accumulate_grad_batches 6 --trainer.val_check_interval 24"
    )
    project.resume(*another_way.split()).ok()
    project.fit("--model.dropout", 0).ok()
    assert_close(
        curves(project.run(0))["val_loss"], curves(project.run(1))["val_loss"], atol=1e-4, rtol=0
    )


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("--model.n_layers 2", "model.n_layers: 1 -> 2"),
        ("--model.optimizer muon", "adamw -> muon"),
        ("--data.tokenizer char", "bytes -> char"),
        ("--data.context_length 8", "16 -> 8"),
        ("--data.batch_size 4", "6 -> 8"),
        ("--data.val_fraction 0.2", "(909 training tokens)"),
        ("--data.path configs/texts/the_ferry.txt", "the text or its split"),
        ("--seed_everything 1", "7 -> 1"),
    ],
)
def test_what_cannot_change_is_refused_and_nothing_is_touched(stopped, change, shown):
    before = {path: path.read_bytes() for path in stopped.run().rglob("*") if path.is_file()}
    stopped.resume(*change.split()).refused(shown, "model.init_from")
    assert {
        path: path.read_bytes() for path in stopped.run().rglob("*") if path.is_file()
    } == before


@pytest.mark.slow
def test_the_text_is_known_by_its_content(stopped, unbroken):
    shutil.copy(stopped.text, "renamed.txt")
    stopped.text.write_text(stopped.text.read_text().replace("river", "RIVER"))
    stopped.resume().refused("the text or its split")
    stopped.resume("--data.path", "renamed.txt").ok()
    assert differences(stopped.run(), unbroken.run()) == []


def test_a_change_to_a_finished_run_is_said_not_to_apply(project):
    project.fit().ok()
    assert "Not applied" in project.resume("--model.peak_lr", 0.01).ok().out


@pytest.mark.slow
def test_init_from_starts_a_new_schedule_from_the_weights_and_then_needs_no_source(
    project, unbroken, story
):
    source = Path(shutil.copy(unbroken.last, "base.ckpt"))
    project.text.write_text(story[2000:3000])
    settings = ["--model.init_from", source, "--model.emb_dim", 64, "--data.tokenizer", "char"]
    settings += ["--data.context_length", 8]
    assert "model.emb_dim: 64 -> 16" in project.interrupt(1, *settings).err
    assert project.saved()["global_step"] == 1  # at a rate of zero
    assert_close(project.saved()["state_dict"], torch.load(source)["state_dict"], atol=0, rtol=0)
    project.fit(*settings).ok()
    source.unlink()
    project.interrupt(5, *settings, "--ckpt_path", project.last)
    project.resume().ok()
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.parametrize("is_stated", [True, False])
def test_a_setting_that_the_source_has_lost_is_named(project, is_stated):
    project.interrupt(3)
    saved = project.saved()
    saved["steadygpt"]["settings"]["model"]["tax"] = 2.0
    if is_stated:
        saved["steadygpt"]["request"]["stated"].append("model.tax")
    torch.save(saved, project.last)
    assert "model.tax" in project.steady("validate", "--ckpt_path", project.last).ok().err
    go_on = ["--trainer.max_steps=4"]
    if is_stated:
        project.resume(*go_on).refused("model.tax (2.0)", "--branch", "core_")
        project.fit(*go_on, "--auto_resume").refused("model.tax (2.0)")
        go_on.append("--branch")
    assert "model.tax (2.0)" in project.resume(*go_on).ok().err
