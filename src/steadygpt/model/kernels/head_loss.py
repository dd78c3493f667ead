"""The output head and the cross-entropy as one operation, a slice of rows at a time.

Logits are (tokens, vocabulary), by far the largest activation of a small model. The gradient of
the cross-entropy is known as soon as a slice's logits are, so each slice is used up at once and
its buffer is reused. Negative targets mark padding and add nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steadygpt.model.architecture import rows_of_logits

# Tensor cores want aligned sizes. Only the working copy is padded, never the parameter.
GPU_VOCAB_MULTIPLE = 64
FP16_SAFE_SUM = 2**15  # half of the largest number that fp16 holds

# From logits (rows, padded vocabulary), targets (rows, 1), the vocabulary's size and whether
# gradients are wanted, to losses (rows, 1) and the gradient at the logits. It may overwrite them.
CrossEntropy = Callable[[Tensor, Tensor, int, bool], tuple[Tensor, Tensor]]


def head_loss(
    features: Tensor,
    weight: Tensor,
    targets: Tensor,
    rows: int | None = None,
    vocab_multiple: int | None = None,
    *,
    cast_weight: Tensor | None = None,
    one_pass: bool = False,
) -> Tensor:
    """Summed cross-entropy of features (n, dim) @ weight (vocab, dim).T against targets (n,)."""
    if features.is_mps:  # Apple's GPU takes plain operations alone
        logits = F.linear(features, weight).float()
        return F.cross_entropy(logits, targets.where(targets >= 0, -100), reduction="sum")
    if features.is_cpu and not (scored := targets >= 0).all():
        # As in chats. A GPU would have to wait for the count, and would meet ever new shapes.
        scored[0] = True  # so that one row is left
        features, targets = features[scored], targets[scored]
    device = features.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    most_rows, cross_entropy = rows_of_logits(len(weight), features.is_cpu), _cross_entropy
    if one_pass:
        from steadygpt.model.kernels import triton_loss  # Triton may not be installed

        # With no fp32 copy there is room for more rows, and a power of two fills whole tiles.
        most_rows, cross_entropy = 2 ** most_rows.bit_length(), triton_loss.cross_entropy
    head = (weight.detach() if cast_weight is None else cast_weight).to(dtype)
    if padding := -len(head) % (vocab_multiple or (GPU_VOCAB_MULTIPLE if features.is_cuda else 1)):
        head = F.pad(head, (0, 0, 0, padding))
    with torch.autocast(device, enabled=False):
        rows, with_gradients = rows or most_rows, torch.is_grad_enabled()
        return _HeadLoss.apply(features, weight, head, targets, rows, cross_entropy, with_gradients)


def _cross_entropy(
    logits: Tensor, targets: Tensor, vocab_size: int, with_gradients: bool
) -> tuple[Tensor, Tensor]:
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if vocab_size < exact.size(1):
        exact[:, vocab_size:] = -torch.inf
    # Through the largest probability, since the target's own may round to zero.
    below_top = exact.amax(1, keepdim=True) - exact.gather(1, targets)
    probabilities = torch.softmax(exact, 1, out=exact)
    losses = below_top - probabilities.amax(1, keepdim=True).log()
    if not with_gradients:
        return losses, logits
    # The gradient at the logits is the probabilities, less one at the target.
    errors = probabilities.scatter_(1, targets, probabilities.gather(1, targets) - 1)
    return losses, errors.to(logits.dtype)


def _head_gradient(errors: Tensor, x: Tensor) -> Tensor:
    """Compute errors (rows, vocabulary).T @ x (rows, dim), without overflowing fp16.

    This sum over the rows comes before the mean and the loss scale, so no scale can keep it finite.
    """
    if x.dtype != torch.float16:
        return errors.T @ x
    # No error is larger than 1, so this bounds the result. A power of two changes no digit.
    bound = x.abs().sum(0, dtype=torch.float32).max()
    divisor = (bound / FP16_SAFE_SUM).log2().ceil().clamp(min=0).exp2()
    return (errors.T @ (x / divisor)).float().mul_(divisor)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        head: Tensor,  # the weight as the products take it: cast and padded
        targets: Tensor,
        rows: int,
        cross_entropy: CrossEntropy,
        with_gradients: bool,
    ) -> Tensor:
        exact = torch.promote_types(head.dtype, torch.float32)  # for every sum
        scored = (targets >= 0).unsqueeze(1)  # (n, 1)
        inputs, targets = features.to(head.dtype), targets.clamp(min=0).unsqueeze(1)
        buffer = inputs.new_empty(min(rows, len(inputs)), len(head))
        losses = inputs.new_empty(len(inputs), 1, dtype=exact)
        grad_head: Tensor | None = None
        if with_gradients:
            inputs = inputs * scored  # so that padding adds nothing to the head's gradient
            grad_inputs = torch.empty_like(inputs)

        for start in range(0, len(inputs), rows):
            part = slice(start, start + rows)
            x = inputs[part]
            logits = torch.mm(x, head.T, out=buffer[: len(x)])
            losses[part], errors = cross_entropy(logits, targets[part], len(weight), with_gradients)
            if not with_gradients:
                continue
            torch.mm(errors, head, out=grad_inputs[part])
            if not ctx.needs_input_grad[1]:  # the head is frozen
                continue
            if grad_head is None:
                grad_head = _head_gradient(errors, x).to(exact)
            elif head.dtype == exact:
                grad_head.addmm_(errors.T, x)
            else:
                grad_head.add_(_head_gradient(errors, x))

        if with_gradients:
            grad_weight = None if grad_head is None else grad_head[: len(weight)]
            ctx.gradients = grad_inputs.to(exact).mul_(scored), grad_weight
        return losses.mul_(scored).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Handing over the only reference lets autograd adopt the buffers instead of copying them.
        (grad_features, grad_weight), ctx.gradients = ctx.gradients, None
        grad_weight = None if grad_weight is None else grad_weight.mul_(grad)
        return grad_features.mul_(grad), grad_weight, None, None, None, None, None
