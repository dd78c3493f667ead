"""The comparisons. Each prints one table."""

import compileall
import csv
import os
import shutil
import statistics
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import yaml

from benchmarks import ROOT, contenders
from benchmarks.measuring import column, contender, fit, in_turn, print_table, ratio, run, spread

REFERENCE_STEP_GFLOP = 394


def _curves(run_folder: Path) -> dict:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_folder), size_guidance={"scalars": 0}).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def loss(options: Namespace) -> None:
    """Whole processes with cold caches, each round with another seed."""
    compileall.compile_dir(ROOT / "src", quiet=1)  # as installing does, or a first run
    text = options.text
    if text is None:  # fetched now, so that the download is not timed
        from steadygpt.data.reading.download import download
        from steadygpt.support.places import Place

        config = yaml.safe_load((ROOT / "configs/shakespeare.yaml").read_text())
        text = download(Place(config["data"]["path"]))

    def validations(run_folder: Path) -> dict:
        points = _curves(run_folder)["val_bits_per_byte"]
        return {"curve": [(point.wall_time, point.value) for point in points]}

    def ours(config: str):
        settings = ["--data.path", Path(text).absolute()]
        return lambda seed: fit(config, *settings, "--seed_everything", seed + 1, read=validations)

    configs = ("shakespeare_fast", "shakespeare_char", "shakespeare")
    field = (
        {"outside command": lambda _: run(options.against, options.against_dir)[0]}
        if options.against
        else {}
    )
    results = in_turn(field | {config: ours(config) for config in configs}, options.rounds)
    peer = results.get("outside command")
    rows = [["outside command", column(peer, "seconds", 1), "", ""]] if peer else []
    for config in configs:
        sooner = ratio(peer, results[config], "seconds") if peer else "no --against"
        rounds = results[config]
        rows.append(
            [config, column(rounds, "seconds", 1), column(rounds, "bits_per_byte", 3), sooner]
        )
    print_table("Time to a loss", ["Run", "Seconds", "Bits per byte", "Times sooner"], rows)
    if options.plot:
        from benchmarks.plot import plot_loss_against_time

        plot_loss_against_time(results, options.plot)


def step(options: Namespace) -> None:
    def our_step(run_folder: Path) -> dict:
        rates = _curves(run_folder)["tokens_per_second"]
        rates = [rate for rate in rates if rate.step > contenders.UNTIMED_STEPS]
        tokens = contenders.BATCH * contenders.CONTEXT
        return {"step": statistics.median(tokens / rate.value for rate in rates)}

    short = (
        f"--trainer.max_steps {contenders.STEPS} --trainer.val_check_interval {contenders.STEPS}"
    )
    short += " --data.path configs/texts/the_ferry.txt --checkpoint.save_top_k 0"
    results = in_turn(
        {
            "steadygpt": lambda _: fit("the_verdict", *short.split(), read=our_step),
            "ceiling": lambda _: contender("matmul_ceiling"),
            "llms-from-scratch": lambda _: contender("book_step"),
            "transformers' Trainer": lambda _: contender("trainer_step"),
        },
        options.rounds,
    )
    ceiling, ours = results.pop("ceiling"), results["steadygpt"]
    rows = [
        [
            name,
            column(rounds, "step"),
            ratio(rounds, ours, "step"),
            spread(
                (
                    100 * REFERENCE_STEP_GFLOP / r["step"] / c["gflops"]
                    for r, c in zip(rounds, ceiling, strict=True)
                ),
                0,
            ),
            column(rounds, "peak_gb"),
            ratio(ours, rounds, "peak_gb"),
        ]
        for name, rounds in results.items()
    ]
    headings = [
        "Trainer",
        "Seconds a step",
        "Its time / ours",
        "% of ceiling",
        "Peak GB",
        "Our memory / its",
    ]
    print_table(
        f"The reference shape (ceiling: {column(ceiling, 'gflops', 0)} GFLOP/s)", headings, rows
    )


def overhead(options: Namespace) -> None:
    field = {
        name: lambda _, name=name: contender("loop_overhead", name) for name in ("fit", "Lightning")
    }
    rows = [
        [name, column(each, "fit_ms", 1), column(each, "bare_ms", 1), column(each, "ratio", 3)]
        for name, each in in_turn(field, options.rounds).items()
    ]
    print_table("Against a bare loop", ["Trainer", "ms a step", "Bare loop", "Ratio"], rows)


