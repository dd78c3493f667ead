"""Changing how a block runs, from outside it: compiled, recomputed, or with cuDNN's attention."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

# torch takes the first that fits the input.
CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def _run(block: nn.Module, x: Tensor, rope: Tensor | None, cudnn: bool, more: Any) -> Tensor:
    if not cudnn:
        return type(block).forward(block, x, rope, None, **more)
    # Inside the compiled function, so that the compiler's cache tells the two choices apart.
    with sdpa_kernel(CUDNN_FIRST, set_priority=True):
        return type(block).forward(block, x, rope, None, **more)


class _Runner:
    """Stands in for a block's `forward`, so that hooks on the block, like FSDP's, stay outside."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.compiled: Callable[..., Tensor] | None = None
        self.validation_shape: tuple[int, int] | None = None
        self.recomputed = self.cudnn = False

    def __call__(self, x: Tensor, rope: Tensor | None, cache: Any, **more: Any) -> Tensor:
        block = self.block
        # The compiler and cuDNN each prepare anew for every shape, so the odd ones do without.
        if cache is not None or not (block.training or x.shape[:2] == self.validation_shape):
            return type(block).forward(block, x, rope, cache, **more)
        run = self.compiled or _run
        if not (self.recomputed and block.training):
            return run(block, x, rope, self.cudnn, more)
        contexts: dict[str, Any] = {"context_fn": _same_draws_on_mps} if x.is_mps else {}
        return checkpoint(run, block, x, rope, self.cudnn, more, use_reentrant=False, **contexts)


def _runner(block: nn.Module) -> _Runner:
    if not isinstance(block.forward, _Runner):
        block.forward = _Runner(block)
    return block.forward


def _same_draws_on_mps() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """torch replays the random state of CUDA and the CPU, but not Apple's.

    The recomputed block would draw other dropout masks, and its gradients would be wrong.
    """
    before_forward = torch.mps.get_rng_state()

    @contextmanager
    def replaying() -> Iterator[None]:
        current = torch.mps.get_rng_state()
        torch.mps.set_rng_state(before_forward)
        try:
            yield
        finally:
            torch.mps.set_rng_state(current)

    return nullcontext(), replaying()


def recompute_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        _runner(block).recomputed = True


def prefer_cudnn(blocks: Iterable[nn.Module], enabled: bool) -> None:
    for block in blocks:
        if enabled or isinstance(block.forward, _Runner):
            _runner(block).cudnn = enabled


def compile_blocks(
    blocks: Iterable[nn.Module],
    options: dict[str, Any],
    validation_shape: tuple[int, int] | None = None,
) -> None:
    """One block's code serves for all. Evaluation stays eager, but for batches of that shape."""
    options = {"dynamic": False} | options
    compiled = torch.compile(_run, **options)
    for runner in map(_runner, blocks):
        runner.compiled, runner.validation_shape = compiled, validation_shape
