"""How likely a model finds given continuations of given contexts, as multiple choice asks."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steadygpt.inference.scoring import TOKENS_PER_BATCH
from steadygpt.model.protocol import is_stock, splits_at_head
from steadygpt.support.display import progress


class _Window(NamedTuple):
    """One pass over a context and its continuation, or over a part of a long continuation."""

    pair_index: int
    tokens: list[int]
    scored_count: int  # how many tokens at its end belong to the continuation


@torch.no_grad()
def continuation_scores(
    network: nn.Module,
    pairs: Sequence[tuple[list[int], list[int]]],
    context_length: int,
    opening: Sequence[int] = (),
) -> list[tuple[float, bool]]:
    """Score each (context, continuation) of token ids.

    Return the continuation's log-probability, and whether greedy decoding would write exactly it. A
    context that does not fit loses its start. A continuation that is longer than the model's
    context takes several forward passes. `opening` is what any text starts with, like a BOS token.
    """
    windows = _windows(pairs, context_length, opening)
    log_probabilities = [0.0] * len(pairs)
    are_greedy = [True] * len(pairs)
    with progress("Scoring", len(windows), " texts") as bar:
        for batch in _batches(windows):
            for window, (nats, is_greedy) in zip(batch, _score_batch(network, batch), strict=True):
                log_probabilities[window.pair_index] -= nats
                are_greedy[window.pair_index] &= is_greedy
            bar.update(len(batch))
    return list(zip(log_probabilities, are_greedy, strict=True))


def _windows(
    pairs: Sequence[tuple[list[int], list[int]]], context_length: int, opening: Sequence[int]
) -> list[_Window]:
    """Cut the pairs into windows of at most `context_length` inputs and one more target.

    Each pair is (context, continuation) as token ids. A window ends with up to `context_length`
    tokens of the continuation, which are scored, behind as many earlier tokens as fit. `opening` is
    what the model expects at the start of any text, and may be empty.
    """
    windows = []
    for pair_index, (context, continuation) in enumerate(pairs):
        for start in range(0, len(continuation), context_length):
            scored = continuation[start : start + context_length]
            tokens_so_far = [*context, *continuation[:start], *scored]
            tokens = tokens_so_far[-(context_length + 1) :]
            if opening:  # put back the BOS, which the line above may have cut off
                tokens[0] = opening[0]
            windows.append(_Window(pair_index, tokens, len(scored)))
    return windows


def _batches(windows: list[_Window]) -> Iterator[list[_Window]]:
    """Group the windows from the longest down, so that a batch needs little padding."""
    remaining = sorted(windows, key=lambda window: len(window.tokens))
    while remaining:
        longest = len(remaining[-1].tokens)
        batch_size = min(len(remaining), 1 + TOKENS_PER_BATCH // longest)  # never 0
        yield [remaining.pop() for _ in range(batch_size)]


def _score_batch(network: nn.Module, batch: list[_Window]) -> list[tuple[float, bool]]:
    """Return two values for each window, about the continuation's tokens at its end.

    They are the summed loss of those tokens in nats, and whether all of them were the model's
    likeliest choice.
    """
    device = next(network.parameters()).device
    tokens = pad_sequence([torch.tensor(window.tokens) for window in batch], batch_first=True)
    tokens = tokens.to(device)  # (batch, time + 1)
    inputs = tokens[:, :-1]

    # If the user has not modified the network, and its logits are just `head(features(...))`, run
    # the head on the scored positions alone, which saves memory.
    if is_stock(network) and splits_at_head(network):
        outputs = network.features(inputs)  # (batch, time, width)
        head: Callable[[Tensor], Tensor] = network.head
    else:
        outputs = network(inputs)  # (batch, time, vocab)
        head = nn.Identity()

    scores = []
    for row, window in enumerate(batch):
        input_count = len(window.tokens) - 1
        scored = slice(input_count - window.scored_count, input_count)
        logits = head(outputs[row, scored]).float()
        targets = tokens[row, 1:][scored]
        nats = float(F.cross_entropy(logits, targets, reduction="sum"))
        scores.append((nats, logits.argmax(1).equal(targets)))
    return scores
