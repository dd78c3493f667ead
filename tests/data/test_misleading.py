"""What would make a loss mislead: the held-out part, a tokenizer that loses text, or the cache."""

import json
import random
import re
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tests.helpers import HINDI, corpus_of, text_of, tokenizer_named

TERMS = "".join(
    f"{n}.{n % 7}. YOU MAY REDISTRIBUTE this Work pursuant to Section {n}, without Warranty.\n"
    for n in range(70)
)


def words_of(story):
    return sorted(set(re.findall("[a-z]+", story)))


UNLIKE = {
    "licence": lambda story: story + TERMS,
    "index": lambda story: story + "".join(f"{w}, {len(w) * 7}\n" for w in words_of(story)[:500]),
    "sorted list": lambda story: "\n".join(words_of(story)),
}


@pytest.mark.parametrize("kind", UNLIKE)
def test_an_unlike_end_is_held_out_only_if_a_cut_is_asked_for(story, kind):
    Path("a.txt").write_text(UNLIKE[kind](story))
    for split, used in (("auto", "interleaved"), ("cut", "cut")):
        card = corpus_of("a.txt", split=split).card
        assert card.sources[0].split == used and "unlike the rest" in card.warnings()[0]


def test_ordinary_texts_get_no_warning(story, verdict):
    Path("a.txt").write_text(story)
    for file in ("a.txt", verdict, verdict.with_name("tinyshakespeare.txt")):
        assert corpus_of(file).card.warnings() == []


@pytest.mark.parametrize("separator", ["\n", " é川"])
def test_interleaving_holds_out_its_share_from_all_through_the_text(separator):
    Path("a.txt").write_text(text := separator.join(f"{n:05}" for n in range(9000)), "utf-8")
    corpus = corpus_of("a.txt", split="interleaved", test_fraction=0.05)
    parts = [text_of(corpus, part) for part in ("train", "val", "test")]
    assert sorted("".join(parts)) == sorted(text)
    assert len(parts[1]) / len(text) == pytest.approx(0.1, abs=0.01)
    assert {number[1] for number in re.findall(r"\d{5}", parts[1])} == set("012345678")


def test_learned_bpe_keeps_combining_marks_inside_words():
    words = random.Random(0).choices(HINDI.replace("।", "").split(), k=3000)
    text = " ".join(words)
    Path("a.txt").write_text(text, "utf-8")
    tokenizer = corpus_of("a.txt", tokenizer="bpe", bpe_vocab_size=4096).tokenizer
    assert len(tokenizer.encode(text)) < 1.01 * len(words)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_million_spaces_become_tokens(gpt2_tokenizer):
    assert gpt2_tokenizer.encode(" " * 1_200_000) == [220] * 1_200_000


@pytest.fixture
def lossy():
    """It knows the small letters, and no capitals or line ends."""
    vocab = {char: n for n, char in enumerate(["[UNK]", *"▁abcdefghijklmnopqrstuvwxyz"])}
    library = tokenizers.Tokenizer(models.BPE(vocab, [], unk_token="[UNK]"))
    library.add_special_tokens(["[UNK]"])
    library.normalizer = normalizers.Replace("\n", "")
    library.pre_tokenizer, library.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    library.save("lossy.json")
    return "--data.tokenizer=lossy.json", "--data.path=a.txt"


def test_lost_text_is_counted_and_left_out_of_bits_per_byte(project, lossy):
    Path("a.txt").write_text("abc defGH\n" * 200)
    assert "loses 30.0%" in project.fit(*lossy).ok().err
    scored = project.steady("evaluate", project.run(), "--text", "a.txt", "--json")
    assert "loses 30.0%" in scored.err and scored.json()["bytes"] == 1400
    record = project.record()
    nats = record["best_val_loss"] * (record["data"]["parts"]["val"]["tokens"] - 1)
    assert record["best_val_bits_per_byte"] == pytest.approx(nats / 0.693147 / 140, rel=1e-4)


@pytest.mark.parametrize("option", ["lstrip", "rstrip"])
def test_spaces_that_an_added_token_swallows_are_left_out_of_bits_per_byte(project, option):
    library = tokenizers.Tokenizer.from_str(tokenizer_named("bytes").definition)
    library.add_tokens([tokenizers.AddedToken("rye", **{option: True})])
    library.save("stripping.json")
    Path("a.txt").write_text("a  rye  b." * 200)  # either option takes two bytes of the ten
    fitted = project.fit("--data.tokenizer=stripping.json", "--data.path=a.txt").ok()
    record = project.record()
    nats = record["best_val_loss"] * (record["data"]["parts"]["val"]["tokens"] - 1)
    scored_bytes = 160 - 1  # the first token is not scored
    expected = nats / 0.693147 / scored_bytes
    assert record["best_val_bits_per_byte"] == pytest.approx(expected, rel=1e-4)
    assert "loses 20.0%" in fitted.err


def test_a_tokenizer_that_keeps_nothing_is_refused(project, lossy):
    Path("a.txt").write_text(HINDI * 9, "utf-8")
    project.fit(*lossy).refused("Next to nothing", "bpe")


def test_any_changed_digit_of_a_manifest_rebuilds_the_entry(own_cache, story):
    Path("a.txt").write_text(story[:999])
    card, file = corpus_of("a.txt").card, corpus_of("a.txt").folder / "manifest.json"
    for number in range(0, len(re.findall(r"\d", file.read_text())), 9):
        text = file.read_text()
        digits = [match.start() for match in re.finditer(r"\d", text)]
        at = digits[number % len(digits)]  # each new checksum has another number of them
        file.write_text(text[:at] + str((int(text[at]) + 1) % 10) + text[at + 1 :])
        assert corpus_of("a.txt").card == card
    assert json.loads(file.read_text())["checksum"]
