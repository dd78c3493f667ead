"""Every setting, once: its type, default, range, help, rule on resuming, and when it applies.

A field of `ModelSettings` is the flag `--model.NAME`, a key under `model:` in a config, a keyword
argument of `GPTModule`, and `self.hparams.NAME` inside it. The other groups are alike. A config
file overrides these defaults, and a flag overrides both. An add-on declares its own settings in
its folder, and they join these.
"""

# ruff: noqa: RUF009

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.seams.fields import groups_of_addons, joined_by_addons
from steadygpt.support.declaring import (
    Decides,
    OnResume,
    Rule,
    Unless,
    batch_setting,
    check_values,
    fixed_setting,
    free_setting,
    network_setting,
    order_setting,
    rule_of,
    setting,
    source_setting,
    text_setting,
    tokenizer_setting,
)

if TYPE_CHECKING:
    from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
    from torch import nn

    from steadygpt.model.gpt import GPT
    from steadygpt.training.start import Start

OptimizerName = Literal["adamw", "muon"]
Decay = Literal["cosine", "wsd", "constant"]
Switch = bool | Literal["auto"]
Mode = Literal["min", "max"]
Split = Literal["auto", "cut", "documents", "interleaved"]
Format = Literal["auto", "text", "lines", "jsonl", "json", "csv", "tsv", "parquet", "tokens"]


def _is_not(key: str, value: str, reason: str = "") -> Unless:
    """Make the condition "`key` is not `value`", under which another setting has no effect.

    For example, `model.muon_momentum` has no effect if `model.optimizer` is not "muon".
    """

    def differs(settings: Mapping[str, Any]) -> bool:
        actual = settings.get(key, value)  # if the key is missing, the condition is false
        return str(actual).lower() != value

    return Unless(reason or f"{key} is not {value}", differs)


def _is_class(key: str) -> Unless:
    """Make the condition "`key` is a class", under which another setting has no effect.

    For example, `model.betas` has no effect if `model.optimizer` is a class and not a plain name.
    """
    return Unless(f"{key} is a class", lambda s: not isinstance(s.get(key, ""), str))