def generation(options: Namespace) -> None:
    field = {
        "steadygpt": lambda _: contender("our_generation"),
        "transformers": lambda _: contender("transformers_generation"),
    }
    ours, theirs = in_turn(field, options.rounds).values()
    key, same = "tokens_per_second", ours[0]["text"] == theirs[0]["text"]
    row = [
        column(ours, key, 1),
        column(theirs, key, 1),
        ratio(ours, theirs, key),
        "yes" if same else "NO",
    ]
    print_table(
        "Greedy GPT-2", ["Ours, tokens a second", "transformers", "Ratio", "Same text"], [row]
    )


def head(options: Namespace) -> None:
    rounds = in_turn({"head": lambda _: contender("head_losses")}, options.rounds)["head"]
    shapes = dict.fromkeys(key.partition("/")[0] for key in rounds[0] if "/" in key)
    ways = ("ours", "plain", "torch")
    rows = [[shape, *(column(rounds, f"{shape}/{way}", 1) for way in ways)] for shape in shapes]
    headings = ["Tokens x width x vocabulary", "Ours", "All logits", "linear_cross_entropy"]
    print_table("Head and loss, forward and backward, in ms", headings, rows)


def _pace(run_folder: Path) -> dict:
    rates = _curves(run_folder)["tokens_per_second"][1:]
    return {"tokens_per_second": statistics.median(rate.value for rate in rates)}


def precision(options: Namespace) -> None:
    short = "--data.path configs/texts/the_ferry.txt --trainer.max_steps 20 --model.warmup 1 "
    short += "--trainer.log_every_n_steps 2 --sample.max_new_tokens 0 --model.emb_dim"
    rows = []
    for width in (64, 128, 256):
        flags = *short.split(), width, "--trainer.precision"
        field = {
            name: lambda _, name=name, flags=flags: fit("shakespeare", *flags, name, read=_pace)
            for name in ("32-true", "bf16-mixed")
        }
        plain, mixed = in_turn(field, options.rounds).values()
        rows.append([str(width), ratio(mixed, plain, "tokens_per_second")])
    print_table("shakespeare.yaml at other widths", ["Width", "bf16's speed / fp32's"], rows)


def compiling(options: Namespace) -> None:
    def timed(setting: str) -> dict:
        short = "--data.path configs/texts/the_ferry.txt --trainer.max_steps 60 --model.compile"
        with tempfile.TemporaryDirectory() as empty:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
            return fit("shakespeare", *short.split(), setting, read=_pace)

    field = {"eager": lambda _: timed("false"), "compiled": lambda _: timed("true")}
    eager, compiled = in_turn(field, options.rounds).values()
    row = [column(eager, "seconds", 1), column(compiled, "seconds", 1)]
    row.append(ratio(compiled, eager, "tokens_per_second"))
    headings = ["Eager, seconds", "Compiled, cold", "Speed once compiled"]
    print_table("60 steps of shakespeare.yaml", headings, [row])


def data(options: Namespace) -> None:
    """`--corpus` as it is, and its words in ten orders in one file, since copies are taken out."""
    if options.corpus is None:
        raise SystemExit("The data suite needs --corpus: some tens of megabytes of UTF-8 text.")
    with tempfile.TemporaryDirectory() as folder:
        small, large, cache = (
            options.corpus.absolute(),
            Path(folder, "large.txt"),
            Path(folder, "cache"),
        )
        with large.open("wb") as target:
            words = np.array(small.read_bytes().split(b" "), object)
            for seed in range(10):
                target.write(b" ".join(np.random.default_rng(seed).permutation(words)))
        rows = [
            _preparing(small, large, cache, name, options)
            for name in ("bpe", "openai-community/gpt2")
        ]
        headings = [
            "Tokenizer",
            "Seconds",
            "Seconds, 10x text",
            "Ratio",
            "Peak GB",
            "Peak GB, 10x text",
        ]
        headings += ["Ratio", "MB/s, 10x text", "Library's MB/s", "Ratio"]
        print_table(f"Preparing {small.stat().st_size / 1e6:.0f} MB", headings, rows)
        _warm_start(large, Path(folder), options)


