"""A run of 0.3 resumes on its own tokens, though today's code reads its nested records."""

import shutil

import pytest
import torch

from tests.support import ROOT


def tokens_in(checkpoint):
    return torch.load(checkpoint, weights_only=True)["steadygpt"]["data"]["tokens_sha256"]


@pytest.mark.slow
def test_a_run_of_the_third_release_resumes_on_nested_records(steady, tmp_path, own_cache):
    """It read a script of JSON raw, left out replies, and skipped an object of several lines."""
    shutil.copytree(ROOT / "tests/fixtures/v3_nested", tmp_path, dirs_exist_ok=True)
    steady("prepare", "--data.path=exports").refused("more is nested")
    steady("fit", "--ckpt_path=last.ckpt", "--trainer.max_steps=3").ok()
    assert tokens_in("lightning_logs/version_0/checkpoints/last.ckpt") == tokens_in("last.ckpt")
