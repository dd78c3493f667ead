"""Keeping the scores of the latest validation and of the best."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from steadygpt.data.tokens.windows import PADDING
from steadygpt.errors import Diverged
from steadygpt.model.protocol import is_pair, scored_count
from steadygpt.runs.checkpoint import OUR_KEY
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import find
from steadygpt.training.checkpoints.keeping import TopK
from steadygpt.training.logs.step_log import log_scalars, not_logged, offer_to_callbacks
from steadygpt.training.overrides import has_hook, is_gpt_module, overrides
from steadygpt.training.scores.metrics import NatsPerUnit, held_out_loader
from steadygpt.training.scores.source_scores import SourceSums


class Scores(Callback):
    """Notes what each validation has logged, and adds each source's loss in a mixture.

    For a `validation_step` or `test_step` of the user's own, it logs what that leaves out: the mean
    of the losses that it returns, and the perplexity and bits per byte of the logits.
    """

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self.latest_step = -1
        self.best: dict[str, float] = {}  # its `step` and its scores
        self.monitor = "val_loss"
        self._sign = 1  # so that the lowest product is best
        self._returned_loss = NatsPerUnit()
        self._sources: SourceSums | None = None

    def of_step(self, step: int) -> dict[str, float]:
        """Return the scores of the weights after that step, if they are the latest."""
        return self.latest if self.latest_step == step else {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if top_k := find(trainer, TopK):
            self.monitor = str(top_k.monitor)
            self._sign = top_k.sign
        if stage == "fit" and not trainer.global_step:
            self.best = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.latest = {}
        self._returned_loss.reset()
        step = "test_step" if trainer.testing else "validation_step"
        self._is_own_step = overrides(pl_module, step)
        self._has_metrics = is_gpt_module(pl_module)
        self._sources = None if trainer.testing else SourceSums.of(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        if self._has_metrics:
            if batch_idx == 0:  # each of several loaders is scored apart
                pl_module.held_out_scores.reset()
            self._batches_scored = pl_module.held_out_scores["loss"].update_count
        if is_pair(batch):
            if isinstance(batch, list) and not self._is_own_step:
                _mask_repeated_item(held_out_loader(trainer), batch, batch_idx)
            loop.weigh_logged_means(trainer, int(scored_count(batch)))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *args: Any
    ) -> None:
        returned = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(returned, Tensor) and returned.numel() == 1:
            count = int(scored_count(batch))
            self._returned_loss.update(float(returned) * count if count else 0.0, count)
        if not (self._has_metrics and is_pair(batch) and batch[0].ndim == 2):
            return  # it holds no next tokens, like a batch of preferences
        if pl_module.held_out_scores["loss"].update_count == self._batches_scored:
            if getattr(pl_module.network, "may_look_ahead", False):
                return
            with trainer.precision_plugin.val_step_context():
                returned = pl_module.score(batch)
        elif self._is_own_step:
            returned = None  # it may be any other loss
        if self._sources:
            self._sources.add(trainer, batch, returned)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        prefix = "test_" if trainer.testing else "val_"
        metrics = {}
        if self._has_metrics and not isinstance(held_out_loader(trainer), list | tuple | Mapping):
            metrics = pl_module.held_out_scores.named(prefix)
        if self._returned_loss.update_called:
            metrics[prefix + "loss"] = self._returned_loss
        taken = loop.names_logged(trainer)
        left_out = {name: each.compute() for name, each in metrics.items() if name not in taken}
        self.latest = {name: float(value) for name, value in left_out.items()}
        hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
        if trainer.state.fn != "fit" and not has_hook(pl_module, hook):  # which may log them next
            # So that `trainer.validate` returns them. The largest of equal values is not rounded.
            pl_module.log_dict(self.latest, batch_size=1, sync_dist=True, reduce_fx="max")
        self.latest |= self._sources.losses() if self._sources else {}
        offer_to_callbacks(trainer, self.latest)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        log_scalars(trainer, self.latest)
        metrics = trainer.callback_metrics
        names = loop.names_logged(trainer) | {self.monitor}
        if trainer.state.fn != "fit":
            names = set(metrics)
        logged = {name: float(value) for name, value in metrics.items() if name in names}
        self.latest = logged | not_logged(trainer, self.latest)
        self.latest_step = trainer.global_step
        if trainer.state.fn == "fit":
            if distributed.in_any(not math.isfinite(self.latest.get("val_loss", 0))):
                raise Diverged("validation loss", trainer.global_step)
            self._keep_if_best()
            if "val_loss" in self.best:  # for TensorBoard's table of settings
                log_scalars(trainer, {"best_val_loss": self.best["val_loss"]})

    def _keep_if_best(self) -> None:
        earlier = self.best
        to_beat = self._sign * earlier.get(self.monitor, self._sign * math.inf)
        if self._sign * self.latest.get(self.monitor, math.nan) < to_beat:
            self.best = {"step": self.latest_step, **self.latest}
            if "val_loss" in earlier:  # by which the verdict sees a trend
                self.best["earlier_val_loss"] = earlier["val_loss"]

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start  # type: ignore[assignment]
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if loop.is_resuming(trainer):
            self.best = checkpoint[OUR_KEY]["best"]
            self.latest = checkpoint[OUR_KEY]["scores"]
            self.latest_step = checkpoint["global_step"]


def _mask_repeated_item(loader: Any, batch: list[Tensor], batch_idx: int) -> None:
    """Leave unscored the item with which a DistributedSampler evens out the processes' shares."""
    sampler: Any = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return
    taken = batch_idx * (loader.batch_size or 0) + len(batch[1])
    last_item = (taken - 1) * sampler.num_replicas + sampler.rank
    if last_item >= len(sampler.dataset):  # type: ignore[arg-type]
        batch[1] = batch[1].long().clone()
        batch[1][-1] = PADDING
