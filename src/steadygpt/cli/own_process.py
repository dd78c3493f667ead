"""Running a command of `steadygpt.run` in a child process, and bringing back how it ended.

A job of several processes starts its script again for each, which a notebook cannot do.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from steadygpt.cli.dispatch import OUTCOME_FILE
from steadygpt.errors import RunError, UserError
from steadygpt.support.terminal import LossyStream, stop_signals


def run_in_own_process(arguments: list[str]) -> Any:
    """Run a command in a child process, and return its result or raise its error here."""
    with tempfile.TemporaryDirectory() as folder:
        outcome_file = Path(folder, "outcome")
        child = _start_child(arguments, outcome_file)
        with child, _passing_signals_to(child):
            _relay_output(child)
        if not outcome_file.exists():  # the child died before it could call `hand_over`
            # A signal during its imports makes it exit with 128 plus the signal's number.
            signal_number = child.returncode - 128
            if signal_number in stop_signals():
                raise KeyboardInterrupt
            raise RunError(f"The job ended with status {child.returncode}. See its output.")
        result, error_message, status = pickle.loads(outcome_file.read_bytes())
    if error_message and status == UserError.exit_status:
        raise UserError(error_message)
    if error_message:
        raise RunError(error_message)
    if status:  # a failure without a message is a stop by a signal
        raise KeyboardInterrupt
    return result


def hand_over(result: object, error_message: str, status: int) -> None:
    """Tell the `run_in_own_process` that started this process how the command ended."""
    outcome = pickle.dumps((result, error_message, status))
    Path(os.environ[OUTCOME_FILE]).write_bytes(outcome)


def _start_child(arguments: list[str], outcome_file: Path) -> "subprocess.Popen[str]":
    """Start `steadygpt` with these arguments, able to import all that this process can."""
    source_folder = str(Path(__file__).parents[2])  # the folder that holds `steadygpt`
    import_paths = [source_folder, *(path for path in sys.path if path)]
    environment = os.environ | {
        OUTCOME_FILE: str(outcome_file),
        "PYTHONPATH": os.pathsep.join(import_paths),
        "PYTHONIOENCODING": "utf-8",
    }
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "steadygpt", *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that a signal reaches it once, from here
    )


def _relay_output(child: "subprocess.Popen[str]") -> None:
    """Print the child's output from this process until it ends, so that a notebook shows it."""
    assert child.stdout and child.stderr
    stderr_copier = threading.Thread(target=_copy_lines, args=(child.stderr, sys.stderr))
    stderr_copier.start()
    _copy_lines(child.stdout, sys.stdout)
    stderr_copier.join()


def _copy_lines(source: Iterable[str], target: TextIO) -> None:
    """Print each line to `target`. A failure is ignored, so that the child's pipe still drains."""
    for line in source:
        print(line, end="", file=LossyStream(target), flush=True)


@contextmanager
def _passing_signals_to(child: "subprocess.Popen[str]") -> Iterator[None]:
    """Send on to the child any signal that asks this process to stop, like Ctrl-C."""

    def pass_on(signal_number: int, frame: Any) -> None:
        child.send_signal(signal_number)

    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for signal_number in stop_signals():
            earlier_handlers[signal_number] = signal.signal(signal_number, pass_on)
    try:
        yield
    finally:
        for signal_number, handler in earlier_handlers.items():
            signal.signal(signal_number, handler)
