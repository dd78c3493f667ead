"""What the command line settles before it builds a run: its classes, mistakes and idle settings."""

import inspect
from collections.abc import Iterable
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

from steadygpt import optim as optimizers
from steadygpt.cli.config_files import Argument, stated_class, stated_value
from steadygpt.datamodule import TextDataModule
from steadygpt.engine.callbacks import overrides
from steadygpt.engine.network import check_network_settings
from steadygpt.errors import UserError, require_at_least
from steadygpt.inference.loading import import_class
from steadygpt.model.protocol import takes_shape
from steadygpt.module import GPTModule
from steadygpt.runs.settings import NETWORK_SETTINGS

STOCK: dict[str, type] = {"model": GPTModule, "data": TextDataModule}
STOCK_KEYS = frozenset(
    f"{group}.{name}"
    for group, kind in STOCK.items()
    for name in inspect.signature(kind).parameters
)
_BASES = {"model": LightningModule, "data": LightningDataModule}


def named_in(arguments: list[Argument], command: str) -> dict[str, Any]:
    """The module's and the data's class, which decide what settings there are.

    Importing runs code, so this takes the user's own words, and never a checkpoint's settings.
    """
    for key in ("model.network", "model.optimizer", "model.schedule"):  # the parser drops the cause
        found = import_class(name) if (name := stated_class(arguments, key)) else None
        if key == "model.network" and isinstance(found, type) and not issubclass(found, nn.Module):
            raise UserError(f"{key} is {name}, which is not a network. Name a class of nn.Module.")
    classes: dict[str, Any] = dict(STOCK)
    for group, base in _BASES.items():
        if name := stated_class(arguments, f"{group}.class_path"):
            kind = classes[group] = import_class(name)
            if not (isinstance(kind, type) and issubclass(kind, base)):
                hint = " A network goes under --model.network." * (group == "model")
                raise UserError(f"--{group} is {name}, which is not a {base.__name__}.{hint}")
    if not issubclass(data := classes["data"], TextDataModule):
        if not overrides(data, "train_dataloader"):
            raise UserError(f"{data.__name__} has no train_dataloader. Add one.")
        if command in ("prepare", "review"):
            raise UserError(
                f"{command} is for TextDataModule and its subclasses. Leave --data out."
            )
    if command == "review" and not issubclass(classes["model"], GPTModule):
        raise UserError("review is for GPTModule and its subclasses. State a plan with --plan.")
    return classes


def gpt_class_in(arguments: list[Argument]) -> Any:
    name = stated_class(arguments, "model.network")
    return found if name and takes_shape(found := import_class(name)) else None


def leaves_lr_to_us(arguments: list[Argument], config: Namespace) -> bool:
    """Whether `model.optimizer` is a class whose `lr` the parser has merely filled in."""
    key = "model.optimizer.init_args.lr"
    if key not in config or stated_value(arguments, key, "model.optimizer.lr") is not None:
        return False
    usual = inspect.signature(import_class(config.model.optimizer.class_path)).parameters.get("lr")
    return usual is None or config[key] == usual.default


def accepted(kind: type, names: Iterable[str]) -> list[str]:
    """Those that the class takes, itself or through its `**kwargs`."""
    keys: Iterable[str] = STOCK_KEYS
    if kind is not GPTModule:
        keys = ArgumentParser().add_class_arguments(kind, "model", fail_untyped=False)
    return [name for name in names if f"model.{name}" in keys]


def size_of(data: LightningDataModule, name: str, trainer: Trainer) -> int:
    """`vocab_size` or `context_length`. A data module may know it only once it is set up."""
    if getattr(data, name, None) is None and name not in data.hparams:
        data.trainer = trainer
        data.prepare_data()
        data.setup("fit")
    if not (size := getattr(data, name, None) or data.hparams.get(name)):
        raise UserError(
            f"The network needs the data's {name}. Give {type(data).__name__} an attribute of that "
            f"name, or set --model.{name}."
        )
    return int(size)


_OUR_METRICS = ("val_loss", "val_perplexity", "val_bits_per_byte", "train_loss", "grad_norm", "lr")
_OF_OUR_SCHEDULE = ("initial_lr", "min_lr", "warmup", "decay_steps")


