"""The guarantees under a Trainer that the user builds, and `steadygpt.run`."""

import json
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.testing import assert_close

import steadygpt
from steadygpt import GPTModule, TextDataModule, UserError
from tests.extending import edits
from tests.helpers import posix_only
from tests.support.run_state import curves, differences

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|is not empty|logging interval)")


def parts(project, kind=GPTModule):
    pl.seed_everything(3, verbose=False)
    data = TextDataModule(project.text, tokenizer="bytes", context_length=16, batch_size=4)
    return kind(vocab_size=257, context_length=16, n_layers=1, emb_dim=16, dropout=0.1), data


def trainer(**settings):
    usual = {"accelerator": "cpu", "max_steps": 16, "val_check_interval": 4, "log_every_n_steps": 1}
    return pl.Trainer(
        **usual | {"logger": False, "enable_checkpointing": "plugins" in settings} | settings
    )


@pytest.mark.slow
@pytest.mark.parametrize("own_loaders", [False, True])
def test_one_call_gives_the_whole_set(project, monkeypatch, own_loaders):
    def fit(folder, **options):
        module, data = parts(project, edits.OwnLossAndOptimizer)
        given = (
            (edits.Data().train_dataloader(), edits.Data().val_dataloader())
            if own_loaders
            else [data]
        )
        trainer(**steadygpt.guarantees(folder, [edits.StopsAt()], save_top_k=1)).fit(
            module, *given, **options
        )

    fit("unbroken")
    handler = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as stopping, pytest.raises(SystemExit) as stopped:
        stopping.setenv("STOP_AT", "6 SIGTERM")
        fit("stopped")
    assert (stopped.value.code, signal.getsignal(signal.SIGTERM)) == (143, handler)
    assert json.loads(Path("stopped/run.json").read_text())["status"] == "interrupted"
    with pytest.raises(UserError, match="holds a run already"):
        fit("stopped")
    fit("stopped", ckpt_path="last")
    assert differences(Path("stopped"), Path("unbroken")) == []
    assert project.steady("report", "stopped", "--json").json()["runs"][0]["seconds"]["forward"]
    assert project.steady("compare", "stopped", "unbroken", "--json").json()["differences"] == []


def test_the_parts_work_alone(project, monkeypatch):
    monkeypatch.setenv("STOP_AT", "6 SIGINT")
    callbacks = [steadygpt.CleanStop(), steadygpt.LastCheckpoint("a.ckpt"), steadygpt.TopK("best")]
    with pytest.raises(SystemExit):
        trainer(
            callbacks=[edits.StopsAt(), *callbacks], plugins=[steadygpt.AtomicCheckpointIO()]
        ).fit(*parts(project))
    assert torch.load("a.ckpt")["global_step"] == 6 and len(list(Path("best").iterdir())) == 1


def test_another_text_is_refused_and_a_resumed_module_forgets_its_horizon(project, story):
    (first := trainer(max_steps=8)).fit(*parts(project))
    first.save_checkpoint("a.ckpt")
    module, data = parts(project)
    trainer().fit(module, data, ckpt_path="a.ckpt")
    trainer(max_steps=40, logger=pl.loggers.TensorBoardLogger("fresh", "", "")).fit(module, data)
    rates = [rate for _, rate in curves(Path("fresh"))["lr"]]
    assert len(rates) == 40 and rates[0] == 0 and rates[21] == pytest.approx(5.05e-4)

    project.text.write_text(story[3000:4010])
    with pytest.raises(UserError, match="the text or its split"):
        trainer().fit(*parts(project), ckpt_path="a.ckpt")


def test_the_trainer_is_left_as_it_was_made_and_goes_on_to_validate_and_predict(project):
    (module, data), own = (
        parts(project),
        trainer(max_steps=-1, max_epochs=2, val_check_interval=0.5),
    )
    own.fit(module, data)
    assert (own.max_steps, own.val_check_interval, own.current_epoch) == (-1, 0.5, 2)
    last = own.callback_metrics["val_loss"]
    assert own.validate(module, data, verbose=False)[0]["val_loss"] == pytest.approx(last)
    assert own.predict(module, data)[0].shape == (4, 16, 257)


def test_lightnings_own_checkpoints_can_be_used(project):
    saving = ModelCheckpoint("saved", monitor="train_loss", save_weights_only=True)
    trainer(callbacks=[saving], enable_checkpointing=True).fit(*parts(project))
    assert steadygpt.load(saving.best_model_path).generate("The", 3, seed=0)


