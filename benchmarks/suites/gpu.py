"""Every figure for one GPU, offline and within a time limit. docs/benchmarks.md has the method."""

import json
import os
import platform
import signal
import statistics
import sys
import sysconfig
import tempfile
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from benchmarks.processes import Failed, run
from benchmarks.rounds import spread
from benchmarks.suites.trainers import UNTIMED_STEPS

ROWS = ("speed", "memory", "recipe", "shakespeare", "resume", "trainer", "default_path")
SPEED_STEPS = 6
SHAKESPEARE_BITS = 2.12  # nanoGPT's published GPU run
VAL_FRACTION = 0.01


@dataclass(frozen=True)
class Size:
    layers: int = 12
    heads: int = 12
    width: int = 768
    context: int = 1024
    vocab: int = 50257
    batch: int = 32
    windows: int = 512  # in a step, as the configs have it
    short_run_windows: int = 64  # two minutes would be only a hundred steps of that size
    short_run_seconds: float = 120
    text_bytes: float = 250e6
    compiled: bool = True


TOY = Size(1, 2, 32, 32, 320, 2, 4, 2, short_run_seconds=0.2, text_bytes=2e6, compiled=False)


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for gpu")
    group.add_argument("--nanogpt", type=Path, help="a checkout of it; else a plain loop stands in")
    group.add_argument("--batch_size", type=int, help="32 by default; lower it under 40 GB")
    group.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    group.add_argument("--minutes", type=float, default=7.9, help="the limit, without --against")
    group.add_argument("--sooner", type=float, default=2.5, help="the gain that our run is cut for")
    group.add_argument("--corpus", type=Path, help="a text; by default, the installed packages")


def write_python_sources(path: Path, most_bytes: float) -> Path:
    """The installed packages' code, with a document for each file."""
    with path.open("w", encoding="utf-8") as records:
        for file in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            text = file.read_text("utf-8", "ignore").replace("\0", "")
            if text.strip() and len(text) < most_bytes / 100:  # or one file could be the validation
                records.write(json.dumps({"text": text}) + "\n")
            if records.tell() > most_bytes:
                break
    return path


