"""The size of each layer's gradient and update."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from steadygpt.runs.folder import GRADIENT_BY_LAYER, UPDATE_BY_LAYER
from steadygpt.training.distributed import full_tensor
from steadygpt.training.logs.step_log import log_scalars


class LayerSizes(Callback):
    """`LayerSizeSettings` describes it."""

    def __init__(self, every_n_steps: int) -> None:
        self.every_n_steps = every_n_steps
        self._before: dict[str, Tensor] = {}

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        if (trainer.global_step + 1) % self.every_n_steps == 0:
            grads = {name: p.grad for name, p in pl_module.named_parameters() if p.grad is not None}
            self._gradients = _norms(grads.items())
            self._before = {name: pl_module.get_parameter(name).detach().clone() for name in grads}

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not (before := self._before):
            return
        self._before, weights = {}, _norms(before.items())
        moved = _norms((name, pl_module.get_parameter(name) - old) for name, old in before.items())
        sizes = {GRADIENT_BY_LAYER + layer: norm for layer, norm in self._gradients.items()}
        sizes |= {UPDATE_BY_LAYER + k: moved[k] / norm for k, norm in weights.items() if norm}
        log_scalars(trainer, sizes)


def _norms(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """A layer is a numbered block, or any other part of the network, like `head`."""
    squares: dict[str, float] = defaultdict(float)
    for name, tensor in tensors:
        match = re.match(r".*?\.\d+|[^.]+", name.removeprefix("network."))
        squares[match[0] if match else name] += float(full_tensor(tensor.float().square().sum()))
    return {layer: square**0.5 for layer, square in squares.items()}
