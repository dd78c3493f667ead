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

# A parameter's layer is its name up to the first number, or else its name's first word:
# "blocks.3.mlp.weight" is in "blocks.3", and "head.weight" is in "head".
_LAYER = re.compile(r".*?\.\d+|[^.]+")


class LayerSizes(Callback):
    """Logs each layer's gradient norm, and its update's norm over its weights' norm."""

    def __init__(self, every_n_steps: int) -> None:
        self.every_n_steps = every_n_steps
        self._old_weights: dict[str, Tensor] = {}  # held only within a step that is logged

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        """Measure the gradients before clipping, and copy the weights, if this step is logged."""
        current_step = trainer.global_step + 1  # `global_step` counts only finished steps
        if current_step % self.every_n_steps != 0:
            return
        grads = {name: p.grad for name, p in pl_module.named_parameters() if p.grad is not None}
        self._gradient_norms = _norms_by_layer(grads.items())
        self._old_weights = {name: pl_module.get_parameter(name).detach().clone() for name in grads}

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Compare the weights with their copies from before the step, and log both sizes."""
        old_weights = self._old_weights
        if not old_weights:  # this batch has not ended a step that is logged
            return
        self._old_weights = {}
        weight_norms = _norms_by_layer(old_weights.items())
        updates = ((name, pl_module.get_parameter(name) - old) for name, old in old_weights.items())
        update_norms = _norms_by_layer(updates)

        sizes = {GRADIENT_BY_LAYER + layer: norm for layer, norm in self._gradient_norms.items()}
        for layer, weight_norm in weight_norms.items():
            if weight_norm:  # a layer of zeros has no such ratio
                sizes[UPDATE_BY_LAYER + layer] = update_norms[layer] / weight_norm
        log_scalars(trainer, sizes)


def _norms_by_layer(named_tensors: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """Compute one norm for each layer, over all its tensors.

    Each tensor comes with the name of its parameter, which tells its layer.
    """
    summed_squares: dict[str, float] = defaultdict(float)
    for name, tensor in named_tensors:
        match = _LAYER.match(name.removeprefix("network."))  # "blocks.3" of "blocks.3.mlp.weight"
        layer = match[0] if match else name
        squared_norm = tensor.float().square().sum()
        summed_squares[layer] += float(full_tensor(squared_norm))  # over all shards, under FSDP
    return {layer: summed**0.5 for layer, summed in summed_squares.items()}
