"""An export with code is scanned for keys, and refused on a finding."""

import ast
import re
import socket
import sys
from pathlib import Path

import pytest

from steadygpt.addons.export.key_scan import find_keys
from tests.helpers import ROOT

# Made up, and joined here so that no scanner takes this file for a leak.
RANDOM = "q7Zp2Lx9" + "Vb4Nc8Rt" + "1Ky6Wd3H" + "f5Gm0JsA"
HEX = "9f3c1a7e" + "52b8d046" + "e1c7a93b" + "5f20d8c4"
WITH_A_KEY = [
    'API_KEY = "hunter2"',
    'api_key: str = "hunter2"',
    'key = os.getenv("API_KEY", "hunter2")',
    'key = os.environ.get("DB_PASSWORD") or "hunter2"',
    'os.environ["CLIENT_SECRET"] = "hunter2"',
    'settings = {"user": "nella", "password": "hunter2"}',
    'headers = {"x-api-key": "hunter2"}',
    'def connect(self, password: str = "hunter2"): pass',
    'connect(password="hunter2")',
    'self.secret = b"hunter2"',
    'url = "postgres://nella:hunter2@db.test/runs"',
    f'login("{RANDOM}")',
    f'login("{HEX}")',
    f'login("hf_{"aAbB" * 8}xy")',
    f'client = Client("sk-{"a1b2" * 6}")',
    f'client = Client("sk-ant-api03-{RANDOM}")',
    f'TOKEN = os.getenv("HF_TOKEN", "{HEX[:8]}-{HEX[8:12]}-{HEX[12:16]}-{HEX[20:]}")',
    f'keys = ["{RANDOM}"]',
    f'headers = {{"Authorization": "Bearer {RANDOM}"}}',
    f'url = f"https://host.test/{{path}}?key={RANDOM}&page=1"',
    f'login("ghp_{"a1" * 18}")',
    f'login("AKIA{RANDOM[:16].upper()}")',
    f'def f(): "Log in with {RANDOM} first."',
    'pem = "-----BEGIN RSA ' + 'PRIVATE KEY-----"',
]
WITHOUT = [
    'api_key = os.environ["API_KEY"]',
    'api_key = os.getenv("API_KEY", "")',
    'password = "<your password>"',
    'def f(api_key): "Logs in."',
    'key = "query_key_value"',
    'pad_token = "<|endoftext|>"',
    'alphabet = "abcdefghijklmnopqrstuvwxyz0123456789"',
    'config = AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")',
    'kind = "LayoutLMv2ForSequenceClassification"',
    'scores = torch.einsum("bhqd,bhkd->bhqk", query, key)',
    'version = "12.4.1.3"',
    '"See https://arxiv.org/abs/2104.09864v5 for the task-specific-rotation-rule."',
]


def lines_with_keys(source):
    return [finding.line for finding in find_keys({"mine.py": ast.parse(source).body})]


@pytest.mark.parametrize("line", WITH_A_KEY)
def test_a_key_is_found_in_each_form_and_nothing_is_sent(line, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    assert lines_with_keys(f"import os\n{line}") == [2]


@pytest.mark.parametrize("line", WITHOUT)
def test_ordinary_code_has_no_finding(line):
    assert lines_with_keys(line) == []


def test_our_own_source_and_the_manuals_have_no_finding():
    manual = (ROOT / "docs/extending.md").read_text("utf-8")
    sources = re.findall(r"```python\n(.*?)```", manual, re.S)
    sources += [file.read_text("utf-8") for file in ROOT.glob("src/steadygpt/model/**/*.py")]
    assert len(sources) > 10
    for source in sources:
        assert lines_with_keys(source) == []


NETWORK = f"""import os
from torch import nn

UNUSED_PASSWORD = "hunter2"

class Keyed(nn.Sequential):
    def __init__(self, vocab_size: int, context_length: int):
        super().__init__(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))
        self.revision = os.getenv("STEADYGPT_TEST_REVISION", "{HEX}")
"""


@pytest.mark.slow
def test_the_refusal_gives_the_place_without_the_key_and_its_remedy_works(project, monkeypatch):
    source = project.folder / "keyed.py"
    source.write_text(NETWORK)
    monkeypatch.syspath_prepend(project.folder)
    project.fit("--model.network=keyed.Keyed").ok()
    export = "export", project.run(), "--format=hf", "--output=out", "--network=keyed.Keyed"
    refusal = project.steady(*export).refused("password: keyed.py, line 9.")
    assert HEX[:8] not in refusal.out + refusal.err
    assert not list(Path().glob("out*"))

    comment = refusal.err.strip().rpartition("with: ")[2]
    source.write_text(f"{NETWORK.rstrip()}  {comment}\n")
    del sys.modules["keyed"]
    project.steady(*export).ok()
    del sys.modules["keyed"]
    assert "hunter2" not in Path("out/code_keyed.py").read_text()