def refuse_mistakes(config: Namespace, gpt_class: type | None, is_new_fit: bool) -> None:
    require_at_least(0, "trainer.", gradient_clip_val=config.trainer.gradient_clip_val)
    if config.model.class_path:
        return  # it may read its settings another way, so it checks them when it is built
    model = vars(config.model) | {"vocab_size": 1, "context_length": 1}
    check_network_settings(model, gpt_class or model["network"])
    if is_new_fit and model["lora_rank"] and not model["init_from"]:
        raise UserError(
            "model.lora_rank freezes the weights, and these would be random. "
            "Name a trained model with --model.init_from, or leave model.lora_rank out."
        )
    classes = {name: type for name in ("optimizer", "schedule") if not isinstance(model[name], str)}
    optimizers.check_settings(model | classes)
    if is_new_fit and config.trainer.max_steps > 0 and "schedule" not in classes:
        optimizers.Schedule.from_settings(model, 0, config.trainer.max_steps)
    for key in ("checkpoint.monitor", "early_stopping.monitor"):
        if config[key] not in _OUR_METRICS and not config.trainer.callbacks:
            raise UserError(
                f"{key} is {config[key]}, and nothing logs that. "
                f"Choose from: {', '.join(_OUR_METRICS)}."
            )


def unused_settings(config: Namespace, gpt_class: type | None, defaults: Namespace) -> list[str]:
    """A setting that a user's class does not take is unknown here, and explains nothing."""
    idle: dict[str, list[str]] = {}

    def note(applies: object, reason: str, group: str, *names: str) -> None:
        for key in (f"{group}.{name}" for name in names):
            is_new = not any(key in keys for keys in idle.values())
            if applies and is_new and config.get(key) != defaults.get(key):
                idle.setdefault(reason, []).append(key)

    def is_not(key: str, value: str) -> bool:
        return key in config and str(config[key]).lower() != value

    def is_class(key: str) -> bool:
        return not isinstance(config.get(key, ""), str)

    network, muon = config.get("model.network"), ("momentum", "momentum_warmup", "neuron_norm")
    replaced = (*NETWORK_SETTINGS, "dropout", "max_context_length", "muon_split_qkv")
    note(network and not gpt_class, "model.network replaces the GPT", "model", *replaced)
    muon_settings = (f"muon_{name}" for name in (*muon, "split_qkv"))
    note(is_not("model.optimizer", "muon"), "model.optimizer is not muon", "model", *muon_settings)
    has_lora = config.get("model.lora_rank")
    note(not has_lora, "model.lora_rank is not set", "model", "lora_alpha", "lora_tokens")
    note(has_lora, "LoRA freezes those", "model", "embedding_lr", "muon_split_qkv")
    note(has_lora and is_not("model.optimizer", "muon"), "LoRA freezes those", "model", "head_lr")
    own = "model.optimizer takes its own arguments"
    note(is_class("model.optimizer"), own, "model", "betas", "weight_decay")
    note(is_class("model.schedule"), "model.schedule is a class", "model", *_OF_OUR_SCHEDULE)
    is_constant = config.get("model.schedule") == "constant"
    note(is_constant, "model.schedule is constant", "model", "min_lr")
    note(is_not("model.schedule", "wsd"), "model.schedule is not wsd", "model", "cooldown_fraction")
    is_gpt2 = is_not("model.architecture", "modern")
    note(is_gpt2, "GPT-2 has no RoPE", "model", "rope_theta")
    is_tied = config.get("model.tie_weights") and not is_gpt2
    note(is_tied, "the tied matrix follows model.head_lr", "model", "embedding_lr")
    limits = ("deviations", "window", "margin", "patience", "lr_factor", "max_tries")
    note(not config.recovery.enabled, "recovery.enabled is false", "recovery", *limits)
    shards = config.trainer.strategy in ("zero", "fsdp2", "fsdp2_hybrid")
    note(not shards, "trainer.strategy is neither FSDP nor ZeRO", "checkpoint", "sharded")
    unclipped = not config.trainer.gradient_clip_val
    note(unclipped, "trainer.gradient_clip_val is not set", "model", "clip_after_warmup")
    note(is_not("data.tokenizer", "bpe"), "data.tokenizer is not bpe", "data", "bpe_vocab_size")
    note(
        config.get("data.val_path"), "data.val_path is the validation text", "data", "val_fraction"
    )
    return [f"No effect, since {reason}: {', '.join(keys)}." for reason, keys in idle.items()]
