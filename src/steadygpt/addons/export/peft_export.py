"""Writing a run's LoRA adapters for PEFT, once they are seen to fit the base that they name."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadygpt.addons.export.export_score import Scorer
from steadygpt.addons.export.hf_export import (
    generation_config,
    read_json,
    stock_losses,
    write_json,
    write_tokenizer,
    write_weights,
)
from steadygpt.addons.export.model_card import write_card
from steadygpt.addons.export.read_back import check_logits
from steadygpt.addons.lora.adapters import Lora, is_adapter
from steadygpt.addons.pretrained.hf_config import to_config
from steadygpt.addons.pretrained.hf_format import (
    Weights,
    from_transformers,
    peft_module,
    to_peft,
    to_transformers,
    transformers_names,
)
from steadygpt.errors import UserError
from steadygpt.inference.base_model import base_paths, init_from
from steadygpt.inference.loading import StoredModel, open_model
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support.display import markdown
from steadygpt.support.places import Place

_ROWS = "token_adapter.trainable_tokens_delta"  # which, despite its name, replaces those rows
_HUB_NAME_WITHOUT_OWNER = re.compile(r"distilgpt2|gpt2(-medium|-large|-xl)?")


def write_adapter(checkpoint: StoredModel, folder: Path, scorer: Scorer, title: str) -> list[str]:
    """Writes them with the tokenizer, which may have gained a chat template.

    Returns what to tell the user.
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
    base_name, advice = _checked_base(checkpoint, frozen)
    weights = to_peft(stored, shape)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted({name.split(".")[-3] for name in weights}),
        "fan_in_fan_out": not shape.modern,
    }
    if lora.tokens:
        config["trainable_token_indices"] = {}
        for layer in ("token_embedding",) if shape.tie_weights else ("token_embedding", "head"):
            module = peft_module(transformers_names(shape)[f"{layer}.weight"])
            config["trainable_token_indices"][module.rpartition(".")[2]] = lora.tokens
            rows = stored[f"{layer}.weight"][list(lora.tokens)] + stored[f"{layer}.lora_rows"]
            weights[f"{module}.{_ROWS}"] = rows
    write_json(folder / "adapter_config.json", config)
    config, base = read_json(folder / "adapter_config.json"), to_transformers(frozen, shape)
    check_logits(
        checkpoint, to_config(shape), base, lambda name: _adapted(name, base, weights, config)
    )
    sizes = checkpoint.architecture.vocab_size, checkpoint.architecture.context_length
    write_tokenizer(checkpoint, folder, sizes[1])
    write_json(folder / "generation_config.json", generation_config(checkpoint, *sizes))
    written = write_weights(weights, folder / "adapter_model.safetensors", scorer.dtype)
    adapted = from_transformers(
        {name: _adapted(name, base, written, config) for name in base}, shape
    )
    result = scorer.describe(checkpoint.weights, adapted, stock_losses(shape))
    about = f"LoRA adapters of rank {lora.rank} for {markdown(base_name or 'another model')}."
    usage = (
        "from peft import PeftModel\nfrom transformers import AutoModelForCausalLM\n\n"
        f"base = AutoModelForCausalLM.from_pretrained({base_name or 'BASE'!r})\n"
        f"model = PeftModel.from_pretrained(base, {title!r})"
    )
    write_card(folder, checkpoint, title, about=about, usage=usage, result=result, library="peft")
    return [*result, advice] if advice else result


def _adapted(name: str, base: Weights, adapter: Weights, config: dict[str, Any]) -> Tensor:
    """One weight of the base, as PEFT makes it act."""
    weight, module = base[name].float(), peft_module(name)
    layer = module.rpartition(".")[2]
    if layer in config["target_modules"]:
        b, a = (adapter[f"{module}.lora_{half}.weight"].float() for half in "BA")
        change = b @ a * (config["lora_alpha"] / config["r"])
        return weight + (change.T if config["fan_in_fan_out"] else change)
    if tokens := config.get("trainable_token_indices", {}).get(layer):
        return weight.index_copy(0, torch.tensor(tokens), adapter[f"{module}.{_ROWS}"].float())
    return weight


def _checked_base(checkpoint: Checkpoint, frozen: Weights) -> tuple[str | None, str | None]:
    """Its name for publishing, and how to load the adapter if PEFT cannot find it by that."""
    advice = "Load the base model yourself, and pass it to peft.PeftModel.from_pretrained."
    if not (name := init_from(checkpoint)):
        return None, advice
    base = _open_base(name, checkpoint, frozen)
    new_tokens = range(base.base_architecture.vocab_size, checkpoint.architecture.vocab_size)
    if checkpoint.has_adapters and not {*new_tokens} <= {*checkpoint.ours["lora"]["tokens"]}:
        raise UserError(
            "The run has tokens that its base lacks and that model.lora_tokens does not list, "
            "so PEFT would draw their rows at random. Use --format hf."
        )
    published = Place(name).published
    if isinstance(base, Checkpoint):
        return published, f"Export {Place(name)} with --format hf. {advice}"
    if not base.path.is_dir():
        return name, None
    # A folder's name must not lead PEFT to another model on the hub.
    return f"./{published}" if _HUB_NAME_WITHOUT_OWNER.fullmatch(published) else published, advice


def _open_base(name: str, checkpoint: Checkpoint, frozen: Weights) -> StoredModel:
    fault, cause = "has changed since the run began", ""
    for place in [str(path) for path in base_paths(checkpoint)] or [name]:
        try:
            base = open_model(place)
            if _is_base(base, checkpoint, frozen):
                return base
        except UserError as error:
            fault, cause = "cannot be opened", f"\n{error}"
    raise UserError(
        f"These adapters need their base model {Place(name)}, which {fault}. "
        f"Put it back as it was, or use --format hf, which needs no base.{cause}"
    )


def _is_base(base: StoredModel, checkpoint: Checkpoint, frozen: Weights) -> bool:
    """The run may have its own dropout, a longer context, and more tokens."""
    ours, theirs = checkpoint.architecture, base.base_architecture
    as_trained = replace(
        theirs,
        dropout=ours.dropout,
        context_length=ours.context_length,
        vocab_size=max(ours.vocab_size, theirs.vocab_size),
    )
    if to_config(as_trained) != to_config(ours):
        return False
    weights = base.weights
    return weights.keys() == frozen.keys() and all(
        _is_same(weight, frozen[name][: len(weight)]) for name, weight in weights.items()
    )


def _is_same(theirs: Tensor, ours: Tensor) -> bool:
    """A base that is a LoRA run itself is merged anew, which may round otherwise."""
    return theirs.shape == ours.shape and theirs.to(ours.dtype).allclose(ours, 1e-6, 1e-7)
