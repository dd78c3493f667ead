"""The loss of a text of any length, with each token scored once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from steadygpt.data.tokens.tokenizer import Tokens
from steadygpt.data.tokens.windows import PADDING
from steadygpt.errors import UserError, require_at_least
from steadygpt.model.protocol import summed_loss

TOKENS_PER_BATCH = 2048
CPU_TOKENS_PER_BATCH = 1024  # larger activations would each get fresh memory, which is slow
_LARGEST_EXPONENT = 700  # beyond that, e to its power overflows a float


@dataclass(frozen=True)
class Score:
    """A model's score on a text.

    `loss` is in nats for each token. Only `bits_per_byte` compares across tokenizers.
    """

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int

    @classmethod
    def from_sums(cls, nats: float, tokens: int, byte_count: int) -> "Score":
        """Make the score from the summed loss, and the tokens and bytes that it covers."""
        loss = nats / tokens
        perplexity = math.exp(min(loss, _LARGEST_EXPONENT))  # capped, so that it cannot overflow
        nats_per_byte = nats / byte_count
        bits_per_byte = nats_per_byte / math.log(2)
        return cls(loss, perplexity, bits_per_byte, tokens, byte_count)


class _Window(NamedTuple):
    """The tokens of one pass: the inputs, and one more as the last target."""

    tokens: Tokens
    new_targets: int  # how many at its end no earlier window has scored


def scoring_window(limit: int, context_length: int | None, stride: int | None) -> tuple[int, int]:
    """Return the context and the stride for a model that reads `limit` tokens, or refuse them.

    A `context_length` of None means `limit`, and a `stride` of None means the context.
    """
    require_at_least(1, "--", stride=stride, context_length=context_length)
    context_length = context_length or limit
    stride = stride or context_length
    _require_within("--context_length", context_length, limit)
    _require_within("--stride", stride, context_length)
    return context_length, stride


def _require_within(flag: str, value: int, context_length: int) -> None:
    if value > context_length:
        raise UserError(f"{flag} is {value}, and the context is {context_length} tokens. Lower it.")


@torch.no_grad()
def summed_nats(
    network: nn.Module,
    blocks: Iterable[Tokens],
    context_length: int,
    stride: int,
    advance: Callable[[int], object],
    opening: Sequence[int] = (),
) -> tuple[float, int]:
    """Return the summed loss of a text that comes as arrays of ids, and the count of scored tokens.

    The model reads windows of `context_length` tokens, whose starts are `stride` tokens apart.
    `advance` is called with the number of tokens that each batch has scored, to show progress.
    `opening` is what the model expects before any text: nothing, or tokens that begin with a BOS.
    """
    device = next(network.parameters()).device
    tokens_per_batch = CPU_TOKENS_PER_BATCH if device.type == "cpu" else TOKENS_PER_BATCH
    batch_size = max(1, tokens_per_batch // context_length)
    total_nats = 0.0
    total_tokens = 0
    for batch in _batches(_windows(blocks, context_length, stride), batch_size):
        tokens = torch.from_numpy(np.stack([window.tokens for window in batch])).to(device)
        inputs = tokens[:, :-1].clone()  # (batch, time)
        targets = tokens[:, 1:].clone()
        # Windows may overlap. Score only each window's last targets, which are new.
        for row, window in enumerate(batch):
            targets[row, : -window.new_targets] = PADDING  # the loss ignores these
        if opening:
            # The model needs its BOS at the start of each window. As in training, that token
            # replaces the first input, so that the window keeps its length.
            opening_token = opening[0]
            inputs[:, 0] = opening_token
            # Where the text itself has a BOS, that is a marker with no bytes, and is not scored.
            targets[targets == opening_token] = PADDING
        total_nats += summed_loss(network, inputs, targets).item()
        scored_tokens = int((targets != PADDING).sum())
        total_tokens += scored_tokens
        advance(scored_tokens)
    return total_nats, total_tokens


def _windows(blocks: Iterable[Tokens], context_length: int, stride: int) -> Iterator[_Window]:
    """Slide a window over the text by `stride` tokens. Only the last may be shorter."""
    window_length = context_length + 1  # the inputs, and one more token as the last target
    pending = np.empty(0, np.int64)  # the tokens from the next window's start on
    # So many tokens at the start of `pending` are read but not scored. At first that is the text's
    # first token, which nothing predicts. Later it is the overlap with the previous window.
    context_tokens = 1
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) >= window_length:
            yield _Window(pending[:window_length], new_targets=window_length - context_tokens)
            pending = pending[stride:]
            context_tokens = window_length - stride
    if len(pending) > context_tokens:
        yield _Window(pending, new_targets=len(pending) - context_tokens)


def _batches(windows: Iterator[_Window], batch_size: int) -> Iterator[list[_Window]]:
    """Group the windows into batches of one length, so that none needs padding."""
    for _, of_one_length in groupby(windows, lambda window: len(window.tokens)):
        while batch := list(islice(of_one_length, batch_size)):
            yield batch
