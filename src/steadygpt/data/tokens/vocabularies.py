"""Making a tokenizer: from bytes, from a corpus's characters, by learning BPE, or from a file."""

import math
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from steadygpt.addons.pretrained.hub import Repository
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_files import configured, read_settings
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT, WORDS_WITH_MARKS, byte_symbols
from steadygpt.errors import UserError

LEARNED = ("char", "bpe")
MIN_BPE_VOCAB = 257  # every byte, and end-of-text
BPE_SAMPLE_BYTES = 16 * 2**20
FEWEST_MARKS = 0.001  # the share of a text's characters from which combining marks count
PIECE_OF_WORD, MOST_IN_ENORMOUS_WORDS = 32, 1 << 21  # characters
_ENORMOUS_WORD = re.compile(r"\b(\w{256,})")
_SAMPLE_PIECE_CHARS = 1 << 13
_OFFLINE_CHOICES = "These work offline: bytes, char, bpe, or the path of a tokenizer.json."


def named_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a `tokenizer.json`, a folder with one, or a hub name."""
    if name == "bytes":
        vocab = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
        return Tokenizer(_byte_level(models.BPE(vocab, [])).to_str())
    path, files = Path(name).expanduser(), Repository(name, _OFFLINE_CHOICES)
    is_one_file = not path.is_dir() and (path.exists() or path.suffix == ".json")
    is_old_form = (path / "merges.txt").is_file() and not (path / "tokenizer.json").exists()
    if path.is_dir():
        path /= "merges.txt" if is_old_form else "tokenizer.json"
    elif not is_one_file:
        path = files.file("tokenizer.json")
    if not path.is_file():
        raise UserError(f"There is no tokenizer at {path}. {_OFFLINE_CHOICES}")
    settings = {} if is_one_file else read_settings(files, must_know=False)
    try:
        if is_old_form:  # GPT-2's
            model = models.BPE.from_file(str(path.with_name("vocab.json")), str(path))
            definition = _byte_level(model).to_str()
            settings = {"unk_token": END_OF_TEXT} | settings
        else:
            definition = path.read_bytes().decode("utf-8-sig")
        return Tokenizer(configured(definition, settings))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer.json ({error}). {_OFFLINE_CHOICES}") from None


def character_tokenizer(texts: Iterable[str]) -> Tokenizer:
    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(text)
    library = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(alphabet))}, []))
    library.decoder = decoders.Fuse()
    return Tokenizer(library.to_str())


def learn_bpe(texts: Iterable[str], total_bytes: int, vocab_size: int, seed: int) -> Tokenizer:
    """Learn from a seeded sample of about `BPE_SAMPLE_BYTES`, spread over all of `texts`."""
    library = _byte_level(models.BPE())
    sample = list(_sample(texts, BPE_SAMPLE_BYTES / total_bytes, seed))
    if _has_marks(sample):
        words = pre_tokenizers.Split(tokenizers.Regex(WORDS_WITH_MARKS), "isolated")
        by_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.pre_tokenizer = pre_tokenizers.Sequence([words, by_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=byte_symbols(),
        show_progress=False,
    )
    library.train_from_iterator(_with_short_words(sample), trainer)
    return Tokenizer(library.to_str())


def _has_marks(sample: list[str]) -> bool:
    """As Hindi, Thai and Tamil write their vowels. An emoji's selector does not count."""
    counts = Counter(chain.from_iterable(text for text in sample if not text.isascii()))
    marks = sum(n for c, n in counts.items() if unicodedata.category(c)[0] == "M" and c != "\ufe0f")
    return marks > FEWEST_MARKS * sum(map(len, sample))


def _with_short_words(sample: list[str]) -> Iterator[str]:
    """Each merge goes through every word that holds its pair, which in DNA is the whole text.

    So enormous words are cut up, and only so many of their pieces are kept.
    """
    chars = sum(len(word) for text in sample for word in _ENORMOUS_WORD.findall(text))
    step = PIECE_OF_WORD * math.ceil(max(1, chars) / MOST_IN_ENORMOUS_WORDS)
    for text in sample:
        for number, part in enumerate(_ENORMOUS_WORD.split(text)):
            if number % 2:
                yield from (part[n : n + PIECE_OF_WORD] for n in range(0, len(part), step))
            else:
                yield part


def _sample(texts: Iterable[str], share: float, seed: int) -> Iterator[str]:
    chance = random.Random(seed)
    for text in texts:
        for start in range(0, len(text), _SAMPLE_PIECE_CHARS):
            if chance.random() < share:
                yield text[start : start + _SAMPLE_PIECE_CHARS]


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    library = tokenizers.Tokenizer(model)
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    return library
