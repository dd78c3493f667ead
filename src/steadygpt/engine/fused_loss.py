"""The trial that lets a module take the fused loss, which never holds all the logits.

Each function that has a fused branch runs on one batch, by that branch and by its plain lines. An
edit to those lines or to `forward` makes the two differ, and the run then takes the plain ones.
"""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from steadygpt.data.windows import PADDING
from steadygpt.engine.loop import trainer_of
from steadygpt.engine.overrides import tokens_to_logits
from steadygpt.engine.seeding import CPU, keeping_random_state, reseed
from steadygpt.engine.text import text_of
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import is_head_of_features

# Up to this many tokens, the logits are no larger than a block's own activations.
LARGEST_PLAIN_VOCABULARY = 1024
TRIED_POSITIONS = 32
FEATURE_WIDTH = 8
# Of the two rows' features. Some edits show only on large logits, like a cap, and some on small.
FEATURE_SCALES = (0.3, 5.0)
ROUNDING = 2e-5  # relative to the norm of a loss or a gradient

Loss = Callable[[Any, Any], Tensor]  # a method of the module, which takes a batch

log = logging.getLogger(__name__)


def is_worth_fusing(module: Any) -> bool:
    """Tell whether it is a GPT with a large vocabulary, or with the fused sampled softmax."""
    if not isinstance(module.network, GPT):
        return False
    is_large = module.network.shape.vocab_size > LARGEST_PLAIN_VOCABULARY
    return is_large or bool(module.hparams["sampled_softmax"])


def may_fuse_loss(module: Any, *losses: Loss) -> bool:
    """Tell whether the fused loss is worth taking, and gives what the plain `losses` do."""
    if not is_worth_fusing(module):
        return False
    network = module.network
    is_unchanged = tokens_to_logits(module) is network and is_head_of_features(network)
    if is_unchanged and all(_agrees_with_plain_lines(module, loss) for loss in losses):
        return True
    log.info("The loss or the logits have been changed, so each batch holds all its logits.")
    return False


@dataclass
class _BareModule:
    """All that a loss may read of its module in the trial.

    Anything else, like the step or a buffer, could change the plain loss after the trial.
    """

    network: Any
    fuses_loss: bool

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.network(tokens)


def _agrees_with_plain_lines(module: Any, loss: Loss) -> bool:
    """Compare the two ways' values and gradients, on the CPU and on a stand-in for the network."""
    outcomes = []
    with keeping_random_state(CPU), torch.inference_mode(False), torch.enable_grad():
        try:
            reseed(CPU, -6)
            batch = _trial_batch(module)
            network = _stand_in(module.network)
            for fuses_loss in (False, True):
                value = loss(_BareModule(network, fuses_loss), batch)
                gradients = torch.autograd.grad(
                    value, [network.fixed_features, network.head.weight]
                )
                outcomes.append([value, *gradients])
        except Exception:  # an edit needs more than the trial has, and the plain lines are right
            return False
    pairs = zip(*outcomes, strict=True)
    return all((plain - fused).norm() <= ROUNDING * plain.norm() for plain, fused in pairs)


def _trial_batch(module: Any) -> tuple[Tensor, Tensor]:
    """Draw two rows of tokens, with the targets that an edit is likely to single out."""
    vocab_size = module.network.shape.vocab_size
    inputs, targets = torch.randint(vocab_size, (2, 2, TRIED_POSITIONS))
    trainer = trainer_of(module)
    text = text_of(trainer) if trainer else None
    end_of_text = text.corpus.tokenizer.end_of_text if text and text.has_corpus else 0
    targets[:, 1:5] = torch.tensor([PADDING, 0, end_of_text, vocab_size - 1])
    return inputs, targets


def _stand_in(network: GPT) -> Any:
    """Copy the network's structure, with fixed features and a narrow head in place of its own.

    So no block runs, and the trial also works on a network that is built as shapes alone.
    """
    shared = {id(each): each for each in chain(network.parameters(), network.buffers())}
    stand_in: Any = deepcopy(network, shared)
    scales = torch.tensor(FEATURE_SCALES).view(2, 1, 1)
    features = scales * torch.randn(2, TRIED_POSITIONS, FEATURE_WIDTH)
    stand_in.fixed_features = nn.Parameter(features)
    stand_in.features = lambda *args: stand_in.fixed_features
    head = torch.randn(network.shape.vocab_size, FEATURE_WIDTH)
    stand_in.head.weight = nn.Parameter(head)
    stand_in.head.sampled_share = None
    return stand_in
