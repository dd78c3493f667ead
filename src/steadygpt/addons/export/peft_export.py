"""Writing a run's LoRA adapters for PEFT, once they are seen to fit the base that they name."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadygpt.addons.export.export_score import Scorer
from steadygpt.addons.export.hf_export import (
    read_json,
    stock_losses,
    write_json,
    write_tokenizer,
    write_weights,
)
from steadygpt.addons.export.model_card import write_card
from steadygpt.addons.export.read_back import check_logits
from steadygpt.addons.export.tuned_from import base_name, base_paths
from steadygpt.addons.lora.adapters import Lora, adapters_in, is_adapter
from steadygpt.addons.pretrained.hf_config import to_config
from steadygpt.addons.pretrained.hf_conventions import generation_config
from steadygpt.addons.pretrained.hf_format import (
    Weights,
    from_transformers,
    permute,
    to_transformers,
    transformers_names,
)
from steadygpt.errors import UserError
from steadygpt.inference.loading import open_model
from steadygpt.model.architecture import Architecture
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.models import StoredModel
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


def write_adapter(checkpoint: StoredModel, folder: Path, scorer: Scorer, title: str) -> list[str]:
    """Write the adapters, and return what to tell the user.

    The tokenizer goes along, since it may have gained a chat template.
    """
    shape = checkpoint.architecture
    if not (isinstance(checkpoint, Checkpoint) and checkpoint.has_adapters):
        raise UserError(
            f"{checkpoint.name} has no LoRA adapters. "
            "Use --format hf, or train with model.lora_rank."
        )
    lora = Lora.of(checkpoint)
    stored = checkpoint.stored_weights
    frozen = {name: weight for name, weight in stored.items() if not is_adapter(name)}
    base = _checked_base(checkpoint, lora, frozen)

    adapters = _lora_matrices(stored, shape)
    config = _adapter_config(lora, shape, base.name, adapters)
    adapters |= _token_rows(stored, lora, shape)

    # The config is checked as it is read back from its file.
    write_json(folder / "adapter_config.json", config)
    config = read_json(folder / "adapter_config.json")
    base_weights = to_transformers(frozen, shape)
    check_logits(checkpoint, to_config(shape), _all_adapted(base_weights, adapters, config))

    write_tokenizer(checkpoint, folder, shape.context_length)
    generation = generation_config(checkpoint, shape.vocab_size, shape.context_length)
    write_json(folder / "generation_config.json", generation)
    written = write_weights(adapters, folder / "adapter_model.safetensors", scorer.dtype)

    # Score the base as it acts with the rounded adapters.
    adapted = from_transformers(_all_adapted(base_weights, written, config), shape)
    result = scorer.describe(checkpoint.weights, adapted, stock_losses(shape))

    about = f"LoRA adapters of rank {lora.rank} for {markdown(base.name or 'another model')}."
    usage = _usage(base.name or "BASE", title)
    write_card(folder, checkpoint, title, about=about, usage=usage, result=result, library="peft")
    return [*result, base.advice] if base.advice else result


def _usage(base: str, title: str) -> str:
    """Return the Python that loads the base with the exported adapters."""
    return (
        "from peft import PeftModel\nfrom transformers import AutoModelForCausalLM\n\n"
        f"base = AutoModelForCausalLM.from_pretrained({base!r})\n"
        f"model = PeftModel.from_pretrained(base, {title!r})"
    )


# The adapters in PEFT's form


def _peft_module(transformers_name: str) -> str:
    """Return PEFT's name for the layer that has this weight of transformers."""
    return f"base_model.model.{transformers_name.removesuffix('.weight')}"


def _short_name(module: str) -> str:
    """Return the last part of a layer's name, like "q_proj", by which PEFT's config lists it."""
    return module.rpartition(".")[2]


def _lora_matrices(stored: Weights, shape: Architecture) -> Weights:
    """Return each adapter's A (rank, inputs) and B (outputs, rank), under PEFT's names."""
    hf_names = transformers_names(shape)
    matrices = {}
    for layer, adapters in adapters_in(stored, shape):
        # Our fused layer of Q, K and V has three adapters where transformers has three layers.
        parts = [layer]
        if len(adapters) > 1:
            parts = [layer.removesuffix("qkv") + letter for letter in "qkv"]
        for part, (a, b) in zip(parts, adapters, strict=True):
            name = f"{part}.weight"
            if name not in hf_names:
                raise UserError(f"PEFT knows no layer like {part}. Use --format hf.")
            if shape.modern:  # B's rows go in the order of their matrix's, which RoPE changes
                b = permute(name, b, shape, to_theirs=True)
            module = _peft_module(hf_names[name])
            matrices[f"{module}.lora_A.weight"] = a
            matrices[f"{module}.lora_B.weight"] = b
    return matrices


