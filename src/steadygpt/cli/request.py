"""What a command asks for. Flags beat config files, which beat the settings in a checkpoint.

The command's *arguments* are its words, with each config file read. A setting is *stated* if they
give it a value. The *config* is what the parser makes of them, with all the defaults.
"""

import io
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import yaml
from jsonargparse import ArgumentParser, Namespace

from steadygpt import seams
from steadygpt.cli.config_files import Argument, expand_configs
from steadygpt.cli.config_keys import inline_configs
from steadygpt.cli.parser import (
    STOCK,
    STOCK_KEYS,
    classes_in,
    gpt_class_in,
    settings_parser,
    stock_parser,
)
from steadygpt.cli.parsing import defaults_of, note_repeats, short_errors
from steadygpt.cli.setting_checks import leaves_lr_to_us
from steadygpt.cli.stated import stated_keys
from steadygpt.data.tokens.vocabularies import LEARNED
from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.saved_settings import NOT_SAVED, is_module_of_addon
from steadygpt.seams.choosing import ChoosesSettings
from steadygpt.support import ranks
from steadygpt.support.limits import check_limits
from steadygpt.support.places import Place, scrubbed
from steadygpt.support.startup import quieten_lightning
from steadygpt.training.overrides import overridden
from steadygpt.training.resume.seeding import run_seed

if TYPE_CHECKING:
    from steadygpt.runs.checkpoint import Checkpoint

TEXT_KEYS = ("data.path", "data.val_path", "data.test_path")


class AssumedHardware(NamedTuple):
    """What a command that only plans a run takes, in place of choosing a device on this machine."""

    device: torch.device | None  # None for hardware that is not here
    precision: str  # on such hardware, unless `trainer.precision` is set


@dataclass
class Request:
    """A command's arguments, what the parser has made of them, and the checkpoint they name."""

    command: str
    arguments: list[Argument]
    classes: dict[str, Any]  # the module's under "model", and the data module's under "data"
    gpt_class: Any  # the subclass of `GPT` that `model.network` names, if it names one
    parser: ArgumentParser
    config: Namespace = field(default_factory=Namespace)
    checkpoint: "Checkpoint | None" = None  # the one that is resumed or scored
    is_branch: bool = False
    assumed_hardware: AssumedHardware | None = None

    @property
    def stated(self) -> set[str]:
        """The dotted keys that a flag or a config gives a value."""
        return stated_keys(self.arguments)

    @property
    def saved_settings(self) -> dict[str, Any]:
        """The settings in the checkpoint, by group. Empty if there is none, or if it has none."""
        return self.checkpoint.extras.get("settings", {}) if self.checkpoint else {}

    @property
    def criteria(self) -> dict[str, str | None]:
        """What an add-on is asked to choose the settings by, like the value of `--budget`.

        The keys are the options' names. The run records them, for `--auto_resume` to compare.
        """
        criteria = {}
        for addon in seams.addons_with(ChoosesSettings):
            criteria.update(addon.criteria(self))
        return criteria

    @property
    def root(self) -> Path:
        """The folder in which `lightning_logs` lies."""
        return Place(self.config.trainer.default_root_dir or ".").path()

    @property
    def has_other_network(self) -> bool:
        """Whether `model.network` names a non-`GPT` network, which our sizes do not describe."""
        return bool(self.config.get("model.network")) and not self.gpt_class

    @property
    def is_stock(self) -> bool:
        """Whether the run has no code of the user's in its module, its network or its data module.

        Some automatic choices, like bf16 on a CPU, are safe only then. A subclass that overrides
        nothing counts as ours.
        """
        if self.has_other_network:
            return False
        if not all(issubclass(self.classes[group], stock) for group, stock in STOCK.items()):
            return False
        classes = [*self.classes.values(), self.gpt_class]
        return not any(overridden(kind) for kind in classes if kind)

    def takes(self, key: str) -> bool:
        """Tell whether the command has this built-in `model.*` or `data.*` setting.

        In a class that does not derive from ours, an argument of that name may mean something else.
        """
        group = key.partition(".")[0]
        return key in self.config and issubclass(self.classes[group], STOCK[group])

    def settings(self) -> dict[str, Any]:
        """Return the settings as `config.yaml` has them."""
        settings = self._as_plain_values(self.config)
        # Drop an `lr` that the parser has filled in from the optimizer class's default. If it were
        # saved, a resume would take it for the user's choice, and use it over `model.peak_lr`.
        if leaves_lr_to_us(self.arguments, self.config):
            del settings["model"]["optimizer"]["init_args"]["lr"]
        return settings

    def defaults(self) -> dict[str, Any]:
        """Return each setting's default, in the form of `settings`."""
        return self._as_plain_values(defaults_of(self.parser))

    def _as_plain_values(self, config: Namespace) -> dict[str, Any]:
        """Turn a config into what YAML can hold, without the command's own options."""
        settings = yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))
        return {key: value for key, value in settings.items() if key not in NOT_SAVED}


