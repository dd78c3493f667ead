"""`python -m benchmarks`, and its `gpu` suite at a toy size on whatever device there is."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, STORY, peer, posix_only
from tests.skipping import EVERY_ADDON

pytestmark = pytest.mark.skipif(
    not (ROOT / "benchmarks").is_dir(), reason="benchmarks/ was deleted"
)


@pytest.mark.needs_addon(*EVERY_ADDON)
@posix_only
@pytest.mark.slow
def test_it_prints_every_row_and_goes_on_after_one_that_fails():
    peer("transformers")
    command = [sys.executable, "-m", "benchmarks", "gpu", "--toy", "--against", "sleep 0.2"]
    missing = STORY.with_name("no_such_text.txt")
    done = subprocess.run([*command, "--text", missing], cwd=ROOT, capture_output=True, text=True)
    expected = [
        r"speed .* tokens a second",
        r"speed +[\d.]+x a plain loop",
        r"memory +[\d.]+ GB, [\d.]+x",
        r"recipe +modern_124m.yaml (reaches|does not reach) it",
        r"shakespeare +not measured",
        r"resume +trainer.deterministic runs at [\d.]+x",
        r"resume +killed and resumed: the same bits",
        r"trainer +[\d.]+x transformers' Trainer",
        r"default_path .* the losses differ by at most",
        r"against +0.\d s",
    ]
    assert re.search("(?s:.*)".join(f"\n{row}" for row in expected), done.stdout), done
    assert done.returncode == 1 and done.stderr.endswith("Not measured: shakespeare.\n")


def test_the_measuring_process_loads_no_torch():
    """Linux counts a parent's memory in its child's peak, so it would be a floor under each."""
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "benchmarks.suites" in imported
    assert "torch" not in imported
