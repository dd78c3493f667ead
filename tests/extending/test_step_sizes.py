"""A step's size may change during a run. Tokens, epochs, the schedule and resuming follow it."""

import json

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.testing import assert_close

from steadygpt import GPTModule, TextDataModule
from tests.distributed.job import Job
from tests.extending.test_module import EDITS, resumes_exactly, values
from tests.helpers import STORY, posix_only
from tests.support.run_state import curves

# An epoch has 56 sequences, and a batch 3. A validation is due after 8 batches.
THREE_EPOCHS = ["--trainer.max_steps=-1", "--trainer.max_epochs=3"]
THREE_EPOCHS += ["--trainer.accumulate_grad_batches=1", "--early_stopping.patience=null"]
SCHEDULED = [
    "--trainer.callbacks+=GradientAccumulationScheduler",
    "--trainer.callbacks.scheduling={1: 2, 2: 4}",
]


def test_three_epochs_are_three_epochs_under_the_accumulation_scheduler(project):
    shown = project.fit(*THREE_EPOCHS, *SCHEDULED).ok().out
    # 19 steps of 3 begin in the first epoch, 10 of 6 in the second, and 5 of 12 in the third.
    assert "34 steps" in shown and "after step 19, a step has 6 sequences" in shown
    record = project.record()
    assert record["step"] == record["planned_steps"] == 34
    assert record["step_sizes"] == [[0, 3], [19, 6], [29, 12]]
    assert record["tokens_per_step"] == round(177 * 16 / 34)
    assert [step for step, _ in curves(project.run())["val_loss"]] == [8, 16, 22, 26, 30, 32, 34]
    assert values(project.run(), "lr")[-1] == pytest.approx(0.001, rel=0.1)


@pytest.mark.parametrize("step", [25, 19, 20, 29])
@pytest.mark.slow
def test_a_scheduled_run_resumes_exactly(project, monkeypatch, step):
    resumes_exactly(project, monkeypatch, *THREE_EPOCHS, *SCHEDULED, step=step)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_batch_start"])
@pytest.mark.parametrize("step", [11, 10, 16])
@pytest.mark.slow
def test_any_callback_may_change_it(project, monkeypatch, hook, step):
    grows = [f"--trainer.callbacks+={EDITS}.Grows", f"--trainer.callbacks.hook={hook}"]
    resumes_exactly(project, monkeypatch, *THREE_EPOCHS, *grows, "--averaging.last=0.2", step=step)
    # It is asked for at step 10, which has begun already if a batch's start asks.
    small = 10 if hook == "on_train_batch_end" else 11
    assert project.record()["step"] == small + -(-(168 - 3 * small) // 12)
    assert values(project.run(), "lr")[-1] < 0.0015  # the decay still ends with the run


def test_the_updates_are_those_of_a_plain_loop():
    def parts():
        pl.seed_everything(0, verbose=False)
        data = TextDataModule(str(STORY), tokenizer="bytes", context_length=16, batch_size=2)
        recipe = {"optimizer": torch.optim.SGD, "schedule": "constant", "warmup": 0, "peak_lr": 0.5}
        return data, GPTModule(data.vocab_size, 16, n_layers=1, emb_dim=16, **recipe)

    data, module = parts()
    options = {"limit_train_batches": 6, "limit_val_batches": 0, "barebones": True}
    scheduler = GradientAccumulationScheduler({0: 2, 1: 3, 2: 1})
    pl.Trainer(max_epochs=3, callbacks=[scheduler], accelerator="cpu", **options).fit(module, data)

    data, plain = parts()
    batches, optimizer = iter(data.train_dataloader()), torch.optim.SGD(plain.parameters(), 0.5)
    for size in (2, 2, 2, 3, 3, 1, 1, 1, 1, 1, 1):
        optimizer.zero_grad()
        for _ in range(size):
            (plain.loss(next(batches)) / size).backward()
        optimizer.step()
    assert_close(module.state_dict(), plain.state_dict())


@posix_only
@pytest.mark.slow
def test_two_processes_follow_it(project):
    settings = [*THREE_EPOCHS, *SCHEDULED, "--model.dropout=0"]
    project.fit(*settings, "--data.batch_size=6", "--trainer.val_check_interval=4").ok()
    Job.fit(project, *settings, "--trainer.val_check_interval=4").ok()
    assert_close(project.saved(0)["state_dict"], project.saved(1)["state_dict"], atol=1e-3, rtol=0)
    assert json.dumps(project.record(0)["step_sizes"]) == json.dumps(
        project.record(1)["step_sizes"]
    )


def test_two_ways_to_decide_the_accumulation_are_refused(project):
    project.fit(*SCHEDULED).refused("trainer.accumulate_grad_batches to 1")
    assert not project.run().exists()
