"""Learning a tokenizer from a corpus: its characters, or a BPE."""

import math
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT, WORDS_WITH_MARKS, byte_symbols

LEARNED = ("char", "bpe")  # the tokenizers that are made from the text itself

MIN_BPE_VOCAB = 257  # every byte, and end-of-text
# The sample that a BPE is learned from grows with the vocabulary. For 8,192 tokens, four times as
# much takes four times as long, and makes the tokens of prose or code only 0.1 to 0.3% longer.
_SAMPLE_BYTES_PER_TOKEN = 512
_LEAST_SAMPLE_BYTES = 2 * 2**20
BPE_SAMPLE_BYTES = 16 * 2**20  # at most
_SAMPLE_PIECE_CHARS = 1024  # many short pieces have more varied words than a few long ones
_WHOLE_TEXT_PIECE_CHARS = 8192  # where no sample is drawn, longer pieces cut fewer words
_LEAST_SHARE_OF_MARKS = 0.001  # of a text's characters, from which combining marks count
_EMOJI_SELECTOR = "\ufe0f"

_ENORMOUS_WORD = re.compile(r"\b(\w{256,})")  # like a line of DNA
_WORD_PIECE_CHARS = 32  # an enormous word is cut into pieces of this length
_MOST_CHARS_OF_ENORMOUS_WORDS = 1 << 21  # in the whole sample


def byte_level_tokenizer(model: models.BPE) -> tokenizers.Tokenizer:
    """Wrap a BPE model as GPT-2 does: it splits text into words, and works on their bytes."""
    library = tokenizers.Tokenizer(model)
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    return library


def character_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """Make a tokenizer with one token for each character that occurs in the texts."""
    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(text)
    vocab = {character: token for token, character in enumerate(sorted(alphabet))}
    library = tokenizers.Tokenizer(models.BPE(vocab, merges=[]))  # no merges: a plain lookup
    library.decoder = decoders.Fuse()  # joins the tokens with no spaces between them
    return Tokenizer(library.to_str())


def learn_bpe(texts: Iterable[str], total_bytes: int, vocab_size: int, seed: int) -> Tokenizer:
    """Learn a byte-level BPE from a seeded sample of the texts, or from all of a short text.

    `total_bytes` is the size of all the texts, from which the share to sample follows.
    """
    library = byte_level_tokenizer(models.BPE())
    sample = list(_sample(texts, bpe_sample_bytes(vocab_size) / total_bytes, seed))
    if _has_combining_marks(sample):  # GPT-2's way to split words would cut at each of them
        words = pre_tokenizers.Split(tokenizers.Regex(WORDS_WITH_MARKS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=byte_symbols(),
        show_progress=False,
    )
    library.train_from_iterator(_with_enormous_words_cut(sample), trainer)
    return Tokenizer(library.to_str())


def bpe_sample_bytes(vocab_size: int) -> int:
    """Return how much text a BPE of this size is learned from, if there is as much."""
    wanted_bytes = max(_SAMPLE_BYTES_PER_TOKEN * vocab_size, _LEAST_SAMPLE_BYTES)
    return min(wanted_bytes, BPE_SAMPLE_BYTES)


def _sample(texts: Iterable[str], share: float, seed: int) -> Iterator[str]:
    """Yield pieces from all over the texts, each with the probability `share`."""
    generator = random.Random(seed)
    piece_chars = _SAMPLE_PIECE_CHARS if share < 1 else _WHOLE_TEXT_PIECE_CHARS
    for text in texts:
        for start in range(0, len(text), piece_chars):
            if generator.random() < share:
                yield text[start : start + piece_chars]


def _has_combining_marks(sample: list[str]) -> bool:
    """Tell whether the text has many combining marks, as Hindi, Thai and Tamil write vowels."""
    counts = Counter(chain.from_iterable(text for text in sample if not text.isascii()))
    # Unicode's category M is the marks. The invisible selector in many emoji is one, but no vowel.
    mark_count = sum(
        count
        for character, count in counts.items()
        if unicodedata.category(character).startswith("M") and character != _EMOJI_SELECTOR
    )
    return mark_count > _LEAST_SHARE_OF_MARKS * sum(map(len, sample))


def _with_enormous_words_cut(sample: list[str]) -> Iterator[str]:
    """Yield the sample with each enormous word cut into short pieces, so that learning is quick.

    For each merge, the BPE trainer scans every word that has the pair, and a DNA file is all one
    word. Only evenly spaced pieces are kept, about `_MOST_CHARS_OF_ENORMOUS_WORDS` in all.
    """
    enormous_chars = 0
    for text in sample:
        enormous_chars += sum(map(len, _ENORMOUS_WORD.findall(text)))
    keep_one_in = math.ceil(max(1, enormous_chars) / _MOST_CHARS_OF_ENORMOUS_WORDS)
    for text in sample:
        # `split` alternates between ordinary text and an enormous word.
        for index, part in enumerate(_ENORMOUS_WORD.split(text)):
            if index % 2 == 0:
                yield part
                continue
            for start in range(0, len(part), keep_one_in * _WORD_PIECE_CHARS):
                yield part[start : start + _WORD_PIECE_CHARS]
