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
from steadygpt.model.family import Family, FamilyNetwork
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
        """Read the sizes from a checkpoint that has adapters."""
        return cls(**checkpoint.extras["lora"] or {})

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def is_adapter(weight_name: str) -> bool:
    """Tell whether a weight is one of LoRA's, like `blocks.0.mlp.output.lora_a`."""
    return weight_name.rpartition(".")[2].startswith("lora_")


def output_rows(layer_name: str, shape: Architecture, outputs: int) -> list[int]:
    """Return the output width of each adapter of a layer that has `outputs` in all.

    The fused `qkv` of a Llama-style (`modern`) GPT has three adapters. Any other layer has one.
    """
    return shape.qkv_rows if shape.modern and layer_name.endswith(".qkv") else [outputs]


# The layers. `adapt` turns a network's own into these, so they keep their weights and their names.


class LinearAdapter(nn.Module):
    """A mixin that adds scale * B A x to the output of a frozen linear layer.

    It comes first among the base classes, so its `super().forward` is the layer's own.
    """

    adapter_weights = ("lora_a", "lora_b")

    lora_a: nn.Parameter  # (adapters x rank, inputs)
    lora_b: nn.Parameter  # (outputs, rank)
    lora_outputs: list[int]  # of each adapter
    lora_scale: float
    is_off = False

    def forward(self, x: Tensor) -> Tensor:
        """Turn x (..., inputs) into (..., outputs)."""
        flat = x.flatten(0, -2)  # (tokens, inputs)
        y = super().forward(flat)
        if self.is_off:
            return y.unflatten(0, x.shape[:-1])
        b: Tensor = self.lora_b
        if len(self.lora_outputs) > 1:
            # Q, K and V each have an adapter. On a block diagonal, each B reads only its own A.
            b = torch.block_diag(*b.split(self.lora_outputs))  # (outputs, adapters x rank)
        low_rank = F.linear(flat, self.lora_a)  # A x: (tokens, adapters x rank)
        # y += scale * B (A x). In place, since a second tensor of y's size would cost more time.
        y = y.addmm_(low_rank, b.T.to(y.dtype), alpha=self.lora_scale)
        return y.unflatten(0, x.shape[:-1])


class LoraLinear(LinearAdapter, kernels.Linear):
    """A linear layer of the GPT, with an adapter."""


class LoraEmbedding(nn.Embedding):
    """A frozen embedding, in which a few tokens' rows gain a trained offset."""

    adapter_weights = ("lora_rows",)
    adapter_vectors = ("lora_rows",)

    lora_rows: nn.Parameter  # (tokens, emb_dim)
    tokens: Sequence[int]
    is_off = False

    def forward(self, ids: Tensor) -> Tensor:
        """Embed ids (batch, time), and add a trained offset where the id is in `self.tokens`."""
        if self.is_off:
            return super().forward(ids)
        one_hot = ids.unsqueeze(-1) == ids.new_tensor(self.tokens)  # (batch, time, tokens)
        embeddings = super().forward(ids)
        offsets = one_hot.to(embeddings.dtype) @ self.lora_rows  # (batch, time, emb_dim)
        return embeddings + offsets.to(embeddings.dtype)


class HeadAdapter(nn.Module):
    """A mixin that gives a few tokens' rows of a frozen head a trained offset.

    It comes first among the base classes, so its `super().forward` is the head's own.
    """

    adapter_weights = ("lora_rows",)
    adapter_vectors = ("lora_rows",)

    tokens: Sequence[int]
    # The layer with `lora_rows`: itself, or the tied embedding. In a tuple it is no submodule.
    owner: tuple[nn.Module]
    is_off = False

    def forward(self, x: Tensor) -> Tensor:
        """Return the head's logits, plus a trained correction for those of `self.tokens`."""
        logits = super().forward(x)
        if self.is_off:
            return logits
        row_offsets = self.owner[0].lora_rows  # (tokens, emb_dim); a tied embedding holds them
        assert isinstance(row_offsets, Tensor)
        token_ids = torch.tensor(self.tokens, device=x.device)
        logit_offsets = F.linear(x, row_offsets).to(logits.dtype)  # (..., tokens)
        return logits.index_add_(-1, token_ids, logit_offsets)