class Benchmark:
    """Each row is a method, which returns its line. What several rows need is measured once."""

    def __init__(self, options: Namespace, folder: Path, device: str) -> None:
        self.options, self.folder, self.device = options, folder, device
        size = TOY if options.toy else Size()
        self.size = replace(size, batch=options.batch_size or size.batch)
        self.deadline = time.monotonic() + 60 * options.minutes
        self.peer_name = "nanoGPT" if options.nanogpt else "a plain loop in nanoGPT's place"
        self._runs, self._shakespeare_seconds = 0, 0.0

    def prepare(self) -> str:
        from steadygpt.data.preparing import prepare_corpus
        from steadygpt.data.settings import TextSettings

        own = self.options.corpus and self.options.corpus.absolute()
        self.text = own or write_python_sources(self.folder / "code.jsonl", self.size.text_bytes)
        settings = TextSettings((str(self.text),), val_fraction=VAL_FRACTION)
        corpus = prepare_corpus(settings, "bpe", self.size.vocab)
        self.tokens, vocab_size = str(corpus.folder), corpus.tokenizer.vocab_size
        count = corpus.card.parts["train"].tokens
        return f"{own or 'Python sources'}: {count:,} tokens, with a learned BPE of {vocab_size:,}"

    def _contender(self, name: str, environment: dict | None = None, **job: object) -> dict:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Failed("The time is up. Raise --minutes, or pick this with --rows.")
        command = [sys.executable, "-m", "benchmarks.suites.gpu_contenders", name, json.dumps(job)]
        figures = run(command, timeout_seconds=left, **environment or {})
        printed = figures["printed"]
        return figures | json.loads(printed[printed.rindex('{"contender"') :].splitlines()[0])

    def _peer(self, steps: int, windows: int, name: str | None = None) -> dict:
        job = {"tokens": self.tokens, "size": asdict(self.size), "device": self.device}
        if name is None and self.options.nanogpt:
            name, job = "nanogpt", job | {"checkout": str(self.options.nanogpt.absolute())}
        return self._contender(name or "plain_loop", steps=steps, windows=windows, **job)

    def _fit(self, config: str, flags: dict, root: Path | None = None, **job: object) -> dict:
        from steadygpt.addons.reports.history import read_logged
        from steadygpt.runs.folder import RunFolder

        self._runs += 1
        root = root or self.folder / f"run{self._runs}"
        flags = {"trainer.accelerator": self.device, "trainer.default_root_dir": root} | flags
        arguments = [f"--config=configs/{config}.yaml", *(f"--{k}={v}" for k, v in flags.items())]
        figures = self._contender("ours", arguments=arguments, **job)
        folder = root / "lightning_logs" / "version_0"
        return figures | read_logged(RunFolder(folder)).curves | {"folder": folder}

    def _flags(self, steps: int, windows: int) -> dict:
        size = self.size
        flags = {"data.path": self.text, "data.split": "auto", "data.tokenizer": "bpe"}
        flags |= {"data.val_fraction": VAL_FRACTION, "data.test_fraction": 0}
        flags |= {"data.bpe_vocab_size": size.vocab, "data.context_length": size.context}
        flags |= {"data.batch_size": size.batch, "data.global_batch_size": windows}
        flags |= {"trainer.max_steps": steps, "trainer.enable_checkpointing": False}
        flags |= {"model.compile": size.compiled}
        flags |= {"sample.max_new_tokens": 0, "early_stopping.patience": "null"}
        if self.options.toy:
            flags |= {"model.n_layers": size.layers, "model.n_heads": size.heads}
            flags |= {"model.emb_dim": size.width}
        return flags

    def _gpt2(self, changes: dict, root: Path | None = None, **job: object) -> dict:
        """The first steps of gpt2_124m.yaml. The rate of each is logged."""
        flags = self._flags(SPEED_STEPS, self.size.windows) | {"model.decay_steps": 5000}
        flags |= {"trainer.log_every_n_steps": 1, "trainer.limit_val_batches": 0}
        figures = self._fit("gpt2_124m", flags | changes, root, **job)
        for name in ("tokens_per_second", "utilization"):
            figures[name] = [v for step, v in figures.get(name, {}).items() if step > UNTIMED_STEPS]
        return figures

    def _with_rates(self, figures: dict) -> dict:
        tokens = self.size.windows * self.size.context
        return figures | {"tokens_per_second": [tokens / each for each in figures["step_seconds"]]}

    @cached_property
    def ours(self) -> dict:
        return self._gpt2({})

    @cached_property
    def peer(self) -> dict:
        return self._with_rates(self._peer(SPEED_STEPS, self.size.windows))

    def _against_ours(self, name: str, theirs: dict) -> str:
        rates = theirs["tokens_per_second"]
        return f"{_rate(self.ours) / _rate(theirs):.2f}x {name}, at {spread(rates, 0)}"

    def speed(self) -> str:
        used = self.ours["utilization"]
        share = f", {statistics.median(used):.1%} of the peak" if used else ""
        _say("speed", f"{spread(self.ours['tokens_per_second'], 0)} tokens a second{share}")
        return self._against_ours(self.peer_name, self.peer)

    def trainer(self) -> str:
        theirs = self._with_rates(self._peer(SPEED_STEPS, self.size.windows, "trainer"))
        return self._against_ours("transformers' Trainer", theirs)

    def default_path(self) -> str:
        theirs = self._gpt2({"model.fast_gpu": False})
        gap = max(abs(v - theirs["train_loss"][k]) for k, v in self.ours["train_loss"].items())
        speed = self._against_ours("ourselves without the fast paths", theirs)
        return f"{speed}; the losses differ by at most {gap:.1e}"

    def memory(self) -> str:
        ours, theirs = self.ours["peak_gb"], self.peer["peak_gb"]
        return f"{ours:.2f} GB, {ours / theirs:.2f}x {self.peer_name}, at {theirs:.2f} GB"

    def recipe(self) -> str:
        """Both get a whole schedule. Ours is cut for `--sooner`, so the true gain may be more."""
        size, windows = self.size, max(self.size.short_run_windows, self.size.batch)

        def steps_in(seconds: float, rate: float) -> int:
            return max(10, int(seconds * rate / windows / size.context))

        steps = steps_in(size.short_run_seconds, _rate(self.peer))
        theirs = self._peer(steps, windows)
        target, their_time = theirs["val_loss"], steps * statistics.median(theirs["step_seconds"])
        _say("recipe", f"{self.peer_name} reaches a loss of {target:.4f} in {their_time:.1f} s")
        steps = steps_in(their_time / self.options.sooner, _rate(self.ours))
        flags = self._flags(steps, windows) | {"trainer.val_check_interval": steps // 10}
        ours = self._fit("modern_124m", flags)
        step_time = windows * size.context / statistics.median(ours["tokens_per_second"].values())
        ending = f"it ends at {ours['val_loss'][steps]:.4f} after {steps * step_time:.1f} s"
        if not (reached := [step for step, loss in ours["val_loss"].items() if loss <= target]):
            return f"modern_124m.yaml does not reach it: {ending}"
        sooner = their_time / (reached[0] * step_time)
        return f"modern_124m.yaml reaches it {sooner:.2f}x sooner; {ending}"

    def shakespeare(self) -> str:
        if not self.options.text:
            return "left out. Name Tiny Shakespeare's file with --text."
        flags = {"data.path": self.options.text.absolute()}
        if self.options.toy:
            flags["trainer.max_steps"] = 4
        ours = self._fit("shakespeare", flags)
        bits = min(ours["val_bits_per_byte"].values())
        line = f"{bits:.3f} bits per byte in {ours['seconds']:.1f} s, whole process"
        self._shakespeare_seconds = ours["seconds"]
        return line if bits <= SHAKESPEARE_BITS else f"{line}, which misses {SHAKESPEARE_BITS}"

    def resume(self) -> str:
        from tests.support.run_state import differences

        flags = {"trainer.deterministic": True, "trainer.enable_checkpointing": True}
        unbroken, root = self._gpt2(flags), self.folder / "killed"
        _say("resume", f"trainer.deterministic runs at {_rate(unbroken) / _rate(self.ours):.2f}x")
        try:
            self._gpt2(flags | {"checkpoint.every_n_train_steps": 3}, root, killed_at=4)
        except Failed as failure:
            if not str(failure).endswith(f"ended with {-signal.SIGKILL}."):
                raise
        # With an empty cache, as on another machine, so that the compiler makes its choices anew.
        cold = {"TORCHINDUCTOR_CACHE_DIR": str(self.folder / "compiled_again")}
        resumed = self._gpt2(flags | {"ckpt_path": "last"}, root, environment=cold)
        different = differences(unbroken["folder"], resumed["folder"])
        verdict = f"DIFFERENT {', '.join(different)}" if different else "the same bits"
        return f"killed and resumed: {verdict}"

    def against(self) -> str:
        seconds = run(self.options.against, self.options.against_dir or Path())["seconds"]
        ours = self._shakespeare_seconds
        return f"{seconds:.1f} s" + (f", {seconds / ours:.2f}x our Shakespeare run" if ours else "")


def _rate(figures: dict) -> float:
    return statistics.median(figures["tokens_per_second"])


def _say(row: str, line: str) -> None:
    print(f"{row:<14}{line}", flush=True)


def gpu(options: Namespace) -> None:
    began = time.monotonic()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    import torch

    from steadygpt.support.devices import device_name

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.toy:
        raise SystemExit("There is no CUDA GPU here. To try the benchmark out, add --toy.")
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    _say("hardware", f"{device_name(torch.device(device))}, {versions}" + ", TOY" * options.toy)
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STEADYGPT_CACHE=f"{folder}/cache", HF_HUB_OFFLINE="1")
        benchmark = Benchmark(options, Path(folder), device)
        _say("text", benchmark.prepare())
        for row in (*options.rows, *["against"] * bool(options.against)):
            try:
                _say(row, getattr(benchmark, row)())
            except (Failed, Exception) as failure:
                failed.append(row)
                print(failure, file=sys.stderr, flush=True)
                _say(row, f"not measured. {str(failure).splitlines()[-1]}")
    _say("time", f"{time.monotonic() - began:.0f} s")
    if failed:
        raise SystemExit(f"Not measured: {', '.join(failed)}.")
