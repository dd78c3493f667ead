"""The `steadygpt` command: picks a subcommand, imports only that, and reports how it ended."""

import atexit
import io
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from steadygpt import __version__
from steadygpt.cli.dispatch import (
    COMMANDS,
    FOR_SEVERAL_PROCESSES,
    OUTCOME_FILE,
    execute,
    function_of,
)
from steadygpt.errors import Interrupted, PeerLost, SteadyError, UserError
from steadygpt.support import ranks, startup, terminal
from steadygpt.support.display import printable
from steadygpt.support.timing import stopwatch

_BROKEN_PIPE_STATUS = 141  # as a shell reports a process that SIGPIPE has ended


def main() -> None:
    """Run the command that this process was started with, and exit with its status.

    Unlike `run`, it also sets up the process itself: its streams, its signals and its exit.
    """
    arguments = sys.argv[1:]
    command = arguments[0] if arguments else None
    status = None
    if command == "fit":
        # Count Python's start-up in the run's time. It is CPU-bound, so CPU time measures it.
        stopwatch.start(time.process_time())
    _let_streams_take_any_text()
    if command == "fit":
        terminal.ignore_failed_prints()  # as to a closed terminal
        # If Python was started with other arguments, then another program has called `main`, and
        # that program's exit must not be cut short.
        is_own_process = sys.orig_argv[-len(arguments) :] == arguments
        if is_own_process:
            # After a success, skip the half second that Python takes to free torch. The lambda
            # reads `status` at the exit, once the command has set it.
            atexit.register(lambda: startup.exit_without_teardown() if status == 0 else None)
    if command in COMMANDS:
        _import_command(command)
    if "" not in sys.path:
        sys.path.append("")  # the current folder, for the user's own classes, as under `python -m`

    _on_stop_signals(_raise_interrupted)
    try:
        status = run(arguments)
        _on_stop_signals(lambda number, frame: None)  # ignore signals once the command has ended
        sys.stdout.flush()
    except BrokenPipeError:  # as in `steadygpt generate | head`
        # Python flushes the stream again at its exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _BROKEN_PIPE_STATUS
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Run one command in this process, print any error, and return its exit status."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_help())
        return 0
    if arguments[0] == "--version":
        print(f"steadygpt {__version__}")
        return 0

    # Of a job's several processes, only the first one prints.
    is_silent = arguments[0] in FOR_SEVERAL_PROCESSES and not ranks.is_first()
    result = None
    message = ""
    status = 0
    try:
        result = execute(arguments, is_silent)
    except SteadyError as error:
        sys.stdout.flush()
        message = printable(str(error))
        status = error.exit_status
        if is_silent and _is_reported_by_another_process(error):
            return status
    except Interrupted as interruption:
        result = interruption.result
        status = interruption.exit_status

    if os.environ.get(OUTCOME_FILE) and not is_silent:  # `steadygpt.run` has started this process
        from steadygpt.cli.own_process import hand_over

        hand_over(result, message, status)  # in a file, which that parent process reads
    elif message:
        print(f"error: {message}", file=sys.stderr)
    return status


def _help() -> str:
    """Return the text of `steadygpt --help`."""
    listing = "\n".join(f"  {name:<12}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: steadygpt COMMAND [options]\n\nPretrain a GPT on your own text.\n\n"
        f"{listing}\n\nStart with: steadygpt fit --config configs/gpt_small.yaml\n"
        "Each command has its own --help."
    )


def _is_reported_by_another_process(error: SteadyError) -> bool:
    """Tell whether another process of the job prints this error, so that this one need not."""
    if ranks.is_first_on_machine():  # each machine has one process that prints errors
        return False
    # Under torchrun or SLURM, where no steadygpt process is the parent, every process parses the
    # command, and so raises the same `UserError`.
    is_mistake_of_all = isinstance(error, UserError) and not ranks.parent()
    is_raised_in_all = error.agreed  # set where all processes raise it together
    follows_from_other_failure = isinstance(error, PeerLost)
    return is_mistake_of_all or is_raised_in_all or follows_from_other_failure


def _let_streams_take_any_text() -> None:
    """Keep a character that the locale lacks from ending a run when it is printed."""
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):  # only that kind can be reconfigured
            continue
        if stream.encoding.lower() in ("ascii", "ansi_x3.4-1968"):
            # ASCII usually means that no locale is set. With `surrogateescape`, a file's name
            # goes out as the bytes that it came in as.
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
        else:
            stream.reconfigure(errors="backslashreplace")


def _import_command(name: str) -> None:
    """Import all that a command needs, as quickly as it can be done."""
    # A signal exits at once: an import can swallow an exception, and there is nothing to tidy yet.
    _on_stop_signals(lambda number, frame: os._exit(128 + number))
    startup.keep_freed_memory()  # tunes the allocator, before torch is loaded
    with startup.long_lived_imports():  # without the garbage collector
        if COMMANDS[name].uses_lightning:
            startup.import_lightning()
        function_of(name)  # which imports the command's module


def _on_stop_signals(handler: Callable[[int, Any], None]) -> None:
    for number in terminal.stop_signals():
        signal.signal(number, handler)


def _raise_interrupted(signal_number: int, frame: Any) -> None:
    raise Interrupted(signal_number)
