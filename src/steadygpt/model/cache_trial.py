"""Whether a GPT gives the same logits with its KV cache as without.

The cache keeps keys and values alone, so it fails a block that looks back in any other way.
"""

from functools import lru_cache

import torch

from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import evaluating, rounding_of
from steadygpt.model.protocol import is_stock, miniature

SINGLE_STEPS = 2


def cache_holds(gpt: GPT, length: int) -> bool:
    """For texts of up to `length` tokens, with the weights as they are now."""
    if is_stock(gpt) and _holds_in_miniature(gpt.shape):
        return True
    return _agrees(gpt, length)


@lru_cache(maxsize=8)
def _holds_in_miniature(shape: Architecture) -> bool:
    """The stock GPT's source may have been edited, and this shows it at next to no cost."""
    try:
        gpt = miniature(shape)
    except Exception:  # an edit may fit only the real widths
        return False
    draws = torch.Generator().manual_seed(0)
    for weight in gpt.parameters():  # so that a part that starts at zero counts too
        weight.data.add_(torch.randn(weight.shape, generator=draws, device="cpu"), alpha=0.1)
    return _agrees(gpt, gpt.shape.context_length)


@torch.no_grad()
def _agrees(gpt: GPT, length: int) -> bool:
    """Reads the start of a sequence at once and its end token by token, as generation does."""
    draws = torch.Generator().manual_seed(0)
    tokens = torch.randint(gpt.shape.vocab_size, (1, length), generator=draws, device="cpu")
    steps = min(SINGLE_STEPS, length - 1)
    with evaluating(gpt) as device:
        tokens, caches = tokens.to(device), gpt.new_caches()
        pieces = tokens.split([length - steps] + [1] * steps, dim=1)
        try:
            cached = torch.cat([gpt.next_logits(piece, caches) for piece in pieces])
            expected = gpt(tokens)[0, -len(pieces) :]  # (pieces, vocabulary)
        except Exception:  # like a `forward` that takes no caches
            return False
    # A network may bar a token with -inf.
    cached, expected = (each.float().nan_to_num(0.0, 0.0, 0.0) for each in (cached, expected))
    size = expected.clamp(-100, 100).norm()  # a larger logit only bars a token, too
    return bool((cached - expected).norm() <= rounding_of(gpt) * size)
