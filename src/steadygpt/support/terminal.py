"""What a terminal, a pipe or a scheduler can do to a run: signal it, or stop taking its output."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


def stop_signals() -> tuple[int, ...]:
    """Return the signals that ask a run to stop."""
    # Under `nohup`, SIGHUP is ignored and must stay so. Windows has none.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        return signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    return signal.SIGINT, signal.SIGTERM


class LossyStream:
    """A stream that drops what a closed pipe, a closed terminal or a full disk does not take."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def lossy_output() -> Iterator[None]:
    """Keep a failure to print from raising, so that it cannot end a run."""
    with redirect_stdout(LossyStream(sys.stdout)), redirect_stderr(LossyStream(sys.stderr)):
        yield


def ignore_failed_prints() -> None:
    """Make stdout and stderr lossy for the rest of the process.

    Python flushes both as it exits, and a failure there would change the exit status.
    """
    for name in ("stdout", "stderr"):
        # A stream that was closed when Python started is None.
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        setattr(sys, name, LossyStream(stream))
