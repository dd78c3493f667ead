"""Whether a network gives the same logits with its KV cache as without.

A GPT's cache keeps only keys and values. So it gives wrong logits if the user has added a part that
looks back in another way, like a convolution. Generation then does without the cache.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn

from steadygpt.model.architecture import Architecture
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import LARGEST_LOGIT, evaluating, finite_logits, rounding_of
from steadygpt.model.protocol import is_stock, miniature, splits_at_head

SINGLE_STEPS = 2  # how many of the last tokens go through the cache one at a time
_NOISE_STD = 0.1  # of the noise that is added to a tiny GPT's weights


def cache_holds(network: GPT | FamilyNetwork, length: int) -> bool:
    """Tell whether using the KV cache leaves the logits the same, for up to `length` tokens."""
    # For a GPT with no part replaced, it is enough that a tiny copy passes, which is much quicker.
    if isinstance(network, GPT) and is_stock(network) and _holds_in_miniature(network.shape):
        return True
    return _gives_same_logits(network, length)


@lru_cache(maxsize=8)
def _holds_in_miniature(shape: Architecture) -> bool:
    """Tell whether the cache gives the right logits in a tiny GPT with the same parts as `shape`.

    This is a cheap test of whether a user's edit of `gpt.py` has broken the cache.
    """
    try:
        gpt = miniature(shape)
    except Exception:  # edited code may work only at the real sizes, so the real GPT is tried next
        return False
    # Add noise to the weights. A layer whose weights start at zero would not affect the logits.
    generator = torch.Generator().manual_seed(0)
    for weight in gpt.parameters():
        noise = torch.randn(weight.shape, generator=generator, device="cpu")
        weight.data.add_(noise, alpha=_NOISE_STD)
    return _gives_same_logits(gpt, gpt.shape.context_length)


@torch.no_grad()
def _gives_same_logits(network: GPT | FamilyNetwork, length: int) -> bool:
    """Compare the logits of random tokens, read through the cache and read in one pass."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(network.shape.vocab_size, (1, length), generator=generator, device="cpu")
    # As in generation, the start is read at once and the end token by token.
    single_steps = min(SINGLE_STEPS, length - 1)
    piece_lengths = [length - single_steps] + [1] * single_steps

    with evaluating(network) as device:
        tokens = tokens.to(device)
        pieces = tokens.split(piece_lengths, dim=1)
        caches = network.new_caches()
        try:
            # Both are (pieces, vocabulary): the logits after each piece's last token.
            cached = torch.cat([network.next_logits(piece, caches) for piece in pieces])
            expected = _last_logits(network, tokens, len(pieces))
        except Exception:  # for example, the user's `forward` may not accept caches
            return False

    cached = finite_logits(cached)
    expected = finite_logits(expected)
    # Allow the rounding error of the weights' dtype, relative to the logits' size. Clamp them
    # first: a huge negative logit that masks out a token would inflate the tolerance.
    logits_size = expected.clamp(-LARGEST_LOGIT, LARGEST_LOGIT).norm()
    tolerance = rounding_of(network) * logits_size
    return bool((cached - expected).norm() <= tolerance)


def _last_logits(network: nn.Module, tokens: Tensor, count: int) -> Tensor:
    """Read tokens (1, time) in one pass, and return the last logits (count, vocabulary)."""
    if splits_at_head(network):  # the head can be called separately, on just those positions
        return network.head(network.features(tokens)[0, -count:])
    return network(tokens)[0, -count:]
