"""The weights that a run starts from: those of a fine-tune's base, and their hash."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from steadygpt.model.architecture import Architecture
from steadygpt.seams.models import StoredModel


def starting_weights(base: StoredModel, shape: Architecture) -> dict[str, Tensor]:
    """Return the base's weights, with a row added for each token that is new in `shape`.

    A chat template's new token starts as the mean of the others, which disturbs the least.
    The last ends an answer, and starts as the end of a text, so that the model soon learns to stop.
    """
    weights = dict(base.weights)
    for name in {"token_embedding.weight", "head.weight"} & weights.keys():
        new_tokens = shape.vocab_size - len(weights[name])
        if new_tokens <= 0:
            continue
        old_rows = weights[name].float()  # (vocab, emb_dim)
        rows = torch.cat([old_rows, old_rows.mean(0).expand(new_tokens, -1)])
        if base.has_tokenizer and base.tokenizer.end_of_text < len(old_rows):
            rows[-1] = old_rows[base.tokenizer.end_of_text]
        weights[name] = rows
    return weights


def weights_hash(weights: Iterable[Tensor]) -> str:
    """Return the SHA-256 of these weights' values in fp32, in this order."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
