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
    """Return the shape of the GPT that computes this config's model, or None if none does."""
    if config.model_type not in CLASSES:
        return None
    try:
        shape = _read_gpt2(config) if config.model_type == "gpt2" else _read_modern(config)
        ours = to_config(shape, config.model_type) if shape else None
    except (UserError, KeyError):  # our GPT cannot have these sizes, or a scaling lacks a number
        return None
    if ours and _computes_the_same(config, hf_models.read_config(ours, "our GPT")):
        return shape
    return None


def _read_gpt2(config: Config) -> Architecture:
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
    """Read a Llama or a Qwen. None if it differs from our GPT late in a text, past any trial."""
    config.standardize_rope_params()  # as building the model would
    rope = config.rope_parameters
    is_scaled = rope["rope_type"] == "llama3"
    has_window = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if has_window or not (is_scaled or rope["rope_type"] == "default"):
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
    """Compare the logits of two configs, in tiny models with the same random weights.

    A number that ours lacks might be a length, and act only on a longer text than is tried. So
    transformers must not read it at all.
    """
    # The trial itself judges a key that is only on or off, and `_read_modern` the rope scaling.
    more_than_switches = {key for key, value in vars(stated).items() if value and value is not True}
    unknown_keys = more_than_switches - vars(ours).keys() - set(ROPE_SCALING)
    tokens = torch.arange(min(_TRIED_TOKENS, ours.max_position_embeddings)).unsqueeze(0)
    read_keys = set()
    read_attribute: Any = type(stated).__getattribute__

    def note_reading(config: Config, key: str) -> Any:
        read_keys.add(key)
        return read_attribute(config, key)

    with hf_models.quiet_and_offline(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        expected = _miniature(ours)
        for weight in expected.parameters():
            weight.normal_(std=0.5)
        try:
            with patch.object(type(stated), "__getattribute__", note_reading):
                model = _miniature(stated)
                model.load_state_dict(expected.state_dict())
                logits = model(tokens, use_cache=True, return_dict=True).logits
        except Exception:  # it has other weights, or needs other inputs
            return False
        is_same = torch.allclose(logits, expected(tokens).logits, rtol=1e-9, atol=1e-9)
    return is_same and not unknown_keys & read_keys


def _miniature(config: Config) -> Model:
    """Build a config's model in fp64, with few tokens and narrow layers."""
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
