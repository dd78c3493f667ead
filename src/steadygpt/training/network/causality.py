"""Refusing a network that looks ahead: it reads what it is to predict, so its loss is false."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook

from steadygpt.errors import SteadyError, UserError, agreed
from steadygpt.model.probe import forward_of
from steadygpt.training import distributed
from steadygpt.training.devices.fast_trial import describe_failure
from steadygpt.training.resume.seeding import keeping_random_state, reseed

FAINT = 1e-3  # a weight that is smaller throughout would hide a leak behind it

Precision = Callable[[], AbstractContextManager[Any]]


def require_causal(
    module: nn.Module,
    vocab_size: int,
    length: int,
    precision: Precision,
) -> str | None:
    """Change the end of a sequence, and refuse the module if an earlier logit changes with it.

    It leaves no trace. Returns the reason if the check could not be made in one of the two modes.
    """
    device = next(module.parameters()).device
    not_made = None
    with keeping_random_state(device), _awakened(module):
        for training in (False, True):
            leak = None
            try:
                leak = _leak_in_either_precision(module, vocab_size, length, training, precision)
            except SteadyError:
                raise
            except Exception as error:  # if the network is at fault, its first step will say so
                not_made = describe_failure(error)
            leaks = [each for each in distributed.gather(leak) if each]
            if leaks:
                raise agreed(_not_causal(leaks[0], training))
    return not_made


def _not_causal(leak: str, training: bool) -> UserError:
    when = " in training mode" if training else ""
    return UserError(
        f"The network is not causal{when}: {leak}. It can read what it is to predict, so its loss "
        "would be false. Mask its attention, pad its convolutions on the left alone, and run its "
        "recurrence forward only.\n"
        "If its task is not to predict the next token, set may_look_ahead = True in its class."
    )


def _leak_in_either_precision(
    module: nn.Module, vocab_size: int, length: int, training: bool, precision: Precision
) -> str | None:
    try:  # without autocast, whose rounding would hide a faint leak
        return _leak(_Tried(module, vocab_size, training, nullcontext), length)
    except RuntimeError:  # some kernels take nothing but 16 bits
        return _leak(_Tried(module, vocab_size, training, precision), length)


class _Tried(nn.Module):
    """The module in one mode, with the same draws in each pass. Refuses the wrong shape."""

    def __init__(
        self,
        module: nn.Module,
        vocab_size: int,
        in_training: bool,
        precision: Precision,
    ) -> None:
        super().__init__()
        self.module, self.vocab_size = module, vocab_size
        self.in_training, self.precision = in_training, precision
        self.rounding = 1e-4  # relative, by the coarsest type that any layer has given

    def _note_type(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            self.rounding = max(self.rounding, 4 * torch.finfo(output.dtype).eps)

    def forward(self, tokens: Tensor) -> Tensor:
        for layer in self.module.modules():
            # A batch's statistics tell next to nothing of one token, but here it is one sequence.
            layer.training = self.in_training and not isinstance(layer, _BatchNorm)
        reseed(tokens.device, -1)
        with torch.no_grad(), self.precision(), register_module_forward_hook(self._note_type):
            logits = self.module(tokens)
        found = tuple(logits.shape) if isinstance(logits, Tensor) else None
        # More columns than tokens are padding.
        if found and found[:-1] == tokens.shape and found[-1] >= self.vocab_size:
            return logits[0].float().nan_to_num(0.0, 0.0, 0.0)  # a barred token may have -inf
        if self.in_training:  # it may give more to its own training_step, like an auxiliary loss
            return tokens.new_zeros(tokens.size(1), 1, dtype=torch.float32)
        gave = f"a tensor of shape {found}" if found else f"a {type(logits).__name__}"
        raise UserError(
            f"model.network turned tokens of shape {tuple(tokens.shape)} into {gave}. Make it "
            f"return logits (batch, time, vocabulary), here {(*tokens.shape, self.vocab_size)}."
        )


def _leak(tried: _Tried, length: int) -> str | None:
    """Every process makes the same passes, as FSDP needs."""
    forward, vocab_size, found = forward_of(tried), tried.vocab_size, None
    draws = torch.Generator().manual_seed(0)
    tokens, shifts = torch.randint(vocab_size, (2, 1, length), generator=draws, device="cpu")
    others = (tokens + shifts.clamp(min=1)) % vocab_size
    first = forward(tokens)  # (time, vocabulary)
    noise = float((forward(tokens) - first).abs().max())  # of kernels that do not repeat their bits
    size = float(first.abs().max().clamp(max=100))  # a larger logit only bars a token
    # Early, where one token counts the most, on and off the edge of a chunk, and late.
    for cut in sorted({1, 2, length // 2, length // 2 + 1, length - 1} - {0}):
        second = forward(torch.cat([tokens[:, :cut], others[:, cut:]], dim=1))
        allowed = 4 * noise + tried.rounding * first[:cut].abs().clamp(min=size)
        if ((second - first)[:cut].abs() > allowed).any():
            found = found or f"the tokens from position {cut} on change an earlier logit"
    return found


@contextmanager
def _awakened(module: nn.Module) -> Iterator[None]:
    """Weights that start at or near zero get values for a while, as training would give them."""
    trained = (weight.detach() for weight in module.parameters() if weight.requires_grad)
    shards = map(distributed.local_shard, trained)
    faint = [(each, each.clone()) for each in shards if each.numel() and each.abs().max() < FAINT]
    draws = torch.Generator().manual_seed(0)
    try:
        for weight, _ in faint:
            size = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.3
            weight.copy_(size * torch.randn(weight.shape, generator=draws, device="cpu"))
        yield
    finally:
        for weight, before in faint:
            weight.copy_(before)
