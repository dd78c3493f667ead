"""`completion`: a script that makes the shell complete commands and flags."""

import argparse
import importlib
from typing import Literal

import shtab

from steadygpt.cli.arguments import parser_for
from steadygpt.cli.dispatch import COMMANDS, function_of
from steadygpt.cli.parser import settings_parser


def _copy_arguments(source: argparse.ArgumentParser, target: argparse.ArgumentParser) -> None:
    """Copy a parser's arguments as plain ones, since shtab cannot read jsonargparse's types.

    Each that takes a value is completed with the names of files.
    """
    for action in source._actions:
        is_switch = action.option_strings and action.nargs == 0  # a flag without a value
        if is_switch:
            target.add_argument(*action.option_strings, action="store_true")
            continue
        if action.option_strings:
            copy = target.add_argument(*action.option_strings)
        else:
            copy = target.add_argument(action.dest, nargs="*")
        vars(copy)["complete"] = shtab.FILE  # the attribute that shtab reads


def _parsers_of(name: str) -> dict[str, list[argparse.ArgumentParser]]:
    """Return the parsers whose flags the shell should complete for the command `name`.

    The keys are the names of its subcommands. The key "" stands for the command itself.
    """
    command = COMMANDS[name]
    if command.parsers:  # the command lists its parsers itself, in a function of this name
        list_parsers = getattr(importlib.import_module(command.module), command.parsers)
        return list_parsers()
    if command.parses_itself:  # it takes a run's settings, like `fit`
        return {"": [settings_parser(name)]}
    return {"": [parser_for(function_of(name), name)]}


def _add_arguments_of(name: str, target: argparse.ArgumentParser) -> None:
    """Give a plain parser the arguments of the command `name`, and any subcommands that it has."""
    sources_by_subcommand = _parsers_of(name)
    for source in sources_by_subcommand.pop("", []):
        _copy_arguments(source, target)
    if not sources_by_subcommand:
        return
    subparsers = target.add_subparsers()
    for subcommand, sources in sources_by_subcommand.items():
        subparser = subparsers.add_parser(subcommand, help=subcommand, add_help=False)
        for source in sources:
            _copy_arguments(source, subparser)


def completion(shell: Literal["bash", "zsh"]) -> None:
    """Print a script that completes commands and flags. Save it, and source it from your profile.

    Example: steadygpt completion bash > ~/.steadygpt-completion

    Args:
        shell: The shell that will read it.
    """
    root = argparse.ArgumentParser("steadygpt")
    root.add_argument("--version", action="store_true")
    commands = root.add_subparsers()
    for name, command in COMMANDS.items():
        # "resolve" lets a flag be added twice, since a command may merge several parsers.
        parser = commands.add_parser(
            name, help=command.summary, add_help=False, conflict_handler="resolve"
        )
        _add_arguments_of(name, parser)
    script = shtab.complete(root, shell)
    print(script.replace(f"_shtab_{root.prog}", f"_{root.prog}"))  # its shell functions' prefix
