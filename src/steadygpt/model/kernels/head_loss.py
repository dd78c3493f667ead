"""The output head and the cross-entropy as one operation, a slice of rows at a time.

Logits are (tokens, vocabulary), by far the largest activation of a small model. The gradient of
the cross-entropy is known as soon as a slice's logits are, so each slice is used up at once and
its memory is reused. Negative targets mark padding and add nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steadygpt.model.architecture import rows_of_logits
from steadygpt.model.kernels.products import multiply, multiply_add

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
    bias: Tensor | None = None,
    cast_weight: Tensor | None = None,
    one_pass: bool = False,
) -> Tensor:
    """Sum the cross-entropy of features (n, dim) @ weight (vocab, dim).T against targets (n,).

    Args:
        rows: How many tokens' logits to compute at a time. The default depends on the device.
        vocab_multiple: The vocabulary is padded to a multiple of this. By default, only on CUDA.
        bias: A constant (vocab,) to add to each row of logits. It gets no gradient.
        cast_weight: A 16-bit copy of `weight`, if the caller has one. It saves a cast.
        one_pass: Whether to compute the cross-entropy with the Triton kernel.
    """
    if features.is_mps:  # on Apple's GPU, compute all the logits at once in plain torch
        logits = F.linear(features, weight, bias).float()
        targets = targets.where(targets >= 0, -100)  # torch ignores only a target of -100
        return F.cross_entropy(logits, targets, reduction="sum")

    # Save work by dropping the tokens that are not scored, like the questions of a chat. Only a CPU
    # does so. On a GPU, counting them would stall the queue, and each batch would have a new shape.
    if features.is_cpu:
        is_scored = targets >= 0
        if not is_scored.all():
            is_scored[0] = True  # keep at least one row. If it is unscored, it adds no loss
            features = features[is_scored]
            targets = targets[is_scored]

    cross_entropy: CrossEntropy = _cross_entropy
    default_rows = rows_of_logits(len(weight), features.is_cpu)
    if one_pass:
        from steadygpt.model.kernels import triton_loss  # Triton may not be installed

        cross_entropy = triton_loss.cross_entropy
        # This kernel makes no fp32 copy of the logits, so more rows fit. Go up to the next power of
        # two, which fills the GPU's tiles.
        default_rows = 2 ** default_rows.bit_length()
    rows = rows or default_rows

    head = _working_copy(weight, cast_weight, features.device.type, vocab_multiple)
    if bias is not None:  # cast and padded as the head is
        bias = F.pad(bias.to(head.dtype), (0, len(head) - len(bias)))
    with_gradients = torch.is_grad_enabled()  # read here: it is always False inside `apply`
    with torch.autocast(features.device.type, enabled=False):
        return _HeadLoss.apply(
            features, weight, head, bias, targets, rows, cross_entropy, with_gradients
        )


def _working_copy(
    weight: Tensor, cast_weight: Tensor | None, device_type: str, vocab_multiple: int | None
) -> Tensor:
    """Return the head's weight, ready to multiply: in autocast's type, and padded with zero rows.

    The rows are padded to a multiple of `vocab_multiple`, since tensor cores want aligned sizes.
    `cast_weight` is a 16-bit copy of the weight, if the caller has one already.
    """
    dtype = weight.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    head = weight.detach() if cast_weight is None else cast_weight
    head = head.to(dtype)

    if not vocab_multiple:
        vocab_multiple = GPU_VOCAB_MULTIPLE if device_type == "cuda" else 1
    padded_rows = math.ceil(len(head) / vocab_multiple) * vocab_multiple
    missing_rows = padded_rows - len(head)
    # `F.pad` takes (left, right, top, bottom), so this adds rows at the bottom.
    return F.pad(head, (0, 0, 0, missing_rows)) if missing_rows else head


def _cross_entropy(
    logits: Tensor, targets: Tensor, vocab_size: int, with_gradients: bool
) -> tuple[Tensor, Tensor]:
    """Compute each row's loss (rows, 1), and the gradient at its logits, in plain torch.

    `logits` is (rows, padded vocabulary), and may be overwritten. `targets` is (rows, 1).
    """
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32))  # in fp32 at least
    if vocab_size < precise.size(1):
        precise[:, vocab_size:] = -torch.inf  # the padding gets no probability

    # The loss is -log p(target), but p(target) may round to zero. So it is computed through the
    # likeliest token: (the top logit - the target's logit) - log p(top).
    gap_to_top = precise.amax(1, keepdim=True) - precise.gather(1, targets)
    probabilities = torch.softmax(precise, 1, out=precise)
    losses = gap_to_top - probabilities.amax(1, keepdim=True).log()
    if not with_gradients:
        return losses, logits  # the second is only a placeholder, which the caller ignores

    # The gradient at the logits is the probabilities, less one at the target.
    grad_logits = probabilities.scatter_(1, targets, probabilities.gather(1, targets) - 1)
    return losses, grad_logits.to(logits.dtype)


def _head_gradient(grad_logits: Tensor, x: Tensor) -> Tensor:
    """Compute grad_logits (rows, vocabulary).T @ x (rows, dim), without overflowing fp16.

    The product sums over all the rows, so it can exceed the largest number of fp16. Lowering the
    loss scale would not help, since that scale and the mean over tokens are applied only later.
    """
    if x.dtype != torch.float16:
        return multiply(grad_logits.T, x)
    # Each logit's gradient lies between -1 and 1, so the sums of |x| bound the result.
    largest_result = x.abs().sum(0, dtype=torch.float32).max()
    # Halve x until that bound is safe, which changes no digit. Then scale the result back in fp32.
    halvings = (largest_result / FP16_SAFE_SUM).log2().ceil().clamp(min=0)
    divisor = halvings.exp2()
    return (grad_logits.T @ (x / divisor)).float().mul_(divisor)


class _HeadLoss(torch.autograd.Function):
    """The head and its loss. The forward pass computes the gradients too, while it has logits."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,  # (n, dim)
        weight: Tensor,  # (vocabulary, dim), which gets the gradient
        head: Tensor,  # the copy of `weight` that is multiplied: cast and padded
        bias: Tensor | None,  # (padded vocabulary,)
        targets: Tensor,  # (n,)
        rows: int,
        cross_entropy: CrossEntropy,
        with_gradients: bool,
    ) -> Tensor:
        """Sum the losses a slice of `rows` at a time, and keep the gradients for `backward`."""
        sum_dtype = torch.promote_types(head.dtype, torch.float32)  # fp32 at least
        is_scored = (targets >= 0).unsqueeze(1)  # (n, 1)
        inputs = features.to(head.dtype)
        targets = targets.clamp(min=0).unsqueeze(1)  # (n, 1). `is_scored` masks the clamped ones
        losses = inputs.new_empty(len(inputs), 1, dtype=sum_dtype)
        grad_head: Tensor | None = None
        is_weight_frozen = not ctx.needs_input_grad[1]  # input 1 is `weight`
        if with_gradients:
            inputs = inputs * is_scored  # unscored tokens add nothing to the head's gradient
            grad_inputs = torch.empty_like(inputs)

        for start in range(0, len(inputs), rows):
            part = slice(start, start + rows)
            x = inputs[part]
            logits = multiply(x, head.T) if bias is None else multiply_add(x, head.T, bias)
            losses[part], grad_logits = cross_entropy(
                logits, targets[part], len(weight), with_gradients
            )
            del logits  # in 16 bits, the gradient is a copy
            if with_gradients:
                grad_inputs[part] = multiply(grad_logits, head)
            if with_gradients and not is_weight_frozen:
                share = _head_gradient(grad_logits, x)
                grad_head = share.to(sum_dtype) if grad_head is None else grad_head.add_(share)
            del grad_logits  # so that the next slice's logits get this memory

        if with_gradients:
            # Drop the rows that only pad the vocabulary.
            grad_weight = None if grad_head is None else grad_head[: len(weight)]
            grad_features = grad_inputs.to(sum_dtype).mul_(is_scored)
            ctx.gradients = (grad_features, grad_weight)
        return losses.mul_(is_scored).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Scale the gradients that `forward` has kept by the gradient at the summed loss."""
        grad_features, grad_weight = ctx.gradients
        # Handing over the only reference lets autograd adopt the buffers instead of copying them.
        ctx.gradients = None
        if grad_weight is not None:
            grad_weight.mul_(grad)
        # One gradient for each argument of `forward`. Only `features` and `weight` have any.
        return grad_features.mul_(grad), grad_weight, None, None, None, None, None, None
