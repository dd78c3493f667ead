"""Keeping the scores of the latest validation and of the best."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from steadygpt.data.tokens.windows import PADDING
from steadygpt.errors import Diverged
from steadygpt.model.protocol import is_pair, scored_count
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import find
from steadygpt.training.checkpoints.keeping import TopK
from steadygpt.training.logs.step_log import log_scalars, not_logged, offer_to_callbacks
from steadygpt.training.overrides import has_hook, is_gpt_module, overrides
from steadygpt.training.scores.metrics import NatsPerUnit, held_out_loader
from steadygpt.training.text.datasets import ScoringWindows
from steadygpt.training.text.on_disk import text_of

if TYPE_CHECKING:
    from steadygpt.training.scores.source_sums import SourceSums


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
        self._sign = 1  # or -1 if a higher score is better, so that the lowest product is best
        self._returned_loss = NatsPerUnit()  # the mean of what the module's step returns
        self._sources: SourceSums | None = None

    def of_step(self, step: int) -> dict[str, float]:
        """Return the latest validation's scores if it ran at `step`, and else an empty dict."""
        return self.latest if self.latest_step == step else {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Rank by the same metric as the checkpoints, and begin a new run with no best."""
        top_k = find(trainer, TopK)
        if top_k:
            self.monitor = str(top_k.monitor)
            self._sign = top_k.sign
        if stage == "fit" and not trainer.global_step:
            self.best = {}

    # A validation or a test

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Reset the scores and the sums per data source, and note how the module scores a batch."""
        self.latest = {}
        self._returned_loss.reset()
        step_method = "test_step" if trainer.testing else "validation_step"
        self._is_users_step = overrides(pl_module, step_method)
        self._has_held_out_scores = is_gpt_module(pl_module)
        self._sources = None if trainer.testing else _begin_source_sums(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        """Weight the batch in logged means by its unmasked targets, and mask any duplicate item."""
        if self._has_held_out_scores:
            if batch_idx == 0:  # each of several loaders is scored apart
                pl_module.held_out_scores.reset()
            # At the batch's end, this count shows whether the module's step has scored it.
            self._updates_before_batch = pl_module.held_out_scores["loss"].update_count
        if is_pair(batch):  # of inputs and targets
            # A sampler may repeat an item, so that all processes get equally many. Masking the
            # repeat replaces `batch[1]`, which needs a list. A user's own step gets no mask.
            if isinstance(batch, list) and not self._is_users_step:
                _mask_repeated_item(held_out_loader(trainer), batch, batch_idx)
            loop.weigh_logged_means(trainer, int(scored_count(batch)))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *args: Any
    ) -> None:
        """Add up the loss that the step returned, and score the batch if the step has not."""
        returned_loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(returned_loss, Tensor) and returned_loss.numel() == 1:
            tokens = int(scored_count(batch))
            # With no scored tokens, the returned mean may be NaN.
            summed_loss = float(returned_loss) * tokens if tokens else 0.0
            self._returned_loss.update(summed_loss, tokens)

        # Only inputs and targets of the shape (batch, time) have next tokens to score.
        if not (self._has_held_out_scores and is_pair(batch) and batch[0].ndim == 2):
            return
        updates_after_batch = pl_module.held_out_scores["loss"].update_count
        step_has_scored = updates_after_batch != self._updates_before_batch
        # Find the batch's cross-entropy, for the sums by source. None means that it is unknown.
        if step_has_scored:  # a user's own step may return some other kind of loss
            cross_entropy = None if self._is_users_step else returned_loss
        elif getattr(pl_module.network, "may_look_ahead", False):
            return  # such a network sees the next token, so that score would mean nothing
        else:
            with trainer.precision_plugin.val_step_context():
                cross_entropy = pl_module.score(batch)
        if self._sources:
            self._sources.add(trainer, batch, cross_entropy)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Compute the scores that the module has not logged, for callbacks to monitor."""
        self.latest = self._scores_not_logged(trainer, pl_module)
        hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
        module_may_log_them = has_hook(pl_module, hook)  # the module's hook runs after this one
        if trainer.state.fn != "fit" and not module_may_log_them:
            # `trainer.validate` returns only what is logged. All processes have the same values, so
            # "max" keeps the values exact, where a mean could round them.
            pl_module.log_dict(self.latest, batch_size=1, sync_dist=True, reduce_fx="max")
        if self._sources:
            self.latest |= self._sources.losses()
        offer_to_callbacks(trainer, self.latest)

    def _scores_not_logged(self, trainer: Trainer, module: Any) -> dict[str, float]:
        """Compute the loss, perplexity and bits per byte, except any that the module has logged."""
        prefix = "test_" if trainer.testing else "val_"
        # With several loaders, the module's metrics hold only the last loader's scores.
        has_one_loader = not isinstance(held_out_loader(trainer), list | tuple | Mapping)
        metrics = {}
        if self._has_held_out_scores and has_one_loader:
            metrics = module.held_out_scores.named(prefix)
        # The mean of the losses that the step has returned wins over the module's own metric.
        if self._returned_loss.update_called:
            metrics[prefix + "loss"] = self._returned_loss
        logged = loop.names_logged(trainer)
        return {name: float(metrics[name].compute()) for name in metrics if name not in logged}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log this callback's scores, and merge them with the module's into `latest`."""
        if trainer.sanity_checking:
            return
        log_scalars(trainer, self.latest)
        # Where both have a score of the same name, the module's is kept.
        self.latest = self._logged_scores(trainer) | not_logged(trainer, self.latest)
        self.latest_step = trainer.global_step
        if trainer.state.fn != "fit":
            return
        if distributed.in_any(not math.isfinite(self.latest.get("val_loss", 0))):
            raise Diverged("validation loss", trainer.global_step)
        self._keep_if_best()
        if "val_loss" in self.best:  # for TensorBoard's table of settings
            log_scalars(trainer, {"best_val_loss": self.best["val_loss"]})

    def _logged_scores(self, trainer: Trainer) -> dict[str, float]:
        """Return what this validation has logged, and the monitored metric."""
        metrics = trainer.callback_metrics  # during `fit`, training's are among them
        if trainer.state.fn == "fit":
            # `names_logged` covers only the running loop, and training may have logged the monitor.
            names = loop.names_logged(trainer) | {self.monitor}
        else:
            names = set(metrics)
        return {name: float(value) for name, value in metrics.items() if name in names}

    def _keep_if_best(self) -> None:
        """Make the latest scores the best, if their monitored metric beats the best so far."""
        if self.monitor not in self.latest:
            return
        previous = self.best
        to_beat = self._sign * previous[self.monitor] if self.monitor in previous else math.inf
        if self._sign * self.latest[self.monitor] < to_beat:
            self.best = {"step": self.latest_step, **self.latest}
            if "val_loss" in previous:  # which shows how fast the loss was still falling
                self.best["earlier_val_loss"] = previous["val_loss"]

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start  # type: ignore[assignment]
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take the best and the latest scores from the checkpoint that a run resumes."""
        if loop.is_resuming(trainer):
            self.best = checkpoint[OUR_KEY]["best"]
            self.latest = checkpoint[OUR_KEY]["scores"]
            self.latest_step = checkpoint["global_step"]


def _begin_source_sums(trainer: Trainer) -> "SourceSums | None":
    """Begin summing the loss per source. None unless a `TextDataModule` mixes several sources."""
    text = text_of(trainer)
    dataset = getattr(trainer.val_dataloaders, "dataset", None)
    if not (text and isinstance(dataset, ScoringWindows) and len(text.card.sources) > 1):
        return None
    from steadygpt.training.scores.source_sums import SourceSums

    return SourceSums.of(trainer, text.card)


def _mask_repeated_item(loader: Any, batch: list[Tensor], batch_idx: int) -> None:
    """Mask the targets of a duplicate item that a DistributedSampler has added as padding.

    For 5 items on 2 processes, the sampler gives out (0, 2, 4) and (1, 3, 0). Without the mask,
    item 0 would be scored twice.
    """
    sampler: Any = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return
    targets = batch[1]
    # Only the batch's last item can be a duplicate. Find its place in the sampler's whole order.
    items_before_batch = batch_idx * (loader.batch_size or 0)
    place_in_process = items_before_batch + len(targets) - 1
    place_in_all_processes = place_in_process * sampler.num_replicas + sampler.rank
    if place_in_all_processes >= len(sampler.dataset):  # type: ignore[arg-type]
        masked = targets.long().clone()
        masked[-1] = PADDING
        batch[1] = masked
