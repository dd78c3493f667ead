"""The LightningCLI behind `fit`, `validate`, `test`, `predict`, `prepare` and `review`."""

import io
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from steadygpt.cli import setting_checks as checks
from steadygpt.cli.arguments import PARSER_OPTIONS, known_keys, note_repeats, short_errors
from steadygpt.cli.commands.budgeting import spend_budget
from steadygpt.cli.commands.settings_help import short_help
from steadygpt.cli.config_files import expand_configs, inline_configs, is_typed, stated_keys
from steadygpt.data.tokenizer import Conventions
from steadygpt.datamodule import TextDataModule
from steadygpt.engine.callbacks import overrides
from steadygpt.engine.callbacks.averaging import WeightAverage
from steadygpt.engine.callbacks.layers import LayerSizes
from steadygpt.engine.callbacks.recovery import Recovery
from steadygpt.engine.callbacks.stopping import ResumableEarlyStopping
from steadygpt.engine.callbacks.tensorboard import TextSamples
from steadygpt.engine.guarantees import CheckpointSettings
from steadygpt.engine.hardware import choose_accelerator
from steadygpt.engine.run import Run
from steadygpt.engine.seeding import run_seed
from steadygpt.engine.trainer import (
    asks_for_several,
    build_trainer,
    check_strategy,
    max_seconds,
    starts_processes,
)
from steadygpt.errors import NeedsOwnProcess, UserError
from steadygpt.inference.loading import StoredModel, conventions_of, open_model
from steadygpt.limits import check_limits
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.module import GPTModule
from steadygpt.plan import hardware as plan_settings
from steadygpt.plan.budget import Budget, BudgetPlan
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.finding import Experiment, find_checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.mirror import fetched
from steadygpt.runs.saved_settings import (
    NOT_SAVED,
    refuse_removed_secrets,
    restorable_settings,
    without_secrets,
)
from steadygpt.runs.settings import NETWORK_SETTINGS, Change, changes, flatten, refuse_fixed_changes
from steadygpt.support import ranks
from steadygpt.support.places import Place, scrubbed
from steadygpt.support.startup import quieten_lightning

TRAINER_DEFAULTS = {
    "devices": 1,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "gradient_clip_val": 1.0,
}
SCORING = ("validate", "test", "predict")
_SOURCES = ("--data.path", "--data.val_path")
_NULL_IS_TRUE = ("data.shift_windows", "data.strip_gutenberg")
_SIZES = ("vocab_size", "context_length")

log = logging.getLogger(__name__)