# The cases in which a setting has no effect. `fit` says so if such a setting was changed.
OWN_NETWORK = Unless("model.network replaces the GPT", lambda s: s["replaces_gpt"])
OWN_OPTIMIZER, OWN_SCHEDULE = _is_class("model.optimizer"), _is_class("model.schedule")
NO_MUON = _is_not("model.optimizer", "muon")
NO_ROPE = _is_not("model.architecture", "modern", "GPT-2 has no RoPE")
CONSTANT = Unless("model.schedule is constant", lambda s: s.get("model.schedule") == "constant")
TIED = Unless(
    "the tied matrix follows model.head_lr",
    lambda s: s.get("model.tie_weights") and not NO_ROPE.holds(s),
)
UNCLIPPED = Unless(
    "trainer.gradient_clip_val is not set", lambda s: not s["trainer.gradient_clip_val"]
)
VAL_PATH = Unless("data.val_path is the validation text", lambda s: s.get("data.val_path"))
TEST_PATH = Unless("data.test_path is the test text", lambda s: s.get("data.test_path"))
UNSHARDED = Unless(
    "trainer.strategy is neither FSDP nor ZeRO",
    lambda s: s["trainer.strategy"] not in ("zero", "fsdp2", "fsdp2_hybrid"),
)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """The part of `model.*` that `GPT` is built from. In `model/gpt.py` it is in `shape`."""

    architecture: Literal["gpt2", "modern"] = network_setting("gpt2", OWN_NETWORK)
    """`gpt2`, or `modern`: RoPE, RMSNorm, SwiGLU and no biases."""
    n_layers: int = network_setting(4, OWN_NETWORK, least=1, limit=1_000)
    """The number of transformer blocks."""
    n_heads: int = network_setting(4, OWN_NETWORK, least=1, limit=4_096)
    """The number of attention heads. It must divide `emb_dim`."""
    emb_dim: int = network_setting(128, OWN_NETWORK, least=1, limit=131_072)
    """The width of the network."""
    n_kv_heads: int | None = network_setting(None, OWN_NETWORK, least=1, limit=4_096)
    """The number of key and value heads, for grouped-query attention (`modern`). Null means
    `n_heads`."""
    head_dim: int | None = network_setting(None, OWN_NETWORK, least=1, limit=4_096)
    """The size of a head (`modern`). Null means `emb_dim` / `n_heads`."""
    mlp_dim: int | None = network_setting(None, OWN_NETWORK, least=1, limit=1_048_576)
    """The MLP's width. Null means 4 times `emb_dim`, or about 8/3 times for `modern`."""
    dropout: float = setting(0.0, OWN_NETWORK, least=0, below=1)
    """Applied to the embeddings, the attention weights and each block's outputs. With
    `init_from`, the command line takes the model's own unless you state one."""
    qkv_bias: bool = network_setting(False, OWN_NETWORK)
    """A bias on queries, keys and values, as in GPT-2 and Qwen2."""
    qk_norm: bool = network_setting(False, OWN_NETWORK)
    """RMSNorm on each head's queries and keys (`modern`)."""
    tie_weights: bool = network_setting(False, OWN_NETWORK)
    """Use one matrix for the token embedding and the head."""
    initialization: Literal["normal", "torch"] = network_setting("normal", OWN_NETWORK)
    """`normal` is GPT-2's (0.02, less for outputs), and `torch` each layer's own."""
    zero_init_outputs: bool = network_setting(False, OWN_NETWORK)
    """Start each block's output projections at zero."""
    norm_eps: float = network_setting(1e-5, OWN_NETWORK)
    """The epsilon of every norm."""
    rope_theta: float = network_setting(10_000.0, OWN_NETWORK, NO_ROPE)
    """The base of RoPE's frequencies (`modern`)."""
    rope_scaling: dict[str, float] | None = network_setting(None, OWN_NETWORK, is_hashed=False)
    """Llama 3's RoPE scaling, with its `factor`, `low_freq_factor`, `high_freq_factor` and
    `original_max_position_embeddings`."""

    def __post_init__(self) -> None:
        check_values("model", self)


