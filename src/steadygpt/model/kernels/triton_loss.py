"""Softmax, loss and gradient in one Triton kernel, on the logits as the product wrote them.

A program takes one row. It reads the row to sum its exponentials, and reads it again, by then from
the cache, to overwrite it with its gradient. So a 16-bit logit costs 10 bytes of memory traffic:
the product writes it, this reads and writes it, and two products read the gradient.

It has no atomics and is not autotuned, so the same input gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK = 8192
NUMBERS_PER_WARP = 512  # 16 for each thread, which is two loads of 16 bytes


@triton.jit
def softmax_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    WITH_GRADIENTS: tl.constexpr,
) -> None:
    """Store one row's log-sum-exp, and overwrite its logits with their gradient if asked.

    A row is `COLUMNS` wide: `VOCAB_SIZE` logits and then padding. It is read `BLOCK` at a time.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * COLUMNS  # a pointer, which now points to this row

    # The first pass keeps the largest logit so far, and the sum of exp(logit - that largest one).
    top = float("-inf")
    total = 0.0
    for start in range(0, COLUMNS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # Masked by the padded width, which is aligned, so that the loads are whole vectors.
        x = tl.load(logits + columns, mask=columns < COLUMNS).to(tl.float32)
        x = tl.where(columns < VOCAB_SIZE, x, float("-inf"))  # the padding gets no probability
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    tl.store(log_sums + row, top + tl.log(total))

    # The second pass writes the gradient: the probabilities, less one at the target.
    if WITH_GRADIENTS:
        target = tl.load(targets + row).to(tl.int32)
        inverse_total = 1 / total
        for start in range(0, COLUMNS, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, mask=columns < COLUMNS).to(tl.float32)
            x = tl.where(columns < VOCAB_SIZE, x, float("-inf"))
            grad = tl.exp(x - top) * inverse_total - tl.where(columns == target, 1.0, 0.0)
            tl.store(logits + columns, grad.to(logits.dtype.element_ty), mask=columns < COLUMNS)


def launch_settings(vocab_size: int, columns: int, with_gradients: bool) -> dict[str, int]:
    """Choose the kernel's constants and its number of warps, for rows of `columns` logits.

    `columns` is the vocabulary's size after padding. The kernel reads a row `BLOCK` logits at a
    time, and Triton needs that to be a power of two.
    """
    block = min(MAX_BLOCK, triton.next_power_of_2(columns))
    return {
        "VOCAB_SIZE": vocab_size,
        "COLUMNS": columns,
        "BLOCK": block,
        "WITH_GRADIENTS": with_gradients,
        "num_warps": max(1, block // NUMBERS_PER_WARP),
    }


def cross_entropy(
    logits: Tensor, targets: Tensor, vocab_size: int, with_gradients: bool
) -> tuple[Tensor, Tensor]:
    """Compute each row's loss, and turn the logits into their gradient in place.

    `logits` is (rows, padded vocabulary) and `targets` is (rows, 1), both contiguous. Returns the
    losses (rows, 1) and `logits`, which holds the gradient only if `with_gradients`.
    """
    target_logits = logits.gather(1, targets)  # before the kernel overwrites them
    log_sums = torch.empty_like(target_logits, dtype=torch.float32)
    settings = launch_settings(vocab_size, logits.size(1), with_gradients)
    grid = (len(logits),)  # one program for each row
    softmax_kernel[grid](logits, targets, log_sums, **settings)
    losses = log_sums - target_logits  # -log p(target) = log(sum(exp(logits))) - the target's logit
    return losses, logits