class SteadyCLI(LightningCLI):
    """Parses one command's settings and builds its objects. The command then runs them."""

    def __init__(
        self, command: str, description: str, arguments: list[str], may_launch: bool = True
    ) -> None:
        quieten_lightning()
        self.command, self.may_launch = command, may_launch
        self.checkpoint: Checkpoint | None = None  # the one that is resumed or scored
        self.changes: list[Change] = []
        self.budget: BudgetPlan | None = None
        self.conventions = Conventions()  # of the model of `init_from`
        self.has_corpus = True  # `review` can do without, if the plan states its size
        self.arguments = expand_configs(arguments)
        self.classes = checks.named_in(self.arguments, command)
        self.gpt_class = checks.gpt_class_in(self.arguments)  # which gets the settings
        summary, _, example = description.partition("\n\n")
        about = {"prog": f"steadygpt {command}", "description": summary, "epilog": example}
        super().__init__(
            self.classes["model"],
            self.classes["data"],
            run=False,
            seed_everything_default=123,
            parser_kwargs=about | PARSER_OPTIONS,
            save_config_callback=None,  # `fit` writes it, and may write it again on a resume
            auto_configure_optimizers=False,  # `--optimizer` would drop the schedule
            load_from_checkpoint_support=False,  # a checkpoint must not name code to call
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """A class of the user's own takes flat arguments, just as ours do."""
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        for group, kind in self.classes.items():
            skip = {*_SIZES, *["network"] * bool(self.gpt_class)} if group == "model" else set()
            parser.add_class_arguments(
                kind, group, skip=skip, fail_untyped=False, instantiate=False, sub_configs=True
            )
            meaning = f"A class of your own in place of ours. `--{group} my.Class` is short for it."
            parser.add_argument(f"--{group}.class_path", type=str | None, help=meaning)
        if issubclass(self.classes["data"], TextDataModule):  # the saved settings say which it was
            taken = (action for action in parser._actions if action.dest in _NULL_IS_TRUE)
            parser.set_defaults({action.dest: True for action in taken if action.default is None})
        if self.gpt_class:
            parser.add_argument("--model.network", type=Callable[[Architecture], GPT] | None)
        if not issubclass(self.classes["data"], TextDataModule):
            for name in _SIZES:
                meaning = f"If the data module has no attribute `{name}`."
                parser.add_argument(f"--model.{name}", type=int | None, help=meaning)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(CheckpointSettings, "checkpoint")
        parser.add_class_arguments(ResumableEarlyStopping, "early_stopping")
        parser.add_class_arguments(WeightAverage, "averaging")
        parser.add_class_arguments(Recovery, "recovery")
        parser.add_class_arguments(TextSamples, "sample")
        parser.add_class_arguments(LayerSizes, "layer_sizes")
        plan_settings.add_to(parser)
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint, a run folder, or `last` or `best` for those of the newest run.",
        )
        parser.add_argument(
            "--auto_resume",
            type=bool,
            nargs="?",
            const=True,
            default=False,
            help="Resume the newest run that has these settings, or else start one.",
        )
        if self.command in ("fit", "review"):
            meaning = (
                "A time like 90s, 5m or 2h, or FLOPs like 1e15. It chooses what is not stated."
            )
            parser.add_argument("--budget", type=str | None, help=meaning)
        if self.command == "fit":
            meaning = "Continue from --ckpt_path in a new run, and leave the old run as it is."
            parser.add_argument("--branch", action="store_true", help=meaning)
        else:
            parser.add_argument("--json", action="store_true", help="Print one JSON object.")
        if self.command == "predict":
            parser.add_argument("--output", default="predictions.pt", help="The file to write.")

    # Parsing

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """The command line beats config files, which beat the settings in a checkpoint."""
        args = inline_configs(self.arguments, parser, checks.STOCK_KEYS)
        if {"-h", "--help"} & {*args}:
            print(parser.format_help() if args[-1] == "all" else short_help(parser))
            raise SystemExit(0)
        with short_errors(parser, args), _printing_no_secrets(args):
            given = parser.parse_args([a for a in args if not a.startswith("--print_config")])
            found = self._find_checkpoint(given)
            self.checkpoint, self.config = found and found.without_tensors(), given
            del found  # the parser's caught errors keep this frame, and so the mapped file
            if self.checkpoint:
                self.config = parser.parse_args(args, self._saved_config(self.checkpoint, given))
            elif any(argument.startswith("--print_config") for argument in args):
                parser.parse_args(args)
        if not self.may_launch and starts_processes(self.config.trainer.as_dict()):
            raise NeedsOwnProcess
        self._settle_seed()
        check_limits("", dict(self.config.items()))
        note_repeats([each for each in self.arguments if isinstance(each, str)], _SOURCES)

    def _find_checkpoint(self, given: Namespace) -> Checkpoint | None:
        root, name = Place(given.trainer.default_root_dir or ".").path(), given.ckpt_path
        self.is_branch, is_fit = bool(given.get("branch")), self.command == "fit"
        if self.is_branch and not name:
            raise UserError("--branch needs a checkpoint to go on from. Add --ckpt_path FILE.")
        if given.auto_resume:
            if self.is_branch:
                if begun := self._experiment(given).branch_in(root, name):
                    name, self.is_branch = str(begun.path), False
            elif name in (None, "last"):
                begun = self._experiment(given).run_in(root)
                name = str(begun.path) if begun else None
            elif not (RunFolder.newest(root) if name == "best" else fetched(name, "one").exists()):
                name = None
        writes = is_fit and not self.is_branch
        return find_checkpoint(name, root, latest=is_fit, writes=writes) if name else None

    def _experiment(self, given: Namespace) -> Experiment:
        settings = flatten(self._settings_of(given))
        stated = stated_keys(self.arguments) & settings.keys()
        return Experiment(scrubbed(settings), stated, flatten(self._defaults()), _budget_of(given))

    def _request(self) -> dict[str, Any]:
        """What the user has asked for over the run's life, by which `--auto_resume` knows it."""
        if not self.checkpoint or self.is_branch:
            stated = stated_keys(self.arguments) & flatten(self.settings).keys()
            return {"stated": sorted(stated), "budget": _budget_of(self.config)}
        earlier = self.checkpoint.ours.get("request", {})
        stated = {*earlier.get("stated", ()), *(change.key for change in self.changes)}
        return earlier | {"stated": sorted(stated)}

    def _settings_of(self, config: Namespace) -> dict[str, Any]:
        settings = self._as_saved(config)
        if self._gives_our_lr_to_optimizer(config):
            del settings["model"]["optimizer"]["init_args"]["lr"]
        return settings

    def _gives_our_lr_to_optimizer(self, config: Namespace) -> bool:
        return checks.leaves_lr_to_us(self.arguments, config) and "model.peak_lr" in config

    def _saved_config(self, checkpoint: Checkpoint, given: Namespace) -> Namespace:
        defaults, stated = flatten(self._defaults()), flatten(self._as_saved(given))
        keys = known_keys(self.parser)
        own = [k for k in keys if k.startswith(("model.", "data.")) and k not in checks.STOCK_KEYS]
        unstated = {key: value for key, value in defaults.items() if stated[key] == value}
        saved = restorable_settings(checkpoint, keys, own, unstated, training=self.command == "fit")
        kept = flatten({"data": checkpoint.ours["data_defaults"]})  # also if it has no settings
        saved = {key: value for key, value in kept.items() if key in keys} | saved
        return self.parser.parse_object(deepcopy(saved))  # it changes lists in place

    def _as_saved(self, config: Namespace) -> dict[str, Any]:
        settings = yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))
        return {key: value for key, value in settings.items() if key not in NOT_SAVED}

    def _defaults(self) -> dict[str, Any]:
        return self._as_saved(self.parser.get_defaults())

    def _settle_seed(self) -> None:
        """A run always has a seed, or it could not be resumed. `true` and `false` draw one."""
        seed = self.config.seed_everything
        if isinstance(seed, bool):
            saved = self.checkpoint.ours.get("settings", {}) if self.checkpoint else {}
            drawn = run_seed() if ranks.parent() else secrets.randbits(31)
            self.config.seed_everything = saved.get("seed_everything", drawn)
        elif not 0 <= seed < 2**32:
            raise UserError(f"seed_everything is {seed}. Set it from 0 to {2**32 - 1}.")

    # All the checks that need no data, since preparing that may take long

    def before_instantiate_classes(self) -> None:
        config, checkpoint, is_fit = self.config, self.checkpoint, self.command == "fit"
        saved = checkpoint.ours.get("settings", {}) if checkpoint else {}
        init_from, base = config.get("model.init_from"), None
        if self.command in SCORING and not (checkpoint or init_from):
            raise UserError(f"{self.command} needs weights. Add --ckpt_path FILE, last or best.")
        # On a resume, the config may still hold what `init_from` overrode when the run began.
        if checkpoint and (init_from or not is_fit):
            self._adopt(checkpoint, saved.get("data", {}).get("tokenizer"), announce=not is_fit)
        elif init_from:
            self._adopt(base := open_model(init_from), init_from, announce=True)
            if base.has_tokenizer:
                self.conventions = conventions_of(base)
        if config.get("budget"):
            self._spend_budget(base)

        self.settings = self._settings_of(config)
        needed = ("model", "data", "trainer") if is_fit else ("model", "data")
        refuse_removed_secrets({group: self.settings[group] for group in needed})
        if self._gives_our_lr_to_optimizer(config):
            config.model.optimizer.init_args.lr = config.model.peak_lr
        if checkpoint and is_fit:
            before, model = saved.get("model", {}), self.settings["model"]
            has_new_end = model.get("decay_steps") != before.get("decay_steps")
            if has_new_end and model.get("decay_changes") == (before.get("decay_changes") or {}):
                config.model.decay_changes = model["decay_changes"] = None  # they were for the old
            self.changes = changes(scrubbed(saved), scrubbed(self.settings), self._defaults())
            refuse_fixed_changes(self.changes, checkpoint.path, checkpoint.step)
        self.request = self._request()
        if checkpoint:  # it has the weights and the tokenizer, so their sources are not needed
            self._set("model.init_from", None)
            if checkpoint.has_tokenizer:
                self._set("data.tokenizer", str(checkpoint.path))
            if checkpoint.has_shape:
                self._set("model.max_context_length", checkpoint.base_architecture.context_length)

        if config.trainer.fast_dev_run:
            self._set("model.warmup", 0)
        checks.refuse_mistakes(config, self.gpt_class, is_new_fit=is_fit and not checkpoint)
        if is_fit or self.command in SCORING:
            several = asks_for_several(config.trainer.as_dict())
            config.trainer.accelerator = choose_accelerator(config.trainer.accelerator, several)
        # A review may be for hardware that is not here, and then there is no device.
        self.device, self.precision = plan_settings.hardware(config, self.command == "review")
        check_strategy(config.trainer.strategy, self.precision, self.classes["model"])
        config.trainer.precision = self.precision
        if self.command == "review":
            plan_settings.stand_in_for_the_trainer(config, self.device)
        if not checkpoint:
            for notice in checks.unused_settings(
                config, self.gpt_class, self.parser.get_defaults()
            ):
                log.warning(notice)

    def _spend_budget(self, base: StoredModel | None) -> None:
        config = self.config
        Budget.parse(config.budget)
        if self.checkpoint:
            log.info("A resumed run keeps its plan, so --budget has no effect.")
            return
        if config.get("model.network") and not self.gpt_class:
            raise UserError("--budget sizes the GPT, and cannot size model.network. Leave one out.")
        if self.command == "fit":
            several = asks_for_several(config.trainer.as_dict())
            config.trainer.accelerator = choose_accelerator(config.trainer.accelerator, several)
        hardware = plan_settings.hardware(config, self.command == "review")
        shape = base.base_architecture if base else None
        self.budget = spend_budget(
            config, self.arguments, self.classes, hardware, shape, self.conventions
        )

    def _takes(self, key: str) -> bool:
        """A user's class may lack a setting of ours, or mean something else by its name."""
        group = key.partition(".")[0]
        return key in self.config and issubclass(self.classes[group], checks.STOCK[group])

    def _set(self, key: str, value: Any) -> None:
        if self._takes(key):
            self.config[key] = value

    def _adopt(self, source: StoredModel, tokenizer: str | None, announce: bool) -> None:
        """A model's shape and tokenizer are its own, whatever the config says."""
        network = self.config.get("model.network")
        is_other = isinstance(source, Checkpoint) and not source.has_shape
        if (network and not self.gpt_class) or (is_other and source is self.checkpoint):
            return
        shape = asdict(source.base_architecture)
        own = {f"model.{name}": shape[name] for name in NETWORK_SETTINGS}
        if source is not self.checkpoint:
            own |= self._dropout_of(source.base_architecture)
        elif source.lora and "settings" not in source.ours:  # a user's own Trainer saved it
            own |= {f"model.lora_{name}": value for name, value in asdict(source.lora).items()}
        own["data.tokenizer"] = tokenizer or str(source.path)
        own = {key: value for key, value in own.items() if self._takes(key)}
        stated = stated_keys(self.arguments)
        replaced = [
            Change(key, self.config[key], value)
            for key, value in own.items()
            if key in stated and self.config[key] != value
        ]
        if announce and replaced:
            log.info("The model's own settings replace yours: %s.", "; ".join(map(str, replaced)))
        for key, value in own.items():
            self.config[key] = value
        if self.config.get("model.init_from"):
            window = self.config.get("data.context_length") or 0
            self._set("model.max_context_length", source.base_architecture.positions_for(window))

    def _dropout_of(self, base: Architecture) -> dict[str, float]:
        if "model.dropout" not in stated_keys(self.arguments):
            return {"model.dropout": base.dropout}
        if self.config.get("model.dropout") and not base.dropout:
            log.warning(
                "model.dropout is %g, and this model was trained with none. That can wreck it. "
                "Leave model.dropout out, or set it to 0.",
                self.config.model.dropout,
            )
        return {}

    # Building

    def instantiate_classes(self) -> None:
        built = self.config_init = self.parser.instantiate(self.config)
        data = self.datamodule = self.classes["data"](**_arguments(built.data))
        if isinstance(data, TextDataModule) and self.checkpoint:
            data.take_up(self.checkpoint.ours)
        elif isinstance(data, TextDataModule):
            data.inherit(self.conventions)
            if is_typed(self.arguments, "data.text_field"):
                data.text = replace(data.text, is_field_typed=True)
        if self.budget and not self.budget.recipe.was_cached:
            data.corpus.from_cache = False  # the planner has just put it there
        if self.command == "prepare":  # the data alone: the network may not even fit here
            return
        kind, arguments = self.classes["model"], _arguments(built.model)
        if self.gpt_class:
            own = self.config.model.network.get("init_args", Namespace())
            arguments["network"] = partial(self.gpt_class, **vars(own))
        self.trainer = build_trainer(vars(built.trainer), self.command == "fit")
        stated = {name: arguments.pop(name, None) for name in _SIZES}
        for name in checks.accepted(kind, _SIZES):
            arguments[name] = stated[name] or self._size(name)
        is_open = arguments.get("lora_rank") and arguments.get("lora_tokens", ()) is None
        if is_open and isinstance(data, TextDataModule) and self.has_corpus and data.new_tokens:
            arguments["lora_tokens"] = self.settings["model"]["lora_tokens"] = data.new_tokens
        # As shapes alone, a network takes no memory until it has been checked and can be sharded.
        touches_weights = any(overrides(kind, m) for m in ("__init__", "setup", "configure_model"))
        is_stock = issubclass(kind, GPTModule) and not (touches_weights or arguments.get("network"))
        with torch.device("meta") if is_stock else torch.get_default_device():
            self.model = kind(**arguments)

    def _size(self, name: str) -> int:
        data = self.datamodule
        if name == "vocab_size" and self.checkpoint and self.checkpoint.has_shape:
            return self.checkpoint.base_architecture.vocab_size  # an imported one may be padded
        may_be_absent = self.command == "review" and self.config.plan.unique_tokens
        if name == "vocab_size" and may_be_absent and (size := plan_settings.vocab_size(data)):
            self.has_corpus = False
            return size
        return checks.size_of(data, name, self.trainer)

    def as_run(self) -> Run:
        built, trainer = self.config_init, self.trainer
        saves = built.trainer.enable_checkpointing is not False and not trainer.barebones
        return Run(
            *(self.model, self.datamodule, trainer, without_secrets(self.settings)),
            keep=built.checkpoint if saves else None,
            early_stopping=built.early_stopping,
            averaging=built.averaging,
            sample=built.sample,
            recovery=built.recovery,
            precision=self.precision,
            device=self.device,
            checkpoint=self.checkpoint,
            changes=self.changes,
            is_branch=self.is_branch,
            budget=self.budget,
            request=self.request,
            layer_sizes=built.layer_sizes,
            max_seconds=max_seconds(built.trainer.max_time),
        )


