"""The time of a training step inside the real `fit`, beside that of another checkout."""

import statistics
import sysconfig
import tempfile
import timeit
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import ROOT, STORY
from benchmarks.processes import Figures, call, fit, record_of
from benchmarks.rounds import Row, column, in_turn, print_table, ratio, spread

ONLY_STEPS = (
    "--trainer.callbacks=benchmarks.callbacks.StepClock",
    "--trainer.limit_val_batches=0",
    "--trainer.enable_checkpointing=false",
    "--sample.max_new_tokens=0",
)
TOY_STEPS = 4
LORA_RANK = 16
WIDTH_256 = (
    "--model.architecture=modern",
    "--model.qk_norm=true",
    "--model.optimizer=muon",
    "--model.n_layers=5",
    "--model.n_heads=4",
    "--model.emb_dim=256",
    "--data.tokenizer=bpe",
    "--data.bpe_vocab_size=4096",
    "--data.context_length=256",
    "--data.batch_size=16",
)
AS_A_LONG_RUN = "--model.decay_steps=100000"  # by which `fit` decides whether to compile
TOY_SIZE = ("--model.n_layers=1", "--data.context_length=16", "--model.compile=false")
# Rows, inner size and columns: a layer of SmolLM2-135M, one of width 256, and a large square.
PRODUCT_SHAPES = ((512, 576, 1536), (4096, 256, 1024), (2048, 2048, 2048))


def small_step(options: Namespace) -> None:
    """Time a step of gpt_small.yaml, beside any checkout in --against_dir."""
    print_table("A step of gpt_small.yaml", [_compare(options, "gpt_small", 300)])


def tuning_step(options: Namespace) -> None:
    """Time a step of --model on 512 tokens, whole and with LoRA, beside any --against_dir."""
    flags = [f"--model.init_from={options.model}", f"--data.path={STORY}", "--data.batch_size=1"]
    flags.append(f"--data.context_length={32 if options.toy else 512}")
    ways = {"Whole": flags, f"LoRA of rank {LORA_RANK}": [*flags, f"--model.lora_rank={LORA_RANK}"]}
    rows = ({"Tuned": name} | _compare(options, None, 10, *ways[name]) for name in ways)
    print_table(f"A step of {options.model}", rows)


def _compare(options: Namespace, config: str | None, step_count: int, *flags: str) -> Row:
    """Time the steps of one run in this checkout, in turn with the other if there is one."""
    with tempfile.TemporaryDirectory() as caches:
        contenders = _checkouts(options, caches, config, step_count, *flags)
        results = in_turn(contenders, options.rounds)
    our_rounds = results["steadygpt"]
    row = {
        "Seconds a step": column(our_rounds, "step_seconds", 4),
        "Peak GB": column(our_rounds, "peak_gb"),
    }
    if options.against_dir:
        row["The other's seconds"] = column(results["other"], "step_seconds", 4)
        row["The other's peak GB"] = column(results["other"], "peak_gb")
        row["Times as quick"] = ratio(results["other"], our_rounds, "step_seconds")
    return row


def _checkouts(
    options: Namespace, caches: str, config: str | None, step_count: int, *flags: str
) -> dict[str, Callable[[int], Figures]]:
    """Return a contender for each checkout. Each keeps its caches in `caches` between rounds."""
    length = f"--trainer.max_steps={TOY_STEPS if options.toy else step_count}"
    all_flags = [*ONLY_STEPS, length, *flags, *options.flags]

    def time_steps(name: str, checkout: Path, seed: int) -> Figures:
        """Run the steps with the checkout's own cache."""
        cache = Path(caches, name)
        cache.mkdir(exist_ok=True)
        seeded = [*all_flags, f"--seed_everything={seed}"]
        return fit(config, *seeded, checkout=checkout, cache=cache, read=_work_of_a_step)

    checkouts = {"steadygpt": ROOT}
    if options.against_dir:
        checkouts["other"] = options.against_dir
    return {name: partial(time_steps, name, checkout) for name, checkout in checkouts.items()}


def _work_of_a_step(run_folder: Path) -> Figures:
    """Read a step's FLOPs, as PaLM counts them, and its precision."""
    record = record_of(run_folder)
    step_flops = record["flops_per_token"] * record["tokens_per_step"]
    return {"step_gflop": step_flops / 1e9, "precision": record["precision"]}


def utilization(options: Namespace) -> None:
    """Time forward and backward at width 256, beside the quickest product and --against_dir."""
    shapes = [(64, 64, 64)] if options.toy else PRODUCT_SHAPES
    with tempfile.TemporaryDirectory() as caches:
        # The story is too short for this vocabulary, and Python's own modules are always at hand.
        modules = Path(sysconfig.get_path("stdlib"), "[a-d]*.py")
        flags = [*WIDTH_256, AS_A_LONG_RUN, f"--data.path={modules}"]
        if options.toy:
            flags += TOY_SIZE
        contenders = _checkouts(options, caches, None, 30, *flags)
        contenders["product"] = lambda _: call(quickest_product, shapes)
        results = in_turn(contenders, options.rounds)
    product_rounds = results.pop("product")

    rows = []
    for name, rounds in results.items():
        speeds = [{"gflops": run["step_gflop"] / run["passes_seconds"]} for run in rounds]
        pairs = zip(speeds, product_rounds, strict=True)
        percents = [100 * speed["gflops"] / product["gflops"] for speed, product in pairs]
        rows.append(
            {
                "Checkout": name,
                "Precision": rounds[0]["precision"],
                "GFLOP/s": column(speeds, "gflops", 0),
                "The quickest product's": column(product_rounds, "gflops", 0),
                "% of that": spread(percents, 1),
            }
        )
    print_table("Forward and backward: 5 layers of 256, on 16 x 256 tokens", rows)


def quickest_product(shapes: list[list[int]]) -> Figures:
    """Time matrix products in each way that torch has here. `gflops` is the highest speed."""
    from steadygpt.support.startup import keep_freed_memory

    keep_freed_memory()  # as in our own runs
    import torch
    from torch.nn.functional import linear

    from steadygpt.support.devices import has_quick_bf16

    ways = {"fp32": torch.Tensor.float}
    if torch.backends.mkldnn.is_available():
        ways["fp32 in oneDNN"] = torch.Tensor.to_mkldnn
    if has_quick_bf16():
        ways["bf16"] = torch.Tensor.bfloat16
    gflops = {}
    for rows, inner, columns in shapes:
        for name, convert in ways.items():
            inputs = convert(torch.randn(rows, inner))
            weight = convert(torch.randn(columns, inner))
            timings = timeit.repeat(partial(linear, inputs, weight), number=1, repeat=15)
            speed = 2 * rows * inner * columns / statistics.median(timings) / 1e9
            gflops[f"{rows}x{inner}x{columns} {name}"] = speed
    return gflops | {"gflops": max(gflops.values())}
