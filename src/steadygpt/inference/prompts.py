"""From a prompt to the tokens that the model goes on from."""

from contextlib import suppress
from dataclasses import dataclass, field

from steadygpt.data.reading.decoding import normalize
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError

_SPARE_TOKENS = 64  # before the window, where cutting the text may change the tokens


@dataclass
class Prompt:
    """Whitespace at its end may belong to the next token, as the space in " door" does.

    That text is then `pending`, and `first_tokens` are those that begin with it.
    """

    ids: list[int]
    pending: str = ""
    first_tokens: list[int] = field(default_factory=list)


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Those that end the model's text, as other programs are told."""
    return list(tokenizer.conventions.end_tokens) or [tokenizer.end_of_text]


def encode_prompt(tokenizer: Tokenizer, text: str, context_length: int) -> Prompt:
    """Of a long prompt only the end is encoded: the window, and a little more."""
    wanted = context_length + _SPARE_TOKENS
    chars = 8 * wanted
    while True:
        end = normalize(text[-chars:])
        ids = tokenizer.encode(end)
        if len(ids) >= wanted or chars >= len(text):
            break
        chars *= 2
    if end[-1:].isspace():
        with suppress(UserError):  # a char tokenizer may lack the letter
            return _before_a_word(tokenizer, end) or Prompt(ids)
    return Prompt(ids)


def _before_a_word(tokenizer: Tokenizer, text: str) -> Prompt | None:
    """The tokens that the text has when a word follows, but for the last."""
    ids, texts, tail = tokenizer.encode(f"{text}a"), tokenizer.token_texts, ""
    while ids and len(tail) < 2:
        tail = texts[ids.pop()] + tail
    if not ((pending := tail[:-1]) and text.endswith(pending)):  # the tokenizer has lost it
        return None
    first = [token for token, each in enumerate(texts) if each.startswith(pending)]
    return Prompt(ids, pending, first) if len(first) > 1 else None


def encode_pair(
    tokenizer: Tokenizer, context: str, continuation: str
) -> tuple[list[int], list[int]]:
    """The tokens of the whole text. One that spans the seam belongs to the continuation."""
    whole, alone = (tokenizer.encode(normalize(text)) for text in (context + continuation, context))
    shared = 0
    while shared < min(len(whole), len(alone)) and whole[shared] == alone[shared]:
        shared += 1
    return whole[:shared], whole[shared:]
