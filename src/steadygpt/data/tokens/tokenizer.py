"""Text to token ids and back. Every kind is a `tokenizers` JSON, so all are stored alike.

A byte-level one works on UTF-8, and its vocabulary spells each byte as a visible character, that
byte's "symbol".
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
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
from steadygpt.data.tokens.tokenizer_spec import (
    END_OF_TEXT,
    byte_symbols,
    is_by_character,
    symbols_to_bytes,
)
from steadygpt.errors import UserError

Tokens = NDArray[np.integer[Any]]

_END_OF_TEXT_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")  # the first known one wins
_REPLACEMENT = "\ufffd"  # what bytes decode to that are no whole character
_ADDED_TOKEN_MARK = "\ufdd0\ufdd1"  # two characters that Unicode keeps out of any text
# The symbols of the bytes C0, C1 and F5 to FF, which no text in UTF-8 has.
_SYMBOLS_OUTSIDE_UTF8 = frozenset("ÀÁõö÷øùúûüýþÿ")
_STREAM_CONTEXT_TOKENS = 8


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
    """A tokenizer of the `tokenizers` library, from `definition`, the text of a `tokenizer.json`.

    One without an end-of-text token gets one. An "added token" is one that the file lists apart
    from the vocabulary, and that is found in a text before any splitting, as special tokens are.
    """

    def __init__(self, definition: str) -> None:
        library = tokenizers.Tokenizer.from_str(definition)
        library.no_truncation()
        library.no_padding()
        end_names = [name for name in _END_OF_TEXT_NAMES if library.token_to_id(name) is not None]
        if not end_names:
            library.add_special_tokens([END_OF_TEXT])
            definition = library.to_str()
            end_names = [END_OF_TEXT]
        self.definition = definition
        self.end_of_text: int = library.token_to_id(end_names[0])
        self.vocab_size: int = max(library.get_vocab().values()) + 1
        self.conventions = Conventions()
        self._library = library
        self._is_byte_level = _decodes_bytes(library.decoder)
        if self._is_byte_level:  # its decoder would garble an added token like "Brötchen"
            _decode_added_tokens_as_text(library, self._added_text_tokens.values())

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the encoders, which cannot be pickled. A copy makes its own when it encodes."""
        encoders = ("_encoder", "_strict_char_encoder")
        return {name: value for name, value in vars(self).items() if name not in encoders}

    # What it is

    @cached_property
    def sha256(self) -> str:
        """A hash of the definition, by which cached tokens are tied to their tokenizer."""
        return hashlib.sha256(self.definition.encode()).hexdigest()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The smallest type that holds every id, little-endian as in our files."""
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")

    @property
    def decoder_definition(self) -> dict[str, Any] | None:
        """The `decoder` for an exported `tokenizer.json`, so that other programs decode as we do.

        Unlike the one in `definition`, it has our fix for added tokens like "Brötchen".
        """
        return json.loads(self._library.to_str())["decoder"]

    def with_conventions(self, conventions: Conventions) -> "Tokenizer":
        """Return a shallow copy with other `conventions`: the BOS, chat template and so on."""
        tokenizer = copy(self)
        tokenizer.conventions = conventions
        return tokenizer

    # Special and added tokens

    def with_special_tokens(self, names: list[str]) -> "Tokenizer":
        """Return a tokenizer that has these special tokens too. A new one gets the next free id."""
        if all(self._library.token_to_id(name) in self.special_ids for name in names):
            return self
        library = tokenizers.Tokenizer.from_str(self.definition)
        library.add_special_tokens(names)
        return Tokenizer(library.to_str()).with_conventions(self.conventions)

    @property
    def opening(self) -> list[int]:
        """The tokens that the model expects before any text, like Llama's BOS."""
        return self.conventions.opening_tokens

    def added_before_text(self) -> list[int]:
        """Return the ids that the tokenizer's post-processor puts before a text, like Llama's BOS.

        Importing a Hugging Face model takes these as its `Conventions.opening_tokens`.
        """
        encoded = self._library.encode("a")  # any text will do
        # The mask is 1 for each id that it adds. The extra 0 is in case "a" gives no token.
        text_start = [*encoded.special_tokens_mask, 0].index(0)
        return encoded.ids[:text_start]

    @cached_property
    def special_ids(self) -> set[int]:
        """The ids of the added tokens that are marked as special, like end-of-text."""
        added_tokens = self._library.get_added_tokens_decoder()
        return {token for token, added in added_tokens.items() if added.special}

    @cached_property
    def special_names(self) -> re.Pattern[str]:
        """A pattern that captures the name of any special token, like "<|endoftext|>"."""
        names = {self.decode([token]) for token in (*self.special_ids, self.end_of_text)}
        longest_first = sorted(names, key=len, reverse=True)  # one may begin with another
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def id_of(self, token: str | None) -> int | None:
        """Return the id of a token, given as its text, or None if there is no such token."""
        return self._library.token_to_id(token) if token else None

    @cached_property
    def _added_text_tokens(self) -> dict[int, tokenizers.AddedToken]:
        """The tokens that were added on top of the vocabulary, by id.

        One like "é" is left out if it shares its id with a raw byte of a byte-level vocabulary.
        """
        return {
            token: added
            for token, added in self._library.get_added_tokens_decoder().items()
            if not self._stands_for_bytes(added)
        }

    def _stands_for_bytes(self, added: tokenizers.AddedToken) -> bool:
        """Tell whether an added token's id must decode to raw bytes, and not to the token's text.

        A byte-level vocabulary spells the byte E9 as "é". If "é" is also an added token, the two
        share one id. That id must still decode to E9, or 関 (E9 96 A2) would be broken.
        """
        text = added.content
        if not self._is_byte_level or added.special or text.isascii():
            return False
        is_in_vocabulary = self._library.model.token_to_id(text) is not None
        # Some bytes, like FC ("ü"), cannot occur in UTF-8. Their id can only mean the added token.
        can_occur_in_utf8 = _SYMBOLS_OUTSIDE_UTF8.isdisjoint(text)
        return is_in_vocabulary and can_occur_in_utf8

    # Encoding

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, with nothing added. A literal `<|endoftext|>` is that token."""
        ids: list[int] = []
        for piece in self.encode_batch(text.split(END_OF_TEXT)):
            ids += [*piece.tolist(), self.end_of_text]
        return ids[:-1]  # no end-of-text follows the last piece

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        """Return the ids of each text, encoded on all cores."""
        return self._encoder(texts)

    def encode_with_offsets(
        self, texts: list[str], spells_out: bool = False
    ) -> list[tuple[Tokens, Tokens]]:
        """Return each text's ids, and a (tokens, 2) array of their start and end in the text.

        With `spells_out`, a name like "<|im_end|>" is encoded as ordinary text, not as its token.
        """
        # The library takes this option as an attribute, so it is set for this one call.
        self._library.encode_special_tokens = spells_out
        try:
            encodings = self._library.encode_batch(texts, add_special_tokens=False)
        finally:
            self._library.encode_special_tokens = False
        results: list[tuple[Tokens, Tokens]] = []
        for encoding in encodings:
            offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
            results.append((np.array(encoding.ids, np.uint32), offsets))
        return results

    def refuse_unknown(self, text: str) -> None:
        """Raise a `UserError` if this is a char tokenizer and lacks a character of the text.

        The library would drop that character silently. Other kinds of tokenizer are not checked.
        """
        encode_or_refuse = self._strict_char_encoder
        if not encode_or_refuse:
            return
        # A special token's name is encoded whole, so its characters need no tokens of their own.
        for token in self.special_ids:
            text = text.replace(self.decode([token]), "")
        encode_or_refuse([text])  # only for its error: the ids are not needed

    @cached_property
    def _strict_char_encoder(self) -> Encoder | None:
        """An encoder that raises on an unknown character, or None if this is no char tokenizer.

        `refuse_unknown` checks texts with it. It is cached, since it holds a table of all Unicode.
        """
        if self._is_byte_level:  # a shortcut, which saves parsing a large definition
            return None
        spec = json.loads(self.definition)
        return character_encoder(spec["model"]["vocab"]) if is_by_character(spec) else None

    @cached_property
    def _encoder(self) -> Encoder:
        """The quickest encoder that gives this tokenizer's ids. The library is the fallback."""
        return fast_encoder(self.definition, self._encode_with_library)

    def _encode_with_library(self, texts: list[str]) -> list[Tokens]:
        """Encode texts in the way that works for every kind of tokenizer."""
        for text in texts:
            self.refuse_unknown(text)
        try:
            encodings = self._library.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"The tokenizer cannot encode this text ({error}).") from None
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    # Decoding

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the ids, with the name of each special token in it."""
        return self._library.decode([int(token) for token in ids], skip_special_tokens=False)

    def to_bytes(self, ids: Tokens) -> bytes:
        """Return the text of the ids in UTF-8, more quickly than `decode` would.

        Each special token becomes the one byte FF, which no UTF-8 text can be mistaken for.
        """
        bytes_of = {}
        for token in np.flatnonzero(np.bincount(ids)).tolist():  # each id that occurs
            if self._is_byte_level:
                bytes_of[token] = symbols_to_bytes(self._library.id_to_token(token) or "")
            else:
                bytes_of[token] = self.token_texts[token].encode()
        for token, added in self._added_text_tokens.items():
            bytes_of[token] = b"\xff" if added.special else added.content.encode()
        return b"".join(map(bytes_of.__getitem__, ids.tolist()))

    @cached_property
    def token_texts(self) -> list[str]:
        """The text of each id as it reads inside a longer text.

        Some decoders drop the space of a text's first token. So each id is decoded behind a token
        of whole characters, whose text is then cut off.
        """
        # Any token whose text is ASCII will do as the prefix.
        prefix = next(i for i in reversed(range(self.vocab_size)) if self.decode([i]).isascii())
        prefix_chars = len(self.decode([prefix]))
        pairs = [[prefix, token] for token in range(self.vocab_size)]
        texts = self._library.decode_batch(pairs, skip_special_tokens=False)
        return [text[prefix_chars:] for text in texts]

    @cached_property
    def token_bytes(self) -> Tokens:
        """How many bytes of text each id stands for. A special token stands for none."""
        if self._is_byte_level:
            sizes = [len(self._library.id_to_token(i) or "") for i in range(self.vocab_size)]
        else:  # a token for a lone byte decodes to the replacement character, and counts as one
            sizes = [len(text.replace(_REPLACEMENT, "?").encode()) for text in self.token_texts]
        for token, added in self._added_text_tokens.items():
            sizes[token] = 0 if added.special else len(added.content.encode())
        return np.array(sizes)

    @cached_property
    def may_lose_text(self) -> bool:
        """Whether encoding and then decoding a text may drop some of it."""
        spec = json.loads(self.definition)
        if spec.get("normalizer") not in (None, {"type": "NFC"}):
            return True  # any normalizer but NFC may drop case or accents
        if len(self._added_text_tokens) < len(spec["added_tokens"]):
            return True  # some added token, like "é", decodes to a raw byte and not to its text
        if any(added.lstrip or added.rstrip for added in self._added_text_tokens.values()):
            return True  # such a token swallows the white space beside it
        if self._is_byte_level:
            # A byte-level tokenizer loses only the bytes that its vocabulary lacks.
            return not all(symbol in spec["model"]["vocab"] for symbol in byte_symbols())
        return not is_by_character(spec)  # a char tokenizer refuses what it lacks

    def lost_bytes(self, texts: list[str], encoded: list[Tokens]) -> int:
        """Count the bytes of the texts' characters that are missing once the ids are decoded."""
        # Special tokens are skipped here, so an [UNK] gives nothing back.
        decoded_texts = self._library.decode_batch([ids.tolist() for ids in encoded])
        lost = 0
        for text, decoded in zip(texts, decoded_texts, strict=True):
            if text != decoded:
                # Subtracting counters keeps only the characters that the text has more often.
                missing = Counter(text) - Counter(decoded)
                lost += sum(count * len(character.encode()) for character, count in missing.items())
        return lost


