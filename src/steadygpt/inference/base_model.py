"""Finding the model that a fine-tune started from."""

from contextlib import suppress
from pathlib import Path

import torch

from steadygpt.data import hub
from steadygpt.errors import UserError
from steadygpt.inference.hf_format import Weights
from steadygpt.inference.hf_import import WEIGHTS
from steadygpt.inference.loading import StoredModel, open_model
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
    base = checkpoint.stored_weights if checkpoint.lora else _weights_at_hand(checkpoint)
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


def _weights_at_hand(checkpoint: Checkpoint) -> Weights | None:
    """Reads the base from a local folder, a run or the hub's cache. None is downloaded for this."""
    name = init_from(checkpoint)
    if not (name and Place(name).is_local):
        return None
    with suppress(UserError, ValueError):  # it is damaged, or its path is no name for the hub
        for path in base_paths(checkpoint) or [Path(model_path(name))]:
            if path.exists():
                return open_model(path).weights
        if any(hub.is_fetched(name, file) for file in (WEIGHTS, f"{WEIGHTS}.index.json")):
            return open_model(name).weights
    return None
