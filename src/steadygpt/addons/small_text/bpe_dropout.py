"""BPE dropout: the same text in smaller tokens, so that a model learns how its tokens are spelled.

Provilkov et al. (arXiv 1910.13267) skip merges while they encode. Undoing merges afterwards needs
only the cached tokens, so any window can be cut anew as it is read.
"""

import json

import numpy as np

from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import merge_pairs
from steadygpt.data.tokens.windows import Indices

SHARE_OF_RUN = 0.7  # the rest trains on the plain tokens, which the model will be used with


class BpeDropout:
    def __init__(self, tokenizer: Tokenizer, rate: float) -> None:
        spec = json.loads(tokenizer.definition)
        vocab = spec["model"]["vocab"]
        self.rate = rate
        self.parts = np.full((tokenizer.vocab_size, 2), -1)  # what each token was merged from
        for pair in reversed(merge_pairs(spec) if "merges" in spec["model"] else []):
            left, _, right = pair.partition(" ")
            if {left, right, left + right} <= vocab.keys():
                self.parts[vocab[left + right]] = vocab[left], vocab[right]
        self.parts[list(tokenizer.special_ids)] = -1
        self.has_merges = bool(self.parts.max() >= 0)

    def __call__(self, tokens: Indices, seed: tuple[int, ...]) -> Indices:
        """Each token falls into its two parts at the rate, and so may each of those."""
        draw, is_new = np.random.default_rng(seed), np.ones(len(tokens), bool)
        while True:
            splits = is_new & (self.parts[tokens, 0] >= 0) & (draw.random(len(tokens)) < self.rate)
            if not splits.any():
                return tokens
            parts = self.parts[tokens[splits]].ravel()
            tokens, is_new = np.repeat(tokens, 1 + splits), np.repeat(splits, 1 + splits)
            tokens[is_new] = parts
