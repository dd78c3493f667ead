"""The weights that a run starts from: those of a fine-tune's base, and their hash.

The *base* is the stored model of `model.init_from`. A fine-tune may have more tokens than its base,
since a chat template can add some.
"""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from steadygpt.model.architecture import Architecture
from steadygpt.model.family import FamilyNetwork

if TYPE_CHECKING:
    from steadygpt.seams.stored_model import StoredModel


def starting_weights(base: "StoredModel", shape: Architecture) -> dict[str, Tensor]:
    """Return the weights of `base`, the GPT to fine-tune, grown to `shape.vocab_size` tokens."""
    weights = dict(base.weights)
    # These are the weights with a row for each token. `&` keeps those that the base has.
    for name in {"token_embedding.weight", "head.weight"} & weights.keys():
        weights[name] = _with_new_rows(weights[name], shape.vocab_size, base)
    return weights


def starting_weights_for(network: FamilyNetwork, base: "StoredModel") -> dict[str, Tensor]:
    """Do as `starting_weights` does, for a `network` of another architecture than our GPT.

    Its weights have other names, so those with a row for each token are found by their size.
    """
    weights = dict(base.weights)
    vocab_size = network.shape.vocab_size
    for name, wanted in network.state_dict().items():
        if name in weights and wanted.shape[:1] == (vocab_size,):
            weights[name] = _with_new_rows(weights[name], vocab_size, base)
    return weights


def _with_new_rows(weight: Tensor, vocab_size: int, base: "StoredModel") -> Tensor:
    """Extend a weight (vocab, ...) to `vocab_size` rows, for the tokens of a chat template.

    A new row starts as the mean of the old ones, which disturbs the model least. The last new token
    is the one that ends an answer. Its row starts as that of end-of-text, so that the model soon
    learns to stop.
    """
    new_tokens = vocab_size - len(weight)
    if new_tokens <= 0:
        return weight
    old_rows = weight.float()
    new_rows = old_rows.mean(0).expand(new_tokens, *weight.shape[1:])
    rows = torch.cat([old_rows, new_rows])
    if base.has_tokenizer and base.tokenizer.end_of_text < len(old_rows):
        rows[-1] = old_rows[base.tokenizer.end_of_text]
    return rows


def weights_hash(weights: Iterable[Tensor]) -> str:
    """Return the SHA-256 of these weights' values in fp32, in this order.

    A run records it for its initial weights, so that an export can tell which model was fine-tuned.
    """
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
