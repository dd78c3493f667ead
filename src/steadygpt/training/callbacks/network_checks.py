"""Trying the network before the first step, and keeping its fast paths up to date in each."""

import logging
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from steadygpt.data.chat_template import ready_for_chats
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.protocol import is_pair, is_stock, shape_of
from steadygpt.support.devices import require_on
from steadygpt.support.timing import stopwatch
from steadygpt.training.callbacks import Order, need, overrides
from steadygpt.training.callbacks.steps import Steps, dry_run
from steadygpt.training.datamodule import text_of
from steadygpt.training.fast_paths import FastPaths
from steadygpt.training.seeding import reseed

log = logging.getLogger(__name__)


class NetworkChecks(Callback):
    """For a `GPTModule`."""

    order = Order.PLAN

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if text := text_of(trainer):
            base = pl_module.base_tokenizer
            if base and text.corpus.card.has_chats:
                base = ready_for_chats(
                    Tokenizer(base).with_conventions(text.conventions)
                ).definition
            another = base not in (None, text.corpus.tokenizer.definition)
            if another or text.vocab_size > pl_module.hparams["vocab_size"]:
                raise UserError(
                    "The data's tokenizer is not the network's. Pass `vocab_size=data.vocab_size`, "
                    "and with `init_from` give the data module the same name as its `tokenizer`."
                )
            settings = pl_module.hparams
            if settings["lora_rank"] and settings["lora_tokens"] is None and text.new_tokens:
                raise UserError(
                    "The chat template's tokens are new to this model, and LoRA would leave them "
                    f"untrained. Pass `lora_tokens={text.new_tokens}`."
                )

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        settings, network, text = pl_module.hparams, pl_module.network, text_of(trainer)
        is_asked = settings["compile"] is True or settings["fast_gpu"]
        if pl_module.fast_paths is None and (is_asked or hasattr(trainer.strategy, "shard")):
            raise UserError(
                "The network has not been compiled or sharded. "
                "End your configure_model with super().configure_model()."
            )
        own_forward = overrides(pl_module, "forward")
        is_used_otherwise = overrides(pl_module, "training_step") and not shape_of(network)
        if (own_forward or not is_stock(network)) and not is_used_otherwise:
            vocab_size = text.vocab_size if text else settings["vocab_size"]
            context = text.context_length if text else settings["context_length"]
            with trainer.precision_plugin.forward_context():
                check_network(pl_module, vocab_size, context, trainer.strategy.root_device)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        require_on(trainer.strategy.root_device, "a weight", pl_module.parameters())
        fast = self._fast = pl_module.fast_paths or FastPaths()
        self._has_seen_tokens = text_of(trainer) is not None
        if (fast.compiled or trainer.world_size > 2) and not overrides(pl_module, "training_step"):
            text = text_of(trainer)
            context = text.context_length if text else pl_module.hparams["context_length"]
            size = need(trainer, Steps).length.batch_size, context
            blank = torch.zeros(size, dtype=torch.int64, device=pl_module.device)
            # Compiling happens here, so that it can be timed apart from the first step.
            with stopwatch.during("compiling" if fast.compiled else "first_step"):
                fast.begin_step(pl_module.network)
                dry_run(trainer, lambda: pl_module.loss([blank, blank]))
                fast.end_step(pl_module.network)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if is_pair(batch):
            require_on(trainer.strategy.root_device, "a batch", batch)
            if not self._has_seen_tokens:
                _check_tokens(batch, pl_module.hparams["vocab_size"])
                self._has_seen_tokens = True
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._fast.begin_step(pl_module.network)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self._fast.end_step(pl_module.network)


def _check_tokens(batch: list[Tensor], vocab_size: int) -> None:
    if (largest := max(int(half.max()) for half in batch)) >= vocab_size:
        raise UserError(
            f"The first batch holds the token {largest}, and the vocabulary has {vocab_size}. "
            "Raise vocab_size."
        )


def check_network(
    module: LightningModule, vocab_size: int, context_length: int, device: torch.device
) -> None:
    """Refuse the wrong shape, and warn if a logit depends on a later token.

    Only a warning, since some networks, like experts with a capacity, do so by design.
    """
    half = context_length // 2
    tokens = torch.arange(context_length, device=device).unsqueeze(0) % vocab_size
    other_end = torch.cat([tokens[:, :half], (tokens[:, half:] + 1) % vocab_size], dim=1)
    first, second = (_logits(module, window, vocab_size) for window in (tokens, other_end))
    rounding = max(1e-4, 4 * torch.finfo(first.dtype).eps) * first.abs().max()
    if ((first - second)[:, :half].abs() > rounding).any():
        log.warning(
            "model.network is not causal: a later token changes an earlier logit. It can read what "
            "it is to predict, so its loss will look far too good. Mask its attention, pad its "
            "convolutions on the left alone, and run its recurrence forward only."
        )


@torch.no_grad()
def _logits(module: nn.Module, tokens: Tensor, vocab_size: int) -> Tensor:
    modes = [(layer, layer.training) for layer in module.modules()]
    reseed(tokens.device, -1)  # the same draws for both windows, if it draws in evaluation too
    logits = module.eval()(tokens)
    for layer, training in modes:
        layer.training = training
    if reshard := getattr(module.network, "reshard", None):  # FSDP leaves the root gathered
        reshard()
    found = tuple(logits.shape) if isinstance(logits, Tensor) else None
    # More columns than tokens are padding.
    if not (found and found[:-1] == tokens.shape and found[-1] >= vocab_size):
        gave = f"a tensor of shape {found}" if found else f"a {type(logits).__name__}"
        raise UserError(
            f"model.network turned tokens of shape {tuple(tokens.shape)} into {gave}. Make it "
            f"return logits (batch, time, vocabulary), here {(*tokens.shape, vocab_size)}."
        )
    return logits
