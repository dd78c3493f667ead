"""The network: embeddings, a stack of blocks, and a head that scores the next token.

This is the whole computation. `kernels` has a few of its operations, each of which gives what the
plain one in torch would, by the quickest way that the device has.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.model import kernels
from steadygpt.model.architecture import ROPE_SCALING, Architecture
from steadygpt.model.kernels import Linear, RMSNorm, dropout

FIRST_ROPE_POSITIONS = 1 << 16  # the table grows if a longer text comes

Layer = TypeVar("Layer", bound=nn.Linear | nn.Embedding)


class KVCache:
    """One layer's keys and values, in a buffer that grows with the text, up to `max_length`."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self.length = 0
        self._buffer: Tensor | None = None  # (2, batch, kv_heads, capacity, head_dim)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add (batch, kv_heads, new, head_dim) and return everything held so far."""
        batch, heads, new_tokens, head_dim = keys.shape
        start = self.length  # the position of the first new token
        self.length += new_tokens
        if self._buffer is None or self.length > self._buffer.size(3):
            capacity = min(2 * self.length, self.max_length)  # doubling keeps the copies few
            grown = values.new_empty(2, batch, heads, capacity, head_dim)
            if self._buffer is not None:
                grown[:, :, :, :start] = self._buffer[:, :, :, :start]
            self._buffer = grown
        held_keys, held_values = self._buffer[:, :, :, : self.length]
        held_keys[:, :, start:] = keys
        held_values[:, :, start:] = values
        return held_keys, held_values


class Initializer:
    """Gives a layer its first weights as it is built, so whatever is done to it afterwards stays.

    They are drawn on the CPU, so that they are the same for any device.
    """

    def __init__(self, shape: Architecture, seed: int) -> None:
        self.shape = shape
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, layer: Layer, is_output: bool = False, is_head: bool = False) -> Layer:
        """Draw the layer's weights in place, and return the layer.

        `is_output` marks a layer whose result is added to the residual stream. `is_head` marks an
        embedding that is tied to the head, and so starts as a linear layer does.
        """
        shape = self.shape
        generator = self.generator
        if layer.weight.is_meta:  # it has no memory yet
            return layer
        for name, parameter in layer.named_parameters():
            weight = torch.empty(parameter.shape, device="cpu")
            if is_output and shape.zero_init_outputs:
                weight.zero_()  # each block starts as the identity
            elif shape.initialization == "torch" and (is_head or isinstance(layer, nn.Linear)):
                bound = 1 / math.sqrt(layer.weight.size(1))  # nn.Linear's own rule
                weight.uniform_(-bound, bound, generator=generator)
            elif shape.initialization == "torch":
                weight.normal_(generator=generator)  # nn.Embedding's own rule
            elif name == "bias":
                weight.zero_()
            else:
                # GPT-2's rule: a std of 0.02. Each block adds two outputs to the residual stream,
                # so output layers are scaled down, for the sum to keep its size at any depth.
                additions = 2 * shape.n_layers if is_output else 1
                weight.normal_(std=0.02 / math.sqrt(additions), generator=generator)
            parameter.data.copy_(weight)
        return layer


def make_norm(shape: Architecture) -> nn.Module:
    kind = RMSNorm if shape.modern else nn.LayerNorm
    return kind(shape.emb_dim, eps=shape.norm_eps)


def rope_frequencies(shape: Architecture) -> Tensor:
    """Compute the angle by which each pair of a head turns per position: (head_dim / 2,)."""
    # RoPE rotates a head's numbers in pairs. Pair i has the frequency theta ** (-2i / head_dim).
    pair_starts = torch.arange(0, shape.head_size, 2, dtype=torch.float32)
    frequencies = shape.rope_theta ** (-pair_starts / shape.head_size)
    if not shape.rope_scaling:
        return frequencies
    # Llama 3's scaling counts each pair's full turns within the model's original context length.
    # A pair with under `low` turns is slowed by `factor`, and one with over `high` is unchanged.
    # A pair in between gets a linear mix of the two.
    factor, low, high, original_context = (shape.rope_scaling[name] for name in ROPE_SCALING)
    turns = original_context * frequencies / (2 * math.pi)
    unchanged_share = ((turns - low) / (high - low)).clamp(0, 1)
    slowed_share = 1 - unchanged_share
    return frequencies * (unchanged_share + slowed_share / factor)


def rope_table(length: int, shape: Architecture) -> Tensor:
    """Compute RoPE's cosine and sine for each position and pair: (length, 1, head_dim / 2, 2).

    Neighbouring numbers form a pair (Su et al., arXiv 2104.09864), as in Meta's Llama and in GGUF.
    transformers pairs the two halves of a head, which is the same with Q's and K's rows reordered.
    """
    angles = torch.outer(torch.arange(length, dtype=torch.float32), rope_frequencies(shape))
    return torch.stack([angles.cos(), angles.sin()], dim=-1).unsqueeze(1)


