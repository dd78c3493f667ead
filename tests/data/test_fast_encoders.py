"""fastokens gives the ids of `tokenizers`, for each kind of tokenizer that is left to it."""

import json
import random
from unittest import mock

import numpy as np
import pytest
import tokenizers

from steadygpt.data.tokens import fast_encoders, vocabularies
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import byte_symbols

SPACES = [
    *" \t\n\r\v\f\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff",
    "   ",
    "\r\n",
]
CONTRACTIONS = ["'", "'s", "'S", "'t", "'re", "'ve", "'m", "'ll", "'LL", "'d", "’s", "'l"]
DIGITS = ["7", "42", "2024", "3.14", "²", "½", "٣", "५", "Ⅷ", "𝟘"]
SCRIPTS = ["the", " the", " River", "řeka", " река", "ποτάμι", "نهر", "נהר", "川の", "강", "ǅ"]
MARKS = ["e\u0301", "\u0301", "नदी", " ஆறு", "แม่น้ำ", "❤\ufe0f", "👩\u200d🔬"]
# Letters, digits and marks of Unicode 15, 16 and 17, and code points that have no character.
RECENT = [*"\U00011f04\U0001e4f0\u1c89\U00010d40\u0897\u088f\U00011de0\u1acf\u0378\U0010ffff"]
SYMBOLS = [".", '!"', "--", "_", "\0", "\x7f", "\ufffd", "<|endoftext|>", "<|endoftext", "|>"]
PIECES = SPACES + CONTRACTIONS + DIGITS + SCRIPTS + MARKS + RECENT + SYMBOLS
KINDS = ["learned", "with marks"]


def mixed_texts(seed):
    chance = random.Random(seed)
    return ["".join(chance.choices(PIECES, k=chance.randrange(80))) for _ in range(500)]


@pytest.fixture(scope="module")
def definitions(story):
    """Both kinds that `bpe` learns, with merges between the odd pieces."""
    mixed = mixed_texts(seed=0)
    with mock.patch.object(vocabularies, "_has_combining_marks", side_effect=[False, True]):
        learned = [vocabularies.learn_bpe([story, *mixed], 1, 2000, seed=0) for _ in KINDS]
    return {kind: tokenizer.definition for kind, tokenizer in zip(KINDS, learned, strict=True)}


def assert_same_ids(definition, texts):
    library = tokenizers.Tokenizer.from_str(definition)
    library.no_truncation()
    library.no_padding()
    expected = library.encode_batch_fast(texts, add_special_tokens=False)
    with (
        mock.patch.object(fast_encoders, "FEWEST_CHARS_FOR_FASTOKENS", 0),
        mock.patch.object(Tokenizer, "_encode_with_library", side_effect=AssertionError),
    ):
        encoded = Tokenizer(definition).encode_batch(texts)
    for text, ids, encoding in zip(texts, encoded, expected, strict=True):
        assert ids.tolist() == encoding.ids, ascii(text[:200])


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_text_has_the_librarys_ids(definitions, story, kind):
    texts = mixed_texts(seed=1)
    assert_same_ids(definitions[kind], [story, "", *texts, "".join(texts)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_contraction_with_a_long_s_has_the_librarys_ids(definitions, kind):
    text = "it'ſthe'ſřeka" * fast_encoders.FEWEST_CHARS_FOR_FASTOKENS
    text = text[: fast_encoders.FEWEST_CHARS_FOR_FASTOKENS]
    spec = json.loads(definitions[kind])
    merge = [byte_symbols()["ſ".encode()[-1]], "t"]  # only if "the" is in the same word
    spec["model"]["vocab"]["".join(merge)] = len(spec["model"]["vocab"])
    spec["model"]["merges"].insert(0, merge)
    library = tokenizers.Tokenizer.from_str(json.dumps(spec))
    assert Tokenizer(json.dumps(spec)).encode(text) == library.encode(text).ids


def test_gpt2_has_the_librarys_ids(gpt2_tokenizer, story):
    assert_same_ids(gpt2_tokenizer.definition, [story, *mixed_texts(seed=2)])


@pytest.mark.parametrize("kind", KINDS)
def test_very_long_words_have_the_librarys_ids(definitions, kind):
    letters = "".join(random.Random(0).choices("aehnt", k=20_000))
    runs = [unit * 20_001 + "x" for unit in (" ", "\n", "e", "7", "-", "川", "\u0301")]
    assert_same_ids(definitions[kind], [letters, *runs])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_each_character_is_a_letter_digit_or_space_to_both(definitions, kind, step):
    # "a", "1" and "!" merge with any next byte, so the ids show whether their word goes on.
    merges = [[first, symbol] for first in "a1!" for symbol in byte_symbols()]
    tokens = ["<|endoftext|>", *byte_symbols(), *map("".join, merges)]
    spec = json.loads(definitions[kind])
    spec["model"] |= {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    code_points = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)][::step]
    texts = [f"a{character}\n1{character}\nx!{character}" for character in map(chr, code_points)]
    assert_same_ids(json.dumps(spec), texts)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_merges_and_ids_may_be_in_any_order(definitions, story, seed, ignore_merges):
    chance = random.Random(seed)
    spec = json.loads(definitions["learned"])
    model = spec["model"]
    tokens = [token for token in model["vocab"] if token != "<|endoftext|>"]
    chance.shuffle(tokens)
    chance.shuffle(model["merges"])
    model["vocab"] |= {token: i for i, token in enumerate(tokens, start=1)}
    model["ignore_merges"] = ignore_merges
    assert_same_ids(json.dumps(spec), [story])


def test_a_files_truncation_padding_and_bos_are_not_applied(definitions, story):
    library = tokenizers.Tokenizer.from_str(definitions["learned"])
    library.enable_truncation(8)
    library.enable_padding(length=16)
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    assert_same_ids(library.to_str(), [story, "the"])


def test_a_long_text_changes_encoders_without_a_seam(definitions, story):
    text = story * (1 + 3 * fast_encoders.FEWEST_CHARS_FOR_FASTOKENS // len(story))
    blocks = [
        ids for ids, _ in encode_stream(Tokenizer(definitions["learned"]), iter([text, None]))
    ]
    library = tokenizers.Tokenizer.from_str(definitions["learned"])
    assert np.concatenate(blocks).tolist() == library.encode(text).ids
