"""How much of its training text a model writes word for word."""

from dataclasses import dataclass, field

import numpy as np

from steadygpt.addons.verdict.greedy import Excerpt, right_tokens
from steadygpt.addons.verdict.repeated_lines import Line, has_words, recited_lines
from steadygpt.addons.verdict.spans import Flags, true_spans
from steadygpt.data.corpus import Corpus
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.inference.language_model import LanguageModel

PASSAGE_BYTES = 50  # about ten words, which a model seldom gets right without knowing them
PIECE_TOKENS = 256  # of a text that is too long to check whole

# How many tokens are checked. A forward pass costs a third of training, so 6% is 2% of its time.
FEWEST_TOKENS = 1024
MOST_TOKENS = 20_000
SHARE_OF_TRAINED_TOKENS = 0.06
FREE_FLOPS = 1e9  # too few for anyone to notice


@dataclass
class Recitation:
    """What was checked, and what the model recited of it."""

    checked_bytes: int = 0
    is_whole_text: bool = False
    recited_bytes: int = 0
    longest: str = ""
    checked_answers: int = 0
    recited_answers: int = 0
    lines: dict[str, int] = field(default_factory=dict)  # repeated and recited, with their copies


def tokens_to_check(forward_flops_per_token: float, trained_tokens: float) -> int:
    """Return how many tokens a run can afford to check for memorized text.

    A longer run affords more, and so does a tiny model, for which checking is nearly free. No clock
    is used, so that a repeated run gets the same verdict.
    """
    free_tokens = FREE_FLOPS / max(1, forward_flops_per_token)
    tokens_by_run_length = SHARE_OF_TRAINED_TOKENS * trained_tokens
    affordable = max(FEWEST_TOKENS, free_tokens, tokens_by_run_length)
    return int(min(affordable, MOST_TOKENS))


def measure_recitation(model: LanguageModel, corpus: Corpus, token_count: int) -> Recitation:
    """Measure what the model recites of about `token_count` tokens, and of repeated lines."""
    tokenizer = model.tokenizer
    chats = corpus.example_windows("train", model.context_length)  # None for plain text
    if chats:
        from steadygpt.addons.verdict.chat_sample import sample_chats

        sides = corpus.card.example_sides  # chats in an example: 2 in a preference pair, else 1
        excerpts, is_whole_text = sample_chats(chats, sides, tokenizer, token_count)
        lines = []
    else:
        excerpts, is_whole_text = _sample_text(corpus.token_chains["train"], token_count)
        lines = recited_lines(model, corpus, token_count)

    recitation = Recitation(is_whole_text=is_whole_text)
    recitation.lines = {tokenizer.decode(line.tokens).strip(): line.copies for line in lines}
    for excerpt, is_right in zip(excerpts, right_tokens(model, excerpts), strict=True):
        _count_excerpt(recitation, excerpt, is_right, lines, tokenizer)
    return recitation


def _sample_text(text: TokenChain, token_count: int) -> tuple[list[Excerpt], bool]:
    """Sample about `token_count` tokens in evenly spaced pieces, and tell if that is all."""
    is_whole = len(text) <= token_count
    if is_whole:
        pieces = text.read([0], len(text))  # (1, len(text))
    else:
        piece_count = token_count // PIECE_TOKENS
        last_start = len(text) - PIECE_TOKENS
        starts = np.linspace(0, last_start, piece_count)
        pieces = text.read(starts.astype(int).tolist(), PIECE_TOKENS)  # (piece_count, PIECE_TOKENS)
    is_compared = np.arange(pieces.shape[1]) > 0  # nothing predicts a piece's first token
    return [Excerpt(piece, is_compared) for piece in pieces], is_whole


def _count_excerpt(
    totals: Recitation, excerpt: Excerpt, is_right: Flags, lines: list[Line], tokenizer: Tokenizer
) -> None:
    """Add to `totals` what the model recited of an excerpt. It knows the `lines` by heart."""
    token_bytes = tokenizer.token_bytes[excerpt.tokens]

    # A token is recited if it lies in a long passage of right ones,
    is_recited = np.zeros_like(is_right)
    for start, end in true_spans(is_right):
        is_long = token_bytes[start:end].sum() >= PASSAGE_BYTES
        is_recited[start:end] = is_long and has_words(excerpt.tokens[start:end], tokenizer)
    # or in one of the repeated lines that the model knows,
    for line in lines:
        is_recited |= _in_copies_of(line.tokens, excerpt.tokens) & excerpt.is_compared
    # or in an answer that is right as a whole, however short that is.
    if excerpt.is_chat:  # in a chat, each span of compared tokens is one answer
        for start, end in true_spans(excerpt.is_compared):
            totals.checked_answers += 1
            if is_right[start:end].all():
                totals.recited_answers += 1
                is_recited[start:end] = True

    totals.checked_bytes += int(token_bytes[excerpt.is_compared].sum())
    totals.recited_bytes += int(token_bytes[is_recited].sum())
    for start, end in true_spans(is_recited):  # keep the longest passage, to quote it
        # A passage may begin or end inside a character, which then decodes as U+FFFD.
        passage = tokenizer.decode(excerpt.tokens[start:end]).strip("\ufffd")
        totals.longest = max(totals.longest, passage, key=len)


def _in_copies_of(line: Tokens, tokens: Tokens) -> Flags:
    """Return a flag for each of `tokens`: true where it lies in a complete copy of `line`."""
    flags = np.zeros(len(tokens), bool)
    for start in np.flatnonzero(tokens == line[0]):
        if np.array_equal(tokens[start : start + len(line)], line):
            flags[start : start + len(line)] = True
    return flags