@joined_by_addons("model")
@dataclass(frozen=True, kw_only=True)
class ModelSettings(NetworkSettings):
    """The network and its recipe."""

    init_from: str | None = network_setting(None)
    """Start a new run from the weights, architecture and tokenizer of this run, checkpoint,
    Hugging Face folder or hub name. With --budget, `auto` chooses an open model, or none."""
    network: "Callable[[int, int], nn.Module] | type[GPT] | None" = network_setting(None)
    """A subclass of `GPT`, which gets these settings. Or any network from tokens to logits, which
    is called with the vocabulary size and the context length."""
    max_context_length: int | None = network_setting(None, OWN_NETWORK, limit=16_777_216)
    """The network's longest context, if more than `data.context_length`."""
    optimizer: "OptimizerName | OptimizerCallable" = fixed_setting("adamw")
    """`adamw`, or `muon`: Muon for the hidden matrices and AdamW for the rest. Or a class path,
    like `torch.optim.SGD`."""
    initial_lr: float = setting(0.0, OWN_SCHEDULE, least=0)
    """The learning rate of the first step."""
    peak_lr: float = setting(1e-3, above=0, below=math.inf)
    """The learning rate after warmup. About 0.002 suits AdamW here, and 0.02 suits Muon."""
    min_lr: float = setting(1e-5, OWN_SCHEDULE, CONSTANT, least=0)
    """The learning rate at the end of the decay."""
    embedding_lr: float | None = setting(None, TIED, least=0)
    """The embeddings' peak learning rate. Null means `peak_lr`, or 0.05 under Muon."""
    head_lr: float | None = setting(None, least=0)
    """The peak learning rate of the head, of a tied matrix, and under Muon of norms and biases.
    Null means `peak_lr`, or 0.006 under Muon."""
    warmup: int | float = setting(0.05, OWN_SCHEDULE, least=0)
    """The steps of linear warmup. A value below 1 is a fraction of the run."""
    schedule: "Decay | LRSchedulerCallable" = setting("cosine")
    """After warmup, `cosine`, `constant`, or `wsd`: stay at the peak, then fall in a line. Or the
    class path of a scheduler, which replaces warmup too and counts steps."""
    cooldown_fraction: float = setting(0.2, _is_not("model.schedule", "wsd"), above=0, most=1)
    """For `wsd`, the share of the steps after warmup that the decay takes."""
    decay_steps: int | None = free_setting(None, OWN_SCHEDULE, least=1)
    """The step at which the learning rate reaches `min_lr`. Null means the length that the run had
    when it began."""
    decay_changes: dict[int, int] | None = free_setting(None)
    """`{500: 900}` stretches the schedule from step 500 on, to end at step 900. `--budget` writes
    these, to end on time."""
    weight_decay: float = setting(0.1, OWN_OPTIMIZER, least=0)
    """Decoupled weight decay."""
    decay_all: bool = fixed_setting(False)
    """Decay norms and biases too."""
    betas: tuple[float, float] = setting((0.9, 0.95), OWN_OPTIMIZER, least=0, below=1)
    """AdamW's two decay rates."""
    muon_momentum: float = setting(0.9, NO_MUON, least=0, below=1)
    """Muon's momentum."""
    muon_momentum_warmup: int | float = setting(0, NO_MUON, least=0)
    """The steps over which the momentum rises by 0.1 to `muon_momentum`. A value below 1 is a
    fraction of the run."""
    muon_neuron_norm: bool = fixed_setting(True, NO_MUON)
    """NorMuon: scale each row of Muon's update by its running size."""
    muon_split_qkv: bool = fixed_setting(True, OWN_NETWORK, NO_MUON)
    """Orthogonalize the query, key and value matrices separately."""
    clip_after_warmup: bool = setting(False, UNCLIPPED)
    """Apply `trainer.gradient_clip_val` only once warmup has ended."""
    compile: Switch = free_setting("auto")
    """Use `torch.compile`. `auto` compiles if it can and the run is long enough."""
    activation_checkpointing: bool = free_setting(False)
    """Recompute each block in the backward pass, to save memory."""
    fast_gpu: Switch = free_setting("auto")
    """On a CUDA GPU, `auto` takes each fast path that agrees with the plain one in a trial before
    training. `true` tries them on any device, and `false` takes none."""

    def __post_init__(self) -> None:
        """Refuse values that are out of range, or that contradict each other."""
        super().__post_init__()
        _require_name_or_class("model.optimizer", self.optimizer, "adamw", "muon")
        _require_name_or_class("model.schedule", self.schedule, "cosine", "wsd", "constant")
        _require_steps_or_fraction("model.warmup", self.warmup)
        for from_step, end_step in (self.decay_changes or {}).items():
            if not 0 <= int(from_step) < end_step:
                raise UserError("In model.decay_changes, each end must lie after its step.")
        lower_rates = {"initial_lr": self.initial_lr}  # the rates that must not exceed the peak
        if self.schedule in ("cosine", "wsd"):  # only these schedules decay to `min_lr`
            lower_rates["min_lr"] = self.min_lr
        for name, rate in lower_rates.items():
            if rate > self.peak_lr:
                raise UserError(
                    f"model.{name} ({rate:g}) is above model.peak_lr ({self.peak_lr:g}). "
                    f"Lower model.{name} too."
                )


@joined_by_addons("reading")
@dataclass(frozen=True, kw_only=True)
class ReadingSettings:
    """The part of `data.*` that decides which text is read, and how it is split."""

    val_fraction: float = text_setting(0.1, VAL_PATH, above=0, below=1)
    """The share of the characters that is held out for validation."""
    test_fraction: float = text_setting(0.0, TEST_PATH, least=0, below=1)
    """A further share that is held out as a test set, which only `test` reads."""
    split: Split = text_setting("auto")
    """`cut` holds out the end. `documents` holds out a seeded choice of whole documents.
    `interleaved` holds out passages from all through the text. `auto` cuts one text or a few,
    unless the end is unlike the rest, and splits 20 or more by document. A stated split also
    trains on a file whose name may or may not mean a held-out set."""
    split_seed: int = text_setting(0, least=0)
    """Seeds the split by document, and the sample that `bpe` learns from."""
    exclude: str | list[str] | None = text_setting(None, is_hashed=False)
    """Patterns as in `.gitignore`, for the files of a folder or a glob that are not to be read.
    One that begins with `!` brings back a file that git ignores."""
    text_field: str = text_setting("text")
    """The field or column of JSON, CSV or Parquet records that holds the text, or a path into
    nested records, like `tweet.full_text` or `messages[].text`."""
    ignore_fields: list[str] | None = text_setting(None, is_hashed=False)
    """Fields of a chat's row or message to leave out. Any other that has no place is refused.
    With `split` among them, that column gives no sets."""
    encoding: str | None = text_setting(None)
    """The encoding of the files that need one stated. Null infers it."""
    dedup: Literal["none", "exact", "near"] = text_setting("none")
    """Drop documents that repeat an earlier one: `exact` ones, or `near` ones too."""
    min_chars: int = text_setting(0, least=0)
    """Drop documents with fewer characters."""
    max_symbol_share: float = text_setting(1.0, least=0, most=1)
    """Drop documents in which a larger share of the characters is neither a letter, a digit nor a
    space."""
    max_repeated_lines: float = text_setting(1.0, least=0, most=1)
    """Drop documents in which a larger share of the lines are repeats."""
    strip_gutenberg: bool | None = text_setting(True)
    """Drop Project Gutenberg's header and licence from its e-books."""
    max_train_bytes: int | None = text_setting(None, least=1)
    """Tokenize and train on only this much of each source, evenly sampled."""

    def __post_init__(self) -> None:
        """Refuse values that are out of range, or held-out shares that leave no training text."""
        check_values("data", self)
        if not self.test_fraction < 1 - self.val_fraction:
            raise UserError(
                f"data.val_fraction is {self.val_fraction} and data.test_fraction is "
                f"{self.test_fraction}, which leave nothing to train on. Lower one of them."
            )


@joined_by_addons("data")
@dataclass(frozen=True, kw_only=True)
class DataSettings(ReadingSettings):
    """The text, its split and its batches."""

    path: str | list[str] = source_setting("")
    """A file, folder, glob or URL, or a list of these. End an http URL in `#sha256=HEX` to pin
    it. A dataset of the hub is `hf://datasets/OWNER/NAME`."""
    val_path: str | list[str] | None = source_setting(None)
    """Validate on this source, or list of sources, in place of `val_fraction`."""
    test_path: str | list[str] | None = source_setting(None)
    """The test set: this source, or list of sources, in place of `test_fraction`."""
    format: Format | list[Format] = text_setting("auto")
    """What the sources are: `text`, `lines` (a document for each line), `jsonl`, `json`, `csv`,
    `tsv`, `parquet` or `tokens`, or a list with one for each. `auto` finds it out."""
    tokenizer: str = tokenizer_setting("bpe")
    """`bytes`, `char`, `bpe`, a hub name, a `tokenizer.json`, or a run or checkpoint."""
    bpe_vocab_size: int = tokenizer_setting(
        1024, _is_not("data.tokenizer", "bpe"), least=257, limit=2_097_152
    )
    """The most tokens that `bpe` may learn."""
    context_length: int | None = order_setting(None, least=1, limit=16_777_216, is_from_text=True)
    """The most tokens in a sequence. Null means 64, or for chats the longest chat."""
    stride: int | None = order_setting(None, least=1, limit=1_073_741_824)
    """The distance in tokens between the starts of two training sequences. Null means
    `context_length`."""
    shift_windows: bool | None = order_setting(True)
    """Start the training sequences at another offset in each epoch, so that repeated text is cut
    in new places."""
    weights: list[float] | None = order_setting(None)
    """One weight for each source in `path`. Null mixes them by their sizes."""
    weight_changes: dict[int, list[float]] | None = setting(None, decides=Decides.BATCHES)
    """New weights from a step on, like `{800: [1, 3]}`."""
    batch_size: int = batch_setting(16, least=1, limit=1_048_576)
    """The number of sequences, chats or pairs in a micro-batch, in each process."""
    global_batch_size: int | None = batch_setting(None, least=1, limit=1_073_741_824)
    """The number of sequences in a step, over all processes. Gradient accumulation is then worked
    out, `batch_size` is the largest allowed micro-batch, and intervals count steps."""
    num_workers: int = free_setting(0, least=0, limit=1_024)
    """The number of loader processes. They help only on a slow disk."""