@contextmanager
def _printing_no_secrets(arguments: list[str]) -> Iterator[None]:
    """The parser prints the config itself, and exits."""
    if not any(argument.startswith("--print_config") for argument in arguments):
        yield
        return
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        text, config = printed.getvalue(), yaml.safe_load(printed.getvalue())
        print(text if scrubbed(config) == config else yaml.safe_dump(scrubbed(config)), end="")


def _budget_of(config: Namespace) -> str | None:
    return str(Budget.parse(config.budget)) if config.get("budget") else None


def _arguments(group: Namespace) -> dict[str, Any]:
    return {k: v for k, v in vars(group).items() if k != "class_path" and not k.startswith("__")}


class SettingsAlone(SteadyCLI):
    """Parses and checks, and neither reads the text nor builds anything."""

    def _settle_seed(self) -> None:
        if isinstance(self.config.seed_everything, bool):  # a drawn seed would differ each time
            self.config.seed_everything = self.seed_everything_default
        super()._settle_seed()

    def _spend_budget(self, base: StoredModel | None) -> None:
        Budget.parse(self.config.budget)

    def before_instantiate_classes(self) -> None:
        config = self.config
        if config.get("budget"):  # the checks would hold the stated values against the defaults
            self._spend_budget(None)
            self.settings = self._as_saved(config)
            self.device, self.precision = plan_settings.hardware(config, for_review=False)
        elif self.arguments:
            super().before_instantiate_classes()

    def instantiate_classes(self) -> None:
        pass


def settings_parser(command: str) -> LightningArgumentParser:
    return SettingsAlone(command, "", []).parser
