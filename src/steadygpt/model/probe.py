"""A *probe*: a few of a network's logits for fixed tokens, which a checkpoint stores.

Weights mean nothing without the code that they were trained with, and that code may be edited. So a
network that is built again must give the probe's logits, or it is refused.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

# A probe reads a whole sequence, since a change like a sliding window shows only late in one.
MOST_TOKENS = 2048
MOST_LOGITS = 2**26
# It keeps the logits of so many positions, and of so many tokens of the vocabulary.
KEPT_POSITIONS = 16
KEPT_COLUMNS = 64

# How far another device may round the logits, relative to their size, by the weights' type.
FP32_ROUNDING = 2e-4
ROUNDING = {torch.bfloat16: 0.05, torch.float16: 0.01}
LARGEST_LOGIT = 100  # one beyond this only bars a token, and must not widen a tolerance
CUDNN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.RNNBase)  # which cuDNN computes in TF32 by default

Forward = Callable[[Tensor], Tensor]  # tokens (1, time) on the CPU to logits (1, time, vocabulary)


@dataclass(frozen=True)
class Probe:
    """A sequence of tokens, and a sample of the logits that a network gave for it."""

    tokens: list[int]
    columns: list[int]  # the tokens of the vocabulary whose logits are kept
    logits: list[list[float]]  # (kept positions, columns)
    rounding: float = FP32_ROUNDING  # of the network that gave them
    cudnn_tf32: bool = True  # a stored probe that does not say was taken with cuDNN's TF32 left on

    @classmethod
    def take(
        cls,
        forward: Forward,
        vocab_size: int,
        length: int,
        rounding: float = FP32_ROUNDING,
        end_of_text: int | None = None,
    ) -> "Probe":
        """Record a sample of the logits of `forward` for up to `length` seeded random tokens.

        `rounding` is the relative error to expect in them, which later comparisons allow for.
        """
        length = max(1, min(length, MOST_TOKENS, MOST_LOGITS // vocab_size))
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocab_size, (length,), generator=generator, device="cpu").tolist()
        if end_of_text is not None:
            # An edit to the network may have an effect only at or after the end of a document. So
            # end a document early, at one of the positions whose logits the probe keeps.
            kept_positions = _spread_evenly(length, KEPT_POSITIONS)
            early_position = kept_positions[len(kept_positions) // 8]  # an eighth of the way in
            tokens[early_position] = end_of_text
        columns = _spread_evenly(vocab_size, KEPT_COLUMNS)
        logits = _kept_logits(forward, tokens, columns).tolist()
        return cls(tokens, columns, logits, rounding, cudnn_tf32=False)  # only old probes used TF32

    def gap(self, forward: Forward) -> float:
        """Measure how far the logits of `forward` are from the probe's.

        The measure is the root-mean-square error at the worst position, relative to the logits'
        size.
        """
        expected = torch.tensor(self.logits, device="cpu")
        errors = _kept_logits(forward, self.tokens, self.columns) - expected
        worst_squared_error = errors.square().mean(1).max()
        squared_size = expected.square().mean() + 1e-20  # all logits may be zero
        return float((worst_squared_error / squared_size).sqrt())

    def accepts(self, forward: Forward, rounding: float = FP32_ROUNDING) -> bool:
        """Tell whether `forward` gives the probe's logits, apart from rounding errors.

        `rounding` is the relative error to expect from `forward`. The probe has such an error too,
        and the larger of the two is allowed.
        """
        return self.gap(forward) <= max(self.rounding, rounding)

    def accepts_network(self, network: nn.Module) -> bool:
        """Tell whether the network gives the probe's logits, up to its weights' rounding."""
        rounding = rounding_of(network)
        # Earlier releases recorded the logits with cuDNN's convolutions and RNNs in the less exact
        # TF32, so allow those probes a larger error.
        if self.cudnn_tf32 and any(isinstance(layer, CUDNN_LAYERS) for layer in network.modules()):
            rounding = max(rounding, ROUNDING[torch.float16])  # TF32 has the digits of fp16
        return self.accepts(forward_of(network), rounding)


def _spread_evenly(count: int, most: int) -> list[int]:
    """Split `range(count)` into `most` equal parts, and return the last index of each part.

    For a count of 8 and 4 parts, that is [1, 3, 5, 7]. With more parts than indices, it is every
    index once. A probe picks in this way the positions and the columns whose logits it keeps.
    """
    last_indices = {(count * part_number - 1) // most for part_number in range(1, most + 1)}
    return sorted(last_indices)


@torch.no_grad()
def _kept_logits(forward: Forward, tokens: list[int], columns: list[int]) -> Tensor:
    """Run `forward`, and return the logits that a probe keeps: (kept positions, columns).

    `tokens` is the input sequence. `columns` are the ids whose logits are kept at each position.
    """
    logits = forward(torch.tensor([tokens], device="cpu"))[0]  # (time, vocabulary)
    positions = _spread_evenly(len(tokens), KEPT_POSITIONS)
    rows = torch.stack([logits[position] for position in positions])
    return finite_logits(rows.to("cpu", torch.float32)[:, columns])


def finite_logits(logits: Tensor) -> Tensor:
    """Make logits comparable: in fp32, and with 0 for the -inf by which a network bars a token."""
    return logits.float().nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def rounding_of(network: nn.Module) -> float:
    """Return the relative error to expect in the logits, from the coarsest type of weight."""
    return max(ROUNDING.get(weight.dtype, FP32_ROUNDING) for weight in network.parameters())


def forward_of(network: nn.Module) -> Forward:
    """Return a function from tokens to the network's logits, for taking or checking a probe.

    It runs in evaluation mode and at full precision. If the device fails, it runs on the CPU.
    """

    def forward(tokens: Tensor) -> Tensor:
        """Compute the logits on the network's device, or else on the CPU."""
        with evaluating(network) as device:
            try:
                return network(tokens.to(device))
            except RuntimeError:  # the device is out of memory, or lacks a kernel for this type
                if device.type == "cpu" or is_sharded(network):  # there is no other way to try
                    raise
            # Run on CPU copies of the weights. Moving the network itself would undo DDP's hooks.
            tensors = [*network.named_parameters(), *network.named_buffers()]
            copies = {name: tensor.detach().cpu() for name, tensor in tensors}
            return functional_call(network, copies, (tokens,))

    return forward


