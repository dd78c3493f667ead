import contextlib
import importlib
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from steadygpt import GPT, GPTModule, TextDataModule
from steadygpt.cli.request import read_request
from steadygpt.cli.resolve import resolve
from steadygpt.fit import build
from steadygpt.model.architecture import Architecture
from steadygpt.runs.folder import RunFolder
from tests.support import ROOT
from tests.support.run_state import whole_checkpoint

STORY = ROOT / "configs" / "texts" / "the_ferry.txt"
PARTS = ("train", "val", "test")
COMMANDS = (
    *("fit", "sweep", "validate", "test", "predict", "prepare", "generate", "chat", "evaluate"),
    *("export", "review", "runs", "report", "compare", "bench", "cost", "cache", "completion"),
)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and fork")
HINDI = "सुबह लड़की नदी किनारे गई और उसने सीढ़ियाँ गिनीं। नाव सूखी थी और रस्सी ठीक थी।\n"

# 24 steps of 6 windows, over an epoch of 56 windows, validating every 4.
TINY = {
    "seed_everything": 7,
    "data": {"tokenizer": "bytes", "context_length": 16, "batch_size": 3},
    "model": {"n_layers": 1, "n_heads": 2, "emb_dim": 16, "dropout": 0.1, "peak_lr": 0.02}
    | {"min_lr": 0.001, "warmup": 4},
    "trainer": {"max_steps": 24, "accumulate_grad_batches": 2, "val_check_interval": 8}
    | {"log_every_n_steps": 1, "gradient_clip_val": 1.0, "accelerator": "cpu"},
    "sample": {"max_new_tokens": 4},
}
# Every part of the fast recipe, on top of TINY.
TUNED = [
    *("--model.architecture=modern", "--model.qk_norm=true", "--model.n_kv_heads=1"),
    "--model.optimizer=muon",
    *("--model.muon_momentum_warmup=0.5", "--averaging.last=0.4"),
]
SHAPES = {
    "gpt2": {},
    "gpt2 tied with bias": {"qkv_bias": True, "tie_weights": True},
    "llama": {"architecture": "modern", "n_kv_heads": 2},
    "qwen3": {"architecture": "modern", "qk_norm": True, "n_kv_heads": 1, "tie_weights": True},
}


def unavailable(reason):
    """Skip, unless the run was told that everything is at hand."""
    if os.environ.get("STEADYGPT_TEST_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def peer(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        unavailable(f"{module} is not installed; make test installs it")


def random_network(shape="gpt2", **settings):
    """With every weight large and different, so that a mix-up shows."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "context_length": 12, "n_layers": 2, "n_heads": 4, "emb_dim": 32}
    network = GPT(Architecture(**sizes | SHAPES[shape] | settings))
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return network.eval()


def built(command, *arguments):
    """The run that a command would train or review."""
    return build(resolve(read_request(command, [*map(str, arguments)])))


def corpus_of(*paths, tokenizer="bytes", bpe_vocab_size=300, **settings):
    """The tokenizer, the data card and the tokens of a `TextDataModule` with these settings."""
    paths = [str(path) for path in paths]
    settings |= {"tokenizer": str(tokenizer), "bpe_vocab_size": bpe_vocab_size}
    return TextDataModule(paths, **settings).corpus


def tokenizer_named(name):
    """The tokenizer that a run gets from `--data.tokenizer NAME`."""
    return corpus_of(STORY, tokenizer=name).tokenizer


def best_checkpoint(run):
    return run / json.loads((run / "run.json").read_text())["best_checkpoint"]


def text_of(corpus, part):
    return corpus.tokenizer.decode(corpus.tokens(part))


def write_jsonl(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@dataclass
class Result:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words, status=2):
        assert self.status == status, self.out + self.err
        for word in words:
            assert word in self.err
        assert "Traceback" not in self.err
        assert len(self.err.splitlines()) <= 8
        return self

    def json(self):
        return json.loads(self.ok().out)


def without_plots():
    """Drawing takes most of the time of a report, and some tests only read its text."""
    return mock.patch("matplotlib.figure.Figure.savefig")


@contextlib.contextmanager
def during_step(step, action):
    """Call `action(module)` inside the first batch of the update that makes `step`."""
    stock, done = GPTModule.training_step, []

    def training_step(self, batch):
        if self.global_step + 1 == step and not done:
            done.append(action(self))
        return stock(self, batch)

    with mock.patch.object(GPTModule, "training_step", training_step):
        yield


class Project:
    """A folder with a short text and the tiny config."""

    def __init__(self, folder, steady):
        self.folder, self.steady = folder, steady
        self.text, self.config = folder / "text.txt", folder / "tiny.yaml"
        self.text.write_text(STORY.read_text()[:1010])
        own = {"data.path": str(self.text), "trainer.default_root_dir": str(folder)}
        self.config.write_text(yaml.safe_dump(TINY | own, sort_keys=False))

    def fit(self, *arguments):
        return self.steady("fit", "--config", self.config, *arguments)

    def interrupt(self, step, *arguments, number=signal.SIGTERM):
        with during_step(step, lambda module: signal.raise_signal(number)):
            result = self.fit(*arguments)
        assert result.status == 128 + number, result.out + result.err
        return result

    def resume(self, *arguments):
        return self.steady("fit", "--ckpt_path", self.last, *arguments)

    def written_by_another(self):
        """Hold the run's lock, as a process that trains it would."""
        return RunFolder(self.run()).writing()

    def run(self, version=0):
        return self.folder / "lightning_logs" / f"version_{version}"

    @property
    def last(self):
        return self.run() / "checkpoints" / "last.ckpt"

    def top_k(self, version=0):
        files = (self.run(version) / "checkpoints").glob("step=*.ckpt")
        return sorted(files, key=lambda path: int(path.name[5:].split("-")[0]))

    def record(self, version=0):
        return json.loads((self.run(version) / "run.json").read_text())

    def weights(self, version=0, name="checkpoints/last.ckpt"):
        """With any that are frozen, which the file itself does not hold."""
        return whole_checkpoint(self.run(version) / name)["state_dict"]

    def saved(self, version=0):
        return torch.load(self.run(version) / "checkpoints" / "last.ckpt", weights_only=True)