@dataclass(frozen=True)
class CheckpointSettings:
    """Which checkpoints are kept. `last.ckpt` is also saved at each validation and at any stop."""

    save_top_k: int = free_setting(2, least=-1)
    """How many of the best to keep. -1 keeps all."""
    monitor: str = fixed_setting("val_loss")
    """The metric that ranks them, as it stands after each validation."""
    mode: Mode = fixed_setting("min")
    """Whether the lowest or the highest is best."""
    every_n_train_steps: int | None = free_setting(None, least=1)
    """Save `last.ckpt` after this many optimizer steps."""
    every_n_seconds: float | None = free_setting(600.0, least=0)
    """Save `last.ckpt` when it is this old."""
    weights_only: bool = free_setting(False)
    """Keep only the weights in the best checkpoints, which then cannot be resumed."""
    background: Switch = free_setting("auto")
    """Write a copy while training goes on. `auto` does if the checkpoint is over 20 MB, and the
    run with that copy takes at most half the machine's memory."""
    sharded: bool = free_setting(False, UNSHARDED)
    """Under FSDP or ZeRO, each process writes its own part, and none holds the whole."""

    def __post_init__(self) -> None:
        check_values("checkpoint", self)


@dataclass(frozen=True)
class EarlyStoppingSettings:
    """Early stopping, checked after each validation."""

    patience: int | None = free_setting(5, least=0)
    """Stop after this many validations in a row without a new best. Null never stops."""
    min_delta: float = setting(0.0, least=0)
    """How much better a value must be to count as a new best."""
    monitor: str = fixed_setting("val_loss")
    """The metric that is watched."""
    mode: Mode = fixed_setting("min")
    """Whether the lowest or the highest is best."""

    def __post_init__(self) -> None:
        check_values("early_stopping", self)


@dataclass(frozen=True)
class AveragingSettings:
    """The mean of the last steps' weights, as the final model."""

    last: int | float = setting(0, least=0)
    """How many last steps are averaged. Below 1 it is a fraction of the run, and 0 is off."""

    def __post_init__(self) -> None:
        check_values("averaging", self)
        _require_steps_or_fraction("averaging.last", self.last)


@dataclass(frozen=True)
class SampleSettings:
    """The text sample that goes to TensorBoard at each validation."""

    prompt: str | None = free_setting(None)
    """What the sample continues. Null takes the first words of the training text. In a run on
    chats it is the user's message, and null is a greeting."""
    max_new_tokens: int = free_setting(60, least=0)
    """The sample's length. 0 turns sampling off."""
    temperature: float = free_setting(0.7, least=0)
    """0 is greedy."""

    def __post_init__(self) -> None:
        check_values("sample", self)


@dataclass(frozen=True)
class LayerSizeSettings:
    """Each layer's gradient norm before clipping, and its update's norm over its weights' norm."""

    every_n_steps: int = free_setting(0, least=0)
    """Log them this often, or never if 0. Such a step holds a copy of the weights."""

    def __post_init__(self) -> None:
        check_values("layer_sizes", self)


