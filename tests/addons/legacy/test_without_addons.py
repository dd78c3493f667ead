"""An earlier release's run needs this add-on, and the add-on chat only if it has chats."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import ROOT
from tests.support.deleting import python_without

pytestmark = pytest.mark.slow

STEADYGPT = "-m", "steadygpt"


@pytest.fixture(scope="module")
def without_chat(tmp_path_factory):
    return python_without(["chat"], tmp_path_factory.mktemp("without_chat"))


@pytest.mark.parametrize(
    ("release", "name"),
    [("v1_reading", "table"), ("v2_reading", "misread"), ("v3_reading", "folder")],
)
def test_without_chat_a_run_on_plain_text_finds_its_cached_tokens(
    steady, without_chat, tmp_path, own_cache, release, name
):
    shutil.copytree(ROOT / "tests/fixtures" / release, tmp_path, dirs_exist_ok=True)
    prepare = "prepare", "--ckpt_path", name, "--json"
    said = without_chat(*STEADYGPT, *prepare)
    assert said.returncode == 0, said.stderr
    with_chat = steady(*prepare).json()
    assert with_chat["from_cache"] and with_chat["cache"] == json.loads(said.stdout)["cache"]


def test_without_chat_only_a_run_on_chats_does_not_resume(without_chat, tmp_path, own_cache):
    shutil.copytree(ROOT / "tests/fixtures/v3_reading", tmp_path, dirs_exist_ok=True)
    said = without_chat(*STEADYGPT, "fit", "--ckpt_path=folder")
    assert said.returncode == 0, said.stderr
    weights = torch.load("folder/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    released = load_file("folder_at_step_12.safetensors")
    torch.testing.assert_close(dict(weights), released, atol=1e-4, rtol=0)
    said = without_chat(*STEADYGPT, "fit", "--ckpt_path=chats")
    assert said.returncode == 2 and "needs the add-on chat" in said.stderr


def test_without_it_a_run_that_was_saved_anew_is_not_read_by_todays_rules(
    steady, tmp_path, own_cache
):
    shutil.copytree(ROOT / "tests/fixtures/v3_reading", tmp_path, dirs_exist_ok=True)
    steady("fit", "--ckpt_path=folder", "--trainer.max_steps=8").ok()  # now in today's format
    python = python_without(["legacy"], tmp_path / "source")
    said = python(*STEADYGPT, "fit", "--ckpt_path=folder", "--trainer.max_steps=12")
    assert said.returncode == 2 and "needs the add-on legacy" in said.stderr
