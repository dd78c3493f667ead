"""Which of a text's repeated lines a model knows by heart.

A model learns repeated lines first, and an even sample of a long text may hold none of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steadygpt.addons.verdict.greedy import LEAD_IN_TOKENS, Excerpt, right_tokens
from steadygpt.data.corpus import Corpus
from steadygpt.data.splitting.hashing import PassageHashes
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.inference.language_model import LanguageModel

FEWEST_COPIES = 3
SHORTEST_LINE_BYTES = 20
LONGEST_LINE_BYTES = 400
SEARCHED_PER_CHECKED_TOKEN = 200


class Line(NamedTuple):
    """A line that stands several times in the training text."""

    tokens: Tokens
    start: int  # of its first copy
    copies: int


def recited_lines(model: LanguageModel, corpus: Corpus, token_count: int) -> list[Line]:
    """Return the repeated lines that the model finishes, given their first half.

    The most repeated lines are tried first. `token_count`, the size of the caller's own sample,
    bounds the cost: how much of the text's start is searched, and how many tokens the model reads.
    """
    text = corpus.tokens("train", count=SEARCHED_PER_CHECKED_TOKEN * token_count)
    lines = []
    excerpts = []
    tokens_left = token_count // 2
    for line in _repeated_lines(text, model.tokenizer):
        # The excerpt is the line's first copy, after a few tokens of context. All these positions
        # count from the text's start.
        excerpt_start = max(0, line.start - LEAD_IN_TOKENS)
        line_end = line.start + len(line.tokens)
        tokens_left -= line_end - excerpt_start
        if tokens_left < 0:
            break
        line_middle = (line.start + line_end + 1) // 2
        is_in_second_half = np.arange(excerpt_start, line_end) >= line_middle
        lines.append(line)
        excerpts.append(Excerpt(text[excerpt_start:line_end], is_compared=is_in_second_half))

    recited = []
    for line, excerpt, is_right in zip(lines, excerpts, right_tokens(model, excerpts), strict=True):
        # Every compared token must be the model's likeliest, and there must be at least one.
        if is_right.any() and np.array_equal(is_right, excerpt.is_compared):
            recited.append(line)
    return recited


def _repeated_lines(text: Tokens, tokenizer: Tokenizer) -> Iterator[Line]:
    """Yield the lines that stand in the text several times, the most repeated first."""
    # Cut the text at each token that ends a line or a document.
    ends_line = np.array(["\n" in piece for piece in tokenizer.token_texts])  # (vocab_size,)
    ends_line[tokenizer.end_of_text] = True
    ends = np.append(np.flatnonzero(ends_line[text]), len(text))
    starts = np.append(0, ends[:-1] + 1)

    # Keep the lines that are neither too short to give anything away, nor too long to check.
    bytes_before = np.append(0, tokenizer.token_bytes[text].cumsum())
    line_bytes = bytes_before[ends] - bytes_before[starts]
    has_right_size = (line_bytes >= SHORTEST_LINE_BYTES) & (line_bytes <= LONGEST_LINE_BYTES)
    starts = starts[has_right_size]
    ends = ends[has_right_size]

    # Count the copies of each by its hash.
    hashes = PassageHashes(text).between(starts, ends)
    _, first_line_numbers, copy_counts = np.unique(hashes, return_index=True, return_counts=True)
    most_repeated_first = np.argsort(-copy_counts, kind="stable")
    for distinct_index in most_repeated_first:
        copies = int(copy_counts[distinct_index])
        if copies < FEWEST_COPIES:
            return
        line_number = first_line_numbers[distinct_index]
        tokens = text[starts[line_number] : ends[line_number]]
        if has_words(tokens, tokenizer):
            yield Line(tokens, int(starts[line_number]), copies)


def has_words(tokens: Tokens, tokenizer: Tokenizer) -> bool:
    """Tell whether the tokens have a letter or a digit.

    A text without any, like `-----`, is easy to predict, and so does not count as recited.
    """
    text = tokenizer.decode(tokens[tokens != tokenizer.end_of_text])
    return any(char.isalnum() for char in text)
