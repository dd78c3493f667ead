"""Quicker ways to the ids that `tokenizers` gives: for bytes, characters and GPT-2's vocabulary."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.tokens.tokenizer_spec import (
    END_OF_TEXT,
    byte_symbols,
    is_by_character,
    is_plain_byte_level,
    merge_pairs,
)
from steadygpt.errors import UserError

Encoder = Callable[[list[str]], list[NDArray[Any]]]

_GPT2_MERGES_SHA256 = "a57a62dc1129bcacabd1fdaf6bba1ecdb18d0c62b8bf410d55f50ce76a9a278c"
_GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")


def fast_encoder(spec: dict[str, Any], plain: Encoder) -> Encoder:
    """An encoder for the parsed `tokenizer.json`. It is `plain` where nothing quicker is exact."""
    model = spec["model"]
    if [token["content"] for token in spec["added_tokens"]] != [END_OF_TEXT]:
        return plain
    if is_plain_byte_level(spec):
        if not model["merges"] and all(symbol in model["vocab"] for symbol in byte_symbols()):
            table = np.array([model["vocab"][symbol] for symbol in byte_symbols()], np.uint32)
            return lambda texts: [table[np.frombuffer(t.encode(), np.uint8)] for t in texts]
        merges = json.dumps([sorted(model["vocab"].items()), merge_pairs(spec)])
        if hashlib.sha256(merges.encode()).hexdigest() == _GPT2_MERGES_SHA256:
            return _tiktoken_encoder(model["vocab"], plain)
    return character_encoder(model["vocab"]) if is_by_character(spec) else plain


def character_encoder(vocab: dict[str, int]) -> Encoder:
    """Look each character up in a table, and refuse one that the vocabulary lacks."""
    table = np.full(0x110000, -1, np.int32)
    for token, index in vocab.items():
        if len(token) == 1:
            table[ord(token)] = index

    def encode(text: str) -> NDArray[Any]:
        ids = table[np.frombuffer(text.encode("utf-32-le"), np.uint32)]
        if len(ids) and ids.min() < 0:
            raise UserError(
                f"The character {text[int(ids.argmin())]!r} is not in this char tokenizer, which "
                "knows only those of its own corpus. Leave it out, or train with bytes or bpe."
            )
        return ids

    return lambda texts: [encode(text) for text in texts]


def _tiktoken_encoder(vocab: dict[str, int], plain: Encoder) -> Encoder:
    """tiktoken merges by a token's rank, not by pairs. That is the same for GPT-2's vocabulary."""
    import tiktoken

    to_bytes = {ord(symbol): byte for byte, symbol in enumerate(byte_symbols())}
    ranks = {
        token.translate(to_bytes).encode("latin-1"): rank
        for token, rank in vocab.items()
        if token != END_OF_TEXT
    }
    encoding = tiktoken.Encoding(
        "gpt2", pat_str=_GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )

    def encode_one(text: str) -> NDArray[Any]:
        # The two libraries may follow different Unicode versions, and differ on the newest letters.
        if any(unicodedata.category(char) == "Cn" for char in set(_BEYOND_ASCII.findall(text))):
            return plain([text])[0]
        try:
            return encoding.encode_to_numpy(text, disallowed_special=())
        except ValueError:  # its regular expressions give up on a million spaces
            return plain([text])[0]

    def encode(texts: list[str]) -> list[NDArray[Any]]:
        if len(texts) < 4:
            return [encode_one(text) for text in texts]
        size = -(-len(texts) // (4 * (os.cpu_count() or 1)))
        groups = [texts[start : start + size] for start in range(0, len(texts), size)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            encoded = pool.map(lambda group: [encode_one(text) for text in group], groups)
            return [ids for group in encoded for ids in group]

    return encode
