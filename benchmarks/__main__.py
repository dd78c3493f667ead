"""Run steadygpt and its peers in turn. Use an otherwise idle machine."""

import argparse
from pathlib import Path

from benchmarks import (
    ablation,
    accounting,
    budgets,
    documents,
    gpu,
    long_runs,
    nanochat_peer,
    rules,
    scaling,
    suites,
    tuning,
)
from benchmarks.measuring import hardware

USUAL = {
    suite.__name__: suite
    for suite in (suites.loss, suites.step, suites.overhead, suites.generation)
}
SUITES = USUAL | {
    suite.__name__: suite
    for suite in (
        *(
            suites.head,
            suites.precision,
            suites.compiling,
            suites.data,
            suites.formats,
            ablation.ablation,
            ablation.tricks,
        ),
        *(scaling.memory, gpu.gpu, accounting.recording, accounting.prediction),
        *(
            long_runs.saving,
            long_runs.recovery,
            rules.rules,
            budgets.budget,
            budgets.starts,
            nanochat_peer.nanochat,
        ),
        *(documents.agreement, documents.documents),
        *(tuning.lora, tuning.lora_family, tuning.habit, tuning.preference, tuning.tools),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"of {', '.join(SUITES)}; by default the first four"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--text",
        type=Path,
        help="for loss, ablation, tricks, recovery and gpu: Tiny Shakespeare, or another text",
    )
    parser.add_argument("--against", help="for loss and gpu: a shell command to time beside us")
    parser.add_argument(
        "--against_dir",
        type=Path,
        default=Path(),
        help="where to run it; for saving, budget and nanochat, a checkout",
    )
    parser.add_argument("--plot", type=Path, help="for loss: write loss against time as this PNG")
    parser.add_argument(
        "--corpus", type=Path, help="for data, formats and gpu: tens of megabytes of UTF-8 text"
    )
    parser.add_argument(
        "--recipe", default="shakespeare_char", help="for ablation and tricks: a config"
    )
    parser.add_argument("--flags", default="", help="for tricks: more settings for every run")
    parser.add_argument("--seconds", type=float, default=8, help="for ablation: training time")
    parser.add_argument(
        "--texts",
        type=Path,
        nargs="+",
        help="for rules, budget, starts, nanochat, agreement and documents",
    )
    parser.add_argument("--flops", type=float, nargs="+", default=[6e11], help="for rules")
    parser.add_argument("--budgets", type=float, nargs="+", default=[15, 120], help="in seconds")
    gpu.add_arguments(parser)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    if options.suites != ["gpu"]:  # which has one round, and names its own hardware
        print(f"{hardware()}. Medians of {options.rounds} round(s), with the lowest and highest.")
    for name in options.suites or USUAL:
        SUITES[name](options)


main()
