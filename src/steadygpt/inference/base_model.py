"""Finding the model that a fine-tune started from."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from steadygpt.addons.pretrained import hub
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.addons.pretrained.hf_import import WEIGHTS
from steadygpt.errors import UserError
from steadygpt.inference.loading import StoredModel, open_model
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.names import model_path
from steadygpt.support.places import Place


def init_from(stored: StoredModel) -> str | None:
    """Returns the base's name. A run under a user's own Trainer does not record it."""
    if not isinstance(stored, Checkpoint):
        return None
    return stored.ours.get("settings", {}).get("model", {}).get("init_from")


def base_paths(stored: StoredModel) -> list[Path]:
    """Returns where a local base is found.

    A relative path starts where the run began, or here if the two have moved together.
    """
    name = init_from(stored)
    if not (isinstance(stored, Checkpoint) and name and Place(name).is_local):
        return []
    paths = (Path(start, Place(name).path()) for start in (stored.ours.get("working_dir", ""), ""))
    return [path for path in dict.fromkeys(path.resolve() for path in paths) if path.exists()]


def weights_before_tuning(checkpoint: Checkpoint, trained: Weights) -> Weights | None:
    """Returns `trained` with the base's values put back, or None if no base is at hand.

    What the base lacks, like a new layer or a new token's row, stays as it was trained.
    """
    base = checkpoint.stored_weights if checkpoint.has_adapters else _weights_at_hand(checkpoint)
    if base is None:
        return None
    weights = dict(trained)
    for name in trained.keys() & base.keys():
        ours = trained[name]
        theirs = base[name]
        if theirs.shape == ours.shape:
            weights[name] = theirs
        elif theirs.ndim == ours.ndim and theirs.shape[1:] == ours.shape[1:]:
            weights[name] = torch.cat([theirs[: len(ours)], ours[len(theirs) :]])
    return weights


def starting_weights(source: StoredModel, shape: Architecture) -> Weights:
    """Returns the weights with which a fine-tune of this shape starts from `source`.

    A chat template's new token starts as the mean of the others, which disturbs the least.
    The last ends an answer, and starts as the end of a text, so that the model soon learns to stop.
    """
    weights = dict(source.weights)
    for name in {"token_embedding.weight", "head.weight"} & weights.keys():
        if (new := shape.vocab_size - len(weights[name])) > 0:
            old = weights[name].float()
            rows = torch.cat([old, old.mean(0).expand(new, -1)])
            if source.has_tokenizer and source.tokenizer.end_of_text < len(old):
                rows[-1] = old[source.tokenizer.end_of_text]
            weights[name] = rows
    return weights


def _weights_at_hand(checkpoint: Checkpoint) -> Weights | None:
    """Returns the base's weights, if they are still those that the run began with."""
    with suppress(UserError, ValueError):  # it is damaged, or its path is no name for the hub
        for base in _models_named_as_base(checkpoint):
            if _began_with(checkpoint, base):
                return base.weights
    return None


def _models_named_as_base(checkpoint: Checkpoint) -> Iterator[StoredModel]:
    """Opens local folders, runs and the hub's cache. No model is downloaded for this."""
    name = init_from(checkpoint)
    if not (name and Place(name).is_local):
        return
    for path in base_paths(checkpoint) or [Path(model_path(name))]:
        if path.exists():
            yield open_model(path)
    if any(hub.is_fetched(name, file) for file in (WEIGHTS, f"{WEIGHTS}.index.json")):
        yield open_model(name)


def _began_with(checkpoint: Checkpoint, base: StoredModel) -> bool:
    """Whether `base` gives the hash that the run took of its weights before the first step."""
    shape = checkpoint.base_architecture
    with torch.device("meta"):
        names = [name for name, _ in GPT(shape).named_parameters()]
    weights = starting_weights(base, shape)
    if not weights.keys() >= set(names):
        return False
    recorded = checkpoint.ours.get("initial_weights_sha256")
    return weights_hash(weights[name] for name in names) == recorded


def weights_hash(weights: Iterable[Tensor]) -> str:
    """Returns the SHA-256 of these weights' values in fp32, in this order."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
