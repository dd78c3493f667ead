"""A transformers folder that brings its own code, for a network that no stock class expresses."""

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
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.addons.pretrained.hf_import import WEIGHTS
from steadygpt.errors import UserError
from steadygpt.inference.loading import (
    build_own,
    class_for,
    context_length_of,
    network_arguments,
    require_itself,
)
from steadygpt.model.architecture import Architecture
from steadygpt.model.probe import Probe, forward_of
from steadygpt.model.protocol import takes_shape
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support import display

MODELING, _BUILDER = "modeling_steadygpt", "building_steadygpt"
_PREFIX = "network."  # of each tensor's name in the file


def write_with_code(
    checkpoint: Checkpoint, name: str, folder: Path, scorer: Scorer, title: str
) -> list[str]:
    """Writes the folder, and returns what to tell the user."""
    kind: Any = class_for(checkpoint, name)
    if hasattr(kind, "training_step") or not isinstance(kind, type):
        raise UserError(
            f"{name} cannot be exported, since it needs steadygpt. Give --network the class of "
            "model.network. If the module changes the network, move that change into such a class."
        )
    require_itself(checkpoint, network := build_own(checkpoint, kind))
    context, arguments = context_length_of(checkpoint, kind), network_arguments(checkpoint)
    for key, value in arguments.items():
        if isinstance(value, str) and os.path.isabs(value) and os.path.exists(value):
            raise UserError(
                f"{name} takes a local path as {key}, which others would not have. Train a "
                "network that keeps what it needs in a buffer."
            )
    width = _count_logits(network)
    shape: dict[str, Any] = {"vocab_size": width, "context_length": context}
    shape = asdict(checkpoint.base_architecture) if takes_shape(kind) else shape
    libraries = _write_code(kind, folder)

    shared = _shared_tensors(network)
    generation = hf_export.generation_config(checkpoint, width, context)
    classes = {"AutoConfig": "SteadyConfig", "AutoModelForCausalLM": "SteadyForCausalLM"}
    config = {
        "model_type": "steadygpt",
        "architectures": [classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{MODELING}.{own}" for auto, own in classes.items()},
        "shape": shape,
        "network_arguments": arguments,
        "vocab_size": width,
        "max_position_embeddings": context,
        "shared_tensors": shared,
        "tie_word_embeddings": bool(shared),  # without which transformers ties nothing
        "dtype": hf_export.dtype_name(scorer.dtype),
        **{key: generation[key] for key in ("bos_token_id", "eos_token_id")},
    }
    hf_export.write_json(folder / "config.json", config)
    hf_export.write_json(folder / "generation_config.json", generation)
    hf_export.write_tokenizer(checkpoint, folder, context)

    trained = {key: tensor.detach().clone() for key, tensor in _all_tensors(network).items()}
    written = _write_weights(network, folder, scorer.dtype)
    _load(network, written)
    _try_elsewhere(name, folder, Probe.take(forward_of(network), width, context))
    result = scorer.describe(trained, written, partial(_losses_with, network))

    needs = f"It needs {', '.join(sorted({'torch', 'transformers', *libraries}))}."
    about = f"A language model with a network of its own, whose code is in this folder. {needs}"
    usage = pipeline_usage(checkpoint, title, context, ", trust_remote_code=True")
    write_card(folder, checkpoint, title, about=about, usage=usage, result=result)
    return [
        *result,
        f"It holds the code of {name}, so load it with trust_remote_code=True. {needs}",
    ]


def _count_logits(network: nn.Module) -> int:
    return forward_of(network)(torch.zeros(1, 1, dtype=torch.long)).size(-1)


def _write_code(kind: type, folder: Path) -> set[str]:
    """Returns the libraries that it imports."""
    roots = [kind, Architecture] if takes_shape(kind) else [kind]
    bundle = Bundle(*roots)
    _refuse_keys(kind, bundle)
    sizes = (
        "Architecture(**shape)"
        if takes_shape(kind)
        else 'shape["vocab_size"], shape["context_length"]'
    )
    files = bundle.files
    imports = ["\n\n# transformers copies only the files that this one imports like this."]
    imports += [f"from .{name} import __name__ as _" for name in sorted(files)]
    lines = [f"from .{flat_name(each.__module__)} import {each.__name__}" for each in roots]
    lines += ["\n\ndef build_network(shape, arguments):"]
    lines += [f"    return {kind.__name__}({sizes}, **arguments)\n"]
    files[_BUILDER] = "\n".join(lines)
    modeling = Path(__file__).with_name(f"{MODELING}.py.txt").read_text("utf-8")
    files[MODELING] = modeling + "\n".join(imports) + "\n"
    for name, source in files.items():
        (folder / f"{name}.py").write_text(source, "utf-8")
    return bundle.libraries


def _refuse_keys(kind: type, bundle: Bundle) -> None:
    from steadygpt.addons.export import key_scan  # no other export needs detect-secrets

    findings = key_scan.find_keys(bundle.originals)
    if findings:
        places = [f"{display.short(Path(each.file))}, line {each.line}" for each in findings]
        raise UserError(
            f"The code of {kind.__name__} would be exported with what looks like a key or a "
            f"password: {'; '.join(places)}. Take it out of what the class uses. If it is no "
            f"secret, end its line with: {key_scan.ALLOWING_COMMENT}"
        )


def _all_tensors(network: nn.Module) -> Weights:
    """With the buffers that a checkpoint leaves out, since transformers would not fill them."""
    return dict(network.named_buffers(remove_duplicate=False)) | network.state_dict(keep_vars=True)


def _shared_tensors(network: nn.Module) -> dict[str, str]:
    """Returns each later name of a tensor with its first, as a tied head has the embedding's."""
    first_names: dict[int, str] = {}
    shared = {}
    for name, tensor in _all_tensors(network).items():
        first = first_names.setdefault(id(tensor), name)
        if first != name:
            shared[_PREFIX + name] = _PREFIX + first
    return shared


def _write_weights(network: nn.Module, folder: Path, dtype: WeightType) -> Weights:
    """Writes each tensor once, and returns all as they are read back, by the network's names."""
    shared = _shared_tensors(network)
    tensors = {_PREFIX + name: tensor.detach() for name, tensor in _all_tensors(network).items()}
    distinct = {name: tensor for name, tensor in tensors.items() if name not in shared}
    buffers = {_PREFIX + name for name, _ in network.named_buffers()}  # like RoPE's table
    written = hf_export.write_weights(distinct, folder / WEIGHTS, dtype, unrounded=buffers)
    return {name.removeprefix(_PREFIX): written[shared.get(name, name)] for name in tensors}


@torch.no_grad()
def _load(network: nn.Module, weights: Weights) -> None:
    for name, parameter in network.named_parameters():
        parameter.copy_(weights[name])


def _losses_with(network: nn.Module, weights: Weights) -> Losses:
    _load(network, weights)

    def losses(inputs: Tensor, targets: Tensor) -> Tensor:
        is_scored = targets >= 0
        logits = forward_of(network)(inputs)[is_scored].float()
        return F.cross_entropy(logits, targets[is_scored], reduction="none")

    return losses


def _try_elsewhere(name: str, folder: Path, probe: Probe) -> None:
    """Refuses a folder that does not give the network's logits in a clean environment."""
    try:
        if probe.accepts(partial(logits_elsewhere, folder)):
            return
        cause = "it gives other logits"
    except TrialFailed as error:
        cause = str(error)
    raise UserError(
        f"The code of {name} does not work by itself ({cause}). An export takes only the "
        "definitions that the class names, without your other files and environment variables. "
        "Write what it needs into the class."
    )