def _token_modules(shape: Architecture) -> dict[str, str]:
    """Return PEFT's name, by ours, for each layer with a row for each token."""
    layers = ["token_embedding"] if shape.tie_weights else ["token_embedding", "head"]
    hf_names = transformers_names(shape)
    return {layer: _peft_module(hf_names[f"{layer}.weight"]) for layer in layers}


def _token_rows(stored: Weights, lora: Lora, shape: Architecture) -> Weights:
    """Return the trained rows of the tokens in `model.lora_tokens`, under PEFT's names."""
    if not lora.tokens:
        return {}
    rows = {}
    for layer, module in _token_modules(shape).items():
        frozen_rows = stored[f"{layer}.weight"][list(lora.tokens)]
        rows[f"{module}.{_TOKEN_ROWS}"] = frozen_rows + stored[f"{layer}.lora_rows"]
    return rows


def _adapter_config(
    lora: Lora, shape: Architecture, base: str | None, lora_matrices: Weights
) -> dict[str, Any]:
    """Return the content of `adapter_config.json`."""
    modules = {name.rpartition(".lora_")[0] for name in lora_matrices}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted({_short_name(module) for module in modules}),
        "fan_in_fan_out": not shape.modern,  # transformers' GPT-2 stores each matrix transposed
    }
    if lora.tokens:
        config["trainable_token_indices"] = {
            _short_name(module): lora.tokens for module in _token_modules(shape).values()
        }
    return config


def _all_adapted(base: Weights, adapters: Weights, config: dict[str, Any]) -> Weights:
    return {name: _adapted(name, base, adapters, config) for name in base}


def _adapted(name: str, base: Weights, adapters: Weights, config: dict[str, Any]) -> Tensor:
    """Return one weight of the base as it acts once PEFT has put these adapters on it."""
    weight = base[name].float()
    module = _peft_module(name)
    if _short_name(module) in config["target_modules"]:
        a = adapters[f"{module}.lora_A.weight"].float()  # (rank, inputs)
        b = adapters[f"{module}.lora_B.weight"].float()  # (outputs, rank)
        change = b @ a * (config["lora_alpha"] / config["r"])
        return weight + (change.T if config["fan_in_fan_out"] else change)

    tokens = config.get("trainable_token_indices", {}).get(_short_name(module))
    if tokens:
        rows = adapters[f"{module}.{_TOKEN_ROWS}"].float()  # (tokens, emb_dim)
        return weight.index_copy(0, torch.tensor(tokens), rows)
    return weight


# The base


def _checked_base(checkpoint: Checkpoint, lora: Lora, frozen: Weights) -> _PublishedBase:
    """Check that the adapters fit the base that the run names, and say how to refer to it."""
    name = base_name(checkpoint)
    if not name:
        return _PublishedBase(None, _LOAD_THE_BASE)
    base = _open_base(name, checkpoint, frozen)
    new_tokens = range(base.base_architecture.vocab_size, checkpoint.architecture.vocab_size)
    if not set(new_tokens).issubset(lora.tokens):
        raise UserError(
            "The run has tokens that its base lacks and that model.lora_tokens does not list, "
            "so PEFT would draw their rows at random. Use --format hf."
        )

    published = Place(name).published
    if isinstance(base, Checkpoint):
        return _PublishedBase(published, f"Export {Place(name)} with --format hf. {_LOAD_THE_BASE}")
    if not base.path.is_dir():  # it is on the hub, where PEFT finds it
        return _PublishedBase(name, None)
    if _HUB_NAME_WITHOUT_OWNER.fullmatch(published):
        published = f"./{published}"  # a folder's name must not lead PEFT to a model on the hub
    return _PublishedBase(published, _LOAD_THE_BASE)


def _open_base(name: str, checkpoint: Checkpoint, frozen: Weights) -> StoredModel:
    """Open the model of this name that has the run's frozen weights, or refuse the export."""
    fault = "has changed since the run began"
    details = ""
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
    """Tell whether `base` has the run's shape and its frozen weights.

    The run may have its own dropout, a longer context, and more tokens.
    """
    run_shape = checkpoint.architecture
    base_shape = base.base_architecture
    as_trained = replace(
        base_shape,
        dropout=run_shape.dropout,
        context_length=run_shape.context_length,
        vocab_size=max(run_shape.vocab_size, base_shape.vocab_size),
    )
    if to_config(as_trained) != to_config(run_shape):
        return False
    weights = base.weights
    if weights.keys() != frozen.keys():
        return False
    # Any rows that the run has added are left out.
    return all(_is_same(weight, frozen[name][: len(weight)]) for name, weight in weights.items())


def _is_same(of_base: Tensor, frozen: Tensor) -> bool:
    """Compare up to fp32's rounding, since a base that is a LoRA run itself is merged anew."""
    if of_base.shape != frozen.shape:
        return False
    return of_base.to(frozen.dtype).allclose(frozen, rtol=1e-6, atol=1e-7)
