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

    A GPT gains if its vocabulary is large. A head with a sampled softmax (`estimated_loss`) acts
    only through it. So does any loss of the experts, in a model that transformers runs.
    """
    if isinstance(module.network, FamilyNetwork):
        return True
    if not isinstance(module.network, GPT):
        return False
    is_large = module.network.shape.vocab_size > LARGEST_PLAIN_VOCABULARY
    return is_large or bool(getattr(module.network.head, "estimated_loss", None))


def may_fuse_loss(module: Any, *losses: Loss) -> bool:
    """Tell whether the fused loss is worth taking, and gives what the plain `losses` do.

    `losses` are the module's methods that have both a fused branch and plain lines.
    """
    if not is_worth_fusing(module):
        return False
    from steadygpt.training.devices.fused_trial import agrees_with_plain_lines

    # The fused loss goes around the `forward` of both the module and the network.
    network = module.network
    has_plain_forwards = tokens_to_logits(module) is network and splits_at_head(network)
    if has_plain_forwards and all(agrees_with_plain_lines(module, loss) for loss in losses):
        return True
    log.info("The loss or the logits have been changed, so each batch holds all its logits.")
    return False
