"""Writing a run's LoRA adapters for PEFT, once they are seen to fit the base that they name.

The base is the model that the run was tuned from. The run holds the base's weights unchanged, as
`frozen`. A `Layout` has both the base and the adapters under transformers' names. A shape is a
network's sizes and options: an `Architecture` for our GPT, and a `Family` for any other model.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadygpt.addons.export.export_score import Scorer
from steadygpt.addons.export.hf_export import (
    read_json,
    write_json,
    write_tokenizer,
    write_weights,
)
from steadygpt.addons.export.model_card import write_card
from steadygpt.addons.export.peft_layouts import Layout, layout_of_family, layout_of_gpt
from steadygpt.addons.export.tuned_from import base_name, base_paths
from steadygpt.addons.lora.adapters import Lora, is_adapter
from steadygpt.addons.pretrained import hf_models
from steadygpt.addons.pretrained.hf_config import to_config
from steadygpt.addons.pretrained.hf_conventions import generation_config
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.errors import UserError
from steadygpt.inference.loading import open_model
from steadygpt.model.family import Family, Shape
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support.display import markdown
from steadygpt.support.places import Place

# PEFT's name for the rows of the trained tokens. Despite that name, they replace the base's rows.
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
# The hub's models that go by a bare name, like gpt2-large.
_HUB_NAME_WITHOUT_OWNER = re.compile(r"distilgpt2|gpt2(-medium|-large|-xl)?")
_LOAD_THE_BASE = "Load the base model yourself, and pass it to peft.PeftModel.from_pretrained."


class _PublishedBase(NamedTuple):
    """How the export refers to its base."""

    name: str | None  # without any local folder. None if the run has not recorded one
    advice: str | None  # how to load the adapters, if PEFT cannot find the base by that name
    grown_vocab_size: int | None = None  # the run's, if it has tokens that the base lacks


def write_adapter(checkpoint: StoredModel, folder: Path, scorer: Scorer, title: str) -> list[str]:
    """Write a run's LoRA adapters as a folder for PEFT, and return what to tell the user.

    The tokenizer is written too, since the run may have added a chat template to it.
    """
    if not (isinstance(checkpoint, Checkpoint) and checkpoint.has_adapters):
        raise UserError(
            f"{checkpoint.name} has no LoRA adapters. "
            "Use --format hf, or train with model.lora_rank."
        )
    lora = Lora.of(checkpoint)
    stored_weights = checkpoint.stored_weights  # the base's frozen weights, and the adapters
    frozen = {name: weight for name, weight in stored_weights.items() if not is_adapter(name)}
    family = checkpoint.family  # None for our GPT. It describes any other model, like a Gemma
    shape = family or checkpoint.architecture
    layout = (
        layout_of_family(checkpoint, family, frozen)
        if family
        else layout_of_gpt(checkpoint, frozen)
    )
    base = _checked_base(checkpoint, lora, frozen, layout)
    adapters = _lora_matrices(layout) | _token_rows(stored_weights, lora, layout)

    # Apply the adapters as PEFT would by the written config, and check for the run's own logits.
    write_json(folder / "adapter_config.json", _adapter_config(lora, layout, base.name))
    config = read_json(folder / "adapter_config.json")
    layout.check_logits(_all_adapted(layout.base, adapters, config))

    write_tokenizer(checkpoint, folder, shape.context_length)
    generation = generation_config(checkpoint, shape.vocab_size, shape.context_length)
    write_json(folder / "generation_config.json", generation)
    written = write_weights(adapters, folder / "adapter_model.safetensors", scorer.dtype)

    # Merge the rounded adapters into the base, convert back to our weight names, and score that.
    adapted = layout.as_network_has(_all_adapted(layout.base, written, config))
    result = scorer.describe(checkpoint.weights, adapted, layout.losses_with)

    about = f"LoRA adapters of rank {lora.rank} for {markdown(base.name or 'another model')}."
    usage = _usage(base, layout.auto_class, title)
    write_card(folder, checkpoint, title, about=about, usage=usage, result=result, library="peft")
    return [*result, base.advice] if base.advice else result


def _usage(base: _PublishedBase, auto_class: str, title: str) -> str:
    """Return the README's example, which loads the base, the adapters and their tokenizer.

    If the base's name is unknown, the example has the placeholder 'BASE'.
    """
    lines = [
        "from peft import PeftModel",
        f"from transformers import {auto_class}, AutoTokenizer, GenerationConfig",
        "",
        # The export is checked and scored in f32. transformers would take the type of the base's
        # file, which is mostly bf16, and then write other text.
        f"base = {auto_class}.from_pretrained({base.name or 'BASE'!r}, dtype='float32')",
        # PEFT generates with the base's stop tokens, and the run may have added one.
        f"base.generation_config = GenerationConfig.from_pretrained({title!r})",
    ]
    if base.grown_vocab_size:  # the run has added tokens
        lines.append(f"base.resize_token_embeddings({base.grown_vocab_size})")
    lines.append(f"model = PeftModel.from_pretrained(base, {title!r})")
    lines.append(f"tokenizer = AutoTokenizer.from_pretrained({title!r})")
    return "\n".join(lines)


# The adapters in PEFT's form


def _peft_module(layer: str) -> str:
    """Return PEFT's name for this layer of transformers."""
    return f"base_model.model.{layer}"


