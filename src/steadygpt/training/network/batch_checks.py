"""Refusing a first batch of the user's own loader that cannot teach the model the next token."""

from collections.abc import Mapping
from copy import copy
from inspect import signature
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from steadygpt.errors import UserError, agreed
from steadygpt.training import distributed, loop
from steadygpt.training.resume.seeding import keeping_random_state
from steadygpt.training.scores.metrics import keeping_metrics

CONFIDENT_LOGIT = 5.0  # in made-up logits, that of the predicted token. All others are 0


def require_known_tokens(batch: list[Tensor], vocab_size: int) -> None:
    """Refuse a batch with a token id that the embedding has no row for."""
    largest = max(int(ids.max()) for ids in batch)  # of the inputs and the targets
    if largest >= vocab_size:
        raise UserError(
            f"The first batch holds the token {largest}, and the vocabulary has {vocab_size}. "
            "Raise vocab_size."
        )


def require_shifted_targets(module: Any, batch: Any) -> None:
    """Refuse targets that equal the inputs, unless the module's own step shifts them."""
    if getattr(module.network, "may_look_ahead", False):  # its task is not the next token
        return
    repeats_inputs = _repeats_inputs(batch)
    if not distributed.in_any(repeats_inputs):  # all processes must run the steps below, or none
        return
    # Find out whether `training_step` shifts the targets, by giving it two made-up predictions.
    # Without a shift, predicting the input token itself gets the lower loss.
    try:
        loss_of_copying = _loss_if_predicting(module, batch, ahead=0)
        loss_of_next_token = _loss_if_predicting(module, batch, ahead=1)
        rewards_copying = loss_of_copying < loss_of_next_token
    except Exception:  # a user's step may not run on made-up logits, and then nothing is proved
        rewards_copying = False
    if distributed.in_any(repeats_inputs and rewards_copying):
        raise agreed(  # marks an error that every process raises, so that not all of them print it
            UserError(
                "The first batch's targets equal its inputs, so the model would learn to copy the "
                "token that it is given, and its loss would be false. transformers shifts the "
                "labels inside its models, and here the loader does: return (tokens[:, :-1], "
                "labels[:, 1:])."
            )
        )


def _repeats_inputs(batch: Any) -> bool:
    """Tell whether a batch seems to have targets that equal its inputs.

    The user's batch may be any tuple or dict, so each pair of its integer tensors is compared.
    Negative targets are not scored, and do not count.
    """
    if not isinstance(batch, Mapping | list | tuple):
        return False
    parts = batch.values() if isinstance(batch, Mapping) else batch
    ids = [part for part in parts if isinstance(part, Tensor) and not part.is_floating_point()]
    # Either tensor of a pair may be the targets, so both orders are tried.
    for inputs, targets in permutations(ids, 2):
        is_scored = targets >= 0
        is_comparable = inputs.shape == targets.shape and is_scored.any()
        if is_comparable and torch.equal(inputs[is_scored], targets[is_scored]):
            return True
    return False


def _loss_if_predicting(module: Any, batch: Any, ahead: int) -> float:
    """Run `training_step` with made-up logits in place of the network's, and return the loss.

    With `ahead` 0 the logits predict each position's own input token, and with 1 the next token.
    The random state, the metrics and the logs stay as they were.
    """

    def replace_logits(network: Any, arguments: Any, logits: Tensor) -> Tensor:
        # A forward hook's result replaces the network's output. `arguments` is the network's input.
        tokens = arguments[0].long()
        predicted = tokens.roll(-ahead, dims=-1).unsqueeze(-1)  # (batch, time, 1)
        # All logits are 0, except for a high one at the predicted token.
        return torch.zeros_like(logits).scatter(-1, predicted, CONFIDENT_LOGIT)

    fuses_loss = module.fuses_loss
    module.fuses_loss = False  # the fused loss never calls `forward`, so the hook would not run
    try:
        with (
            module.network.register_forward_hook(replace_logits),
            torch.no_grad(),
            keeping_random_state(module.device),
            keeping_metrics(module),
            loop.without_logging(module),
        ):
            outputs = call_training_step(module, copy(batch))  # a step may pop from a dict
    finally:
        module.fuses_loss = fuses_loss
    return float(outputs["loss"] if isinstance(outputs, Mapping) else outputs)


def call_training_step(module: Any, batch: Any) -> Any:
    """Call `training_step` as Lightning does, with a `batch_idx` only if it takes one."""
    takes_index = len(signature(module.training_step).parameters) > 1
    return module.training_step(batch, 0) if takes_index else module.training_step(batch)
