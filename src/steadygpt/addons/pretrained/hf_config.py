"""The `config.json` of a GPT-2, a Llama or a Qwen, to an `Architecture` and back.

Each key is used, or has a value that we compute, or cannot change the logits, or is refused.
"""

from typing import Any

from steadygpt.errors import UserError
from steadygpt.model.architecture import ROPE_SCALING, Architecture

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {  # the values that we compute
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "hidden_act": ("silu", "swish"),
    "scale_attn_weights": (True,),
    "is_causal": (True,),
    "partial_rotary_factor": (1.0, None),
    "pruned_heads": ({}, None),
    **dict.fromkeys(
        (
            *("scale_attn_by_inverse_layer_idx", "add_cross_attention", "is_encoder_decoder"),
            *("attention_bias", "tie_encoder_decoder", "mlp_bias", "use_sliding_window"),
            *("rope_interleaved", "use_mrope", "n_special"),
        ),
        (False, None),
    ),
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
    if not shape.modern:
        return "gpt2"
    if shape.qk_norm:
        return "qwen3"
    return "qwen2" if shape.qkv_bias else "llama"


def to_config(
    shape: Architecture, kind: str | None = None, activation: str | None = None
) -> dict[str, Any]:
    """A Qwen2 may be stated as a `llama` with biases."""
    kind = kind or model_type(shape)
    config: dict[str, Any] = {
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
            "activation_function": activation or "gelu_new",
            "layer_norm_epsilon": shape.norm_eps,
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), shape.dropout),
        }
    if kind == "llama" and shape.qkv_bias:
        config["attention_bias"] = True
    config |= {
        "max_position_embeddings": shape.context_length,
        "hidden_size": shape.emb_dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.hidden_dim,
        "hidden_act": activation or "silu",
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
    }
    if scaling := shape.rope_scaling:
        first_context = {ROPE_SCALING[-1]: int(scaling[ROPE_SCALING[-1]])}
        config["rope_scaling"] = {"rope_type": "llama3"} | scaling | first_context
    return config


def from_config(config: dict[str, Any], name: str) -> Architecture:
    left = dict(config)  # each key leaves it as it is used. A missing one has transformers' default
    try:
        if (kind := left.pop("model_type", None)) not in _CLASSES:
            raise _Unsupported(f"model_type {kind}")
        shape = _gpt2(left) if kind == "gpt2" else _modern(left, kind)
        for key, value in left.items():
            if key in _SUPPORTED and value not in _SUPPORTED[key]:
                raise _Unsupported(f"{key} {str(value)[:60]}")
            is_known = key in (*_SUPPORTED, *GENERATION_KEYS, *_CANNOT_MATTER)
            if not (is_known or value is None or key.startswith("_") or key.endswith("_token_id")):
                raise UserError(
                    f"The config.json of {name} has {key}, which steadygpt does not know, and "
                    "which may change what the model computes. If you are sure that it does not, "
                    "take it out in a copy of the model."
                )
    except KeyError as missing:
        raise UserError(f"The config.json of {name} lacks {missing}. Fetch it again.") from None
    except _Unsupported as what:
        raise UserError(
            f"{name} has {what}, which steadygpt cannot express exactly. It opens plain GPT-2, "
            "Llama, Qwen2 and Qwen3 models, like openai-community/gpt2 or "
            "HuggingFaceTB/SmolLM2-135M."
        ) from None
    return shape


class _Unsupported(Exception):
    pass


def _gpt2(left: dict[str, Any]) -> Architecture:
    """Four keys have an alias, which wins."""
    return Architecture(
        vocab_size=left.pop("vocab_size", 50257),
        context_length=left.pop("max_position_embeddings", left.pop("n_positions", 1024)),
        n_layers=left.pop("num_hidden_layers", left.pop("n_layer", 12)),
        n_heads=left.pop("num_attention_heads", left.pop("n_head", 12)),
        emb_dim=left.pop("hidden_size", left.pop("n_embd", 768)),
        mlp_dim=left.pop("n_inner", None),
        dropout=left.pop("resid_pdrop", 0.1),
        qkv_bias=True,
        tie_weights=left.pop("tie_word_embeddings", True),
        norm_eps=left.pop("layer_norm_epsilon", 1e-5),
    )


def _modern(left: dict[str, Any], kind: str) -> Architecture:
    if any(layer != "full_attention" for layer in left.pop("layer_types", None) or ()):
        raise _Unsupported("a sliding window (layer_types)")
    window = left.pop("sliding_window", None)  # Qwen states one even where it is switched off
    if window and left.get("use_sliding_window", kind == "llama"):
        raise _Unsupported(f"a sliding window (sliding_window {window})")
    theta, scaling = _rope(left)
    has_bias = kind != "qwen3" and left.pop("attention_bias", False)
    return Architecture(
        vocab_size=left.pop("vocab_size"),
        context_length=left.pop("max_position_embeddings"),
        architecture="modern",
        n_layers=left.pop("num_hidden_layers"),
        n_heads=left.pop("num_attention_heads"),
        emb_dim=left.pop("hidden_size"),
        n_kv_heads=left.pop("num_key_value_heads", None),
        head_dim=left.pop("head_dim", 128 if kind == "qwen3" else None),
        mlp_dim=left.pop("intermediate_size"),
        dropout=left.pop("attention_dropout", None) or 0.0,
        qkv_bias=kind == "qwen2" or bool(has_bias),
        qk_norm=kind == "qwen3",
        tie_weights=left.pop("tie_word_embeddings", False),
        norm_eps=left.pop("rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_scaling=scaling,
    )


def _rope(left: dict[str, Any]) -> tuple[float, dict[str, float] | None]:
    older, newer = left.pop("rope_scaling", None), left.pop("rope_parameters", None)
    if older and newer and older != newer:  # versions of transformers differ on which one holds
        raise _Unsupported("two rope scalings that differ (rope_scaling and rope_parameters)")
    rope, key = dict(older or newer or {}), "rope_scaling" if older else "rope_parameters"
    theta = rope.pop("rope_theta", left.pop("rope_theta", 10_000))
    kind, scaling = rope.pop("rope_type", rope.pop("type", "default")), None
    first_context = left.pop(ROPE_SCALING[-1], None)  # which wins over the one inside
    if kind == "llama3" and rope.keys() >= {*ROPE_SCALING}:
        rope[ROPE_SCALING[-1]] = first_context or rope[ROPE_SCALING[-1]]
        scaling = {name: float(rope.pop(name)) for name in ROPE_SCALING}
    elif kind != "default":
        raise _Unsupported(f"a rope scaling ({key}: {kind})")
    for name, value in rope.items():
        if value not in _SUPPORTED.get(name, (None,)):
            raise _Unsupported(f"{name} {value} in {key}")
    return float(theta), scaling
