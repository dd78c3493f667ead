"""Every suite of `python -m benchmarks` at a toy size. tests/gpu has the `gpu` suite."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, STORY, peer, posix_only
from tests.skipping import EVERY_ADDON

pytestmark = [
    pytest.mark.skipif(not (ROOT / "benchmarks").is_dir(), reason="benchmarks/ was deleted"),
    pytest.mark.needs_addon(*EVERY_ADDON),
    posix_only,
]
COMMAND = [sys.executable, "-m", "benchmarks"]
SPREAD = r"\d+\.\d+ \(\d+\.\d+ to \d+\.\d+\)"
ON_THE_STORY = ("--texts", STORY, "--budgets", 20)
# These need nothing but steadygpt. Each has its options, and a heading of its table.
PLAIN_SUITES = {
    "small_step": (("--against_dir", ROOT), "Times as quick"),
    "utilization": ((), "% of that"),
    "overhead": ((), "Ratio"),
    "loss": (("--text", STORY, "--against", "sleep 0.1"), "Times sooner"),
    "sooner": ((*ON_THE_STORY, "--against_dir", ROOT, "--tries", 1), "Steps made / planned"),
    "starts": (ON_THE_STORY, "% behind the best"),
    "rules": (ON_THE_STORY, "Higher"),
    "data": (("--texts", STORY), "Our speed / its"),
    "saving": ((), "Seconds waited"),
    "memory": ((), "Training"),
    "prediction": ((), "Predicted / measured time"),
}
# These take a pretrained model.
MODEL_SUITES = {
    "tuning_step": ((), "Seconds a step"),
    "finetune": (ON_THE_STORY, "GB on disk"),
    "generation": ((), "Our speed / its"),
    "lora": ((), "Our speed / TRL's"),
}
TESTED_APART = {"budget", "scoring", "step", "nanochat", "documents", "agreement", "gpu"}


def table_of(suite, *options):
    """The rows that a suite prints, each as cells by their headings."""
    command = [*COMMAND, suite, "--toy", "--rounds=1", *map(str, options)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    headings, *rows = lines
    assert rows
    return [dict(zip(headings, row, strict=True)) for row in rows]


def assert_measured(rows, heading):
    for row in rows:
        assert re.search(SPREAD, row[heading].replace("-", "")), row


def test_no_suite_is_left_untested():
    done = subprocess.run([*COMMAND, "--help"], cwd=ROOT, capture_output=True, text=True)
    listed = done.stdout.rpartition("\nsuites:\n")[2]
    names = {line.split()[0] for line in listed.splitlines()}
    assert names == {*PLAIN_SUITES, *MODEL_SUITES, *TESTED_APART}


@pytest.mark.slow
@pytest.mark.parametrize("suite", PLAIN_SUITES)
def test_a_suite_prints_its_table(suite):
    options, heading = PLAIN_SUITES[suite]
    assert_measured(table_of(suite, *options), heading)


@pytest.mark.slow
@pytest.mark.parametrize("suite", MODEL_SUITES)
def test_a_suite_on_a_model_prints_its_table(suite, bases):
    if suite == "lora":
        peer("trl")
    options, heading = MODEL_SUITES[suite]
    assert_measured(table_of(suite, "--model", bases["qwen2"], *options), heading)


@pytest.mark.slow
def test_scoring_gives_both_programs_the_same_tokens(bases):
    ours, theirs = table_of("scoring", "--model", bases["qwen2"])
    assert ours["Tokens"] == theirs["Tokens"]
    assert float(ours["Loss"]) == pytest.approx(float(theirs["Loss"]), abs=1e-5)


@pytest.mark.slow
def test_a_run_in_the_journal_is_not_made_again(tmp_path):
    journal = tmp_path / "journal.jsonl"
    (row,) = table_of("budget", *ON_THE_STORY, "--against_dir", ROOT, "--journal", journal)
    assert row["% better"] == "0.0 (0.0 to 0.0)"
    assert row["Steps made / planned"] == "1.00 (1.00 to 1.00)"
    assert len(journal.read_text().splitlines()) == 1  # the two checkouts are one


@pytest.mark.slow
def test_a_step_is_timed_in_three_trainers():
    peer("transformers")
    peer("llms_from_scratch")
    rows = table_of("step")
    assert len(rows) == 3
    assert_measured(rows, "Its time / ours")


@pytest.mark.slow
def test_nanochat_is_trained_and_scored():
    checkout = Path(os.environ.get("STEADYGPT_NANOCHAT", ROOT.parent / "nanochat"))
    if not checkout.is_dir():
        pytest.skip("no checkout of nanochat is beside this one, or in STEADYGPT_NANOCHAT")
    options = ("--against_dir", checkout, "--no_search", "--peer_setting", 1, 256, "--tries", 1)
    assert_measured(table_of("nanochat", "--texts", STORY, *options), "Its bits per byte")


@pytest.fixture
def page(tmp_path, story):
    (tmp_path / "page.html").write_text(f"<html><body><p>{story[:2000]}</p></body></html>")
    return tmp_path / "page.html"


@pytest.mark.slow
def test_documents_are_prepared(page):
    assert_measured(table_of("documents", "--texts", page), "Seconds, 10x")


@pytest.mark.slow
def test_a_page_has_the_words_that_w3m_finds(page):
    if not shutil.which("w3m"):
        pytest.skip("w3m is not installed")
    (row,) = table_of("agreement", "--texts", page)
    assert row["Our words that it has"] == "100.0%"