class LoraHead(HeadAdapter, kernels.Head):
    """The GPT's frozen head, in which a few tokens' rows gain a trained offset."""

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Sum the cross-entropy from the logits, since the fused loss would miss the offsets."""
        # On a CPU, drop the ignored targets to save computing their logits. On a GPU, a boolean
        # index would force a slow synchronization.
        if features.is_cpu:
            is_scored = targets >= 0
            features = features[is_scored]
            targets = targets[is_scored]
        return F.cross_entropy(self(features).float(), targets, reduction="sum")


@contextmanager
def adapters_off(network: nn.Module) -> Iterator[None]:
    """Switch off all adapters inside the block, so that the network is the base model again."""
    layers = [
        layer
        for layer in network.modules()
        if isinstance(layer, LinearAdapter | LoraEmbedding | HeadAdapter)
    ]
    for layer in layers:
        layer.is_off = True
    try:
        yield
    finally:
        for layer in layers:
            layer.is_off = False


# Adding the adapters


def adapt(network: GPT | FamilyNetwork, lora: Lora) -> None:
    """Freeze the network and add the adapters. On the meta device they are shapes alone."""
    for token in lora.tokens:
        if not 0 <= token < network.shape.vocab_size:
            raise UserError(f"model.lora_tokens has {token}, which is no token. Take it out.")
    network.requires_grad_(False)
    if isinstance(network, GPT):
        _adapt_gpt(network, lora)
    else:  # a model that transformers runs
        _adapt_family(network, lora)
    # On the meta device, the adapters get their values later, along with the other weights.
    if not network.token_embedding.weight.is_meta:
        for name, weight in initial_adapters(network):
            network.get_parameter(name).data.copy_(weight)


def _adapt_gpt(gpt: GPT, lora: Lora) -> None:
    """Turn the GPT's layers into those with adapters.

    Each layer's class is swapped in place, so that its weights keep their names.
    """
    for name, layer in gpt.blocks.named_modules():
        if type(layer) in (nn.Linear, kernels.Linear):  # a subclass would lose its own `forward`
            layer.__class__ = LoraLinear
            rows = output_rows(name, gpt.shape, layer.out_features)  # outputs of each adapter
            _add_matrices(layer, layer.in_features, rows, lora)
    if lora.tokens:
        gpt.token_embedding.__class__ = LoraEmbedding
        gpt.head.__class__ = LoraHead
        _add_token_rows(gpt.token_embedding, gpt.head, gpt.shape.tie_weights, lora.tokens)


def _adapt_family(network: FamilyNetwork, lora: Lora) -> None:
    """Turn the layers of a model that transformers computes into layers with adapters.

    Each family has layer classes of its own, so the adapted classes are made here.
    """
    layer: Any
    for layer in network.linear_layers():
        layer.__class__ = _class_from(LinearAdapter, type(layer))
        outputs, inputs = _as_matrix(layer).shape
        _add_matrices(layer, inputs, [outputs], lora)
    if not lora.tokens:
        return
    embedding = network.token_embedding
    head = network.head_layer
    head.__class__ = _class_from(HeadAdapter, type(head))
    if type(embedding) is nn.Embedding:
        embedding.__class__ = LoraEmbedding
    else:
        # Gemma's embedding class scales its output. That class goes outermost, so that the offsets
        # are scaled too.
        embedding.__class__ = _class_from(type(embedding), LoraEmbedding)
    _add_token_rows(embedding, head, network.shape.tie_weights, lora.tokens)


def _class_from(outer: type, inner: type) -> Any:
    """Make the class of a layer that runs `outer`'s `forward`, which calls that of `inner`."""
    return type(f"{outer.__name__}{inner.__name__}", (outer, inner), {})


