"""A run resumes on its own tokens, whatever has become of the libraries or of this add-on."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from steadygpt.addons.documents import pdf
from tests.addons.documents import files
from tests.addons.documents.files import FIRST, corpus_from, write
from tests.helpers import ROOT
from tests.support.deleting import python_without


@pytest.fixture
def upgrade(monkeypatch):
    """Return a function that stands in for installing pypdfium2 99.0."""

    def install(reads_differently):
        installed = importlib.metadata.version
        monkeypatch.setattr(
            importlib.metadata,
            "version",
            lambda name: "99.0" if name == "pypdfium2" else installed(name),
        )
        if reads_differently:
            monkeypatch.setattr(pdf, "read", lambda file: iter([[files.OTHER_TEXT * 5]]))

    return install


@pytest.fixture
def begun(project, own_cache, story):
    """A run on a PDF and a web page that was stopped, with its tokens' hash."""
    write("in/a.pdf", files.pdf(story[:1000].encode("ascii", "ignore").decode().splitlines()))
    write("in/b.html", files.page(FIRST))
    project.interrupt(6, "--data.path=in")
    return project.record()["data"]["tokens_sha256"]


def test_the_cache_follows_only_the_libraries_that_read_the_text(own_cache, upgrade):
    write("a.pdf", files.pdf([FIRST]))
    write("a.html", files.page(FIRST))
    for is_cached in False, True:
        assert corpus_from("a.pdf").from_cache == corpus_from("a.html").from_cache == is_cached
    upgrade(reads_differently=False)
    assert corpus_from("a.html").from_cache and not corpus_from("a.pdf").from_cache


@pytest.mark.slow
def test_after_an_upgrade_a_run_takes_its_tokens_from_the_cache(project, begun, upgrade):
    upgrade(reads_differently=True)
    project.resume("--trainer.max_steps=24").ok()
    assert project.saved()["steadygpt"]["data"]["tokens_sha256"] == begun
    assert corpus_from("in").card.sources[0].libraries["pypdfium2"] == "99.0"


@pytest.mark.slow
def test_an_upgrade_that_reads_the_same_text_needs_no_cache(project, steady, begun, upgrade):
    upgrade(reads_differently=False)
    steady("cache", "--clear").ok()
    project.resume().ok()


@pytest.mark.slow
def test_an_upgrade_that_reads_another_text_is_named(project, steady, begun, upgrade):
    old_version = importlib.metadata.version("pypdfium2")
    upgrade(reads_differently=True)
    steady("cache", "--clear").ok()
    for refusal in project.resume(), steady("prepare", "--ckpt_path", project.last):
        refusal.refused("pypdfium2 99.0", f"pip install pypdfium2=={old_version}")
        assert "lxml" not in refusal.err


@pytest.mark.slow
@pytest.mark.needs_addon("legacy")
def test_a_run_of_the_third_release_resumes_on_its_raw_markup(steady, tmp_path, own_cache):
    """It was stopped at step 6 of 12, on a page, a mailbox and a wiki dump.

    The release skipped the PDF, the RTF file and the archive beside them.
    """
    shutil.copytree(ROOT / "tests/fixtures/v3_documents", tmp_path, dirs_exist_ok=True)
    stored = json.loads(Path("raw/run.json").read_text())["data"]["tokens_sha256"]
    anew = steady("prepare", "--config=raw/config.yaml", "--json").json()
    assert anew["tokens_sha256"] != stored and anew["sources"][0]["files"] == 6

    steady("fit", "--ckpt_path=raw", "--trainer.max_steps=8").ok()
    steady("cache", "--clear").ok()
    steady("fit", "--ckpt_path=raw", "--trainer.max_steps=12").ok()
    resumed = torch.load("raw/checkpoints/last.ckpt", weights_only=True)
    assert resumed["steadygpt"]["data"]["tokens_sha256"] == stored
    released = load_file("raw_at_step_12.safetensors")
    torch.testing.assert_close(dict(resumed["state_dict"]), released, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_without_the_addon_no_such_file_is_read_raw(tmp_path, own_cache, story):
    shutil.copytree(ROOT / "tests/fixtures/v3_documents/papers", "in")
    write("in/story.txt", story[:2000])
    with_addon = corpus_from("in").card.sources[0]  # its tokens must not be found in the cache
    python = python_without(["documents"], tmp_path / "source")
    arguments = "--data.path=in", "--data.val_path=other.txt", "--data.tokenizer=bytes"
    said = python("-m", "steadygpt", "prepare", *arguments, "--data.context_length=8", "--json")
    source = json.loads(said.stdout)["sources"][0]
    assert (with_addon.files, source["files"]) == (7, 1)
    assert sum("needs the add-on documents" in note for note in source["notes"]) == 6
