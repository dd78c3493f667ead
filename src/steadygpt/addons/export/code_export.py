"""A transformers folder that brings its own code, for a network that transformers does not have."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.addons.export import hf_export
from steadygpt.addons.export.bundling import Bundle, flat_name
from steadygpt.addons.export.code_trial import TrialFailed, logits_elsewhere
from steadygpt.addons.export.export_score import Losses, Scorer
from steadygpt.addons.export.model_card import pipeline_usage, write_card
from steadygpt.addons.export.read_back import WeightType
from steadygpt.addons.pretrained.hf_conventions import generation_config
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.addons.pretrained.hf_import import WEIGHTS
from steadygpt.errors import UserError
from steadygpt.inference.loading import context_length_of, require_recorded_logits
from steadygpt.inference.own_network import build_own, class_for, network_arguments
from steadygpt.model.architecture import Architecture
from steadygpt.model.probe import Probe, forward_of
from steadygpt.model.protocol import takes_shape
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support import display

# Two of the folder's modules: the class for transformers, and the function that builds the network.
_MODELING = "modeling_steadygpt"
_BUILDER = "building_steadygpt"
_PREFIX = "network."  # of each tensor's name in the file


def write_with_code(
    checkpoint: Checkpoint, class_name: str, folder: Path, scorer: Scorer, title: str
) -> list[str]:
    """Write and test a folder with the network's weights and source. Return what to tell the user.

    `scorer` has the dtype to write, and measures the export's loss. `title` heads the README.
    """
    network_class = _exportable_class(checkpoint, class_name)
    network = build_own(checkpoint, network_class)
    require_recorded_logits(checkpoint, network)
    context_length = context_length_of(checkpoint, network_class)
    _refuse_local_paths(class_name, network_arguments(checkpoint))
    logit_count = _count_logits(network)

    libraries = _write_code(network_class, folder)
    generation = generation_config(checkpoint, logit_count, context_length)
    config = _config(checkpoint, network_class, network, logit_count, context_length)
    config["dtype"] = hf_export.dtype_name(scorer.dtype)
    config |= hf_export.start_and_end_ids(generation)
    hf_export.write_json(folder / "config.json", config)
    hf_export.write_json(folder / "generation_config.json", generation)
    hf_export.write_tokenizer(checkpoint, folder, context_length)

    # Keep the exact weights for scoring, before the rounded ones are loaded over them.
    trained = {name: tensor.detach().clone() for name, tensor in _all_tensors(network).items()}
    written = _write_weights(network, folder, scorer.dtype)
    _load_parameters(network, written)

    # In a clean process, the exported code must give the logits that the network gives here.
    expected_logits = Probe.take(forward_of(network), logit_count, context_length)
    _verify_in_clean_process(class_name, folder, expected_logits)
    result = scorer.describe(trained, written, partial(_losses_with, network))

    needs = f"It needs {', '.join(sorted({'torch', 'transformers', *libraries}))}."
    about = f"A language model with a network of its own, whose code is in this folder. {needs}"
    usage = pipeline_usage(checkpoint, title, context_length, ", trust_remote_code=True")
    write_card(folder, checkpoint, title, about=about, usage=usage, result=result)
    how_to_load = f"It holds the code of {class_name}, so load it with trust_remote_code=True."
    return [*result, f"{how_to_load} {needs}"]


def _exportable_class(checkpoint: Checkpoint, class_name: str) -> type:
    """Import the network's class. Refuse a LightningModule, and anything that is no class."""
    network_class = class_for(checkpoint, class_name)
    # A `training_step` marks a LightningModule.
    if hasattr(network_class, "training_step") or not isinstance(network_class, type):
        raise UserError(
            f"{class_name} cannot be exported, since it needs steadygpt. Give --network the class "
            "of model.network. If the module changes the network, move that change into such a "
            "class."
        )
    return network_class


