"""Changing how a block runs, from outside it: compiled, recomputed, or with cuDNN's attention.

Each such block gets a `_Runner` in place of its `forward`, and the runner holds the switches.
"""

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


def _run_block(
    block: nn.Module, x: Tensor, rope: Tensor | None, cudnn: bool, keywords: Any
) -> Tensor:
    """Call the `forward` of the block's class, without a cache. This is what gets compiled.

    `block.forward` itself has been replaced by a wrapper that calls this, so it would recurse.
    `cudnn` says to prefer cuDNN's attention. The `None` in both calls is the block's KV cache.
    """
    if not cudnn:
        return type(block).forward(block, x, rope, None, **keywords)
    # The backend is chosen inside the compiled function, so that the compiler caches separate code
    # with cuDNN and without it.
    with sdpa_kernel(CUDNN_FIRST, set_priority=True):
        return type(block).forward(block, x, rope, None, **keywords)


class _Runner:
    """A stand-in for a block's `forward`, so that hooks on the block, like FSDP's, stay outside."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.compiled: Callable[..., Tensor] | None = None  # `_run_block`, once it is compiled
        self.validation_shape: tuple[int, int] | None = None  # (batch, time)
        self.recomputed = False
        self.cudnn = False

    def __call__(self, x: Tensor, rope: Tensor | None, cache: Any, **keywords: Any) -> Tensor:
        """Run the block on x (batch, time, emb_dim), compiled, recomputed or with cuDNN if set."""
        block = self.block
        # The compiler and cuDNN have a setup cost for each new input shape. So only training
        # batches and full validation batches use them, and the rest get the plain `forward`.
        has_usual_shape = block.training or x.shape[:2] == self.validation_shape
        if cache is not None or not has_usual_shape:
            return type(block).forward(block, x, rope, cache, **keywords)

        run = self.compiled or _run_block
        keeps_activations = not (self.recomputed and block.training)
        if keeps_activations:
            return run(block, x, rope, self.cudnn, keywords)
        # torch's `checkpoint` drops the activations, and runs the block again in the backward pass.
        options: dict[str, Any] = {"context_fn": _same_draws_on_mps} if x.is_mps else {}
        return checkpoint(run, block, x, rope, self.cudnn, keywords, use_reentrant=False, **options)


def _runner_of(block: nn.Module) -> _Runner:
    """Wrap the block's `forward` in a `_Runner` if it is not yet, and return that wrapper."""
    if not isinstance(block.forward, _Runner):
        block.forward = _Runner(block)
    return block.forward


def _same_draws_on_mps() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Make a recomputed block on Apple's GPU draw the same dropout masks as in its forward pass.

    With other masks the gradients would be wrong, and torch's `checkpoint` replays the random state
    only for CUDA and the CPU. This is a `context_fn` for `checkpoint`: it returns one context
    manager for the forward pass, and one for the recomputation.
    """
    state_before_forward = torch.mps.get_rng_state()

    @contextmanager
    def replaying() -> Iterator[None]:
        """Go back to the random state of the first run for a while."""
        current_state = torch.mps.get_rng_state()
        torch.mps.set_rng_state(state_before_forward)
        try:
            yield
        finally:
            torch.mps.set_rng_state(current_state)

    return nullcontext(), replaying()


def recompute_blocks(blocks: Iterable[nn.Module]) -> None:
    """Make the blocks run again in the backward pass, so that they keep no activations."""
    for block in blocks:
        _runner_of(block).recomputed = True


def prefer_cudnn(blocks: Iterable[nn.Module], enabled: bool) -> None:
    """Turn cuDNN's attention on or off. It is off already in a block that is not wrapped."""
    for block in blocks:
        if enabled or isinstance(block.forward, _Runner):
            _runner_of(block).cudnn = enabled


def compile_blocks(
    blocks: Iterable[nn.Module],
    options: dict[str, Any],
    validation_shape: tuple[int, int] | None = None,
) -> None:
    """Compile the blocks with these options of `torch.compile`. They all share the compiled code.

    Outside training, only batches of `validation_shape` (batch, time) run compiled, since each
    further shape would be compiled anew.
    """
    options = {"dynamic": False} | options
    compiled = torch.compile(_run_block, **options)
    for block in blocks:
        runner = _runner_of(block)
        runner.compiled = compiled
        runner.validation_shape = validation_shape
