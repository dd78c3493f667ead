"""Tokens that are spelled alike share their gradients, so that a rare one learns from the others.

For the head these are tokens that begin alike, and for the embedding those that end alike. Both
count the same word in another case, or without its space. The network stays as it is.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from steadygpt.errors import UserError
from steadygpt.model.gpt import GPT
from steadygpt.training.distributed import full_tensor, local_shard, shard_like
from steadygpt.training.optimizers import before_update
from steadygpt.training.overrides import is_gpt_module
from steadygpt.training.text.on_disk import tokenizer_of

LETTERS = (1, 2, 3)
STRENGTH, SIZE_EXPONENT = 0.5, 0.25  # a group's summed gradient is divided by its size to this
MEASURED_VOCABULARIES = range(512, 16_385)


class Relatives:
    """Each token is in one group of each kind."""

    def __init__(self, spellings: Sequence[Sequence[Hashable]], device: torch.device) -> None:
        numbers: dict[Hashable, int] = {}
        rows = [[numbers.setdefault(key, len(numbers)) for key in enumerate(s)] for s in spellings]
        self.groups = torch.tensor(rows, device=device)  # (tokens, kinds)
        sizes, kinds = self.groups.flatten().bincount(), self.groups.size(1)
        self.members = self.groups.flatten().argsort(stable=True) // kinds  # group by group
        self.firsts = sizes.cumsum(0) - sizes
        self.weights = STRENGTH / kinds / sizes.unsqueeze(1) ** SIZE_EXPONENT

    def share(self, gradient: Tensor) -> Tensor:
        """What is added to a gradient (rows, emb_dim). Rows that pad the vocabulary get none."""
        sums = F.embedding_bag(self.members, gradient, self.firsts, mode="sum").mul_(self.weights)
        shared = F.embedding_bag(self.groups, sums, mode="sum")
        padding = len(gradient) - len(shared)
        return F.pad(shared, (0, 0, 0, padding)) if padding else shared


def may_relate_tokens(settings: Mapping[str, Any]) -> bool:
    """Tell whether `model.related_tokens` is on, or is left to the vocabulary's size."""
    setting = settings.get("related_tokens")
    return setting is True or (setting == "auto" and settings.get("optimizer") == "muon")


class RelatedTokens(Callback):
    """For `model.related_tokens`. The gradient is logged and clipped before it is shared."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._tables: list[tuple[Tensor, Relatives]] = []
        if not (is_gpt_module(pl_module) and may_relate_tokens(pl_module.hparams)):
            return
        setting = pl_module.hparams["related_tokens"]
        gpt = pl_module.network
        tokenizer = tokenizer_of(pl_module)[0]
        if not (tokenizer and isinstance(gpt, GPT) and gpt.token_embedding.weight.requires_grad):
            if setting is True:
                raise UserError(
                    "model.related_tokens needs a tokenizer, and a GPT whose embedding trains. "
                    "Leave it out."
                )
            return
        is_measured = tokenizer.vocab_size in MEASURED_VOCABULARIES and not gpt.shape.tie_weights
        if not (is_measured if setting == "auto" else setting):
            return
        texts = tokenizer.token_texts[: gpt.shape.vocab_size]
        begins = [[*(text[:n] for n in LETTERS), text.strip().lower()] for text in texts]
        ends = [[*(text[-n:] for n in LETTERS), text.strip().lower()] for text in texts]
        for layer, spellings in ((gpt.head, begins), (gpt.token_embedding, ends)):
            if (weight := getattr(layer, "weight", None)) is not None:
                self._tables.append((weight, Relatives(spellings, weight.device)))
        before_update(trainer.optimizers[0], self._share_gradients)

    def _share_gradients(self) -> None:
        for weight, relatives in self._tables:
            if weight.grad is not None:
                shared = shard_like(weight, relatives.share(full_tensor(weight.grad)))
                local_shard(weight.grad).add_(local_shard(shared))