def is_sharded(network: nn.Module) -> bool:
    """Tell whether any weight is of a subclass of Tensor, as FSDP's shards are."""
    return any(type(weight.data) is not Tensor for weight in network.parameters())


@contextmanager
def evaluating(network: nn.Module) -> Iterator[torch.device]:
    """Put the network in evaluation mode and at full precision for a block, and yield its device.

    This leaves no trace in a network that trains.
    """
    device = next(network.parameters()).device
    with _restoring_state(network), _full_precision(device):
        network.eval()
        yield device


@contextmanager
def _restoring_state(network: nn.Module) -> Iterator[None]:
    """Put back the network's buffers, its layers' modes and its sharding after the block."""
    modes = [(layer, layer.training) for layer in network.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        yield
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
        for layer, was_training in modes:
            layer.training = was_training
            reshard = getattr(layer, "reshard", None)
            if reshard:  # after a forward pass, FSDP leaves the root's weights gathered
                reshard()


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Run the block without autocast, TF32 or the compiler."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_without_tf32())
        # Avoid a slow recompile for a new shape. If dynamo is not imported, nothing is compiled.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Run the block with fp32 at full precision, and not as the quicker and coarser TF32.

    torch has an older switch for this, `set_float32_matmul_precision`, and a newer one on each
    backend, `fp32_precision`, where "ieee" means full precision. The user may have set any.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    # An unset switch inherits from a more general switch, so the general switches come first. The
    # unset switch then reads "ieee" without being set, and still inherits after the block.
    switches = [backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul]
    switches += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with ExitStack() as undo:
        # Reading the older switch raises once a newer switch has been set. That is harmless, since
        # the loop below sets the newer switches.
        with suppress(RuntimeError):
            matmul_precision = torch.get_float32_matmul_precision()
            if matmul_precision != "highest":
                undo.callback(torch.set_float32_matmul_precision, matmul_precision)
                torch.set_float32_matmul_precision("highest")
        for switch in switches:
            if switch.fp32_precision != "ieee":
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield
