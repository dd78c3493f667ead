"""An `Architecture` as the `config.json` of a GPT-2, a Llama or a Qwen."""

from typing import Any

from steadygpt.model.architecture import Architecture

_FIRST_CONTEXT = "original_max_position_embeddings"
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


def model_type(shape: Architecture) -> str:
    """Return transformers' `model_type` for a GPT of this shape."""
    if not shape.modern:  # "modern" is Llama's design, which the Qwens share
        return "gpt2"
    if shape.qk_norm:
        return "qwen3"
    return "qwen2" if shape.qkv_bias else "llama"


def to_config(
    shape: Architecture, kind: str | None = None, activation: str | None = None
) -> dict[str, Any]:
    """Return the `config.json` that describes a GPT of this shape to transformers.

    `activation` overrides the default activation function. `kind` overrides the `model_type`: for
    example, a shape with QKV biases is a `qwen2` by default, but can be written as a `llama`.
    """
    kind = kind or model_type(shape)
    config: dict[str, Any] = {
        "model_type": kind,
        "architectures": [CLASSES[kind]],
        "dtype": "float32",
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tie_weights,
    }
    if not shape.modern:
        return config | _gpt2_keys(shape, activation or "gelu_new")
    if kind == "llama" and shape.qkv_bias:  # a qwen2 always has them, so it needs no such key
        config["attention_bias"] = True
    return config | _modern_keys(shape, activation or "silu")


def _gpt2_keys(shape: Architecture, activation: str) -> dict[str, Any]:
    """Return the sizes and options of a GPT-2, by transformers' keys."""
    return {
        "n_positions": shape.context_length,
        "n_embd": shape.emb_dim,
        "n_layer": shape.n_layers,
        "n_head": shape.n_heads,
        "n_inner": shape.hidden_dim,
        "activation_function": activation,
        "layer_norm_epsilon": shape.norm_eps,
        "embd_pdrop": shape.dropout,
        "attn_pdrop": shape.dropout,
        "resid_pdrop": shape.dropout,
    }


def _modern_keys(shape: Architecture, activation: str) -> dict[str, Any]:
    """Return the sizes and options of a Llama or a Qwen, by transformers' keys."""
    keys: dict[str, Any] = {
        "max_position_embeddings": shape.context_length,
        "hidden_size": shape.emb_dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.hidden_dim,
        "hidden_act": activation,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
    }
    scaling = shape.rope_scaling
    if scaling:
        # The context length before RoPE was scaled. We store a float, but transformers an int.
        first_context = int(scaling[_FIRST_CONTEXT])
        keys["rope_scaling"] = {"rope_type": "llama3", **scaling, _FIRST_CONTEXT: first_context}
    return keys
