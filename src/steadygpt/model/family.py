"""A model of another family than the GPT's, like a Gemma or a Mamba: its sizes and its network.

steadygpt trains and stores such a model through these two classes. The add-on `pretrained` computes
it, with transformers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.seams.models import BuildsFamilies


@dataclass(frozen=True)
class Family:
    """All that is needed to build such a model, as an `Architecture` is for the GPT."""

    name: str  # like "gemma3_text"
    config: str  # the text of its config.json, which only the add-on reads
    vocab_size: int  # this wins over the config's, since a chat template may have added tokens
    context_length: int
    has_position_limit: bool  # a recurrent model has none
    n_layers: int
    emb_dim: int
    tie_weights: bool
    block_weights: int  # the parameters of one block, on average

    def as_settings(self) -> dict[str, Any]:
        """Return the `model.*` settings that such a model has in common with the GPT."""
        return {"n_layers": self.n_layers, "emb_dim": self.emb_dim, "tie_weights": self.tie_weights}

    def positions_for(self, window: int) -> int:
        """Return the network's context length, if it is to train on sequences of `window` tokens.

        Only a model without a limit on its positions can grow to fit them.
        """
        return self.context_length if self.has_position_limit else max(self.context_length, window)

    def build(self, weights: Mapping[str, Tensor] | None = None) -> "FamilyNetwork":
        """Build the network on the CPU, with fp32 copies of these weights, or else with zeros."""
        # The network is a transformers model, and the code for those is in an optional add-on.
        seams.require_addon("pretrained", f"A {self.name} model")
        network = seams.addons_with(BuildsFamilies)[0].build_family(self)
        if weights is not None:
            network.load_state_dict(weights)
        return network


Shape = Architecture | Family


def not_a_gpt(model_name: str, family_name: str) -> UserError:
    """Return the error for a transformers model, like a Gemma, where the GPT is required."""
    return UserError(
        f"{model_name} is a {family_name} model, which runs as transformers' own, and this needs "
        "the GPT. Leave out model.network, or name a GPT-2, a Llama or a Qwen."
    )


class FamilyNetwork(nn.Module, ABC):
    """The network of a `Family`. Its members mean what those of `GPT` do."""

    shape: Family
    seed: int  # from which any adapters draw their first weights
    stock_parts: list[Any]  # its `list_parts` as it was built, by which a change to it shows
    balancing_share: float  # the weight of the loss that balances its experts, or 0 without any

    @property
    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The layers that are compiled and sharded one by one."""

    @property
    @abstractmethod
    def token_embedding(self) -> nn.Module:
        """The layer that looks up the tokens."""

    @property
    @abstractmethod
    def head_layer(self) -> nn.Module:
        """The layer that scores the tokens, before any scaling or capping."""

    @property
    @abstractmethod
    def head(self) -> Callable[[Tensor], Tensor]:
        """What turns `features` into logits."""

    @abstractmethod
    def features(self, tokens: Tensor) -> Tensor:
        """Turn tokens (batch, time) into what `head` reads (batch, time, width)."""

    @abstractmethod
    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Sum the cross-entropy over the targets, without holding all the logits."""

    @abstractmethod
    def balancing(self, is_text: Tensor) -> AbstractContextManager[list[Tensor]]:
        """Collect the experts' weighted balancing loss from each pass inside the `with` block.

        Only the tokens that `is_text` (batch, time) marks count in the experts' load.
        """

    @abstractmethod
    def new_caches(self) -> list[Any]:
        """Return empty caches, for `next_logits` to fill."""

    @abstractmethod
    def next_logits(self, tokens: Tensor, caches: list[Any]) -> Tensor:
        """Read `tokens` after the cached ones, and return the last logits (batch, vocab_size)."""

    @abstractmethod
    def checkpoint_activations(self) -> None:
        """Recompute each block in the backward pass, in place of keeping what it computed."""

    @abstractmethod
    def linear_layers(self) -> list[nn.Module]:
        """List the blocks' linear layers to which an adapter can be added."""
