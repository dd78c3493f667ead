"""A transformers folder that brings its own code, for a network that no stock class expresses."""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from steadygpt.errors import UserError
from steadygpt.inference import hf_export
from steadygpt.inference.bundling import Bundle, flat_name
from steadygpt.inference.hf_import import WEIGHTS
from steadygpt.inference.loading import (
    build_own,
    class_for,
    context_length_of,
    network_arguments,
    require_itself,
)
from steadygpt.inference.model_card import model_card
from steadygpt.inference.read_back import WeightType
from steadygpt.model.architecture import Architecture
from steadygpt.model.probe import Probe, forward_of
from steadygpt.model.protocol import takes_shape
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support import display

MODELING, _BUILDER = "modeling_steadygpt", "building_steadygpt"
_PACKAGE = "steadygpt_export"  # while the written code is tried


def write_with_code(
    checkpoint: Checkpoint, name: str, folder: Path, dtype: WeightType, title: str
) -> str:
    """Returns what the receiver must know."""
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
    weights = _all_tensors(network)
    _check(
        name, folder, (shape, arguments), weights, Probe.take(forward_of(network), width, context)
    )

    generation = hf_export.generation_config(checkpoint, width, context) | {"use_cache": False}
    classes = {"AutoConfig": "SteadyConfig", "AutoModelForCausalLM": "SteadyForCausalLM"}
    config = {
        "model_type": "steadygpt",
        "architectures": [classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{MODELING}.{own}" for auto, own in classes.items()},
        "shape": shape,
        "network_arguments": arguments,
        "vocab_size": width,
        "max_position_embeddings": context,
        "dtype": hf_export.dtype_name(dtype),
        **{key: generation[key] for key in ("bos_token_id", "eos_token_id")},
    }
    hf_export.write_json(folder / "config.json", config)
    hf_export.write_json(folder / "generation_config.json", generation)
    hf_export.write_tokenizer(checkpoint, folder, context)
    needs = f"It needs {', '.join(sorted({'torch', 'transformers', *libraries}))}."
    about = f"A language model with a network of its own, whose code is in this folder. {needs}"
    card = model_card(checkpoint, title, about, context, ", trust_remote_code=True")
    (folder / "README.md").write_text(card, "utf-8", "backslashreplace")
    hf_export.write_weights(
        {f"network.{k}": v for k, v in weights.items()}, folder / WEIGHTS, dtype
    )
    return f"It holds the code of {name}, so load it with trust_remote_code=True. {needs}"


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
    lines = ["# transformers copies only the files that are imported like this."]
    lines += [f"from .{name} import __name__ as _" for name in sorted(files)]
    lines += [f"from .{flat_name(each.__module__)} import {each.__name__}" for each in roots]
    lines += ["\n\ndef build_network(shape, arguments):"]
    lines += [f"    return {kind.__name__}({sizes}, **arguments)\n"]
    files[_BUILDER] = "\n".join(lines)
    files[MODELING] = Path(__file__).with_name(f"{MODELING}.py.txt").read_text("utf-8")
    for name, source in files.items():
        (folder / f"{name}.py").write_text(source, "utf-8")
    return bundle.libraries


def _refuse_keys(kind: type, bundle: Bundle) -> None:
    from steadygpt.inference import key_scan  # no other export needs detect-secrets

    findings = key_scan.find_keys(bundle.originals)
    if findings:
        places = [f"{display.short(Path(each.file))}, line {each.line}" for each in findings]
        raise UserError(
            f"The code of {kind.__name__} would be exported with what looks like a key or a "
            f"password: {'; '.join(places)}. Take it out of what the class uses. If it is no "
            f"secret, end its line with: {key_scan.ALLOWING_COMMENT}"
        )


def _all_tensors(network: nn.Module) -> dict[str, Tensor]:
    """With the buffers that a checkpoint leaves out, since transformers would not fill them."""
    return dict(network.named_buffers(remove_duplicate=False)) | network.state_dict()


def _check(
    name: str, folder: Path, arguments: Any, weights: dict[str, Tensor], probe: Probe
) -> None:
    """The written code must give the network's logits, from the arguments as JSON has them."""
    try:
        with _importable(folder), chdir(folder):  # where the user's other files are out of reach
            build = importlib.import_module(f"{_PACKAGE}.{_BUILDER}").build_network
            twin = build(*json.loads(json.dumps(arguments)))
            for layer in twin.modules():
                layer._non_persistent_buffers_set.clear()
            twin.load_state_dict(weights)
            cause = None if probe.accepts_network(twin) else "it gives other logits"
    except Exception as error:  # it is the user's code
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if cause:
        raise UserError(
            f"The code of {name} does not work by itself ({cause}). An export takes only the "
            "definitions that the class names. Move any other set-up into the class."
        )


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    package, before = ModuleType(_PACKAGE), sys.dont_write_bytecode
    package.__path__ = [str(folder.absolute())]
    sys.modules[_PACKAGE], sys.dont_write_bytecode = package, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]
