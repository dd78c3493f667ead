"""How transformers names and lays out the weights of a GPT-2, a Llama or a Qwen.

Its GPT-2 stores each matrix transposed. Its Llama and Qwen keep Q, K and V apart, and RoPE there
pairs the two halves of a head, where ours pairs neighbours.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture

Weights = dict[str, Tensor]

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
_ROTATED = ("attention.q", "attention.k", "attention.q_norm", "attention.k_norm")
# Buffers that older versions of transformers saved among the weights.
_NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


def transformers_names(shape: Architecture) -> dict[str, str]:
    """Theirs by ours, for each weight that a network of this family may have."""
    root, blocks = ("model", "layers") if shape.modern else ("transformer", "h")
    outer, inner = (_MODERN_OUTER, _MODERN_BLOCK) if shape.modern else (_GPT2_OUTER, _GPT2_BLOCK)
    modules = {ours: f"{root}.{theirs}" for ours, theirs in outer.items()} | {"head": "lm_head"}
    for i in range(shape.n_layers):
        for ours, theirs in inner.items():
            modules[f"blocks.{i}.{ours}"] = f"{root}.{blocks}.{i}.{theirs}"
    return {f"{a}.{kind}": f"{b}.{kind}" for a, b in modules.items() for kind in ("weight", "bias")}


def permute(name: str, weight: Tensor, shape: Architecture, to_theirs: bool) -> Tensor:
    if not shape.modern:
        return weight.T if name.startswith("blocks.") and weight.ndim == 2 else weight
    if not name.rpartition(".")[0].endswith(_ROTATED):
        return weight
    half = shape.head_size // 2
    by_head = weight.unflatten(0, (-1, half, 2) if to_theirs else (-1, 2, half))
    return by_head.transpose(1, 2).flatten(0, 2)


def to_transformers(
    weights: Mapping[str, Tensor], shape: Architecture, keep_layout: bool = False
) -> Weights:
    """A weight that they do not know keeps its name."""
    weights = dict(weights)
    if shape.tie_weights:
        weights.pop("head.weight", None)
    for prefix in (f"blocks.{i}.attention" for i in range(shape.n_layers)):
        if not shape.modern:
            weights.setdefault(f"{prefix}.qkv.bias", torch.zeros(3 * shape.emb_dim))
            continue
        for kind in ("weight", "bias") if shape.qkv_bias else ("weight",):
            fused = f"{prefix}.qkv.{kind}"
            if fused in weights and len(weights[fused]) == sum(shape.qkv_rows):
                for name, part in zip("qkv", weights.pop(fused).split(shape.qkv_rows), strict=True):
                    weights[f"{prefix}.{name}.{kind}"] = part
    if not keep_layout:
        weights = {name: permute(name, w, shape, to_theirs=True) for name, w in weights.items()}
    names = transformers_names(shape)
    return {names.get(name, name): weight for name, weight in weights.items()}


def to_peft(stored: Mapping[str, Tensor], shape: Architecture) -> Weights:
    """The LoRA adapters among these weights. B has the rows of its matrix, in their order."""
    from steadygpt.addons.lora.adapters import adapters_in

    names = transformers_names(shape)
    weights: Weights = {}
    for layer, adapters in adapters_in(stored, shape):
        parts = [layer] if len(adapters) == 1 else [layer.removesuffix("qkv") + x for x in "qkv"]
        for part, (a, b) in zip(parts, adapters, strict=True):
            if (name := f"{part}.weight") not in names:
                raise UserError(f"PEFT knows no layer like {part}. Use --format hf.")
            if shape.modern:
                b = permute(name, b, shape, to_theirs=True)
            module = peft_module(names[name])
            weights |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    return weights


def peft_module(transformers_name: str) -> str:
    """PEFT's name for the layer of that weight."""
    return f"base_model.model.{transformers_name.removesuffix('.weight')}"


def from_transformers(
    stored: Mapping[str, Tensor], shape: Architecture, keep_layout: bool = False
) -> Weights:
    """A weight that we do not know keeps its name, so that the caller can refuse it."""
    ours_for = {}
    for ours, theirs in transformers_names(shape).items():
        bare = theirs.removeprefix("transformer.").removeprefix("model.")  # as a GPT2Model saves it
        ours_for[theirs] = ours_for[bare] = ours
    weights = {}
    for name, weight in stored.items():
        if name in ours_for and not keep_layout:
            weight = permute(ours_for[name], weight, shape, to_theirs=False)
        if not name.endswith(_NOT_WEIGHTS):
            weights[ours_for.get(name, name)] = weight
    for prefix in (f"blocks.{i}.attention" for i in range(shape.n_layers)):
        for kind in ("weight", "bias"):
            if all(f"{prefix}.{name}.{kind}" in weights for name in "qkv"):
                parts = [weights.pop(f"{prefix}.{name}.{kind}") for name in "qkv"]
                weights[f"{prefix}.qkv.{kind}"] = torch.cat(parts)
    if shape.tie_weights:
        for name, twin in (("head", "token_embedding"), ("token_embedding", "head")):
            if f"{twin}.weight" in weights:
                weights.setdefault(f"{name}.weight", weights[f"{twin}.weight"])
    return weights
