"""Trying the network before the first step, and keeping its fast paths up to date in each."""

import logging
from inspect import signature
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.protocol import is_pair, shape_of
from steadygpt.runs.checkpoint import OUR_KEY
from steadygpt.support.devices import require_on
from steadygpt.support.timing import stopwatch
from steadygpt.training import loop
from steadygpt.training.callbacks import require
from steadygpt.training.devices.fast_paths import PATHS, FastPaths
from steadygpt.training.devices.fast_trial import validation_shape
from steadygpt.training.network.causality import require_causal
from steadygpt.training.overrides import is_stock_module, overrides
from steadygpt.training.resume.steps import Steps, dry_run, takes_blank_batch
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of

# Parameters times tokens, for each pass that tries the stock GPT. Others need their whole context.
TRIED_SIZE, FEWEST_TRIED_TOKENS = {"cpu": 1e8, "cuda": 1e11}, 8

log = logging.getLogger(__name__)


class NetworkChecks(Callback):
    """For a `GPTModule`, so a run of any other module leaves it out."""

    def __init__(self) -> None:
        self.not_made: dict[str, str] = {}  # checks that no device could make, with the reasons
        self._has_turned_cudnn_off = False

    def state_dict(self) -> dict[str, Any]:
        return {"not_made": self.not_made} if self.not_made else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.not_made = dict(state_dict["not_made"])

    def as_recorded(self) -> dict[str, Any]:
        """Give its entries of `run.json`."""
        return {"checks_not_made": self.not_made}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        # On an H100 torch takes cuDNN's attention by itself, for any shape. The GPT takes it only
        # as a fast path, and another network only for batches of one shape.
        is_left_to_torch = validation_shape(trainer) and not shape_of(pl_module.network)
        if torch.backends.cuda.cudnn_sdp_enabled() and not is_left_to_torch:
            torch.backends.cuda.enable_cudnn_sdp(False)
            self._has_turned_cudnn_off = True
        if text := text_of(trainer):
            base = pl_module.weights_source.tokenizer
            if base and (kind := text.corpus.example_kind):
                inherited = Tokenizer(base).with_conventions(text.conventions)
                base = kind.tokenizer_for(inherited).definition
            another = base not in (None, text.corpus.tokenizer.definition)
            if another or text.vocab_size > pl_module.hparams["vocab_size"]:
                raise UserError(
                    "The data's tokenizer is not the network's. Pass `vocab_size=data.vocab_size`, "
                    "and with `init_from` give the data module the same name as its `tokenizer`."
                )

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._has_turned_cudnn_off:
            torch.backends.cuda.enable_cudnn_sdp(True)
            self._has_turned_cudnn_off = False

    on_exception = teardown

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        if fast := state_of(trainer).fast_paths:
            checkpoint.setdefault(OUR_KEY, {})["fast_paths"] = fast.as_recorded()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        """A resumed run keeps its fast paths, unless `fast_gpu` itself has been changed."""
        state = state_of(trainer)
        recorded, fast = checkpoint.get(OUR_KEY, {}).get("fast_paths"), state.fast_paths
        setting = pl_module.hparams["fast_gpu"]
        is_same = checkpoint.get("hyper_parameters", {}).get("fast_gpu", setting) == setting
        if loop.is_resuming(trainer) and recorded and fast and is_same:
            state.fast_paths = fast.resuming(recorded)
            if state.fast_paths.taken != fast.taken:
                state.fast_paths.apply(pl_module.network, validation_shape(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        settings, fast = pl_module.hparams, state_of(trainer).fast_paths
        is_asked = settings["compile"] is True or settings["fast_gpu"] is True
        if fast is None and (is_asked or hasattr(trainer.strategy, "shard")):
            raise UserError(
                "The network has not been compiled or sharded. "
                "End your configure_model with super().configure_model()."
            )
        if not loop.is_resuming(trainer):  # its probe says that it is the network that was tried
            reason = _try_network(trainer, pl_module)
            self.not_made = {"causality": reason} if reason else {}
            if reason and trainer.is_global_zero:
                log.warning("Whether the network looks ahead was not checked: it %s.", reason)
        if fast and trainer.is_global_zero:
            for name, reason in fast.left_out.items():
                log.warning("A fast path is left out: %s, since %s.", PATHS[name], reason)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        require_on(trainer.strategy.root_device, "a weight", pl_module.parameters())
        fast = self._fast = state_of(trainer).fast_paths or FastPaths()
        self._feed = require(trainer, Steps)
        stream = state_of(trainer).stream
        self._has_seen_batch = bool(stream and stream.gives_our_windows)  # which need no check
        if (fast.compiled or trainer.world_size > 2) and takes_blank_batch(trainer):
            text = text_of(trainer)
            context = text.context_length if text else pl_module.hparams["context_length"]
            size = state_of(trainer).length.batch_size, context
            blank = torch.zeros(size, dtype=torch.int64, device=pl_module.device)
            step, arguments = pl_module.training_step, ([blank, blank], 0)
            # Compiling happens here, so that it can be timed apart from the first step.
            with stopwatch.during("compiling" if fast.compiled else "first_step"):
                fast.begin_step(pl_module.network)
                dry_run(trainer, lambda: step(*arguments[: len(signature(step).parameters)]))
                fast.end_step(pl_module.network)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if is_pair(batch):
            require_on(trainer.strategy.root_device, "a batch", batch)
        if not self._has_seen_batch:
            from steadygpt.training.network import batch_checks

            self._has_seen_batch = True
            if is_pair(batch):
                batch_checks.require_known_tokens(batch, pl_module.hparams["vocab_size"])
            batch_checks.require_shifted_targets(pl_module, batch)
        if self._feed.begins_step:
            self._fast.begin_step(pl_module.network)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self._fast.end_step(pl_module.network)


def _try_network(trainer: Trainer, module: Any) -> str | None:
    """Refuse a network that looks ahead, or give the reason why it could not be tried.

    The stock GPT is tried too, since its source may have been edited.
    """
    network, text = module.network, text_of(trainer)
    is_used_otherwise = overrides(module, "training_step") and not shape_of(network)
    if is_used_otherwise or getattr(network, "may_look_ahead", False):
        return None
    vocab_size = text.vocab_size if text else module.hparams["vocab_size"]
    length = text.context_length if text else module.hparams["context_length"]
    if is_stock_module(module):
        size = TRIED_SIZE.get(trainer.strategy.root_device.type, TRIED_SIZE["cpu"])
        affordable = int(size / sum(weight.numel() for weight in network.parameters()))
        length = min(length, max(affordable, FEWEST_TRIED_TOKENS))
    return require_causal(module, vocab_size, length, trainer.precision_plugin.forward_context)
