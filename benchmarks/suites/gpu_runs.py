"""The runs that the `gpu` suite compares, all on one text and before one deadline."""

import json
import platform
import signal
import sys
import sysconfig
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.processes import Failed, Figures, call
from benchmarks.suites import gpu_peers
from benchmarks.suites.gpu_peers import Job, Size, peak_gpu_memory
from benchmarks.suites.trainers import UNTIMED_STEPS

SPEED_STEPS = 6
VAL_FRACTION = 0.01
TOY_SIZE = Size(
    layers=1,
    heads=2,
    width=32,
    context=32,
    vocab_size=320,
    batch_size=2,
    step_windows=4,
    short_run_windows=2,
    short_run_seconds=0.2,
    text_bytes=2e6,
    compiles=False,
)


class GpuRuns:
    """Starts our runs and the peers', each in a process of its own."""

    def __init__(self, options: Namespace, folder: Path, device: str) -> None:
        self.options = options
        self.folder = folder
        self.device = device
        size = TOY_SIZE if options.toy else Size()
        self.size = size._replace(batch_size=options.batch_size or size.batch_size)
        self.deadline = time.monotonic() + 60 * options.minutes

    def prepare_text(self) -> str:
        """Tokenize `--corpus`, or the installed packages' source. Return a line about it."""
        from steadygpt.data.preparing import prepare_corpus
        from steadygpt.data.settings import TextSettings

        if self.options.corpus:
            self.text = self.options.corpus.absolute()
        else:
            self.text = self.folder / "code.jsonl"
            _write_python_sources(self.text, self.size.text_bytes)
        settings = TextSettings((str(self.text),), val_fraction=VAL_FRACTION)
        corpus = prepare_corpus(settings, "bpe", self.size.vocab_size)
        self.tokens_folder = str(corpus.folder)
        name = self.options.corpus or "Python sources"
        tokens = corpus.card.parts["train"].tokens
        return f"{name}: {tokens:,} tokens, with a learned BPE of {corpus.tokenizer.vocab_size:,}"

    def _call(self, function: Callable, *arguments: object, **environment: object) -> Figures:
        """Call a function in a process of its own, which is killed at the deadline."""
        seconds_left = self.deadline - time.monotonic()
        if seconds_left <= 0:
            raise Failed("The time is up. Raise --minutes, or pick this with --rows.")
        return call(function, *arguments, timeout_seconds=seconds_left, **environment)

    def peer(self, train: Callable, step_count: int, step_windows: int) -> Figures:
        """Run one of the functions of `gpu_peers`, and add each step's `tokens_per_second`."""
        checkout = self.options.nanogpt.absolute() if self.options.nanogpt else None
        job = Job(self.size, self.tokens_folder, self.device, step_count, step_windows, checkout)
        figures = self._call(gpu_peers.run_job, train.__name__, *job)
        step_tokens = step_windows * self.size.context
        speeds = [step_tokens / seconds for seconds in figures["step_seconds"]]
        return figures | {"tokens_per_second": speeds}

    def nanogpt(self, step_count: int, step_windows: int) -> Figures:
        """Run nanoGPT, or without a checkout of it the loop that stands in for it."""
        train = gpu_peers.nanogpt if self.options.nanogpt else gpu_peers.plain_loop
        return self.peer(train, step_count, step_windows)

    def fit(
        self, config: str, settings: dict, killed_in_step: int | None = None, **environment: object
    ) -> Figures:
        """Run `fit`. Return its figures, its `folder`, and each curve as values by step."""
        from steadygpt.addons.reports.history import read_logged
        from steadygpt.runs.folder import RunFolder

        new_root = tempfile.mkdtemp(dir=self.folder)
        defaults = {"trainer.accelerator": self.device, "trainer.default_root_dir": new_root}
        settings = defaults | settings
        flags = [f"--config=configs/{config}.yaml"]
        flags += [f"--{key}={value}" for key, value in settings.items()]
        figures = self._call(fit_here, flags, killed_in_step, **environment)
        folder = Path(settings["trainer.default_root_dir"], "lightning_logs", "version_0")
        return figures | read_logged(RunFolder(folder)).curves | {"folder": folder}

    def settings(self, step_count: int, step_windows: int) -> dict[str, Any]:
        """Return the settings that make a config train as the peers do, and do nothing else."""
        size = self.size
        settings = {
            "data.path": self.text,
            "data.split": "auto",
            "data.tokenizer": "bpe",
            "data.val_fraction": VAL_FRACTION,
            "data.test_fraction": 0,
            "data.bpe_vocab_size": size.vocab_size,
            "data.context_length": size.context,
            "data.batch_size": size.batch_size,
            "data.global_batch_size": step_windows,
            "model.compile": size.compiles,
            "trainer.max_steps": step_count,
            "trainer.enable_checkpointing": False,
            "sample.max_new_tokens": 0,
            "early_stopping.patience": "null",
        }
        if self.options.toy:
            settings["model.n_layers"] = size.layers
            settings["model.n_heads"] = size.heads
            settings["model.emb_dim"] = size.width
        return settings

    def gpt2_steps(self, changes: dict, **options: Any) -> Figures:
        """Run the first steps of gpt2_124m.yaml. The options are those of `fit`."""
        settings = self.settings(SPEED_STEPS, self.size.step_windows)
        settings["model.decay_steps"] = 5000  # the config's whole length
        settings["trainer.log_every_n_steps"] = 1
        settings["trainer.limit_val_batches"] = 0
        figures = self.fit("gpt2_124m", settings | changes, **options)
        for name in ("tokens_per_second", "utilization"):
            curve = figures.get(name, {})
            figures[name] = [value for step, value in curve.items() if step > UNTIMED_STEPS]
        return figures


def _write_python_sources(path: Path, most_bytes: float) -> None:
    """Write the installed packages' code as JSON lines, with a document for each file."""
    with path.open("w", encoding="utf-8") as records:
        for file in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            text = file.read_text("utf-8", "ignore").replace("\0", "")
            could_fill_validation = len(text) >= VAL_FRACTION * most_bytes
            if text.strip() and not could_fill_validation:
                records.write(json.dumps({"text": text}) + "\n")
            if records.tell() > most_bytes:
                break


def describe_device() -> Figures:
    """Return the `device` that will be used, "cuda" or "cpu", and a `description` of it."""
    import torch

    from steadygpt.support.devices import device_name

    device = "cuda" if torch.cuda.is_available() else "cpu"
    software = f"torch {torch.__version__}, Python {platform.python_version()}"
    return {"device": device, "description": f"{device_name(torch.device(device))}, {software}"}


def fit_here(flags: list[str], killed_in_step: int | None) -> Figures:
    """Run the real command in this process, which can then read the GPU's peak memory."""
    from steadygpt import cli

    if killed_in_step:
        _kill_in_step(killed_in_step)
    sys.argv = ["steadygpt", "fit", *flags]
    try:
        cli.main()
    except SystemExit as ending:
        if ending.code:
            raise
    return peak_gpu_memory()


def _kill_in_step(step: int) -> None:
    """Have this process die of SIGKILL as soon as its optimizer has made this step."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps_made = count(1)

    def kill_if_due(*_: object) -> None:
        if next(steps_made) == step:
            signal.raise_signal(signal.SIGKILL)

    register_optimizer_step_post_hook(kill_if_due)
