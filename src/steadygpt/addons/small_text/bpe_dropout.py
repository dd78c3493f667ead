"""BPE dropout: the same text in smaller tokens, so that a model learns how its tokens are spelled.

Provilkov et al. (arXiv 1910.13267) skip merges while they encode. Undoing merges afterwards needs
only the cached tokens, so any window can be cut anew as it is read.
"""

import json

import numpy as np

from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import merge_pairs
from steadygpt.data.tokens.windows import Indices

NO_PART = -1


class BpeDropout:
    """Splits random tokens of a window into the two that each was merged from."""

    share_of_run = 0.7  # the rest trains on the plain tokens, which the model will be used with

    def __init__(self, tokenizer: Tokenizer, rate: float) -> None:
        self.rate = rate
        self.parts = _merged_from(tokenizer)  # (vocab_size, 2)
        self.has_merges = bool(self.parts.max() > NO_PART)

    def __call__(self, tokens: Indices, seed: tuple[int, ...]) -> Indices:
        """Split each token with a chance of `rate` into the two tokens that it was merged from.

        The new parts may be split in turn, until a round splits no token.
        `tokens` is one window's ids, (length,). The result spells the same text, and may be longer.
        """
        generator = np.random.default_rng(seed)
        # Each token gets one chance to be split. After a round, only the new parts are untried.
        is_untried = np.ones(len(tokens), bool)
        while True:
            # `self.parts[id]` is the pair of ids that a token was merged from, or `NO_PART` twice.
            has_parts = self.parts[tokens, 0] > NO_PART
            is_split = is_untried & has_parts & (generator.random(len(tokens)) < self.rate)
            if not is_split.any():
                return tokens
            new_parts = self.parts[tokens[is_split]].ravel()
            # Double each split token to make room, and overwrite the pair with the token's parts:
            # [a, bc, d] becomes [a, bc, bc, d], and then [a, b, c, d].
            copies = np.where(is_split, 2, 1)
            tokens = np.repeat(tokens, copies)
            is_new_part = np.repeat(is_split, copies)
            tokens[is_new_part] = new_parts
            is_untried = is_new_part


def _merged_from(tokenizer: Tokenizer) -> Indices:
    """Return the two tokens that each token was merged from, as (vocab_size, 2).

    A token that no merge makes, or a special one, has `NO_PART` twice.
    """
    spec = json.loads(tokenizer.definition)
    vocab = spec["model"]["vocab"]
    merges = merge_pairs(spec) if "merges" in spec["model"] else []
    parts = np.full((tokenizer.vocab_size, 2), NO_PART)
    for merge in reversed(merges):  # so that the first merge which makes a token is the one kept
        left, _, right = merge.partition(" ")
        if {left, right, left + right} <= vocab.keys():
            parts[vocab[left + right]] = vocab[left], vocab[right]
    parts[list(tokenizer.special_ids)] = NO_PART
    return parts
