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
from steadygpt.training.distributed import full_tensor, local_shard
from steadygpt.training.distributed.cutting import shard_like
from steadygpt.training.optimizers.hooks import before_update
from steadygpt.training.overrides import is_gpt_module
from steadygpt.training.text.on_disk import tokenizer_of

SHARED_LETTERS = (1, 2, 3)  # each length of a beginning, or of an end, makes a kind of group
STRENGTH = 0.5  # of what a token gets from its groups, against its own gradient
SIZE_EXPONENT = 0.25  # a group's summed gradient is divided by its size to this power
MEASURED_VOCABULARIES = range(512, 16_385)  # where `auto` is known to help


class Relatives:
    """Groups of tokens that are spelled alike. Each token is in one group of each kind."""

    def __init__(self, token_keys: Sequence[Sequence[Hashable]], device: torch.device) -> None:
        """Number the groups, and index them for `share`.

        `token_keys` has one key for each token and kind of group. One kind is the first letter,
        and another is the first two letters: "cat" and "car" are both in the groups "c" and "ca".
        """
        id_by_group: dict[Hashable, int] = {}  # a group is a pair of a kind and a key
        ids_by_token = []
        for keys in token_keys:
            # `enumerate` pairs each key with its kind. A group that is new gets the next id.
            group_ids = [id_by_group.setdefault(pair, len(id_by_group)) for pair in enumerate(keys)]
            ids_by_token.append(group_ids)
        self.group_ids = torch.tensor(ids_by_token, device=device)  # (tokens, kinds)

        # `embedding_bag` needs one list of all groups' tokens, and each group's offset in it.
        kinds = self.group_ids.size(1)
        flat_group_ids = self.group_ids.flatten()  # entry i belongs to token i // kinds
        group_sizes = flat_group_ids.bincount()
        self.tokens_by_group = flat_group_ids.argsort(stable=True) // kinds
        self.group_offsets = group_sizes.cumsum(0) - group_sizes

        # Each of a token's `kinds` groups gets an equal part of STRENGTH. A large group sums many
        # gradients, so its weight is lowered.
        damping = group_sizes.unsqueeze(1) ** SIZE_EXPONENT
        self.group_weights = STRENGTH / kinds / damping  # (groups, 1)

    def share(self, gradient: Tensor) -> Tensor:
        """Return what to add to each token's gradient: a weighted sum of its groups' gradients.

        `gradient` is that of the embedding or the head, (rows, emb_dim), and so is the result.
        """
        # For each group, sum the gradients of its tokens: (groups, emb_dim).
        group_sums = F.embedding_bag(self.tokens_by_group, gradient, self.group_offsets, mode="sum")
        group_sums.mul_(self.group_weights)
        # For each token, add up the sums of its groups: (tokens, emb_dim).
        shared = F.embedding_bag(self.group_ids, group_sums, mode="sum")
        # The matrix may have more rows than there are tokens. Those rows get zeros.
        padding_rows = len(gradient) - len(shared)
        return F.pad(shared, (0, 0, 0, padding_rows)) if padding_rows else shared


class RelatedTokens(Callback):
    """Shares gradients among tokens that are spelled alike, after logging and clipping."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Group the tokens, and have their gradients shared just before each update."""
        self._weights_and_relatives: list[tuple[Tensor, Relatives]] = []
        tokenizer = _tokenizer_to_relate(pl_module)
        if tokenizer is None:  # sharing is off for this run
            return
        gpt = pl_module.network
        texts = tokenizer.token_texts[: gpt.shape.vocab_size]
        # The head predicts what comes next, so it groups tokens by their first letters. The
        # embedding reads what came before, so it groups them by their last letters.
        beginnings = [_group_keys(text, [text[:n] for n in SHARED_LETTERS]) for text in texts]
        endings = [_group_keys(text, [text[-n:] for n in SHARED_LETTERS]) for text in texts]
        for layer, token_keys in ((gpt.head, beginnings), (gpt.token_embedding, endings)):
            weight = getattr(layer, "weight", None)  # a head of the user's own may have none
            if weight is not None:
                self._weights_and_relatives.append((weight, Relatives(token_keys, weight.device)))
        before_update(trainer.optimizers[0], self._share_gradients)

    def _share_gradients(self) -> None:
        """Add to each token's gradient, in the head and the embedding, a share of related ones."""
        for weight, relatives in self._weights_and_relatives:
            if weight.grad is not None:
                # Under FSDP, related tokens lie in other shards. So gather the whole gradient, and
                # shard the result again. Without FSDP, those calls change nothing.
                whole_gradient = full_tensor(weight.grad)
                shared = shard_like(weight, relatives.share(whole_gradient))
                local_shard(weight.grad).add_(local_shard(shared))


def _group_keys(text: str, affixes: list[str]) -> list[str]:
    """List a token's keys. Tokens that have a key in common share their gradients.

    The keys are the `affixes` and the bare word. For "Cats" in the head: "C", "Ca", "Cat", "cats".
    """
    return [*affixes, text.strip().lower()]


def _tokenizer_to_relate(module: Any) -> Tokenizer | None:
    """Return the module's tokenizer if its tokens are to share gradients, and else None.

    Sharing needs a tokenizer and a GPT with a trainable embedding. Without them, `related_tokens:
    true` raises and `auto` gives None. `auto` also gives None unless sharing is known to help.
    """
    # `may_relate_tokens` is true for `related_tokens: true`, and for `auto` under Muon.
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
    is_known_to_help = tokenizer.vocab_size in MEASURED_VOCABULARIES and not gpt.shape.tie_weights
    return tokenizer if is_demanded or is_known_to_help else None
