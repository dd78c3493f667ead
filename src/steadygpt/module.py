"""The LightningModule: a network, its loss, and the recipe that trains it."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from steadygpt import optim as optimizers
from steadygpt.datamodule import language_model_of
from steadygpt.engine.callbacks import find, overrides
from steadygpt.engine.callbacks.contents import describe_model
from steadygpt.engine.callbacks.figures import clip_gradients
from steadygpt.engine.callbacks.identity import add_probe, check_once_loaded
from steadygpt.engine.callbacks.network_checks import NetworkChecks
from steadygpt.engine.callbacks.scores import Scores
from steadygpt.engine.callbacks.steps import planned_steps
from steadygpt.engine.fast_paths import FastPaths, Switch
from steadygpt.engine.guarantees import add_callbacks
from steadygpt.engine.hardware import loss_scaler
from steadygpt.engine.loop import trainer_of
from steadygpt.engine.network import build_network, prepare_network
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.architecture import Family, Initialization
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import mean_loss
from steadygpt.optim import Decay, OptimizerName, Schedule
from steadygpt.runs.checkpoint import OUR_KEY


class GPTModule(LightningModule):
    """The network and its recipe.

    Args:
        vocab_size: The number of tokens. On the command line it comes from the data.
        context_length: Tokens in a sequence. On the command line it comes from the data.
        architecture: `gpt2`, or `modern`: RoPE, RMSNorm, SwiGLU and no biases.
        n_layers: The number of transformer blocks.
        n_heads: The number of attention heads. It must divide `emb_dim`.
        emb_dim: The width of the network.
        n_kv_heads: The number of key and value heads, for grouped-query attention (`modern`). Null
            means `n_heads`.
        head_dim: The size of a head (`modern`). Null means `emb_dim` / `n_heads`.
        mlp_dim: The MLP's width. Null means 4 times `emb_dim`, or about 8/3 times for `modern`.
        max_context_length: The network's longest context, if more than `data.context_length`.
        dropout: Applied to the embeddings, the attention weights and each block's outputs. With
            `init_from`, the command line takes the model's own unless you state one.
        qkv_bias: A bias on queries, keys and values, as in GPT-2 and Qwen2.
        qk_norm: RMSNorm on each head's queries and keys (`modern`).
        tie_weights: Use one matrix for the token embedding and the head.
        initialization: `normal` is GPT-2's (0.02, less for outputs), and `torch` each layer's own.
        zero_init_outputs: Start each block's output projections at zero.
        norm_eps: The epsilon of every norm.
        rope_theta: The base of RoPE's frequencies (`modern`).
        init_from: Start a new run from the weights, architecture and tokenizer of this run,
            checkpoint, Hugging Face folder or hub name.
        network: A subclass of `GPT`, which gets these settings. Or any network from tokens to
            logits, which is called with the vocabulary size and the context length.
        optimizer: `adamw`, or `muon`: Muon for the hidden matrices and AdamW for the rest. Or a
            class path, like `torch.optim.SGD`.
        initial_lr: The learning rate of the first step.
        peak_lr: The learning rate after warmup. About 0.002 suits AdamW here, and 0.02 suits Muon.
        min_lr: The learning rate at the end of the decay.
        embedding_lr: The embeddings' peak learning rate. Null means `peak_lr`, or 0.05 under Muon.
        head_lr: The peak learning rate of the head, of a tied matrix, and under Muon of norms and
            biases. Null means `peak_lr`, or 0.006 under Muon.
        warmup: The steps of linear warmup. A value below 1 is a fraction of the run.
        schedule: After warmup, `cosine`, `constant`, or `wsd`: stay at the peak, then fall in a
            line. Or the class path of a scheduler, which replaces warmup too and counts steps.
        cooldown_fraction: For `wsd`, the share of the steps after warmup that the decay takes.
        decay_steps: The step at which the learning rate reaches `min_lr`. Null means the length
            that the run had when it began.
        weight_decay: Decoupled weight decay.
        decay_all: Decay norms and biases too.
        betas: AdamW's two decay rates.
        muon_momentum: Muon's momentum.
        muon_momentum_warmup: The steps over which the momentum rises by 0.1 to `muon_momentum`. A
            value below 1 is a fraction of the run.
        muon_neuron_norm: NorMuon: scale each row of Muon's update by its running size.
        muon_split_qkv: Orthogonalize the query, key and value matrices separately.
        clip_after_warmup: Apply `trainer.gradient_clip_val` only once warmup has ended.
        compile: Use `torch.compile`. `auto` compiles if it can and the run is long enough.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        fast_gpu: On a CUDA GPU, `auto` takes each fast path that agrees with the plain one in a
            trial before training. `true` tries them on any device, and `false` takes none.
        decay_changes: `{500: 900}` stretches the schedule from step 500 on, to end at step 900.
            `--budget` writes these, to end on time.
        rope_scaling: Llama 3's RoPE scaling, with its `factor`, `low_freq_factor`,
            `high_freq_factor` and `original_max_position_embeddings`.
        lora_rank: Freeze the model of `init_from`, and train LoRA adapters of this rank on every
            matrix of its blocks. Null or 0 trains all the weights.
        lora_alpha: The adapters are scaled by this over the rank. Null means twice the rank.
        lora_tokens: Ids of tokens whose embeddings train beside the adapters. On the command line,
            null means those of a chat template that is new to the model.
    """

    def __init__(
        self,
        vocab_size: int,
        context_length: int,
        *,
        architecture: Family = "gpt2",
        n_layers: int = 4,
        n_heads: int = 4,
        emb_dim: int = 128,
        n_kv_heads: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int | None = None,
        max_context_length: int | None = None,
        dropout: float = 0.0,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        tie_weights: bool = False,
        initialization: Initialization = "normal",
        zero_init_outputs: bool = False,
        norm_eps: float = 1e-5,
        rope_theta: float = 10_000.0,
        init_from: str | None = None,
        network: Callable[[int, int], nn.Module] | type[GPT] | None = None,
        optimizer: OptimizerName | OptimizerCallable = "adamw",
        initial_lr: float = 0.0,
        peak_lr: float = 1e-3,
        min_lr: float = 1e-5,
        embedding_lr: float | None = None,
        head_lr: float | None = None,
        warmup: int | float = 0.05,
        schedule: Decay | LRSchedulerCallable = "cosine",
        cooldown_fraction: float = 0.2,
        decay_steps: int | None = None,
        weight_decay: float = 0.1,
        decay_all: bool = False,
        betas: tuple[float, float] = (0.9, 0.95),
        muon_momentum: float = 0.9,
        muon_momentum_warmup: int | float = 0,
        muon_neuron_norm: bool = True,
        muon_split_qkv: bool = True,
        clip_after_warmup: bool = False,
        compile: Switch = "auto",
        activation_checkpointing: bool = False,
        fast_gpu: Switch = "auto",
        decay_changes: dict[int, int] | None = None,
        rope_scaling: dict[str, float] | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_tokens: list[int] | None = None,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        # A checkpoint never names code, so classes stay out of the hyperparameters.
        classes = ["network", *(name for name, value in arguments.items() if callable(value))]
        self.save_hyperparameters(ignore=[*classes, "init_from"])  # whose URL may hold a secret
        self.hparams.update({k: v for k, v in arguments.items() if k not in classes})
        optimizers.check_settings(arguments)
        self.optimizer_choice, self.schedule_choice = optimizer, schedule
        built = build_network(self.hparams, network)
        self.network = built.network
        self.first_weights, self.base_tokenizer = built.first_weights, built.tokenizer
        self.base_conventions, self.check_first_weights = (
            built.conventions,
            built.check_first_weights,
        )
        self.fast_paths: FastPaths | None = None
        # This batch's `train_loss`. Whatever `training_step` adds to it is `auxiliary_loss`.
        self.main_loss: Tensor | None = None

    # The network and the loss

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens (batch, time) to logits (batch, time, vocab_size)."""
        return self.network(tokens)

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        """The cross-entropy of (inputs, targets) for each token. A target of -100 is not scored."""
        loss = mean_loss(self._tokens_to_logits(), batch)
        if self.main_loss is None and loss.requires_grad:
            self.main_loss = loss.detach()
        return loss

    def language_model(self) -> LanguageModel:
        """The network as it is now, with its tokenizer, to generate and score with."""
        return language_model_of(self, self._tokens_to_logits())

    def _tokens_to_logits(self) -> nn.Module:
        """The GPT itself can take its loss without holding all the logits."""
        return self if overrides(self, "forward") else self.network

    # The steps

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        loss = self.loss(batch)
        if scores := find(self.trainer, Scores):  # it logs val_loss, perplexity and bits per byte
            scores.add(self.trainer, loss, batch)
        return loss

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits for a batch of tokens, or of (inputs, targets)."""
        return self(batch if isinstance(batch, Tensor) else batch[0])

    # The optimizer, the schedule and clipping

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        schedule = self.plan_schedule(*planned_steps(self.trainer))
        # Under fp16 a fused optimizer unscales the gradients itself, too late for clipping.
        fused = self.device.type in ("cpu", "cuda") and not self._scales_loss
        optimizer = self.build_optimizer(fused, schedule.horizon)
        if callable(self.schedule_choice):
            scheduler = self.schedule_choice(optimizer)
        else:
            scheduler = LambdaLR(optimizer, schedule.factor)  # warmup, then the decay
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step", "monitor": "val_loss"},
        }

    def build_optimizer(self, fused: bool, horizon: int) -> Optimizer:
        choice, settings = self.optimizer_choice, self.hparams
        groups = optimizers.parameter_groups(self, settings, muon=choice == "muon")
        if callable(choice):
            return optimizers.build_own(choice, groups, settings["peak_lr"])
        if choice == "muon":
            return optimizers.build_muon(self, groups, fused, horizon)
        adamw = optimizers.sharded_if_asked(AdamW, self)
        return adamw(groups, lr=settings["peak_lr"], betas=settings["betas"], fused=fused or None)

    def plan_schedule(self, steps: int, earlier_horizon: int | None = None) -> Schedule:
        """A resumed run keeps its decay's horizon, so that a new length moves no rate."""
        return Schedule.from_settings(self.hparams, steps, earlier_horizon)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's own would take the norm a second time, and refuses a fused optimizer."""
        first_step = 0
        if self.hparams["clip_after_warmup"]:
            first_step = self.plan_schedule(*planned_steps(self.trainer)).warmup_steps
        if gradient_clip_val and self.global_step >= first_step:
            clip_gradients(self.trainer, optimizer, gradient_clip_val, gradient_clip_algorithm)

    @property
    def _scales_loss(self) -> bool:
        return loss_scaler(self.trainer) is not None

    # What stands beside the recipe

    def configure_model(self) -> None:
        prepare_network(self)

    def configure_callbacks(self) -> list[Callback]:
        """Exact resume and the logged figures come with the module, under any Trainer."""
        add_callbacks(
            self.trainer, *([] if find(self.trainer, NetworkChecks) else [NetworkChecks()])
        )
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if OUR_KEY not in checkpoint:  # a save of the weights alone asks no callback
            describe_model(self, checkpoint)
            add_probe(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if trainer_of(self) is None:  # `load_from_checkpoint`, which asks no callback either
            check_once_loaded(self, checkpoint)
