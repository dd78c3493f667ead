import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from steadygpt import LanguageModel, load
from steadygpt.data.tokens import streaming
from tests.helpers import corpus_of, random_network, text_of, tokenizer_named


@given(length=st.integers(2, 150), stride=st.integers(1, 12))
def test_each_token_is_scored_once_behind_the_most_context_that_the_stride_allows(
    story, length, stride
):
    network, text = random_network(vocab_size=257, n_layers=1), story[:length]
    with mock.patch.multiple(streaming, CHUNK_CHARS=8, BATCH_CHARS=20, MARGIN=4):
        score = LanguageModel(network, tokenizer_named("bytes"), 12, 10).score(text, stride=stride)
    ids, losses = torch.tensor(list(text.encode())), []
    for target in range(1, length):
        start = max(0, math.ceil((target - 12) / stride) * stride)
        losses.append(F.cross_entropy(network(ids[None, start:target])[0, -1], ids[target]).item())
    assert (score.tokens, score.bytes) == (length - 1, length - 1)
    assert score.loss == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert score.bits_per_byte == pytest.approx(score.loss / math.log(2))


def test_evaluate_agrees_with_the_runs_own_validation(project):
    project.fit("--data.tokenizer", "bpe", "--data.bpe_vocab_size", 300).ok()
    Path("held_out.txt").write_text(text_of(corpus_of(project.text), "val"))
    scores = project.steady("evaluate", project.run(), "--text", "held_out.txt", "--json").json()
    assert scores["loss"] == pytest.approx(project.record()["best_val_loss"], rel=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(
        project.record()["best_val_bits_per_byte"], rel=1e-5
    )
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


def test_several_models_make_one_table(steady, unbroken):
    models = unbroken.top_k()
    heading, *rows = steady("evaluate", *models, "--text", unbroken.text).ok().out.splitlines()
    assert heading.split() == ["model", "loss", "perplexity", "bits/byte", "tokens"]
    for model, row in zip(models, rows, strict=True):
        assert row.split()[:2] == [
            str(model),
            f"{load(model).score(unbroken.text.read_text()).loss:.4f}",
        ]


def test_mistakes_are_refused(steady, unbroken):
    Path("one.txt").write_text("a")
    steady("evaluate", unbroken.run(), "--text", "one.txt").refused("1 token(s)")
    steady("evaluate", unbroken.run(), "--text", "two.txt").refused("two.txt")
    steady("evaluate", unbroken.run(), "--text", "one.txt", "--stride", 17).refused(
        "is 17", "16 tokens"
    )
    steady("evaluate", unbroken.run()).refused("text")
