"""Running contenders in turn, each as a process of its own, and summing up what they measured."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import ROOT

Figures = dict[str, float]


class Failed(SystemExit):
    pass


def run(
    command: list | str, cwd: Path = ROOT, timeout: float = 86_400, **environment: str
) -> tuple[Figures, str]:
    """Wall time and peak memory of the whole process, and what it printed."""
    is_line = isinstance(command, str)
    with tempfile.TemporaryFile("w+") as output:
        began = time.time()
        process = subprocess.Popen(
            command if is_line else [str(word) for word in command],
            shell=is_line,
            cwd=cwd,
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        watchdog = threading.Timer(timeout, process.kill)
        watchdog.daemon = True
        watchdog.start()
        _, status, usage = os.wait4(process.pid, 0)
        watchdog.cancel()
        seconds, process.returncode = time.time() - began, os.waitstatus_to_exitcode(status)
        output.seek(0)
        printed = output.read()
    if process.returncode:
        ending = "ran out of time" if seconds >= timeout else f"ended with {process.returncode}"
        raise Failed(f"{command}\n{printed[-3000:]}\nIt {ending}.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"began": began, "seconds": seconds, "peak_gb": peak_bytes / 1e9}, printed


def contender(name: str, *arguments: object, **environment: str) -> Figures:
    """Run a function of `benchmarks.contenders`, which returns figures of its own."""
    command = [sys.executable, "-m", "benchmarks.contenders", name, *arguments]
    figures, printed = run(command, **environment)
    (line,) = (line for line in printed.splitlines() if line.startswith('{"'))
    return figures | json.loads(line)


def fit(
    config: str | None,
    *arguments: object,
    read: Callable[[Path], Figures] | None = None,
    checkout: Path = ROOT,
) -> Figures:
    """The real command, with an empty cache. `read` takes more figures from its run folder."""
    source = str(checkout / "src")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "src.cli", "fit"]
        command += ["--config", f"configs/{config}.yaml"] if config else []
        command += [
            "--trainer.default_root_dir",
            folder,
            "--trainer.accelerator",
            "cpu",
            *arguments,
        ]
        figures, printed = run(
            command, checkout, STEADYGPT_CACHE=f"{folder}/cache", PYTHONPATH=source
        )
        run_folder = Path(folder, "lightning_logs", "version_0")
        record = json.loads((run_folder / "run.json").read_text())
        more = read(run_folder) if read else {}
    return figures | {"bits_per_byte": record["best_val_bits_per_byte"], "printed": printed} | more


def in_turn(
    contenders: dict[str, Callable[[int], Figures]], rounds: int
) -> dict[str, list[Figures]]:
    """A machine's speed drifts, so each round runs them all, and ratios are within a round."""
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure(number))
            figures = results[name][-1] | {"began": None}
            shown = {k: round(v, 4) for k, v in figures.items() if isinstance(v, float)}
            print(f"  round {number + 1}, {name}: {shown}", file=sys.stderr, flush=True)
    return results


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, with the lowest and the highest."""
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    return f"{statistics.median(ordered):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def column(rounds: list[Figures], key: str, digits: int = 2) -> str:
    return spread((figures[key] for figures in rounds), digits)


def ratio(above: list[Figures], below: list[Figures], key: str) -> str:
    return spread(a[key] / b[key] for a, b in zip(above, below, strict=True))


def print_table(title: str, headings: list[str], rows: list[list[str]]) -> None:
    print(f"\n## {title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def hardware() -> str:
    code = (
        "import torch; from steadygpt.support.devices import device_name as name; "
        "print(f\"{name(torch.device('cpu'))}, {torch.get_num_threads()} threads, "
        'torch {torch.__version__}")'
    )
    machine = run([sys.executable, "-c", code], PYTHONPATH=str(ROOT / "src"))[1].strip()
    return f"{machine}, Python {platform.python_version()}, {platform.system()}"