def read_request(command: str, typed: list[str], description: str = "") -> Request:
    """Parse a command's words, over the settings of any checkpoint that they name.

    The words are parsed twice: first to find the checkpoint, and then over its settings. After
    `--help` or `--print_config`, it prints and exits. `description` is for the help.
    """
    quieten_lightning()
    arguments = expand_configs(typed)
    classes = classes_in(arguments, command)
    gpt_class = gpt_class_in(arguments)
    asks_for_help = "-h" in typed or "--help" in typed
    prints_config = any(word.startswith("--print_config") for word in typed)
    # A parser remembers `--print_config` after an error, so that one must not be used again.
    if classes == STOCK and not (gpt_class or asks_for_help or prints_config):
        parser = stock_parser(command)
    else:
        parser = settings_parser(command, description, classes, bool(gpt_class), asks_for_help)
    words = inline_configs(arguments, parser, STOCK_KEYS)  # each config as `--config=<YAML text>`
    if asks_for_help:
        from steadygpt.cli.settings_help import short_help

        # `--help all` asks for the parser's own, long help.
        print(parser.format_help() if words[-1] == "all" else short_help(parser))
        raise SystemExit(0)

    request = Request(command, arguments, classes, gpt_class, parser)
    # The first parse only finds the checkpoint, so it must not print the config yet.
    words_without_print = [word for word in words if not word.startswith("--print_config")]
    hiding_secrets = _printing_no_secrets() if prints_config else nullcontext()
    with short_errors(parser, words), hiding_secrets:
        request.config = parser.parse_args(words_without_print)
        _find_checkpoint(request)
        # If the checkpoint was trained with an add-on's module class, start over with that class,
        # since the parser must know the class's own settings.
        saved_module = request.saved_settings.get("model", {}).get("class_path")
        if is_module_of_addon(saved_module) and not request.config.model.class_path:
            return read_request(command, [f"--model={saved_module}", *typed], description)
        if request.checkpoint:
            from steadygpt.cli.from_checkpoint import saved_config

            request.config = parser.parse_args(words, saved_config(request, request.checkpoint))
        elif prints_config:
            parser.parse_args(words)  # which prints the config, and exits

    if stated_models(request):
        from steadygpt.cli.model_names import expand_model_names, require_models

        expand_model_names(request)
        require_models(request)
    _check_request(request)
    return request


def _find_checkpoint(request: Request) -> None:
    """Set `request.checkpoint` if the command has one, and check any `--name` of the run."""
    config = request.config
    request.is_branch = bool(config.get("branch"))
    if request.is_branch and not config.ckpt_path:
        raise UserError("--branch needs a checkpoint to go on from. Add --ckpt_path FILE.")
    if config.ckpt_path or config.auto_resume:
        from steadygpt.cli.from_checkpoint import checkpoint_for

        request.checkpoint = checkpoint_for(request)
    if config.get("name") is not None:
        from steadygpt.runs.names import check_name

        resumed_run = None
        if request.checkpoint and not request.is_branch:
            resumed_run = RunFolder.holding(request.checkpoint.path)  # None if it is in no run
        check_name(config.name, request.root, resumed_run)


def _check_request(request: Request) -> None:
    """Refuse a number beyond its limit, and warn of a repeated source."""
    # Our own `model.*` and `data.*` are left out, since their rules in `settings.py` check them.
    check_limits("", {key: value for key, value in request.config.items() if key not in STOCK_KEYS})
    words = [argument for argument in request.arguments if isinstance(argument, str)]
    note_repeats(words, [f"--{key}" for key in TEXT_KEYS])


def stated_models(request: Request) -> dict[str, str]:
    """Return the stored models that the user has named, like {"model.init_from": "best"}."""
    keywords = ("auto", "bytes", *LEARNED)
    models: dict[str, str] = {}
    for key in ("model.init_from", "data.tokenizer"):
        if key in request.stated and request.takes(key):
            name = request.config[key]
            if isinstance(name, str) and name.lower() not in keywords:
                models[key] = name
    return models


def seed_of(request: Request) -> int:
    """Return the run's seed.

    For `seed_everything: true` or `false` one is drawn, since exact resuming needs a seed. A
    resumed run keeps the one that it drew.
    """
    seed = request.config.seed_everything
    if isinstance(seed, bool):
        # All processes of a job need the same seed, so a child process takes its parent's.
        drawn_seed = run_seed() if ranks.parent() else secrets.randbits(31)
        return request.saved_settings.get("seed_everything", drawn_seed)
    if not 0 <= seed < 2**32:
        raise UserError(f"seed_everything is {seed}. Set it from 0 to {2**32 - 1}.")
    return seed


@contextmanager
def _printing_no_secrets() -> Iterator[None]:
    """Catch the config that the parser prints before it exits, and print it without secrets."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        text = printed.getvalue()
        config = yaml.safe_load(text)
        # `scrubbed` removes the secrets. Without any, the parser's own layout is kept.
        if scrubbed(config) != config:
            text = yaml.safe_dump(scrubbed(config))
        print(text, end="")
