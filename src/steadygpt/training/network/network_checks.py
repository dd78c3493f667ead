"""Trying the network before the first step, and keeping its fast paths up to date in each.

A fast path is a quicker way to compute the same numbers, like a compiled block or another kernel.
"""

import logging
from inspect import signature
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.protocol import is_pair, shape_of
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.support.devices import require_on
from steadygpt.support.timing import stopwatch
from steadygpt.training import loop
from steadygpt.training.callbacks import require
from steadygpt.training.devices.fast_paths import PATHS, FastPaths
from steadygpt.training.devices.fast_trial import validation_shape
from steadygpt.training.network.causality import require_causal
from steadygpt.training.overrides import is_stock_module, overrides
from steadygpt.training.resume.steps import Steps
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import TextOnDisk, text_of

# The parameters times the tokens that a trial pass of our unchanged GPT may cost, by device type.
# Any other network is tried on its whole context.
TRIAL_COST_LIMITS = {"cpu": 1e8, "cuda": 1e11}
FEWEST_TRIED_TOKENS = 8

log = logging.getLogger(__name__)


class NetworkChecks(Callback):
    """Checks a `GPTModule`'s network and first batch, and looks after its fast paths.

    A run of any other module leaves it out.
    """

    def __init__(self) -> None:
        self.not_made: dict[str, str] = {}  # checks that no device could make, with the reasons
        self._has_turned_cudnn_off = False

    def state_dict(self) -> dict[str, Any]:
        return {"not_made": self.not_made} if self.not_made else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.not_made = dict(state_dict["not_made"])

    def as_recorded(self) -> dict[str, Any]:
        """Give the callback's entries of `run.json`."""
        return {"checks_not_made": self.not_made}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Turn cuDNN's attention off where it may be slow, and refuse data of another tokenizer."""
        # On an H100 torch chooses cuDNN's attention by itself, which is slow if batch shapes vary.
        # It is also turned off for a GPT, which enables it for itself once it has passed a trial.
        has_one_batch_shape = validation_shape(trainer) is not None  # true only of our plain text
        is_gpt = bool(shape_of(pl_module.network))  # only a GPT or its subclass has a shape
        is_left_to_torch = has_one_batch_shape and not is_gpt
        if torch.backends.cuda.cudnn_sdp_enabled() and not is_left_to_torch:
            torch.backends.cuda.enable_cudnn_sdp(False)
            self._has_turned_cudnn_off = True
        text = text_of(trainer)
        if text:
            _require_same_tokenizer(text, pl_module)

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Turn cuDNN's attention on again, since that switch is the whole process's."""
        if self._has_turned_cudnn_off:
            torch.backends.cuda.enable_cudnn_sdp(True)
            self._has_turned_cudnn_off = False

    on_exception = teardown

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        """Store which speed optimizations the run uses, so that it resumes with the same ones."""
        fast_paths = state_of(trainer).fast_paths
        if fast_paths:
            checkpoint.setdefault(OUR_KEY, {})["fast_paths"] = fast_paths.as_recorded()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        """Limit a resumed run to the speed optimizations that it had, so that it resumes exactly.

        If the user has changed `model.fast_gpu`, the run uses all that have just passed the trial.
        """
        state = state_of(trainer)
        proved = state.fast_paths  # the optimizations that have just been tested on this device
        recorded = checkpoint.get(OUR_KEY, {}).get("fast_paths")
        setting = pl_module.hparams["fast_gpu"]
        stored_setting = checkpoint.get("hyper_parameters", {}).get("fast_gpu", setting)
        is_same_setting = stored_setting == setting
        if loop.is_resuming(trainer) and is_same_setting and recorded and proved:
            state.fast_paths = proved.resuming(recorded)  # the paths that both have
            # The network is set up for all the proved paths, so set it up again if fewer remain.
            if state.fast_paths.taken != proved.taken:
                state.fast_paths.apply(pl_module.network, validation_shape(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Refuse a network that is not set up or looks ahead. Warn of dropped optimizations."""
        fast_paths = state_of(trainer).fast_paths
        # Our `configure_model` sets the fast paths, so None means that it has not run.
        if fast_paths is None and _needs_preparing(trainer, pl_module):
            raise UserError(
                "The network has not been compiled or sharded. "
                "End your configure_model with super().configure_model()."
            )
        # A resumed network was tried when its run began. Its checkpoint's recorded logits show
        # that it is still the same.
        if not loop.is_resuming(trainer):
            obstacle = _check_causality(trainer, pl_module)
            self.not_made = {"causality": obstacle} if obstacle else {}
            if obstacle and trainer.is_global_zero:
                log.warning("Whether the network looks ahead was not checked: it %s.", obstacle)
        if fast_paths and trainer.is_global_zero:
            for name, reason in fast_paths.left_out.items():
                log.warning("A fast path is left out: %s, since %s.", PATHS[name], reason)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Check where the weights are, look up what each step needs, and warm the network up."""
        require_on(trainer.strategy.root_device, "a weight", pl_module.parameters())
        state = state_of(trainer)
        self._fast_paths = state.fast_paths or FastPaths()
        self._steps = require(trainer, Steps)
        # Batches that come unchanged from our own loader need no check, so they count as checked.
        self._has_checked_batch = bool(state.stream and state.stream.gives_our_windows)
        # A step on zeros compiles the network. It also settles the order in which DDP adds up the
        # gradients, which an exact resume needs with three or more processes (see `dry_run`).
        needs_blank_step = self._fast_paths.compiled or trainer.world_size > 2
        if needs_blank_step:
            self._run_blank_step(trainer, pl_module)

    def _run_blank_step(self, trainer: Trainer, module: Any) -> None:
        """Run a training step on a batch of zeros, from which nothing is learned.

        Compiling happens here, so that it can be timed apart from the first step.
        """
        from steadygpt.training.resume.dry_run import dry_run, takes_blank_batch

        if not takes_blank_batch(trainer):
            return
        shape = (state_of(trainer).length.batch_size, _context_length(trainer, module))
        blank = torch.zeros(shape, dtype=torch.int64, device=module.device)
        # It is looked up now, since `dry_run` puts the lambda below in its place.
        training_step = module.training_step
        # A `training_step` takes the batch, and may take its index.
        batch = [blank, blank]  # inputs and targets
        batch_index = 0
        argument_count = len(signature(training_step).parameters)
        arguments = (batch, batch_index)[:argument_count]
        with stopwatch.during("compiling" if self._fast_paths.compiled else "first_step"):
            self._fast_paths.begin_step(module.network)  # may cache casts of the weights
            dry_run(trainer, lambda: training_step(*arguments))
            self._fast_paths.end_step(module.network)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Check each batch's device and the first one's tokens. Cache weight casts for a step."""
        if is_pair(batch):  # of inputs and targets
            require_on(trainer.strategy.root_device, "a batch", batch)
        if not self._has_checked_batch:
            from steadygpt.training.network import batch_checks

            self._has_checked_batch = True
            if is_pair(batch):
                batch_checks.require_known_tokens(batch, pl_module.hparams["vocab_size"])
            batch_checks.require_shifted_targets(pl_module, batch)
        if self._steps.begins_step:
            # If enabled, this casts the weights once per step. Autocast would do so for each batch.
            self._fast_paths.begin_step(pl_module.network)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self._fast_paths.end_step(pl_module.network)


def _require_same_tokenizer(text: TextOnDisk, module: Any) -> None:
    """Refuse a text whose token ids would mean something else to the network, or be too many."""
    # Tokenizers are compared by their JSON. Only a model of `init_from` brings a tokenizer.
    expected_json = module.weights_source.tokenizer
    kind = text.corpus.example_kind
    if expected_json and kind:
        # Examples like chats may add special tokens to the data's tokenizer. Add them here too.
        base_tokenizer = Tokenizer(expected_json).with_conventions(text.conventions)
        expected_json = kind.tokenizer_for(base_tokenizer).definition
    is_different = expected_json is not None and expected_json != text.corpus.tokenizer.definition
    has_too_many_tokens = text.vocab_size > module.hparams["vocab_size"]
    if is_different or has_too_many_tokens:
        raise UserError(
            "The data's tokenizer is not the network's. Pass `vocab_size=data.vocab_size`, "
            "and with `init_from` give the data module the same name as its `tokenizer`."
        )


def _needs_preparing(trainer: Trainer, module: Any) -> bool:
    """Tell whether the user has asked for something that only our `configure_model` does."""
    is_speed_asked = module.hparams["compile"] is True or module.hparams["fast_gpu"] is True
    return is_speed_asked or hasattr(trainer.strategy, "shard")  # only FSDP has that method


def _context_length(trainer: Trainer, module: Any) -> int:
    """Return the length of our text's sequences, or for other data, the module's own setting."""
    text = text_of(trainer)
    return text.context_length if text else module.hparams["context_length"]


def _check_causality(trainer: Trainer, module: Any) -> str | None:
    """Refuse a network that looks ahead. Return the reason if the check could not be made.

    None means that the network has passed, or is not meant to predict the next token. Our own GPT
    is tried too, since its source may have been edited.
    """
    network = module.network
    is_gpt = bool(shape_of(network))
    # The user's own step on the user's own network may train for anything, like classification.
    may_have_other_task = overrides(module, "training_step") and not is_gpt
    if may_have_other_task or getattr(network, "may_look_ahead", False):
        return None
    text = text_of(trainer)
    vocab_size = text.vocab_size if text else module.hparams["vocab_size"]
    length = _context_length(trainer, module)
    if is_stock_module(module):  # no part has been added or replaced
        # Our GPT takes any length, so a large GPT is tried on a short sequence to save time. A pass
        # costs its parameters times its tokens.
        cost_limit = TRIAL_COST_LIMITS.get(
            trainer.strategy.root_device.type, TRIAL_COST_LIMITS["cpu"]
        )
        parameter_count = sum(weight.numel() for weight in network.parameters())
        affordable_tokens = int(cost_limit / parameter_count)
        short_length = max(affordable_tokens, FEWEST_TRIED_TOKENS)
        length = min(length, short_length)
    return require_causal(module, vocab_size, length, trainer.precision_plugin.forward_context)
