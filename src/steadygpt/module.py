"""The LightningModule: a network, its loss and metrics, and the recipe that trains it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from steadygpt import optim
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.protocol import inputs_and_targets, scored_count
from steadygpt.settings import ModelSettings
from steadygpt.training import distributed, optimizers
from steadygpt.training.checkpoints import description
from steadygpt.training.devices.fused_loss import may_fuse_loss
from steadygpt.training.network.building import build_network, language_model_of, prepare_network
from steadygpt.training.network.parameters import parameters_of
from steadygpt.training.scores.metrics import StepLoss, TextScores, scored_bytes
from steadygpt.training.state import planned_steps, state_of

Batch = Sequence[Tensor]  # inputs and targets, each (batch, time). A target of -100 is not scored


class GPTModule(LightningModule):
    """The network and its recipe. `ModelSettings` has the keyword arguments.

    Args:
        vocab_size: The number of tokens. On the command line it comes from the data.
        context_length: Tokens in a sequence. On the command line it comes from the data.
        family: What a checkpoint has stored of a model of another family, to build it again.
    """

    def __init__(
        self,
        vocab_size: int,
        context_length: int,
        family: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        given = vars(ModelSettings(**settings))  # checked, and with the defaults
        # The hyperparameters go into checkpoints, which must name no code. So a class that is given
        # for the optimizer, the schedule or the network is kept here instead.
        self.classes = {name: value for name, value in given.items() if callable(value)}
        # `init_from` is not saved: its URL may hold a secret. `build_network` reads and clears it.
        self.save_hyperparameters(ignore=[*self.classes, "init_from", "family"])
        self.hparams.update({name: given[name] for name in given if name not in self.classes})
        self.hparams.update(vocab_size=vocab_size, context_length=context_length)

        # `GPT` in model/gpt.py, unless `model.network` names another, or `init_from` is of a family
        # that transformers computes.
        self.network, self.weights_source = build_network(self.hparams, given["network"], family)
        self.fuses_loss: bool | None = None  # `configure_model` decides

        # Both are torchmetrics objects, so they add up over batches and processes.
        self.train_loss = StepLoss()  # over the tokens of a step's micro-batches
        self.held_out_scores = TextScores()  # over a whole validation or test set

    # The network and the loss

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn tokens (batch, time) into logits (batch, time, vocab_size)."""
        return self.network(tokens)

    def loss(self, batch: Batch) -> Tensor:
        """Compute the loss that is trained on: the mean cross-entropy of the scored tokens.

        The fused loss saves memory for a vocabulary of over 1,024 tokens, and may be an estimate.
        `fuses_loss` is set only if a trial at the start gets the same loss from both branches. So
        if you edit the plain computation below, the fused loss turns itself off.
        """
        inputs, targets = inputs_and_targets(batch)
        tokens = scored_count(batch).clamp(min=1)  # a batch with none has a loss of 0
        if self.fuses_loss:
            return self.network.loss(inputs, targets) / tokens
        logits = self(inputs).float()
        summed = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return summed / tokens

    def nats(self, batch: Batch) -> Tensor:
        """Compute the summed cross-entropy of the logits, from which `val_loss` comes.

        It stands apart from `loss`, so that the held-out scores stay true whatever is trained on.
        """
        inputs, targets = inputs_and_targets(batch)
        if self.fuses_loss:
            return self.network.loss(inputs, targets)
        logits = self(inputs).float()
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    def logits_at(self, tokens: Tensor, where: Tensor) -> Tensor:
        """Compute only the logits (marked, vocab_size) that the mask `where` (batch, time) marks.

        This equals `self(tokens)[where]`. It is for a subclass whose loss needs only some
        positions, like the answers in preference training, and saves memory by running the head on
        those alone.
        """
        # `fuses_loss` is set only if the logits are `head(features(tokens))`. Under FSDP the head
        # cannot be called apart, since only the network's own methods gather its weights.
        if self.fuses_loss and not distributed.is_sharded_network(self.network):
            return self.network.head(self.network.features(tokens)[where])
        return self(tokens)[where]

    # The steps

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Return a micro-batch's loss, and add it to the metric that is logged for the step."""
        loss = self.loss(batch)
        self.train_loss.update(loss, tokens=scored_count(batch))
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Log the step's loss, now that all its micro-batches are done."""
        if self.train_loss.update_called:  # a subclass's own `training_step` may not use it
            self.log("train_loss", self.train_loss.compute())
            self.train_loss.reset()

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Score a batch of the validation set, and log the metrics of the whole set."""
        loss = self.score(batch)  # which updates the metrics
        scores = self.held_out_scores  # Lightning computes and resets them after the last batch
        self.log("val_loss", scores["loss"], prog_bar=True)
        self.log("val_perplexity", scores["perplexity"])
        if scores.knows_bytes:
            self.log("val_bits_per_byte", scores["bits_per_byte"], prog_bar=True)
        return loss

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Score a batch of the test set, and log the same metrics under the prefix `test_`."""
        loss = self.score(batch)
        self.log_dict(self.held_out_scores.named("test_"))
        return loss

    def score(self, batch: Batch) -> Tensor:
        """Add a held-out batch to the metrics, and return its mean cross-entropy."""
        _, targets = inputs_and_targets(batch)
        nats = self.nats(batch)
        tokens = scored_count(batch)
        self.held_out_scores.add(nats, tokens, scored_bytes(self, targets))
        return nats / tokens.clamp(min=1)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the logits for a batch of tokens, or of (inputs, targets)."""
        return self(batch if isinstance(batch, Tensor) else batch[0])

    # The optimizer, the schedule and clipping

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """Build the optimizer, and the scheduler that sets its learning rate at each step."""
        # The run's length now, and its length when it began. A resume may have changed the length.
        steps, first_planned_steps = planned_steps(self.trainer)
        self.lr_schedule = self.plan_schedule(steps, first_planned_steps)
        optimizer = self.build_optimizer(optimizers.can_fuse(self), self.lr_schedule.horizon)
        if "schedule" in self.classes:
            scheduler = self.classes["schedule"](optimizer)
        else:
            scheduler = LambdaLR(optimizer, self.lr_schedule.factor)  # warmup, then the cosine
        return {
            "optimizer": optimizer,
            # The monitor is for a ReduceLROnPlateau, which a run steps after each validation.
            "lr_scheduler": {"scheduler": scheduler, "interval": "step", "monitor": "val_loss"},
        }

    def build_optimizer(self, fused: bool, horizon: int) -> Optimizer:
        """Build AdamW, unless `model.optimizer` names Muon or a class.

        `fused` asks for torch's fused update. `horizon` is the step at which the decay ends.
        """
        settings = self.hparams
        groups = optim.parameter_groups(self, settings)
        if "optimizer" in self.classes:
            return optimizers.build_own(self.classes["optimizer"], groups, settings["peak_lr"])
        if settings["optimizer"] == "muon":
            momentum_steps = optim.warmup_steps(settings["muon_momentum_warmup"], horizon)
            return optimizers.build_muon(self, groups, fused, momentum_steps)
        adamw = optimizers.sharded_under_zero(AdamW, self)  # or else AdamW itself
        return adamw(
            groups,
            lr=settings["peak_lr"],
            betas=settings["betas"],
            weight_decay=settings["weight_decay"],
            fused=fused or None,
        )

    def plan_schedule(self, steps: int, earlier_horizon: int | None = None) -> optim.Schedule:
        """Plan the learning rates of a run of `steps`.

        `earlier_horizon` is the length that the run began with. The decay still ends there if a
        resume changes the length, so that no rate jumps.
        """
        return optim.Schedule.from_settings(self.hparams, steps, earlier_horizon)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Log the gradient's norm, and clip it to the Trainer's `gradient_clip_val`.

        `self.clip_gradients` would take the norm a second time.
        """
        parameters = parameters_of(optimizer)
        gradients = [each.grad for each in parameters if each.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        norm = distributed.full_tensor(norm)  # under FSDP, over all the shards
        self.log("grad_norm", norm)

        if not (gradients and gradient_clip_val) or self._waits_to_clip():
            return
        if gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        elif not norm.is_cpu or norm > gradient_clip_val:
            # Clipping leaves a small norm as it is. A CPU skips that work. On a GPU, comparing the
            # norm would wait for the device, so the call is always made.
            torch.nn.utils.clip_grads_with_norm_(parameters, gradient_clip_val, norm)

    def _waits_to_clip(self) -> bool:
        """Tell whether `model.clip_after_warmup` leaves this step unclipped."""
        if not self.hparams["clip_after_warmup"]:
            return False
        schedule = self.plan_schedule(*planned_steps(self.trainer))
        return self.global_step < schedule.warmup_steps

    # What stands beside the recipe

    def language_model(self) -> LanguageModel:
        """Return the network as it is now, with its tokenizer, to generate and score with."""
        return language_model_of(self)

    def configure_model(self) -> None:
        """Try the fused loss. Then compile and shard the network, if the settings ask for that."""
        if self.fuses_loss is None:
            # The fused loss computes the head and the cross-entropy without holding all logits.
            self.fuses_loss = may_fuse_loss(self, GPTModule.loss, GPTModule.nats)
        prepare_network(self)

    def configure_callbacks(self) -> list[Callback]:
        """Give a Trainer of your own the callbacks for exact resuming, which `fit.py` lists.

        Some of these callbacks must run first, and Lightning puts returned callbacks last. So they
        are inserted straight into the Trainer's list, and none is returned.
        """
        is_users_trainer = not state_of(self.trainer).settings  # ours has the run's settings
        if is_users_trainer:
            from steadygpt.training.guarantees import complete_callbacks

            complete_callbacks(self.trainer)
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the architecture, the tokenizer and a probe: the logits of a few fixed tokens."""
        description.describe_if_missing(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the tokenizer, and refuse a network that does not give the saved logits."""
        description.take_description(self, checkpoint)