def _decodes_bytes(decoder: decoders.Decoder | None) -> bool:
    """Tell from its decoder whether a tokenizer is byte-level."""
    if isinstance(decoder, decoders.Sequence):
        # A tokenizer that we exported may have its ByteLevel decoder wrapped in a Sequence, by
        # `_decode_added_tokens_as_text`. Only such a Sequence has this marker string in its JSON.
        return _ADDED_TOKEN_MARK in decoder.__getstate__().decode()
    return isinstance(decoder, decoders.ByteLevel)


def _decode_added_tokens_as_text(
    library: tokenizers.Tokenizer, added_tokens: Iterable[tokenizers.AddedToken]
) -> None:
    """Make a byte-level tokenizer decode an added token like "Brötchen" as that text.

    The library's decoder reads each character as the symbol of one byte, which garbles the ö. But
    it leaves a token alone that has any character which is not such a symbol. So the new decoder
    puts a mark of such characters before the token, decodes, and removes the mark.
    """
    symbols = set(byte_symbols())
    texts = [added.content for added in added_tokens]
    misread = sorted(text for text in texts if not text.isascii() and set(text) <= symbols)
    if not misread:
        return
    # This matches the empty start of a misread token, like \A(?=(?:Brötchen|Käse)\z).
    start_of_misread = tokenizers.Regex(rf"\A(?=(?:{'|'.join(map(re.escape, misread))})\z)")
    library.decoder = decoders.Sequence(
        [
            decoders.Replace(start_of_misread, _ADDED_TOKEN_MARK),
            decoders.ByteLevel(),
            decoders.Replace(_ADDED_TOKEN_MARK, ""),
        ]
    )


