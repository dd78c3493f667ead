"""Tokens that were added to a tokenizer keep their text, and their ids in other programs."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken

from steadygpt import load
from steadygpt.data.tokens.tokenizer import StreamDecoder, Tokenizer
from tests.addons.export.test_llama_cpp import llama
from tests.helpers import peer, tokenizer_named

WORDS = ["Brötchen", "crème fraîche", "Łódź", "½(x)", "川é", "[OVEN]", "rye"]
TEXT = "The dryer held one Brötchen, crème fraîche from Łódź, ½(x) of 川é, and rye in the [OVEN]. ö"


def definition_with(tokens):
    library = tokenizers.Tokenizer.from_str(tokenizer_named("bytes").definition)
    library.add_tokens(tokens)
    return library.to_str()


def train_with(project, tokens):
    Path("tokenizer.json").write_text(definition_with(tokens), "utf-8")
    project.fit("--data.tokenizer=tokenizer.json", "--trainer.max_steps=4").ok()


def test_an_added_token_has_its_own_text_and_bytes():
    definition = definition_with(WORDS)
    tokenizer = Tokenizer(definition)
    assert tokenizer.definition == definition  # by which stored runs know their tokens
    ids = tokenizer.encode(TEXT)
    assert ids == tokenizers.Tokenizer.from_str(definition).encode(TEXT).ids
    assert tokenizer.decode(ids) == TEXT
    assert "".join(map(StreamDecoder(tokenizer, []).push, ids)) == TEXT
    assert tokenizer.to_bytes(np.array(ids)) == TEXT.encode()
    assert tokenizer.token_bytes[ids].sum() == len(TEXT.encode())
    assert tokenizer.token_texts[-len(WORDS) :] == WORDS


@pytest.mark.slow
def test_exports_read_and_write_added_tokens_as_we_do(project):
    train_with(project, WORDS)
    ids = load(project.run()).tokenizer.encode(TEXT)
    project.steady("export", project.run(), "--format=hf", "--output=out").ok()
    theirs = peer("transformers").AutoTokenizer.from_pretrained("out")
    assert theirs.encode(TEXT) == ids
    assert theirs.decode(ids) == TEXT
    again = load("out").tokenizer
    assert again.decode(ids) == TEXT
    assert again.to_bytes(np.array(ids)) == TEXT.encode()

    project.steady("export", "out", "--format=gguf", "--output=a.gguf").ok()
    Path("a.txt").write_text(TEXT, "utf-8")
    assert json.loads(llama("llama-tokenize", "-m", "a.gguf", "-f", "a.txt", "--ids")) == ids
    assert "'Brötchen'" in llama("llama-tokenize", "-m", "a.gguf", "-f", "a.txt")


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([AddedToken("rye", single_word=True)], "'rye' has single_word"),
        ([AddedToken("[OVEN]", lstrip=True, rstrip=True)], "'[OVEN]' has lstrip and rstrip"),
        ([AddedToken("<mask>", lstrip=True, special=True)], "'<mask>' has lstrip"),
        (["cold rye", "rye loaves"], "can overlap"),
    ],
)
def test_gguf_refuses_what_llama_cpp_would_read_as_other_ids(project, tokens, cause):
    train_with(project, tokens)
    export = "export", project.run(), "--output=out"
    project.steady(*export, "--format=gguf").refused(cause, "--format hf")
    project.steady(*export, "--format=hf").ok()
