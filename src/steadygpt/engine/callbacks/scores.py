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
from steadygpt.engine.callbacks import Order
from steadygpt.engine.datasets import ScoringWindows
from steadygpt.engine.overrides import has_hook, overrides
from steadygpt.engine.source_scores import SourceSums
from steadygpt.engine.state import state_of
from steadygpt.engine.step_log import log_scalars, offer_to_callbacks
from steadygpt.errors import Diverged
from steadygpt.model.protocol import is_pair, scored_count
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

    def update(self, summed_loss: Tensor, tokens: Tensor, byte_count: float) -> None:
        self.nats += summed_loss.cpu().double()
        self.tokens += tokens.cpu().double()
        self.bytes += byte_count

    def compute(self) -> dict[str, Tensor]:
        loss = self.nats / self.tokens
        bits = {"bits_per_byte": self.nats / self.bytes / math.log(2)} if self.bytes else {}
        return {"loss": loss, "perplexity": loss.exp()} | bits


class Scores(Callback):
    """Sums up the losses of `validation_step` and `test_step`, and logs them.

    Each is the mean over its batch's scored tokens. A name that the module logs is left to it.
    """

    order = Order.METRICS

    def __init__(self) -> None:
        self._returned, self._logged = TextScores(), TextScores()
        self._sources: SourceSums | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not trainer.global_step:
            state_of(trainer).best = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._returned.reset()
        self._logged.reset()
        state_of(trainer).scores = {}
        self._sources = None if trainer.testing else SourceSums.of(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        state, loader = state_of(trainer), _loader_of(trainer)
        is_ours = not overrides(pl_module, "test_step" if trainer.testing else "validation_step")
        is_only_loader = not isinstance(loader, list | tuple | Mapping)
        state.takes_logged_loss = is_ours or (is_pair(batch) and is_only_loader)
        state.logged_loss = None
        if is_ours and is_pair(batch) and isinstance(batch, list):
            _mask_repeated_item(loader, batch, batch_idx)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any
    ) -> None:
        """A step of the user's own only has to return its loss."""
        state = state_of(trainer)
        state.takes_logged_loss, logged = False, state.logged_loss
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            loss = logged
        if loss is None:
            return
        tokens = scored_count(batch).cpu()
        windows = getattr(_loader_of(trainer), "dataset", None)
        has_bytes = isinstance(windows, ScoringWindows) and is_pair(batch)
        byte_count = windows.scored_bytes(batch[1]) if windows and has_bytes else 0
        for sums, mean in (
            (self._returned, loss),
            (self._logged, loss if logged is None else logged),
        ):
            summed = mean.detach().cpu().double().reshape(()) * tokens if tokens else tokens
            sums.update(summed, tokens, byte_count)
        if self._sources and is_pair(batch):
            self._sources.add(trainer, batch, loss)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._returned.update_called:
            return
        part, hook = ("test", "test") if trainer.testing else ("val", "validation")
        sums = self._returned.compute() | {"loss": self._logged.compute()["loss"]}
        if getattr(pl_module, "takes_pairs", False):  # whose loss is no cross-entropy
            del sums["perplexity"]
        named, taken = (
            {f"{part}_{k}": float(v) for k, v in sums.items()},
            loop.names_logged(trainer),
        )
        scores = {name: value for name, value in named.items() if name not in taken}
        trainer.progress_bar_metrics.update(scores)
        if trainer.state.fn != "fit" and not has_hook(pl_module, f"on_{hook}_epoch_end"):
            # So that `trainer.validate` returns them. The largest of equal values is not rounded.
            pl_module.log_dict(scores, batch_size=1, sync_dist=True, reduce_fx="max")
        scores |= self._sources.losses() if self._sources else {}
        state_of(trainer).scores = scores
        offer_to_callbacks(trainer, scores)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        state, metrics = state_of(trainer), trainer.callback_metrics
        scores, monitor, sign = state.scores, state.monitor, state.sign
        log_scalars(trainer, scores)
        state.scored_step = trainer.global_step
        if trainer.state.fn != "fit":
            scores |= {name: float(value) for name, value in metrics.items() if name not in scores}
            return
        theirs = loop.names_logged(trainer) | ({monitor} - scores.keys())
        scores |= {name: float(metrics[name]) for name in sorted(theirs) if name in metrics}
        if distributed.in_any(not math.isfinite(scores.get("val_loss", 0))):
            raise Diverged("validation loss", trainer.global_step)
        best = sign * state.best.get(monitor, sign * math.inf)
        if sign * scores.get(monitor, math.nan) < best:
            earlier_best = state.best
            state.best = {"step": trainer.global_step, **scores}
            if "val_loss" in earlier_best:  # by which the verdict sees a trend
                state.best["earlier_val_loss"] = earlier_best["val_loss"]
        if "val_loss" in state.best:
            log_scalars(trainer, {"best_val_loss": state.best["val_loss"]})

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start  # type: ignore[assignment]
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if loop.is_resuming(trainer):
            state, ours = state_of(trainer), checkpoint[OUR_KEY]
            state.best, state.scores = ours["best"], ours["scores"]
            state.scored_step = checkpoint["global_step"]


def _loader_of(trainer: Trainer) -> Any:
    return trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders


def _mask_repeated_item(loader: Any, batch: list[Tensor], batch_idx: int) -> None:
    """A DistributedSampler evens out the processes' shares with one."""
    if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):
        taken = batch_idx * (loader.batch_size or 0) + len(batch[1])
        if (taken - 1) * sampler.num_replicas + sampler.rank >= len(sampler.dataset):  # type: ignore[arg-type]
            batch[1] = batch[1].to(torch.int64, copy=True)
            batch[1][-1] = PADDING
