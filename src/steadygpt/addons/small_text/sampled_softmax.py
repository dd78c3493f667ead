"""The sampled softmax: in training, the head scores only some of the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from steadygpt.errors import UserError
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels.head_loss import head_loss

SAMPLED_VOCAB_MULTIPLE = 128  # the sampled head's rows are padded to a multiple


def sampled_loss(features: Tensor, weight: Tensor, targets: Tensor, share: float) -> Tensor:
    """Estimate `head_loss` from the batch's targets and a random share of the other tokens.

    Each sampled token stands for 1 / share tokens, so the softmax's denominator is right on
    average. `features` are (n, dim), the head's `weight` is (vocab, dim), and `targets` are (n,),
    with a negative one not scored.
    """
    # Draw the tokens to keep. Every target is kept.
    is_scored = targets >= 0
    chances = torch.full((len(weight),), share, device=weight.device)  # (vocab,)
    chances[targets[is_scored]] = 1
    is_kept = torch.rand_like(chances) < chances
    kept_tokens = is_kept.nonzero().squeeze(1)

    # Turn each target from an id in the vocabulary into an index among the kept tokens. A negative
    # target stays as it is, and is clamped only to make the look-up valid.
    kept_index_by_id = is_kept.cumsum(0) - 1  # (vocab,)
    target_indices = torch.where(is_scored, kept_index_by_id[targets.clamp(min=0)], targets)

    # Each kept token's logit gets log(1 / chance) added, for the tokens that it stands for.
    corrections = -chances[kept_tokens].log().to(weight)  # (kept,)
    head = weight.index_select(0, kept_tokens)  # (kept, dim)

    # A CPU builds a kernel for each new shape, so the head is padded to few sizes.
    return head_loss(
        features, head, target_indices, vocab_multiple=SAMPLED_VOCAB_MULTIPLE, bias=corrections
    )


@dataclass
class SampledSoftmax:
    """A head's `estimated_loss`, which the head calls in training in place of the exact loss.

    A loss of the user's own may never call it. `was_called` lets the run warn of that.
    """

    share: float
    was_called: bool = False

    def __call__(self, features: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        self.was_called = True
        return sampled_loss(features, weight, targets, self.share)


def sample_softmax_of(network: GPT | FamilyNetwork, share: float) -> None:
    """Have a GPT's head estimate its loss in training. Any other network is refused."""
    if not isinstance(network, GPT):
        raise UserError(
            f"model.sampled_softmax needs the GPT's head, and this is a {network.shape.name} "
            "model. Leave it out."
        )
    network.head.estimated_loss = SampledSoftmax(share)
