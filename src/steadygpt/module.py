"""The LightningModule: a network, its loss, and the recipe that trains it."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from steadygpt import optim
from steadygpt.engine import hooks
from steadygpt.engine.network import build_network, prepare_network
from steadygpt.inference.language_model import LanguageModel
from steadygpt.settings import ModelSettings


class GPTModule(LightningModule):
    """The network and its recipe. `ModelSettings` has the keyword arguments.

    Args:
        vocab_size: The number of tokens. On the command line it comes from the data.
        context_length: Tokens in a sequence. On the command line it comes from the data.
    """

    def __init__(self, vocab_size: int, context_length: int, **settings: Any) -> None:
        super().__init__()
        given = vars(ModelSettings(**settings))  # checked, and with the defaults
        # A checkpoint names no code, so an optimizer, schedule or network class is kept apart.
        self.classes = {name: value for name, value in given.items() if callable(value)}
        self.save_hyperparameters(ignore=[*self.classes, "init_from"])  # a URL may hold a secret
        self.hparams.update({name: given[name] for name in given if name not in self.classes})
        self.hparams.update(vocab_size=vocab_size, context_length=context_length)
        # `GPT` in model/gpt.py, unless `model.network` names another.
        self.network, self.weights_source = build_network(self.hparams, given["network"])

    # The network and the loss

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens (batch, time) to logits (batch, time, vocab_size)."""
        return self.network(tokens)

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        """The mean cross-entropy of (inputs, targets). A target of -100 is not scored.

        Bits per byte follow from it, so a term for training alone belongs in `training_step`.
        """
        # `F.cross_entropy(self(inputs).mT, targets)`, without holding all the logits.
        return hooks.cross_entropy(self, batch)

    def logits_at(self, tokens: Tensor, where: Tensor) -> Tensor:
        """`self(tokens)[where]`, for a loss of your own, without the other positions' logits."""
        return hooks.logits_at(self, tokens, where)

    # The steps

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """What it returns beyond `self.loss` is also plotted, as `auxiliary_loss`."""
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The loss that it returns also gives `val_perplexity` and `val_bits_per_byte`."""
        loss = self.loss(batch)
        self.log("val_loss", loss)
        return loss

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        loss = self.loss(batch)
        self.log("test_loss", loss)
        return loss

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits for a batch of tokens, or of (inputs, targets)."""
        return self(batch if isinstance(batch, Tensor) else batch[0])

    # The optimizer, the schedule and clipping

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        # A run with a time budget stretches `lr_schedule` as it goes, to end on time.
        self.lr_schedule = self.plan_schedule(*hooks.planned_steps(self))
        optimizer = self.build_optimizer(hooks.can_fuse(self), self.lr_schedule.horizon)
        if "schedule" in self.classes:
            scheduler = self.classes["schedule"](optimizer)
        else:
            scheduler = LambdaLR(optimizer, self.lr_schedule.factor)  # warmup, then the decay
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step", "monitor": "val_loss"},
        }

    def build_optimizer(self, fused: bool, horizon: int) -> Optimizer:
        settings = self.hparams
        groups = optim.parameter_groups(self, settings)
        if "optimizer" in self.classes:
            return optim.build_own(self.classes["optimizer"], groups, settings["peak_lr"])
        if settings["optimizer"] == "muon":
            return optim.build_muon(self, groups, fused, horizon)
        return optim.sharded_if_asked(AdamW, self)(
            groups,
            lr=settings["peak_lr"],
            betas=settings["betas"],
            weight_decay=settings["weight_decay"],
            fused=fused or None,
        )

    def plan_schedule(self, steps: int, earlier_horizon: int | None = None) -> optim.Schedule:
        """A resumed run keeps its decay's horizon, so that a new length moves no rate."""
        return optim.Schedule.from_settings(self.hparams, steps, earlier_horizon)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        first_step = 0
        if self.hparams["clip_after_warmup"]:
            first_step = self.plan_schedule(*hooks.planned_steps(self)).warmup_steps
        if gradient_clip_val and self.global_step >= first_step:
            # `self.clip_gradients` would take the norm a second time, and refuses fused AdamW.
            hooks.clip_gradients(self, optimizer, gradient_clip_val, gradient_clip_algorithm)

    # What stands beside the recipe

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """As Lightning's, but `train_loss`, `val_loss` and `test_loss` are means over all tokens.

        For any other name, a training step logs the last micro-batch of the first process.
        """
        if args or not hooks.log_loss(self, name, value, options):
            super().log(name, value, *args, **options)

    def language_model(self) -> LanguageModel:
        """The network as it is now, with its tokenizer, to generate and score with."""
        return hooks.language_model_of(self)

    def configure_model(self) -> None:
        """Compile the network and shard it, if the settings ask for that."""
        prepare_network(self)

    def configure_callbacks(self) -> list[Callback]:
        """Under any Trainer, a run resumes exactly and logs `lr`, `grad_norm` and its speed."""
        hooks.add_core_callbacks(self)  # Lightning would reorder any that are returned
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint holds the architecture, the tokenizer and a probe of the logits."""
        hooks.describe(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        hooks.check_once_loaded(self, checkpoint)
