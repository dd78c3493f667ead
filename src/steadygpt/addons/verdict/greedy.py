"""Which tokens of some training text a model would write itself, taking its likeliest each time.

Greedy writing goes on with a text for as long as the likeliest next token is the true one. So one
forward pass over the text shows all that the model would recite of it, and nothing is sampled.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steadygpt.addons.verdict.spans import Flags
from steadygpt.data.tokens.tokenizer import Tokens
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.probe import evaluating
from steadygpt.model.protocol import splits_at_head
from steadygpt.training.distributed import is_sharded_network

LEAD_IN_TOKENS = 32  # that stand before a repeated line, and before each window's first new token
BATCH_TOKENS = 1024


class Excerpt(NamedTuple):
    """Some training tokens, of which the model is to write those that are compared."""

    tokens: Tokens
    is_compared: Flags
    is_chat: bool = False


class _Window(NamedTuple):
    """A part of an excerpt that fits the model's context."""

    excerpt_number: int
    inputs: Tensor  # (time,)
    positions: Tokens  # in the excerpt, of the tokens that the last outputs predict


def right_tokens(model: LanguageModel, excerpts: list[Excerpt]) -> list[Flags]:
    """Flag each excerpt's compared tokens that are the argmax after the true ones before them."""
    windows: list[_Window] = []
    for number, excerpt in enumerate(excerpts):
        windows += _cut_into_windows(model, excerpt, number)

    is_right = [np.zeros(len(excerpt.tokens), bool) for excerpt in excerpts]
    for window, predicted in _predict(model, windows):
        excerpt = excerpts[window.excerpt_number]
        is_same = predicted == excerpt.tokens[window.positions]
        is_compared = excerpt.is_compared[window.positions]
        is_right[window.excerpt_number][window.positions] = is_same & is_compared
    return is_right


def _cut_into_windows(model: LanguageModel, excerpt: Excerpt, number: int) -> Iterator[_Window]:
    """Cut an excerpt into windows that together predict each token but the first, once.

    A window begins with the last tokens of the one before, its lead-in, so that its first new token
    has some context. `number` is the excerpt's place in the caller's list.
    """
    lead_in_tokens = min(LEAD_IN_TOKENS, model.context_length // 2)
    # All positions count from the excerpt's start. The input at position p predicts p + 1.
    last_position = len(excerpt.tokens) - 1
    first_input = 0
    first_predicted = 1
    while first_predicted <= last_position:
        last_predicted = min(first_input + model.context_length, last_position)
        inputs = torch.tensor(excerpt.tokens[first_input:last_predicted].tolist())
        if model.tokenizer.opening and not excerpt.is_chat:
            # As in training, the BOS (`opening`) replaces plain text's first token, not a chat's.
            inputs[0] = model.tokenizer.opening[0]
        yield _Window(number, inputs, np.arange(first_predicted, last_predicted + 1))
        first_predicted = last_predicted + 1
        first_input = last_predicted - lead_in_tokens


def _predict(model: LanguageModel, windows: list[_Window]) -> list[tuple[_Window, Tokens]]:
    """Run the windows in batches, and pair each with the likeliest tokens at its positions.

    The pairs do not come in the order of `windows`.
    """
    # A batch takes the longest windows that are left, and so has little padding.
    waiting = sorted(windows, key=lambda window: len(window.inputs))
    predictions = []
    with torch.no_grad(), evaluating(model.network) as device:
        while waiting:
            longest_length = len(waiting[-1].inputs)
            batch_size = max(1, BATCH_TOKENS // longest_length)
            batch = [waiting.pop() for _ in range(min(batch_size, len(waiting)))]
            inputs = pad_sequence([window.inputs for window in batch], batch_first=True)
            likeliest = _likeliest(model.network, inputs.to(device), model.tokenizer.vocab_size)
            for window, row in zip(batch, likeliest.cpu().numpy(), strict=True):
                # A row has outputs for tokens that only give context, then the wanted outputs, and
                # then padding.
                padding_start = len(window.inputs)
                wanted_start = padding_start - len(window.positions)
                predictions.append((window, row[wanted_start:padding_start]))
    return predictions


def _likeliest(network: nn.Module, inputs: Tensor, vocab_size: int) -> Tensor:
    """Return the likeliest next token, (batch, time), for inputs (batch, time).

    Logits beyond `vocab_size` are padding, and are never chosen.
    """
    # The head can be called on its own only if the network offers that, and FSDP has not sharded
    # the weights, which it gathers only in `forward`.
    if is_sharded_network(network) or not splits_at_head(network):
        return network(inputs)[..., :vocab_size].argmax(-1)
    # A long chat's logits would take gigabytes at once, so the head gets a few positions at a time.
    positions_at_once = max(1, BATCH_TOKENS // len(inputs))
    chunks = network.features(inputs).split(positions_at_once, dim=1)
    return torch.cat([network.head(chunk)[..., :vocab_size].argmax(-1) for chunk in chunks], dim=1)