def _lora_matrices(layout: Layout) -> Weights:
    """Return each adapter's A and B, under PEFT's names."""
    matrices = {}
    for layer, (a, b) in layout.matrices.items():
        matrices[f"{_peft_module(layer)}.lora_A.weight"] = a
        matrices[f"{_peft_module(layer)}.lora_B.weight"] = b
    return matrices


def _token_rows(stored: Weights, lora: Lora, layout: Layout) -> Weights:
    """Return the trained rows of the tokens in `model.lora_tokens`, under PEFT's names.

    The run stores an offset for each such row, and PEFT wants the whole row.
    """
    if not lora.tokens:
        return {}
    rows = {}
    for our_layer, layer in layout.token_layers.items():
        frozen_rows = stored[f"{our_layer}.weight"][list(lora.tokens)]
        offsets = stored[f"{our_layer}.lora_rows"]
        rows[f"{_peft_module(layer)}.{_TOKEN_ROWS}"] = frozen_rows + offsets
    return rows


def _adapter_config(lora: Lora, layout: Layout, base: str | None) -> dict[str, Any]:
    """Return the content of `adapter_config.json`."""
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted({layout.name_in_config(layer) for layer in layout.matrices}),
        "fan_in_fan_out": layout.is_transposed,
    }
    if lora.tokens:  # the ids of the tokens whose embedding rows were trained too
        config["trainable_token_indices"] = {
            layout.name_in_config(layer): lora.tokens for layer in layout.token_layers.values()
        }
    return config


def _all_adapted(base: Weights, adapters: Weights, config: dict[str, Any]) -> Weights:
    """Return the base's weights with the adapters merged in, to check and score the export."""
    return {name: _adapted(name, base[name], adapters, config) for name in base}


def _adapted(name: str, weight: Tensor, adapters: Weights, config: dict[str, Any]) -> Tensor:
    """Return one weight of the base as it acts once PEFT has put these adapters on it.

    It follows PEFT's rules and reads only what is exported, so that a fault in the export shows in
    the logits. PEFT itself need not be installed.
    """
    layer, _, kind = name.rpartition(".")
    if kind != "weight":  # like a bias, which no adapter changes
        return weight
    module = _peft_module(layer)
    if any(module.endswith(f".{target}") for target in config["target_modules"]):
        a = adapters[f"{module}.lora_A.weight"].float()  # (rank, inputs)
        b = adapters[f"{module}.lora_B.weight"].float()  # (outputs, rank)
        scale = config["lora_alpha"] / config["r"]  # LoRA adds B @ A * alpha / rank
        change = b @ a * scale
        is_transposed = config["fan_in_fan_out"]  # the weight is (inputs, outputs), as in GPT-2
        return weight + (change.T if is_transposed else change)

    # In the embedding and the head, the rows of the trained tokens replace the base's rows.
    for target, tokens in config.get("trainable_token_indices", {}).items():
        if module.endswith(f".{target}"):
            rows = adapters[f"{module}.{_TOKEN_ROWS}"].float()  # (tokens, emb_dim)
            return weight.float().index_copy(0, torch.tensor(tokens), rows)
    return weight


# The base


