"""What a command asks for. Flags beat config files, which beat the settings in a checkpoint."""

import io
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from jsonargparse import ArgumentParser, Namespace

from steadygpt import seams
from steadygpt.cli.arguments import known_keys, note_repeats, short_errors
from steadygpt.cli.config_files import Argument, expand_configs, inline_configs, stated_keys
from steadygpt.cli.parser import STOCK, STOCK_KEYS, classes_in, gpt_class_in, settings_parser
from steadygpt.cli.setting_checks import leaves_lr_to_us
from steadygpt.cli.settings_help import short_help
from steadygpt.data.tokens.vocabularies import LEARNED
from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.finding import Experiment, find_checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import (
    OF_THE_NEWEST,
    check_name,
    holder_of,
    model_path,
    require_model,
    run_called,
)
from steadygpt.runs.saved_settings import (
    NOT_SAVED,
    SHIPPED_MODULES,
    check_lost_settings,
    restorable_settings,
)
from steadygpt.runs.settings import flatten
from steadygpt.seams.choosing import ChoosesSettings
from steadygpt.seams.shipped import refuse_run_of_deleted_addon
from steadygpt.support import display, ranks
from steadygpt.support.limits import check_limits
from steadygpt.support.places import Place, scrubbed
from steadygpt.support.startup import quieten_lightning
from steadygpt.training.overrides import overridden
from steadygpt.training.resume.seeding import run_seed

_TOKENIZERS = (
    "data.tokenizer takes bytes, char, bpe, a tokenizer.json, a run, a model's folder, "
    "or a model of the hub as OWNER/NAME."
)
_SOURCES = ("--data.path", "--data.val_path", "--data.test_path")


class AssumedHardware(NamedTuple):
    """What a command that only plans a run takes, in place of choosing a device on this machine."""

    device: torch.device | None  # None for hardware that is not here
    precision: str  # on such hardware, unless `trainer.precision` is set


@dataclass
class Request:
    command: str
    arguments: list[Argument]
    classes: dict[str, Any]  # the module's and the data's
    gpt_class: Any
    parser: ArgumentParser
    config: Namespace = field(default_factory=Namespace)
    checkpoint: Checkpoint | None = None  # the one that is resumed or scored
    is_branch: bool = False
    assumed_hardware: AssumedHardware | None = None

    @property
    def stated(self) -> set[str]:
        return stated_keys(self.arguments)

    @property
    def criteria(self) -> dict[str, str | None]:
        """What the add-ons are asked to choose the settings by, under their options' names."""
        criteria = {}
        for addon in seams.addons_with(ChoosesSettings):
            criteria.update(addon.criteria(self))
        return criteria

    @property
    def root(self) -> Path:
        return Place(self.config.trainer.default_root_dir or ".").path()

    @property
    def is_stock(self) -> bool:
        """Whether the module, the network and the data module are ours, or add nothing to ours."""
        if self.config.get("model.network") and not self.gpt_class:
            return False
        are_ours = all(issubclass(self.classes[group], stock) for group, stock in STOCK.items())
        classes = filter(None, [*self.classes.values(), self.gpt_class])
        return are_ours and not any(overridden(kind) for kind in classes)

    def takes(self, key: str) -> bool:
        """A user's class may lack a setting of ours, or mean something else by its name."""
        group = key.partition(".")[0]
        return key in self.config and issubclass(self.classes[group], STOCK[group])

    def settings(self) -> dict[str, Any]:
        """As `config.yaml` has them."""
        settings = self._as_plain(self.config)
        if leaves_lr_to_us(self.arguments, self.config):
            del settings["model"]["optimizer"]["init_args"]["lr"]
        return settings

    def defaults(self) -> dict[str, Any]:
        return self._as_plain(self.parser.get_defaults())

    def _as_plain(self, config: Namespace) -> dict[str, Any]:
        settings = yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))
        return {key: value for key, value in settings.items() if key not in NOT_SAVED}


def read_request(command: str, typed: list[str], description: str = "") -> Request:
    quieten_lightning()
    arguments = expand_configs(typed)
    classes, gpt_class = classes_in(arguments, command), gpt_class_in(arguments)
    asks_for_help = bool({"-h", "--help"} & {*typed})
    parser = settings_parser(command, description, classes, bool(gpt_class), asks_for_help)
    words = inline_configs(arguments, parser, STOCK_KEYS)
    if asks_for_help:
        print(parser.format_help() if words[-1] == "all" else short_help(parser))
        raise SystemExit(0)
    request = Request(command, arguments, classes, gpt_class, parser)
    prints = [word for word in words if word.startswith("--print_config")]
    with short_errors(parser, words), _printing_no_secrets() if prints else nullcontext():
        request.config = parser.parse_args([word for word in words if word not in prints])
        _find_checkpoint(request)
        if request.checkpoint:
            refuse_run_of_deleted_addon(request.checkpoint.ours, trains=command == "fit")
        saved = request.checkpoint.ours.get("settings", {}) if request.checkpoint else {}
        if (
            name := saved.get("model", {}).get("class_path")
        ) in SHIPPED_MODULES and not request.config.model.class_path:
            return read_request(command, [f"--model={name}", *typed], description)
        if request.checkpoint:
            request.config = parser.parse_args(words, _saved_config(request, request.checkpoint))
        elif prints:
            parser.parse_args(words)
    _expand_names(request)
    # A checkpoint has its own weights and tokenizer, and a user's class may know more names.
    if not request.checkpoint and request.classes == STOCK:
        for key, name in stated_models(request).items():
            require_model(name, request.root, _TOKENIZERS if key == "data.tokenizer" else "")
    check_limits("", {k: v for k, v in request.config.items() if k not in STOCK_KEYS})
    note_repeats([each for each in arguments if isinstance(each, str)], _SOURCES)
    return request


