"""What the hooks of `GPTModule` call. Each works under any Trainer, also without our callbacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from steadygpt.engine.callbacks import description
from steadygpt.engine.callbacks.network_checks import NetworkChecks
from steadygpt.engine.callbacks.related_tokens import RelatedTokens
from steadygpt.engine.guarantees import add_callbacks
from steadygpt.engine.hardware import loss_scaler
from steadygpt.engine.loop import trainer_of
from steadygpt.engine.overrides import tokens_to_logits
from steadygpt.engine.state import state_of
from steadygpt.engine.text import text_of, tokenizer_of
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import is_head_of_features
from steadygpt.model.probe import Probe
from steadygpt.model.protocol import mean_loss
from steadygpt.runs.checkpoint import OUR_KEY, read_frozen_weights
from steadygpt.runs.kept_code import another_model


def cross_entropy(module: LightningModule, batch: Any) -> Tensor:
    """A step's first is its main loss. Whatever the step adds to that is `auxiliary_loss`."""
    loss = mean_loss(tokens_to_logits(module), batch)
    if loss.requires_grad and (trainer := trainer_of(module)):
        log = state_of(trainer).step_log
        if log.in_batch and log.main_loss is None:
            log.main_loss = loss
    return loss


def logits_at(module: LightningModule, tokens: Tensor, where: Tensor) -> Tensor:
    network = tokens_to_logits(module)
    is_sharded = hasattr(network, "reshard")  # its weights are gathered only in its `forward`
    if isinstance(network, GPT) and is_head_of_features(network) and not is_sharded:
        return network.head(network.features(tokens)[where])
    return network(tokens)[where]


def log_loss(module: LightningModule, name: str, value: Any, options: Mapping[str, Any]) -> bool:
    """False for what is left to Lightning: other names, other options, and calls outside a step."""
    trainer = trainer_of(module)
    is_scalar = isinstance(value, Tensor) and value.numel() == 1
    if not (trainer and is_scalar):
        return False
    state, is_plain = state_of(trainer), options.keys() <= {"prog_bar", "sync_dist"}
    if name == "train_loss" and (log := state.step_log).in_batch:
        # What a subclass has logged wins over the `super().training_step` that follows.
        if log.logged_loss is None or value is not log.main_loss:
            log.logged_loss = value
        return is_plain
    if (
        name == ("test_loss" if trainer.testing else "val_loss")
        and state.takes_logged_loss
        and is_plain
    ):
        state.logged_loss = value
        return True
    return False


def planned_steps(module: LightningModule) -> tuple[int, int]:
    """The run's length, and the length that it began with."""
    if (state := state_of(module.trainer)).planned:
        return state.length.steps, state.horizon
    steps = int(module.trainer.estimated_stepping_batches)
    return steps, steps


def can_fuse(module: LightningModule) -> bool:
    """Under fp16 a fused optimizer unscales the gradients itself, too late for clipping."""
    return module.device.type in ("cpu", "cuda") and loss_scaler(module.trainer) is None


def clip_gradients(
    module: LightningModule, optimizer: Optimizer, limit: float, algorithm: str | None
) -> None:
    state_of(module.trainer).step_log.clip(optimizer, limit, algorithm)


def language_model_of(module: LightningModule) -> LanguageModel:
    tokenizer, start_token = tokenizer_of(module)
    if tokenizer is None:
        raise UserError("The data has no tokenizer. Give the data module a `tokenizer` attribute.")
    text = text_of(module.trainer)
    context_length = text.context_length if text else module.hparams["context_length"]
    return LanguageModel(tokens_to_logits(module), tokenizer, context_length, start_token)


def add_core_callbacks(module: LightningModule) -> None:
    """In their declared order, which Lightning would not keep for those that a module returns."""
    settings = module.hparams
    may_share = settings["related_tokens"] is True or settings.get("optimizer") == "muon"
    add_callbacks(module.trainer, kinds=[NetworkChecks, *([RelatedTokens] if may_share else [])])


def describe(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    if OUR_KEY not in checkpoint:  # a save of the weights alone asks no callback
        description.describe(module, checkpoint)


def check_once_loaded(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """For Lightning's own ways to load. `load_from_checkpoint` asks no callback either."""
    stored = checkpoint.get(OUR_KEY, {}).get("probe")
    trainer = trainer_of(module)
    read_frozen_weights(checkpoint, Path(str(trainer.ckpt_path)) if trainer else None)
    if trainer or not stored:
        return

    def check(*_: Any) -> None:
        hook.remove()
        if not Probe(**stored).accepts_network(module):
            raise another_model("the checkpoint", checkpoint[OUR_KEY])

    hook = module.register_load_state_dict_post_hook(check)
