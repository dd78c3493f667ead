"""The peers of the `gpu` suite. Each trains GPT-2 on our tokens, and returns its `step_seconds`."""

import contextlib
import io
import math
import os
import re
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.processes import Figures
from benchmarks.suites.trainers import UNTIMED_STEPS, time_trainer

# nanoGPT's rates, with the warmup of gpt2_124m.yaml.
PEAK_LR = 6e-4
MIN_LR = 6e-5
WARMUP_SHARE = 0.05
VALIDATION_BATCHES = 20
VOCABULARY_MULTIPLE = 64  # to which nanoGPT pads its vocabulary


class Size(NamedTuple):
    """The sizes of the network, of its steps and of the text."""

    layers: int = 12
    heads: int = 12
    width: int = 768
    context: int = 1024
    vocab_size: int = 50257
    batch_size: int = 32
    step_windows: int = 512  # as the configs have it
    short_run_windows: int = 64  # two minutes would be only a hundred steps of that size
    short_run_seconds: float = 120
    text_bytes: float = 250e6
    compiles: bool = True


class Job(NamedTuple):
    """A peer's run."""

    size: Size
    tokens_folder: str  # with `train.bin` and `val.bin`
    device: str
    step_count: int
    step_windows: int
    nanogpt_checkout: str | None

    @property
    def accumulation(self) -> int:
        return self.step_windows // self.size.batch_size

    @property
    def warmup_steps(self) -> int:
        return int(WARMUP_SHARE * self.step_count)


def run_job(peer_name: str, size: list, *job_fields: Any) -> Figures:
    """Run one of the peers below, on a `Job` that has come through JSON as lists."""
    figures = globals()[peer_name](Job(Size(*size), *job_fields))
    return peak_gpu_memory() | figures


def peak_gpu_memory() -> Figures:
    """Return the GPU's `peak_gb`. On a CPU return nothing, so the process's own peak stands."""
    import torch

    if not torch.cuda.is_initialized():
        return {}
    return {"peak_gb": torch.cuda.max_memory_allocated() / 1e9}


def _random_windows(job: Job, part: str, window_count: int, length: int) -> Any:
    """Draw windows (window_count, length) from the tokens of "train" or "val"."""
    import numpy as np
    import torch

    tokens = np.memmap(Path(job.tokens_folder, f"{part}.bin"), np.uint16, mode="r")
    starts = torch.randint(len(tokens) - length, (window_count, 1)).numpy()
    return torch.from_numpy(tokens[starts + np.arange(length)].astype(np.int64))


def _autocast_dtype(device: str) -> Any:
    """Return the GPU's 16-bit type, or None on a CPU."""
    import torch

    if device == "cpu":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def trainer(job: Job) -> Figures:
    """Train under transformers' Trainer, without dropout."""
    import torch

    size = job.size
    config = {"n_layer": size.layers, "n_head": size.heads, "n_embd": size.width}
    config |= {"n_positions": size.context, "vocab_size": size.vocab_size}
    config |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    dtype = _autocast_dtype(job.device)
    step_seconds = time_trainer(
        config,
        _random_windows(job, "train", job.step_count * job.step_windows, size.context),
        size.batch_size,
        job.accumulation,
        torch_compile=size.compiles,
        bf16=dtype == torch.bfloat16,
        tf32=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=dtype is None,
    )
    return {"step_seconds": [step_seconds]}


