"""Saying so where BPE dropout or the sampled softmax is asked for, and cannot act."""

import logging
from typing import Any

from lightning.pytorch import Callback, Trainer

from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of

log = logging.getLogger(__name__)


class NoEffectNotices(Callback):
    """Both depend on the user's loader and loss, so only the run itself shows whether they act."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Warn if the loader's windows do not go through BPE dropout.

        Also note whether to watch the first step for the sampled softmax.
        """
        is_first = trainer.is_global_zero
        self._awaits_sampling = is_first and bool(pl_module.hparams.get("sampled_softmax"))
        text = text_of(trainer)
        stream = state_of(trainer).stream
        asks_for_dropout = text and vars(text.settings)["bpe_dropout"]
        # The stream describes the training loader. Its share is that of the run with BPE dropout.
        if is_first and asks_for_dropout and not (stream and stream.augmented_share):
            log.warning(
                "No effect, since it needs plain text, a BPE tokenizer and a StepSampler: "
                "data.bpe_dropout."
            )

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        """Warn after the first step if its loss has not called the sampled softmax."""
        if not self._awaits_sampling:
            return
        self._awaits_sampling = False
        estimates = [getattr(layer, "estimated_loss", None) for layer in pl_module.modules()]
        if not any(estimate and estimate.was_called for estimate in estimates):
            log.warning("No effect, since your loss takes all logits: model.sampled_softmax.")
