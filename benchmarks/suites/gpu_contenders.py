"""What each contender of `gpu` does in its own process. It prints its figures as a line of JSON.

python -m benchmarks.gpu_contenders NAME JOB, where JOB is the function's arguments as JSON.
"""

import contextlib
import io
import json
import os
import re
import runpy
import signal
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

from benchmarks.suites.trainers import UNTIMED_STEPS, time_trainer

PEAK_LR, MIN_LR, WARMUP_SHARE = 6e-4, 6e-5, 0.05  # nanoGPT's rates, with gpt2_124m.yaml's warmup
VALIDATION_BATCHES = 20


def ours(arguments: list[str], killed_at: int | None = None) -> dict:
    """The real command. With `killed_at`, SIGKILL ends it inside that step."""
    from steadygpt import cli

    if killed_at:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def kill(*_: object) -> None:
            if next(steps) == killed_at:
                signal.raise_signal(signal.SIGKILL)

        steps = count(1)
        register_optimizer_step_post_hook(kill)
    sys.argv = ["steadygpt", "fit", *arguments]
    try:
        cli.main()
    except SystemExit as ending:
        if ending.code:
            raise
    return {}


def _windows(file: Path, number: int, length: int):
    import numpy as np
    import torch

    tokens = np.memmap(file, np.uint16, mode="r")
    starts = torch.randint(len(tokens) - length, (number, 1)).numpy()
    return torch.from_numpy(tokens[starts + np.arange(length)].astype(np.int64))


def _sixteen_bits(device: str):
    """The type for autocast, or None on a CPU."""
    import torch

    if device == "cpu":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def trainer(tokens: str, size: dict, steps: int, windows: int, device: str) -> dict:
    import torch

    config = {"n_layer": size["layers"], "n_head": size["heads"], "n_embd": size["width"]}
    config |= {"n_positions": size["context"], "vocab_size": size["vocab"]}
    config |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    dtype = _sixteen_bits(device)
    bf16 = dtype == torch.bfloat16
    options = {"bf16": bf16, "tf32": bf16, "fp16": dtype == torch.float16, "use_cpu": not dtype}
    text = _windows(Path(tokens, "train.bin"), steps * windows, size["context"])
    batches = size["batch"], windows // size["batch"]
    step = time_trainer(config, text, *batches, torch_compile=size["compiled"], **options)
    return {"step_seconds": [step]}


def plain_loop(tokens: str, size: dict, steps: int, windows: int, device: str) -> dict:
    """Stands in for nanoGPT: GPT-2 compiled whole with all its logits, and fused AdamW."""
    import torch
    import torch.nn.functional as F

    from steadygpt.model.architecture import Architecture
    from steadygpt.model.gpt import GPT
    from steadygpt.optim import Schedule

    torch.manual_seed(1)
    torch.set_float32_matmul_precision("high")
    dtype, padded = _sixteen_bits(device), -(-size["vocab"] // 64) * 64
    sizes = {"n_layers": size["layers"], "n_heads": size["heads"], "emb_dim": size["width"]}
    model = GPT(Architecture(padded, size["context"], **sizes, tie_weights=True)).to(device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    schedule = Schedule(0, PEAK_LR, MIN_LR, int(WARMUP_SHARE * steps), steps)
    scaler = torch.GradScaler(device, enabled=dtype == torch.float16)

    def eager(x):
        return F.cross_entropy(model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())

    compiled = torch.compile(eager, disable=not size["compiled"])

    def loss(function, part):
        x = _windows(Path(tokens, f"{part}.bin"), size["batch"], size["context"] + 1)
        with torch.autocast(device, dtype, enabled=bool(dtype)):
            return function((x.pin_memory() if dtype else x).to(device, non_blocking=True))

    seconds, accumulation = [], windows // size["batch"]
    for step in range(steps):
        began = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = schedule.rate(step)
        for _ in range(accumulation):
            scaler.scale(loss(compiled, "train") / accumulation).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        norm.item()
        seconds.append(time.perf_counter() - began)
    figures = {"step_seconds": seconds[UNTIMED_STEPS:]} | _peak_memory()  # of training alone
    with torch.no_grad():
        losses = [loss(eager, "val").item() for _ in range(VALIDATION_BATCHES)]
    return figures | {"val_loss": sum(losses) / len(losses)}


def nanogpt(checkout: str, tokens: str, size: dict, steps: int, windows: int, device: str) -> dict:
    """Its own train.py. Our cached tokens are in its format already."""
    flags = {"n_layer": size["layers"], "n_head": size["heads"], "n_embd": size["width"]}
    flags |= {"block_size": size["context"], "batch_size": size["batch"], "dataset": tokens}
    flags |= {"gradient_accumulation_steps": windows // size["batch"], "device": device}
    flags |= {"max_iters": steps, "lr_decay_iters": steps, "compile": size["compiled"]}
    flags |= {"warmup_iters": int(WARMUP_SHARE * steps), "learning_rate": PEAK_LR, "min_lr": MIN_LR}
    flags |= {"eval_interval": steps, "eval_iters": VALIDATION_BATCHES}
    flags |= {"dtype": str(_sixteen_bits(device) or "float32").removeprefix("torch.")}
    os.chdir(checkout)
    sys.path.insert(0, checkout)
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()) as said:
        sys.argv = ["train.py", f"--out_dir={out}", *(f"--{k}={v}" for k, v in flags.items())]
        runpy.run_path("train.py", run_name="__main__")
    times = re.findall(r"^iter \d+:.* time ([\d.]+)ms", said.getvalue(), re.M)
    return {  # it takes one more step, whose time holds the validation
        "step_seconds": [float(ms) / 1000 for ms in times[UNTIMED_STEPS:-1]],
        "val_loss": float(re.findall(r"val loss ([\d.]+)", said.getvalue())[-1]),
    }


def _peak_memory() -> dict:
    import torch

    return (
        {"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if torch.cuda.is_initialized() else {}
    )


if __name__ == "__main__":
    found = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    print("\n" + json.dumps({"contender": True} | _peak_memory() | found))
