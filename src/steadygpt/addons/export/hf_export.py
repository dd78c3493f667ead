"""Writing a folder that transformers loads with no custom code."""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from steadygpt.addons.export.export_score import Losses, LossesWith, Scorer
from steadygpt.addons.export.foreign_tokenizers import is_qwens
from steadygpt.addons.export.model_card import pipeline_usage, write_card
from steadygpt.addons.export.read_back import WeightType, check_logits, check_tensors
from steadygpt.addons.pretrained import reference
from steadygpt.addons.pretrained.hf_config import model_type, to_config
from steadygpt.addons.pretrained.hf_format import Weights, from_transformers, to_transformers
from steadygpt.addons.pretrained.hf_import import WEIGHTS
from steadygpt.inference.prompts import end_tokens
from steadygpt.model.architecture import Architecture
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.models import StoredModel

# transformers' pipeline writes 256 tokens unless the model has a limit, whatever its context.
SHORT_CONTEXT = 512
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def write_hf(
    stored: StoredModel, folder: Path, scorer: Scorer, title: str, activation: str | None
) -> list[str]:
    """Write the folder, and return what to tell the user."""
    shape = stored.architecture
    trained = stored.weights
    generation = generation_config(stored, shape.vocab_size, shape.context_length)
    family, weights = _family_and_weights(stored, trained)

    # The config is checked as it is read back from its file.
    config = to_config(shape, family, activation) | start_and_end_ids(generation)
    config["dtype"] = dtype_name(scorer.dtype)
    write_json(folder / "config.json", config)
    check_logits(stored, read_json(folder / "config.json"), weights, weights.__getitem__)

    write_json(folder / "generation_config.json", generation)
    write_tokenizer(stored, folder, shape.context_length)
    written = write_weights(weights, folder / WEIGHTS, scorer.dtype)
    losses_with = stock_losses(shape, activation)
    result = scorer.describe(trained, from_transformers(written, shape), losses_with)

    about = (
        f"A language model of the `{family}` family: {shape.n_layers} layers of width "
        f"{shape.emb_dim}, a vocabulary of {shape.vocab_size:,} and a context of "
        f"{shape.context_length:,} tokens."
    )
    usage = pipeline_usage(stored, title, shape.context_length)
    write_card(folder, stored, title, about=about, usage=usage, result=result)
    return result


def _family_and_weights(stored: StoredModel, trained: Weights) -> tuple[str, Weights]:
    """Return the `model_type` to write, and the weights as that family names and lays them out."""
    shape = stored.architecture
    family = model_type(shape)
    weights = to_transformers(trained, shape)
    if family != "qwen2" or is_qwens(json.loads(stored.tokenizer.definition)):
        return family, weights

    # transformers gives a Qwen2 the tokenizer of Qwen, whatever tokenizer.json says. A Llama with
    # attention biases computes the same, but wants a bias on the attention's output too.
    for layer in range(shape.n_layers):
        weights[f"model.layers.{layer}.self_attn.o_proj.bias"] = torch.zeros(shape.emb_dim)
    return "llama", weights


def stock_losses(shape: Architecture, activation: str | None = None) -> LossesWith:
    """Return the way to score weights as the stock network of transformers would."""
    config = to_config(shape, activation=activation)

    def losses_with(weights: Weights) -> Losses:
        return partial(reference.losses, config, to_transformers(weights, shape).__getitem__)

    return losses_with


def dtype_name(dtype: WeightType) -> str:
    """Return the type's name in a `config.json`, like "bfloat16"."""
    return str(_DTYPES[dtype]).removeprefix("torch.")


def generation_config(stored: StoredModel, logit_count: int, context_length: int) -> dict[str, Any]:
    """Return `generation_config.json`: the model's sampling settings, with its special tokens."""
    tokenizer = stored.tokenizer
    end_ids = end_tokens(tokenizer)
    generation: dict[str, Any] = {"pad_token_id": end_ids[0], **tokenizer.conventions.generation}
    generation["bos_token_id"] = stored.start_token
    generation["eos_token_id"] = end_ids if len(end_ids) > 1 else end_ids[0]
    if context_length < SHORT_CONTEXT:
        generation.setdefault("max_length", context_length)

    # The rows beyond the tokenizer are padding, and transformers would sample them.
    inherited = generation.pop("suppress_tokens", None) or ()
    suppressed = [token for token in inherited if token < tokenizer.vocab_size]
    suppressed += range(tokenizer.vocab_size, logit_count)
    if suppressed:
        generation["suppress_tokens"] = suppressed
    return generation


def start_and_end_ids(generation: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a generation config that `config.json` repeats."""
    return {name: generation[name] for name in ("bos_token_id", "eos_token_id")}


def write_tokenizer(stored: StoredModel, folder: Path, context_length: int) -> None:
    """Write `tokenizer.json`, and `tokenizer_config.json` with any chat template."""
    tokenizer = stored.tokenizer
    definition = json.loads(tokenizer.definition)
    definition["truncation"] = None
    definition["padding"] = None
    definition["decoder"] = tokenizer.decoder_definition
    if isinstance(stored, Checkpoint) and not tokenizer.opening:
        definition["post_processor"] = None  # training put nothing around a text
    write_json(folder / "tokenizer.json", definition)

    conventions = tokenizer.conventions
    end_text = tokenizer.decode(end_tokens(tokenizer)[:1])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end_text,
        "pad_token": end_text,
        **conventions.special_tokens,
        "model_max_length": context_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if conventions.chat_template:
        config["chat_template"] = conventions.chat_template
    write_json(folder / "tokenizer_config.json", config)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def write_weights(
    weights: Weights, path: Path, dtype: WeightType, unrounded: Collection[str] = ()
) -> Weights:
    """Write a safetensors file, check it, and return its tensors as they are read back.

    Integers, and the tensors named in `unrounded`, keep their type. Call `write_tokenizer` first.
    """
    # safetensors takes only contiguous tensors that share no memory.
    copies = {}
    for name, weight in weights.items():
        keeps_type = name in unrounded or not weight.is_floating_point()
        stored_type = weight.dtype if keeps_type else _DTYPES[dtype]
        copies[name] = weight.to(stored_type, memory_format=torch.contiguous_format, copy=True)
    save_file(copies, path, metadata={"format": "pt"})
    del copies  # which frees their memory before the file is read back

    # safetensors makes the file for its owner alone. Give it the permissions of its neighbour.
    path.chmod(path.with_name("tokenizer.json").stat().st_mode)
    written = load_file(path)
    check_tensors(written.items(), weights, dtype)
    return written
