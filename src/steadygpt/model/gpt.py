"""The network: embeddings, a stack of blocks, and a head that scores the next token.

This is the whole computation. `kernels` has a few of its operations, each of which gives what the
plain one in torch would, by the quickest way that the device has.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.model import kernels
from steadygpt.model.architecture import ROPE_SCALING, Architecture
from steadygpt.model.kernels import Linear, RMSNorm, dropout

FIRST_ROPE_POSITIONS = 1 << 16  # the table grows if a longer text comes


class KVCache:
    """One layer's keys and values, in a buffer that grows with the text, up to `max_length`."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self.length = 0
        self._buffer: Tensor | None = None  # (2, batch, kv_heads, capacity, head_dim)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add (batch, kv_heads, new, head_dim) and return everything held so far."""
        batch, heads, new, head_dim = keys.shape
        start, self.length = self.length, self.length + new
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


def make_norm(shape: Architecture) -> nn.Module:
    kind = RMSNorm if shape.modern else nn.LayerNorm
    return kind(shape.emb_dim, eps=shape.norm_eps)


def rope_frequencies(shape: Architecture) -> Tensor:
    """(head_dim / 2,). Llama 3 slows the slow ones by a factor, and blends those in between."""
    pairs = torch.arange(0, shape.head_size, 2, dtype=torch.float32)
    frequencies = shape.rope_theta ** (-pairs / shape.head_size)
    if not shape.rope_scaling:
        return frequencies
    factor, low, high, first_context = (shape.rope_scaling[name] for name in ROPE_SCALING)
    kept = ((first_context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def rope_table(length: int, shape: Architecture) -> Tensor:
    """RoPE's cosine and sine for each position and pair: (length, 1, head_dim / 2, 2).

    Neighbouring numbers form a pair (Su et al., arXiv 2104.09864), as in Meta's Llama and in GGUF.
    transformers pairs the two halves of a head, which is the same with Q's and K's rows reordered.
    """
    angles = torch.outer(torch.arange(length, dtype=torch.float32), rope_frequencies(shape))
    return torch.stack([angles.cos(), angles.sin()], dim=-1).unsqueeze(1)


class Attention(nn.Module):
    """Causal self-attention. Several query heads may share one key and value head."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = [shape.n_heads, shape.kv_heads, shape.kv_heads]
        self.head_dim = shape.head_size
        self.dropout = shape.dropout
        self.qkv = Linear(shape.emb_dim, sum(self.heads) * self.head_dim, bias=shape.qkv_bias)
        self.q_norm = RMSNorm(self.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.output = Linear(shape.n_heads * self.head_dim, shape.emb_dim, bias=not shape.modern)

    def forward(self, x: Tensor, rope: Tensor | None, cache: KVCache | None) -> Tensor:
        # Each of the three is (batch, time, heads, head_dim).
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q).type_as(v), self.k_norm(k).type_as(v)
        if rope is not None:
            q, k = kernels.rotate(q, rope), kernels.rotate(k, rope)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        mixed = kernels.causal_attention(q, k, v, self.dropout if self.training else 0.0)
        return self.output(mixed.transpose(1, 2).flatten(2))  # (batch, time, emb_dim)


class GeluMLP(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.up = Linear(shape.emb_dim, shape.hidden_dim)
        self.activation: nn.Module = nn.GELU(approximate="tanh")
        self.output = Linear(shape.hidden_dim, shape.emb_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.up(x)))


class SwiGLU(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.gate = Linear(shape.emb_dim, shape.hidden_dim, bias=False)
        self.up = Linear(shape.emb_dim, shape.hidden_dim, bias=False)
        self.activation: nn.Module = nn.SiLU()
        self.output = Linear(shape.hidden_dim, shape.emb_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Attention, then an MLP, each behind a norm and added to its input."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.attention_norm = make_norm(shape)
        self.attention = Attention(shape)
        self.mlp_norm = make_norm(shape)
        self.mlp = SwiGLU(shape) if shape.modern else GeluMLP(shape)
        self.dropout = shape.dropout

    def forward(self, x: Tensor, rope: Tensor | None, cache: KVCache | None) -> Tensor:
        rate = self.dropout if self.training else 0.0
        x = x + dropout(self.attention(self.attention_norm(x), rope, cache), rate)
        return x + dropout(self.mlp(self.mlp_norm(x)), rate)


class GPT(nn.Module):
    """GPT-2, or with `architecture="modern"` a Llama: a Qwen2 with biases, a Qwen3 with QK-norm."""

    rope: Tensor | None

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        self.token_embedding = nn.Embedding(shape.vocab_size, shape.emb_dim)
        self.position_embedding = None
        if not shape.modern:
            self.position_embedding = nn.Embedding(shape.context_length, shape.emb_dim)
        self.register_buffer("rope", None, persistent=False)
        self.blocks = nn.ModuleList(self.make_block(index) for index in range(shape.n_layers))
        self.final_norm = make_norm(shape)
        self.head = kernels.Head(shape.emb_dim, shape.vocab_size, bias=False)
        if shape.tie_weights:
            self.token_embedding.weight = self.head.weight
        if not self.head.weight.is_meta:
            for name, weight in self.initial_weights():
                # Any other part keeps the weights that it gave itself.
                if isinstance(
                    self.get_submodule(name.rpartition(".")[0]), nn.Linear | nn.Embedding
                ):
                    self.get_parameter(name).data.copy_(weight)
            self.reset_buffers()

    def make_block(self, index: int) -> nn.Module:
        """Override this to change a block's parts."""
        return Block(self.shape)

    def features(self, tokens: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """Tokens (batch, time) to what the head reads (batch, time, emb_dim)."""
        start = caches[0].length if caches else 0
        end = start + tokens.size(1)
        if end > self.shape.context_length:
            raise ValueError(f"{end} tokens exceed the context of {self.shape.context_length}.")
        x = self.token_embedding(tokens)
        if self.position_embedding is not None:
            x = x + self.position_embedding.weight[start:end]
        if self.rope is not None and end > len(self.rope):
            self.rope = rope_table(2 * end, self.shape).to(self.rope)
        rope = None if self.rope is None else self.rope[start:end]
        x = dropout(x, self.shape.dropout if self.training else 0.0)
        for index, block in enumerate(self.blocks):
            x = block(x, rope, caches[index] if caches else None)
        return self.final_norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens (batch, time) to logits (batch, time, vocab_size)."""
        return self.head(self.features(tokens))

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy summed over the targets, in nats, without holding all the logits."""
        if type(self).forward is GPT.forward and type(self.head) is kernels.Head:
            return self.head.loss(self.features(tokens).flatten(0, 1), targets.flatten())
        logits = self.forward(tokens).flatten(0, 1).float()  # a subclass computes them its own way
        return F.cross_entropy(logits, targets.flatten(), reduction="sum")

    def new_caches(self) -> list[KVCache]:
        return [KVCache(self.shape.context_length) for _ in self.blocks]

    def next_logits(self, tokens: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """Logits (batch, vocab_size) for what follows the cached tokens and then `tokens`."""
        return self.head(self.features(tokens, caches)[:, -1])

    def checkpoint_activations(self) -> None:
        """Recompute each block in the backward pass, in place of keeping what it computed."""
        kernels.recompute_blocks(self.blocks)

    # Weights

    def initial_weights(self) -> Iterator[tuple[str, Tensor]]:
        """One at a time, so that a process can keep its share of each and never hold them all."""
        return draw_weights(self, self.shape, self.seed)

    def materialize(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take fp32 copies of these weights, on the CPU. It may have been on the meta device."""
        tied = {"head.weight": "token_embedding.weight"} if self.shape.tie_weights else {}
        copies = {
            name: weight.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
            for name, weight in weights
            if name not in tied
        }
        self.load_state_dict(copies | {k: copies[v] for k, v in tied.items()}, assign=True)
        if tied:
            self.token_embedding.weight = self.head.weight
        self.reset_buffers()

    def reset_buffers(self) -> None:
        if self.shape.modern:
            rope = rope_table(min(self.shape.context_length, FIRST_ROPE_POSITIONS), self.shape)
            self.rope = rope.to(self.token_embedding.weight.device)

    @classmethod
    def from_weights(cls, shape: Architecture, weights: Mapping[str, Tensor]) -> "GPT":
        """A network with fp32 copies of these weights. None are drawn at random first."""
        with torch.device("meta"):
            network = cls(shape)
        network.materialize(weights.items())
        return network


def draw_weights(
    network: nn.Module, shape: Architecture, seed: int
) -> Iterator[tuple[str, Tensor]]:
    """On the CPU, so that they are the same for any device. `network` may be on the meta device."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in network.named_parameters():
        is_tied = shape.tie_weights and name == "token_embedding.weight"
        layer = network.get_submodule("head" if is_tied else name.rpartition(".")[0])
        weight = torch.empty(parameter.shape, device="cpu")
        writes_to_residual, is_bias = ".output." in name, name.endswith("bias")
        if not isinstance(layer, nn.Linear | nn.Embedding):  # a norm
            weight.fill_(0 if is_bias else 1)
        elif writes_to_residual and shape.zero_init_outputs:
            weight.zero_()  # each block starts as the identity
        elif shape.initialization == "torch" and isinstance(layer, nn.Linear):
            bound = 1 / math.sqrt(layer.in_features)
            weight.uniform_(-bound, bound, generator=generator)
        elif shape.initialization == "torch":
            weight.normal_(generator=generator)
        elif is_bias:
            weight.zero_()
        else:  # GPT-2's rule: the sum of all blocks' outputs keeps its size at any depth
            additions = 2 * shape.n_layers if writes_to_residual else 1
            weight.normal_(std=0.02 / math.sqrt(additions), generator=generator)
        yield name, weight
