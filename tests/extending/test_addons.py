"""An add-on is a folder: deleting it removes the feature and no more, and adding one adds one."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from steadygpt import seams
from steadygpt.seams.shipped import SHIPPED
from tests.helpers import ROOT, Result, peer
from tests.support.run_state import curves

ADDONS = sorted(seams.working())
TEXTS = ROOT / "configs" / "texts"

# The README's first command, cut short and stopped halfway.
FIRST = ["fit", "--config=configs/gpt_small.yaml", "--trainer.val_check_interval=3"]
BEGIN = [*FIRST, "--trainer.max_steps=6", "--model.decay_steps=12"]
RESUME = ["fit", "--ckpt_path=last", "--trainer.max_steps=12"]
GENERATE = ["generate", "last", "--prompt=The", "--seed=1", "--max_new_tokens=20"]
SCORE = [["validate", "--ckpt_path=last"], ["evaluate", "last", f"--text={TEXTS / 'README.md'}"]]

# What a user may type that needs each add-on.
NEEDING = {
    "budget": [[*FIRST, "--budget=1m"], [*FIRST, "--model.init_from=auto"]],
    "buckets": [
        [*FIRST, "--trainer.default_root_dir=memory://bucket/runs"],
        [*FIRST, "--data.path=memory://bucket/text.txt"],
    ],
    "chat": [
        ["chat", "last"],
        [*FIRST, "--data.chat_template=plain"],
        [*FIRST, f"--data.path={TEXTS / 'ferry_chats.jsonl'}"],
    ],
    "datasets": [[*FIRST, "--data.path=hf://datasets/owner/name"]],
    "documents": [
        [*FIRST, f"--data.path={ROOT / 'tests/fixtures/v3_documents/papers' / name}"]
        for name in ("inbox.mbox", "leaflet.pdf", "old.zip")
    ],
    "export": [["export", "last", "--output=exported"]],
    "legacy": [["generate", str(ROOT / "tests/fixtures/v3/muon")]],
    "lora": [[*FIRST, "--model.lora_rank=2"], [*FIRST, "--config=lora.yaml"]],
    "pretrained": [["generate", "owner/model"], ["evaluate", "last", "--tasks=piqa"]],
    "recovery": [[*FIRST, "--recovery.enabled=true"]],
    "reports": [["report", "last"], ["compare", "last", "last"], ["runs"]],
    "review": [["review", "--config=configs/gpt_small.yaml"], [*FIRST, "--plan.gpu=H100"]],
    "small_text": [[*FIRST, "--data.bpe_dropout=0.1"]],
    "sweeps": [["sweep", "--config=configs/gpt_small.yaml"]],
}
# Flags that make a run which cannot go on without the add-on.
STORED_NEEDING = {
    "chat": [f"--data.path={TEXTS / 'ferry_chats.jsonl'}", "--data.context_length=256"],
    "lora": ["--model.init_from={base}", "--model.lora_rank=2"],
    "recovery": ["--recovery.enabled=true"],
    "small_text": ["--model.optimizer=muon", "--model.tie_weights=false"],
}

# Runs commands in one process, since each would spend most of its time on importing torch.
DRIVER = """
import contextlib, importlib, io, json, pkgutil, sys
from steadygpt.support import startup
startup.import_lightning()
from steadygpt import cli, seams

