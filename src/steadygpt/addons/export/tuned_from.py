"""Finding the base: the model that a fine-tune started from.

An export needs the base to credit it, and to measure how much of the tuning outlasts rounding. A
checkpoint's `extras` is what steadygpt adds to Lightning's entries, like the run's settings.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from steadygpt.addons.pretrained import hub
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.addons.pretrained.hf_import import WEIGHTS
from steadygpt.errors import UserError
from steadygpt.inference.base_model import starting_weights, starting_weights_for, weights_hash
from steadygpt.inference.loading import open_model
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.names import model_path
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support.places import Place


def base_name(stored: StoredModel) -> str | None:
    """Return the name of the model that a run was tuned from (`model.init_from`), or None.

    A run under a user's own Trainer does not record it.
    """
    if not isinstance(stored, Checkpoint):
        return None
    return stored.extras.get("settings", {}).get("model", {}).get("init_from")


def base_paths(stored: StoredModel) -> list[Path]:
    """Return the local files or folders that may be the base. For a hub model there are none.

    A relative name is looked up from where the run began, and from the current folder, in case the
    run and its base have moved together.
    """
    name = base_name(stored)
    if not (isinstance(stored, Checkpoint) and name and Place(name).is_local):
        return []
    path = Place(name).path()
    from_the_run = Path(stored.extras.get("working_dir", ""), path).resolve()
    from_here = path.resolve()
    distinct = dict.fromkeys([from_the_run, from_here])
    return [candidate for candidate in distinct if candidate.exists()]


def weights_before_tuning(checkpoint: Checkpoint, trained: Weights) -> Weights | None:
    """Return `trained` with the values of the base model, from before fine-tuning, put back.

    What the base lacks, like a new layer or a new token's row, stays as it was trained. Return None
    if the run has no base, or the base is gone or has changed.
    """
    # A LoRA run's `stored_weights` are the unchanged base, with the adapters under other names.
    base = checkpoint.stored_weights if checkpoint.has_adapters else _base_weights(checkpoint)
    if base is None:
        return None
    weights = dict(trained)
    for name in trained.keys() & base.keys():
        before = base[name]
        after = trained[name]
        if before.shape == after.shape:
            weights[name] = before
        elif before.ndim == after.ndim and before.shape[1:] == after.shape[1:]:
            # Only the count of rows differs, as with another vocabulary or context. Cut the base's
            # rows to the trained count, or fill them up with the trained rows that follow.
            rows_from_base = before[: len(after)]
            added_rows = after[len(before) :]
            weights[name] = torch.cat([rows_from_base, added_rows])
    return weights


def _base_weights(checkpoint: Checkpoint) -> Weights | None:
    """Return the base's weights, or None if the base is gone or has changed since the run began."""
    # Opening a damaged base raises `UserError`, and looking up a path in the hub's cache may raise
    # `ValueError`. Either way the export goes on without the base.
    with suppress(UserError, ValueError):
        for base in _models_named_as_base(checkpoint):
            if _began_with(checkpoint, base):
                return base.weights
    return None


def _models_named_as_base(checkpoint: Checkpoint) -> Iterator[StoredModel]:
    """Open each folder, run or cached hub model that `model.init_from` may mean. Fetch nothing."""
    name = base_name(checkpoint)
    if not (name and Place(name).is_local):
        return  # no base, or a URL. A hub name has the form of a local path, so it passes
    # A name that is no path may be a run's name, which `model_path` looks up.
    for path in base_paths(checkpoint) or [Path(model_path(name))]:
        if path.exists():
            yield open_model(path)
    weight_files = (WEIGHTS, f"{WEIGHTS}.index.json")  # a single file, or the index of shards
    if any(hub.is_fetched(name, file) for file in weight_files):
        yield open_model(name)


def _began_with(checkpoint: Checkpoint, base: StoredModel) -> bool:
    """Tell whether the run began with the weights of `base`, and not others of the same name.

    The run hashed its weights before the first step. So prepare the base's weights as the run did,
    with rows for any new tokens, and hash them in the same order.
    """
    network: GPT | FamilyNetwork
    if checkpoint.family:  # a model that is not our GPT, like a Gemma
        network = checkpoint.family.build()
        weights = starting_weights_for(network, base)
    else:
        with torch.device("meta"):  # only the names and their order are wanted
            network = GPT(checkpoint.base_architecture)
        weights = starting_weights(base, checkpoint.base_architecture)
    names = [name for name, _ in network.named_parameters()]
    if not all(name in weights for name in names):
        return False
    recorded_hash = checkpoint.extras.get("initial_weights_sha256")
    return weights_hash(weights[name] for name in names) == recorded_hash
