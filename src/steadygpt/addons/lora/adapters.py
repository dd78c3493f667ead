"""LoRA (Hu et al., arXiv 2106.09685): a block's matrix W is frozen, and acts as W + scale B A.

As in PEFT, the queries, keys and values of a Llama each have an A and a B of their own.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.errors import UserError
from steadygpt.model import kernels
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class Lora:
    """The sizes of a network's adapters."""

    rank: int
    alpha: float
    tokens: Sequence[int] = ()  # whose rows of the embedding and the head train too

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Lora":
        """Read `model.lora_*`, of which `lora_rank` must be set."""
        rank = settings["lora_rank"]
        alpha = settings.get("lora_alpha") or 2 * rank
        tokens = sorted(set(settings.get("lora_tokens") or ()))
        return cls(rank, alpha, tokens)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Lora":
        """Read those of a checkpoint that has adapters."""
        return cls(**checkpoint.ours["lora"] or {})

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def is_adapter(weight_name: str) -> bool:
    """Tell whether a weight is one of LoRA's, like `blocks.0.mlp.output.lora_a`."""
    return weight_name.rpartition(".")[2].startswith("lora_")


def output_rows(layer_name: str, shape: Architecture, outputs: int) -> list[int]:
    """Divide a layer's outputs among its adapters: three for a Llama's `qkv`, and else one."""
    return shape.qkv_rows if shape.modern and layer_name.endswith(".qkv") else [outputs]


# The layers. `adapt` turns a GPT's own into these, so they keep their weights and their names.


class LoraLinear(kernels.Linear):
    """A frozen linear layer, whose output gains scale * B A x."""

    adapter_weights = ("lora_a", "lora_b")

    lora_a: nn.Parameter  # (adapters x rank, inputs)
    lora_b: nn.Parameter  # (outputs, rank)
    rows: list[int]  # the outputs of each adapter
    scale: float
    is_off = False

    def forward(self, x: Tensor) -> Tensor:
        """Turn x (..., inputs) into (..., outputs)."""
        flat = x.flatten(0, -2)  # (tokens, inputs)
        y = super().forward(flat)
        if self.is_off:
            return y.unflatten(0, x.shape[:-1])
        b: Tensor = self.lora_b
        if len(self.rows) > 1:  # each adapter's B meets only its own A: (outputs, adapters x rank)
            b = torch.block_diag(*b.split(self.rows))
        # In place, since a second tensor of this size would cost more than the thin product does.
        y = y.addmm_(F.linear(flat, self.lora_a), b.T.to(y.dtype), alpha=self.scale)
        return y.unflatten(0, x.shape[:-1])


class LoraEmbedding(nn.Embedding):
    """A frozen embedding, in which a few tokens' rows gain a trained offset."""

    adapter_weights = ("lora_rows",)
    adapter_vectors = ("lora_rows",)

    lora_rows: nn.Parameter  # (tokens, emb_dim)
    tokens: Sequence[int]
    is_off = False

    def forward(self, ids: Tensor) -> Tensor:
        """Turn ids (batch, time) into embeddings (batch, time, emb_dim)."""
        if self.is_off:
            return super().forward(ids)
        is_token = ids.unsqueeze(-1) == ids.new_tensor(self.tokens)  # (batch, time, tokens)
        x = super().forward(ids)
        return x + (is_token.to(x.dtype) @ self.lora_rows).to(x.dtype)


