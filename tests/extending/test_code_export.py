"""Giving away a network that transformers has no class for."""

import json
import os
import re
import subprocess
import sys

import pytest

import steadygpt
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
    kept = project.run() / "code"
    assert {file.name for file in kept.rglob("*.py")} == {"base.py", "sizes.py", "recurrent.py"}
    parts.rename(parts.with_name("gone"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "parts"]:
        del sys.modules[name]
    exporting(project, "parts.recurrent.Scaled").refused("PYTHONPATH=lightning_logs")
    monkeypatch.syspath_prepend(kept)
    exporting(project, "parts.recurrent.Scaled").ok()
