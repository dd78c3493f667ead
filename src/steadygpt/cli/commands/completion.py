"""`completion`: a script that makes the shell complete commands and flags."""

import argparse
import importlib
from typing import Literal

import shtab

from steadygpt.cli.arguments import parser_for
from steadygpt.cli.dispatch import COMMANDS, function_of
from steadygpt.cli.parser import settings_parser


def _copy_arguments(source: argparse.ArgumentParser, target: argparse.ArgumentParser) -> None:
    """As plain arguments that take files, since shtab cannot read jsonargparse's types."""
    for action in source._actions:
        if action.option_strings and action.nargs == 0:
            target.add_argument(*action.option_strings, action="store_true")
        else:
            nargs = None if action.option_strings else "*"
            copy = target.add_argument(*action.option_strings or [action.dest], nargs=nargs)
            vars(copy)["complete"] = shtab.FILE


def _parsers_of(name: str) -> dict[str, list[argparse.ArgumentParser]]:
    """Return a command's parsers: its own under "", and those of each of its subcommands."""
    command = COMMANDS[name]
    if command.parsers:
        return getattr(importlib.import_module(command.module), command.parsers)()
    if command.parses_itself:
        return {"": [settings_parser(name)]}
    return {"": [parser_for(function_of(name), name)]}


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
        parser = commands.add_parser(
            name, help=command.summary, add_help=False, conflict_handler="resolve"
        )
        sources = _parsers_of(name)
        for source in sources.pop("", []):
            _copy_arguments(source, parser)
        cases = parser.add_subparsers() if sources else None
        for case, of_case in sources.items():
            assert cases is not None
            target = cases.add_parser(case, help=case, add_help=False)
            for source in of_case:
                _copy_arguments(source, target)
    print(shtab.complete(root, shell).replace("_shtab_steadygpt", "_steadygpt"))