def _as_matrix(layer: Any) -> Tensor:
    """View a linear layer's weight as (outputs, inputs). transformers' `Conv1D` transposes it."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _add_matrices(layer: Any, inputs: int, rows: list[int], lora: Lora) -> None:
    """Give a `LinearAdapter` its A and B, which have no values yet.

    `inputs` is the layer's input width, and `rows` has the number of outputs of each adapter.
    """
    layer.lora_scale = lora.scale
    layer.lora_outputs = rows
    layer.lora_a = nn.Parameter(layer.weight.new_empty(len(rows) * lora.rank, inputs))
    layer.lora_b = nn.Parameter(layer.weight.new_empty(sum(rows), lora.rank))


def _add_token_rows(embedding: Any, head: Any, is_tied: bool, tokens: Sequence[int]) -> None:
    """Give these tokens offsets in the embedding and the head. A tied pair shares them."""
    embedding.tokens = tokens
    head.tokens = tokens
    head.owner = (embedding if is_tied else head,)  # in a tuple, so that it is no submodule
    layers_with_offsets = [embedding] if is_tied else [embedding, head]
    for layer in layers_with_offsets:
        layer.lora_rows = nn.Parameter(layer.weight.new_empty(len(tokens), layer.weight.size(1)))


def initial_adapters(network: GPT | FamilyNetwork) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the initial value of each adapter weight.

    A is random. B and the token offsets are zero, so the adapters change nothing at first.
    """
    # The base weights use `network.seed`, so the next seed gives independent random numbers.
    generator = torch.Generator().manual_seed(network.seed + 1)
    for name, parameter in network.named_parameters():
        if not is_adapter(name):
            continue
        weight = torch.zeros(parameter.shape, device="cpu")
        if name.endswith("lora_a"):
            fan_in = parameter.size(1)
            bound = fan_in**-0.5  # as torch initializes a linear layer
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
        # A fused `qkv` stores its three adapters stacked by rows. Any other layer has just one.
        rows_per_adapter = output_rows(layer, shape, len(stacked_b))
        each_b = stacked_b.split(rows_per_adapter)
        each_a = stacked_a.chunk(len(each_b))
        yield layer, list(zip(each_a, each_b, strict=True))


def merged(weights: Mapping[str, Tensor], shape: Architecture, lora: Lora) -> dict[str, Tensor]:
    """Add the adapters to the frozen weights, for a plain network that computes the same."""
    plain = {name: weight for name, weight in weights.items() if not is_adapter(name)}
    for name, adapters in adapters_in(weights, shape):
        # W + scale * B A, where the adapters of a fused layer each give some of the rows.
        change = torch.cat([b.float() @ a.float() for a, b in adapters])
        plain[f"{name}.weight"] = change.mul_(lora.scale).add_(plain[f"{name}.weight"])
    for name in ("token_embedding", "head"):  # the offsets of `lora.tokens`, if there are any
        rows = weights.get(f"{name}.lora_rows")
        if rows is not None:
            tokens = torch.tensor(lora.tokens, device=rows.device)
            plain[f"{name}.weight"] = plain[f"{name}.weight"].index_add(0, tokens, rows)
    if shape.tie_weights:
        plain["head.weight"] = plain["token_embedding.weight"]
    return plain


@torch.no_grad()
def merged_family(weights: Mapping[str, Tensor], family: Family, lora: Lora) -> dict[str, Tensor]:
    """Add the adapters to the frozen weights of a model that transformers computes.

    The network is built for this, since only a layer's class tells if its weight is transposed.
    """
    network = family.build()
    adapt(network, lora)
    network.load_state_dict(weights)
    layer: Any
    for layer in network.modules():
        if isinstance(layer, LinearAdapter):
            _as_matrix(layer).add_(layer.lora_b @ layer.lora_a, alpha=lora.scale)
        elif hasattr(layer, "lora_rows"):  # the embedding or an untied head, with token offsets
            layer.weight[list(lora.tokens)] += layer.lora_rows
    return {name: weight for name, weight in network.state_dict().items() if not is_adapter(name)}
