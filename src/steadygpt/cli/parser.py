"""The parser of a run's settings. The classes' signatures and `settings.py` are its schema."""

from collections.abc import Callable
from typing import Any

from jsonargparse import ArgumentParser, set_parsing_settings
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

from steadygpt.cli.arguments import PARSER_OPTIONS
from steadygpt.cli.config_files import Argument, stated_class
from steadygpt.datamodule import TextDataModule
from steadygpt.errors import UserError
from steadygpt.inference.loading import import_class
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import takes_shape
from steadygpt.module import GPTModule
from steadygpt.seams.choosing import options_of_addons
from steadygpt.settings import GROUPS, RULES, SEED, TRAINER_DEFAULTS
from steadygpt.training.building import SIZES
from steadygpt.training.overrides import overrides

STOCK: dict[str, type] = {"model": GPTModule, "data": TextDataModule}
STOCK_KEYS = frozenset(
    key for key in RULES if key.startswith(("model.", "data.")) and not key.endswith(".class_path")
)
_BASES = {"model": LightningModule, "data": LightningDataModule}


def classes_in(arguments: list[Argument], command: str) -> dict[str, Any]:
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
                hint = " A network goes under --model.network." if group == "model" else ""
                raise UserError(f"--{group} is {name}, which is not a {base.__name__}.{hint}")
    if not issubclass(data := classes["data"], TextDataModule):
        if not overrides(data, "train_dataloader"):
            raise UserError(f"{data.__name__} has no train_dataloader. Add one.")
        if command == "prepare":
            raise UserError("prepare is for TextDataModule and its subclasses. Leave --data out.")
    return classes


def gpt_class_in(arguments: list[Argument]) -> Any:
    """The subclass of `GPT` that `model.network` names. It gets the other settings."""
    name = stated_class(arguments, "model.network")
    return found if name and takes_shape(found := import_class(name)) else None


def settings_parser(
    command: str,
    description: str = "",
    classes: dict[str, Any] = STOCK,
    has_gpt_class: bool = False,
    with_help: bool = True,
) -> ArgumentParser:
    """A class of the user's own takes flat arguments, just as ours do."""
    set_parsing_settings(docstring_parse_attribute_docstrings=with_help)  # which takes a while
    summary, _, example = description.partition("\n\n")
    about: dict[str, Any] = {
        "prog": f"steadygpt {command}",
        "description": summary,
        "epilog": example,
    }
    parser = ArgumentParser(**about | PARSER_OPTIONS)
    parser.add_argument("-c", "--config", action="config", help="A YAML file of settings.")
    parser.add_argument("--seed_everything", type=bool | int, default=SEED)
    flat: dict[str, Any] = {"fail_untyped": False, "instantiate": False, "sub_configs": True}
    parser.add_class_arguments(Trainer, "trainer", **flat)
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    skipped: dict[str, Any] = {"model": {*SIZES, "network"} if has_gpt_class else {*SIZES}}
    for group, kind in classes.items():
        parser.add_class_arguments(kind, group, skip=skipped.get(group), **flat)
        meaning = f"A class of your own in place of ours. `--{group} my.Class` is short for it."
        parser.add_argument(f"--{group}.class_path", type=str | None, help=meaning)
    if has_gpt_class:
        parser.add_argument("--model.network", type=Callable[[Architecture], GPT] | None)
    if not issubclass(classes["data"], TextDataModule):
        for name in SIZES:
            meaning = f"If the data module has no attribute `{name}`."
            parser.add_argument(f"--model.{name}", type=int | None, help=meaning)
    for group, kind in GROUPS.items():
        if group not in classes:
            parser.add_class_arguments(kind, group)
    _add_options(parser, command)
    return parser


def _add_options(parser: ArgumentParser, command: str) -> None:
    """Of the command. They are not settings of the run."""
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
