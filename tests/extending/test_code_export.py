"""Giving away a network that transformers has no class for."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import steadygpt
from steadygpt.runs.own_code import own_files
from tests.extending.test_research import mine  # noqa: F401
from tests.helpers import ROOT, TUNED, peer

NETWORKS = {
    "mine.ParallelGPT": ["--model.network.scale=0.5", "--model.tie_weights=true"],
    "mine.ExpertsGPT": ["--model=mine.Balanced", *TUNED],
    "mine.ValueGPT": TUNED,
    "mine.WindowGPT": ["--model.network.window=3", "--model.architecture=modern"],
    "parts.recurrent.Scaled": ["--model.network.width=24"],
}
PARTS = """
from __future__ import annotations
import lightning
import parts.sizes
from .base import *

class Scaled(Recurrent):
    def forward(self, tokens: Missing):
        from parts.sizes import shift
        return parts.sizes.SCALES["logits"] * super().forward(tokens) + shift()
"""
RECEIVER = """
import json, sys
sys.modules.update(dict.fromkeys(["steadygpt", "lightning", "mine", "parts"]))
from transformers import pipeline
for folder in sys.argv[1:]:
    write = pipeline("text-generation", folder, trust_remote_code=True)
    write.tokenizer.padding_side = "left"
    found = write(["The ", "A long"], max_new_tokens=10, do_sample=False, batch_size=2)
    print(json.dumps([each[0]["generated_text"] for each in found]))
"""


@pytest.fixture
def parts(project, mine):  # noqa: F811
    manual = re.search(r"class Recurrent.*?(?=```)", (ROOT / "docs/extending.md").read_text(), re.S)
    (folder := project.folder / "parts").mkdir()
    (folder / "base.py").write_text(f"from torch import nn\n{manual[0]}")
    (folder / "sizes.py").write_text('SCALES = {}\nSCALES["logits"] = 2\ndef shift(): return 1\n')
    (folder / "recurrent.py").write_text(PARTS)
    yield folder
    for name in [name for name in sys.modules if name.partition(".")[0] == "parts"]:
        del sys.modules[name]


def exporting(project, name, version=0):
    output = f"--output=out_{version}"
    return project.steady("export", project.run(version), "--format=hf", output, "--network", name)


@pytest.mark.slow
def test_the_export_writes_the_same_text_without_steadygpt(project, parts, tmp_path_factory):
    peer("transformers")
    expected = []
    for version, (name, flags) in enumerate(NETWORKS.items()):
        project.fit(f"--model.network={name}", *flags).ok()
        assert "It needs torch, transformers." in exporting(project, name, version).ok().out
        model = steadygpt.load(project.run(version), network=name)
        expected.append([p + model.generate(p, 10, temperature=0) for p in ("The ", "A long")])
    elsewhere = tmp_path_factory.mktemp("receiver")
    done = subprocess.run(
        [sys.executable, "-c", RECEIVER, *sorted(project.folder.glob("out_*"))],
        cwd=elsewhere,
        env=os.environ | {"HF_MODULES_CACHE": str(elsewhere)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert [json.loads(line) for line in done.stdout.splitlines()] == expected


def test_code_that_does_not_work_by_itself_is_refused(project, parts):
    (parts / "sizes.py").write_text(
        "SCALES = {'logits': 1}\nSCALES.update(logits=2)\nshift = int\n"
    )
    project.fit("--model.network=parts.recurrent.Scaled").ok()
    exporting(project, "parts.recurrent.Scaled").refused("does not work by itself", "other logits")
    assert not list(project.folder.glob("out_*"))


def test_a_run_keeps_its_code_and_uses_it_only_when_asked(project, parts, monkeypatch):
    project.fit("--model.network=parts.recurrent.Scaled").ok()
    kept = Path(os.environ["STEADYGPT_CODE"], project.record()["kept_code"]["own"])
    assert {file.name for file in kept.glob("parts/*.py")} == {
        "base.py",
        "sizes.py",
        "recurrent.py",
    }
    parts.rename(parts.with_name("gone"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "parts"]:
        del sys.modules[name]
    exporting(project, "parts.recurrent.Scaled").refused(f"PYTHONPATH={kept}")
    monkeypatch.syspath_prepend(kept)
    exporting(project, "parts.recurrent.Scaled").ok()


OWN = """
import os
import torch
from torch import nn

key = "of-something-else"
os.environ["STEADYGPT_TEST_TOKEN"] = "hf_0123456789abcdef"
api_key = "sk-0123456789abcdef"

class Buffers(nn.Module):
    def __init__(self, vocab_size: int, context_length: int):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.register_buffer("order", torch.randperm(vocab_size))
        self.register_buffer("turns", torch.polar(torch.ones(4), torch.arange(4.0)))
        self.register_buffer("mask", torch.full((context_length,) * 2, -torch.inf).triu(1))
        self.name = os.name

    def forward(self, tokens):
        key, length = self.embedding(self.order[tokens]), tokens.size(1)
        turned = torch.view_as_complex(key.unflatten(-1, (4, 2))) * self.turns
        mixed = self.mask[:length, :length].softmax(-1) @ torch.view_as_real(turned).flatten(2)
        return self.head(mixed)

class Keyed(Buffers):
    name = api_key

class Reading(Buffers):
    name = None
"""


@pytest.fixture
def network_py(project, monkeypatch):
    (project.folder / "notes.txt").write_text("private")
    source = OWN.replace("name = None", 'name = open("notes.txt").close()')
    (project.folder / "network.py").write_text(source)
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setenv("STEADYGPT_TEST_TOKEN", "")
    yield
    sys.modules.pop("network", None)


def test_an_export_keeps_every_kind_of_buffer_and_takes_nothing_private(project, network_py):
    project.fit("--model.network=network.Buffers").ok()
    flags = "--format=hf", "--output=out", "--dtype=bf16", "--network=network.Buffers"
    project.steady("export", project.run(), *flags).ok()
    written = load_file("out/model.safetensors")
    for name, buffer in steadygpt.load(
        project.run(), network="network.Buffers"
    ).network.named_buffers():
        assert written[f"network.{name}"].tolist() == buffer.tolist()
    assert not re.search("0123|something", Path("out/code_network.py").read_text())


@pytest.mark.parametrize(
    ("name", "cause"), [("Keyed", "network.py, line 8"), ("Reading", "notes.txt")]
)
def test_code_that_needs_something_private_is_refused(project, network_py, name, cause):
    project.fit(f"--model.network=network.{name}").ok()
    exporting(project, f"network.{name}").refused(cause)


def test_installed_packages_are_not_the_users_code(tmp_path, monkeypatch):
    for name, source in {"own/a.py": "import b, c", "own/b.py": "", "libs/c.py": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
        monkeypatch.syspath_prepend((tmp_path / name).parent)
    (tmp_path / "libs/c-1.0.dist-info").mkdir()
    assert sorted(map(str, own_files(["a"]).values())) == ["a.py", "b.py"]
