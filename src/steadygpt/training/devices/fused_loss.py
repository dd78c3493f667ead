"""Whether a module takes the fused loss, which never holds all the logits.

It goes from the network's features straight to the cross-entropy. The plain loss computes the
logits first, and the user may have edited that.
"""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import splits_at_head
from steadygpt.training.overrides import tokens_to_logits

# Up to this many tokens, the logits are no larger than a block's own activations.
LARGEST_PLAIN_VOCABULARY = 1024

Loss = Callable[[Any, Any], Tensor]  # a method of the module, which takes a batch

log = logging.getLogger(__name__)


def is_worth_fusing(module: Any) -> bool:
    """Tell whether the network gains from the fused loss, or needs it.

    The fused loss saves the memory of the logits, which matters with a large vocabulary.
    """
    if isinstance(module.network, FamilyNetwork):  # a model that transformers runs
        return True  # only the fused loss adds a mixture of experts' auxiliary loss
    if not isinstance(module.network, GPT):
        return False
    has_large_vocabulary = module.network.shape.vocab_size > LARGEST_PLAIN_VOCABULARY
    # Only the fused loss calls a head's sampled softmax.
    has_sampled_softmax = bool(getattr(module.network.head, "estimated_loss", None))
    return has_large_vocabulary or has_sampled_softmax


def may_fuse_loss(module: Any, *losses: Loss) -> bool:
    """Tell whether the fused loss is worth taking, and would ignore no edit of the user's.

    `losses` are the module's methods that branch on `fuses_loss`. Both branches must agree.
    """
    if not is_worth_fusing(module):
        return False
    from steadygpt.training.devices.fused_trial import agrees_with_plain_lines

    # The fused loss calls neither the module's `forward` nor the network's, so it would miss an
    # edit of either. So the module's must only call the network, and the network's must only be
    # `head(features(tokens))`.
    network = module.network
    has_plain_forwards = tokens_to_logits(module) is network and splits_at_head(network)
    if has_plain_forwards and all(agrees_with_plain_lines(module, loss) for loss in losses):
        return True
    log.info("The loss or the logits have been changed, so each batch holds all its logits.")
    return False
