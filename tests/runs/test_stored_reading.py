"""Runs of 0.2.0 keep the tokens that it read, with all that it read wrongly."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["misread", "copies", "tokens"])
def test_a_run_resumes_on_its_own_tokens_with_an_empty_cache(steady, tmp_path, own_cache, name):
    """Each was stopped at step 6 of 12.

    `misread` has a raw table, an unquoted TSV, damaged UTF-8, a licence and an unlike end. `copies`
    trains on its validation text, a `test.txt` and a stripped e-book, and `tokens` on a `test.bin`.
    """
    shutil.copytree(ROOT / "tests/fixtures/v2_reading", tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / name / "run.json").read_text())["data"]
    steady("fit", "--ckpt_path", name).ok()
    weights = torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    released = load_file(f"{name}_at_step_12.safetensors")
    torch.testing.assert_close(dict(weights), released, atol=1e-4, rtol=0)  # processors round apart
    card = json.loads((tmp_path / name / "run.json").read_text())["data"]
    assert (card["reading_version"], card["tokens_sha256"]) == (2, stored["tokens_sha256"])
    anew = steady("prepare", "--config", f"{name}/config.yaml", "--json")
    assert anew.status == 2 or anew.json()["tokens_sha256"] != stored["tokens_sha256"]
