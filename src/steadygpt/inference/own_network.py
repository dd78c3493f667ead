"""Building the network of a run that trained a class of the user's, which `--network` names."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from steadygpt.errors import UserError
from steadygpt.model.protocol import takes_shape
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.finding_code import how_to_restore
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.shards import whole
from steadygpt.support.importing import import_class

_MOST_CAUSE_CHARS = 300  # torch lists every weight that does not fit


def build_own(checkpoint: Checkpoint, network: str | Callable[..., nn.Module]) -> nn.Module:
    """Build a network or a LightningModule with the run's arguments, and load its weights."""
    factory = class_for(checkpoint, network)
    # A class gets the run's `init_args`. A function that builds the network brings its own.
    arguments = network_arguments(checkpoint) if isinstance(factory, type) else {}
    is_module = hasattr(factory, "training_step")  # a LightningModule, which may have more weights
    # `whole` reads any tensors that lie outside the file. `weights` are the network's alone.
    weights = whole(checkpoint.contents["state_dict"]) if is_module else checkpoint.weights
    try:
        if is_module:
            built = factory(**_module_arguments(checkpoint, factory))
            # A Trainer would call this, and a module may make its layers only there.
            built.configure_model()  # type: ignore[operator]
        elif takes_shape(factory):  # a subclass of the GPT
            built = factory(checkpoint.base_architecture, **arguments)
        else:
            sizes = hyperparameters(checkpoint)
            built = factory(sizes["vocab_size"], sizes["context_length"], **arguments)
        built.load_state_dict(weights)
    except (TypeError, RuntimeError) as error:  # from wrong arguments, or weights that do not fit
        cause = " ".join(str(error).split())[:_MOST_CAUSE_CHARS].rstrip(".")
        raise UserError(
            f"That network does not fit {checkpoint.path}: {cause}. "
            "Name the one that was trained, with the same arguments.\n"
            f"{_way_to_its_code(checkpoint)}"
        ) from None
    return built


def class_for(
    checkpoint: Checkpoint, network: str | Callable[..., nn.Module]
) -> Callable[..., nn.Module]:
    """Import the network's class if it is given by name, and else return it as it is.

    If the import fails, the error says where the run keeps its copy of the user's code. That copy
    is never imported automatically, since running it is the user's choice.
    """
    if not isinstance(network, str):
        return network
    try:
        return import_class(network)
    except UserError as error:
        error.args = (f"{error}\n{_way_to_its_code(checkpoint)}",)
        raise


def _way_to_its_code(checkpoint: Checkpoint) -> str:
    """Return the advice on how to get back the source that the run was trained with."""
    return how_to_restore(checkpoint.extras, RunFolder.holding(checkpoint.path))


def network_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the `init_args` that the run's settings gave to `model.network`."""
    network = checkpoint.extras.get("settings", {}).get("model", {}).get("network")
    return network.get("init_args", {}) if isinstance(network, dict) else {}


def hyperparameters(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the saved hyperparameters, always with `vocab_size` and `context_length`.

    A user's module may not have saved those two. They then come from the checkpoint's tokenizer and
    its data settings.
    """
    data_settings = checkpoint.extras.get("settings", {}).get("data", {})
    sizes = {
        "vocab_size": checkpoint.tokenizer.vocab_size,
        "context_length": data_settings.get("context_length"),
    }
    return sizes | checkpoint.contents.get("hyper_parameters", {})


def _module_arguments(checkpoint: Checkpoint, module_class: Any) -> dict[str, Any]:
    """Return the arguments with which to build the run's LightningModule again.

    These are the run's `model.*` settings and its sizes, or all saved hyperparameters if the user's
    own Trainer ran it. A setting that names a class is left out, since importing it would run code.
    """
    saved = hyperparameters(checkpoint)
    settings = checkpoint.extras.get("settings", {}).get("model")
    if settings is None:  # the user's own Trainer saved it
        names = list(saved)
        values = saved
    else:
        # "family" describes a model of another architecture than our GPT, to build it again.
        names = [*settings, "vocab_size", "context_length", "family"]
        # A dict among the settings is a class with its own arguments.
        plain = {name: value for name, value in settings.items() if not isinstance(value, dict)}
        values = plain | saved

    parameters = inspect.signature(module_class).parameters
    takes_any_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    usable = values.keys() - {"class_path", "network"}  # these two name classes
    if not takes_any_keyword:  # pass only what its constructor accepts
        usable &= parameters.keys()
    return {name: values[name] for name in names if name in usable}