def _refuse_local_paths(class_name: str, arguments: dict[str, Any]) -> None:
    """Refuse a network that takes the absolute path of something on this machine.

    Its arguments go into `config.json`, and the export's receiver would not have that file.
    """
    for key, value in arguments.items():
        if _holds_local_path(value):
            raise UserError(
                f"{class_name} takes a local path as {key}, which others would not have. Train a "
                "network that keeps what it needs in a buffer."
            )


def _holds_local_path(value: Any) -> bool:
    """Tell whether a value is, or has at any depth, a path like /a/b or ~/b that exists here."""
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return any(map(_holds_local_path, value))
    # A "/" or "~" alone is text, as in a list of characters, and names nothing of the user's.
    if not isinstance(value, str) or not value.strip("/~."):
        return False
    path = os.path.expanduser(value)
    return os.path.isabs(path) and os.path.exists(path)


def _count_logits(network: nn.Module) -> int:
    """Run the network on one token, to see how many logits it gives.

    That is the export's `vocab_size`, which a user's network need not state anywhere.
    """
    return forward_of(network)(torch.zeros(1, 1, dtype=torch.long)).size(-1)


def _config(
    checkpoint: Checkpoint,
    network_class: type,
    network: nn.Module,
    logit_count: int,
    context_length: int,
) -> dict[str, Any]:
    """Return the entries of `config.json` by which transformers finds and builds the network."""
    # A subclass of the GPT is built from an `Architecture`, and any other class from two sizes.
    if takes_shape(network_class):
        shape = asdict(checkpoint.base_architecture)
    else:
        shape = {"vocab_size": logit_count, "context_length": context_length}
    shared = _shared_tensors(network)
    return {
        "model_type": "steadygpt",
        "architectures": ["SteadyForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{_MODELING}.SteadyConfig",
            "AutoModelForCausalLM": f"{_MODELING}.SteadyForCausalLM",
        },
        "shape": shape,
        "network_arguments": network_arguments(checkpoint),
        "vocab_size": logit_count,
        "max_position_embeddings": context_length,
        "shared_tensors": shared,
        "tie_word_embeddings": bool(shared),  # without which transformers ties nothing
    }


def _write_code(network_class: type, folder: Path) -> set[str]:
    """Write the folder's Python files, and return the libraries that the network imports."""
    # A subclass of the GPT is built from an `Architecture`, so that class is exported too.
    classes = [network_class, Architecture] if takes_shape(network_class) else [network_class]
    bundle = Bundle(*classes)  # the source that these classes need
    _refuse_secrets(network_class, bundle)
    bundled = bundle.files  # source text by module name
    sources = bundled | {
        _BUILDER: _builder_source(network_class, classes),
        _MODELING: _modeling_source(sorted(bundled)),
    }
    for module, source in sources.items():
        (folder / f"{module}.py").write_text(source, "utf-8")
    return bundle.libraries


def _builder_source(network_class: type, imported: list[type]) -> str:
    """Return the source of `build_network`, which makes the network from `config.json`'s entries.

    `imported` are the classes to import: the network's class, and for a GPT `Architecture` too.
    """
    if takes_shape(network_class):  # a subclass of the GPT, built from an `Architecture`
        sizes = "Architecture(**shape)"
    else:
        sizes = 'shape["vocab_size"], shape["context_length"]'
    lines = [f"from .{flat_name(cls.__module__)} import {cls.__name__}" for cls in imported]
    lines.append("\n\ndef build_network(shape, arguments):")
    lines.append(f"    return {network_class.__name__}({sizes}, **arguments)\n")
    return "\n".join(lines)


def _modeling_source(bundled_modules: list[str]) -> str:
    """Return the source of the module that transformers loads.

    It is our template, followed by an import of each bundled module. transformers copies a model's
    code into its cache, and takes only the files that it sees imported.
    """
    template = Path(__file__).with_name(f"{_MODELING}.py.txt").read_text("utf-8")
    lines = ["\n\n# transformers copies only the files that this one imports like this."]
    lines += [f"from .{module} import __name__ as _" for module in bundled_modules]
    return template + "\n".join(lines) + "\n"


