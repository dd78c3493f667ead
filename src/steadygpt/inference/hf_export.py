"""Writing a folder that transformers loads with no custom code, or an adapter for PEFT."""

import json
import textwrap
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
import yaml
from safetensors.torch import save_file
from torch import nn

from steadygpt.data.card import DataCard
from steadygpt.errors import UserError
from steadygpt.inference.hf_format import (
    model_type,
    module_name,
    to_config,
    to_peft,
    to_transformers,
)
from steadygpt.inference.hf_import import WEIGHTS
from steadygpt.inference.loading import Network, StoredModel, build_own
from steadygpt.model.gpt import GPT
from steadygpt.runs.checkpoint import OUR_KEY, Checkpoint
from steadygpt.support.display import markdown, printable
from steadygpt.support.places import Place

# transformers' pipeline writes 256 tokens unless the model has a limit, whatever its context.
SHORT_CONTEXT = 512

# By transformers' names.
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu_new": partial(nn.GELU, approximate="tanh"),
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "relu2": lambda: _SquaredReLU(),
    "leaky_relu": nn.LeakyReLU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
}
_COMPARED_TOKENS = 2048


class _SquaredReLU(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.relu().square()


@torch.no_grad()
def as_stock(checkpoint: Checkpoint, network: Network) -> tuple[Checkpoint, str | None]:
    """A changed GPT as the stock one that gives its logits, with any other activation's name."""
    shape, own = checkpoint.base_architecture, build_own(checkpoint, network).eval()
    refusal = UserError(
        f"{network} cannot be exported, because the only change to a GPT that the format supports "
        f"is the MLP's activation ({', '.join(_ACTIVATIONS)}). Use generate with --network."
    )
    try:
        stock = GPT.from_weights(shape, checkpoint.weights).eval()
    except RuntimeError:  # other weights
        raise refusal from None
    size = (1, min(shape.context_length, _COMPARED_TOKENS))
    tokens = torch.randint(shape.vocab_size, size, generator=torch.Generator().manual_seed(0))
    expected, gaps = own(tokens), {}
    for name, make in _ACTIVATIONS.items():
        for block in stock.blocks:
            block.get_submodule("mlp").activation = make()
        gaps[name] = float((stock(tokens) - expected).abs().max() / expected.abs().max())
    if not gaps[best := min(gaps, key=gaps.__getitem__)] < 1e-5:
        raise refusal
    ours = {OUR_KEY: checkpoint.ours | {"architecture": asdict(shape)}}
    usual = "silu" if shape.modern else "gelu_new"
    return Checkpoint(checkpoint.path, checkpoint.contents | ours), None if best == usual else best


def write_hf(
    stored: StoredModel, folder: Path, dtype: torch.dtype, title: str, activation: str | None
) -> None:
    shape, tokenizer = stored.architecture, stored.tokenizer
    ends = tokenizer.conventions.end_tokens or [tokenizer.end_of_text]
    tokens = {"bos_token_id": stored.start_token, "eos_token_id": ends if ends[1:] else ends[0]}
    generation: dict[str, Any] = {
        "pad_token_id": ends[0],
        **tokenizer.conventions.generation,
        **tokens,
    }
    if shape.context_length < SHORT_CONTEXT:
        generation.setdefault("max_length", shape.context_length)
    # The rows beyond the tokenizer are padding, and transformers would sample them.
    kept = [i for i in generation.pop("suppress_tokens", None) or () if i < tokenizer.vocab_size]
    if suppressed := [*kept, *range(tokenizer.vocab_size, shape.vocab_size)]:
        generation["suppress_tokens"] = suppressed
    config = to_config(shape) | tokens | {"dtype": str(dtype).removeprefix("torch.")}
    if activation:
        config["hidden_act" if shape.modern else "activation_function"] = activation
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", generation)
    _write_tokenizer(stored, folder)
    (folder / "README.md").write_text(model_card(stored, title), "utf-8", "backslashreplace")
    _write_weights(to_transformers(stored.weights, shape), folder / WEIGHTS, dtype)


def write_adapter(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> None:
    """For PEFT, with the tokenizer, which may have gained a chat template."""
    shape, lora = checkpoint.architecture, checkpoint.lora
    assert lora is not None
    weights = to_peft(checkpoint.stored_weights, shape)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_of(checkpoint),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted({name.split(".")[-3] for name in weights}),
        "fan_in_fan_out": not shape.modern,
    }
    if lora.tokens:
        plain, config["trainable_token_indices"] = checkpoint.weights, {}
        for layer in ("token_embedding", "head")[: 2 - shape.tie_weights]:
            module = module_name(layer, shape)
            config["trainable_token_indices"][module.rpartition(".")[2]] = lora.tokens
            rows = plain[f"{layer}.weight"][list(lora.tokens)]
            weights[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = rows
    _write_json(folder / "adapter_config.json", config)
    _write_tokenizer(checkpoint, folder)
    _write_weights(weights, folder / "adapter_model.safetensors", dtype)


def base_of(checkpoint: Checkpoint) -> str | None:
    return checkpoint.ours.get("settings", {}).get("model", {}).get("init_from")


def _write_tokenizer(stored: StoredModel, folder: Path) -> None:
    tokenizer, conventions = stored.tokenizer, stored.tokenizer.conventions
    definition = json.loads(tokenizer.definition) | {"truncation": None, "padding": None}
    if isinstance(stored, Checkpoint) and not tokenizer.opening:
        definition["post_processor"] = None  # training put nothing around a text
    end = tokenizer.decode(conventions.end_tokens[:1] or [tokenizer.end_of_text])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("eos_token", "pad_token"), end),
        **conventions.special_tokens,
        "model_max_length": stored.architecture.context_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if conventions.chat_template:
        config["chat_template"] = conventions.chat_template
    _write_json(folder / "tokenizer.json", definition)
    _write_json(folder / "tokenizer_config.json", config)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")


def _write_weights(weights: dict[str, torch.Tensor], path: Path, dtype: torch.dtype) -> None:
    copies = {
        name: weight.to(dtype, memory_format=torch.contiguous_format, copy=True)
        for name, weight in weights.items()
    }
    save_file(copies, path, metadata={"format": "pt"})
    path.chmod(path.with_name("tokenizer.json").stat().st_mode)  # it is made for its owner alone


_RECIPE_FROM_TRAINER = (
    "max_steps",
    "max_epochs",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "precision",
)


def model_card(stored: StoredModel, title: str) -> str:
    shape = stored.architecture
    prompt = (
        '[{"role": "user", "content": "Hello"}]'
        if stored.tokenizer.conventions.chat_template
        else '"The"'
    )
    sections = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [steadygpt]\n---",
        f"# {markdown(title)}",
        f"A language model of the `{model_type(shape)}` family: {shape.n_layers} layers of width "
        f"{shape.emb_dim}, a vocabulary of {shape.vocab_size:,} and a context of "
        f"{shape.context_length:,} tokens.",
        _block(
            "from transformers import pipeline\n\n"
            f'write = pipeline("text-generation", {title!r})\n'
            f"print(write({prompt}, max_new_tokens={min(50, shape.context_length // 2)}))"
        ),
    ]
    if isinstance(stored, Checkpoint):
        sections += _training_sections(stored)
    else:
        source = markdown(_public(stored.name))
        sections.append(f"Converted by steadygpt from {source}. Its licence applies.")
    return "\n\n".join(sections) + "\n"


