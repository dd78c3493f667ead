"""The table of commands, and running one of them without importing the others."""

import difflib
import importlib
import io
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

from steadygpt import seams
from steadygpt.errors import SteadyError, UserError
from steadygpt.seams.addon import Command
from steadygpt.support.display import printable
from steadygpt.support.places import redacted

# Makes the entry of a command that takes a run's settings, like `--model.n_layers`.
_with_settings = partial(Command, parses_itself=True, uses_lightning=True)

# The first argument of each entry names the file in `commands/` that has its function.
_BASE_COMMANDS = {
    "fit": _with_settings("fit", "Train a model, or resume a run"),
    "validate": _with_settings("scoring", "Score a checkpoint on the validation set"),
    "test": _with_settings("scoring", "Score a checkpoint on the test set"),
    "predict": _with_settings("scoring", "Save a checkpoint's logits, or your predict_step's"),
    "prepare": _with_settings("prepare", "Turn the text into cached tokens"),
    "generate": Command("generate", "Write text with a trained model"),
    "evaluate": Command("evaluate", "Score one model or several, on any text or on tasks"),
    "cache": Command("cache", "Show the size of the cache, or clear it"),
    "completion": Command("completion", "Print a script that completes these in a shell"),
}


def _all_commands() -> dict[str, Command]:
    """List the built-in commands and then the add-ons', each with its full import path."""
    commands = {}
    for name, command in _BASE_COMMANDS.items():
        commands[name] = command._replace(module=f"steadygpt.cli.commands.{command.module}")
    for addon_name, addon in seams.working().items():
        for name, command in addon.commands.items():
            commands[name] = command._replace(module=seams.module_in(addon_name, command.module))
    return commands


COMMANDS = _all_commands()
FOR_SEVERAL_PROCESSES = ("fit", "validate", "test")
# Set for a process that `run` has started: the file into which it writes how it ended.
OUTCOME_FILE = "STEADYGPT_OUTCOME_FILE"


def function_of(name: str) -> Callable[..., Any]:
    """Import the function that implements a command. An unknown name raises a `UserError`."""
    if name not in COMMANDS:
        from steadygpt.seams.shipped import refuse_deleted_command

        refuse_deleted_command(name)  # if a deleted add-on had it, this says which
        # `train` is what many would guess for `fit`, but is not spelled like it.
        similar = difflib.get_close_matches("fit" if name == "train" else name, COMMANDS, n=1)
        hint = f"Did you mean {similar[0]}?" if similar else f"Choose from: {', '.join(COMMANDS)}."
        raise UserError(f"There is no command {name}. {hint}")
    return getattr(importlib.import_module(COMMANDS[name].module), name)


def execute(arguments: list[str], is_silent: bool = False, may_launch: bool = True) -> Any:
    """Call a command's function, and return its result: for `fit`, a `RunResult`.

    `is_silent` drops all output but errors, as in a job's processes other than the first.
    Without `may_launch`, a command that would start other processes raises `NeedsOwnProcess`.
    """
    name, *words = arguments
    output = io.StringIO() if is_silent else sys.stdout
    try:
        with _notices_on_stderr(is_silent), redirect_stdout(output):
            function = function_of(name)
            if name in FOR_SEVERAL_PROCESSES:  # only these can start other processes
                finished_run = function(words, may_launch)  # None for `validate` and `test`
                return getattr(finished_run, "result", None)
            if COMMANDS[name].parses_itself:  # otherwise its flags come from its signature
                return function(words)
            from steadygpt.cli.arguments import call_with_arguments

            return call_with_arguments(function, name, words)
    except SteadyError as error:  # it may quote a secret that the user typed, or a library said
        error.args = (redacted(str(error)),)
        raise


@contextmanager
def _notices_on_stderr(is_silent: bool) -> Iterator[None]:
    """Print what our modules log to standard error. A silent process prints only errors."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_SafeFormatter())
    handler.addFilter(_DeviceNoticesOnce())
    logger = logging.getLogger("steadygpt")
    logger.setLevel(logging.ERROR if is_silent else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _SafeFormatter(logging.Formatter):
    """Takes out of a notice any secret, and any character that could drive the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record)))


class _DeviceNoticesOnce(logging.Filter):
    """Drops repeated notices about the device, which a command may choose for each of many runs."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        """Return False, which drops the record, if it repeats a notice about the device."""
        if record.name != "steadygpt.support.devices":
            return True
        is_new = record.getMessage() not in self._shown
        self._shown.add(record.getMessage())
        return is_new
