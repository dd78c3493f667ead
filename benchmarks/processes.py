"""Running a command, a function or `steadygpt fit` as a process of its own, and measuring it."""

import compileall
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.child import FIGURES_PREFIX

Figures = dict[str, Any]
STEADYGPT = (sys.executable, "-m", "steadygpt")
DAY_SECONDS = 86_400


class Failed(SystemExit):
    """A measured process ended badly. The message has the end of what it printed."""


def run(
    command: list | str,
    cwd: Path = ROOT,
    checkout: Path = ROOT,
    timeout_seconds: float = DAY_SECONDS,
    **environment: object,
) -> Figures:
    """Run a list of words or a shell line, which imports the steadygpt of `checkout`.

    Return when it `began`, its `seconds` and `peak_gb`, what it `printed`, and any figures that it
    gave to `child.report`.
    """
    is_shell_line = isinstance(command, str)
    environment["PYTHONPATH"] = _compiled_source(checkout)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        began = time.time()
        process = subprocess.Popen(
            command if is_shell_line else [str(word) for word in command],
            shell=is_shell_line,
            cwd=cwd,
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        peak_bytes = _wait_for(process, timeout_seconds)
        seconds = time.time() - began
        output.seek(0)
        printed = output.read()
    if process.returncode:
        is_late = seconds >= timeout_seconds
        ending = "ran out of time" if is_late else f"ended with {process.returncode}"
        raise Failed(f"{command}\n{printed[-3000:]}\nIt {ending}.")

    figures = {"began": began, "seconds": seconds, "peak_gb": peak_bytes / 1e9, "printed": printed}
    for line in printed.splitlines():
        if line.startswith(FIGURES_PREFIX):
            figures |= json.loads(line.removeprefix(FIGURES_PREFIX))
    return figures


@functools.cache
def _compiled_source(checkout: Path) -> Path:
    """Return a checkout's `src`, compiled to bytecode as an install would leave it."""
    source = checkout / "src"
    # Without this check, an installed steadygpt would be measured in the checkout's place.
    if not (source / "steadygpt").is_dir():
        raise SystemExit(f"{checkout} is no checkout of steadygpt.")
    compileall.compile_dir(source, quiet=1)
    return source


def _wait_for(process: subprocess.Popen, timeout_seconds: float) -> int:
    """Wait until the process ends, or kill it at the timeout. Return its peak memory in bytes."""
    watchdog = threading.Timer(timeout_seconds, process.kill)
    watchdog.daemon = True
    watchdog.start()
    _, status, usage = os.wait4(process.pid, 0)
    watchdog.cancel()
    process.returncode = os.waitstatus_to_exitcode(status)
    if sys.platform == "darwin":
        return usage.ru_maxrss
    return usage.ru_maxrss * 1024  # Linux counts in KiB


def call(function: Callable[..., Figures | None], *arguments: object, **options: Any) -> Figures:
    """Call a function in a new process, and return its figures with those of `run`.

    The arguments travel as JSON, so a path arrives as a string. The options are those of `run`.
    """
    command = [sys.executable, "-m", "benchmarks.child", function.__module__, function.__name__]
    return run([*command, json.dumps(arguments, default=str)], **options)


def caches_in(folder: Path | str) -> dict[str, object]:
    """Return the environment that keeps a process's tokens and compiled code in this folder."""
    return {
        "STEADYGPT_CACHE": Path(folder, "steadygpt"),
        "TORCHINDUCTOR_CACHE_DIR": Path(folder, "inductor"),
        "TMPDIR": folder,  # torch keeps its precompiled headers there, whatever its cache is
    }


def fit(
    config: str | None,
    *flags: object,
    checkout: Path = ROOT,
    cache: Path | str | None = None,
    read: Callable[[Path], Figures] | None = None,
) -> Figures:
    """Run `steadygpt fit` on the CPU, and return the figures of `run` and the `bits_per_byte`.

    Args:
        config: The name of one of the checkout's configs, like "gpt_small", or None.
        cache: A folder for the caches. By default they are empty, or "cold".
        read: Takes more figures from the run's folder, before that is removed.
    """
    with tempfile.TemporaryDirectory() as root:
        command = [*STEADYGPT, "fit"]
        if config:
            command.append(f"--config={checkout}/configs/{config}.yaml")
        command += [f"--trainer.default_root_dir={root}", "--trainer.accelerator=cpu", *flags]
        figures = run(command, checkout=checkout, **caches_in(cache or root))
        run_folder = Path(root, "lightning_logs", "version_0")
        figures["bits_per_byte"] = record_of(run_folder)["best_val_bits_per_byte"]
        if read:
            figures |= read(run_folder)
    return figures


def record_of(run_folder: Path) -> dict[str, Any]:
    return json.loads((run_folder / "run.json").read_text("utf-8"))