def _refuse_secrets(network_class: type, bundle: Bundle) -> None:
    """Refuse to export source that seems to hold a key or a password."""
    from steadygpt.addons.export import key_scan  # no other export needs detect-secrets

    findings = key_scan.find_keys(bundle.originals)
    if not findings:
        return
    places = [f"{display.short(Path(finding.file))}, line {finding.line}" for finding in findings]
    raise UserError(
        f"The code of {network_class.__name__} would be exported with what looks like a key or a "
        f"password: {'; '.join(places)}. Take it out of what the class uses. If it is no "
        f"secret, end its line with: {key_scan.ALLOWING_COMMENT}"
    )


def _all_tensors(network: nn.Module) -> Weights:
    """Return the network's weights and all of its buffers.

    `state_dict` omits non-persistent buffers. The export must store those too, because
    transformers does not recompute them on loading.
    """
    return dict(network.named_buffers(remove_duplicate=False)) | network.state_dict(keep_vars=True)


def _shared_tensors(network: nn.Module) -> dict[str, str]:
    """Map each alias of a tensor to the tensor's first name, like a tied head to the embedding.

    safetensors stores a tensor only once. The map goes into `config.json`, so that loading can fill
    the other names.
    """
    first_names: dict[int, str] = {}  # by the tensor's id
    shared = {}
    for name, tensor in _all_tensors(network).items():
        first = first_names.setdefault(id(tensor), name)
        if first != name:
            shared[_PREFIX + name] = _PREFIX + first
    return shared


def _write_weights(network: nn.Module, folder: Path, dtype: WeightType) -> Weights:
    """Write the network's tensors, with a shared one only once and the buffers unrounded.

    Return them as they are read back, under every name that the network has for them. In the file,
    each name begins with `_PREFIX`.
    """
    shared = _shared_tensors(network)  # from each alias of a tensor to the name that is stored
    tensors = {_PREFIX + name: tensor.detach() for name, tensor in _all_tensors(network).items()}
    distinct = {name: tensor for name, tensor in tensors.items() if name not in shared}
    buffers = {_PREFIX + name for name, _ in network.named_buffers()}  # like RoPE's table
    written = hf_export.write_weights(distinct, folder / WEIGHTS, dtype, unrounded=buffers)
    return {name.removeprefix(_PREFIX): written[shared.get(name, name)] for name in tensors}


@torch.no_grad()
def _load_parameters(network: nn.Module, weights: Weights) -> None:
    for name, parameter in network.named_parameters():
        parameter.copy_(weights[name])


def _losses_with(network: nn.Module, weights: Weights) -> Losses:
    """Put these weights into the network, and return the function that scores a batch with it."""
    _load_parameters(network, weights)

    def losses(inputs: Tensor, targets: Tensor) -> Tensor:
        is_scored = targets >= 0  # a negative target is ignored
        logits = forward_of(network)(inputs)[is_scored].float()  # (scored tokens, vocabulary)
        return F.cross_entropy(logits, targets[is_scored], reduction="none")

    return losses


def _verify_in_clean_process(class_name: str, folder: Path, probe: Probe) -> None:
    """Run the exported code in a clean process, and raise unless it gives the expected logits.

    `probe` holds sample tokens with the expected logits. The trial catches a class that depends on
    something outside the export, like a data file.
    """
    try:
        if probe.accepts(partial(logits_elsewhere, folder)):
            return
        cause = "it gives other logits"
    except TrialFailed as error:
        cause = str(error)
    raise UserError(
        f"The code of {class_name} does not work by itself ({cause}). An export takes only the "
        "definitions that the class names, without your other files and environment variables. "
        "Write what it needs into the class."
    )
