"""Quicker ways to the ids that `tokenizers` gives: for bytes, characters and GPT-2's vocabulary."""

import hashlib
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.tokens.tokenizer_spec import (
    END_OF_TEXT,
    Spec,
    byte_symbols,
    is_by_character,
    is_plain_byte_level,
    merge_pairs,
)
from steadygpt.errors import UserError

Encoder = Callable[[list[str]], list[NDArray[Any]]]  # from texts to the ids of each

_GPT2_VOCABULARY_SHA256 = "a57a62dc1129bcacabd1fdaf6bba1ecdb18d0c62b8bf410d55f50ce76a9a278c"
_UNKNOWN = -1  # in the table of characters


def fast_encoder(spec: Spec, plain: Encoder) -> Encoder:
    """Return the quickest encoder that gives the same ids as `plain`, that of `tokenizers`."""
    vocab = spec["model"].get("vocab")
    # The quick encoders cannot match added tokens. End-of-text alone is no obstacle, since the
    # caller has already cut the text at each end-of-text.
    if [token["content"] for token in spec["added_tokens"]] != [END_OF_TEXT]:
        return plain
    if is_plain_byte_level(spec):  # a BPE over bytes that splits words as GPT-2's does
        has_every_byte = all(symbol in vocab for symbol in byte_symbols())
        if has_every_byte and not spec["model"]["merges"]:
            return _byte_encoder(vocab)
        if _has_gpt2_vocabulary(spec):
            from steadygpt.data.tokens.gpt2_encoder import gpt2_encoder

            return gpt2_encoder(vocab, plain)
    return character_encoder(vocab) if is_by_character(spec) else plain


def _has_gpt2_vocabulary(spec: Spec) -> bool:
    """Tell by a hash whether the tokens, their ids and the merges are exactly GPT-2's.

    tiktoken merges by another rule, which is known to give the same ids only for that vocabulary.
    """
    vocabulary = json.dumps([sorted(spec["model"]["vocab"].items()), merge_pairs(spec)])
    return hashlib.sha256(vocabulary.encode()).hexdigest() == _GPT2_VOCABULARY_SHA256


def _byte_encoder(vocab: dict[str, int]) -> Encoder:
    """Return an encoder that looks each byte of a text up in a table."""
    id_of_byte = np.array([vocab[symbol] for symbol in byte_symbols()], np.uint32)
    return lambda texts: [id_of_byte[np.frombuffer(text.encode(), np.uint8)] for text in texts]


def character_encoder(vocab: dict[str, int]) -> Encoder:
    """Return an encoder that looks each character up in a table, and refuses an unknown one."""
    id_of_code_point = np.full(sys.maxunicode + 1, _UNKNOWN, np.int32)
    for token, token_id in vocab.items():
        if len(token) == 1:  # unlike a special token's name
            id_of_code_point[ord(token)] = token_id

    def encode(text: str) -> NDArray[Any]:
        """Encode one text. In UTF-32, each four bytes are a character's code point."""
        ids = id_of_code_point[np.frombuffer(text.encode("utf-32-le"), np.uint32)]
        if len(ids) and ids.min() == _UNKNOWN:  # which is below every real id
            raise UserError(
                f"The character {text[int(ids.argmin())]!r} is not in this char tokenizer, which "
                "knows only those of its own corpus. Leave it out, or train with bytes or bpe."
            )
        return ids

    return lambda texts: [encode(text) for text in texts]
