"""How transformers states a GPT-2, a Llama or a Qwen: its `config.json`, and its weights.

Its GPT-2 stores each matrix transposed. Its Llama and Qwen keep Q, K and V apart, and RoPE there
pairs the two halves of a head, where ours pairs neighbours.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from steadygpt.errors import UserError
from steadygpt.model.architecture import ROPE_SCALING, Architecture
from steadygpt.model.lora import adapters_in

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# The values that we can express, each beginning with the one that holds if the key is absent.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1.0,),
    "use_sliding_window": (False,),
    "quantization_config": (None,),
}


def model_type(shape: Architecture) -> str:
    if not shape.modern:
        return "gpt2"
    return "qwen3" if shape.qk_norm else "qwen2" if shape.qkv_bias else "llama"


def to_config(shape: Architecture) -> dict[str, Any]:
    kind = model_type(shape)
    config = {
        "model_type": kind,
        "architectures": [_CLASSES[kind]],
        "dtype": "float32",
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tie_weights,
    }
    if not shape.modern:
        return config | {
            "n_positions": shape.context_length,
            "n_embd": shape.emb_dim,
            "n_layer": shape.n_layers,
            "n_head": shape.n_heads,
            "n_inner": shape.hidden_dim,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": shape.norm_eps,
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), shape.dropout),
        }
    return config | {
        "max_position_embeddings": shape.context_length,
        "hidden_size": shape.emb_dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.hidden_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        **_rope_scaling(shape),
    }


def _rope_scaling(shape: Architecture) -> dict[str, Any]:
    if not (scaling := shape.rope_scaling):
        return {}
    first_context = {ROPE_SCALING[-1]: int(scaling[ROPE_SCALING[-1]])}
    return {"rope_scaling": {"rope_type": "llama3"} | scaling | first_context}


def from_config(config: dict[str, Any], name: str) -> Architecture:
    _refuse_what_we_cannot_express(config, name)
    if config["model_type"] == "gpt2":  # a missing key has transformers' default
        return Architecture(
            vocab_size=config.get("vocab_size", 50257),
            context_length=config.get("n_positions", 1024),
            n_layers=config.get("n_layer", 12),
            n_heads=config.get("n_head", 12),
            emb_dim=config.get("n_embd", 768),
            mlp_dim=config.get("n_inner"),
            dropout=config.get("resid_pdrop", 0.1),
            qkv_bias=True,
            tie_weights=config.get("tie_word_embeddings", True),
            norm_eps=config.get("layer_norm_epsilon", 1e-5),
        )
    is_qwen3 = config["model_type"] == "qwen3"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    is_scaled = rope.get("rope_type", rope.get("type")) == "llama3"
    try:
        return Architecture(
            vocab_size=config["vocab_size"],
            context_length=config["max_position_embeddings"],
            architecture="modern",
            n_layers=config["num_hidden_layers"],
            n_heads=config["num_attention_heads"],
            emb_dim=config["hidden_size"],
            n_kv_heads=config.get("num_key_value_heads"),
            head_dim=config.get("head_dim", 128 if is_qwen3 else None),
            mlp_dim=config["intermediate_size"],
            dropout=config.get("attention_dropout") or 0.0,
            qkv_bias=config["model_type"] == "qwen2",
            qk_norm=is_qwen3,
            tie_weights=config.get("tie_word_embeddings", False),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_theta=float(rope.get("rope_theta", config.get("rope_theta", 10_000))),
            rope_scaling={key: float(rope[key]) for key in ROPE_SCALING} if is_scaled else None,
        )
    except KeyError as missing:
        raise UserError(f"The config.json of {name} lacks {missing}. Fetch it again.") from None


def _refuse_what_we_cannot_express(config: dict[str, Any], name: str) -> None:
    def refuse(what: str) -> UserError:
        return UserError(
            f"{name} has {what}, which steadygpt cannot express exactly. It opens plain GPT-2, "
            "Llama, Qwen2 and Qwen3 models, like openai-community/gpt2 or "
            "HuggingFaceTB/SmolLM2-135M."
        )

    if (kind := config.get("model_type")) not in _CLASSES:
        raise refuse(f"model_type {kind}")
    if any(layer != "full_attention" for layer in config.get("layer_types") or ()):
        raise refuse("a sliding window (layer_types)")
    # Qwen states a window even where it is switched off.
    if config.get("sliding_window") and config.get(
        "use_sliding_window", not kind.startswith("qwen")
    ):
        raise refuse(f"a sliding window (sliding_window {config['sliding_window']})")
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key) or {}
        scaling = rope.get("rope_type", rope.get("type", "default"))
        if scaling != "default" and not (scaling == "llama3" and rope.keys() >= {*ROPE_SCALING}):
            raise refuse(f"a rope scaling ({key}: {scaling})")
        config = config | rope
    for key, allowed in _REQUIRED.items():
        if config.get(key, allowed[0]) not in allowed:
            raise refuse(f"{key} {str(config[key])[:60]}")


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


def _names(shape: Architecture) -> Iterator[tuple[str, str]]:
    """Ours and theirs, for each weight that a network of this family may have."""
    root, blocks = ("model", "layers") if shape.modern else ("transformer", "h")
    outer, inner = (_MODERN_OUTER, _MODERN_BLOCK) if shape.modern else (_GPT2_OUTER, _GPT2_BLOCK)
    modules = [(ours, f"{root}.{theirs}") for ours, theirs in outer.items()] + [("head", "lm_head")]
    modules += [
        (f"blocks.{i}.{ours}", f"{root}.{blocks}.{i}.{theirs}")
        for i in range(shape.n_layers)
        for ours, theirs in inner.items()
    ]
    return ((f"{a}.{kind}", f"{b}.{kind}") for a, b in modules for kind in ("weight", "bias"))


def _relaid(name: str, weight: Tensor, shape: Architecture, to_theirs: bool) -> Tensor:
    if not shape.modern:
        return weight.T if name.startswith("blocks.") and weight.ndim == 2 else weight
    if not name.rpartition(".")[0].endswith(_ROTATED):
        return weight
    half = shape.head_size // 2
    by_head = weight.unflatten(0, (-1, half, 2) if to_theirs else (-1, 2, half))
    return by_head.transpose(1, 2).flatten(0, 2)


def to_transformers(
    weights: Mapping[str, Tensor], shape: Architecture, relay: bool = True
) -> Weights:
    """Without `relay`, only the names are theirs."""
    weights = dict(weights)
    if shape.tie_weights:
        del weights["head.weight"]
    for prefix in (f"blocks.{i}.attention" for i in range(shape.n_layers)):
        if shape.modern:
            for kind in ("weight", "bias")[: 1 + shape.qkv_bias]:
                parts = weights.pop(f"{prefix}.qkv.{kind}").split(shape.qkv_rows)
                weights |= {f"{prefix}.{n}.{kind}": p for n, p in zip("qkv", parts, strict=True)}
        else:
            weights.setdefault(f"{prefix}.qkv.bias", torch.zeros(3 * shape.emb_dim))
    return {
        theirs: _relaid(ours, weights[ours], shape, to_theirs=True) if relay else weights[ours]
        for ours, theirs in _names(shape)
        if ours in weights
    }


def to_peft(stored: Mapping[str, Tensor], shape: Architecture) -> Weights:
    """The LoRA adapters among these weights. B has the rows of its matrix, in their order."""
    theirs_for, found = dict(_names(shape)), {}
    for layer, adapters in adapters_in(stored, shape):
        names = [layer.removesuffix("qkv") + name for name in "qkv"] if adapters[1:] else [layer]
        for name, (a, b) in zip(names, adapters, strict=True):
            if not (theirs := theirs_for.get(f"{name}.weight")):
                raise UserError(f"PEFT knows no layer like {name}. Use --format hf.")
            module = f"base_model.model.{theirs.removesuffix('.weight')}"
            found[f"{module}.lora_A.weight"] = a
            in_order = _relaid(f"{name}.weight", b, shape, to_theirs=True) if shape.modern else b
            found[f"{module}.lora_B.weight"] = in_order
    return found


def module_name(layer: str, shape: Architecture) -> str:
    return dict(_names(shape))[f"{layer}.weight"].removesuffix(".weight")


def from_transformers(stored: Mapping[str, Tensor], shape: Architecture) -> Weights:
    """A weight that we do not know keeps its name, so that the caller can refuse it."""
    ours_for = {}
    for ours, theirs in _names(shape):  # a bare GPT2Model saves them without the first word
        ours_for[theirs] = ours_for[theirs.removeprefix("transformer.").removeprefix("model.")] = (
            ours
        )
    weights = {
        ours_for.get(name, name): _relaid(ours_for.get(name, ""), weight, shape, to_theirs=False)
        for name, weight in stored.items()
        if not name.endswith(_NOT_WEIGHTS)
    }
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
