"""Choosing the training chats on which a model is checked for reciting.

To recite is to write training text word for word. A window holds one chat and its padding. An
excerpt is some tokens, with a flag on those that are compared with what the model would write.
"""

import numpy as np

from steadygpt.addons.verdict.greedy import Excerpt
from steadygpt.addons.verdict.spans import true_spans
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.seams.examples import ExampleWindows


def sample_chats(
    windows: ExampleWindows, sides: int, tokenizer: Tokenizer, token_count: int
) -> tuple[list[Excerpt], bool]:
    """Pick evenly spaced chats that have about `token_count` tokens together.

    Return an excerpt of each, and whether every chat of the training set was picked. `windows`
    holds the chats end to end, each padded to `windows.length` tokens. `sides` is 2 for preference
    pairs, and otherwise 1. A pair gives only its chosen answer.
    """
    tokens_per_chat = windows.mean_tokens / sides
    affordable_chats = max(1, int(token_count / max(1, tokens_per_chat)))
    total_chats = len(windows) // windows.length  # `len` counts the tokens of all windows
    chat_count = min(total_chats, affordable_chats)
    excerpts = []
    chat_numbers = np.linspace(0, total_chats - 1, chat_count).round().astype(int).tolist()
    for number in chat_numbers:
        window = windows.read([number * windows.length], windows.length)[0]
        excerpt = _excerpt_of(window, tokenizer)
        if excerpt is not None:
            excerpts.append(excerpt)
    return excerpts, chat_count == total_chats


def _excerpt_of(window: Tokens, tokenizer: Tokenizer) -> Excerpt | None:
    """Turn a chat's window into an excerpt that compares its answers, or None if all are blank."""
    # A token that is not scored, like a prompt's, is stored as `~id`, which is negative. So the
    # larger of a value and its complement is always the real id.
    tokens = np.maximum(window, ~window)
    is_compared = window >= 0
    is_compared[0] = False  # nothing predicts the first token
    # A window may hold a plain document in place of a chat. A chat begins with an unscored prompt,
    # so a scored second token marks a plain document.
    is_second_token_scored = is_compared[1:2].any()

    # A model that writes an answer's words has recited the answer, even if it then writes on. So
    # the white space and the special tokens at an answer's end are not compared.
    for start, end in true_spans(is_compared):
        while end > start and _is_blank(tokenizer, tokens[end - 1]):
            end -= 1
            is_compared[end] = False

    if not is_compared.any():
        return None
    length = np.flatnonzero(is_compared)[-1] + 1  # which leaves the padding out
    return Excerpt(tokens[:length], is_compared[:length], is_chat=not is_second_token_scored)


def _is_blank(tokenizer: Tokenizer, token: int) -> bool:
    """Tell whether a token stands for no text, as a special one does, or for white space."""
    return not tokenizer.token_bytes[token] or not tokenizer.decode([token]).strip()
