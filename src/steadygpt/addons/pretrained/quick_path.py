"""Whether our GPT computes a config's model exactly, and with which `Architecture`.

transformers is the judge. It runs the config as it is stated, and as our GPT would write it down,
and the two must give the same logits. So no list of keys has to be kept up to date.
"""

from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch

from steadygpt.addons.pretrained import hf_models
from steadygpt.addons.pretrained.hf_config import CLASSES, to_config
from steadygpt.addons.pretrained.hf_models import Config, Model
from steadygpt.errors import UserError
from steadygpt.model.architecture import ROPE_SCALING, Architecture

_TRIED_TOKENS = 8
_TRIED_VOCABULARY = 16


def exact_architecture(config: Config) -> Architecture | None:
    """Return the shape of the GPT that computes this config's model, or None if none does.

    A model with such a shape runs as our GPT. Any other runs as transformers' own model.
    """
    if config.model_type not in CLASSES:  # it is no GPT-2, Llama or Qwen
        return None
    try:
        shape = _read_gpt2(config) if config.model_type == "gpt2" else _read_modern(config)
        our_config = to_config(shape, config.model_type) if shape else None
    except (UserError, KeyError):  # our GPT cannot have these sizes, or a scaling lacks a number
        return None
    # The shape holds only the keys that we know, so check that it still gives the same model.
    if our_config and _computes_the_same(config, hf_models.read_config(our_config, "our GPT")):
        return shape
    return None


def _read_gpt2(config: Config) -> Architecture:
    """Read a GPT-2's config as our GPT's shape."""
    return Architecture(
        vocab_size=config.vocab_size,
        context_length=config.n_positions,
        n_layers=config.n_layer,
        n_heads=config.n_head,
        emb_dim=config.n_embd,
        mlp_dim=config.n_inner,
        dropout=config.resid_pdrop,
        qkv_bias=True,
        tie_weights=config.tie_word_embeddings,
        norm_eps=config.layer_norm_epsilon,
    )


def _read_modern(config: Config) -> Architecture | None:
    """Read a Llama's or a Qwen's config as our GPT's shape.

    Return None for sliding-window attention, or a RoPE scaling other than Llama 3's. Our GPT has
    neither, and `_computes_the_same` runs too few tokens to notice that.
    """
    config.standardize_rope_params()  # as building the model would
    rope = config.rope_parameters
    is_scaled = rope["rope_type"] == "llama3"
    is_known_rope = is_scaled or rope["rope_type"] == "default"
    layer_types = getattr(config, "layer_types", None) or ()
    has_sliding_window = any(layer_type != "full_attention" for layer_type in layer_types)
    if has_sliding_window or not is_known_rope:
        return None
    kind = config.model_type
    return Architecture(
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        architecture="modern",
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        emb_dim=config.hidden_size,
        n_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None),
        mlp_dim=config.intermediate_size,
        dropout=config.attention_dropout or 0.0,
        qkv_bias=kind == "qwen2" or (kind == "llama" and config.attention_bias),
        qk_norm=kind == "qwen3",
        tie_weights=config.tie_word_embeddings,
        norm_eps=config.rms_norm_eps,
        rope_theta=float(rope["rope_theta"]),
        rope_scaling={key: float(rope[key]) for key in ROPE_SCALING} if is_scaled else None,
    )


@torch.no_grad()
def _computes_the_same(stated: Config, ours: Config) -> bool:
    """Tell whether a model's own config (`stated`) and our GPT's (`ours`) describe the same model.

    Two checks must pass:
    1. Tiny models of both, with the same random weights, give the same logits on a few tokens.
    2. The stated model never reads a config key that `ours` lacks. Such a key, like the size of an
       attention window, might change the logits only on longer inputs.
    """
    # Check 2 ignores keys that are unset (None, 0, False) or True, whose effect check 1 shows. It
    # also ignores RoPE's scaling factors, which our GPT has taken over.
    keys_to_watch = {key for key, value in vars(stated).items() if value and value is not True}
    keys_we_lack = keys_to_watch - vars(ours).keys() - set(ROPE_SCALING)
    tokens = torch.arange(min(_TRIED_TOKENS, ours.max_position_embeddings)).unsqueeze(0)
    read_keys = set()
    read_attribute: Any = type(stated).__getattribute__

    def note_reading(config: Config, key: str) -> Any:
        read_keys.add(key)
        return read_attribute(config, key)

    with hf_models.quiet_and_offline(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        our_model = _miniature(ours)
        for weight in our_model.parameters():
            weight.normal_(std=0.5)
        try:
            # Build and run the stated model, while recording every config key that it reads.
            with patch.object(type(stated), "__getattribute__", note_reading):
                stated_model = _miniature(stated)
                stated_model.load_state_dict(our_model.state_dict())
                logits = stated_model(tokens, use_cache=True, return_dict=True).logits
        except Exception:  # the stated model does not take our weights, or fails on plain tokens
            return False
        logits_match = torch.allclose(logits, our_model(tokens).logits, rtol=1e-9, atol=1e-9)
    reads_key_we_lack = bool(keys_we_lack & read_keys)
    return logits_match and not reads_key_we_lack


def _miniature(config: Config) -> Model:
    """Build a config's model in fp64, with a tiny vocabulary and narrow layers.

    It is cheap to run, and precise enough to show any difference in what is computed.
    """
    tiny = deepcopy(config)
    tiny.vocab_size = _TRIED_VOCABULARY
    tiny.pad_token_id = None  # which would lie outside that vocabulary
    if config.model_type == "gpt2":
        tiny.n_embd = 4 * config.n_head
        tiny.n_inner = 8
    else:
        usual_head_size = config.hidden_size // config.num_attention_heads
        # The heads keep their size, on which RoPE depends.
        tiny.head_dim = getattr(config, "head_dim", None) or usual_head_size
        tiny.hidden_size = 4
        tiny.intermediate_size = 8
    return hf_models.model_class(tiny)._from_config(tiny, dtype=torch.float64).eval()
