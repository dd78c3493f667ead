"""Refusing LoRA that would leave new tokens untrained, where no command line chooses for it.

A chat template may add tokens to the model. LoRA freezes the embedding, so their rows train only if
`lora_tokens` lists them. The command line fills that in, and a Python user must.
"""

from typing import Any

from lightning.pytorch import Callback, Trainer

from steadygpt.errors import UserError
from steadygpt.training.text.on_disk import text_of


class NewTokensCheck(Callback):
    """For a Trainer of the user's own, whose module is built before it meets the text."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Refuse a module that has adapters, and has not been told which tokens are new."""
        settings = pl_module.hparams
        # The default () tells a module without this setting from one that has left it at None.
        are_tokens_unstated = settings.get("lora_rank") and settings.get("lora_tokens", ()) is None
        text = text_of(trainer)
        if are_tokens_unstated and text and text.new_tokens:
            raise UserError(
                "The chat template's tokens are new to this model, and LoRA would leave them "
                f"untrained. Pass `lora_tokens={text.new_tokens}`."
            )
