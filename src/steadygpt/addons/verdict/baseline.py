"""Scoring a run's held-out text with a byte n-gram model, the baseline for the trained model."""

import math

import numpy as np

from steadygpt.addons.verdict.ngram import kneser_ney_bits
from steadygpt.addons.verdict.verdict import Verdict
from steadygpt.data.settings import Part
from steadygpt.data.tokens.tokenizer import Tokens
from steadygpt.training.text.on_disk import TextOnDisk

FITTED_BYTES_PER_SECOND = 6e6
SCORED_BYTES_PER_SECOND = 1.5e6
FEWEST_FITTED_BYTES = 5e5  # a smaller sample is not worth fitting
MOST_FITTED_BYTES = 1.6e7  # a larger one does not fit in memory
PIECE_TOKENS = 4096  # plain text is sampled in pieces of this length


def add_baseline(verdict: Verdict, text: TextOnDisk, windows: int, seconds: float) -> None:
    """Put a byte n-gram model's score into the verdict, or else the reason why it is left out.

    It is fitted to as much training text as the time limit, `seconds`, allows. Like the trained
    model, it is scored on the first `windows` sequences of the validation set.
    """
    # The comparison would be unfair if a fine-tune's base model has seen the held-out text.
    if verdict.is_flattered_by_base:
        verdict.left_out["baseline"] = "it has not seen that text"
        return
    train_bytes = text.card.parts["train"].bytes
    scoring_seconds = verdict.scored_bytes / SCORED_BYTES_PER_SECOND
    affordable_bytes = (seconds - scoring_seconds) * FITTED_BYTES_PER_SECOND
    fitted_bytes = min(affordable_bytes, MOST_FITTED_BYTES, train_bytes)
    fewest_useful_bytes = min(FEWEST_FITTED_BYTES, train_bytes)  # a short text is fitted whole
    if fitted_bytes < fewest_useful_bytes:
        verdict.left_out["baseline"] = "it would take too much of the run's time"
        return
    fitted_share = fitted_bytes / train_bytes
    val_tokens = _targets_of_windows(text, "val", text.context_length, np.arange(windows))
    train_tokens = _sample_training_text(text, fitted_share)
    tokenizer = text.corpus.tokenizer
    bits = kneser_ney_bits(tokenizer.to_bytes(train_tokens), tokenizer.to_bytes(val_tokens))
    verdict.baseline_bits_per_byte = bits / text.corpus.bytes_in("val", val_tokens)
    verdict.baseline_fitted_share = fitted_share


def _sample_training_text(text: TextOnDisk, share: float) -> Tokens:
    """Return that share of the training tokens, in evenly spaced pieces."""
    # Each chat ("example") is padded to the context length, so with chats a piece is that long.
    piece_tokens = text.context_length if text.card.has_examples else PIECE_TOKENS
    train_tokens = len(text.scoring_windows("train")) * text.context_length  # with any padding
    all_pieces = train_tokens // piece_tokens + 1  # the last may be short, or empty
    sampled_pieces = math.ceil(share * all_pieces)
    piece_numbers = np.linspace(0, all_pieces, sampled_pieces, endpoint=False).round().astype(int)
    return _targets_of_windows(text, "train", piece_tokens, piece_numbers)


def _targets_of_windows(text: TextOnDisk, part: Part, length: int, numbers: Tokens) -> Tokens:
    """Cut a set into windows of `length` tokens, and join the scored targets of some of them."""
    source = text.corpus.example_windows(part, length) or text.corpus.token_chains[part]
    last_token = len(source) - 1  # a window that begins there has nothing to predict
    starts = [start for start in (numbers * length).tolist() if start < last_token]
    # `read` cuts all rows to the shortest, so the last window, in which the text may end, is read
    # on its own. A row's targets are all but its first token.
    tokens = source.read(starts[-1:], length + 1)[0, 1:]
    if len(starts) > 1:
        earlier_tokens = source.read(starts[:-1], length + 1)[:, 1:].ravel()
        tokens = np.concatenate([earlier_tokens, tokens])
    return tokens[tokens >= 0]  # a token that is not scored is negative
