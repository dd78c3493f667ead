"""Writing a folder that transformers loads with no custom code, with its model card."""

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
from steadygpt.data.download import is_url, without_secrets
from steadygpt.data.remote import is_remote
from steadygpt.errors import UserError
from steadygpt.inference.hf_format import model_type, to_config, to_transformers
from steadygpt.inference.hf_import import WEIGHTS, HuggingFaceModel
from steadygpt.inference.loading import Network, StoredModel, build_own
from steadygpt.model.gpt import GPT
from steadygpt.runs.checkpoint import OUR_KEY, Checkpoint
from steadygpt.support.display import markdown, printable

FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "README.md",
    WEIGHTS,
)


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
        f"{network} computes what the format cannot say: of a GPT's parts, it lets only the "
        f"MLP's activation differ ({', '.join(_ACTIVATIONS)}). Use generate with --network."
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
    definition = json.loads(tokenizer.definition)
    ends = [tokenizer.end_of_text]
    if isinstance(stored, HuggingFaceModel):
        ends = stored.end_tokens or ends
    else:
        definition["post_processor"] = None  # training put nothing around a text
    tokens = {"bos_token_id": stored.start_token, "eos_token_id": ends if ends[1:] else ends[0]}
    # The rows beyond the tokenizer are padding, and transformers would sample them.
    padding = list(range(tokenizer.vocab_size, shape.vocab_size))
    contents: dict[str, Any] = {
        "config.json": to_config(shape) | tokens | {"dtype": str(dtype).removeprefix("torch.")},
        "generation_config.json": tokens
        | {"pad_token_id": ends[0]}
        | ({"suppress_tokens": padding} if padding else {}),
        "tokenizer.json": definition | {"truncation": None, "padding": None},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict.fromkeys(("eos_token", "pad_token"), tokenizer.decode(ends[:1])),
            "model_max_length": shape.context_length,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    if activation:
        contents["config.json"]["hidden_act" if shape.modern else "activation_function"] = (
            activation
        )
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")
    (folder / "README.md").write_text(model_card(stored, title), "utf-8", "backslashreplace")
    weights = {
        name: weight.to(dtype, memory_format=torch.contiguous_format, copy=True)
        for name, weight in to_transformers(stored.weights, shape).items()
    }
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / WEIGHTS).chmod(
        (folder / "README.md").stat().st_mode
    )  # it is made for its owner alone


_RECIPE_FROM_TRAINER = (
    "max_steps",
    "max_epochs",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "precision",
)


def model_card(stored: StoredModel, title: str) -> str:
    shape = stored.architecture
    sections = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [steadygpt]\n---",
        f"# {markdown(title)}",
        f"A language model of the `{model_type(shape)}` family: {shape.n_layers} layers of width "
        f"{shape.emb_dim}, a vocabulary of {shape.vocab_size:,} and a context of "
        f"{shape.context_length:,} tokens.",
        _block(
            "from transformers import pipeline\n\n"
            f'write = pipeline("text-generation", {title!r})\n'
            f'print(write("The", max_new_tokens={min(50, shape.context_length // 2)}))'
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
        f"{listed} on the validation part"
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
    if is_url(value) or is_remote(value):
        return without_secrets(value)
    return PurePath(value).name if PurePath(value).is_absolute() else value


def _block(text: str) -> str:
    return textwrap.indent(printable(text.rstrip()), "    ")
