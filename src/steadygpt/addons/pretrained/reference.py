"""The forward pass that a `config.json` of transformers states, over weights by its names.

It shares no code with `model/`, which a user may edit, so it can tell whether the two still agree.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Config = dict[str, Any]
Weight = Callable[[str], Tensor]  # by its name. Each is asked for once, so few need be in memory

_TOKENS_SCORED_AT_ONCE = 512

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: x.relu().square(),
    "leaky_relu": F.leaky_relu,
    "mish": F.mish,
    "tanh": torch.tanh,
}


def logits(config: Config, weight: Weight, tokens: Tensor) -> Tensor:
    """Compute logits (batch, time, vocab) from tokens (batch, time), in fp32 on the CPU."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        features, head = _features_and_head(config, weight, tokens)
        return F.linear(features, head)


def losses(config: Config, weight: Weight, tokens: Tensor, targets: Tensor) -> Tensor:
    """Return the nats of each target that is not negative, without holding all the logits."""
    is_scored = targets >= 0
    nats = []
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        features, head = _features_and_head(config, weight, tokens)
        feature_blocks = features[is_scored].split(_TOKENS_SCORED_AT_ONCE)
        target_blocks = targets[is_scored].split(_TOKENS_SCORED_AT_ONCE)
        for block_features, block_targets in zip(feature_blocks, target_blocks, strict=True):
            block_logits = F.linear(block_features, head)
            nats.append(F.cross_entropy(block_logits, block_targets, reduction="none"))
    return torch.cat(nats)


def _features_and_head(config: Config, weight: Weight, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Run all but the head. Return features (batch, time, width) and the head (vocab, width)."""
    is_gpt2 = config["model_type"] == "gpt2"
    embedding = weight("transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight")
    run_blocks = _gpt2_features if is_gpt2 else _llama_features
    features = run_blocks(config, lambda name: weight(name).float(), embedding[tokens].float())
    head = embedding if config["tie_word_embeddings"] else weight("lm_head.weight")
    return features, head.float()


def _gpt2_features(config: Config, weight: Weight, x: Tensor) -> Tensor:
    """Run GPT-2's blocks and its last norm on embedded tokens (batch, time, width)."""

    def norm(x: Tensor, name: str) -> Tensor:
        scale = weight(f"{name}.weight")
        shift = weight(f"{name}.bias")
        return F.layer_norm(x, [config["n_embd"]], scale, shift, config["layer_norm_epsilon"])

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weight(f"{name}.weight") + weight(f"{name}.bias")  # it is stored transposed

    activation = ACTIVATIONS[config["activation_function"]]
    x = x + weight("transformer.wpe.weight")[: x.size(1)]
    for index in range(config["n_layer"]):
        block = f"transformer.h.{index}"
        qkv = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = qkv.unflatten(-1, (3, config["n_head"], -1)).unbind(2)
        x = x + linear(_attend(q, k, v), f"{block}.attn.c_proj")
        hidden = activation(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
        x = x + linear(hidden, f"{block}.mlp.c_proj")
    return norm(x, "transformer.ln_f")


def _llama_features(config: Config, weight: Weight, x: Tensor) -> Tensor:
    """Run a Llama's blocks and its last norm on embedded tokens (batch, time, width).

    It also runs a Qwen2, whose Q, K and V have biases, and a Qwen3, whose Q and K have norms.
    """
    activation = ACTIVATIONS[config["hidden_act"]]
    has_output_bias = config.get("attention_bias", False)
    has_qkv_bias = has_output_bias or config["model_type"] == "qwen2"
    angles = torch.arange(x.size(1))[:, None, None] * frequencies(config)  # (time, 1, head_dim / 2)
    rotate = partial(_rotate, cos=angles.cos(), sin=angles.sin())

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight(f"{name}.weight"), config["rms_norm_eps"])

    def linear(x: Tensor, name: str, has_bias: bool = False) -> Tensor:
        return F.linear(x, weight(f"{name}.weight"), weight(f"{name}.bias") if has_bias else None)

    def heads(x: Tensor, name: str) -> Tensor:
        """Project to Q, K or V, as (batch, time, heads, head_dim)."""
        return linear(x, name, has_qkv_bias).unflatten(-1, (-1, config["head_dim"]))

    for index in range(config["num_hidden_layers"]):
        block = f"model.layers.{index}"
        # Attention.
        normed = norm(x, f"{block}.input_layernorm")
        q = heads(normed, f"{block}.self_attn.q_proj")
        k = heads(normed, f"{block}.self_attn.k_proj")
        v = heads(normed, f"{block}.self_attn.v_proj")
        if config["model_type"] == "qwen3":
            q = norm(q, f"{block}.self_attn.q_norm")
            k = norm(k, f"{block}.self_attn.k_norm")
        attended = _attend(rotate(q), rotate(k), v)
        x = x + linear(attended, f"{block}.self_attn.o_proj", has_output_bias)
        # The gated MLP.
        normed = norm(x, f"{block}.post_attention_layernorm")
        gate = linear(normed, f"{block}.mlp.gate_proj")
        up = linear(normed, f"{block}.mlp.up_proj")
        x = x + linear(activation(gate) * up, f"{block}.mlp.down_proj")
    return norm(x, "model.norm")


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE as transformers does, which pairs the first half of a head with the second."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend causally, from (batch, time, heads, head_dim) each to (batch, time, all heads' dims).

    K and V may have fewer heads, and then each of theirs serves several of Q's.
    """
    k = k.repeat_interleave(q.size(2) // k.size(2), dim=2)
    v = v.repeat_interleave(q.size(2) // v.size(2), dim=2)
    attended = F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
    )
    return attended.transpose(1, 2).flatten(2)


def frequencies(config: Config) -> Tensor:
    """Return RoPE's frequencies, (head_dim / 2,), with Llama 3's scaling if the config has it."""
    plain = config["rope_theta"] ** (-torch.arange(0, config["head_dim"], 2) / config["head_dim"])
    scaling = config.get("rope_scaling")
    if not scaling:
        return plain
    # A frequency that turns few times within the model's first context is slowed by `factor`. One
    # that turns many times stays as it is, and those between are blended.
    turns = scaling["original_max_position_embeddings"] * plain / math.tau
    few_turns = scaling["low_freq_factor"]
    many_turns = scaling["high_freq_factor"]
    share_unslowed = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
    return torch.lerp(plain / scaling["factor"], plain, share_unslowed)
