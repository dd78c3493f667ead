"""Choosing the training chats on which to check whether a model has memorized the answers."""

import numpy as np

from steadygpt.addons.verdict.greedy import Excerpt
from steadygpt.addons.verdict.spans import true_spans
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.seams.example_kinds import ExampleWindows


def sample_chats(
    windows: ExampleWindows, sides: int, tokenizer: Tokenizer, token_count: int
) -> tuple[list[Excerpt], bool]:
    """Pick evenly spaced training chats, about `token_count` tokens in all, to test memorization.

    Return each chat's tokens with its answers flagged, and whether every chat was picked. `windows`
    holds the chats end to end, each padded to `windows.length` tokens. `sides` is the number of
    sequences in an example: 1, or 2 for a preference pair, of which only the chosen one is used.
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
    """Unpad one chat, and flag the answer tokens to compare with the model's predictions.

    Return None if all its answers are blank.
    """
    # A token that is not scored, like a prompt's, is stored as `~id`, which is negative. So the
    # larger of a value and its complement is always the real id.
    tokens = np.maximum(window, ~window)
    is_compared = window >= 0
    is_compared[0] = False  # nothing predicts the first token
    # A window may hold a plain document in place of a chat. A chat begins with an unscored prompt,
    # so a scored second token marks a plain document.
    is_second_token_scored = is_compared[1:2].any()

    # A model that reproduces an answer has memorized it, even if it does not stop there. So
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
