"""Writing a folder that transformers loads with no custom code."""

import json
from collections.abc import Collection
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from steadygpt.addons.export.export_score import Losses, LossesWith, Scorer
from steadygpt.addons.export.model_card import pipeline_usage, write_card
from steadygpt.addons.export.read_back import WeightType, check_logits, check_tensors
from steadygpt.addons.pretrained import reference
from steadygpt.addons.pretrained.hf_config import model_type, to_config
from steadygpt.addons.pretrained.hf_format import Weights, from_transformers, to_transformers
from steadygpt.addons.pretrained.hf_import import WEIGHTS
from steadygpt.data.tokens.tokenizer_spec import is_qwens
from steadygpt.inference.loading import Network, StoredModel, build_own, require_own
from steadygpt.inference.prompts import end_tokens
from steadygpt.model.architecture import Architecture
from steadygpt.model.probe import Probe, forward_of
from steadygpt.runs.checkpoint import OUR_KEY, Checkpoint

# transformers' pipeline writes 256 tokens unless the model has a limit, whatever its context.
SHORT_CONTEXT = 512
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_ROUNDING_HERE = 1e-5  # between two computations on this machine


def as_stock(stored: StoredModel, network: Network) -> tuple[Checkpoint, str | None] | None:
    """A changed GPT as any stock one that gives its logits, with another activation's name."""
    if not (checkpoint := require_own(stored)).has_shape:
        return None
    shape, built = checkpoint.base_architecture, build_own(checkpoint, network)
    if any(getattr(layer, "window", None) for layer in built.modules()):
        return None  # a probe may be too short to show it
    forward, end = forward_of(built), checkpoint.tokenizer.end_of_text
    probe = Probe.take(forward, shape.vocab_size, shape.context_length, end_of_text=end)
    configs = {name: to_config(shape, activation=name) for name in reference.ACTIVATIONS}
    try:
        weight = to_transformers(checkpoint.weights, shape).__getitem__
        gaps = {k: probe.gap(partial(reference.logits, v, weight)) for k, v in configs.items()}
    except (KeyError, RuntimeError):  # other weights
        return None
    best = min(gaps, key=gaps.__getitem__)
    if not gaps[best] < _ROUNDING_HERE:
        return None
    ours = {OUR_KEY: checkpoint.ours | {"architecture": asdict(shape)}}
    stock = Checkpoint(checkpoint.path, checkpoint.contents | ours)
    return stock, None if configs[best] == to_config(shape) else best


def write_hf(
    stored: StoredModel, folder: Path, scorer: Scorer, title: str, activation: str | None
) -> list[str]:
    """Writes the folder, and returns what to tell the user."""
    shape, tokenizer = stored.architecture, stored.tokenizer
    trained = stored.weights
    generation = generation_config(stored, shape.vocab_size, shape.context_length)
    tokens = {name: generation[name] for name in ("bos_token_id", "eos_token_id")}
    family, weights = model_type(shape), to_transformers(trained, shape)
    # transformers gives a Qwen2 the tokenizer of Qwen, whatever tokenizer.json says.
    if family == "qwen2" and not is_qwens(json.loads(tokenizer.definition)):
        family = "llama"
        for index in range(shape.n_layers):
            weights[f"model.layers.{index}.self_attn.o_proj.bias"] = torch.zeros(shape.emb_dim)
    config = to_config(shape, family, activation) | tokens
    config["dtype"] = dtype_name(scorer.dtype)
    write_json(folder / "config.json", config)
    check_logits(stored, read_json(folder / "config.json"), weights, weights.__getitem__)
    write_json(folder / "generation_config.json", generation)
    write_tokenizer(stored, folder, shape.context_length)
    written = from_transformers(write_weights(weights, folder / WEIGHTS, scorer.dtype), shape)
    result = scorer.describe(trained, written, stock_losses(shape, activation))
    about = (
        f"A language model of the `{family}` family: {shape.n_layers} layers of width "
        f"{shape.emb_dim}, a vocabulary of {shape.vocab_size:,} and a context of "
        f"{shape.context_length:,} tokens."
    )
    usage = pipeline_usage(stored, title, shape.context_length)
    write_card(folder, stored, title, about=about, usage=usage, result=result)
    return result


def stock_losses(shape: Architecture, activation: str | None = None) -> LossesWith:
    """Returns the way to score weights as the stock network of transformers would."""
    config = to_config(shape, activation=activation)

    def losses_with(weights: Weights) -> Losses:
        return partial(reference.losses, config, to_transformers(weights, shape).__getitem__)

    return losses_with


def dtype_name(dtype: WeightType) -> str:
    return str(_DTYPES[dtype]).removeprefix("torch.")


def generation_config(stored: StoredModel, logits: int, context_length: int) -> dict[str, Any]:
    tokenizer = stored.tokenizer
    ends = end_tokens(tokenizer)
    eos = ends if len(ends) > 1 else ends[0]
    tokens = {"bos_token_id": stored.start_token, "eos_token_id": eos}
    generation: dict[str, Any] = (
        {"pad_token_id": ends[0]} | tokenizer.conventions.generation | tokens
    )
    if context_length < SHORT_CONTEXT:
        generation.setdefault("max_length", context_length)
    # The rows beyond the tokenizer are padding, and transformers would sample them.
    kept = [i for i in generation.pop("suppress_tokens", None) or () if i < tokenizer.vocab_size]
    if suppressed := [*kept, *range(tokenizer.vocab_size, logits)]:
        generation["suppress_tokens"] = suppressed
    return generation


def write_tokenizer(stored: StoredModel, folder: Path, context_length: int) -> None:
    tokenizer, conventions = stored.tokenizer, stored.tokenizer.conventions
    definition = json.loads(tokenizer.definition) | {"truncation": None, "padding": None}
    definition["decoder"] = tokenizer.decoder_definition
    if isinstance(stored, Checkpoint) and not tokenizer.opening:
        definition["post_processor"] = None  # training put nothing around a text
    end = tokenizer.decode(end_tokens(tokenizer)[:1])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("eos_token", "pad_token"), end),
        **conventions.special_tokens,
        "model_max_length": context_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if conventions.chat_template:
        config["chat_template"] = conventions.chat_template
    write_json(folder / "tokenizer.json", definition)
    write_json(folder / "tokenizer_config.json", config)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def write_weights(
    weights: Weights, path: Path, dtype: WeightType, unrounded: Collection[str] = ()
) -> Weights:
    """Writes a safetensors file, and returns its tensors as they are read back."""
    copies = {}
    for name, weight in weights.items():
        keeps_type = name in unrounded or not weight.is_floating_point()
        kind = weight.dtype if keeps_type else _DTYPES[dtype]
        copies[name] = weight.to(kind, memory_format=torch.contiguous_format, copy=True)
    save_file(copies, path, metadata={"format": "pt"})
    del copies
    path.chmod(path.with_name("tokenizer.json").stat().st_mode)  # it is made for its owner alone
    written = load_file(path)
    check_tensors(written.items(), weights, dtype)
    return written
