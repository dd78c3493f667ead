"""Text to token ids and back. Every kind is a `tokenizers` JSON, so all are stored alike."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders
from tokenizers.decoders import DecodeStream

from steadygpt.data.tokens.fast_encoders import Encoder, character_encoder, fast_encoder
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT, byte_symbols, is_by_character
from steadygpt.errors import UserError

_OTHER_END_TOKENS = ("<|end_of_text|>", "</s>", "<eos>")
# Two characters that Unicode keeps out of any text.
_MARK_OF_ADDED = "\ufdd0\ufdd1"
# The symbols of the bytes C0, C1 and F5 to FF, which no text has.
_SYMBOLS_OUTSIDE_UTF8 = frozenset("ÀÁõö÷øùúûüýþÿ")

Tokens = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Conventions:
    """What a trained model expects around its text. They pass through fine-tuning and export."""

    start_token: int | None = None  # what an empty prompt stands for
    opening_tokens: list[int] = field(default_factory=list)  # before any text, like Llama's BOS
    end_tokens: list[int] = field(default_factory=list)
    special_tokens: dict[str, Any] = field(default_factory=dict)  # like {"pad_token": "<pad>"}
    chat_template: str | None = None
    chat_date: str | None = None  # that the template wrote into the training chats
    generation: dict[str, Any] = field(default_factory=dict)  # as in generation_config.json


class Tokenizer:
    """`definition` is the text of a `tokenizer.json`. One without an end-of-text token gets one."""

    def __init__(self, definition: str) -> None:
        library = tokenizers.Tokenizer.from_str(definition)
        library.no_truncation()
        library.no_padding()
        known = [library.token_to_id(name) for name in (END_OF_TEXT, *_OTHER_END_TOKENS)]
        if all(token is None for token in known):
            library.add_special_tokens([END_OF_TEXT])
            definition, known = library.to_str(), [library.token_to_id(END_OF_TEXT)]
        self.definition = definition
        self.end_of_text: int = next(token for token in known if token is not None)
        self.vocab_size: int = max(library.get_vocab().values()) + 1
        self.conventions = Conventions()
        self._library = library
        self._is_byte_level = _decodes_bytes(library.decoder)
        if self._is_byte_level:
            _keep_added_texts(library, self._added_tokens.values())

    @cached_property
    def _added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        """The added tokens that stand for their own text, by id."""
        added = self._library.get_added_tokens_decoder()
        return {i: token for i, token in added.items() if not self._stands_for_bytes(token)}

    def _stands_for_bytes(self, added: tokenizers.AddedToken) -> bool:
        """Whether an added token has the id of other text, since it is spelled like its bytes.

        "é" is also the symbol of the byte E9, with which 関 begins. That reading stays.
        """
        text = added.content
        if not self._is_byte_level or added.special or text.isascii():
            return False
        is_in_vocabulary = self._library.model.token_to_id(text) is not None
        return is_in_vocabulary and _SYMBOLS_OUTSIDE_UTF8.isdisjoint(text)

    @property
    def decoder_definition(self) -> dict[str, Any] | None:
        """The `decoder` for a `tokenizer.json`, with which others read ids as we do."""
        return json.loads(self._library.to_str())["decoder"]

    def with_conventions(self, conventions: Conventions) -> "Tokenizer":
        twin = copy(self)
        twin.conventions = conventions
        return twin

    def with_special_tokens(self, names: list[str]) -> "Tokenizer":
        if all(self._library.token_to_id(name) in self.special_ids for name in names):
            return self
        library = tokenizers.Tokenizer.from_str(self.definition)
        library.add_special_tokens(names)
        return Tokenizer(library.to_str()).with_conventions(self.conventions)

    @property
    def opening(self) -> list[int]:
        return self.conventions.opening_tokens

    @cached_property
    def special_ids(self) -> set[int]:
        return {i for i, added in self._library.get_added_tokens_decoder().items() if added.special}

    @cached_property
    def special_names(self) -> re.Pattern[str]:
        names = {self.decode([token]) for token in (*self.special_ids, self.end_of_text)}
        return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})")

    def id_of(self, token: str | None) -> int | None:
        return self._library.token_to_id(token) if token else None

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.definition.encode()).hexdigest()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The smallest type that holds every id."""
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added. A literal `<|endoftext|>` is that token."""
        ids: list[int] = []
        for piece in self.encode_batch(text.split(END_OF_TEXT)):
            ids += [*piece.tolist(), self.end_of_text]
        return ids[:-1]

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        """Encode on all cores."""
        return self._encoder(texts)

    def encode_with_offsets(
        self, texts: list[str], spells_out: bool = False
    ) -> list[tuple[Tokens, Tokens]]:
        """The ids of each, and (tokens, 2): the characters at which each token begins and ends.

        If it `spells_out`, a special token's name is text like any other.
        """
        self._library.encode_special_tokens = spells_out
        try:
            encoded = self._library.encode_batch(texts, add_special_tokens=False)
        finally:
            self._library.encode_special_tokens = False
        return [
            (np.array(each.ids, np.uint32), np.array(each.offsets, np.int64).reshape(-1, 2))
            for each in encoded
        ]

    def refuse_unknown(self, text: str) -> None:
        """The library would drop a character that a char tokenizer lacks, without a word."""
        if self._by_character:
            for token in self.special_ids:
                text = text.replace(self.decode([token]), "")
            self._by_character([text])

    @cached_property
    def _by_character(self) -> Encoder | None:
        if self._is_byte_level:
            return None
        spec = json.loads(self.definition)
        return character_encoder(spec["model"]["vocab"]) if is_by_character(spec) else None

    @cached_property
    def _encoder(self) -> Callable[[list[str]], list[Tokens]]:
        return fast_encoder(json.loads(self.definition), self._encode_plainly)

    def _encode_plainly(self, texts: list[str]) -> list[Tokens]:
        for text in texts:
            self.refuse_unknown(text)
        try:
            encoded = self._library.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"The tokenizer cannot encode this text ({error}).") from None
        return [np.array(each.ids, np.uint32) for each in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        return self._library.decode([int(token) for token in ids], skip_special_tokens=False)

    def to_bytes(self, ids: Tokens) -> bytes:
        """With one byte for a special token, which UTF-8 never has. It is quicker than `decode`."""
        used = np.flatnonzero(np.bincount(ids)).tolist()
        if self._is_byte_level:
            table = {ord(symbol): byte for byte, symbol in enumerate(byte_symbols())}
            names = (self._library.id_to_token(token) or "" for token in used)
            pieces = [name.translate(table).encode("latin-1", "replace") for name in names]
        else:
            pieces = [self.token_texts[token].encode() for token in used]
        of = dict(zip(used, pieces, strict=True))
        for token, added in self._added_tokens.items():
            of[token] = b"\xff" if added.special else added.content.encode()
        return b"".join(map(of.__getitem__, ids.tolist()))

    @cached_property
    def may_lose_text(self) -> bool:
        """Whether some text may not come back from its ids, so that `lost_bytes` must count."""
        spec = json.loads(self.definition)
        if spec.get("normalizer") not in (None, {"type": "NFC"}):
            return True
        if len(self._added_tokens) < len(spec["added_tokens"]):
            return True
        if any(added.lstrip or added.rstrip for added in self._added_tokens.values()):
            return True  # such a token swallows the white space beside it
        if self._is_byte_level:
            return not all(symbol in spec["model"]["vocab"] for symbol in byte_symbols())
        return not is_by_character(spec)

    def lost_bytes(self, texts: list[str], encoded: list[Tokens]) -> int:
        """Of the characters that are missing once the ids are decoded."""
        decoded = self._library.decode_batch([ids.tolist() for ids in encoded])  # without [UNK]
        return sum(
            count * len(char.encode())
            for text, back in zip(texts, decoded, strict=True)
            if text != back
            for char, count in (Counter(text) - Counter(back)).items()
        )

    @cached_property
    def token_texts(self) -> list[str]:
        """Each id's text inside a longer one. Some decoders drop a first token's space."""
        before = next(i for i in reversed(range(self.vocab_size)) if self.decode([i]).isascii())
        pairs = [[before, token] for token in range(self.vocab_size)]
        skipped = len(self.decode([before]))
        return [text[skipped:] for text in self._library.decode_batch(pairs, False)]

    @cached_property
    def token_bytes(self) -> Tokens:
        """How much text each id stands for. A special token stands for none."""
        if self._is_byte_level:
            sizes = [len(self._library.id_to_token(i) or "") for i in range(self.vocab_size)]
        else:
            sizes = [len(text.replace("\ufffd", "?").encode()) for text in self.token_texts]
        for token, added in self._added_tokens.items():
            sizes[token] = 0 if added.special else len(added.content.encode())
        return np.array(sizes)

    def added_before_text(self) -> list[int]:
        """What the tokenizer's own template puts before a text, like Llama's BOS."""
        encoded = self._library.encode("a")
        return encoded.ids[: [*encoded.special_tokens_mask, 0].index(0)]


def _decodes_bytes(decoder: decoders.Decoder | None) -> bool:
    """Whether it is ByteLevel, alone or as `_keep_added_texts` leaves it in an export."""
    if isinstance(decoder, decoders.Sequence):
        return _MARK_OF_ADDED in decoder.__getstate__().decode()
    return isinstance(decoder, decoders.ByteLevel)


def _keep_added_texts(
    library: tokenizers.Tokenizer, tokens: Iterable[tokenizers.AddedToken]
) -> None:
    """Makes a byte-level tokenizer decode an added token like "Brötchen" as that text.

    The library takes the ö for the symbol of one byte, unless the token also has a character that
    stands for none. So such a token is marked before the bytes are decoded, and the mark then goes.
    """
    added = (token.content for token in tokens)
    symbols = set(byte_symbols())
    misread = sorted(text for text in added if not text.isascii() and set(text) <= symbols)
    if misread:
        starts = tokenizers.Regex(rf"\A(?=(?:{'|'.join(map(re.escape, misread))})\z)")
        library.decoder = decoders.Sequence(
            [
                decoders.Replace(starts, _MARK_OF_ADDED),
                decoders.ByteLevel(),
                decoders.Replace(_MARK_OF_ADDED, ""),
            ]
        )


class StreamDecoder:
    """Text for tokens as they come, in whole characters only."""

    def __init__(self, tokenizer: Tokenizer, after: list[int], shown: str = "") -> None:
        """The first token begins with the text `shown`, which is left out."""
        self._tokenizer, self._shown = tokenizer, shown
        # Some decoders treat the start of a text specially, so a token is decoded behind others.
        self._stream = DecodeStream(after[-8:], skip_special_tokens=False)
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer._library, token)
        except Exception:  # a stray byte has spoilt a character that is out already
            self._stream, text = DecodeStream(skip_special_tokens=False), "\ufffd"
        if text:
            text, self._pending, self._shown = text.removeprefix(self._shown), [], ""
        return text or ""

    def finish(self) -> str:
        return self._tokenizer.decode(self._pending).removeprefix(self._shown).rstrip("\ufffd")
