"""`steadygpt.run`: a command, run from a notebook or a script."""

import os
import shlex
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from steadygpt.cli.dispatch import execute
from steadygpt.errors import Interrupted, NeedsOwnProcess


def run(command: str | Sequence[str]) -> Any:
    """Run a command, as typed after `steadygpt`: for notebooks and scripts.

    `fit` returns a `RunResult`. A mistake or a failed run raises. A run that `trainer.max_time`
    stops returns, and one that a signal stops raises KeyboardInterrupt, once it is saved.
    """
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm warns of this in notebooks
    arguments = _split(command) if isinstance(command, str) else [str(word) for word in command]
    try:
        return _execute_here_or_apart(arguments or [""])  # "" is refused as an unknown command
    except Interrupted as interruption:
        if interruption.exit_status:  # a signal stopped it. After `max_time` the status is 0
            raise KeyboardInterrupt from None
        return interruption.result
    except SystemExit as ending:  # after --help
        if ending.code:
            raise
        return None


def _execute_here_or_apart(arguments: list[str]) -> Any:
    """Run a command in this process, or in a child process if it has to start further ones.

    A job of several processes starts them by running its main script again. A notebook has no such
    script, so the job then runs under `python -m steadygpt`.
    """
    with suppress(NeedsOwnProcess):  # raised before any work, so the child starts afresh
        return execute(arguments, may_launch=False)
    from steadygpt.cli.own_process import run_in_own_process

    return run_in_own_process(arguments)


def _split(command: str) -> list[str]:
    """Split a command into words as a shell does. On Windows a backslash is part of a path."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split = True
    words.commenters = ""  # a `#` may be part of a value, like a URL's #sha256=
    if os.name == "nt":
        words.escape = ""
    return list(words)
