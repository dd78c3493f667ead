"""Run steadygpt and its peers in turn. Use an otherwise idle machine."""

import argparse
import shlex
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.processes import call
from benchmarks.suites import gpu
from benchmarks.suites.budgets import budget, finetune, sooner, starts
from benchmarks.suites.data import data
from benchmarks.suites.documents import agreement, documents
from benchmarks.suites.generation import generation
from benchmarks.suites.lora import lora
from benchmarks.suites.loss import loss
from benchmarks.suites.memory import memory
from benchmarks.suites.nanochat import nanochat
from benchmarks.suites.overhead import overhead
from benchmarks.suites.prediction import prediction
from benchmarks.suites.rules import rules
from benchmarks.suites.saving import saving
from benchmarks.suites.scoring import scoring
from benchmarks.suites.steps import small_step, tuning_step, utilization
from benchmarks.suites.trainers import step

DEFAULT_SUITES = (loss, step, overhead, generation)
SUITES_ON_TEXTS = (budget, sooner, nanochat, finetune, starts, rules, data, agreement, documents)
OTHER_SUITES = (small_step, utilization, tuning_step, scoring, lora, saving, memory, prediction)
SUITES = {
    suite.__name__: suite for suite in (*DEFAULT_SUITES, *SUITES_ON_TEXTS, *OTHER_SUITES, gpu.gpu)
}


def _absolute(path: str) -> Path:
    """Read a path of the command line. The measured processes run in another folder."""
    return Path(path).absolute()


def _parser() -> argparse.ArgumentParser:
    """Build the parser, whose help ends with a line for each suite."""
    lines = [f"  {name:<13}{suite.__doc__}" for name, suite in SUITES.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="by default, the first four below")
    add("--rounds", type=int, default=3)
    add("--toy", action="store_true", help="tiny sizes, only to see that a suite runs")
    add("--against_dir", type=_absolute, help="another checkout, or where --against runs")
    add("--against", help="for loss and gpu: a shell command to time beside us")
    add("--text", type=_absolute, help="for loss and gpu: the file of Tiny Shakespeare")
    add("--plot", type=_absolute, help="for loss: write loss against time as this PNG")
    add("--texts", type=_absolute, nargs="+", help="files to train on, or to prepare")
    add("--tokenizer", default="bpe", help="for data")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a full path")
    add("--flags", type=shlex.split, default=[], help="more for each fit, as --flags='--a 1 --b 2'")

    add = parser.add_argument_group("for the suites that run --budget").add_argument
    add("--budgets", type=float, nargs="+", help="in seconds")
    add("--journal", type=_absolute, help="keep each run in this file, and repeat none that it has")
    add("--first_budget", type=float, help="where the search for our time to a loss starts")
    add("--tries", type=int, default=5, help="the most runs in a round of that search")
    add(
        "--peer_setting",
        type=int,
        nargs=2,
        default=[2, 4096],
        metavar=("DEPTH", "STEP_TOKENS"),
        help="where the search for nanochat's best setting starts",
    )
    add("--no_search", action="store_true", help="take --peer_setting as nanochat's best")
    gpu.add_arguments(parser)
    return parser


def main() -> None:
    """Name the machine, and run the suites that the command line asks for."""
    parser = _parser()
    options = parser.parse_args()
    for name in options.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name}")
        if SUITES[name] in SUITES_ON_TEXTS and not options.texts:
            parser.error(f"{name} needs --texts")
    if options.suites != ["gpu"]:  # which has one round, and names its own hardware
        machine = call(describe_machine)
        options.threads = machine["threads"]  # for a peer that does not use torch
        print(f"{machine['description']}.")
        print(f"Medians of {options.rounds} round(s), with the lowest and the highest.", flush=True)
    for suite in [SUITES[name] for name in options.suites] or DEFAULT_SUITES:
        suite(options)


main()
