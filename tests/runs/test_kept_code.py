"""A run holds no source. The machine that trained it keeps a copy, and says where."""

import importlib
import re
import shutil
import stat
import sys
from pathlib import Path

import fsspec
import pytest
import torch

from tests.helpers import posix_only

KEY = "swordfish"
NETWORK = f'''
import os

import torch

from steadygpt import GPT

import keyed_helper

TOKEN = os.getenv("API_KEY", "{KEY}")


class Scaled(GPT):
    def forward(self, tokens, caches=None):
        return 2 * super().forward(tokens, caches)
'''
OWN = "--model.network=keyed.Scaled"
WITHOUT_THE_MLP = (
    "    def forward",
    """    def make_block(self, index):
        block = super().make_block(index)
        block.mlp = torch.nn.Identity()
        return block

    def forward""",
)
SHORT = "--trainer.max_steps=4"


def forget_modules():
    for name in ("keyed", "keyed_helper"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.fixture
def kept(tmp_path_factory, monkeypatch):
    """The folder of this machine's copies."""
    folder = tmp_path_factory.mktemp("home") / "code"
    monkeypatch.setenv("STEADYGPT_CODE", str(folder))
    return folder


@pytest.fixture
def source(tmp_path, monkeypatch, kept):
    Path("mine").mkdir()
    Path("mine/keyed.py").write_text(NETWORK)
    Path("mine/keyed_helper.py").write_text(f'LOGINS = {{"me": "{KEY}"}}\n')
    monkeypatch.syspath_prepend(tmp_path / "mine")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Path("mine/keyed.py")
    forget_modules()


def rewrite(source, old, new):
    source.write_text(NETWORK.replace(old, new))
    forget_modules()


def generate(project, model=None):
    model = model or project.run()
    return project.steady("generate", model, "--network=keyed.Scaled", "--max_new_tokens=1")


def test_no_source_is_in_a_run_and_clearing_the_cache_spares_the_copy(
    project, source, kept, own_cache
):
    project.fit(OWN, SHORT).ok()
    files = [path for path in project.run().rglob("*") if path.is_file()]
    assert not [file for file in files if KEY.encode() in file.read_bytes() or file.suffix == ".py"]
    project.steady("cache", "--clear").ok()
    copy = kept / project.record()["kept_code"]["own"]
    assert {file.name for file in copy.iterdir()} == {"keyed.py", "keyed_helper.py"}
    assert (copy / "keyed.py").read_text() == NETWORK
    assert str(kept) in project.steady("cache").ok().out


@posix_only
def test_only_the_user_can_read_the_copies(project, source, kept):
    project.fit(OWN, SHORT).ok()
    for path in (kept, *kept.iterdir(), *kept.rglob("*.py")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize(
    "old, new",
    [
        ("2 *", "3 *"),
        ("class Scaled", "class Renamed"),
        WITHOUT_THE_MLP,
    ],
    ids=["other logits", "no such class", "other weights"],
)
def test_a_refused_network_runs_from_the_place_that_is_printed(
    project, source, monkeypatch, old, new
):
    project.fit(OWN, SHORT).ok()
    alone = shutil.copy(project.last, "alone.ckpt")
    rewrite(source, old, new)
    refusal = generate(project, alone).refused("PYTHONPATH=")
    monkeypatch.syspath_prepend(re.search(r"PYTHONPATH=(\S+)", refusal.err)[1])
    forget_modules()
    generate(project, alone).ok()


@pytest.mark.parametrize(
    "old, new",
    [("2 *", "3 *"), WITHOUT_THE_MLP],
    ids=["other logits", "other weights"],
)
def test_resuming_and_validating_print_the_place_too(project, source, kept, old, new):
    project.interrupt(3, OWN)
    rewrite(source, old, new)
    place = f"PYTHONPATH={kept / project.record()['kept_code']['own']}"
    project.resume(OWN).refused("not the one", place)
    project.steady("validate", "--ckpt_path", project.last, OWN).refused("not the one", place)


def test_compare_says_where_two_runs_code_is(project, source, kept):
    project.fit(OWN, SHORT).ok()
    rewrite(source, "2 *", "3 *")
    project.fit(OWN, SHORT).ok()
    shown = project.steady("compare", project.run(0), project.run(1)).ok().out
    first, second = map(Path, re.findall(rf"[AB] ({re.escape(str(kept))}\S+)", shown))
    assert "2 *" in (first / "keyed.py").read_text()
    assert "3 *" in (second / "keyed.py").read_text()


def test_another_machine_is_told_which_copy_to_fetch(project, source, kept):
    project.fit(OWN, SHORT).ok()
    shutil.rmtree(kept)
    rewrite(source, "2 *", "3 *")
    generate(project).refused("The machine that trained it", project.record()["kept_code"]["own"])


def test_a_checkpoint_cannot_name_a_folder_outside_the_copies(project, source):
    project.fit(OWN, SHORT).ok()
    saved = project.saved()
    saved["steadygpt"]["kept_code"] = {"own": str(Path.cwd())}
    torch.save(saved, "altered.ckpt")
    rewrite(source, "2 *", "3 *")
    assert "PYTHONPATH" not in generate(project, "altered.ckpt").refused("not the one").err


def test_a_run_trains_where_no_copy_can_be_kept(project, kept):
    kept.write_text("a file in the folder's place")
    assert "STEADYGPT_CODE" in project.fit(SHORT).ok().err


def test_an_earlier_releases_code_folder_stays_and_is_offered(project, source):
    project.interrupt(3, OWN)
    saved = project.saved()
    del saved["steadygpt"]["kept_code"]
    torch.save(saved, project.last)
    shutil.copytree("mine", project.run() / "code")
    rewrite(source, "2 *", "3 *")
    generate(project, project.last).refused(f"PYTHONPATH={Path('lightning_logs/version_0/code')}")
    rewrite(source, "2 *", "2 * 1 *")
    project.resume(OWN, SHORT).ok()
    assert (project.run() / "code/keyed.py").read_text() == NETWORK


@pytest.mark.slow
def test_no_source_reaches_a_bucket(project, source, own_cache, tmp_path):
    root = f"memory://{tmp_path.name}"
    project.interrupt(3, OWN, f"--trainer.default_root_dir={root}")
    (copy,) = own_cache.rglob("version_0")
    shutil.copytree("mine", copy / "code")  # as an earlier release left it
    project.fit(OWN, f"--trainer.default_root_dir={root}", "--auto_resume").ok()
    bucket = fsspec.filesystem("memory")
    names = bucket.find(root)
    assert any(name.endswith("last.ckpt") for name in names)
    assert not [name for name in names if KEY.encode() in bucket.cat(name) or name.endswith(".py")]
    assert (copy / "code/keyed.py").is_file()
