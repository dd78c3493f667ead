"""The commands, and importing and running one of them alone."""

import difflib
import importlib
import io
import logging
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from steadygpt import seams
from steadygpt.errors import Interrupted, NeedsOwnProcess, RunError, SteadyError, UserError
from steadygpt.seams.addon import Command
from steadygpt.seams.shipped import refuse_deleted_command
from steadygpt.support.display import printable
from steadygpt.support.places import redacted
from steadygpt.support.terminal import LossyStream, stop_signals

_with_settings = partial(Command, parses_itself=True, uses_lightning=True)

# Those of the base, each in that file of `commands/`.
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
    """List the base's commands and then the add-ons', each with its module's whole name."""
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
    """Import the function of a command, or refuse a name that is none."""
    if name not in COMMANDS:
        refuse_deleted_command(name)
        similar = difflib.get_close_matches("fit" if name == "train" else name, COMMANDS, n=1)
        hint = f"Did you mean {similar[0]}?" if similar else f"Choose from: {', '.join(COMMANDS)}."
        raise UserError(f"There is no command {name}. {hint}")
    return getattr(importlib.import_module(COMMANDS[name].module), name)


class _AsText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record)))  # a name must not drive the terminal


class _DeviceNoticesOnce(logging.Filter):
    """A command may choose its device for each of many trials or models."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name != "steadygpt.support.devices":
            return True
        is_new = record.getMessage() not in self._shown
        self._shown.add(record.getMessage())
        return is_new


def execute(arguments: list[str], is_silent: bool = False, may_launch: bool = True) -> Any:
    """Its notices go to standard error. `fit` gives a `RunResult`."""
    name, *rest = arguments
    notices, log = logging.StreamHandler(sys.stderr), logging.getLogger("steadygpt")
    notices.setFormatter(_AsText())
    notices.addFilter(_DeviceNoticesOnce())
    log.setLevel(logging.ERROR if is_silent else logging.INFO)
    log.addHandler(notices)
    try:
        with redirect_stdout(io.StringIO() if is_silent else sys.stdout):
            function = function_of(name)
            if name in FOR_SEVERAL_PROCESSES:
                return getattr(function(rest, may_launch), "result", None)
            if COMMANDS[name].parses_itself:
                return function(rest)
            from steadygpt.cli.arguments import call_with_arguments

            return call_with_arguments(function, name, rest)
    except SteadyError as error:  # it may quote what the user typed, or what a library said
        error.args = (redacted(str(error)),)
        raise
    finally:
        log.removeHandler(notices)


def run(command: str | Sequence[str]) -> Any:
    """Run a command, as typed after `steadygpt`: for notebooks and scripts.

    `fit` returns a `RunResult`. A mistake or a failed run raises. A run that `trainer.max_time`
    stops returns, and one that a signal stops raises KeyboardInterrupt, once it is saved.
    """
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, in a notebook
    arguments = (_split(command) if isinstance(command, str) else [*map(str, command)]) or [""]
    try:
        try:
            return execute(arguments, may_launch=False)
        except NeedsOwnProcess:
            pass
        return _run_in_own_process(arguments)
    except Interrupted as interruption:
        if interruption.exit_status:
            raise KeyboardInterrupt from None
        return interruption.result
    except SystemExit as ending:  # after --help
        if ending.code:
            raise
        return None


def _split(command: str) -> list[str]:
    """Split a command into words as a shell does. On Windows a backslash is part of a path."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if os.name == "nt":
        words.escape = ""
    return list(words)


def _run_in_own_process(arguments: list[str]) -> Any:
    """Its output comes through this process, so that a notebook shows it."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "outcome")
        paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", "steadygpt", *arguments],
            env=os.environ
            | {OUTCOME_FILE: str(file), "PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that a signal reaches it once, from here
        )
        with child, _passing_signals_to(child):
            assert child.stdout and child.stderr
            notices = threading.Thread(target=_copy_lines, args=(child.stderr, sys.stderr))
            notices.start()
            _copy_lines(child.stdout, sys.stdout)
            notices.join()
        if not file.exists():
            if child.returncode - 128 in stop_signals():
                raise KeyboardInterrupt
            raise RunError(f"The job ended with status {child.returncode}. See its output.")
        result, error, status = pickle.loads(file.read_bytes())
    if error:
        raise (UserError if status == UserError.exit_status else RunError)(error)
    if status:
        raise KeyboardInterrupt
    return result


def _copy_lines(source: Iterable[str], target: TextIO) -> None:
    for line in source:
        print(line, end="", file=LossyStream(target), flush=True)


@contextmanager
def _passing_signals_to(child: "subprocess.Popen[str]") -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    numbers = stop_signals() if is_main else ()
    before = {n: signal.signal(n, lambda number, _: child.send_signal(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def hand_over(result: object, error: str, status: int) -> bool:
    """Tell the `run` that started this process how it ended. False if none did."""
    if not (file := os.environ.get(OUTCOME_FILE)):
        return False
    Path(file).write_bytes(pickle.dumps((result, error, status)))
    return True
