"""Running a steadygpt command as a real process, without paying for its imports each time."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tests.support import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _main(
    arguments: list[str], log: Path, environment: dict[str, str], setup: Callable[[], None] | None
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # it may come before the command has a handler
    os.setsid()  # a group of its own, to be signalled as a terminal or a scheduler would
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also if the tests run under nohup
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    from steadygpt.cli import main

    if setup:
        setup()
    sys.argv = ["steadygpt", *arguments]
    main()


class Command:
    def __init__(
        self,
        arguments: list,
        log: Path,
        setup: Callable[[], None] | None = None,
        **environment: str,
    ) -> None:
        paths = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
        with mock.patch.dict(os.environ, PYTHONPATH=paths):  # the server lacks our sys.path
            multiprocessing.forkserver.ensure_running()
        self.log = log
        call = ([str(argument) for argument in arguments], log, os.environ | environment, setup)
        self._process = _CONTEXT.Process(target=_main, args=call)
        self._process.start()

    @property
    def running(self) -> bool:
        return self._process.is_alive()

    @property
    def output(self) -> str:
        return self.log.read_text() if self.log.exists() else ""

    def wait_until(self, condition: Callable[[], object], seconds: float = 120) -> bool:
        """False if the command ended first."""
        deadline = time.monotonic() + seconds
        while not condition():
            if not self.running:
                return False
            if time.monotonic() > deadline:
                self.send(signal.SIGKILL)
                raise TimeoutError(self.output)
            time.sleep(0.0002)
        return True

    def send(self, number: int) -> None:
        """To the command and its loader workers."""
        while self.running:
            with suppress(ProcessLookupError):  # it has not made its group yet
                os.killpg(self._process.pid, number)
                return

    def wait(self, seconds: float = 300) -> int:
        """The exit status, as a shell would give it."""
        self._process.join(seconds)
        status = self._process.exitcode
        if status is None:
            self.send(signal.SIGKILL)
            raise TimeoutError(self.output)
        return status if status >= 0 else 128 - status
