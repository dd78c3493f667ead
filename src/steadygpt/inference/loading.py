"""Opening any MODEL: a run folder, a checkpoint, a Hugging Face folder or a hub name."""

import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import nn

from steadygpt.addons.pretrained.hf_import import HuggingFaceModel
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import takes_shape
from steadygpt.runs.checkpoint import Checkpoint, read_best
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.kept_code import OTHER_LOGITS, OTHER_WEIGHTS, another_model, how_to_restore
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import model_path, require_model
from steadygpt.runs.shards import whole
from steadygpt.support import display
from steadygpt.support.devices import choose_device
from steadygpt.support.places import Place

# Both have `path`, `architecture`, `tokenizer`, `weights` and `start_token`.
StoredModel = Checkpoint | HuggingFaceModel
Network = str | Callable[..., nn.Module]  # a class, or its dotted name


def open_model(model: str | Path) -> StoredModel:
    """Open a model by its name, path or URL. A `Path` is never taken for a name."""
    model = str(model) if isinstance(model, Path) else model_path(model)
    path = fetched(model, "one")
    if (path / "config.json").is_file():
        return HuggingFaceModel(str(path))
    if (path / "adapter_config.json").is_file():
        raise UserError(f"{model} is a PEFT adapter. Name its run, or a model with it merged in.")
    if path.suffix in (".gguf", ".safetensors", ".bin") and path.is_file():
        raise UserError(f"{model} cannot be opened alone. Name a run or a Hugging Face folder.")
    if path.exists():
        return read_best(path)
    if Place(model).scheme:
        raise UserError(f"There is no model at {Place(model)}. Check the address.")
    require_model(model)
    return HuggingFaceModel(model)


def load(model: str | Path, device: str = "auto", network: Network | None = None) -> LanguageModel:
    """A run folder (its best checkpoint), a checkpoint, a Hugging Face folder or a hub name.

    `network` is the class, or its dotted name, for a run that trained a network of your own.
    """
    return build(open_model(model), choose_device(device), network)


def is_own(stored: StoredModel) -> TypeGuard[Checkpoint]:
    return isinstance(stored, Checkpoint) and not stored.holds_gpt


def require_own(stored: StoredModel) -> Checkpoint:
    if not is_own(stored):
        raise UserError(f"{stored.name} holds the built-in GPT. Leave --network out.")
    return stored


def context_length_of(stored: StoredModel, own_network: Network | None = None) -> int:
    if not own_network:
        return stored.architecture.context_length
    checkpoint = require_own(stored)
    if checkpoint.has_shape:
        return checkpoint.base_architecture.context_length
    return _hyperparameters(checkpoint)["context_length"]


def build(
    stored: StoredModel, device: torch.device, own_network: Network | None = None
) -> LanguageModel:
    if own_network:
        network = build_own(require_own(stored), own_network)
    else:
        with fitting_weights(stored):
            network = GPT.from_weights(stored.architecture, stored.weights)
    require_itself(stored, network.to(device))
    context_length = context_length_of(stored, own_network)
    return LanguageModel(network.eval(), stored.tokenizer, context_length, stored.start_token)


def other_network(stored: StoredModel, sign: str = OTHER_LOGITS) -> UserError:
    """Return the refusal of a network that is not the stored one."""
    extras = stored.ours if isinstance(stored, Checkpoint) else {}
    return another_model(stored.name, extras, stored.path, sign)


def require_itself(stored: StoredModel, network: nn.Module) -> None:
    if stored.probe and not stored.probe.accepts_network(network):
        raise other_network(stored)


@contextmanager
def fitting_weights(stored: StoredModel) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_misfit(error):
            raise
        raise other_network(stored, OTHER_WEIGHTS) from None


def is_misfit(error: BaseException) -> bool:
    """torch has no class for it."""
    return isinstance(error, RuntimeError) and "in loading state_dict" in str(error)


def conventions_of(base: StoredModel) -> Conventions:
    """What a model that is trained on from `base` inherits."""
    return replace(base.tokenizer.conventions, start_token=base.start_token)


def import_class(name: str) -> Callable[..., nn.Module]:
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's file
        remedy = (
            "Name it as my_file.MyClass, with my_file.py in the current folder or on Python's path."
        )
        if place := _place_in_file(error):
            remedy = f"Mend {place}."
        cause = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        raise UserError(f"Could not import {name} ({cause}). {remedy}") from None


def _place_in_file(error: Exception) -> str | None:
    """None if the fault is in the name, and no file was reached."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, frame.lineno) for frame in frames if frame.name == "<module>"]
    if isinstance(error, SyntaxError) and error.filename:
        places.insert(0, (error.filename, error.lineno))
    return next((f"{display.short(Path(file))}, line {line}" for file, line in places), None)


def _hyperparameters(checkpoint: Checkpoint) -> dict[str, Any]:
    """A module of the user's own may have saved none."""
    data = checkpoint.ours.get("settings", {}).get("data", {})
    sizes = {
        "vocab_size": checkpoint.tokenizer.vocab_size,
        "context_length": data.get("context_length"),
    }
    return sizes | checkpoint.contents.get("hyper_parameters", {})


def _module_arguments(checkpoint: Checkpoint, kind: Any) -> dict[str, Any]:
    """What the command line gave it, or else its hyperparameters, without any class."""
    stated, saved = checkpoint.ours.get("settings", {}).get("model"), _hyperparameters(checkpoint)
    names = [*(saved if stated is None else stated), "vocab_size", "context_length"]
    values = {k: v for k, v in (stated or {}).items() if not isinstance(v, dict)} | saved
    taken = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    kept = values.keys() - {"class_path", "network"}
    return {name: values[name] for name in names if name in kept and (takes_any or name in taken)}


def network_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    saved = checkpoint.ours.get("settings", {}).get("model", {}).get("network")
    return saved.get("init_args", {}) if isinstance(saved, dict) else {}


def class_for(checkpoint: Checkpoint, network: Network) -> Callable[..., nn.Module]:
    """Import the class. The kept copy of its file is offered, and only the user may choose it."""
    try:
        return import_class(network) if isinstance(network, str) else network
    except UserError as error:
        error.args = (f"{error}\n{_way_to_its_code(checkpoint)}",)
        raise


def _way_to_its_code(checkpoint: Checkpoint) -> str:
    return how_to_restore(checkpoint.ours, RunFolder.holding(checkpoint.path))


def build_own(checkpoint: Checkpoint, network: Network) -> nn.Module:
    """A network or a LightningModule, with the arguments that the run gave it."""
    make = class_for(checkpoint, network)
    arguments = network_arguments(checkpoint) if isinstance(make, type) else {}
    weights = checkpoint.weights
    try:
        if hasattr(make, "training_step"):
            weights = whole(checkpoint.contents["state_dict"])
            built = make(**_module_arguments(checkpoint, make))
            built.configure_model()  # type: ignore[operator]
        elif takes_shape(make):
            built = make(checkpoint.base_architecture, **arguments)
        else:
            sizes = _hyperparameters(checkpoint)
            built = make(sizes["vocab_size"], sizes["context_length"], **arguments)
        built.load_state_dict(weights)
    except (TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(
            f"That network does not fit {checkpoint.path}: {cause}. "
            "Name the one that was trained, with the same arguments.\n"
            f"{_way_to_its_code(checkpoint)}"
        ) from None
    return built
