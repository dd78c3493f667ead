"""A few of a network's logits for fixed tokens, by which it is recognised when it is built again.

Weights mean nothing without the code that they were trained with, and that code may be edited.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

# A whole sequence, since a change like a sliding window shows only late in one.
MOST_TOKENS, MOST_LOGITS = 2048, 2**26
KEPT_POSITIONS, KEPT_COLUMNS = 16, 64
# How far another device may round the logits, relative to their size, by the weights' type.
FP32_ROUNDING = 2e-4
ROUNDING = {torch.bfloat16: 0.05, torch.float16: 0.01}
CUDNN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.RNNBase)

Forward = Callable[[Tensor], Tensor]  # tokens (1, time) on the CPU to logits (1, time, vocabulary)


@dataclass(frozen=True)
class Probe:
    tokens: list[int]
    columns: list[int]
    logits: list[list[float]]  # (kept positions, columns)
    rounding: float = FP32_ROUNDING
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
        length = max(1, min(length, MOST_TOKENS, MOST_LOGITS // vocab_size))
        draws = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocab_size, (length,), generator=draws, device="cpu").tolist()
        if end_of_text is not None:  # an edit may act only where a document ends
            kept = _spread(length, KEPT_POSITIONS)
            tokens[kept[len(kept) // 8]] = end_of_text
        columns = _spread(vocab_size, KEPT_COLUMNS)
        logits = _kept_logits(forward, tokens, columns).tolist()
        return cls(tokens, columns, logits, rounding, cudnn_tf32=False)

    def gap(self, forward: Forward) -> float:
        """The largest error of a position's logits, relative to the size of all."""
        expected = torch.tensor(self.logits, device="cpu")
        errors = _kept_logits(forward, self.tokens, self.columns) - expected
        return float((errors.square().mean(1).max() / expected.square().mean().add(1e-20)).sqrt())

    def accepts(self, forward: Forward, rounding: float = FP32_ROUNDING) -> bool:
        return self.gap(forward) <= max(self.rounding, rounding)

    def accepts_network(self, network: nn.Module) -> bool:
        rounding = rounding_of(network)
        if self.cudnn_tf32 and any(isinstance(each, CUDNN_LAYERS) for each in network.modules()):
            rounding = max(rounding, ROUNDING[torch.float16])  # TF32 has the digits of fp16
        return self.accepts(forward_of(network), rounding)


def _spread(count: int, most: int) -> list[int]:
    """Evenly over range(count), with its last."""
    return sorted({(count * (n + 1) - 1) // most for n in range(most)})


@torch.no_grad()
def _kept_logits(forward: Forward, tokens: list[int], columns: list[int]) -> Tensor:
    logits = forward(torch.tensor([tokens], device="cpu"))[0]
    rows = torch.stack([logits[position] for position in _spread(len(tokens), KEPT_POSITIONS)])
    kept = rows.to("cpu", torch.float32)[:, columns]
    return kept.nan_to_num(0.0, 0.0, 0.0)  # a network may bar a token with -inf


def rounding_of(network: nn.Module) -> float:
    return max(ROUNDING.get(weight.dtype, FP32_ROUNDING) for weight in network.parameters())


def forward_of(network: nn.Module) -> Forward:
    """Give the network's forward pass for a check. One that its device refuses runs on the CPU."""

    def forward(tokens: Tensor) -> Tensor:
        with evaluating(network) as device:
            try:
                return network(tokens.to(device))
            except RuntimeError:  # it has too little memory, or no kernel for this mode or type
                if device.type == "cpu" or is_sharded(network):
                    raise
            # Copies stand in for the weights, since moving those would undo DDP's hooks.
            tensors = [*network.named_parameters(), *network.named_buffers()]
            copies = {name: tensor.detach().cpu() for name, tensor in tensors}
            return functional_call(network, copies, (tokens,))

    return forward


def is_sharded(network: nn.Module) -> bool:
    return any(type(weight.data) is not Tensor for weight in network.parameters())


@contextmanager
def evaluating(network: nn.Module) -> Iterator[torch.device]:
    """In evaluation mode and at full precision. It leaves no trace in a network that trains."""
    device = next(network.parameters()).device
    with _untouched(network), _full_precision(device):
        network.eval()
        yield device


@contextmanager
def _untouched(network: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in network.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
        for layer, training in modes:
            layer.training = training
            if reshard := getattr(layer, "reshard", None):  # FSDP leaves the root gathered
                reshard()


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_without_tf32())
        if "torch._dynamo" in sys.modules:  # compiling for one more shape would take long
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Compute fp32 products, convolutions and recurrences in full, whichever switch was set."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    # The general ones come first. One that has followed them is left alone, so it still follows.
    switches = [backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul]
    switches += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with ExitStack() as stack:
        with suppress(RuntimeError):  # torch's older switch cannot be read once a newer one is set
            older = torch.get_float32_matmul_precision()
            if older != "highest":
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        for switch in switches:
            if switch.fp32_precision != "ieee":
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield
