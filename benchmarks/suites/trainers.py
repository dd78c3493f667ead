"""A step of GPT-2 small, beside the book's training loop and transformers' Trainer."""

import statistics
import tempfile
import time
from argparse import Namespace
from itertools import pairwise
from typing import Any
from unittest import mock

from benchmarks import STORY
from benchmarks.processes import Figures, call, fit
from benchmarks.rounds import column, in_turn, print_table, ratio
from benchmarks.suites.steps import ONLY_STEPS

STEPS = 6
UNTIMED_STEPS = 2  # the first steps allocate the optimizer's state
BATCH_SIZE = 2
# The sizes of the_verdict.yaml, under the book's names.
SIZES = {"vocab_size": 50257, "context_length": 256, "emb_dim": 768, "n_heads": 12, "n_layers": 12}
TOY_SIZES = {"vocab_size": 257, "context_length": 16, "emb_dim": 24, "n_heads": 2, "n_layers": 1}


def step(options: Namespace) -> None:
    """Time a step of the_verdict.yaml, beside llms-from-scratch and transformers' Trainer."""
    sizes = TOY_SIZES if options.toy else SIZES
    flags = [*ONLY_STEPS, f"--data.path={STORY}", f"--trainer.max_steps={STEPS}"]
    flags += [f"--model.{name}={sizes[name]}" for name in ("emb_dim", "n_heads", "n_layers")]
    if options.toy:
        flags += ["--data.tokenizer=bytes", "--data.context_length=16", "--data.stride=16"]
    contenders = {
        "steadygpt": lambda _: fit("the_verdict", *flags, *options.flags),
        "llms-from-scratch": lambda _: call(book_steps, sizes),
        "transformers' Trainer": lambda _: call(trainer_steps, sizes),
    }
    results = in_turn(contenders, options.rounds)
    rows = [
        {
            "Trainer": name,
            "Seconds a step": column(rounds, "step_seconds"),
            "Its time / ours": ratio(rounds, results["steadygpt"], "step_seconds"),
            "Peak GB": column(rounds, "peak_gb"),
            "Our memory / its": ratio(results["steadygpt"], rounds, "peak_gb"),
        }
        for name, rounds in results.items()
    ]
    print_table("A step of GPT-2 small", rows)


def book_steps(sizes: dict[str, int]) -> Figures:
    """Time the loop of "Build a Large Language Model (From Scratch)" on random tokens."""
    import torch
    from llms_from_scratch import appendix_d, ch04

    model = ch04.GPTModel(sizes | {"drop_rate": 0.1, "qkv_bias": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    step_ends = []
    optimizer.register_step_post_hook(lambda *_: step_ends.append(time.perf_counter()))
    tokens = torch.randint(sizes["vocab_size"], (STEPS, BATCH_SIZE, sizes["context_length"] + 1))
    batches = [(windows[:, :-1], windows[:, 1:]) for windows in tokens]
    with mock.patch.object(appendix_d, "generate_and_print_sample"):
        appendix_d.train_model(
            model,
            train_loader=batches,
            val_loader=batches,
            optimizer=optimizer,
            device="cpu",
            n_epochs=1,
            eval_freq=100,
            eval_iter=1,
            start_context="",
            tokenizer=None,
            warmup_steps=1,
        )
    return {"step_seconds": _median_step_seconds(step_ends)}


def trainer_steps(sizes: dict[str, int]) -> Figures:
    """Time transformers' Trainer on random tokens."""
    import torch

    config = {
        "vocab_size": sizes["vocab_size"],
        "n_positions": sizes["context_length"],
        "n_embd": sizes["emb_dim"],
        "n_head": sizes["n_heads"],
        "n_layer": sizes["n_layers"],
        "tie_word_embeddings": False,
    }
    windows = torch.randint(sizes["vocab_size"], (STEPS * BATCH_SIZE, sizes["context_length"]))
    return {"step_seconds": time_trainer(config, windows, BATCH_SIZE, use_cpu=True)}


def time_trainer(
    config: dict, windows: Any, batch_size: int, accumulation: int = 1, **arguments: Any
) -> float:
    """Train transformers' GPT-2 once through windows (count, time). Return a step's seconds."""
    import transformers

    rows = [{"input_ids": window, "labels": window} for window in windows]
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config, use_cache=False))
    clock = trainer_clock()
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
            max_steps=len(windows) // batch_size // accumulation,
            weight_decay=0.1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            **arguments,
        )
        transformers.Trainer(model, settings, train_dataset=rows, callbacks=[clock]).train()
    return _median_step_seconds(clock.step_ends)


def trainer_clock() -> Any:
    """Make a callback for transformers' Trainer, which lists in `step_ends` when each step ends."""
    import torch
    import transformers

    class Clock(transformers.TrainerCallback):
        def __init__(self) -> None:
            self.step_ends: list[float] = []

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.step_ends.append(time.perf_counter())

    return Clock()


def _median_step_seconds(step_ends: list[float]) -> float:
    timed_steps = pairwise(step_ends[UNTIMED_STEPS - 1 :])
    return statistics.median(end - start for start, end in timed_steps)
