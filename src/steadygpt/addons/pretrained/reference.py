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

_SCORED_AT_ONCE = 512  # tokens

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
    """Tokens (batch, time) to logits (batch, time, vocabulary), in fp32 on the CPU."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        return F.linear(*_features_and_head(config, weight, tokens))


def losses(config: Config, weight: Weight, tokens: Tensor, targets: Tensor) -> Tensor:
    """Returns the nats of each target that is not negative, without holding all the logits."""
    is_scored = targets >= 0
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        features, head = _features_and_head(config, weight, tokens)
        blocks = zip(
            features[is_scored].split(_SCORED_AT_ONCE),
            targets[is_scored].split(_SCORED_AT_ONCE),
            strict=True,
        )
        nats = [F.cross_entropy(F.linear(x, head), true, reduction="none") for x, true in blocks]
    return torch.cat(nats)


def _features_and_head(config: Config, weight: Weight, tokens: Tensor) -> tuple[Tensor, Tensor]:
    is_gpt2 = config["model_type"] == "gpt2"
    embedding = weight("transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight")
    blocks = _gpt2 if is_gpt2 else _llama
    features = blocks(config, lambda name: weight(name).float(), embedding[tokens].float())
    head = embedding if config["tie_word_embeddings"] else weight("lm_head.weight")
    return features, head.float()


def _gpt2(config: Config, weight: Weight, x: Tensor) -> Tensor:
    def norm(x: Tensor, name: str) -> Tensor:
        scale, shift = weight(f"{name}.weight"), weight(f"{name}.bias")
        return F.layer_norm(x, [config["n_embd"]], scale, shift, config["layer_norm_epsilon"])

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weight(f"{name}.weight") + weight(f"{name}.bias")

    activation = ACTIVATIONS[config["activation_function"]]
    x = x + weight("transformer.wpe.weight")[: x.size(1)]
    for at in (f"transformer.h.{index}" for index in range(config["n_layer"])):
        qkv = linear(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn")
        q, k, v = qkv.unflatten(-1, (3, config["n_head"], -1)).unbind(2)
        x = x + linear(_attend(q, k, v), f"{at}.attn.c_proj")
        hidden = activation(linear(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"))
        x = x + linear(hidden, f"{at}.mlp.c_proj")
    return norm(x, "transformer.ln_f")


def _llama(config: Config, weight: Weight, x: Tensor) -> Tensor:
    """Also a Qwen2, whose Q, K and V have biases, and a Qwen3, whose Q and K have norms."""

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight(f"{name}.weight"), config["rms_norm_eps"])

    def linear(x: Tensor, name: str, has_bias: bool = False) -> Tensor:
        return F.linear(x, weight(f"{name}.weight"), weight(f"{name}.bias") if has_bias else None)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    angles = torch.arange(x.size(1))[:, None, None] * frequencies(config)  # (time, 1, head_dim / 2)
    cos, sin, activation = angles.cos(), angles.sin(), ACTIVATIONS[config["hidden_act"]]
    output_bias = config.get("attention_bias", False)
    qkv_bias = output_bias or config["model_type"] == "qwen2"
    for at in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        normed, heads = norm(x, f"{at}.input_layernorm"), (-1, config["head_dim"])
        q, k, v = (
            linear(normed, f"{at}.self_attn.{name}_proj", qkv_bias).unflatten(-1, heads)
            for name in "qkv"
        )
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{at}.self_attn.q_norm"), norm(k, f"{at}.self_attn.k_norm")
        x = x + linear(_attend(rotate(q), rotate(k), v), f"{at}.self_attn.o_proj", output_bias)
        normed = norm(x, f"{at}.post_attention_layernorm")
        gate, up = linear(normed, f"{at}.mlp.gate_proj"), linear(normed, f"{at}.mlp.up_proj")
        x = x + linear(activation(gate) * up, f"{at}.mlp.down_proj")
    return norm(x, "model.norm")


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is (batch, time, heads, head_dim), and K and V may have fewer heads."""
    k, v = (each.repeat_interleave(q.size(2) // each.size(2), dim=2) for each in (k, v))
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def frequencies(config: Config) -> Tensor:
    """RoPE's, (head_dim / 2,). Llama 3 slows those that turn few times in its first context."""
    plain = config["rope_theta"] ** (-torch.arange(0, config["head_dim"], 2) / config["head_dim"])
    if not (scaling := config.get("rope_scaling")):
        return plain
    turns = scaling["original_max_position_embeddings"] * plain / math.tau
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(plain / scaling["factor"], plain, ((turns - low) / (high - low)).clamp(0, 1))
