"""Whether a GPT gives the same logits with its KV cache as without.

The cache keeps keys and values alone, so it fails a block that looks back in any other way.
"""

from functools import lru_cache

import torch

from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import LARGEST_LOGIT, evaluating, finite_logits, rounding_of
from steadygpt.model.protocol import is_stock, miniature

SINGLE_STEPS = 2  # how many of the last tokens go through the cache one at a time


def cache_holds(gpt: GPT, length: int) -> bool:
    """Tell whether the cache is right for texts of up to `length` tokens, with these weights."""
    if is_stock(gpt) and _holds_in_miniature(gpt.shape):
        return True
    return _gives_same_logits(gpt, length)


@lru_cache(maxsize=8)
def _holds_in_miniature(shape: Architecture) -> bool:
    """Try the cache on a tiny GPT, which shows an edit of `gpt.py` at next to no cost."""
    try:
        gpt = miniature(shape)
    except Exception:  # an edit may fit only the real widths
        return False
    # Add noise to the weights, so that a part that starts at zero counts too.
    generator = torch.Generator().manual_seed(0)
    for weight in gpt.parameters():
        noise = torch.randn(weight.shape, generator=generator, device="cpu")
        weight.data.add_(noise, alpha=0.1)
    return _gives_same_logits(gpt, gpt.shape.context_length)


@torch.no_grad()
def _gives_same_logits(gpt: GPT, length: int) -> bool:
    """Compare the logits of random tokens, read through the cache and read in one pass."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(gpt.shape.vocab_size, (1, length), generator=generator, device="cpu")
    # As in generation, the start is read at once and the end token by token.
    single_steps = min(SINGLE_STEPS, length - 1)
    piece_lengths = [length - single_steps] + [1] * single_steps

    with evaluating(gpt) as device:
        tokens = tokens.to(device)
        pieces = tokens.split(piece_lengths, dim=1)
        caches = gpt.new_caches()
        try:
            cached = torch.cat([gpt.next_logits(piece, caches) for piece in pieces])
            expected = gpt(tokens)[0, -len(pieces) :]  # (pieces, vocabulary)
        except Exception:  # like a `forward` that takes no caches
            return False

    cached = finite_logits(cached)
    expected = finite_logits(expected)
    tolerance = rounding_of(gpt) * expected.clamp(-LARGEST_LOGIT, LARGEST_LOGIT).norm()
    return bool((cached - expected).norm() <= tolerance)
