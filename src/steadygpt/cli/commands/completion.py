"""`completion`: a script that makes the shell complete commands and flags."""

import argparse
from typing import Literal

import shtab

from steadygpt.cli.arguments import parser_for
from steadygpt.cli.commands import review, sweep
from steadygpt.cli.commands.cost import CASES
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
        if name == "cost":
            cases = parser.add_subparsers()
            for case, function in CASES.items():
                target = cases.add_parser(case, help=case, add_help=False)
                _copy_arguments(parser_for(function, case), target)
        elif name == "review":
            _copy_arguments(review.own_parser(), parser)
        elif name == "sweep":
            _copy_arguments(sweep.own_parser(), parser)
            _copy_arguments(settings_parser("fit"), parser)
        elif command.parses_itself:
            _copy_arguments(settings_parser(name), parser)
        else:
            _copy_arguments(parser_for(function_of(name), name), parser)
    print(shtab.complete(root, shell).replace("_shtab_steadygpt", "_steadygpt"))
