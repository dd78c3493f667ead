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
from steadygpt.cli.dispatch import COMMANDS, FOR_SEVERAL_PROCESSES, execute, function_of, hand_over
from steadygpt.errors import Interrupted, PeerLost, SteadyError, UserError
from steadygpt.support import ranks, startup, terminal
from steadygpt.support.display import printable
from steadygpt.support.timing import stopwatch


def _help() -> str:
    listing = "\n".join(f"  {name:<12}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: steadygpt COMMAND [options]\n\nPretrain a GPT on your own text.\n\n"
        f"{listing}\n\nStart with: steadygpt fit --config configs/gpt_small.yaml\n"
        "Each command has its own --help."
    )


def _is_told_by_another_process(error: SteadyError) -> bool:
    met_by_all = isinstance(error, UserError) and not ranks.parent()
    return not ranks.is_first_on_machine() and (
        met_by_all or error.agreed or isinstance(error, PeerLost)
    )


def run(arguments: list[str]) -> int:
    """Run one command in this process and return its exit status."""
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(f"steadygpt {__version__}" if arguments[:1] == ["--version"] else _help())
        return 0
    is_silent = arguments[0] in FOR_SEVERAL_PROCESSES and not ranks.is_first()
    result, message, status = None, "", 0
    try:
        result = execute(arguments, is_silent)
    except SteadyError as error:
        sys.stdout.flush()
        message, status = printable(str(error)), error.exit_status
        if is_silent and _is_told_by_another_process(error):
            return status
    except Interrupted as interruption:
        result, status = interruption.result, interruption.exit_status
    is_handed_over = not is_silent and hand_over(result, message, status)
    if message and not is_handed_over:
        print(f"error: {message}", file=sys.stderr)
    return status


def _on_stop_signals(handler: Callable[[int, Any], None]) -> None:
    for number in terminal.stop_signals():
        signal.signal(number, handler)


def _interrupt(number: int, frame: Any) -> None:
    raise Interrupted(number)


def main() -> None:
    """`run`, in a process that is ours alone."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["fit"]:
        stopwatch.start(time.process_time())  # Python's own start was all computing
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a narrow locale must not end a run
            is_ascii = stream.encoding.lower() in ("ascii", "ansi_x3.4-1968")
            if is_ascii:  # and a file's name goes out as the bytes that it came in as
                stream.reconfigure(encoding="utf-8", errors="surrogateescape")
            else:
                stream.reconfigure(errors="backslashreplace")
    status = None
    if arguments[:1] == ["fit"]:
        terminal.lose_output_for_good()
    if arguments[:1] == ["fit"] and sys.orig_argv[-len(arguments) :] == arguments:  # no wrapper
        atexit.register(lambda: startup.exit_without_teardown() if status == 0 else None)
    if arguments and arguments[0] in COMMANDS:
        # An exception inside an import can be swallowed, and there is nothing to tidy yet.
        _on_stop_signals(lambda number, frame: os._exit(128 + number))
        startup.keep_freed_memory()
        with startup.long_lived_imports():
            if COMMANDS[arguments[0]].uses_lightning:
                startup.import_lightning()
            function_of(arguments[0])
    if "" not in sys.path:
        sys.path.append("")  # the current folder, for the user's own classes, as under `python -m`
    _on_stop_signals(_interrupt)
    try:
        status = run(arguments)
        _on_stop_signals(lambda number, frame: None)  # it is over, and the status is settled
        sys.stdout.flush()
    except BrokenPipeError:  # as in `steadygpt generate | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)
