"""Tokens that are spelled alike share their gradients, so that a rare one learns from the others.

For the head these are tokens that begin alike, and for the embedding those that end alike. Both
count the same word in another case, or without its space. The network stays as it is.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from steadygpt.addons.small_text import may_relate_tokens
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.gpt import GPT
from steadygpt.training.distributed import full_tensor, local_shard, shard_like
from steadygpt.training.optimizers import before_update
from steadygpt.training.overrides import is_gpt_module
from steadygpt.training.text.on_disk import tokenizer_of

SHARED_LETTERS = (1, 2, 3)  # each length of a beginning, or of an end, makes a kind of group
STRENGTH = 0.5  # of what a token gets from its groups, against its own gradient
SIZE_EXPONENT = 0.25  # a group's summed gradient is divided by its size to this power
MEASURED_VOCABULARIES = range(512, 16_385)  # where `auto` is known to help


class Relatives:
    """Groups of tokens that are spelled alike. Each token is in one group of each kind."""

    def __init__(self, spellings: Sequence[Sequence[Hashable]], device: torch.device) -> None:
        """Number the groups, and index them for `share`.

        `spellings` has a list of keys for each token, one for each kind of group, like its first
        letter and its first two. Tokens with the same key of a kind form a group.
        """
        numbers: dict[Hashable, int] = {}  # by the kind and the key
        rows = []
        for keys in spellings:
            # `enumerate` pairs each key with its kind. A pair that is new gets the next number.
            rows.append([numbers.setdefault(group, len(numbers)) for group in enumerate(keys)])
        self.groups = torch.tensor(rows, device=device)  # (tokens, kinds)

        # For `embedding_bag`: the tokens, group by group, and where each group's begin.
        kinds = self.groups.size(1)
        sizes = self.groups.flatten().bincount()
        self.members = self.groups.flatten().argsort(stable=True) // kinds
        self.firsts = sizes.cumsum(0) - sizes
        self.weights = STRENGTH / kinds / sizes.unsqueeze(1) ** SIZE_EXPONENT  # (groups, 1)

    def share(self, gradient: Tensor) -> Tensor:
        """Compute what each row of a gradient (rows, emb_dim) gets from its token's groups."""
        # Sum the gradients of each group's tokens, and then the weighted sums of each token's
        # groups.
        group_sums = F.embedding_bag(self.members, gradient, self.firsts, mode="sum")
        shared = F.embedding_bag(self.groups, group_sums.mul_(self.weights), mode="sum")
        padding_rows = len(gradient) - len(shared)  # which are no tokens, and get nothing
        return F.pad(shared, (0, 0, 0, padding_rows)) if padding_rows else shared


class RelatedTokens(Callback):
    """For `model.related_tokens`. The gradient is logged and clipped before it is shared."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Group the tokens, and have their gradients shared just before each update."""
        self._tables: list[tuple[Tensor, Relatives]] = []
        tokenizer = _tokenizer_to_relate(pl_module)
        if tokenizer is None:
            return
        gpt = pl_module.network
        texts = tokenizer.token_texts[: gpt.shape.vocab_size]
        beginnings = [_keys(text, [text[:n] for n in SHARED_LETTERS]) for text in texts]
        endings = [_keys(text, [text[-n:] for n in SHARED_LETTERS]) for text in texts]
        for layer, spellings in ((gpt.head, beginnings), (gpt.token_embedding, endings)):
            weight = getattr(layer, "weight", None)  # a head of the user's own may have none
            if weight is not None:
                self._tables.append((weight, Relatives(spellings, weight.device)))
        before_update(trainer.optimizers[0], self._share_gradients)

    def _share_gradients(self) -> None:
        """Add the relatives' share to each table's gradient. Under FSDP that needs all its rows."""
        for weight, relatives in self._tables:
            if weight.grad is not None:
                shared = shard_like(weight, relatives.share(full_tensor(weight.grad)))
                local_shard(weight.grad).add_(local_shard(shared))


def _keys(text: str, affixes: list[str]) -> list[str]:
    """List what makes a token's groups: its affixes, and its word without case or spaces.

    `affixes` are the token's first or last one, two and three letters.
    """
    return [*affixes, text.strip().lower()]


def _tokenizer_to_relate(module: Any) -> Tokenizer | None:
    """Return the module's tokenizer if its tokens are to share gradients, and else None.

    If that cannot be done, `related_tokens: true` is refused, and `auto` does without.
    """
    if not (is_gpt_module(module) and may_relate_tokens(module.hparams)):
        return None
    is_demanded = module.hparams["related_tokens"] is True
    gpt = module.network
    tokenizer, _ = tokenizer_of(module)
    if not (tokenizer and isinstance(gpt, GPT) and gpt.token_embedding.weight.requires_grad):
        if is_demanded:
            raise UserError(
                "model.related_tokens needs a tokenizer, and a GPT whose embedding trains. "
                "Leave it out."
            )
        return None
    is_measured = tokenizer.vocab_size in MEASURED_VOCABULARIES and not gpt.shape.tie_weights
    return tokenizer if is_demanded or is_measured else None
