"""Loss, perplexity and bits per byte over a whole text, and the best validation so far."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from steadygpt.data.windows import PADDING
from steadygpt.engine import distributed, loop
from steadygpt.engine.callbacks import Order, find, overrides
from steadygpt.engine.callbacks.checkpoints import TopK
from steadygpt.engine.callbacks.figures import log_figures, offer_to_callbacks
from steadygpt.errors import Diverged
from steadygpt.model.protocol import is_pair
from steadygpt.runs.checkpoint import OUR_KEY


class TextScores(Metric):
    """Exact for batches of any size. Its sums are float64, so keep it on the CPU: MPS has none."""

    full_state_update = False
    nats: Tensor
    tokens: Tensor
    bytes: Tensor

    def __init__(self) -> None:
        super().__init__(dist_sync_fn=distributed.gather_tensors)
        for name in ("nats", "tokens", "bytes"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, summed_loss: Tensor, tokens: Tensor, bytes_per_token: float) -> None:
        counted = tokens.cpu().double()
        self.nats += summed_loss.cpu().double()
        self.tokens += counted
        self.bytes += counted * bytes_per_token

    def compute(self) -> dict[str, Tensor]:
        loss = self.nats / self.tokens
        bits = {"bits_per_byte": self.nats / self.bytes / math.log(2)} if self.bytes else {}
        return {"loss": loss, "perplexity": loss.exp()} | bits


class Scores(Callback):
    """Sums up the losses of `validation_step` and `test_step`, and logs them.

    Each is the mean over its batch's scored tokens. A name that the module logs is left to it.
    """

    order = Order.FIGURES

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self.best: dict[str, float] = {}  # the step and scores of the best validation so far
        self._sums, self._step, self._has_batch = TextScores(), -1, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not trainer.global_step:
            self.best = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sums.reset()
        self.latest = {}

    def add(self, trainer: Trainer, loss: Tensor, batch: Any) -> None:
        tokens = (batch[1] >= 0).sum().cpu() if is_pair(batch) else torch.tensor(1)
        summed = loss.detach().cpu().double().reshape(()) * tokens if tokens else tokens
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        self._sums.update(summed, tokens, getattr(loader, "bytes_per_token", 0.0))
        self._has_batch = True

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        """DistributedSampler evens out the ranks' shares with a repeated item, which is masked."""
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        sampler, step = (
            getattr(loader, "sampler", None),
            "test_step" if trainer.testing else "validation_step",
        )
        if (
            not isinstance(sampler, DistributedSampler)
            or overrides(pl_module, step)
            or not (is_pair(batch) and isinstance(batch, list))
        ):
            return
        taken = batch_idx * (loader.batch_size or 0) + len(batch[1])  # type: ignore[union-attr]
        if (taken - 1) * sampler.num_replicas + sampler.rank >= len(sampler.dataset):  # type: ignore[arg-type]
            batch[1] = batch[1].to(torch.int64, copy=True)
            batch[1][-1] = PADDING

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any
    ) -> None:
        """A step of the user's own only has to return its loss."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if not self._has_batch and isinstance(loss, Tensor) and loss.numel() == 1:
            self.add(trainer, loss, batch)
        self._has_batch = False

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._sums.update_called:
            return
        part, hook = ("test", "test") if trainer.testing else ("val", "validation")
        sums, taken = self._sums.compute(), loop.names_logged(trainer)
        self.latest = {
            f"{part}_{k}": float(v) for k, v in sums.items() if f"{part}_{k}" not in taken
        }
        offer_to_callbacks(trainer, self.latest)
        trainer.progress_bar_metrics.update(self.latest)
        if trainer.state.fn != "fit" and not overrides(pl_module, f"on_{hook}_epoch_end"):
            # So that `trainer.validate` returns them. The largest of equal values is not rounded.
            pl_module.log_dict(self.latest, batch_size=1, sync_dist=True, reduce_fx="max")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        log_figures(trainer, self.latest)
        metrics, top_k = trainer.callback_metrics, find(trainer, TopK)
        monitor, sign = (str(top_k.monitor), top_k.sign) if top_k else ("val_loss", 1)
        self._step = trainer.global_step
        if trainer.state.fn != "fit":
            self.latest |= {k: float(v) for k, v in metrics.items() if k not in self.latest}
            return
        theirs = loop.names_logged(trainer) | ({monitor} - self.latest.keys())
        self.latest |= {name: float(metrics[name]) for name in sorted(theirs) if name in metrics}
        if distributed.in_any(not math.isfinite(self.latest.get("val_loss", 0))):
            raise Diverged("validation loss", self._step)
        best = sign * self.best.get(monitor, sign * math.inf)
        if sign * self.latest.get(monitor, math.nan) < best:
            self.best = {"step": self._step, **self.latest}

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start  # type: ignore[assignment]
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def of_step(self, step: int) -> dict[str, float]:
        return self.latest if self._step == step else {}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if loop.is_resuming(trainer):
            self.best, self.latest = checkpoint[OUR_KEY]["best"], checkpoint[OUR_KEY]["scores"]
            self._step = checkpoint["global_step"]
