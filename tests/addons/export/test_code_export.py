"""Giving away a network that transformers has no class for."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import steadygpt
from steadygpt.runs.own_imports import own_files
from tests.extending.test_research import mine  # noqa: F401
from tests.helpers import ROOT, TUNED, peer
from tests.support.trained import loss_in_windows, stated_loss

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


@pytest.mark.slow
def test_code_that_does_not_work_by_itself_is_refused(project, parts):
    (parts / "sizes.py").write_text(
        "SCALES = {'logits': 1}\nSCALES.update(logits=2)\nshift = int\n"
    )
    project.fit("--model.network=parts.recurrent.Scaled").ok()
    exporting(project, "parts.recurrent.Scaled").refused("does not work by itself", "other logits")
    assert not list(project.folder.glob("out_*"))


@pytest.mark.slow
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


ENVIRONMENT = """
import os
from torch import nn

class Scaled(nn.Sequential):
    def __init__(self, vocab_size: int, context_length: int):
        super().__init__(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))

    def forward(self, tokens):
        return super().forward(tokens) * float(READ)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "cause"),
    [('os.getenv("LOGIT_SCALE", 1)', "other logits"), ('os.environ["LOGIT_SCALE"]', "LOGIT_SCALE")],
)
def test_code_that_depends_on_the_environment_is_refused(project, parts, monkeypatch, read, cause):
    monkeypatch.setenv("LOGIT_SCALE", "2")
    (parts / "scaled.py").write_text(ENVIRONMENT.replace("READ", read))
    project.fit("--model.network=parts.scaled.Scaled").ok()
    exporting(project, "parts.scaled.Scaled").refused(cause, "environment variables")
    assert not list(project.folder.glob("out_*"))

    (parts / "scaled.py").write_text(ENVIRONMENT.replace("READ", "2"))
    del sys.modules["parts.scaled"]
    exporting(project, "parts.scaled.Scaled").ok()


@pytest.fixture
def load_folder(tmp_path, monkeypatch):
    """Loads an export with its code, which transformers then keeps in this test's folder."""
    transformers = peer("transformers")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    yield partial(transformers.AutoModelForCausalLM.from_pretrained, trust_remote_code=True)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.slow
def test_in_transformers_it_works_as_other_models_do(project, parts, load_folder):
    transformers = peer("transformers")
    flags = "--model.network.window=3", "--model.tie_weights=true", "--model.dropout=0"
    project.fit("--model.network=mine.WindowGPT", "--model.architecture=modern", *flags).ok()
    exporting(project, "mine.WindowGPT").ok()
    model = load_folder("out_0")
    tokens = torch.randint(256, (4, 8), generator=torch.Generator().manual_seed(0))
    logits = steadygpt.load(project.run(), "cpu", "mine.WindowGPT").network(tokens)
    assert_close(model(tokens).logits, logits)
    assert_close(model(tokens, return_dict=False)[0], logits)

    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    for beams in (1, 2):
        write = partial(model.generate, tokens, attention_mask=mask, num_beams=beams, max_length=14)
        assert write(use_cache=True).equal(write(use_cache=False))
    cache = model(tokens[:, :5], use_cache=True).past_key_values
    assert_close(model(tokens[:, 5:], past_key_values=cache).logits, logits[:, 5:])

    rows = [{"input_ids": row, "labels": row} for row in tokens]
    for size in (4, 1):
        settings = transformers.TrainingArguments(
            "trainer",
            per_device_train_batch_size=size,
            gradient_accumulation_steps=4 // size,
            max_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        model = load_folder("out_0")
        loss = transformers.Trainer(model, settings, train_dataset=rows).train().training_loss
        expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        assert loss == pytest.approx(expected.item(), abs=1e-4)

    model.save_pretrained("saved")
    again = load_folder("saved")
    assert_close(again(tokens).logits, model.eval()(tokens).logits)
    for each in (model, again):
        assert each.get_output_embeddings().weight is each.get_input_embeddings().weight


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mine.WindowGPT", "parts.recurrent.Scaled"])
def test_its_card_has_the_score_of_the_written_type(project, parts, load_folder, name):
    project.fit(f"--model.network={name}", "--model.architecture=modern").ok()
    flags = "--format=hf", "--output=out", "--dtype=bf16", "--network", name
    said = project.steady("export", project.run(), *flags).ok().out
    held_out = list(project.text.read_bytes()[909:])
    expected = loss_in_windows(load_folder("out", dtype=torch.float32), held_out, 16)
    for text in (said, Path("out/README.md").read_text()):
        assert stated_loss(text, "bf16") == pytest.approx(expected, abs=1e-4)
    assert loss_in_windows(load_folder("out"), held_out, 16) == pytest.approx(expected, abs=0.02)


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

class WithFiles(Buffers):
    def __init__(self, vocab_size: int, context_length: int, files: str | list[str] | dict = ""):
        super().__init__(vocab_size, context_length)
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"), [("Keyed", "network.py, line 8"), ("Reading", "notes.txt")]
)
def test_code_that_needs_something_private_is_refused(project, network_py, name, cause):
    project.fit(f"--model.network=network.{name}").ok()
    exporting(project, f"network.{name}").refused(cause)


@pytest.mark.slow
@pytest.mark.parametrize("files", ["PATH", "[PATH]", "{tables: [PATH]}", "~/notes.txt"])
def test_a_local_path_among_the_arguments_is_refused(project, network_py, monkeypatch, files):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(project.folder))
    files = files.replace("PATH", str(project.folder / "notes.txt"))
    network = "--model.network=network.WithFiles", f"--model.network.files={files}"
    project.fit(*network, "--trainer.max_steps=4").ok()
    exporting(project, "network.WithFiles").refused("takes a local path as files")


@pytest.mark.slow
def test_a_slash_among_the_arguments_is_no_path(project, network_py):
    network = "--model.network=network.WithFiles", '--model.network.files=["/", "~", "a"]'
    project.fit(*network, "--trainer.max_steps=4").ok()
    exporting(project, "network.WithFiles").ok()


def test_installed_packages_are_not_the_users_code(tmp_path, monkeypatch):
    for name, source in {"own/a.py": "import b, c", "own/b.py": "", "libs/c.py": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
        monkeypatch.syspath_prepend((tmp_path / name).parent)
    (tmp_path / "libs/c-1.0.dist-info").mkdir()
    assert sorted(map(str, own_files(["a"]).values())) == ["a.py", "b.py"]