def run(arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.run(arguments)
    return status, out.getvalue(), err.getvalue()

results = [run(arguments) for arguments in json.load(sys.stdin)]
loaded = [name for name in sys.modules if name.startswith("steadygpt.")]
print(json.dumps({"results": results, "loaded": loaded}))
"""


class Clone:
    """A copy of the source and the configs, as a user of the template has it."""

    def __init__(self, folder):
        self.folder = folder
        for part in ("src", "configs"):
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("*.egg-info"))
        self.addons = folder / "src/steadygpt/addons"

    def delete(self, *names):
        for name in names:
            shutil.rmtree(self.addons / name)

    def python(self, *arguments, given=None):
        environment = os.environ | {"PYTHONPATH": str(self.folder / "src"), "HF_HUB_OFFLINE": "1"}
        words = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            words, cwd=self.folder, env=environment, input=given, capture_output=True, text=True
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def run(self, *commands):
        printed = self.python("-c", DRIVER, given=json.dumps(commands)).ok().out
        outcome = json.loads(printed.splitlines()[-1])
        self.loaded = outcome["loaded"]
        return [Result(*result) for result in outcome["results"]]

    def weights(self, run="lightning_logs/version_0"):
        file = self.folder / run / "checkpoints/last.ckpt"
        return torch.load(file, weights_only=True)["state_dict"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, session_cache):
    """A clone with every add-on, and the runs that it has made."""
    clone = Clone(tmp_path_factory.mktemp("whole"))
    base = clone.folder / "lightning_logs/version_0"
    stored = {"plain": []} | {name: STORED_NEEDING[name] for name in STORED_NEEDING.keys() & ADDONS}
    others = [
        [*BEGIN, f"--trainer.default_root_dir={name}", *(flag.format(base=base) for flag in flags)]
        for name, flags in stored.items()
    ]
    results = clone.run(BEGIN, RESUME, GENERATE, *others)
    clone.generated = [result.ok() for result in results][2].out
    return clone


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [*([name] for name in ADDONS), ADDONS], ids="+".join)
def test_a_deleted_addon_is_refused_by_name_and_changes_nothing_else(tmp_path, whole, deleted):
    clone = Clone(tmp_path)
    clone.delete(*deleted)
    (tmp_path / "lora.yaml").write_text("model:\n  lora_rank: 2\n")
    shutil.copytree(whole.folder / "plain", tmp_path / "plain")
    begun = "plain/lightning_logs/version_0"  # with every add-on, whose settings its config lists
    go_on = ["fit", f"--config={begun}/config.yaml", f"--ckpt_path={begun}", RESUME[-1]]
    sound = [BEGIN, RESUME, GENERATE, go_on, *SCORE, ["completion", "bash"]]
    refused = [(name, arguments) for name in deleted for arguments in NEEDING.get(name, [])]
    for name in STORED_NEEDING.keys() & deleted:
        stored = whole.folder / name / "lightning_logs/version_0"
        refused.append((name, ["fit", f"--ckpt_path={stored}", RESUME[-1]]))

    results = clone.run(*sound, *(arguments for _, arguments in refused))

    for result in results[: len(sound)]:
        assert "No effect" not in result.ok().err
    assert results[2].out == whole.generated
    torch.testing.assert_close(clone.weights(), whole.weights(), rtol=0, atol=0)
    torch.testing.assert_close(clone.weights(begun), whole.weights(), rtol=0, atol=0)
    for (name, _), result in zip(refused, results[len(sound) :], strict=True):
        sentence = result.refused().err.splitlines()[-1]
        assert re.fullmatch(
            rf"error: .* needs the add-on {name}: put back the folder \S+", sentence
        )


@pytest.mark.slow
@pytest.mark.needs_addon("sweeps")
def test_an_addon_that_needs_a_deleted_one_names_both(tmp_path):
    clone = Clone(tmp_path)
    clone.delete("reports")
    assert "sweep" not in clone.python("-m", "src.cli", "--help").ok().out
    clone.python("-m", "src.cli", "sweep").refused(
        "The command sweep needs the add-on sweeps, and that needs the add-on reports"
    )


@pytest.mark.slow
def test_a_module_opens_a_checkpoint_with_the_settings_of_deleted_addons(tmp_path, whole):
    clone = Clone(tmp_path)
    clone.delete(*ADDONS)
    last = whole.folder / "lightning_logs/version_0/checkpoints/last.ckpt"
    script = (
        f"import steadygpt as s; print(s.GPTModule.load_from_checkpoint({str(last)!r}).hparams)"
    )
    assert "n_layers" in clone.python("-c", script).ok().out
    failed = clone.python("-c", "import steadygpt; steadygpt.GPTModule(9, 9, lora_rank=2)")
    assert "model.lora_rank needs the add-on lora" in failed.err


@pytest.mark.slow
def test_an_unused_addon_costs_a_run_only_its_first_file(tmp_path):
    clone = Clone(tmp_path)
    clone.run(BEGIN)[0].ok()
    inner_files = [name.split(".") for name in clone.loaded if name.count(".") > 2]
    used = {parts[2] for parts in inner_files if parts[1] == "addons"}
    assert used <= {"review", "verdict"}  # which every run has


@pytest.mark.slow
def test_the_manuals_addon_adds_a_setting_a_callback_and_a_command(tmp_path):
    clone = Clone(tmp_path)
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    files = re.findall(r"```python\n(# (src/steadygpt/addons/\S+)\n.*?)```", page, re.S)
    assert 0 < sum(source.count("\n") for source, _ in files) < 60
    for source, path in files:
        Path(tmp_path, path).parent.mkdir(exist_ok=True)
        Path(tmp_path, path).write_text(source)

    first, resumed, printed, mistake = clone.run(
        [*BEGIN, "--norms.every_n_steps=2"],
        RESUME,
        ["norm", "last"],
        [*BEGIN, "--norms.every_n_steps=-1"],
    )

    first.ok()
    resumed.ok()
    logged = dict(curves(tmp_path / "lightning_logs/version_0")["weight_norm"])
    assert len(logged) == 6  # the resumed run has kept the setting
    weights = {weight.data_ptr(): weight for weight in clone.weights().values()}  # tied ones once
    expected = torch.cat([weight.flatten() for weight in weights.values()]).norm().item()
    assert logged[max(logged)] == pytest.approx(expected, rel=1e-4)
    assert float(printed.ok().out) == pytest.approx(expected, abs=1e-3)
    mistake.refused("norms.every_n_steps is -1")


@pytest.mark.parametrize("name", ADDONS)
def test_an_addon_imports_only_the_others_that_it_names(name, imports):
    imported = {
        module.split(".")[2]
        for source in imports.find_matching_modules(f"steadygpt.addons.{name}.**")
        | {f"steadygpt.addons.{name}"}
        for module in imports.find_modules_directly_imported_by(source)
        if module.startswith("steadygpt.addons.")
    }
    addon = seams.working()[name]
    assert imported <= {name, *addon.needs, *addon.uses}


@pytest.fixture(scope="module")
def imports():
    return peer("grimp").build_graph("steadygpt", cache_dir=None)


@pytest.mark.parametrize("name", sorted(SHIPPED.keys() & ADDONS))
def test_the_refusals_know_all_that_a_shipped_addon_brings(name):
    addon, entry = seams.working()[name], SHIPPED[name]
    assert set(entry.commands) == set(addon.commands)
    assert set(entry.public_names) == set(addon.public_names)
    defaults = {
        f"{group.replace('reading', 'data')}.{field.name}": field.default
        for group, kind in addon.settings.items()
        for field in fields(kind)
        if f"{group}." not in entry.settings
    }
    assert defaults == {key: value for key, value in entry.settings.items() if "." in key[:-1]}


@pytest.mark.parametrize("name", ADDONS)
def test_the_manual_says_what_each_addon_needs_and_uses(name):
    page = (ROOT / "README.md").read_text("utf-8")
    row = re.search(rf"^\| \[`{name}`\]\(docs/addons/{name}.md\) \|.*\|(.*)\|(.*)\|$", page, re.M)
    if row:  # an add-on of the user's own has none
        addon = seams.working()[name]
        assert set(re.findall(r"\w+", row[1])) == set(addon.needs)
        assert set(re.findall(r"\w+", row[2])) == set(addon.uses)
    assert row or name not in SHIPPED
