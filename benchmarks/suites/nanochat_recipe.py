"""nanochat's recipe on a text of ours, with the network and the optimizer from its checkout.

Its training script reads only its own data set. So the loop here applies the rates and schedules
that it publishes, paced by the clock.
"""

import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.processes import Figures

VOCABULARY = 4096  # its own 32,768 would leave it no time for anything but the head
CONTEXT = 128
HEAD_WIDTH = 64  # each layer of depth brings one more head

# Its values are tuned for this depth and step, and it scales them to others.
REFERENCE_DEPTH = 12
REFERENCE_STEP_TOKENS = 2**19
RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
WEIGHT_DECAY = 0.28
WARMUP_STEPS = 40
MOMENTUM_WARMUP_STEPS = 400
COOLDOWN = (0.35, 1.0)  # from and to these shares of the run

PIECE_CHARACTERS = 65536  # the tokenizer takes the text in pieces, to work on several at once


def tokenize(folder: str) -> None:
    """Learn a byte-level BPE from `train.txt`, and write both sets' tokens beside their texts."""
    import numpy as np
    import tokenizers

    pieces = {}
    for part in ("train", "val"):
        text = Path(folder, f"{part}.txt").read_text("utf-8")
        starts = range(0, len(text), PIECE_CHARACTERS)
        pieces[part] = [text[start : start + PIECE_CHARACTERS] for start in starts]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(pieces["train"], VOCABULARY, show_progress=False)
    for part in pieces:
        encodings = tokenizer.encode_batch(pieces[part])
        tokens = np.concatenate([np.array(encoding.ids) for encoding in encodings])
        np.save(Path(folder, f"{part}.npy"), tokens)


def train(
    checkout: str,
    folder: str,
    depth: int,
    step_tokens: int,
    seed: int,
    seconds: float,
    compiles: bool,
) -> Figures:
    """Train for `seconds` of steps. Starting, tokenizing, compiling and scoring are not counted."""
    from steadygpt.support.startup import keep_freed_memory

    keep_freed_memory()  # as in our own runs
    import torch

    from steadygpt.support.devices import has_quick_bf16

    sys.path.insert(0, checkout)
    os.environ["NANOCHAT_DTYPE"] = "bfloat16" if has_quick_bf16() else "float32"
    torch.manual_seed(seed)
    model = _empty_network(depth).to_empty(device="cpu")
    model.init_weights()
    rate_scale = math.sqrt(step_tokens / REFERENCE_STEP_TOKENS)
    size_scale = _weight_count(_empty_network(REFERENCE_DEPTH)) / _weight_count(model)
    weight_decay = WEIGHT_DECAY * rate_scale * size_scale
    optimizer = model.setup_optimizer(**{name: rate * rate_scale for name, rate in RATES.items()})

    torch.compiler.set_stance("default" if compiles else "force_eager")  # for its optimizer too
    compiled = torch.compile(model, dynamic=False)
    for step, (inputs, targets) in enumerate(_batches(folder, step_tokens)):
        if step <= 1:  # the first step compiles, so the clock starts again after it
            began = time.perf_counter()
        share_done = (time.perf_counter() - began) / seconds
        if share_done >= 1:
            break
        compiled(inputs, targets).backward()
        _schedule(optimizer, step, share_done, weight_decay)
        optimizer.step()
        model.zero_grad()
    return {"bits_per_byte": _bits_per_byte(model, folder), "steps": step}


def _empty_network(depth: int) -> Any:
    """Build nanochat's network without weights, and with full attention ("L") in every layer."""
    import torch
    from nanochat.gpt import GPT, GPTConfig

    config = GPTConfig(
        sequence_len=CONTEXT,
        vocab_size=VOCABULARY,
        n_layer=depth,
        n_head=depth,
        n_kv_head=depth,
        n_embd=HEAD_WIDTH * depth,
        window_pattern="L",
    )
    with torch.device("meta"):
        return GPT(config)


def _weight_count(model: Any) -> int:
    """Count the weights of the blocks and the head, by which nanochat measures a model's size."""
    weights = [*model.transformer.h.parameters(), *model.lm_head.parameters()]
    return sum(weight.numel() for weight in weights)


def _batches(folder: str, step_tokens: int) -> Iterator[tuple[Any, Any]]:
    """Yield inputs and targets (batch, time) without end, cut and shuffled anew in each epoch."""
    import numpy as np
    import torch

    tokens = torch.tensor(np.load(Path(folder, "train.npy")))
    while True:
        offset = int(torch.randint(CONTEXT, ()))
        windows = tokens[offset:].unfold(0, CONTEXT + 1, CONTEXT)
        whole_batches = torch.randperm(len(windows)).split(step_tokens // CONTEXT)[:-1]
        if not whole_batches:
            raise ValueError(f"The text is too short for steps of {step_tokens} tokens.")
        for rows in whole_batches:
            yield windows[rows, :-1].contiguous(), windows[rows, 1:].contiguous()


def _schedule(optimizer: Any, step: int, share_done: float, weight_decay: float) -> None:
    """Set this step's learning rates, and Muon's momentum and weight decay."""
    from numpy import interp

    if step < WARMUP_STEPS:
        rate_factor = (step + 1) / WARMUP_STEPS
    else:
        rate_factor = interp(share_done, COOLDOWN, (1.0, 0.05))
    if step < MOMENTUM_WARMUP_STEPS:
        momentum = interp(step, (0, MOMENTUM_WARMUP_STEPS), (0.85, 0.97))
    else:
        momentum = interp(share_done, COOLDOWN, (0.97, 0.9))
    decay_factor = math.cos(math.pi * share_done / 2) ** 2  # a cosine from 1 to 0
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * rate_factor
        if group["kind"] == "muon":
            group.update(momentum=momentum, weight_decay=weight_decay * decay_factor)


def _bits_per_byte(model: Any, folder: str) -> float:
    """Score the whole validation set, in windows that do not overlap."""
    import numpy as np
    import torch

    tokens = torch.tensor(np.load(Path(folder, "val.npy")))
    windows = zip(tokens[:-1].split(CONTEXT), tokens[1:].split(CONTEXT), strict=True)
    nats = 0.0
    with torch.no_grad():
        for inputs, targets in windows:
            if len(inputs) > 1:  # its network refuses a single token
                nats += float(model(inputs[None], targets[None], loss_reduction="sum"))
    return nats / math.log(2) / Path(folder, "val.txt").stat().st_size
