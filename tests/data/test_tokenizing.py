import json
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from steadygpt import UserError
from steadygpt.data.tokens import streaming, vocabularies
from steadygpt.data.tokens.tokenizer import StreamDecoder, Tokenizer
from tests.helpers import corpus_of, text_of, tokenizer_named

WORDS = [
    "the",
    " the",
    " river",
    "'s",
    "'ll",
    " ",
    "   ",
    "\n",
    "\n\n",
    ".",
    '!"',
    "42",
    "é",
    "川",
    "🙂",
]
texts = st.lists(st.sampled_from(WORDS), max_size=300).map("".join)


def library_ids(tokenizer, text):
    library = tokenizers.Tokenizer.from_str(tokenizer.definition)
    return library.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def kinds(story):
    sample = [story[:9000], "".join(WORDS) * 3]
    # As Llama 2 has it: a space is put before the text, and nothing splits it into words.
    prefixing = tokenizers.Tokenizer(models.BPE())
    prefixing.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    prefixing.decoder = decoders.Metaspace()
    prefixing.train_from_iterator(sample, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    return {
        "bytes": tokenizer_named("bytes"),
        "char": vocabularies.character_tokenizer(sample),
        "bpe": vocabularies.learn_bpe(sample, 9000, 500, seed=0),
        "prefixing": Tokenizer(prefixing.to_str()),
    }


def streamed(tokenizer, pieces, chunk=16):
    with mock.patch.multiple(streaming, CHUNK_CHARS=chunk, BATCH_CHARS=600):
        return np.concatenate([ids for ids, _ in streaming.encode_stream(tokenizer, iter(pieces))])


@pytest.mark.parametrize("kind", ["bytes", "char", "bpe", "prefixing"])
@given(text=texts, piece=st.integers(1, 200))
def test_chunked_encoding_equals_the_librarys_whole_encoding(kinds, kind, text, piece):
    pieces = [text[start : start + piece] for start in range(0, len(text), piece)]
    assert streamed(kinds[kind], [*pieces, None]).tolist() == library_ids(kinds[kind], text)


@pytest.mark.parametrize("kind", ["bpe", "prefixing"])
@pytest.mark.parametrize("unit", ["the", " ", "e", "川é"])
def test_one_enormous_word_is_cut_too(kinds, kind, unit):
    pieces = [unit * 101] * 40
    with mock.patch.multiple(streaming, CHUNK_CHARS=16, BATCH_CHARS=600):
        blocks = [ids for ids, _ in streaming.encode_stream(kinds[kind], iter([*pieces, None]))]
    assert len(blocks) > 3
    assert np.concatenate(blocks).tolist() == library_ids(kinds[kind], "".join(pieces))


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
@given(text=st.text() | texts)
def test_decoding_undoes_encoding(kinds, kind, text):
    text += "<|endoftext|>" + text
    assert kinds[kind].decode(kinds[kind].encode(text)) == text


@pytest.mark.parametrize("kind", ["bytes", "char", "bpe", "prefixing"])
@given(text=texts)
def test_streamed_decoding_gives_whole_characters(kinds, kind, text):
    tokenizer = kinds[kind]
    prompt, ids = tokenizer.encode("the"), tokenizer.encode(text)
    decoder = StreamDecoder(tokenizer, after=prompt)
    pieces = [*map(decoder.push, ids), decoder.finish()]
    assert "the" + "".join(pieces) == tokenizer.decode(prompt + ids)
    assert not any("\ufffd" in piece for piece in pieces)


@pytest.mark.parametrize("kind", ["bytes", "char", "bpe"])
def test_a_tokenizer_that_has_encoded_can_be_sent_to_a_spawned_process(kinds, kind):
    text = "the river " * 20_000
    ids = kinds[kind].encode(text)
    assert pickle.loads(pickle.dumps(kinds[kind])).encode(text) == ids


def test_bpe_learns_nothing_from_the_validation_part(story):
    Path("a.txt").write_text(story[:9000] + "qzqz" * 250)
    corpus = corpus_of("a.txt", tokenizer="bpe", split="cut")
    assert len(corpus.tokens("val")) == 1000
    assert corpus.tokenizer.vocab_size == 300


def test_bpe_learns_from_a_bounded_seeded_sample(story, monkeypatch):
    monkeypatch.setattr(vocabularies, "BPE_SAMPLE_BYTES", 16_000)
    a, b, c = (vocabularies.learn_bpe([story], len(story), 400, seed) for seed in (1, 1, 2))
    assert a.definition == b.definition != c.definition


@pytest.mark.parametrize(("vocab_size", "mebibytes"), [(300, 2), (8192, 4), (50_000, 16)])
def test_a_larger_vocabulary_learns_from_a_larger_sample(vocab_size, mebibytes):
    assert vocabularies.bpe_sample_bytes(vocab_size) == mebibytes * 2**20


def test_ids_above_65535_survive():
    vocab = {f"w{i}": i for i in range(70_000)}
    library = tokenizers.Tokenizer(models.WordLevel(vocab, "w0"))
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    library.save("tokenizer.json")
    Path("a.txt").write_text("w69999 w65536 w3 " * 20)
    assert corpus_of("a.txt", tokenizer="tokenizer.json").tokens("train")[:3].tolist() == [
        69999,
        65536,
        3,
    ]


def test_a_character_outside_the_alphabet_is_named(kinds):
    with pytest.raises(UserError, match="'ж' is not in this char tokenizer"):
        kinds["char"].encode("the ж")


def test_char_covers_characters_that_only_validation_has():
    Path("a.txt").write_text("ab" * 50 + "ж", encoding="utf-8")
    assert text_of(corpus_of("a.txt", tokenizer="char"), "val").endswith("ж")


@pytest.mark.needs_addon("pretrained")
def test_offline_the_offline_choices_are_named():
    from steadygpt.addons.pretrained import hub

    with (
        mock.patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError),
        pytest.raises(UserError, match=r"offline.*bytes, char, bpe"),
    ):
        tokenizer_named("someone/some-model")
    with pytest.raises(UserError, match="neither a path here nor a hub name"):
        hub.fetch("not a/valid/name", "tokenizer.json", "")


def test_a_file_that_is_no_tokenizer_is_refused():
    Path("a.json").write_text(json.dumps({"a": 1}))
    with pytest.raises(UserError, match=r"is not a tokenizer\.json"):
        tokenizer_named("a.json")