class Attention(nn.Module):
    """Causal self-attention. Several query heads may share one key and value head."""

    def __init__(self, shape: Architecture, initialize: Initializer) -> None:
        super().__init__()
        self.heads = [shape.n_heads, shape.kv_heads, shape.kv_heads]  # of queries, keys and values
        self.head_dim = shape.head_size
        self.dropout = shape.dropout
        self.window: int | None = None  # how many tokens each one sees, itself included
        self.qkv = initialize(Linear(shape.emb_dim, sum(shape.qkv_rows), bias=shape.qkv_bias))
        self.q_norm = RMSNorm(self.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.output = Linear(shape.n_heads * self.head_dim, shape.emb_dim, bias=not shape.modern)
        initialize(self.output, is_output=True)

    def extra_repr(self) -> str:
        """Show the window when printed. `is_stock` compares this text to notice a new window."""
        return f"window={self.window}"

    def forward(
        self,
        x: Tensor,
        rope: Tensor | None,
        cache: KVCache | None,
        added_values: Tensor | None = None,  # (batch, time, kv_heads * head_dim)
    ) -> Tensor:
        """Let each position of x (batch, time, emb_dim) read from itself and the earlier ones.

        `rope` has RoPE's cosines and sines for these positions, and is None for GPT-2. `cache` has
        the keys and values of earlier tokens during generation, and gets those of x added.
        """
        # Each of the three is (batch, time, heads, head_dim).
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)
        if added_values is not None:  # only a subclass passes any, through `GPT.run_block`
            v = v + added_values.reshape_as(v).type_as(v)
        if self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q).type_as(v)
            k = self.k_norm(k).type_as(v)
        if rope is not None:
            q = kernels.rotate(q, rope)
            k = kernels.rotate(k, rope)
        # Attention takes them as (batch, heads, time, head_dim).
        q = q.transpose(1, 2)
        k = k.transpose(1, 2)
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        dropout_rate = self.dropout if self.training else 0.0
        mixed = kernels.causal_attention(q, k, v, dropout_rate, self.window)
        return self.output(mixed.transpose(1, 2).flatten(2))  # (batch, time, emb_dim)


class GeluMLP(nn.Module):
    """GPT-2's MLP."""

    def __init__(self, shape: Architecture, initialize: Initializer) -> None:
        super().__init__()
        self.up = initialize(Linear(shape.emb_dim, shape.hidden_dim))
        self.activation: nn.Module = nn.GELU(approximate="tanh")
        self.output = initialize(Linear(shape.hidden_dim, shape.emb_dim), is_output=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.up(x)))


