"""How transformers names and lays out the weights of a GPT-2, a Llama or a Qwen.

Its GPT-2 stores each matrix transposed. Its Llama and Qwen, which we call modern, keep Q, K and V
apart, and RoPE there pairs the two halves of a head, where ours pairs neighbours.

"Our" names and layout are those of steadygpt's GPT, and "their" are transformers'. The layout is
the order of a weight's rows and columns.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture

Weights = dict[str, Tensor]

# transformers' name for each of our layers, outside the blocks and inside one.
_GPT2_OUTER = {"token_embedding": "wte", "position_embedding": "wpe", "final_norm": "ln_f"}
_GPT2_BLOCK = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.output": "mlp.c_proj",
}
_MODERN_OUTER = {"token_embedding": "embed_tokens", "final_norm": "norm"}
_MODERN_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention.output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.output": "mlp.down_proj",
}
# The layers whose outputs RoPE rotates, so that the order of their rows matters.
_ROTATED = ("attention.q", "attention.k", "attention.q_norm", "attention.k_norm")
_NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


def transformers_names(shape: Architecture) -> dict[str, str]:
    """Map our GPT's parameter names to transformers'. Each layer gets a bias entry, used or not."""
    if shape.modern:  # a Llama or a Qwen, as against a GPT-2
        layers = _layer_names("model", "layers", _MODERN_OUTER, _MODERN_BLOCK, shape.n_layers)
    else:
        layers = _layer_names("transformer", "h", _GPT2_OUTER, _GPT2_BLOCK, shape.n_layers)
    names = {}
    for our_layer, their_layer in layers.items():
        names[f"{our_layer}.weight"] = f"{their_layer}.weight"
        names[f"{our_layer}.bias"] = f"{their_layer}.bias"
    return names


def _layer_names(
    root: str, blocks: str, outer: dict[str, str], in_block: dict[str, str], n_layers: int
) -> dict[str, str]:
    """Map each of our layers' full names to transformers'.

    For a Llama, `root` is "model" and `blocks` is "layers". So "blocks.0.mlp.up" maps to
    "model.layers.0.mlp.up_proj". `outer` and `in_block` map our short names to transformers', for
    the layers outside the blocks and inside a block.
    """
    layers = {our_name: f"{root}.{their_name}" for our_name, their_name in outer.items()}
    layers["head"] = "lm_head"
    for index in range(n_layers):
        for our_name, their_name in in_block.items():
            layers[f"blocks.{index}.{our_name}"] = f"{root}.{blocks}.{index}.{their_name}"
    return layers


def permute(name: str, weight: Tensor, shape: Architecture, to_theirs: bool) -> Tensor:
    """Convert a weight to transformers' layout, or from it if `to_theirs` is false.

    `name` is our name for the weight, in both directions.
    """
    if not shape.modern:  # transformers' GPT-2 stores each matrix of a block transposed
        is_block_matrix = name.startswith("blocks.") and weight.ndim == 2
        return weight.T if is_block_matrix else weight
    layer = name.rpartition(".")[0]
    if not layer.endswith(_ROTATED):  # only the layers that feed RoPE differ
        return weight
    # RoPE rotates a head's rows in pairs (x, y). Our order is x0 y0 x1 y1, and theirs x0 x1 y0 y1.
    # So view each head's rows as a grid, and transpose the grid.
    pairs = shape.head_size // 2
    grid = (pairs, 2) if to_theirs else (2, pairs)
    by_head = weight.unflatten(0, (-1, *grid))  # (heads, *grid), and a matrix's columns after that
    return by_head.transpose(1, 2).flatten(0, 2)


def to_transformers(
    weights: Mapping[str, Tensor], shape: Architecture, keep_layout: bool = False
) -> Weights:
    """Convert our GPT's state dict to transformers'. An unknown weight keeps its name.

    `keep_layout` skips the transposing and reordering of rows, as the GGUF export may need.
    """
    weights = dict(weights)
    if shape.tie_weights:  # transformers stores only the embedding
        weights.pop("head.weight", None)
    for attention in _attention_layers(shape):
        if shape.modern:  # transformers' Llama and Qwen keep Q, K and V in separate layers
            _split_qkv(weights, attention, shape)
        else:  # transformers' GPT-2 always has this bias
            weights.setdefault(f"{attention}.qkv.bias", torch.zeros(3 * shape.emb_dim))
    names = transformers_names(shape)
    converted = {}
    for name, weight in weights.items():
        laid_out = weight if keep_layout else permute(name, weight, shape, to_theirs=True)
        converted[names.get(name, name)] = laid_out
    return converted


def from_transformers(
    stored: Mapping[str, Tensor], shape: Architecture, keep_layout: bool = False
) -> Weights:
    """Convert transformers' state dict to our GPT's.

    `keep_layout` skips the transposing and reordering of rows, for weights that are already in our
    order. An unknown weight keeps its name, so that the caller can refuse it.
    """
    our_names = {}
    for our_name, their_name in transformers_names(shape).items():
        our_names[their_name] = our_name
        # A model without a head, like a GPT2Model, saves its names without their first part.
        our_names[their_name.removeprefix("transformer.").removeprefix("model.")] = our_name

    weights = {}
    for name, weight in stored.items():
        if name.endswith(_NOT_WEIGHTS):  # a buffer that older versions of transformers saved
            continue
        if name in our_names and not keep_layout:
            weight = permute(our_names[name], weight, shape, to_theirs=False)
        weights[our_names.get(name, name)] = weight
    for attention in _attention_layers(shape):
        _join_qkv(weights, attention)

    if shape.tie_weights:  # the file may hold only one of the two
        if "token_embedding.weight" in weights:
            weights.setdefault("head.weight", weights["token_embedding.weight"])
        elif "head.weight" in weights:
            weights["token_embedding.weight"] = weights["head.weight"]
    return weights


def mismatch(name: str, where: str) -> UserError:
    """Return the error for model `name`, whose weight or part `where` contradicts its config."""
    return UserError(
        f"The weights of {name} do not fit its config.json, at {where}. "
        "Name a whole causal language model, with its own config."
    )


def _attention_layers(shape: Architecture) -> list[str]:
    return [f"blocks.{index}.attention" for index in range(shape.n_layers)]


def _split_qkv(weights: Weights, attention: str, shape: Architecture) -> None:
    """Replace one block's fused `qkv` in `weights` by `q`, `k` and `v`.

    `attention` is the layer's name, like "blocks.0.attention". `shape.qkv_rows` holds the row
    counts of Q, K and V. A `qkv` with another total is left as it is.
    """
    kinds = ("weight", "bias") if shape.qkv_bias else ("weight",)
    for kind in kinds:
        fused_name = f"{attention}.qkv.{kind}"
        if fused_name in weights and len(weights[fused_name]) == sum(shape.qkv_rows):
            parts = weights.pop(fused_name).split(shape.qkv_rows)
            for letter, part in zip("qkv", parts, strict=True):
                weights[f"{attention}.{letter}.{kind}"] = part


def _join_qkv(weights: Weights, attention: str) -> None:
    """Replace one block's `q`, `k` and `v` by the fused `qkv`, if it has all three."""
    for kind in ("weight", "bias"):
        names = [f"{attention}.{letter}.{kind}" for letter in "qkv"]
        if all(name in weights for name in names):
            weights[f"{attention}.qkv.{kind}"] = torch.cat([weights.pop(name) for name in names])
