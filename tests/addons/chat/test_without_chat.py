"""Plain text needs nothing of this add-on, and without it chats are refused by its name."""

import json
from pathlib import Path

import pytest

from tests.helpers import STORY
from tests.support.deleting import python_without

QUESTIONS = [{"prompt": f"What follows {n}?", "completion": f"It is {n + 1}."} for n in range(30)]
MESSAGES = [
    {"role": "user", "content": "What is a ferry?"},
    {"role": "assistant", "content": "A boat."},
]
FILES = {
    "prompts.jsonl": "\n".join(map(json.dumps, QUESTIONS)),
    "messages.json": json.dumps([{"messages": MESSAGES}] * 30),
    "beside_text.jsonl": "\n".join(json.dumps(row | {"text": "A note."}) for row in QUESTIONS),
    "late.jsonl": '{"text": "A plain row."}\n' * 200 + json.dumps(QUESTIONS[0]),
    "table.txt": "Arithmetic\nquestion,answer\n" + "What follows 1?,It is 2.\n" * 30,
}
PREPARE = """
import sys
from steadygpt import TextDataModule
from steadygpt.errors import UserError

for path in sys.argv[1:]:
    try:
        corpus = TextDataModule(path, tokenizer="bytes", ignore_fields=["split"]).corpus
        print(corpus.folder.name, corpus.from_cache)
    except UserError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def without_chat(tmp_path_factory):
    return python_without(["chat"], tmp_path_factory.mktemp("without_chat"))


@pytest.mark.slow
def test_plain_text_loads_no_reader_of_rows_and_nothing_of_chats(tmp_path, own_cache):
    Path("prose.txt").write_text("The user asked a question about the text.\n" + STORY.read_text())
    python = python_without([], tmp_path / "source")
    loaded = python("-c", f"{PREPARE}print(*sys.modules)", "prose.txt").stdout.split()
    assert "steadygpt.data.preparing" in loaded
    assert not [name for name in loaded if name.startswith("steadygpt.addons.chat.")]
    assert not {"steadygpt.data.reading.tables", "steadygpt.data.reading.records"} & {*loaded}


@pytest.mark.slow
def test_without_it_chats_are_refused_and_plain_text_keeps_its_cache(
    steady, without_chat, own_cache
):
    for name, text in FILES.items():
        Path(name).write_text(text)
    rows = [{"text": f"Row number {n}.", "split": f"by {n} lanes"} for n in range(30)]
    Path("plain.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("cached.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS[1:])))
    prepare = "prepare", "--data.tokenizer=bytes", "--data.ignore_fields+=split", "--json"
    entry = Path(steady(*prepare, "--data.path", STORY).json()["cache"]).name
    steady(*prepare, "--data.path=cached.jsonl").ok()

    said = without_chat("-c", PREPARE, STORY, "plain.jsonl", "cached.jsonl", *FILES)
    story, plain, *refusals = said.stdout.splitlines()
    assert story == f"{entry} True" and plain.endswith(" False")
    assert len(refusals) == 1 + len(FILES)
    assert all("needs the add-on chat" in refusal for refusal in refusals), refusals


@pytest.mark.slow
def test_without_it_a_model_generates_and_does_not_chat(without_chat, unbroken):
    script = (
        "import sys, steadygpt; model = steadygpt.load(sys.argv[1]); "
        "model.generate('The', 2); print('generated'); model.chat('hello')"
    )
    said = without_chat("-c", script, unbroken.run())
    assert "generated" in said.stdout
    assert "LanguageModel.chat needs the add-on chat" in said.stderr
