"""How soon `--budget` reaches the loss that nanochat's recipe reaches in a fixed time.

The network and the optimizer are imported from a checkout of nanochat. Its training script reads
only its own data set, so the loop here applies its published schedules, paced by the clock.
"""

import json
import math
import sys
import tempfile
import time
from argparse import Namespace
from bisect import bisect
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import ROOT
from benchmarks.budgets import split_into
from benchmarks.measuring import fit, print_table, run, spread

SECONDS, VOCABULARY, CONTEXT = 120, 4096, 128
DEPTHS, BATCHES = (2, 3, 4), (2048, 1024, 4096)  # tokens a step. The depths are tried at the first
OUR_BUDGETS = (8, 10, 12, 15, 20, 27, 35, 45, 60, 80, 120)


def tokenize(folder: Path) -> None:
    """nanochat's own vocabulary of 32,768 would leave it no time for anything but the head."""
    import tokenizers

    texts = {name: (folder / f"{name}.txt").read_text("utf-8") for name in ("path", "val_path")}
    pieces = {k: [t[n : n + 65536] for n in range(0, len(t), 65536)] for k, t in texts.items()}
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(pieces["path"], VOCABULARY, show_progress=False)
    for name, each in pieces.items():
        ids = [np.array(tokenizer.encode(piece).ids) for piece in each]
        np.save(folder / f"{name}.npy", np.concatenate(ids))


def train(folder: Path, depth: int, batch: int, seed: int) -> dict:
    """Only the steps count towards its time: not starting, tokenizing, compiling or scoring."""
    import torch
    from nanochat.gpt import GPT, GPTConfig

    def network(layers: int):
        with torch.device("meta"):
            return GPT(GPTConfig(CONTEXT, VOCABULARY, layers, layers, layers, 64 * layers, "L"))

    def weights(model) -> int:
        return sum(
            p.numel() for part in (model.transformer.h, model.lm_head) for p in part.parameters()
        )

    torch.manual_seed(seed)
    model, scale = network(depth).to_empty(device="cpu"), math.sqrt(batch / 2**19)
    model.init_weights()
    decay = 0.28 * scale * weights(network(12)) / weights(model)
    rates = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
    optimizer = model.setup_optimizer(**{name: rate * scale for name, rate in rates.items()})
    tokens, held_out = (torch.tensor(np.load(folder / f"{n}.npy")) for n in ("path", "val_path"))

    def batches():
        while True:
            windows = tokens[int(torch.randint(CONTEXT, ())) :].unfold(0, CONTEXT + 1, CONTEXT)
            for rows in torch.randperm(len(windows)).split(batch // CONTEXT)[:-1]:
                yield windows[rows]

    compiled = torch.compile(model, dynamic=False)
    for step, rows in enumerate(batches()):
        if step < 2:  # the first step compiles
            began = time.perf_counter()
        if (done := (time.perf_counter() - began) / SECONDS) >= 1:
            break
        compiled(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()).backward()
        factor = (step + 1) / 40 if step < 40 else np.interp(done, (0.35, 1), (1, 0.05))
        momentum = (
            0.85 + 0.12 * step / 400 if step < 400 else np.interp(done, (0.35, 1), (0.97, 0.9))
        )
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor
            if group["kind"] == "muon":
                group.update(
                    momentum=momentum, weight_decay=decay * math.cos(math.pi * done / 2) ** 2
                )
        optimizer.step()
        model.zero_grad()
    with torch.no_grad():
        pairs = zip(held_out[:-1].split(CONTEXT), held_out[1:].split(CONTEXT), strict=True)
        nats = sum(
            float(model(x[None], y[None], loss_reduction="sum")) for x, y in pairs if len(x) > 1
        )
    size = (folder / "val_path.txt").stat().st_size
    return {"bits_per_byte": nats / math.log(2) / size, "steps": step}


def _theirs(checkout: Path, folder: str, depth: int, batch: int, seed: int) -> float:
    from steadygpt.support.devices import has_quick_bf16

    _, printed = run(
        [sys.executable, "-m", __name__, folder, depth, batch, seed],
        PYTHONPATH=f"{checkout.absolute()}:{ROOT / 'src'}",
        NANOCHAT_DTYPE="bfloat16" if has_quick_bf16() else "float32",
    )
    found = json.loads(printed.splitlines()[-1])
    print(f"  nanochat, depth {depth}, batch {batch}, seed {seed}: {found}", file=sys.stderr)
    return found["bits_per_byte"]


def _our_seconds(flags: list[str], seed: int, target: float, guess: float) -> float:
    """Of the whole process, for the shortest of the budgets that ends at or below the target."""
    rung, seconds = bisect(OUR_BUDGETS, min(guess, SECONDS) * 1.1) - 1, {}
    while 0 <= rung < len(OUR_BUDGETS) and rung not in seconds:
        found = fit(None, *flags, f"--budget={OUR_BUDGETS[rung]}s", "--seed_everything", seed)
        print(f"  ours, seed {seed}: {found}", file=sys.stderr)
        is_enough = found["bits_per_byte"] <= target
        seconds[rung] = found["seconds"] if is_enough else math.inf
        rung += -1 if is_enough else 1
    return min(seconds.values())


def nanochat(options: Namespace) -> None:
    if not options.texts or not (options.against_dir / "nanochat").is_dir():
        raise SystemExit("The nanochat suite needs --texts, and its checkout as --against_dir.")
    rows = []
    for text in options.texts:
        with tempfile.TemporaryDirectory() as folder:
            flags, theirs = (
                split_into(Path(folder), text),
                partial(_theirs, options.against_dir, folder),
            )
            tokenize(Path(folder))
            tried = {(depth, BATCHES[0]): theirs(depth, BATCHES[0], 1) for depth in DEPTHS}
            depth, _ = min(tried, key=tried.get)
            for batch in BATCHES[1:]:  # where a smaller one gains, a larger one is not tried
                if min(tried, key=tried.get)[1] == BATCHES[0]:
                    tried[depth, batch] = theirs(depth, batch, 1)
            best, losses, seconds = min(tried, key=tried.get), [], []
            for seed in range(1, options.rounds + 1):
                losses.append(tried[best] if seed == 1 else theirs(*best, seed))
                seconds.append(_our_seconds(flags, seed, losses[-1], [35, *seconds][-1]))
        rows.append([text.name, "{}, {}".format(*best), spread(losses, 3), spread(seconds, 1)])
        rows[-1].append(spread((SECONDS / each for each in seconds), 1))
    headings = ["Text", "Its depth and batch", "Its bits per byte", "Our seconds", "Times sooner"]
    print_table(f"nanochat's recipe in {SECONDS} seconds", headings, rows)


if __name__ == "__main__":
    from steadygpt.support.startup import keep_freed_memory

    keep_freed_memory()  # as in our own runs
    print("\n" + json.dumps(train(Path(sys.argv[1]), *map(int, sys.argv[2:]))))