def formats(options: Namespace) -> None:
    """A table and a shard of tokens, made from `--corpus`, at its size and at ten times that."""
    if options.corpus is None:
        raise SystemExit("The formats suite needs --corpus: some tens of megabytes of UTF-8 text.")
    text, rows = options.corpus.read_text("utf-8"), []
    paragraphs = [text[start : start + 1000] for start in range(0, len(text), 1000)]
    ids = np.random.default_rng(0).integers(50_257, size=len(text) // 2, dtype=np.uint16)

    def table(file: Path, copies: int) -> None:
        with file.open("w", encoding="utf-8", newline="") as opened:
            csv.writer(opened).writerows([("id", "text"), *enumerate(paragraphs * copies)])

    def shard(file: Path, copies: int) -> None:
        header = np.array([20240520, 1, copies * len(ids), *[0] * 253], "<i4")
        with file.open("wb") as opened:
            opened.write(header.data)
            opened.writelines(np.random.default_rng(n).permutation(ids).data for n in range(copies))

    for write, name in ((table, "a.csv"), (shard, "a.bin")):
        with tempfile.TemporaryDirectory() as folder:
            files = {copies: Path(folder, f"{copies}{name}") for copies in (1, 10)}

            def cold(file: Path) -> dict:
                with tempfile.TemporaryDirectory() as cache:
                    return contender(
                        "preparing", file, "openai-community/gpt2", STEADYGPT_CACHE=cache
                    )

            for copies, file in files.items():
                write(file, copies)
            field = {file.name: lambda _, file=file: cold(file) for file in files.values()}
            one, ten = in_turn(field, options.rounds).values()
        rows.append([name])
        for key, digits in (("work_seconds", 1), ("peak_gb", 3)):
            rows[-1] += [column(one, key, digits), column(ten, key, digits), ratio(ten, one, key)]
    headings = ["File", "Seconds", "Seconds, 10x", "Ratio", "Peak GB", "Peak GB, 10x", "Ratio"]
    print_table(f"Preparing {len(text) / 1e6:.0f} MB", headings, rows)


def _preparing(
    small: Path, large: Path, cache: Path, tokenizer: str, options: Namespace
) -> list[str]:
    def cold(path: Path) -> dict:
        shutil.rmtree(cache, ignore_errors=True)
        return contender("preparing", path, tokenizer, STEADYGPT_CACHE=str(cache))

    field = {
        "small": lambda _: cold(small),
        "library": lambda _: contender("library_encoding", small, cache / "tokenizer.json"),
        "large": lambda _: cold(large),
    }
    one, library, ten = in_turn(field, options.rounds).values()
    row = [tokenizer]
    for key, digits in (("work_seconds", 1), ("peak_gb", 3)):
        row += [column(one, key, digits), column(ten, key, digits), ratio(ten, one, key)]
    key = "mb_per_second"
    return [*row, column(ten, key, 1), column(library, key, 1), ratio(ten, library, key)]


def _warm_start(large: Path, folder: Path, options: Namespace) -> None:
    """A whole run of one step, on the cache that the last tokenizer left."""
    one_step = "--config configs/gpt_small.yaml --trainer.max_steps 1 --trainer.limit_val_batches 0"
    one_step += " --data.tokenizer openai-community/gpt2 --trainer.enable_checkpointing false"
    command = [
        sys.executable,
        "-m",
        "src.cli",
        "fit",
        *one_step.split(),
        "--sample.max_new_tokens=0",
    ]
    command += ["--trainer.default_root_dir", folder]
    cache = {"STEADYGPT_CACHE": str(folder / "cache")}
    run(command, **cache)
    field = {
        "story": lambda _: run(command, **cache)[0],
        "large": lambda _: run([*command, "--data.path", large], **cache)[0],
    }
    story, corpus = in_turn(field, max(3, options.rounds)).values()
    later = spread(b["seconds"] - a["seconds"] for a, b in zip(story, corpus, strict=True))
    row = [column(story, "seconds"), column(corpus, "seconds"), later]
    print_table(
        "One step with a warm cache", ["The story, seconds", "10x text", "Difference"], [row]
    )