def plain_loop(job: Job) -> Figures:
    """Stand in for nanoGPT: GPT-2 compiled whole with all its logits, and fused AdamW."""
    import torch
    import torch.nn.functional as F

    torch.manual_seed(1)
    torch.set_float32_matmul_precision("high")
    model = _padded_gpt2(job.size).to(job.device)
    dtype = _autocast_dtype(job.device)

    def eager_loss(windows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    compiled_loss = torch.compile(eager_loss, disable=not job.size.compiles)

    def batch_loss(loss_function: Any, part: str) -> torch.Tensor:
        """Draw a batch of "train" or "val", and compute its loss on the device."""
        windows = _random_windows(job, part, job.size.batch_size, job.size.context + 1)
        if job.device != "cpu":
            windows = windows.pin_memory()
        with torch.autocast(job.device, dtype, enabled=bool(dtype)):
            return loss_function(windows.to(job.device, non_blocking=True))

    step_seconds = _timed_steps(job, model, lambda: batch_loss(compiled_loss, "train"))
    figures = {"step_seconds": step_seconds[UNTIMED_STEPS:]} | peak_gpu_memory()  # of training
    with torch.no_grad():
        losses = [batch_loss(eager_loss, "val").item() for _ in range(VALIDATION_BATCHES)]
    return figures | {"val_loss": sum(losses) / len(losses)}


def _padded_gpt2(size: Size) -> Any:
    """Build GPT-2 with a tied head, and with its vocabulary padded as nanoGPT's is."""
    from steadygpt.model.architecture import Architecture
    from steadygpt.model.gpt import GPT

    vocab_size = VOCABULARY_MULTIPLE * math.ceil(size.vocab_size / VOCABULARY_MULTIPLE)
    blocks = {"n_layers": size.layers, "n_heads": size.heads, "emb_dim": size.width}
    return GPT(Architecture(vocab_size, size.context, **blocks, tie_weights=True))


def _timed_steps(job: Job, model: Any, next_loss: Any) -> list[float]:
    """Train with nanoGPT's recipe on the losses that `next_loss` gives. List each step's time."""
    import torch

    from steadygpt.optim import Schedule

    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    schedule = Schedule(0, PEAK_LR, MIN_LR, job.warmup_steps, job.step_count)
    scaler = torch.GradScaler(job.device, enabled=_autocast_dtype(job.device) == torch.float16)

    step_seconds = []
    for step in range(job.step_count):
        began = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = schedule.rate(step)
        for _ in range(job.accumulation):
            scaler.scale(next_loss() / job.accumulation).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        norm.item()  # which waits for the device
        step_seconds.append(time.perf_counter() - began)
    return step_seconds


def nanogpt(job: Job) -> Figures:
    """Run nanoGPT's own train.py. Our cached tokens are in its format already."""
    settings = {
        "dataset": job.tokens_folder,
        "device": job.device,
        "dtype": str(_autocast_dtype(job.device) or "float32").removeprefix("torch."),
        "compile": job.size.compiles,
        "n_layer": job.size.layers,
        "n_head": job.size.heads,
        "n_embd": job.size.width,
        "block_size": job.size.context,
        "batch_size": job.size.batch_size,
        "gradient_accumulation_steps": job.accumulation,
        "max_iters": job.step_count,
        "lr_decay_iters": job.step_count,
        "warmup_iters": job.warmup_steps,
        "learning_rate": PEAK_LR,
        "min_lr": MIN_LR,
        "eval_interval": job.step_count,
        "eval_iters": VALIDATION_BATCHES,
    }
    os.chdir(job.nanogpt_checkout)
    sys.path.insert(0, job.nanogpt_checkout)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    output = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(output):
        sys.argv = ["train.py", f"--out_dir={folder}", *flags]
        runpy.run_path("train.py", run_name="__main__")
    # Its lines read "iter 3: loss 9.12, time 410.2ms" and "step 6: train loss 8.1, val loss 8.2".
    step_ms = re.findall(r"^iter \d+:.* time ([\d.]+)ms", output.getvalue(), re.MULTILINE)
    val_losses = re.findall(r"val loss ([\d.]+)", output.getvalue())
    timed_ms = step_ms[UNTIMED_STEPS:-1]  # it takes one more step, whose time holds the validation
    return {
        "step_seconds": [float(ms) / 1000 for ms in timed_ms],
        "val_loss": float(val_losses[-1]),
    }
