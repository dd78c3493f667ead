"""The `config.json` of a GPT-2, a Llama or a Qwen, to an `Architecture` and back.

Each key is used, or has a value that we compute, or cannot change the logits, or is refused.
"""

from typing import Any

from steadygpt.errors import UserError
from steadygpt.model.architecture import ROPE_SCALING, Architecture

# Llama 3's key for the context that it was first trained with, before RoPE was scaled.
_FIRST_CONTEXT = "original_max_position_embeddings"
_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_OFF = (False, None)
# For each of these keys, the values that our GPT computes.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "hidden_act": ("silu", "swish"),
    "scale_attn_weights": (True,),
    "is_causal": (True,),
    "partial_rotary_factor": (1.0, None),
    "pruned_heads": ({}, None),
    "scale_attn_by_inverse_layer_idx": _OFF,
    "add_cross_attention": _OFF,
    "is_encoder_decoder": _OFF,
    "attention_bias": _OFF,
    "tie_encoder_decoder": _OFF,
    "mlp_bias": _OFF,
    "use_sliding_window": _OFF,
    "rope_interleaved": _OFF,
    "use_mrope": _OFF,
    "n_special": _OFF,
}
# Older configs hold these in place of a generation_config.json.
GENERATION_KEYS = (
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups"),
    *("diversity_penalty", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids"),
    *("num_return_sequences", "output_scores", "return_dict_in_generate", "remove_invalid_values"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
# Bookkeeping, other heads, training and speed, like any key that begins with an underscore.
_CANNOT_MATTER = (
    *("architectures", "transformers_version", "transformers.js_config", "unsloth_version"),
    *("unsloth_fixed", "is_llama_config", "tokenizer_class", "task_specific_params", "dtype"),
    *("torch_dtype", "id2label", "label2id", "num_labels", "problem_type", "finetuning_task"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("summary_first_dropout", "predict_special_tokens", "initializer_range", "embd_pdrop"),
    *("attn_pdrop", "gradient_checkpointing", "pretraining_tp", "n_ctx", "use_cache"),
    *("output_past", "output_attentions", "output_hidden_states", "return_dict", "is_decoder"),
    *("torchscript", "use_bfloat16", "tf_legacy_loss", "chunk_size_feed_forward"),
    *("reorder_and_upcast_attn", "attn_implementation", "max_window_layers"),
)


def model_type(shape: Architecture) -> str:
    """Name the family of transformers that has this shape."""
    if not shape.modern:
        return "gpt2"
    if shape.qk_norm:
        return "qwen3"
    return "qwen2" if shape.qkv_bias else "llama"


def to_config(
    shape: Architecture, kind: str | None = None, activation: str | None = None
) -> dict[str, Any]:
    """Write a shape as a `config.json`, with another activation if one is given.

    `kind` overrides its `model_type`: a Qwen2 may be stated as a `llama` with biases.
    """
    kind = kind or model_type(shape)
    config: dict[str, Any] = {
        "model_type": kind,
        "architectures": [_CLASSES[kind]],
        "dtype": "float32",
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tie_weights,
    }
    if not shape.modern:
        return config | _gpt2_keys(shape, activation or "gelu_new")
    if kind == "llama" and shape.qkv_bias:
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
        first_context = int(scaling[_FIRST_CONTEXT])  # we hold it as a float
        keys["rope_scaling"] = {"rope_type": "llama3", **scaling, _FIRST_CONTEXT: first_context}
    return keys


class _Unsupported(Exception):
    """The config has something that our GPT does not compute. The message says what."""


def from_config(config: dict[str, Any], name: str) -> Architecture:
    """Read the `config.json` of the model `name`, or refuse one that our GPT would not match."""
    # Each key leaves this copy as it is read. A missing one has transformers' default.
    unread = dict(config)
    try:
        kind = unread.pop("model_type", None)
        if kind not in _CLASSES:
            raise _Unsupported(f"model_type {kind}")
        shape = _read_gpt2(unread) if kind == "gpt2" else _read_modern(unread, kind)
        for key, value in unread.items():
            _check_unread_key(key, value, name)
    except KeyError as missing:
        raise UserError(f"The config.json of {name} lacks {missing}. Fetch it again.") from None
    except _Unsupported as what:
        raise UserError(
            f"{name} has {what}, which steadygpt cannot express exactly. It opens plain GPT-2, "
            "Llama, Qwen2 and Qwen3 models, like openai-community/gpt2 or "
            "HuggingFaceTB/SmolLM2-135M."
        ) from None
    return shape


def _check_unread_key(key: str, value: Any, model_name: str) -> None:
    """Refuse a key that did not go into the shape, if it may change what the model computes."""
    if key in _SUPPORTED and value not in _SUPPORTED[key]:
        raise _Unsupported(f"{key} {str(value)[:60]}")
    is_known = key in (*_SUPPORTED, *GENERATION_KEYS, *_CANNOT_MATTER)
    is_harmless = value is None or key.startswith("_") or key.endswith("_token_id")
    if not (is_known or is_harmless):
        raise UserError(
            f"The config.json of {model_name} has {key}, which steadygpt does not know, and "
            "which may change what the model computes. If you are sure that it does not, "
            "take it out in a copy of the model."
        )


def _read_gpt2(unread: dict[str, Any]) -> Architecture:
    """Take a GPT-2's keys out of `unread`. Four of them have an alias, which wins."""
    return Architecture(
        vocab_size=unread.pop("vocab_size", 50257),
        context_length=unread.pop("max_position_embeddings", unread.pop("n_positions", 1024)),
        n_layers=unread.pop("num_hidden_layers", unread.pop("n_layer", 12)),
        n_heads=unread.pop("num_attention_heads", unread.pop("n_head", 12)),
        emb_dim=unread.pop("hidden_size", unread.pop("n_embd", 768)),
        mlp_dim=unread.pop("n_inner", None),
        dropout=unread.pop("resid_pdrop", 0.1),
        qkv_bias=True,
        tie_weights=unread.pop("tie_word_embeddings", True),
        norm_eps=unread.pop("layer_norm_epsilon", 1e-5),
    )


def _read_modern(unread: dict[str, Any], kind: str) -> Architecture:
    """Take the keys of a Llama, a Qwen2 or a Qwen3 out of `unread`."""
    layer_types = unread.pop("layer_types", None) or ()
    if any(layer_type != "full_attention" for layer_type in layer_types):
        raise _Unsupported("a sliding window (layer_types)")
    window = unread.pop("sliding_window", None)  # Qwen states one even where it is switched off
    if window and unread.get("use_sliding_window", kind == "llama"):
        raise _Unsupported(f"a sliding window (sliding_window {window})")
    theta, scaling = _read_rope(unread)
    # A Qwen3's `attention_bias` stays unread, and so is refused unless it is off.
    states_bias = kind != "qwen3" and unread.pop("attention_bias", False)
    return Architecture(
        vocab_size=unread.pop("vocab_size"),
        context_length=unread.pop("max_position_embeddings"),
        architecture="modern",
        n_layers=unread.pop("num_hidden_layers"),
        n_heads=unread.pop("num_attention_heads"),
        emb_dim=unread.pop("hidden_size"),
        n_kv_heads=unread.pop("num_key_value_heads", None),
        head_dim=unread.pop("head_dim", 128 if kind == "qwen3" else None),
        mlp_dim=unread.pop("intermediate_size"),
        dropout=unread.pop("attention_dropout", None) or 0.0,
        qkv_bias=kind == "qwen2" or bool(states_bias),
        qk_norm=kind == "qwen3",
        tie_weights=unread.pop("tie_word_embeddings", False),
        norm_eps=unread.pop("rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_scaling=scaling,
    )


def _read_rope(unread: dict[str, Any]) -> tuple[float, dict[str, float] | None]:
    """Take RoPE's keys out of `unread`. Return its theta, and Llama 3's scaling or None."""
    # Its options lie under `rope_scaling` in older configs, and under `rope_parameters` in newer.
    older = unread.pop("rope_scaling", None)
    newer = unread.pop("rope_parameters", None)
    if older and newer and older != newer:  # versions of transformers differ on which one holds
        raise _Unsupported("two rope scalings that differ (rope_scaling and rope_parameters)")
    options = dict(older or newer or {})
    options_key = "rope_scaling" if older else "rope_parameters"

    theta = options.pop("rope_theta", unread.pop("rope_theta", 10_000))
    rope_type = options.pop("rope_type", options.pop("type", "default"))
    first_context = unread.pop(_FIRST_CONTEXT, None)  # this one wins over that of the options
    scaling = None
    if rope_type == "llama3" and options.keys() >= set(ROPE_SCALING):
        if first_context:
            options[_FIRST_CONTEXT] = first_context
        scaling = {name: float(options.pop(name)) for name in ROPE_SCALING}
    elif rope_type != "default":
        raise _Unsupported(f"a rope scaling ({options_key}: {rope_type})")

    for name, value in options.items():  # any that are left must be without effect
        if value not in _SUPPORTED.get(name, (None,)):
            raise _Unsupported(f"{name} {value} in {options_key}")
    return float(theta), scaling
