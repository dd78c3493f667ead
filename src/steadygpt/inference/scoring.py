"""The loss of a text of any length, with each token scored once, and that of continuations."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from steadygpt.data.tokens.tokenizer import Tokens
from steadygpt.data.tokens.windows import PADDING
from steadygpt.errors import UserError, require_at_least
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import is_head_of_features
from steadygpt.model.protocol import is_stock, summed_loss
from steadygpt.support.display import progress

TOKENS_PER_BATCH = 2048


@dataclass(frozen=True)
class Score:
    """`loss` is in nats for each token. Only `bits_per_byte` compares across tokenizers."""

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int

    @classmethod
    def from_sums(cls, nats: float, tokens: int, byte_count: int) -> "Score":
        loss = nats / tokens
        perplexity = math.exp(min(loss, 700))  # beyond that a float overflows
        return cls(loss, perplexity, nats / byte_count / math.log(2), tokens, byte_count)


def scoring_window(limit: int, context_length: int | None, stride: int | None) -> tuple[int, int]:
    """The context and the stride to use, for a model that reads `limit` tokens."""
    require_at_least(1, "--", stride=stride, context_length=context_length)
    context_length = context_length or limit
    stride = stride or context_length
    for name, value, most in (
        ("context_length", context_length, limit),
        ("stride", stride, context_length),
    ):
        if value > most:
            raise UserError(f"--{name} is {value}, and the context is {most} tokens. Lower it.")
    return context_length, stride


def _windows(
    blocks: Iterable[Tokens], context_length: int, stride: int
) -> Iterator[tuple[Tokens, int]]:
    """Runs of up to `context_length` + 1 tokens, each with how many of its targets are new."""
    held, scored = np.empty(0, np.int64), 1  # the first `scored` of those held are only context
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > context_length:
            yield held[: context_length + 1], context_length + 1 - scored
            held, scored = held[stride:], context_length + 1 - stride
    if len(held) > scored:
        yield held, len(held) - scored


@torch.no_grad()
def summed_nats(
    network: nn.Module,
    blocks: Iterable[Tokens],
    context_length: int,
    stride: int,
    advance: Callable[[int], object],
    opening: Sequence[int] = (),
) -> tuple[float, int]:
    """The summed loss, and the tokens that it covers. `advance` is told of each batch of them.

    A model's opening token takes the place of each window's first input, and is never scored.
    """
    device = next(network.parameters()).device
    nats, tokens = 0.0, 0
    windows = _windows(blocks, context_length, stride)
    for _, alike in groupby(windows, lambda window: len(window[0])):
        while batch := list(islice(alike, max(1, TOKENS_PER_BATCH // context_length))):
            runs = torch.from_numpy(np.stack([run for run, _ in batch])).to(device)
            targets = runs[:, 1:].clone()
            for row, (_, new) in zip(targets, batch, strict=True):
                row[:-new] = PADDING
            inputs = runs[:, :-1].clone()
            if opening:
                inputs[:, 0] = opening[0]
                targets[targets == opening[0]] = PADDING
            nats += summed_loss(network, inputs, targets).item()
            count = int((targets != PADDING).sum())
            tokens += count
            advance(count)
    return nats, tokens


@torch.no_grad()
def continuation_scores(
    network: nn.Module,
    pairs: Sequence[tuple[list[int], list[int]]],
    context_length: int,
    opening: Sequence[int] = (),
) -> list[tuple[float, bool]]:
    """For each (context, continuation): its log-probability, and whether greedy choice writes it.

    A context loses its start where it must. A longer continuation is scored a window at a time.
    """
    rows = []  # the pair's index, the tokens, and how many at their end are scored
    for index, (context, continuation) in enumerate(pairs):
        for start in range(0, len(continuation), context_length):
            piece = continuation[start : start + context_length]
            tokens = [*context, *continuation[:start], *piece][-context_length - 1 :]
            if opening:
                tokens[0] = opening[0]
            rows.append((index, tokens, len(piece)))
    rows.sort(key=lambda row: len(row[1]))  # so that a batch has little padding
    device, scores = next(network.parameters()).device, [(0.0, True)] * len(pairs)
    is_plain = is_stock(network) and is_head_of_features(network)
    gpt = network if isinstance(network, GPT) and is_plain else None
    with progress("Scoring", len(rows), " texts") as bar:
        while rows:
            longest = len(rows[-1][1])
            batch = [rows.pop() for _ in range(min(len(rows), 1 + TOKENS_PER_BATCH // longest))]
            runs = pad_sequence([torch.tensor(tokens) for _, tokens, _ in batch], batch_first=True)
            runs = runs.to(device)
            outputs = gpt.features(runs[:, :-1]) if gpt else network(runs[:, :-1])
            for (index, tokens, count), run, output in zip(batch, runs, outputs, strict=True):
                scored = slice(len(tokens) - 1 - count, len(tokens) - 1)
                logits = (gpt.head(output[scored]) if gpt else output[scored]).float()
                targets, (before, was_greedy) = run[1:][scored], scores[index]
                nats = float(F.cross_entropy(logits, targets, reduction="sum"))
                scores[index] = before - nats, was_greedy and logits.argmax(1).equal(targets)
            bar.update(len(batch))
    return scores
