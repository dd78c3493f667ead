"""Quicker ways to the ids that `tokenizers` gives: for bytes, characters and byte-level BPE."""

import json
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import fastokens
import numpy as np
from numpy.typing import NDArray

from steadygpt.data.tokens.tokenizer_spec import (
    END_OF_TEXT,
    byte_symbols,
    is_by_character,
    is_byte_level_with_marks,
    is_plain_byte_level,
)
from steadygpt.errors import UserError

Encoder = Callable[[list[str]], list[NDArray[Any]]]  # from texts to the ids of each

FEWEST_CHARS_FOR_FASTOKENS = 1 << 17  # `tokenizers` encodes fewer in the time that it takes to load
# Where case is ignored, as in `WORDS_WITH_MARKS`, only `tokenizers` takes this for "'s".
_LONG_S_CONTRACTION = "'ſ"
_UNKNOWN = -1  # in the table of characters


def fast_encoder(definition: str, plain: Encoder) -> Encoder:
    """Return the quickest encoder that gives the same ids as `plain`, that of `tokenizers`.

    `definition` is the text of the `tokenizer.json`.
    """
    spec = json.loads(definition)
    vocab = spec["model"].get("vocab")
    # The tables cannot match added tokens. End-of-text alone is no obstacle, since the caller has
    # already cut the text at each end-of-text.
    if [token["content"] for token in spec["added_tokens"]] != [END_OF_TEXT]:
        return plain
    if is_by_character(spec):
        return character_encoder(vocab)
    # fastokens reads more kinds than these two, but only on these is it held against `tokenizers`.
    is_known_bpe = is_plain_byte_level(spec) or is_byte_level_with_marks(spec)
    if not is_known_bpe or not all(symbol in vocab for symbol in byte_symbols()):
        return plain
    if not spec["model"]["merges"]:
        return _byte_encoder(vocab)
    return _BpeEncoder(definition, plain)


class _BpeEncoder:
    """Encodes a byte-level BPE with fastokens, from the first batch that is worth loading it."""

    def __init__(self, definition: str, plain: Encoder) -> None:
        self._definition = definition
        self._plain = plain
        self._library: fastokens.Tokenizer | None = None

    def __call__(self, texts: list[str]) -> list[NDArray[Any]]:
        """Return the ids of each text."""
        if any(_LONG_S_CONTRACTION in text for text in texts):
            return self._plain(texts)
        if self._library is None:
            if sum(map(len, texts)) < FEWEST_CHARS_FOR_FASTOKENS:  # like a prompt
                return self._plain(texts)
            self._library = fastokens.Tokenizer.from_json_str(self._definition)
            self._library.no_truncation()
        id_bytes, offset_bytes = self._library.encode_batch_flat(texts)
        ids = np.frombuffer(id_bytes, "<u4")  # of all texts, end to end
        offsets = np.frombuffer(offset_bytes, "<u8").tolist()
        return [ids[start:end] for start, end in pairwise(offsets)]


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