class StreamDecoder:
    """Decodes tokens one by one as they are generated, and gives out whole characters only.

    `after` is the prompt's ids. `shown` is the end of the prompt's text that was left out of those
    ids, for the first new token to spell again. The user has seen it, so it is not given out.
    """

    def __init__(self, tokenizer: Tokenizer, after: list[int], shown: str = "") -> None:
        self._tokenizer = tokenizer
        self._already_shown = shown
        # Some decoders treat the start of a text specially, so a token is decoded behind others.
        self._stream = DecodeStream(after[-_STREAM_CONTEXT_TOKENS:], skip_special_tokens=False)
        self._pending: list[int] = []  # the tokens that have given no text yet

    def push(self, token: int) -> str:
        """Take the next token, and return the text that it completes, which may be none."""
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer._library, token)
        except Exception:
            # The library raises if a stray byte changes text that it has already returned. Show a
            # replacement character, and start afresh.
            self._stream = DecodeStream(skip_special_tokens=False)
            text = _REPLACEMENT
        if not text:
            return ""
        # The first new token may repeat the prompt's last whitespace, which the user has seen.
        text = text.removeprefix(self._already_shown)
        self._already_shown = ""
        self._pending = []
        return text

    def finish(self) -> str:
        """Return the text of the tokens that are still pending, without a last broken character."""
        text = self._tokenizer.decode(self._pending)
        return text.removeprefix(self._already_shown).rstrip(_REPLACEMENT)
