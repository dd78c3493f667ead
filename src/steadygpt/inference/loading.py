"""Opening any MODEL, and building it: a run, a checkpoint, or what an add-on opens.

Opening finds a model and reads what describes it, as a `StoredModel`. Building makes its network.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import torch
from torch import nn

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.family import Shape
from steadygpt.runs.checkpoint import Checkpoint, read_best
from steadygpt.runs.locating import fetched
from steadygpt.seams.models import OpensModels
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support.devices import choose_device
from steadygpt.support.places import Place

Network = str | Callable[..., nn.Module]  # a class, or its dotted name


def load(model: str | Path, device: str = "auto", network: Network | None = None) -> LanguageModel:
    """Load a run folder (its best checkpoint), a checkpoint, a Hugging Face folder or a hub name.

    `network` is the class, or its dotted name, for a run that trained a network of your own.
    """
    return build(open_model(model), choose_device(device), network)


def open_model(model: str | Path) -> StoredModel:
    """Open a model by its name, path or URL. A `Path` is never taken for a run's name."""
    from steadygpt.runs.names import model_path, require_model

    model = str(model) if isinstance(model, Path) else model_path(model)  # a run's name to a path
    path = fetched(model, "one")  # of a remote run, only one checkpoint is fetched
    if path.exists():
        name = str(path)
    elif Place(model).scheme:  # it is a URL, which `Place` prints without any password
        raise UserError(f"There is no model at {Place(model)}. Check the address.")
    else:  # it may still be a name on the hub
        require_model(model)  # raises unless an add-on knows the name
        name = model
    for addon in seams.addons_with(OpensModels):
        if addon.knows_model(name):
            return addon.open_model(name)
    _refuse_other_formats(model, path)
    return read_best(path)


def _refuse_other_formats(model: str, path: Path) -> None:
    """Refuse a model that no add-on has opened, and that is plainly no run or checkpoint."""
    if (path / "config.json").is_file():
        # The add-on "pretrained" opens these, so it is missing. `Place` hides a URL's password.
        raise seams.refusal("pretrained", f"The Hugging Face folder {Place(model)}")
    if (path / "adapter_config.json").is_file():
        raise UserError(f"{model} is a PEFT adapter. Name its run, or a model with it merged in.")
    if path.suffix in (".gguf", ".safetensors", ".bin") and path.is_file():
        raise UserError(f"{model} cannot be opened alone. Name a run or a Hugging Face folder.")


def build(
    stored: StoredModel, device: torch.device, own_network: Network | None = None
) -> LanguageModel:
    """Build a model's network on the device, check that it is that model, and add the tokenizer."""
    if own_network:  # the user's class, as named by `--network`
        from steadygpt.inference.own_network import build_own

        network = build_own(require_own(stored), own_network)
    else:
        with _refusing_misfit(stored):
            network = stored.build_network()
    # This moves the network, and refuses it unless it gives the logits saved with the model.
    require_recorded_logits(stored, network.to(device))
    context_length = context_length_of(stored, own_network)
    return LanguageModel(
        network.eval(),
        stored.tokenizer,
        context_length,
        stored.start_token,
        is_for_inference=not own_network,
    )


def is_own(stored: StoredModel) -> TypeGuard[Checkpoint]:
    """Tell whether this is a checkpoint of the user's own network, and not of a built-in one."""
    return isinstance(stored, Checkpoint) and not stored.is_stock


def require_own(stored: StoredModel) -> Checkpoint:
    """Return the checkpoint of the user's own network, or refuse `--network` for this model."""
    if not is_own(stored):
        network = f"{stored.family.name} model" if stored.family else "GPT"
        raise UserError(f"{stored.name} holds the built-in {network}. Leave --network out.")
    return stored


def context_length_of(stored: StoredModel, own_network: Network | None = None) -> int:
    """Return the most tokens that the model reads at once, without building it.

    `own_network` is the class that `--network` names, if any. If its architecture is unknown to
    us, the length is the one that the run trained with.
    """
    if not own_network:
        return stored.context_length
    checkpoint = require_own(stored)
    if checkpoint.has_shape:  # our GPT or another supported architecture, perhaps modified
        return checkpoint.base_shape.context_length
    from steadygpt.inference.own_network import hyperparameters

    return hyperparameters(checkpoint)["context_length"]


def base_shape_of(stored: StoredModel) -> Shape:
    """Return a model's sizes and options: its `family` if it is not our GPT, or else the GPT's."""
    return stored.family or stored.base_architecture


def conventions_of(base: StoredModel) -> Conventions:
    """Return the special tokens and the template that a fine-tune of `base` inherits."""
    return replace(base.tokenizer.conventions, start_token=base.start_token)


def require_recorded_logits(stored: StoredModel, network: nn.Module) -> None:
    """Refuse a rebuilt network that does not give the sample logits (`probe`) saved with the model.

    Other logits mean that the network's code has been edited since it was trained.
    """
    if stored.probe and not stored.probe.accepts_network(network):
        from steadygpt.runs.finding_code import OTHER_LOGITS

        raise other_network(stored, OTHER_LOGITS)


def other_network(stored: StoredModel, sign: str) -> UserError:
    """Return the error for a network that is not the one saved. `sign` is the symptom, in words."""
    from steadygpt.runs.finding_code import another_model

    # Our entries in the checkpoint, from which the error says how to restore the trained code.
    extras = stored.extras if isinstance(stored, Checkpoint) else {}
    return another_model(stored.name, extras, stored.path, sign)


@contextmanager
def _refusing_misfit(stored: StoredModel) -> Iterator[None]:
    """Turn torch's error about weights that do not fit the network into our refusal."""
    try:
        yield
    except RuntimeError as error:
        if not is_misfit(error):
            raise
        from steadygpt.runs.finding_code import OTHER_WEIGHTS

        raise other_network(stored, OTHER_WEIGHTS) from None


def is_misfit(error: BaseException) -> bool:
    """Tell whether this is `load_state_dict`'s error for weights that do not fit the network.

    torch raises a plain `RuntimeError`, so only the message shows it.
    """
    return isinstance(error, RuntimeError) and "in loading state_dict" in str(error)
