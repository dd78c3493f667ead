"""Tiny models of the families that transformers computes, with random weights."""

import json
from pathlib import Path

import tokenizers
import torch

from tests.helpers import STORY

VOCABULARY = 1100  # a few more than the tokenizer has, as real models are padded
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_GEMMA3 = SIZES | {
    "head_dim": 8,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
_QWEN3_5 = SIZES | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 28}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}

# By our name for each: its `model_type`, and its config.
TINY = {
    "gemma3": ("gemma3_text", _GEMMA3),  # tied weights, a scaled embedding and a sliding window
    "mistral": ("mistral", SIZES | {"sliding_window": 8}),
    "phi3": ("phi3", SIZES | {"resid_pdrop": 0.1}),
    "qwen3_5": (  # multimodal, with linear attention
        "qwen3_5",
        {"text_config": _QWEN3_5, "vision_config": _QWEN_VISION | {"depth": 1}},
    ),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4, "output_router_logits": True}),
    "mamba": (
        "mamba",
        {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    ),
    "olmo2": ("olmo2", SIZES),
    "smollm3": ("smollm3", SIZES | {"no_rope_layer_interval": 2}),
    "gemma2": ("gemma2", SIZES | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "granite": ("granite", SIZES | {"logits_scaling": 3.0, "embedding_multiplier": 2.0}),
    "gemma3_vision": (
        "gemma3",
        {
            "text_config": _GEMMA3,
            "vision_config": _SIGLIP | {"num_hidden_layers": 1, "patch_size": 14},
            "mm_tokens_per_image": 4,
        },
    ),
    "phi": ("phi", SIZES),  # its head has a bias
}
IN_BF16 = ("gemma3", "qwen3_5", "mixtral")


def tiny_model(name: str, folder: Path, **changes: object) -> Path:
    """Save one of `TINY` with a tokenizer, and no chat template, and return its folder."""
    import transformers

    kind, keys = TINY[name]
    config = transformers.AutoConfig.for_model(kind, **keys | changes)
    is_multimodal = "vision_config" in keys
    maker = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, maker).from_config(config)
        for weight in model.parameters():  # so that every part counts in the logits
            weight.data += 0.1 * torch.randn_like(weight)
    model.to(torch.bfloat16 if name in IN_BF16 else torch.float32).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder: Path) -> None:
    """Learn a byte-level BPE from the story, and save it as transformers would."""
    library = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|pad|>"]
    library.train([str(STORY)], VOCABULARY - 1, 1, show_progress=False, special_tokens=special)
    library.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": special[0],
        "pad_token": special[1],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
