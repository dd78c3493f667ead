"""Refusing a network that looks ahead: it reads what it is to predict, so its loss is false."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook

from steadygpt.errors import SteadyError, UserError, agreed, describe_failure
from steadygpt.model.probe import LARGEST_LOGIT, finite_logits, forward_of
from steadygpt.training import distributed
from steadygpt.training.resume.seeding import keeping_random_state, reseed

FAINT = 1e-3  # a weight that is smaller throughout would hide a leak behind it
VECTOR_STD = 0.3  # of the random values that replace a faint bias or scale
SAFETY_FACTOR = 4  # a logit must move by this many times its expected error to count as a leak
SEED_PLACE = -1  # no step has this number, so the check's draws are its own

Precision = Callable[[], AbstractContextManager[Any]]  # gives a context like autocast


def require_causal(
    module: nn.Module,
    vocab_size: int,
    length: int,
    precision: Precision,
) -> str | None:
    """Change the end of a sequence, and refuse the module if an earlier logit changes with it.

    The module is tried in evaluation and in training mode, and is left as it was. Returns the
    reason if the check could not be made in one of the modes, and else None. `precision` gives the
    run's autocast context.
    """
    device = next(module.parameters()).device
    reason_not_made = None
    with keeping_random_state(device), _without_faint_weights(module):
        for training in (False, True):
            leak = None  # or a description of how a later token changes an earlier logit
            try:
                leak = _leak_in_either_precision(module, vocab_size, length, training, precision)
            except SteadyError:
                raise
            except Exception as error:  # if the network is at fault, its first step will say so
                reason_not_made = describe_failure(error)
            # A leak in any process is refused in all of them, so that none waits for the others.
            for leak_in_process in distributed.gather(leak):
                if leak_in_process:
                    raise agreed(_not_causal(leak_in_process, training))
    return reason_not_made


def _not_causal(leak: str, training: bool) -> UserError:
    """Make the refusal of a network that looks ahead."""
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
    """Describe how a later token changes an earlier logit (a leak), or return None if none does.

    Full precision is tried first, and the run's autocast context, `precision`, if that fails.
    """
    try:  # without autocast, whose rounding would hide a faint leak
        return _find_leak(_RepeatablePass(module, vocab_size, training, nullcontext), length)
    except RuntimeError:  # some kernels take nothing but 16 bits
        return _find_leak(_RepeatablePass(module, vocab_size, training, precision), length)


class _RepeatablePass(nn.Module):
    """The module held in one mode, with the same random draws in each forward pass.

    So dropout is the same in two passes, and their logits can be compared.
    """

    def __init__(
        self,
        module: nn.Module,
        vocab_size: int,
        in_training: bool,
        precision: Precision,
    ) -> None:
        super().__init__()
        self.module = module
        self.vocab_size = vocab_size
        self.in_training = in_training
        self.precision = precision
        self.rounding = 1e-4  # the relative error to expect in the logits

    def _widen_rounding(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        """Raise `self.rounding` if a layer computes in a coarse type, like bf16.

        This is a forward hook on every layer. It keeps rounding from being taken for look-ahead.
        """
        if isinstance(output, Tensor) and output.is_floating_point():
            layer_rounding = SAFETY_FACTOR * torch.finfo(output.dtype).eps
            self.rounding = max(self.rounding, layer_rounding)

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn tokens (1, time) into logits (time, vocabulary). Refuse output of another shape."""
        for layer in self.module.modules():
            # BatchNorm stays in evaluation mode. In training mode it would average over this one
            # sequence, and so seem to look ahead. In a real batch, one token barely moves the mean.
            layer.training = self.in_training and not isinstance(layer, _BatchNorm)
        reseed(tokens.device, SEED_PLACE)  # the same seed in every pass
        with torch.no_grad(), self.precision(), register_module_forward_hook(self._widen_rounding):
            logits = self.module(tokens)

        shape = tuple(logits.shape) if isinstance(logits, Tensor) else None
        # The logits may be padded to more columns than the vocabulary has tokens.
        if shape and shape[:-1] == tokens.shape and shape[-1] >= self.vocab_size:
            return finite_logits(logits[0])
        if self.in_training:
            # In training a network may return more than logits, like an auxiliary loss. Such output
            # cannot be checked, so return constant logits, which show no leak.
            return tokens.new_zeros(tokens.size(1), 1, dtype=torch.float32)
        output = f"a tensor of shape {shape}" if shape else f"a {type(logits).__name__}"
        raise UserError(
            f"model.network turned tokens of shape {tuple(tokens.shape)} into {output}. Make it "
            f"return logits (batch, time, vocabulary), here {(*tokens.shape, self.vocab_size)}."
        )


def _find_leak(module: _RepeatablePass, length: int) -> str | None:
    """Change a random sequence's tokens from a cut onward, and see if any earlier logit moves.

    Several cuts are tried. Return a description of the earliest leak, or None if there is none.
    """
    forward = forward_of(module)  # moves the tokens to the module's device, and calls the module
    vocab_size = module.vocab_size
    generator = torch.Generator().manual_seed(0)
    # Two draws of shape (1, length): the sequence, and an offset by which to change each token.
    tokens, shifts = torch.randint(vocab_size, (2, 1, length), generator=generator, device="cpu")
    other_tokens = (tokens + shifts.clamp(min=1)) % vocab_size  # which differ at every position

    logits = forward(tokens)  # (time, vocabulary)
    # Some kernels are not deterministic. A second pass over the same tokens measures that noise.
    noise = float((forward(tokens) - logits).abs().max())
    # Rounding grows with the largest logit. The cap ignores huge values that mask a token out.
    logit_size = float(logits.abs().max().clamp(max=LARGEST_LOGIT))

    # Cut early, where one token counts the most, and late. The two cuts in the middle lie on and
    # off a boundary, for a network that works through the sequence in chunks.
    middle = length // 2
    cuts = sorted({1, 2, middle, middle + 1, length - 1} - {0})
    first_leak = None
    for cut in cuts:  # all of them, since under FSDP every process must make the same passes
        changed_tokens = torch.cat([tokens[:, :cut], other_tokens[:, cut:]], dim=1)
        movement = (forward(changed_tokens) - logits)[:cut].abs()  # (cut, vocabulary)
        rounding_error = module.rounding * logits[:cut].abs().clamp(min=logit_size)
        tolerance = SAFETY_FACTOR * noise + rounding_error
        has_moved = (movement > tolerance).any()
        if has_moved and first_leak is None:
            first_leak = f"the tokens from position {cut} on change an earlier logit"
    return first_leak


@contextmanager
def _without_faint_weights(module: nn.Module) -> Iterator[None]:
    """Give the weights that are at or near zero random values, inside the `with` block.

    A layer that starts at zero passes nothing on, so it could look ahead unnoticed until trained.
    """
    originals = []  # each faint weight, with a copy of its values
    for parameter in module.parameters():
        if not parameter.requires_grad:
            continue
        weight = distributed.local_shard(parameter.detach())
        if weight.numel() and weight.abs().max() < FAINT:
            originals.append((weight, weight.clone()))

    generator = torch.Generator().manual_seed(0)
    try:
        for weight, _ in originals:
            if weight.ndim > 1:  # a matrix, scaled so that its output is as large as its input
                fan_in = weight[0].numel()
                std = fan_in**-0.5
            else:
                std = VECTOR_STD
            weight.copy_(std * torch.randn(weight.shape, generator=generator, device="cpu"))
        yield
    finally:
        for weight, values in originals:
            weight.copy_(values)
