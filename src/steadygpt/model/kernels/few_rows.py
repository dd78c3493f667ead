"""A quicker product on a CPU for a few rows of input, as in generation."""

from functools import cache

import torch
from torch import Tensor

from steadygpt.support.devices import device_name

# A linear layer with so few rows of input and so many weights spends its time reading them.
FEW_ROWS = 8
MANY_WEIGHTS = 2**18


@cache
def reads_with_one_core() -> bool:
    """Tell whether torch multiplies a few rows on one core alone, as MKL does on AMD's CPUs.

    On Intel's it uses them all, and `linear_on_all_cores` would halve the speed.
    """
    return torch.backends.mkl.is_available() and "AMD" in device_name(torch.device("cpu"))


def is_bound_by_reading(x: Tensor, weight: Tensor) -> bool:
    """Tell whether `linear_on_all_cores` would be quicker than `F.linear` for this input.

    With a few rows of input and a large weight, as in generation, most of the time goes into
    reading the weight from memory. On some CPUs torch leaves all that reading to one core.
    """
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and x.is_cpu
        and x.numel() <= FEW_ROWS * weight.size(1)  # x has at most FEW_ROWS rows
        and weight.numel() >= MANY_WEIGHTS
        and reads_with_one_core()
    )


def linear_on_all_cores(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` as a batched product, in which each core reads a slice of the weight."""
    out_features, in_features = weight.shape
    threads = torch.get_num_threads()
    features_per_thread = out_features // threads
    sliced_features = threads * features_per_thread

    # Compute the transposed result, y.T = weight @ x.T, with one slice of the weight per thread.
    x_t = x.reshape(-1, in_features).T  # (in_features, rows)
    slices = weight[:sliced_features].view(threads, features_per_thread, in_features)
    y_t = torch.bmm(slices, x_t.expand(threads, -1, -1)).flatten(0, 1)  # (sliced_features, rows)
    if sliced_features < out_features:  # the remainder, which does not divide among the threads
        y_t = torch.cat([y_t, weight[sliced_features:] @ x_t])
    y = y_t.T.contiguous().view(*x.shape[:-1], out_features)
    return y if bias is None else y.add_(bias)
