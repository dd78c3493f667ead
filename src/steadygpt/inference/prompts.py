"""From a prompt to the tokens that the model goes on from."""

from contextlib import suppress
from dataclasses import dataclass, field

from steadygpt.data.reading.decoding import normalize
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError

_SPARE_TOKENS = 64  # before the window, where cutting the text may change the tokens
_CHARS_PER_TOKEN = 8  # more than most text has, so that the first try is usually enough


@dataclass
class Prompt:
    """A prompt's tokens, and any whitespace at its end that is not among them.

    Whitespace may belong to the next token, as the space in " door" does. That text is then
    `pending`, and the model must go on with one of `first_tokens`, which all begin with it.
    """

    ids: list[int]
    pending: str = ""
    first_tokens: list[int] = field(default_factory=list)


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens at which generation ends, for an export to tell other programs."""
    return list(tokenizer.conventions.end_tokens) or [tokenizer.end_of_text]


def encode_prompt(tokenizer: Tokenizer, text: str, context_length: int) -> Prompt:
    """Encode a prompt. Of a long prompt, only a little more than the model can read is encoded."""
    wanted_tokens = context_length + _SPARE_TOKENS
    char_count = _CHARS_PER_TOKEN * wanted_tokens
    while True:  # take ever more of the end, until it gives enough tokens or is the whole text
        ending = normalize(text[-char_count:])
        ids = tokenizer.encode(ending)
        if len(ids) >= wanted_tokens or char_count >= len(text):
            break
        char_count *= 2
    # Whitespace at the end may belong to the next token, as the space in " door" does.
    if ending[-1:].isspace():
        # This call encodes the text plus an "a", and raises if a character-level tokenizer lacks
        # that letter. Then, or if it returns None, the plain ids are used.
        with suppress(UserError):
            return _with_pending_whitespace(tokenizer, ending) or Prompt(ids)
    return Prompt(ids)


def _with_pending_whitespace(tokenizer: Tokenizer, text: str) -> Prompt | None:
    """Encode a text that ends in whitespace as it would be encoded if a word followed.

    "the " becomes the token "the". The " " is left `pending`: the model's first token must begin
    with it, as " door" does. Return None if that fails, or leaves the model no choice of token.
    """
    # Add the word "a". Then take off tokens until it and at least one more character are gone.
    ids = tokenizer.encode(f"{text}a")
    token_texts = tokenizer.token_texts
    removed = ""
    while ids and len(removed) <= len("a"):
        removed = token_texts[ids.pop()] + removed
    pending = removed[:-1]  # without the "a"
    if not pending or not text.endswith(pending):  # the tokenizer has lost the whitespace
        return None
    first_tokens = [
        token for token, token_text in enumerate(token_texts) if token_text.startswith(pending)
    ]
    return Prompt(ids, pending, first_tokens) if len(first_tokens) > 1 else None


def encode_pair(
    tokenizer: Tokenizer, context: str, continuation: str
) -> tuple[list[int], list[int]]:
    """Return the tokens of a context and of its continuation, as they are in the joined text.

    Encoding the two apart could give a sequence of tokens that the model has never seen. A token
    that spans the border goes to the continuation.
    """
    whole_ids = tokenizer.encode(normalize(context + continuation))
    context_ids = tokenizer.encode(normalize(context))
    shared_length = 0
    for in_whole, in_context in zip(whole_ids, context_ids, strict=False):
        if in_whole != in_context:
            break
        shared_length += 1
    return whole_ids[:shared_length], whole_ids[shared_length:]
