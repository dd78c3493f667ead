import re
import shlex

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import steadygpt
from steadygpt import GPTModule, TextDataModule, UserError
from tests.helpers import during_step
from tests.support.run_state import differences

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


class Bigram(nn.Module):
    def __init__(self, vocab_size: int, context_length: int, width: int = 8):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size))

    def forward(self, tokens):
        return self.layers(tokens)


def trainer(**settings):
    return pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **settings)


def test_the_public_names():
    assert all(hasattr(steadygpt, name) for name in steadygpt.__all__)


def test_under_a_users_own_trainer(project):
    data = TextDataModule(project.text, tokenizer="bytes", context_length=16, batch_size=8)
    module = GPTModule(data.vocab_size, data.context_length, n_layers=1, emb_dim=16, peak_lr=0.02)
    (own := trainer(max_epochs=3)).fit(module, data)
    assert own.global_step == 21
    assert own.callback_metrics["val_loss"] < 4
    own.save_checkpoint("own.ckpt")
    assert_close(GPTModule.load_from_checkpoint("own.ckpt").state_dict(), module.state_dict())
    expected = module.language_model().generate("The", 9, seed=0)
    assert steadygpt.load("own.ckpt").generate("The", 9, seed=0) == expected
    assert module.network.training


def test_a_users_own_network_in_python(project):
    data = TextDataModule(project.text, tokenizer="bytes", context_length=16)
    module = GPTModule(data.vocab_size, 16, network=Bigram, peak_lr=0.1)
    (own := trainer(max_steps=30)).fit(module, data)
    own.save_checkpoint("own.ckpt")
    assert module.language_model().score(project.text.read_text()).loss < 3
    assert_close(
        GPTModule.load_from_checkpoint("own.ckpt", network=Bigram).state_dict(), module.state_dict()
    )
    with pytest.raises(UserError, match="network of your own"):
        steadygpt.load("own.ckpt")


@pytest.mark.slow
def test_a_users_own_network_on_the_command_line_resumes_exactly(project):
    own = ["--model.network", f"{__name__}.Bigram", "--model.network.width", 12]
    assert "No effect, since model.network" in project.interrupt(6, *own).err
    project.resume("--config", project.run() / "config.yaml").ok()
    assert "Bigram" in project.fit(*own).ok().out
    assert project.saved()["state_dict"]["network.layers.0.weight"].shape == (257, 12)
    assert differences(project.run(0), project.run(1)) == []


def test_what_fit_prints_for_a_users_own_network_works_as_printed(project):
    def run_printed(label, out):
        return project.steady(*shlex.split(re.search(f"^{label} +steadygpt (.*)", out, re.M)[1]))

    own = ["--model.network", f"{__name__}.Bigram", "--model.network.width", 12]
    stopped = project.fit(*own, "--trainer.max_time", "00:00:00:00").ok()
    finished = run_printed("Resume", stopped.out).ok()
    assert run_printed("Generate", finished.out).ok().out.startswith("The Ferry")
    scored = project.steady("evaluate", project.run(), "--text", project.text, "--network", own[1])
    expected = steadygpt.load(project.run(), network=Bigram).score(project.text.read_text())
    assert f"{expected.loss:.4f}" in scored.ok().out
    project.steady("generate", project.run()).refused("--network")
    project.steady("generate", project.run(), "--network", "torch.nn.GRU").refused("does not fit")
    project.fit("--model.network", "nowhere.Net").refused("Could not import", "current folder")


@pytest.mark.needs_addon("reports")
def test_run_takes_a_command_and_raises_its_mistakes(project, capsys):
    steadygpt.run(["fit", "--config", project.config, "--trainer.max_time", "00:00:00:00"])
    assert "max_time is up" in capsys.readouterr().out
    with pytest.raises(UserError, match="Did you mean report"):
        steadygpt.run("reprot somewhere")


def test_init_from_with_another_tokenizer_is_refused(project, unbroken):
    data = TextDataModule(project.text, tokenizer="char", context_length=16)
    with pytest.raises(UserError, match="tokenizer is not the network's"):
        trainer(max_steps=2).fit(GPTModule(data.vocab_size, 16, init_from=unbroken.run()), data)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("rank", [None, 2])
def test_after_fit_the_model_holds_the_best_weights_and_last_holds_the_latest(project, rank):
    project.text.write_text("abcd" * 225 + "dcba" * 25)  # the better it learns, the worse it scores
    flags = ["--early_stopping.patience=null", "--model.peak_lr=0.05"]
    if rank:
        project.fit(
            "--model.peak_lr=1e-9", "--model.min_lr=0", "--trainer.default_root_dir=base"
        ).ok()
        flags += ["--model.init_from=base/lightning_logs/version_0", f"--model.lora_rank={rank}"]
    modules = []
    with during_step(1, modules.append):
        project.fit(*flags).ok()
    best = torch.load(project.run() / project.record()["best_checkpoint"])
    assert best["global_step"] < project.saved()["global_step"] == 24
    weights = project.weights(name=project.record()["best_checkpoint"])
    assert_close(modules[0].state_dict(), weights, atol=0, rtol=0)