SEED = 123  # `seed_everything`: for the weights, the order of the sequences and dropout

# `trainer.*` is Lightning's Trainer, with these defaults in place of its own.
TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "devices": 1,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
}


@dataclass
class Settings:
    """What the command line has made of the flags, the configs and any checkpoint."""

    seed_everything: int
    module_class: type  # `GPTModule`, or the class that `--model` names
    model: dict[str, Any]  # its arguments
    data_class: type
    data: dict[str, Any]
    trainer: dict[str, Any]
    checkpoint: CheckpointSettings
    early_stopping: EarlyStoppingSettings
    averaging: AveragingSettings
    sample: SampleSettings
    layer_sizes: LayerSizeSettings
    addon_groups: dict[str, Any]  # the dataclass of each group that an add-on brings, by its name
    start: "Start"  # the checkpoint to resume, if any, and what else this launch begins with


GROUPS: dict[str, Any] = {
    "model": ModelSettings,
    "data": DataSettings,
    "checkpoint": CheckpointSettings,
    "early_stopping": EarlyStoppingSettings,
    "averaging": AveragingSettings,
    "sample": SampleSettings,
    "layer_sizes": LayerSizeSettings,
    **groups_of_addons(),
}


def _rules_of_fields() -> dict[str, Rule]:
    """Collect each setting's `Rule` (its bounds, and what a resume allows) by its dotted key."""
    rules = {}
    for group, settings_class in GROUPS.items():
        for field in fields(settings_class):
            rules[f"{group}.{field.name}"] = rule_of(field)
    # A rule's `unless` lists when the setting has no effect. An add-on may add such a condition.
    for addon in seams.working().values():
        for key, condition in addon.overrules.items():
            rules[key] = replace(rules[key], unless=(*rules[key].unless, condition))
    return rules


# By dotted key: the fields above, and the keys that are no field. Any other `trainer.*` is free.
RULES = _rules_of_fields() | {
    "seed_everything": Rule(Decides.NOTHING, OnResume.FIXED),
    "model.class_path": Rule(Decides.NETWORK, OnResume.FIXED),
    "model.vocab_size": Rule(Decides.BATCHES, OnResume.FIXED),
    "model.context_length": Rule(Decides.BATCHES, OnResume.FIXED),
    "data.class_path": Rule(Decides.BATCHES, OnResume.FIXED),
    "trainer.gradient_clip_val": Rule(least=0),
    "trainer.gradient_clip_algorithm": Rule(),
    "trainer.accumulate_grad_batches": Rule(Decides.BATCHES, OnResume.CHECKED),
    "trainer.limit_train_batches": Rule(Decides.BATCHES),
    "trainer.overfit_batches": Rule(Decides.BATCHES),
    "trainer.accelerator": Rule(Decides.NOTHING, OnResume.FREE),
    "trainer.devices": Rule(Decides.NOTHING, OnResume.FREE),
    "trainer.num_nodes": Rule(Decides.NOTHING, OnResume.FREE),
    "trainer.precision": Rule(Decides.NOTHING, OnResume.FREE),
    "trainer.logger": Rule(Decides.NOTHING, OnResume.FREE),
    "trainer.enable_progress_bar": Rule(Decides.NOTHING, OnResume.FREE),
    "trainer.default_root_dir": Rule(Decides.NOTHING, OnResume.NOT_KEPT),
    "trainer.max_time": Rule(Decides.NOTHING, OnResume.NOT_KEPT),
}


def _require_name_or_class(key: str, value: object, *names: str) -> None:
    if not (callable(value) or value in names):
        raise UserError(f"{key} is {value}. Choose from {', '.join(names)}, or a class.")


def _require_steps_or_fraction(key: str, value: float) -> None:
    """Refuse a length like 2.5, which is neither whole steps nor a share of the run."""
    if value >= 1 and value % 1 != 0:
        raise UserError(f"{key} is {value}. Give whole steps, or a fraction below 1.")
