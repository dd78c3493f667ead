"""The trial that lets a module take the fused loss.

The fused loss gets the cross-entropy from the features and the head, without holding all the
logits. The module's loss has a branch that takes it, and plain lines that compute the logits first.
The user may edit the plain lines, and the fused branch would then ignore the edit.

So each such function runs on one batch in both ways. The two must make the same calls to torch and
give the same numbers, or the run takes the plain lines.
"""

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
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import miniature
from steadygpt.support.devices import CPU
from steadygpt.training.devices.fused_loss import Loss
from steadygpt.training.resume.seeding import keeping_random_state, reseed

TRIED_POSITIONS = 32
FEATURE_WIDTH = 8
# The size of the features in each of the batch's two rows. Some edits, like a cap, show only on
# large logits, and some only on small ones.
FEATURE_SCALES = (0.3, 5.0)
TOLERANCE = 2e-5  # for rounding, relative to the norm of a loss or a gradient
SEED_PLACE = -6  # mixed into the run's seed. It is negative, to differ from every step's number


def agrees_with_plain_lines(module: Any, loss: Loss) -> bool:
    """Tell whether the method `loss` computes the same with `fuses_loss` on and off.

    The user may have edited only the unfused branch, which computes all the logits. The two are
    compared on the CPU, with a stand-in for the network.
    """
    with keeping_random_state(CPU), torch.inference_mode(False), torch.enable_grad():
        try:
            reseed(CPU, SEED_PLACE)  # so that the trial draws the same batch each time
            gpt = module.network
            # For a `transformers` model, only the code of `loss` needs checking here, and a tiny
            # GPT is enough for that.
            if not isinstance(gpt, GPT):
                gpt = miniature(Architecture(vocab_size=32, context_length=TRIED_POSITIONS))
            batch = _trial_batch(gpt.shape.vocab_size)
            network = _stand_in(gpt)
            return _has_same_calls(loss, network, batch) and _has_same_numbers(loss, network, batch)
        except Exception:
            # An edited `loss` may use something that the stand-in lacks. False is the safe answer,
            # since the run then takes the plain lines.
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
    """A context that lists each call to torch made inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Note the call and its arguments, with each tensor as its shape, and then make it."""
        arguments = apply_to_collection((args, kwargs or {}), Tensor, Tensor.size)
        self.calls.append((func, arguments))
        return func(*args, **(kwargs or {}))


def _has_same_calls(loss: Loss, network: Any, batch: Any) -> bool:
    """Tell whether the plain and the fused branch of `loss` make the same calls to torch.

    For the comparison, `_SpelledOut` replaces the fused kernel by an ordinary cross-entropy. This
    finds an edit that the trial batch's numbers would not show, like an `ignore_index`.
    """
    with _CallRecorder() as plain:
        loss(_BareModule(network, fuses_loss=False), batch)
    with _CallRecorder() as fused:
        loss(_BareModule(_SpelledOut(network), fuses_loss=True), batch)
    return plain.calls == fused.calls


def _has_same_numbers(loss: Loss, network: Any, batch: Any) -> bool:
    """Tell whether both branches give the same loss and gradients, up to rounding.

    This finds an edit of the network's head.
    """

    def loss_and_gradients(fuses_loss: bool) -> list[Tensor]:
        value = loss(_BareModule(network, fuses_loss), batch)
        gradients = torch.autograd.grad(value, [network.fixed_features, network.head.weight])
        return [value, *gradients]

    plain_results = loss_and_gradients(fuses_loss=False)
    fused_results = loss_and_gradients(fuses_loss=True)
    pairs = zip(plain_results, fused_results, strict=True)
    return all((plain - fused).norm() <= TOLERANCE * plain.norm() for plain, fused in pairs)


def _trial_batch(vocab_size: int) -> tuple[Tensor, Tensor]:
    """Draw random inputs and targets, each (2, time). In each row, one target is not scored."""
    rows = len(FEATURE_SCALES)
    inputs, targets = torch.randint(vocab_size, (2, rows, TRIED_POSITIONS))
    targets[:, 1] = PADDING
    return inputs, targets


def _stand_in(network: GPT) -> Any:
    """Copy the network's structure, with fixed features and a narrow head in place of its own.

    So no block runs, and the trial also works on a network that is built as shapes alone.
    """
    # `deepcopy` takes what its memo holds as copied already, so no weight is duplicated.
    memo = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    stand_in: Any = deepcopy(network, memo)

    # `features` normally runs the blocks. Here it returns a row of small and a row of large values.
    rows = len(FEATURE_SCALES)
    scales = torch.tensor(FEATURE_SCALES).view(rows, 1, 1)
    features = scales * torch.randn(rows, TRIED_POSITIONS, FEATURE_WIDTH)
    stand_in.fixed_features = nn.Parameter(features)
    stand_in.features = lambda *args: stand_in.fixed_features

    head_weight = torch.randn(network.shape.vocab_size, FEATURE_WIDTH)
    stand_in.head.weight = nn.Parameter(head_weight)
    stand_in.head.estimated_loss = None  # a sampled softmax would never equal the plain loss
    return stand_in
