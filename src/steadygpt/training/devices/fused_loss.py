"""The trial that lets a module take the fused loss, which never holds all the logits.

Each function that has a fused branch runs on one batch, by that branch and by its plain lines. The
two must make the same calls to torch and give the same numbers, or the run takes the plain lines.
"""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steadygpt.data.tokens.windows import PADDING
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import is_head_of_features
from steadygpt.training.overrides import tokens_to_logits
from steadygpt.training.resume.seeding import CPU, keeping_random_state, reseed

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
    """Tell whether it is a GPT with a large vocabulary, or whose head estimates its loss."""
    if not isinstance(module.network, GPT):
        return False
    is_large = module.network.shape.vocab_size > LARGEST_PLAIN_VOCABULARY
    return is_large or bool(getattr(module.network.head, "estimated_loss", None))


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


@dataclass
class _SpelledOut:
    """A network whose `loss` makes the plain calls that the fused loss stands for."""

    network: Any

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = self.network(tokens).float()
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


class _CallRecorder(TorchFunctionMode):
    """Notes each call to torch with its arguments, and a tensor among them by its shape."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = apply_to_collection((args, kwargs or {}), Tensor, Tensor.size)
        self.calls.append((func, arguments))
        return func(*args, **(kwargs or {}))


def _agrees_with_plain_lines(module: Any, loss: Loss) -> bool:
    """Compare the two ways on the CPU, with a stand-in for the network."""
    with keeping_random_state(CPU), torch.inference_mode(False), torch.enable_grad():
        try:
            reseed(CPU, -6)
            batch = _trial_batch(module.network.shape.vocab_size)
            network = _stand_in(module.network)
            return _has_same_calls(loss, network, batch) and _has_same_numbers(loss, network, batch)
        except Exception:  # an edit needs more than the trial has, and the plain lines are right
            return False


def _has_same_calls(loss: Loss, network: Any, batch: Any) -> bool:
    """This finds an edit that acts only on other batches, like an ignored token or a high cap."""
    with _CallRecorder() as plain:
        loss(_BareModule(network, fuses_loss=False), batch)
    with _CallRecorder() as fused:
        loss(_BareModule(_SpelledOut(network), fuses_loss=True), batch)
    return plain.calls == fused.calls


def _has_same_numbers(loss: Loss, network: Any, batch: Any) -> bool:
    """Compare the values and the gradients, which finds an edit of the network's head."""
    outcomes = []
    for fuses_loss in (False, True):
        value = loss(_BareModule(network, fuses_loss), batch)
        gradients = torch.autograd.grad(value, [network.fixed_features, network.head.weight])
        outcomes.append([value, *gradients])
    pairs = zip(*outcomes, strict=True)
    return all((plain - fused).norm() <= ROUNDING * plain.norm() for plain, fused in pairs)


def _trial_batch(vocab_size: int) -> tuple[Tensor, Tensor]:
    """Draw two rows of tokens, each with a target that is not scored."""
    inputs, targets = torch.randint(vocab_size, (2, 2, TRIED_POSITIONS))
    targets[:, 1] = PADDING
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
    stand_in.head.estimated_loss = None
    return stand_in
