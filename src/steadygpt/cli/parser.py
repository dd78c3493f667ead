"""The parser of a run's settings. The classes' signatures and `settings.py` are its schema."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jsonargparse import ArgumentParser, set_parsing_settings
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

from steadygpt.cli.config_files import Argument
from steadygpt.cli.parsing import PARSER_OPTIONS
from steadygpt.cli.stated import stated_class
from steadygpt.datamodule import TextDataModule
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import takes_shape
from steadygpt.module import GPTModule
from steadygpt.seams.choosing import options_of_addons
from steadygpt.settings import GROUPS, RULES, SEED, TRAINER_DEFAULTS
from steadygpt.support.importing import import_class
from steadygpt.training.building import SIZES
from steadygpt.training.overrides import overrides

# Our own classes, and their settings, by the group in which a user's class can replace them.
STOCK: dict[str, type] = {"model": GPTModule, "data": TextDataModule}
STOCK_KEYS = frozenset(
    key for key in RULES if key.startswith(("model.", "data.")) and not key.endswith(".class_path")
)
_BASE_CLASSES = {"model": LightningModule, "data": LightningDataModule}
# A class's arguments become the keys of its group, and the parser does not build the class.
_FLAT: dict[str, Any] = {"fail_untyped": False, "instantiate": False, "sub_configs": True}


def classes_in(arguments: list[Argument], command: str) -> dict[str, Any]:
    """Return the LightningModule class under "model", and the data module's under "data".

    A class that cannot be imported, or that does not suit the `command`, is refused. Importing runs
    code, so the names come only from flags and config files, and never from a checkpoint.
    """
    _check_classes_of_model(arguments)
    classes = {group: _class_of_group(arguments, group) for group in STOCK}  # "model" and "data"
    data_class = classes["data"]
    if not issubclass(data_class, TextDataModule):
        if not overrides(data_class, "train_dataloader"):
            raise UserError(f"{data_class.__name__} has no train_dataloader. Add one.")
        if command == "prepare":
            raise UserError("prepare is for TextDataModule and its subclasses. Leave --data out.")
    return classes


def _check_classes_of_model(arguments: list[Argument]) -> None:
    """Refuse a network, optimizer or schedule class that cannot be imported.

    The parser would refuse it too, but without the reason. A network must also be an `nn.Module`.
    """
    for key in ("model.network", "model.optimizer", "model.schedule"):
        name = stated_class(arguments, key)
        if not name:
            continue
        kind = import_class(name)
        if key == "model.network" and isinstance(kind, type) and not issubclass(kind, nn.Module):
            raise UserError(f"{key} is {name}, which is not a network. Name a class of nn.Module.")


def _class_of_group(arguments: list[Argument], group: str) -> type:
    """Return the class that `--model` or `--data` names, or else the built-in one."""
    name = stated_class(arguments, f"{group}.class_path")
    if not name:
        return STOCK[group]
    kind = import_class(name)
    base_class = _BASE_CLASSES[group]
    if not (isinstance(kind, type) and issubclass(kind, base_class)):
        hint = " A network goes under --model.network." if group == "model" else ""
        raise UserError(f"--{group} is {name}, which is not a {base_class.__name__}.{hint}")
    return kind


def gpt_class_in(arguments: list[Argument]) -> Any:
    """Return the class of `model.network` if it is a `GPT` that is built from our settings."""
    name = stated_class(arguments, "model.network")
    if not name:
        return None
    network_class = import_class(name)
    return network_class if takes_shape(network_class) else None


def settings_parser(
    command: str,
    description: str = "",
    classes: dict[str, Any] = STOCK,
    has_gpt_class: bool = False,
    with_help: bool = True,
) -> ArgumentParser:
    """Build the parser of a command that takes a run's settings.

    A class of the user's own takes flat arguments, like `--model.width`, just as ours do.

    Args:
        description: The command's docstring: a summary, an empty line and an example.
        classes: The module's class under "model", and the data module's under "data".
        has_gpt_class: Whether `model.network` names a subclass of `GPT`.
        with_help: Whether to read the settings' docstrings, which only `--help` needs.
    """
    set_parsing_settings(docstring_parse_attribute_docstrings=with_help)  # which takes a while
    summary, _, example = description.partition("\n\n")
    parser = ArgumentParser(
        prog=f"steadygpt {command}", description=summary, epilog=example, **PARSER_OPTIONS
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file of settings.")
    parser.add_argument("--seed_everything", type=bool | int, default=SEED)
    parser.add_class_arguments(Trainer, "trainer", **_FLAT)
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    _add_model_and_data(parser, classes, has_gpt_class)
    for group, kind in GROUPS.items():
        if group not in classes:  # `model` and `data` have just been added
            parser.add_class_arguments(kind, group)
    _add_options(parser, command)
    return parser


@cache
def stock_parser(command: str) -> ArgumentParser:
    """Return the command's parser for our own classes, without help.

    Building one takes a tenth of a second, which a sweep would pay for each trial that it plans.
    """
    return settings_parser(command, with_help=False)


def _add_model_and_data(
    parser: ArgumentParser, classes: dict[str, Any], has_gpt_class: bool
) -> None:
    """Add a `--model.*` or `--data.*` flag for each argument of the two classes' constructors."""
    # These get no flag: the data decides `SIZES` (`vocab_size` and `context_length`), and a loaded
    # model decides `family` (a kind of model other than our GPT, like Gemma).
    skipped: dict[str, Any] = {"model": {*SIZES, "family"}}
    if has_gpt_class:
        skipped["model"].add("network")  # it is added below, with a type that fits a `GPT`
    for group, kind in classes.items():
        parser.add_class_arguments(kind, group, skip=skipped.get(group), **_FLAT)
        meaning = f"A class of your own in place of ours. `--{group} my.Class` is short for it."
        parser.add_argument(f"--{group}.class_path", type=str | None, help=meaning)
    if has_gpt_class:
        parser.add_argument("--model.network", type=Callable[[Architecture], GPT] | None)
    # A data module of the user's may not know these sizes, so they can be stated.
    if not issubclass(classes["data"], TextDataModule):
        for name in SIZES:
            meaning = f"If the data module has no attribute `{name}`."
            parser.add_argument(f"--model.{name}", type=int | None, help=meaning)


def _add_options(parser: ArgumentParser, command: str) -> None:
    """Add the options of the command itself, which are no settings of the run."""
    parser.add_argument(
        "--ckpt_path",
        type=str | None,
        help="A checkpoint, a run's folder or name, or `last` or `best` of the newest run.",
    )
    parser.add_argument(
        "--auto_resume",
        type=bool,
        nargs="?",
        const=True,
        default=False,
        help="Resume the newest run that has these settings, or else start one.",
    )
    for name, option in options_of_addons().items():
        if command in option.commands:
            parser.add_argument(f"--{name}", type=str | None, help=option.help)
    if command == "fit":
        meaning = "Continue from --ckpt_path in a new run, and leave the old run as it is."
        parser.add_argument("--branch", action="store_true", help=meaning)
        parser.add_argument("--name", help="A name for the run, which every command then takes.")
    else:
        parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    if command == "prepare":
        meaning = "Print this many training examples as the model gets them, with ⟦what is scored⟧."
        parser.add_argument("--show", type=int, default=0, help=meaning)
    if command == "predict":
        parser.add_argument("--output", default="predictions.pt", help="The file to write.")
