"""Writing a folder that transformers loads with no custom code.

The shape is the GPT's sizes and options, and a family is a `model_type` of transformers, like
"llama". The other writers of folders share the helpers from `losses_in_blocks` on.
"""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from steadygpt.addons.export.export_score import Losses, LossesWith, Scorer
from steadygpt.addons.export.foreign_tokenizers import is_qwens
from steadygpt.addons.export.model_card import pipeline_usage, write_card
from steadygpt.addons.export.read_back import WeightType, check_logits, check_tensors
from steadygpt.addons.pretrained import in_transformers
from steadygpt.addons.pretrained.hf_config import model_type, to_config
from steadygpt.addons.pretrained.hf_conventions import generation_config, tokenizer_files
from steadygpt.addons.pretrained.hf_format import Weights, from_transformers, to_transformers
from steadygpt.addons.pretrained.hf_import import WEIGHTS
from steadygpt.addons.pretrained.hf_models import quiet_and_offline
from steadygpt.model.architecture import Architecture
from steadygpt.model.probe import Forward
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.stored_model import StoredModel

_TOKENS_SCORED_AT_ONCE = 512
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def write_hf(
    stored: StoredModel, folder: Path, scorer: Scorer, title: str, activation: str | None
) -> list[str]:
    """Write a GPT as a folder for transformers, and return what to tell the user.

    `title` names the model in its README. `activation` is transformers' name for the network's
    activation, or None for the family's usual one.
    """
    shape = stored.architecture
    trained = stored.weights
    generation = generation_config(stored, shape.vocab_size, shape.context_length)
    family, weights = _family_and_weights(stored, trained)  # may add biases of zero

    # The config is checked as it is read back from its file.
    config = to_config(shape, family, activation) | start_and_end_ids(generation)
    config["dtype"] = dtype_name(scorer.dtype)
    write_json(folder / "config.json", config)
    check_logits(stored, read_json(folder / "config.json"), weights)

    write_json(folder / "generation_config.json", generation)
    write_tokenizer(stored, folder, shape.context_length)
    # Score the weights as they come back from the file, rounded to `--dtype`.
    written = write_weights(weights, folder / WEIGHTS, scorer.dtype)
    by_our_name = from_transformers(written, shape)
    rounded = {name: by_our_name[name] for name in trained}  # without the added biases of zero
    result = scorer.describe(trained, rounded, stock_losses(shape, activation))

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

    # transformers would load a Qwen2 with Qwen's tokenizer, and this model has another. So write it
    # as a Llama with attention biases, which computes the same once o_proj has a bias of zero.
    for layer in range(shape.n_layers):
        weights[f"model.layers.{layer}.self_attn.o_proj.bias"] = torch.zeros(shape.emb_dim)
    return "llama", weights


def stock_losses(shape: Architecture, activation: str | None = None) -> LossesWith:
    """Return a function that turns a GPT's weights into a function from a batch to its losses.

    The losses come from transformers' built-in ("stock") model class. A `Scorer` calls the function
    once for each set of weights that it compares, like the rounded and the trained.
    """
    config = to_config(shape, activation=activation)

    def losses_with(weights: Weights) -> Losses:
        """Build transformers' model around these weights, which have our names."""
        model = in_transformers.build(config, to_transformers(weights, shape))

        def features_of(tokens: Tensor) -> Tensor:
            return model.base_model(tokens, use_cache=False).last_hidden_state

        return partial(losses_in_blocks, features_of, model.lm_head)

    return losses_with


def losses_in_blocks(
    features_of: Forward, head: Forward, tokens: Tensor, targets: Tensor
) -> Tensor:
    """Return the loss in nats of each scored target. A negative target is not scored.

    `features_of` runs the network up to its `head`. The head takes a block of tokens at a time,
    since the logits of a whole batch would take much memory.
    """
    is_scored = targets >= 0
    with quiet_and_offline():
        features = features_of(tokens)[is_scored]  # (scored tokens, width)
    feature_blocks = features.split(_TOKENS_SCORED_AT_ONCE)
    target_blocks = targets[is_scored].split(_TOKENS_SCORED_AT_ONCE)
    nats = []
    for block_features, block_targets in zip(feature_blocks, target_blocks, strict=True):
        nats.append(F.cross_entropy(head(block_features), block_targets, reduction="none"))
    return torch.cat(nats)


def dtype_name(dtype: WeightType) -> str:
    """Return the type's name in a `config.json`, like "bfloat16"."""
    return str(DTYPES[dtype]).removeprefix("torch.")


def start_and_end_ids(generation: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a generation config that `config.json` repeats."""
    return {name: generation[name] for name in ("bos_token_id", "eos_token_id")}


def write_tokenizer(stored: StoredModel, folder: Path, context_length: int) -> None:
    """Write `tokenizer.json`, and `tokenizer_config.json` with any chat template."""
    # Some tokenizers append a token to each text, which our training never does. For a model that
    # was trained here, `tokenizer_files` takes that step out.
    is_trained_here = isinstance(stored, Checkpoint)
    for name, content in tokenizer_files(stored.tokenizer, context_length, is_trained_here).items():
        write_json(folder / name, content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def write_weights(
    weights: Weights, path: Path, dtype: WeightType, unrounded: Collection[str] = ()
) -> Weights:
    """Write a safetensors file, check it, and return its tensors as they are read back.

    Integers, and the tensors named in `unrounded`, keep their type. Call `write_tokenizer` first,
    since this file takes its permissions from `tokenizer.json`.
    """
    # safetensors takes only contiguous tensors that share no memory.
    copies = {}
    for name, weight in weights.items():
        keeps_type = name in unrounded or not weight.is_floating_point()
        stored_type = weight.dtype if keeps_type else DTYPES[dtype]
        copies[name] = weight.to(stored_type, memory_format=torch.contiguous_format, copy=True)
    save_file(copies, path, metadata={"format": "pt"})
    del copies  # which frees their memory before the file is read back

    share_like_its_neighbours(path)
    written = load_file(path)
    check_tensors(written.items(), weights, dtype)
    return written


def share_like_its_neighbours(path: Path) -> None:
    """Give a safetensors file the permissions of the `tokenizer.json` beside it.

    safetensors makes a file that only its owner can read, whatever the umask is.
    """
    path.chmod(path.with_name("tokenizer.json").stat().st_mode)