def _expand_names(request: Request) -> None:
    """A run stores where its model came from, since `last` will soon mean another."""
    saved = flatten(request.checkpoint.ours.get("settings", {})) if request.checkpoint else {}
    for key, name in stated_models(request).items():
        if name == saved.get(key):  # whatever else has taken that name since the run began
            continue
        path = request.config[key] = model_path(name, request.root)
        if name in OF_THE_NEWEST and path != name and request.config.auto_resume:
            raise UserError(
                f"{key} is {name}, which will mean this run itself when --auto_resume repeats the "
                f"command. Set it to {display.quoted(path)}."
            )


def stated_models(request: Request) -> dict[str, str]:
    keys = [key for key in ("model.init_from", "data.tokenizer") if key in request.stated]
    names = {key: request.config[key] for key in keys if request.takes(key)}
    words = ("auto", "bytes", *LEARNED)
    return {k: v for k, v in names.items() if isinstance(v, str) and v.lower() not in words}


def _find_checkpoint(request: Request) -> None:
    given, is_fit = request.config, request.command == "fit"
    root, name = request.root, given.ckpt_path
    request.is_branch = bool(given.get("branch"))
    if request.is_branch and not name:
        raise UserError("--branch needs a checkpoint to go on from. Add --ckpt_path FILE.")
    called = given.get("name")
    if given.auto_resume and called and (request.is_branch or name in (None, "last")):
        if (begun := holder_of(called, root)) or not request.is_branch:
            name, request.is_branch = begun and str(begun.path), False
    elif given.auto_resume:
        _expand_names(request)
        settings, defaults = flatten(request.settings()), flatten(request.defaults())
        stated = request.stated & settings.keys()
        experiment = Experiment(scrubbed(settings), stated, defaults, request.criteria)
        if request.is_branch:
            if begun := experiment.branch_in(root, name):
                name, request.is_branch = str(begun.path), False
        elif name in (None, "last"):
            begun = experiment.run_in(root)
            name = str(begun.path) if begun else None
        elif not _exists(name, root):
            name = None
    if name:
        writes = is_fit and not request.is_branch
        found = find_checkpoint(name, root, latest=is_fit, writes=writes)
        request.checkpoint = found.without_tensors()
    if called is not None:
        is_resumed = request.checkpoint and not request.is_branch
        check_name(called, root, RunFolder.holding(found.path) if is_resumed else None)


def _exists(ckpt_path: str, root: Path) -> bool:
    if ckpt_path in OF_THE_NEWEST:
        return RunFolder.newest(root) is not None
    return bool(run_called(ckpt_path, root)) or fetched(ckpt_path, "one").exists()


def _saved_config(request: Request, checkpoint: Checkpoint) -> Namespace:
    defaults, given = flatten(request.defaults()), flatten(request.settings())
    keys, is_fit = known_keys(request.parser), request.command == "fit"
    own = [key for key in keys if key.startswith(("model.", "data.")) and key not in STOCK_KEYS]
    unstated = {key: value for key, value in defaults.items() if given[key] == value}
    saved = restorable_settings(checkpoint, keys, own, unstated, training=is_fit)
    check_lost_settings(checkpoint, given, is_resumed=is_fit and not request.is_branch)
    kept = flatten({"data": checkpoint.ours["data_defaults"]})  # also if it has no settings
    saved = {key: value for key, value in kept.items() if key in keys} | saved
    return request.parser.parse_object(deepcopy(saved))  # it changes lists in place


def seed_of(request: Request) -> int:
    """A run always has a seed, or it could not be resumed. `true` and `false` draw one."""
    seed = request.config.seed_everything
    if isinstance(seed, bool):
        saved = request.checkpoint.ours.get("settings", {}) if request.checkpoint else {}
        return saved.get("seed_everything", run_seed() if ranks.parent() else secrets.randbits(31))
    if not 0 <= seed < 2**32:
        raise UserError(f"seed_everything is {seed}. Set it from 0 to {2**32 - 1}.")
    return seed


@contextmanager
def _printing_no_secrets() -> Iterator[None]:
    """The parser prints the config itself, and exits."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        text, config = printed.getvalue(), yaml.safe_load(printed.getvalue())
        print(text if scrubbed(config) == config else yaml.safe_dump(scrubbed(config)), end="")
