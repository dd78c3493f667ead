"""Saying so where BPE dropout or the sampled softmax is asked for, and cannot act."""

import logging
from typing import Any

from lightning.pytorch import Callback, Trainer

from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of

log = logging.getLogger(__name__)


class NoEffectNotices(Callback):
    """Warns if BPE dropout or the sampled softmax is turned on, and has no effect.

    A user's own loader or loss may bypass them, which shows only once the run has started.
    """

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Warn if BPE dropout is on, but the training loader does not apply it.

        Also note whether to watch the first step for the sampled softmax.
        """
        is_rank_zero = trainer.is_global_zero  # only one process warns
        self._must_check_softmax = is_rank_zero and bool(pl_module.hparams.get("sampled_softmax"))
        text = text_of(trainer)  # None unless the data module is a `TextDataModule`
        asks_for_dropout = text and vars(text.settings)["bpe_dropout"]
        stream = state_of(trainer).stream  # describes the training loader
        loader_applies_dropout = stream and stream.augmented_share  # 0 without augmentation
        if is_rank_zero and asks_for_dropout and not loader_applies_dropout:
            log.warning(
                "No effect, since it needs plain text, a BPE tokenizer and a StepSampler: "
                "data.bpe_dropout."
            )

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        """Warn after the first step if its loss has not called the sampled softmax."""
        if not self._must_check_softmax:
            return
        self._must_check_softmax = False
        # The sampled softmax is installed as the head's `estimated_loss`.
        softmaxes = [getattr(layer, "estimated_loss", None) for layer in pl_module.modules()]
        if not any(softmax and softmax.was_called for softmax in softmaxes):
            log.warning("No effect, since your loss takes all logits: model.sampled_softmax.")
