"""Encoding to GPT-2's ids with tiktoken, which is quicker than `tokenizers`."""

import math
import os
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import tiktoken
from numpy.typing import NDArray

from steadygpt.data.tokens.fast_encoders import Encoder
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT, symbols_to_bytes

# GPT-2's way to split words: "He's 42!" becomes "He", "'s", " 42" and "!".
_GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")
_FEWEST_TEXTS_FOR_THREADS = 4
_GROUPS_PER_CORE = 4  # so that a core that is done early finds more work


def gpt2_encoder(vocab: dict[str, int], plain: Encoder) -> Encoder:
    """Return an encoder that uses tiktoken, or `plain` for a text on which the two could differ.

    `plain` is the encoder of `tokenizers`, which merges by a list of pairs. tiktoken merges by a
    token's rank instead. For GPT-2's vocabulary that is the same.
    """
    ranks = {symbols_to_bytes(token): rank for token, rank in vocab.items() if token != END_OF_TEXT}
    encoding = tiktoken.Encoding(
        "gpt2", pat_str=_GPT2_WORDS, mergeable_ranks=ranks, special_tokens={}
    )

    def encode_one(text: str) -> NDArray[Any]:
        """Encode one text, with tiktoken if that is safe."""
        if _has_unassigned_character(text):
            return plain([text])[0]
        try:
            return encoding.encode_to_numpy(text, disallowed_special=())
        except ValueError:  # tiktoken's regex gives up on extreme text, like a million spaces
            return plain([text])[0]

    def encode_group(texts: list[str]) -> list[NDArray[Any]]:
        return [encode_one(text) for text in texts]

    def encode(texts: list[str]) -> list[NDArray[Any]]:
        """Encode the texts in groups, on all cores."""
        if len(texts) < _FEWEST_TEXTS_FOR_THREADS:
            return encode_group(texts)
        group_count = _GROUPS_PER_CORE * (os.cpu_count() or 1)
        group_size = math.ceil(len(texts) / group_count)
        groups = [texts[start : start + group_size] for start in range(0, len(texts), group_size)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(chain.from_iterable(pool.map(encode_group, groups)))

    return encode


def _has_unassigned_character(text: str) -> bool:
    """Tell whether the text has a character that Python's version of Unicode does not know.

    The two libraries may follow different versions of Unicode, and differ on the newest letters.
    """
    characters = set(_BEYOND_ASCII.findall(text))
    return any(unicodedata.category(character) == "Cn" for character in characters)