def _training_sections(checkpoint: Checkpoint) -> list[str]:
    forms = {
        "val_loss": "loss {:.4f}",
        "val_perplexity": "perplexity {:.2f}",
        "val_bits_per_byte": "{:.4f} bits per byte",
    }
    scores = checkpoint.ours["scores"]
    listed = ", ".join(form.format(scores[name]) for name, form in forms.items() if name in scores)
    result = (
        f"{listed} on the validation set"
        if listed
        else "these weights were saved between validations, so their loss was not measured"
    )
    sections = ["## Result", f"After {checkpoint.step:,} steps with steadygpt: {result}."]
    if described := checkpoint.ours["data"]:
        card = DataCard.from_dict(described)
        for source in card.sources:
            source.name = _public(source.name)
        sections += ["## Data", _block(card.describe())]
    if settings := checkpoint.ours.get("settings"):
        recipe = {key: settings[key] for key in ("seed_everything", "model", "data")}
        recipe["trainer"] = {key: settings["trainer"][key] for key in _RECIPE_FROM_TRAINER}
        sections += ["## Recipe", _block(yaml.safe_dump(_public(recipe), sort_keys=False))]
    return sections


def _public(value: Any) -> Any:
    """A card is for publishing: no secrets from URLs, no local folders, and no unset settings."""
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if not isinstance(value, str):
        return value
    if not Place(value).is_local:
        return str(Place(value))
    return PurePath(value).name if PurePath(value).is_absolute() else value


def _block(text: str) -> str:
    return textwrap.indent(printable(text.rstrip()), "    ")
