"""Every figure for one GPU, offline and within a time limit. docs/benchmarks.md has the method."""

import os
import signal
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from functools import cached_property
from pathlib import Path

from benchmarks.processes import Failed, Figures, call, run
from benchmarks.rounds import spread
from benchmarks.suites import gpu_peers
from benchmarks.suites.gpu_runs import SPEED_STEPS, GpuRuns, describe_device

ROWS = ("speed", "memory", "recipe", "shakespeare", "resume", "trainer", "default_path")
SHAKESPEARE_BITS = 2.12  # nanoGPT's published GPU run
FEWEST_STEPS = 10


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options that only this suite has."""
    add = parser.add_argument_group("for gpu").add_argument
    add("--nanogpt", type=Path, help="a checkout of it; else a plain loop stands in")
    add("--corpus", type=Path, help="a text; by default, the installed packages' source")
    add("--batch_size", type=int, help="32 by default; lower it under 40 GB")
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--minutes", type=float, default=7.9, help="the limit, without --against")
    add("--sooner", type=float, default=2.5, help="the gain that our run is cut for")


def gpu(options: Namespace) -> None:
    """Measure speed, memory, time to a loss and exact resuming on one GPU, beside nanoGPT."""
    began = time.monotonic()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    hardware = call(describe_device)
    if hardware["device"] == "cpu" and not options.toy:
        raise SystemExit("There is no CUDA GPU here. To try the benchmark out, add --toy.")
    _say("hardware", hardware["description"] + (", TOY" if options.toy else ""))
    row_names = [*options.rows, "against"] if options.against else options.rows
    failed_rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STEADYGPT_CACHE=f"{folder}/cache", HF_HUB_OFFLINE="1")
        runs = GpuRuns(options, Path(folder), hardware["device"])
        _say("text", runs.prepare_text())
        rows = Rows(runs)
        for name in row_names:
            try:
                _say(name, getattr(rows, name)())
            except (Failed, Exception) as failure:  # a GPU's time is dear, so the others go on
                failed_rows.append(name)
                print(failure, file=sys.stderr, flush=True)
                _say(name, f"not measured. {str(failure).splitlines()[-1]}")
    _say("time", f"{time.monotonic() - began:.0f} s")
    if failed_rows:
        raise SystemExit(f"Not measured: {', '.join(failed_rows)}.")


def _say(row_name: str, line: str) -> None:
    print(f"{row_name:<14}{line}", flush=True)


def _speed(figures: Figures) -> float:
    return statistics.median(figures["tokens_per_second"])


class Rows:
    """Each row is a method, which returns its line. What several rows need is measured once."""

    def __init__(self, runs: GpuRuns) -> None:
        self.runs = runs
        self.options = runs.options
        self.peer_name = "nanoGPT" if runs.options.nanogpt else "a plain loop in nanoGPT's place"
        self.shakespeare_seconds: float | None = None

    @cached_property
    def our_steps(self) -> Figures:
        return self.runs.gpt2_steps({})

    @cached_property
    def peer_steps(self) -> Figures:
        return self.runs.nanogpt(SPEED_STEPS, self.runs.size.step_windows)

    def _against_our_steps(self, name: str, figures: Figures) -> str:
        speed_ratio = _speed(self.our_steps) / _speed(figures)
        return f"{speed_ratio:.2f}x {name}, at {spread(figures['tokens_per_second'], 0)}"

    def speed(self) -> str:
        """Print the speed of gpt2_124m.yaml, and compare it with the peer's."""
        line = f"{spread(self.our_steps['tokens_per_second'], 0)} tokens a second"
        if self.our_steps["utilization"]:  # which needs a device with a known peak
            line += f", {statistics.median(self.our_steps['utilization']):.1%} of the peak"
        _say("speed", line)
        return self._against_our_steps(self.peer_name, self.peer_steps)

    def trainer(self) -> str:
        figures = self.runs.peer(gpu_peers.trainer, SPEED_STEPS, self.runs.size.step_windows)
        return self._against_our_steps("transformers' Trainer", figures)

    def default_path(self) -> str:
        """Compare the speed and the losses with those of a run without the fast paths."""
        plain = self.runs.gpt2_steps({"model.fast_gpu": False})
        fast_losses = self.our_steps["train_loss"]
        gap = max(abs(loss - plain["train_loss"][step]) for step, loss in fast_losses.items())
        speed = self._against_our_steps("ourselves without the fast paths", plain)
        return f"{speed}; the losses differ by at most {gap:.1e}"

    def memory(self) -> str:
        our_gb = self.our_steps["peak_gb"]
        peer_gb = self.peer_steps["peak_gb"]
        return f"{our_gb:.2f} GB, {our_gb / peer_gb:.2f}x {self.peer_name}, at {peer_gb:.2f} GB"

    def recipe(self) -> str:
        """Find when modern_124m.yaml reaches the loss of the peer's short run.

        Both get a whole schedule. Ours is cut for `--sooner`, so the true gain may be more.
        """
        size = self.runs.size
        step_windows = max(size.short_run_windows, size.batch_size)
        step_tokens = step_windows * size.context

        def steps_in(seconds: float, tokens_per_second: float) -> int:
            return max(FEWEST_STEPS, int(seconds * tokens_per_second / step_tokens))

        peer_step_count = steps_in(size.short_run_seconds, _speed(self.peer_steps))
        peer = self.runs.nanogpt(peer_step_count, step_windows)
        target = peer["val_loss"]
        peer_seconds = peer_step_count * statistics.median(peer["step_seconds"])
        _say("recipe", f"{self.peer_name} reaches a loss of {target:.4f} in {peer_seconds:.1f} s")

        step_count = steps_in(peer_seconds / self.options.sooner, _speed(self.our_steps))
        settings = self.runs.settings(step_count, step_windows)
        settings["trainer.val_check_interval"] = step_count // 10
        curves = self.runs.fit("modern_124m", settings)
        step_seconds = step_tokens / statistics.median(curves["tokens_per_second"].values())
        last_loss = curves["val_loss"][step_count]
        ending = f"it ends at {last_loss:.4f} after {step_count * step_seconds:.1f} s"
        steps_at_target = [step for step, loss in curves["val_loss"].items() if loss <= target]
        if not steps_at_target:
            return f"modern_124m.yaml does not reach it: {ending}"
        times_sooner = peer_seconds / (steps_at_target[0] * step_seconds)
        return f"modern_124m.yaml reaches it {times_sooner:.2f}x sooner; {ending}"

    def shakespeare(self) -> str:
        """Time the whole process of shakespeare.yaml."""
        if not self.options.text:
            return "left out. Name Tiny Shakespeare's file with --text."
        settings = {"data.path": self.options.text}
        if self.options.toy:
            settings["trainer.max_steps"] = 4
        figures = self.runs.fit("shakespeare", settings)
        self.shakespeare_seconds = figures["seconds"]
        bits = min(figures["val_bits_per_byte"].values())
        line = f"{bits:.3f} bits per byte in {figures['seconds']:.1f} s, whole process"
        return line if bits <= SHAKESPEARE_BITS else f"{line}, which misses {SHAKESPEARE_BITS}"

    def resume(self) -> str:
        """Print what determinism costs, and compare a killed and resumed run with a whole one."""
        from tests.support.run_state import differences

        runs = self.runs
        settings = {"trainer.deterministic": True, "trainer.enable_checkpointing": True}
        unbroken = runs.gpt2_steps(settings)
        speed_ratio = _speed(unbroken) / _speed(self.our_steps)
        _say("resume", f"trainer.deterministic runs at {speed_ratio:.2f}x")

        settings["trainer.default_root_dir"] = runs.folder / "killed"
        try:
            runs.gpt2_steps(settings | {"checkpoint.every_n_train_steps": 3}, killed_in_step=4)
        except Failed as failure:
            if not str(failure).endswith(f"ended with {-signal.SIGKILL}."):
                raise
        # With an empty cache, as on another machine, so that the compiler makes its choices anew.
        resumed = runs.gpt2_steps(
            settings | {"ckpt_path": "last"}, TORCHINDUCTOR_CACHE_DIR=runs.folder / "compiled_again"
        )
        different = differences(unbroken["folder"], resumed["folder"])
        verdict = f"DIFFERENT {', '.join(different)}" if different else "the same bits"
        return f"killed and resumed: {verdict}"

    def against(self) -> str:
        """Time the command of `--against`, beside our Shakespeare run if there was one."""
        seconds = run(self.options.against, self.options.against_dir or Path())["seconds"]
        if not self.shakespeare_seconds:
            return f"{seconds:.1f} s"
        return f"{seconds:.1f} s, {seconds / self.shakespeare_seconds:.2f}x our Shakespeare run"