def _checked_base(
    checkpoint: Checkpoint, lora: Lora, frozen: Weights, layout: Layout
) -> _PublishedBase:
    """Check that the adapters fit the model that they were tuned from, and say how to name it."""
    name = base_name(checkpoint)
    if not name:  # the run has not recorded its base, so there is nothing to check
        return _PublishedBase(None, _LOAD_THE_BASE)
    base = _open_base(name, checkpoint, frozen)
    vocab_size = _shape_of(checkpoint).vocab_size
    new_tokens = range(_shape_of(base).vocab_size, vocab_size)  # the ids that the base lacks
    if not set(new_tokens).issubset(lora.tokens):
        raise UserError(
            "The run has tokens that its base lacks and that model.lora_tokens does not list, "
            "so PEFT would draw their rows at random. Use --format hf."
        )
    if new_tokens and layout.has_other_token_rows:  # like a bias in the head
        raise UserError(
            "The run has tokens that its base lacks, and in this family those need more than the "
            "rows of the embedding and the head, which is all that PEFT adds. Use --format hf."
        )
    published = _published(name, base)
    return published._replace(grown_vocab_size=vocab_size) if new_tokens else published


def _published(name: str, base: StoredModel) -> _PublishedBase:
    """Return the base's name for the export, with any advice on how to load the base.

    `name` is the run's `model.init_from`. PEFT finds only a hub model by itself. A local base is
    named without its folders, which are private.
    """
    published = Place(name).published  # of a path, only its last name
    if isinstance(base, Checkpoint):  # a run of ours, which PEFT cannot load until it is exported
        return _PublishedBase(published, f"Export {Place(name)} with --format hf. {_LOAD_THE_BASE}")
    if not base.path.is_dir():  # it is on the hub, where PEFT finds it
        return _PublishedBase(name, None)
    if _HUB_NAME_WITHOUT_OWNER.fullmatch(published):
        published = f"./{published}"  # a folder's name must not lead PEFT to a model on the hub
    return _PublishedBase(published, _LOAD_THE_BASE)


def _shape_of(model: StoredModel) -> Shape:
    return model.family or model.base_architecture


def _open_base(name: str, checkpoint: Checkpoint, frozen: Weights) -> StoredModel:
    """Open the model of this name that has the run's frozen weights, or refuse the export.

    The adapters are of use only on those very weights, and the name may lead to others by now.
    """
    fault = "has changed since the run began"  # for the refusal, unless opening the base fails
    details = ""
    # The local paths that may be the base. Without any, the name may be a run's or a hub model's.
    places = [str(path) for path in base_paths(checkpoint)] or [name]
    for place in places:
        try:
            base = open_model(place)
            if _is_base(base, checkpoint, frozen):
                return base
        except UserError as error:
            fault = "cannot be opened"
            details = f"\n{error}"
    raise UserError(
        f"These adapters need their base model {Place(name)}, which {fault}. "
        f"Put it back as it was, or use --format hf, which needs no base.{details}"
    )


def _is_base(base: StoredModel, checkpoint: Checkpoint, frozen: Weights) -> bool:
    """Tell whether `base` has the run's shape and its frozen weights."""
    if not _computes_alike(_shape_of(base), _shape_of(checkpoint)):
        return False
    weights = base.weights
    if weights.keys() != frozen.keys():
        return False
    # The run may have added rows for new tokens, so compare only the rows that the base has.
    return all(_is_same(weight, frozen[name][: len(weight)]) for name, weight in weights.items())


def _computes_alike(base_shape: Shape, run_shape: Shape) -> bool:
    """Tell whether the base and the run have the same network, apart from the weights.

    A `Family` describes a model that is not our GPT, like a Gemma, and must match exactly. A run of
    our GPT may differ from its base in dropout and context length, and may have more tokens.
    """
    if isinstance(base_shape, Family) and isinstance(run_shape, Family):
        return _normalized_config(base_shape) == _normalized_config(run_shape)
    if isinstance(base_shape, Family) or isinstance(run_shape, Family):
        return False
    # Give the base what a run may change. `max` lets the vocabulary grow, but not shrink.
    as_trained = replace(
        base_shape,
        dropout=run_shape.dropout,
        context_length=run_shape.context_length,
        vocab_size=max(run_shape.vocab_size, base_shape.vocab_size),
    )
    return to_config(as_trained) == to_config(run_shape)


def _normalized_config(family: Family) -> dict[str, Any]:
    """Return a family's config as the installed transformers reads it, for comparing.

    The stored texts of equal configs may differ, if two versions of transformers wrote them.
    """
    config = hf_models.read_config(json.loads(family.config), family.name)
    return config.to_dict()


def _is_same(of_base: Tensor, frozen: Tensor) -> bool:
    """Tell whether a weight of the base equals the run's frozen one, up to fp32's rounding.

    A base that is itself a LoRA run is merged anew when it is opened, so its last bits may differ.
    """
    if of_base.shape != frozen.shape:
        return False
    return of_base.to(frozen.dtype).allclose(frozen, rtol=1e-6, atol=1e-7)