class SwiGLU(nn.Module):
    """Llama's MLP, in which one projection gates another."""

    def __init__(self, shape: Architecture, initialize: Initializer) -> None:
        super().__init__()
        width = shape.emb_dim
        hidden = shape.hidden_dim
        self.gate = initialize(Linear(width, hidden, bias=False))
        self.up = initialize(Linear(width, hidden, bias=False))
        self.activation: nn.Module = nn.SiLU()
        self.output = initialize(Linear(hidden, width, bias=False), is_output=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Attention, then an MLP, each behind a norm and added to its input."""

    def __init__(self, shape: Architecture, initialize: Initializer) -> None:
        super().__init__()
        self.attention_norm = make_norm(shape)
        self.attention = Attention(shape, initialize)
        self.mlp_norm = make_norm(shape)
        self.mlp = SwiGLU(shape, initialize) if shape.modern else GeluMLP(shape, initialize)
        self.dropout = shape.dropout

    def forward(
        self, x: Tensor, rope: Tensor | None, cache: KVCache | None, **for_attention: Tensor
    ) -> Tensor:
        """Update the residual stream x (batch, time, emb_dim). Keywords go on to the attention."""
        rate = self.dropout if self.training else 0.0
        x = x + dropout(self.attention(self.attention_norm(x), rope, cache, **for_attention), rate)
        return x + dropout(self.mlp(self.mlp_norm(x)), rate)


class GPT(nn.Module):
    """GPT-2, or with `architecture="modern"` a Llama: a Qwen2 with biases, a Qwen3 with QK-norm."""

    rope: Tensor | None

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        # The weights come from a seed of their own, so they can also be drawn after the build.
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        self.initialize = Initializer(shape, self.seed)
        self.token_embedding = nn.Embedding(shape.vocab_size, shape.emb_dim)
        self.initialize(self.token_embedding, is_head=shape.tie_weights)
        self.position_embedding = None
        if not shape.modern:
            self.position_embedding = nn.Embedding(shape.context_length, shape.emb_dim)
            self.initialize(self.position_embedding)
        self.register_buffer("rope", None, persistent=False)
        self.blocks = nn.ModuleList(self.make_block(index) for index in range(shape.n_layers))
        self.final_norm = make_norm(shape)
        self.head = kernels.Head(shape.emb_dim, shape.vocab_size, bias=False)
        if shape.tie_weights:
            self.head.weight = self.token_embedding.weight
        else:
            self.initialize(self.head)
        if not self.head.weight.is_meta:
            self.reset_buffers()

    def make_block(self, index: int) -> nn.Module:
        """Override this to change a block's parts."""
        return Block(self.shape, self.initialize)

    def run_block(
        self, index: int, tokens: Tensor, x: Tensor, rope: Tensor | None, cache: KVCache | None
    ) -> Tensor:
        """Override this to give a block more than the residual stream."""
        return self.blocks[index](x, rope, cache)

    def features(self, tokens: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """Turn tokens (batch, time) into what the head reads (batch, time, emb_dim).

        With `caches`, one for each block, the tokens continue the text that the caches hold.
        """
        start = caches[0].length if caches else 0
        end = start + tokens.size(1)
        if end > self.shape.context_length:
            raise ValueError(f"{end} tokens exceed the context of {self.shape.context_length}.")
        x = self.token_embedding(tokens)
        if self.position_embedding is not None:
            x = x + self.position_embedding.weight[start:end]
        if self.rope is not None and end > len(self.rope):  # the text has outgrown the table
            with torch.inference_mode(False):  # so that training can use the new table too
                self.rope = rope_table(2 * end, self.shape).to(self.rope)
        rope = None if self.rope is None else self.rope[start:end]
        x = dropout(x, self.shape.dropout if self.training else 0.0)
        for index in range(len(self.blocks)):
            x = self.run_block(index, tokens, x, rope, caches[index] if caches else None)
        return self.final_norm(x)

    def forward(self, tokens: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """Turn tokens (batch, time), after any cached ones, into logits (batch, time, vocab)."""
        return self.head(self.features(tokens, caches))

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Sum the cross-entropy over the targets, in nats. This is the fused loss.

        To change what is trained on, edit `GPTModule.loss`.
        """
        # Use the head's `loss` only if the head's own class defines it. An inherited `loss` would
        # bypass whatever the subclass has changed in `forward`.
        has_fused_head = "loss" in vars(type(self.head))
        if has_fused_head and kernels.is_head_of_features(self):
            # `forward` has not been changed, so this is the same without holding all the logits.
            return self.head.loss(self.features(tokens).flatten(0, 1), targets.flatten())
        logits = self.forward(tokens).flatten(0, 1).float()
        return F.cross_entropy(logits, targets.flatten(), reduction="sum")

    def new_caches(self) -> list[KVCache]:
        return [KVCache(self.shape.context_length) for _ in self.blocks]

    def next_logits(self, tokens: Tensor, caches: list[KVCache]) -> Tensor:
        """Read `tokens` after the cached ones, and return the last logits (batch, vocab_size)."""
        if kernels.is_head_of_features(self):
            # `forward` has not been changed, so the other positions' logits can be left out.
            return self.head(self.features(tokens, caches)[:, -1])
        return self.forward(tokens, caches)[:, -1]

    def checkpoint_activations(self) -> None:
        """Recompute each block in the backward pass, in place of keeping what it computed."""
        from steadygpt.model.kernels.blocks import recompute_blocks

        recompute_blocks(self.blocks)

    # Weights

    def materialize(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replace all the weights by fp32 copies of these, on the CPU.

        That also gives memory to a network that was built on the meta device, as shapes alone.
        """
        is_tied = self.shape.tie_weights
        copies = {
            name: weight.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
            for name, weight in weights
            if not (is_tied and name == "head.weight")
        }
        if is_tied:
            copies["head.weight"] = copies["token_embedding.weight"]
        self.load_state_dict(copies, assign=True)
        if is_tied:  # `assign=True` has given each layer its own Parameter, so tie them again
            self.token_embedding.weight = self.head.weight
        self.reset_buffers()

    def reset_buffers(self) -> None:
        """Compute RoPE's table, which no checkpoint holds."""
        if self.shape.modern:
            rope = rope_table(min(self.shape.context_length, FIRST_ROPE_POSITIONS), self.shape)
            self.rope = rope.to(self.token_embedding.weight.device)

    @classmethod
    def from_weights(cls, shape: Architecture, weights: Mapping[str, Tensor]) -> "GPT":
        """Build a network with fp32 copies of these weights, without drawing random ones first."""
        with torch.device("meta"):
            network = cls(shape)
        network.materialize(weights.items())
        return network
