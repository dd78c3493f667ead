"""The module's torchmetrics: a step's loss, and the scores of held-out text.

Each is a ratio of two sums, so it is exact for batches of any size and on any number of processes.
torchmetrics' own `Perplexity` is up to 3% off in bf16. Its `MeanMetric` either waits for the GPU in
each update, to look for NaN, or ignores the weights.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from steadygpt.training import distributed
from steadygpt.training.loop import trainer_of
from steadygpt.training.text.datasets import ScoringWindows


class Ratio(Metric):
    """One sum divided by another."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        # torchmetrics' own gathering cannot send CPU tensors in a job on GPUs.
        super().__init__(dist_sync_fn=distributed.gather_tensors)
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=dtype), dist_reduce_fx="sum")

    def update(self, total: Any, count: Any) -> None:
        self.total = self.total + total
        self.count = self.count + count

    def compute(self) -> Tensor:
        return self.convert(self.total / self.count).float()

    def convert(self, ratio: Tensor) -> Tensor:
        """Turn the ratio into the figure that is logged."""
        return ratio

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Do nothing, so that `module.to(...)` changes neither the sums' dtype nor their device."""
        return self


class StepLoss(Ratio):
    """The mean of micro-batches' mean losses, each counted by its tokens. It waits for no GPU."""

    def __init__(self) -> None:
        super().__init__(torch.float32)

    def update(self, loss: Tensor, tokens: Any = 1) -> None:
        super().update(loss.detach().float() * tokens, tokens)

    def reset(self) -> None:
        """Set the sums to zero without a transfer to the GPU.

        `Metric.reset` copies zeros to the device that each sum is on, so put the sums on the CPU.
        """
        zero = torch.zeros(())
        self.total = zero
        self.count = zero
        super().reset()


class NatsPerUnit(Ratio):
    """The cross-entropy per token or byte. It is on the CPU, as Apple's GPU has no float64."""

    def __init__(self) -> None:
        super().__init__(torch.float64)


class Perplexity(NatsPerUnit):
    def convert(self, ratio: Tensor) -> Tensor:
        return ratio.exp()


class BitsPerByte(NatsPerUnit):
    def convert(self, ratio: Tensor) -> Tensor:
        return ratio / math.log(2)  # one bit is ln 2 nats


class TextScores(MetricCollection):
    """The metrics `loss`, `perplexity` and `bits_per_byte`."""

    def __init__(self) -> None:
        super().__init__(
            {"loss": NatsPerUnit(), "perplexity": Perplexity(), "bits_per_byte": BitsPerByte()},
            compute_groups=False,  # no shared state, since `add` updates each metric separately
        )

    def add(self, nats: Tensor, tokens: Tensor, byte_count: float | None) -> None:
        """Add a batch's summed cross-entropy, with the tokens and bytes that it has scored.

        `byte_count` is None for the user's own DataModule, which then gets no bits per byte.
        """
        summed = float(nats)
        token_count = float(tokens)
        self["loss"].update(summed, token_count)
        self["perplexity"].update(summed, token_count)
        if byte_count is not None:
            self["bits_per_byte"].update(summed, byte_count)

    @property
    def knows_bytes(self) -> bool:
        """Whether the batches are those of `TextDataModule`, which knows each token's bytes."""
        return self["bits_per_byte"].update_called

    def named(self, prefix: str) -> dict[str, Metric]:
        """Return the metrics that have a value, by names like `val_loss`."""
        names = ("loss", "perplexity", "bits_per_byte")
        return {prefix + name: self[name] for name in names if self[name].update_called}


def copy_state(metric: Metric) -> dict[str, Any]:
    """Return a CPU copy of a metric's running sums.

    A checkpoint needs the sums to resume within an epoch, and `state_dict` leaves them out.
    """
    return apply_to_collection(
        metric.metric_state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True)
    )


def restore_state(metric: Metric, state: dict[str, Any]) -> None:
    """Give a metric what `copy_state` has returned, in place of what it holds."""
    metric.reset()
    for name, value in state.items():
        setattr(metric, name, apply_to_collection(value, Tensor, Tensor.to, metric.device))


@contextmanager
def keeping_metrics(module: nn.Module) -> Iterator[None]:
    """Undo what the block adds to the module's metrics, so that a trial step leaves no trace."""
    metrics = [child for child in module.modules() if isinstance(child, Metric)]
    states = [copy_state(metric) for metric in metrics]
    try:
        yield
    finally:
        for metric, state in zip(metrics, states, strict=True):
            restore_state(metric, state)


def held_out_loader(trainer: Trainer) -> Any:
    """Return the loader of the validation or the test that is running."""
    return trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders


def scored_bytes(module: LightningModule, targets: Tensor) -> float | None:
    """Count the bytes of text that held-out targets stand for. None for a user's DataModule."""
    trainer = trainer_of(module)
    if trainer is None:
        return None
    windows = getattr(held_out_loader(trainer), "dataset", None)
    return windows.scored_bytes(targets) if isinstance(windows, ScoringWindows) else None
