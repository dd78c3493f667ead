import sys
from pathlib import Path

import pytest
import torch

from steadygpt.model import kernels
from tests.distributed.job import OVERLAYS, Job
from tests.helpers import posix_only

NETWORK = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, vocab_size: int, context_length: int):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.gru, self.norm = nn.GRU(8, 8, batch_first=True), nn.BatchNorm1d(8)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, tokens):
        x = self.embedding(tokens)
        return {}
"""


@pytest.fixture
def written(monkeypatch):
    """Put `mine.py` in the current folder, as a new process would find it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(result="self.head(x)", source=NETWORK, name="mine"):
        Path(f"{name}.py").write_text(source.format(result))
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(Path.cwd())
        return "--model.network", f"{name}.Net"

    return write


@pytest.mark.parametrize(
    ("result", "causal"),
    [
        ("self.head(self.gru(x)[0])", True),
        ("self.head(nn.functional.dropout(x, 0.5))", True),
        ("self.head(nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))", True),
        ("self.head(nn.functional.scaled_dot_product_attention(x, x, x))", False),
        ("self.head(self.gru(x.flip(1))[0].flip(1))", False),
        ("self.head(x + x.roll(-1, 1))", False),
        ("self.head(x + self.gate * x.roll(-1, 1))", False),  # hidden at the start
        ("self.head(x + 0.01 * x.roll(-1, 1))", False),
        ("self.head(x + self.training * x.roll(-1, 1))", False),
        ("self.head(x.unflatten(1, (-1, 2)).mean(2).repeat_interleave(2, 1))", False),
        # Later tokens change only how these round.
        ("self.head(torch.fft.irfft(torch.fft.rfft(x, dim=1), dim=1))", True),
        ("self.head(x + x.sum(1, True) - x.sum(1, True)).bfloat16()", True),
        ("self.head(x).index_fill(2, torch.tensor([256]), -torch.inf)", True),
    ],
)
def test_a_network_that_looks_ahead_is_refused(project, written, result, causal):
    outcome = project.fit(*written(result), "--trainer.max_steps=5")
    outcome.ok() if causal else outcome.refused("not causal", "Mask its attention")
    assert project.last.exists() == causal


def test_a_network_may_declare_that_it_looks_ahead(project, written):
    source = NETWORK.replace("(nn.Module):", "(nn.Module):\n    may_look_ahead = True")
    project.fit(*written("self.head(x.flip(1))", source), "--trainer.max_steps=5").ok()


def one_token_ahead(q, k, v, rate, window):
    mask = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril(1)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def edit_the_gpt():
    kernels.causal_attention = one_token_ahead


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_gpt_that_was_edited_to_see_one_token_ahead_is_refused(project, monkeypatch, precision):
    monkeypatch.setattr(kernels, "causal_attention", one_token_ahead)
    flags = "--model.zero_init_outputs=true", "--trainer.precision", precision
    project.fit(*flags).refused("not causal")


@posix_only
@pytest.mark.slow
def test_a_sharded_gpt_that_looks_ahead_is_refused_in_every_process(project):
    flags, setups = ["--model.zero_init_outputs=true"], dict.fromkeys((0, 1), edit_the_gpt)
    job = Job.fit(project, *flags, *OVERLAYS["fsdp"], setups=setups).ends_with(2)
    assert job.output.count("not causal") == 1


def test_trying_the_network_leaves_its_buffers_and_its_mode(project, written):
    project.fit(*written("self.head(self.norm(x.mT).mT)")).ok()
    assert project.saved()["state_dict"]["network.norm.num_batches_tracked"] == 24 * 2


@pytest.mark.parametrize(
    ("result", "named"),
    [
        ("self.head(x).mT", "shape (1, 257, 16)"),
        ("self.head(x)[:, -1]", "shape (1, 257)"),
        ("x", "shape (1, 16, 8)"),
        ("self.head(x), None", "a tuple"),
    ],
)
def test_the_wrong_shape_is_refused(project, written, result, named):
    project.fit(*written(result)).refused(named, "(batch, time, vocabulary), here (1, 16, 257)")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\nimport not_installed", ["No module named 'not_installed'", "mine.py, line 2"]),
        ("\n\nclass Net(", ["SyntaxError", "mine.py, line 3"]),
        ("1 / 0", ["ZeroDivisionError", "mine.py, line 1"]),
        ("class Other: pass", ["no attribute 'Net'", "my_file.MyClass"]),
    ],
)
def test_a_failed_import_gives_its_cause(project, written, source, words):
    project.fit(*written(source=source)).refused("Could not import mine.Net", *words)
    Path("more.yaml").write_text("model: {network: mine.Net}")
    project.fit("--config", "more.yaml").refused("Could not import mine.Net", *words)


@pytest.mark.slow
def test_an_edit_to_the_network_shows_on_resuming_and_in_compare(project, written):
    project.fit(*written()).ok()
    config = "--config", project.run() / "config.yaml"
    assert "edited" not in project.resume(*config, "--trainer.max_steps", 26).ok().err
    project.fit(*written("self.head(x.relu())"), "--trainer.max_steps", 26).ok()
    found = project.steady("compare", project.run(0), project.run(1), "--json").json()
    keys = [difference["key"] for difference in found["differences"]]
    assert keys == ["network_code", "changed_settings"]  # the first run was lengthened
    project.resume(*config, "--trainer.max_steps", 28).refused("is not the one of")
    saved = project.saved()
    del saved["steadygpt"]["probe"]  # as in a checkpoint of an earlier version
    torch.save(saved, project.last)
    assert "has been edited" in project.resume(*config, "--trainer.max_steps", 28).ok().err


def test_evaluate_takes_a_class_for_each_run(project, written, unbroken):
    project.fit(*written()).ok()
    project.fit(*written("self.head(self.gru(x)[0])", name="other")).ok()

    def scored(*arguments):
        return project.steady("evaluate", *arguments, "--text", project.text, "--json")

    first, second = ("--network", "mine.Net"), ("--network", "other.Net")
    together = scored(project.run(0), unbroken.run(), project.run(1), *first, *second).json()
    alone = scored(project.run(0), *first), scored(unbroken.run()), scored(project.run(1), *second)
    assert [row["loss"] for row in together["models"]] == [each.json()["loss"] for each in alone]
    scored(project.run(0), *first, *second).refused("given 2 times, for 1 run")


def test_a_checkpoint_cannot_have_a_file_imported_through_an_error_message(project, written):
    project.interrupt(6)
    written(source="open('imported', 'w').close()")
    contents = project.saved()
    contents["steadygpt"]["settings"]["model"]["n_layers"] = (
        'Parser key "model.network": Expected a path but mine.Net does not exist'
    )
    torch.save(contents, "sent.ckpt")
    result = project.steady("fit", "--ckpt_path", "sent.ckpt")
    assert not Path("imported").exists()
    result.refused("model.n_layers")