def test_the_tuner_leaves_no_trace_but_the_batch_size(project):
    module, data = parts(project)
    Tuner(tuned := trainer()).scale_batch_size(module, datamodule=data, max_trials=3)
    tuned.fit(module, data)
    expected, data = parts(project)
    data.batch_size = 8
    trainer().fit(expected, data)
    assert_close(module.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_our_data_serves_any_module_and_our_module_needs_no_callback(project):
    class WithoutOurs(GPTModule):
        def configure_callbacks(self):
            return []

    for module in (edits.Plain(257), parts(project, WithoutOurs)[0]):
        (own := trainer(max_steps=-1, max_epochs=2)).fit(module, parts(project)[1])
        assert own.global_step == 2 * 14


@pytest.mark.slow
def test_run_returns_how_the_run_stands(project):
    command = ["fit", "--config", project.config]
    stopped = steadygpt.run([*command, "--trainer.max_time=00:00:00:00"])
    assert (stopped.status, stopped.best_checkpoint, stopped.folder) == (
        "interrupted",
        None,
        project.run(),
    )
    result = steadygpt.run([*command, "--auto_resume"])
    assert (result.status, result.best_val_loss) == ("finished", project.record()["best_val_loss"])
    assert result.best_checkpoint == project.top_k()[-1]
    assert steadygpt.run([*command, "--auto_resume"]) == result


@posix_only
@pytest.mark.slow
def test_run_starts_several_processes_again_and_again_and_from_a_notebook(
    project, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py"])
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True
    )
    command = [
        "fit",
        "--config",
        project.config,
        "--config=configs/ddp.yaml",
        "--trainer.max_steps=4",
    ]
    first, second = (
        steadygpt.run(command),
        steadygpt.run([*command, "--trainer.strategy=ddp"]),
    )
    assert (first.folder, second.folder) == (project.run(0), project.run(1))
    assert first.best_val_loss == second.best_val_loss and project.record(1)["processes"] == 2
    assert capsys.readouterr().out.count("Finished") == 2
    with pytest.raises(UserError, match="n_heads"):
        steadygpt.run([*command, "--model.n_heads=3"])


def test_under_loss_scaling_the_logged_loss_is_the_unscaled_one(project):
    scaling = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))
    figures = []
    for plugins in ([scaling], []):
        (own := trainer(max_steps=1, accumulate_grad_batches=2, plugins=plugins)).fit(
            *parts(project)
        )
        figures.append([own.callback_metrics[name].item() for name in ("train_loss", "grad_norm")])
    assert figures[0] == pytest.approx(figures[1], rel=0.05)


def test_a_subclass_loads_from_its_checkpoint_and_takes_functions(project):
    class Saving(edits.OwnLossAndOptimizer):
        def __init__(self, note=Path("a"), **settings):
            super().__init__(**settings)
            self.save_hyperparameters()

        configure_optimizers = GPTModule.configure_optimizers

    module = Saving(
        vocab_size=257, context_length=16, n_layers=1, emb_dim=16, z_loss=0.5,
        optimizer=lambda groups: torch.optim.SGD(groups, lr=0.3),
        schedule=torch.optim.lr_scheduler.ConstantLR,
    )  # fmt: skip
    (own := trainer(max_steps=2)).fit(module, parts(project)[1])
    assert own.callback_metrics["lr"] == pytest.approx(0.1)
    own.save_checkpoint("a.ckpt")
    loaded = Saving.load_from_checkpoint("a.ckpt", weights_only=True)
    assert (loaded.hparams.z_loss, loaded.hparams.note) == (0.5, "a")
    assert_close(loaded.state_dict(), module.state_dict())


def test_the_last_save_holds_no_gradients_in_memory(project):
    module, data = parts(project)
    held = []
    module.on_save_checkpoint = lambda _: held.extend(p.grad for p in module.parameters())
    trainer(**steadygpt.guarantees("run"), max_steps=2, limit_val_batches=0).fit(module, data)
    assert held and all(gradient is None for gradient in held)


def test_a_stored_run_goes_on_under_its_own_seed_and_its_old_defaults(project):
    def fit(steps, seed, ckpt_path=None, shift=(), muon=()):
        pl.seed_everything(seed, verbose=False)
        data = TextDataModule(project.text, tokenizer="bytes", context_length=16, **dict(shift))
        module = GPTModule(
            257, 16, n_layers=1, emb_dim=16, optimizer="muon", decay_steps=12, **dict(muon)
        )
        (done := trainer(max_steps=steps)).fit(module, data, ckpt_path=ckpt_path)
        done.save_checkpoint("saved.ckpt")
        return module.state_dict()

    old = {"shift": {"shift_windows": False}}
    old["muon"] = {"muon_neuron_norm": False, "muon_split_qkv": False}
    unbroken = fit(12, 3, **old)
    fit(4, 3, **old)
    saved = torch.load("saved.ckpt", weights_only=True)
    saved["steadygpt"]["format_version"] = 2
    del saved["steadygpt"]["data_defaults"]
    torch.save(saved, "saved.ckpt")
    fit(8, 4, "saved.ckpt")
    torch.testing.assert_close(fit(12, 5, "saved.ckpt"), unbroken, rtol=0, atol=0)
