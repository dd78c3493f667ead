"""Quicker products on a CPU for a few rows of input, as in generation.

Their time goes into reading the weight from memory. So every core reads a part of it, and a weight
that was stored in 16 bits is read in 16 bits. The input, the sums and the result stay in fp32.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from torch import ScriptObject, Tensor
from torch.utils.weak import WeakIdKeyDictionary

from steadygpt.model.kernels.products import IS_AMD
from steadygpt.support.devices import memory_bytes

# A linear layer with so few rows of input and so many weights spends its time reading them.
FEW_ROWS = 8
MANY_WEIGHTS = 2**18
MOST_MEMORY_SHARE = 0.25  # weights that fill more of the machine's memory get no copies
ROWS_CHECKED_AT_ONCE = 512  # few enough for the temporary tensors to be small

# From weights in fp32 to the same numbers in fp16, in the layout that FBGEMM multiplies.
HalfCopies = Mapping[Tensor, ScriptObject]


class _KeptCopy(NamedTuple):
    """A weight's copy, which is kept from one text to the next since it takes long to make."""

    fingerprint: Tensor  # of the weight, as it was then
    half_copy: ScriptObject | None  # None if fp16 cannot hold the weight


_kept_copies = WeakIdKeyDictionary()  # a `_KeptCopy` for each weight, for as long as that lives
_copies_in_use: ContextVar[HalfCopies | None] = ContextVar("copies_in_use", default=None)


@cache
def reads_with_one_core() -> bool:
    """Tell whether torch multiplies a few rows on one core alone, as MKL does on AMD's CPUs.

    On Intel's it uses them all, and `_sliced_product` would halve the speed.
    """
    return torch.backends.mkl.is_available() and IS_AMD


def is_bound_by_reading(x: Tensor, weight: Tensor) -> bool:
    """Tell whether `linear_on_all_cores` would be quicker than `F.linear` for this input."""
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and x.is_cpu
        and x.numel() <= FEW_ROWS * weight.size(1)  # x has at most FEW_ROWS rows
        and weight.numel() >= MANY_WEIGHTS
        and reads_with_one_core()
    )


def linear_on_all_cores(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` for a few rows, from the weight's copy in fp16 if one is in use."""
    copies = _copies_in_use.get()
    half_copy = copies.get(weight) if copies else None
    if half_copy is not None and x.dtype == torch.float32:
        y = torch.ops.quantized.linear_dynamic_fp16.default(x, half_copy)
    else:
        y = _sliced_product(x, weight)
    return y if bias is None else y.add_(bias)


def _sliced_product(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T` as a batched product, so that each core reads a slice of `weight`."""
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
    return y_t.T.contiguous().view(*x.shape[:-1], out_features)


@contextmanager
def reading_from(copies: HalfCopies) -> Iterator[None]:
    """Have `linear_on_all_cores` read these copies in place of their weights, in this thread."""
    previous = _copies_in_use.set(copies)
    try:
        yield
    finally:
        _copies_in_use.reset(previous)


@torch.no_grad()
def half_copies(weights: Sequence[Tensor]) -> HalfCopies:
    """Return up-to-date copies in fp16 of the large weights that lose nothing by it.

    Those are the weights that came from a file in bf16 or fp16, and have not been trained since.
    """
    if not reads_with_one_core() or not _has_fbgemm():
        return {}
    machine_bytes = memory_bytes(torch.device("cpu")) or 0
    if sum(weight.nbytes for weight in weights) > MOST_MEMORY_SHARE * machine_bytes:
        return {}
    weights = [weight for weight in weights if _may_get_copy(weight)]
    _renew_copies(weights)
    copies = {weight: _kept_copies[weight].half_copy for weight in weights}
    return {weight: copy for weight, copy in copies.items() if copy is not None}


def _has_fbgemm() -> bool:
    """Tell whether torch has FBGEMM's products of fp32 with fp16, and is set to use them."""
    has_operator = hasattr(torch.ops.quantized, "linear_prepack_fp16")
    return has_operator and torch.backends.quantized.engine in ("x86", "fbgemm")


def _may_get_copy(weight: Tensor) -> bool:
    """Tell whether a weight is worth checking. One row rules out a trained weight at once."""
    is_large = weight.numel() >= MANY_WEIGHTS
    return is_large and weight.is_cpu and weight.dtype == torch.float32 and _fits_fp16(weight[0])


def _renew_copies(weights: Sequence[Tensor]) -> None:
    """Bring `_kept_copies` up to date, for the weights that are new to it or have been edited."""
    to_copy = {}  # from a weight to its fingerprint
    for weight in weights:
        # torch does not record an edit through `.data`, so tell one by a product with the weight.
        fixed_vector = torch.arange(weight.size(1), dtype=weight.dtype, device="cpu").cos()
        fingerprint = _sliced_product(fixed_vector, weight)
        if weight in _kept_copies and fingerprint.equal(_kept_copies[weight].fingerprint):
            continue
        _kept_copies[weight] = _KeptCopy(fingerprint, None)
        if all(_fits_fp16(rows) for rows in weight.split(ROWS_CHECKED_AT_ONCE)):
            to_copy[weight] = fingerprint

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # torch packs a weight on one core
        copies = pool.map(torch.ops.quantized.linear_prepack_fp16, to_copy)
        for (weight, fingerprint), half_copy in zip(to_copy.items(), copies, strict=True):
            _kept_copies[weight] = _KeptCopy(fingerprint, half_copy)


def _fits_fp16(values: Tensor) -> bool:
    """Tell whether fp16 holds these values as closely as fp32's own rounding would.

    It holds a number from bf16 exactly, unless that is above 65,504 or below 0.00001 in size.
    """
    error = values.half().float().sub_(values).norm()
    return bool(error.isfinite() and error <= torch.finfo(torch.float32).eps * values.norm())