class LoraHead(kernels.Head):
    """A frozen head, in which a few tokens' rows gain a trained offset."""

    adapter_weights = ("lora_rows",)
    adapter_vectors = ("lora_rows",)

    tokens: Sequence[int]
    # The layer with `lora_rows`: itself, or the tied embedding. In a tuple it is no submodule.
    owner: tuple[nn.Module]
    is_off = False

    def forward(self, x: Tensor) -> Tensor:
        """Turn features (..., emb_dim) into logits (..., vocab_size)."""
        logits = super().forward(x)
        if self.is_off:
            return logits
        offsets = self.owner[0].lora_rows
        assert isinstance(offsets, Tensor)
        columns = torch.tensor(self.tokens, device=x.device)
        return logits.index_add_(-1, columns, F.linear(x, offsets).to(logits.dtype))

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Sum the cross-entropy from the logits, since the fused loss would miss the offsets."""
        if features.is_cpu:  # a GPU would have to wait for the count
            is_scored = targets >= 0
            features = features[is_scored]
            targets = targets[is_scored]
        return F.cross_entropy(self(features).float(), targets, reduction="sum")


@contextmanager
def adapters_off(network: nn.Module) -> Iterator[None]:
    """Let the network compute as it did before it was tuned."""
    layers = [
        layer
        for layer in network.modules()
        if isinstance(layer, LoraLinear | LoraEmbedding | LoraHead)
    ]
    for layer in layers:
        layer.is_off = True
    try:
        yield
    finally:
        for layer in layers:
            layer.is_off = False


# Adding the adapters


def adapt(gpt: GPT, lora: Lora) -> None:
    """Freeze the network and add the adapters. On the meta device they are shapes alone."""
    for token in lora.tokens:
        if not 0 <= token < gpt.shape.vocab_size:
            raise UserError(f"model.lora_tokens has {token}, which is no token. Take it out.")
    gpt.requires_grad_(False)
    for name, layer in gpt.blocks.named_modules():
        if type(layer) in (nn.Linear, kernels.Linear):
            _adapt_linear(layer, name, gpt.shape, lora)
    if lora.tokens:
        _adapt_token_rows(gpt, lora.tokens)
    if not gpt.head.weight.is_meta:
        for name, weight in initial_adapters(gpt):
            gpt.get_parameter(name).data.copy_(weight)


def _adapt_linear(layer: Any, name: str, shape: Architecture, lora: Lora) -> None:
    """Turn a linear layer into a `LoraLinear`, whose A and B have no values yet."""
    layer.__class__ = LoraLinear
    layer.scale = lora.scale
    layer.rows = output_rows(name, shape, layer.out_features)
    empty = layer.weight.new_empty
    layer.lora_a = nn.Parameter(empty(len(layer.rows) * lora.rank, layer.in_features))
    layer.lora_b = nn.Parameter(empty(layer.out_features, lora.rank))


def _adapt_token_rows(gpt: GPT, tokens: Sequence[int]) -> None:
    """Give these tokens offsets in the embedding and the head. A tied pair shares them."""
    embedding: Any = gpt.token_embedding
    embedding.__class__ = LoraEmbedding
    embedding.tokens = tokens
    head: Any = gpt.head
    head.__class__ = LoraHead
    head.tokens = tokens
    head.owner = (embedding if gpt.shape.tie_weights else head,)
    for layer in {embedding, *head.owner}:
        layer.lora_rows = nn.Parameter(head.weight.new_empty(len(tokens), gpt.shape.emb_dim))


def initial_adapters(gpt: GPT) -> Iterator[tuple[str, Tensor]]:
    """Yield each adapter's first value. Only A is not zero, so the network starts as it was."""
    generator = torch.Generator().manual_seed(gpt.seed + 1)
    for name, parameter in gpt.named_parameters():
        if not is_adapter(name):
            continue
        weight = torch.zeros(parameter.shape, device="cpu")
        if name.endswith("lora_a"):
            bound = parameter.size(1) ** -0.5  # as torch starts a linear layer
            weight.uniform_(-bound, bound, generator=generator)
        yield name, weight


# Reading stored adapters


def adapters_in(
    weights: Mapping[str, Tensor], shape: Architecture
) -> Iterator[tuple[str, list[tuple[Tensor, Tensor]]]]:
    """Yield each adapted layer's name, with the A and the B of each of its adapters."""
    layers = [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]
    for layer in layers:
        stacked_a = weights[f"{layer}.lora_a"]
        stacked_b = weights[f"{layer}.lora_b"]
        each_b = stacked_b.split(output_rows(layer, shape, len(stacked_b)))
        each_a = stacked_a.chunk(len(each_b))
        yield layer, list(zip(each_a, each_b, strict=True))


def merged(weights: Mapping[str, Tensor], shape: Architecture, lora: Lora) -> dict[str, Tensor]:
    """Add the adapters to the frozen weights, for a plain network that computes the same."""
    plain = {name: weight for name, weight in weights.items() if not is_adapter(name)}
    for name, adapters in adapters_in(weights, shape):
        change = torch.cat([b.float() @ a.float() for a, b in adapters])
        plain[f"{name}.weight"] = change.mul_(lora.scale).add_(plain[f"{name}.weight"])
    for name in ("token_embedding", "head"):
        rows = weights.get(f"{name}.lora_rows")
        if rows is not None:
            tokens = torch.tensor(lora.tokens, device=rows.device)
            plain[f"{name}.weight"] = plain[f"{name}.weight"].index_add(0, tokens, rows)
    if shape.tie_weights:
        plain["head.weight"] = plain["token_embedding.weight"]
    return plain
