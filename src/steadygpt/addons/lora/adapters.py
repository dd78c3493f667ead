"""LoRA (Hu et al., arXiv 2106.09685): a block's matrix W is frozen, and acts as W + scale B A.

As in PEFT, the queries, keys and values of a Llama each have an A and a B of their own.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.errors import UserError, require_at_least
from steadygpt.model import kernels
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    tokens: Sequence[int] = ()  # whose rows of the embedding and the head train too

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Lora | None":
        rank, alpha = settings.get("lora_rank"), settings.get("lora_alpha")
        require_at_least(0, "model.", lora_rank=rank)
        if alpha is not None and not 0 < alpha < math.inf:
            raise UserError(f"model.lora_alpha is {alpha}. Set it above 0, or leave it out.")
        tokens = sorted(set(settings.get("lora_tokens") or ()))
        return cls(rank, alpha or 2 * rank, tokens) if rank else None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def is_adapter(name: str) -> bool:
    return name.rpartition(".")[2].startswith("lora_")


def has_adapters(network: nn.Module) -> bool:
    return any(isinstance(layer, LoraLinear) for layer in network.modules())


def output_rows(name: str, shape: Architecture, outputs: int) -> list[int]:
    """How a layer's outputs are divided among its adapters."""
    return shape.qkv_rows if shape.modern and name.endswith(".qkv") else [outputs]


class LoraLinear(kernels.Linear):
    lora_a: nn.Parameter  # (adapters x rank, inputs)
    lora_b: nn.Parameter  # (outputs, rank)
    rows: list[int]
    scale: float
    is_off = False

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        y = super().forward(flat)
        if self.is_off:
            return y.unflatten(0, x.shape[:-1])
        b: Tensor = self.lora_b
        if len(self.rows) > 1:
            b = torch.block_diag(*b.split(self.rows))
        # In place, since a second tensor of this size would cost more than the thin product does.
        y = y.addmm_(F.linear(flat, self.lora_a), b.T.to(y.dtype), alpha=self.scale)
        return y.unflatten(0, x.shape[:-1])


class LoraEmbedding(nn.Embedding):
    lora_rows: nn.Parameter  # (tokens, emb_dim), added to those tokens' rows
    tokens: Sequence[int]
    is_off = False

    def forward(self, ids: Tensor) -> Tensor:
        if self.is_off:
            return super().forward(ids)
        is_token = ids.unsqueeze(-1) == ids.new_tensor(self.tokens)  # (batch, time, tokens)
        x = super().forward(ids)
        return x + (is_token.to(x.dtype) @ self.lora_rows).to(x.dtype)


class LoraHead(kernels.Head):
    tokens: Sequence[int]
    owner: tuple[nn.Module]  # of `lora_rows`: itself, or the embedding that it is tied to
    is_off = False

    def forward(self, x: Tensor) -> Tensor:
        if self.is_off:
            return super().forward(x)
        logits, rows = super().forward(x), self.owner[0].lora_rows
        assert isinstance(rows, Tensor)
        columns = torch.tensor(self.tokens, device=x.device)
        return logits.index_add_(-1, columns, F.linear(x, rows).to(logits.dtype))

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        if features.is_cpu:  # a GPU would have to wait for the count
            features, targets = features[targets >= 0], targets[targets >= 0]
        return F.cross_entropy(self(features).float(), targets, reduction="sum")


@contextmanager
def adapters_off(network: nn.Module) -> Iterator[None]:
    """The network computes as it did before it was tuned."""
    layers = [
        each
        for each in network.modules()
        if isinstance(each, LoraLinear | LoraEmbedding | LoraHead)
    ]
    for layer in layers:
        layer.is_off = True
    try:
        yield
    finally:
        for layer in layers:
            layer.is_off = False


def adapt(gpt: GPT, lora: Lora) -> None:
    """Freeze the network and add the adapters. On the meta device they are shapes alone."""
    if outside := [token for token in lora.tokens if not 0 <= token < gpt.shape.vocab_size]:
        raise UserError(f"model.lora_tokens has {outside[0]}, which is no token. Take it out.")
    gpt.requires_grad_(False)
    for name, found in gpt.blocks.named_modules():
        if type(found) in (nn.Linear, kernels.Linear):
            layer: Any = found
            layer.__class__, layer.scale = LoraLinear, lora.scale
            layer.rows = output_rows(name, gpt.shape, layer.out_features)
            new = layer.weight.new_empty
            layer.lora_a = nn.Parameter(new(len(layer.rows) * lora.rank, layer.in_features))
            layer.lora_b = nn.Parameter(new(layer.out_features, lora.rank))
    if lora.tokens:
        embedding: Any = gpt.token_embedding
        head: Any = gpt.head
        embedding.__class__, head.__class__ = LoraEmbedding, LoraHead
        embedding.tokens = head.tokens = lora.tokens
        head.owner = (embedding if gpt.shape.tie_weights else head,)
        for layer in {embedding, *head.owner}:
            rows = head.weight.new_empty(len(lora.tokens), gpt.shape.emb_dim)
            layer.lora_rows = nn.Parameter(rows)
    if not gpt.head.weight.is_meta:
        for name, weight in initial_adapters(gpt):
            gpt.get_parameter(name).data.copy_(weight)


def initial_adapters(gpt: GPT) -> Iterator[tuple[str, Tensor]]:
    """B starts at zero, so the adapted network starts as the frozen one."""
    generator = torch.Generator().manual_seed(gpt.seed + 1)
    for name, parameter in gpt.named_parameters():
        if is_adapter(name):
            weight, bound = torch.zeros(parameter.shape, device="cpu"), parameter.size(1) ** -0.5
            if name.endswith("lora_a"):
                weight.uniform_(-bound, bound, generator=generator)
            yield name, weight


def adapters_in(
    weights: Mapping[str, Tensor], shape: Architecture
) -> Iterator[tuple[str, list[tuple[Tensor, Tensor]]]]:
    """Each adapted layer's name, with the A and the B of each of its adapters."""
    for name in (name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")):
        a, b = weights[f"{name}.lora_a"], weights[f"{name}.lora_b"]
        bs = b.split(output_rows(name, shape, len(b)))
        yield name, list(zip(a.chunk(len(bs)), bs, strict=True))


def merged(weights: Mapping[str, Tensor], shape: Architecture, lora: Lora) -> dict[str, Tensor]:
    """The weights of a plain network that computes the same."""
    plain = {name: weight for name, weight in weights.items() if not is_adapter(name)}
    for name, adapters in adapters_in(weights, shape):
        change = torch.cat([b.float() @ a.float() for a, b in adapters])
        plain[f"{name}.weight"] = change.mul_(lora.scale).add_(plain[f"{name}.weight"])
    for name in ("token_embedding", "head"):
        if (rows := weights.get(f"{name}.lora_rows")) is not None:
            tokens = torch.tensor(lora.tokens, device=rows.device)
            plain[f"{name}.weight"] = plain[f"{name}.weight"].index_add(0, tokens, rows)
    if shape.tie_weights:
        plain["head.weight"] = plain["token_embedding.weight"]
    return plain
