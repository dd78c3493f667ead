"""What `--budget` reaches: beside another checkout, and with `init_from auto` beside each start."""

import re
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from benchmarks.budget_runs import (
    TUNING_VALIDATION_BYTES,
    BudgetRuns,
    plan_cells,
    runs_on_each_text,
)
from benchmarks.processes import Figures
from benchmarks.rounds import Row, column, in_turn, print_table, ratio, ratios, spread
from benchmarks.time_to_loss import race

SCRATCH = "null"  # as `model.init_from`


def budget(options: Namespace) -> None:
    """Score each of --budgets, with its steps made over planned, beside any --against_dir."""

    def rows() -> Iterator[Row]:
        for runs in runs_on_each_text(options):
            for budget_seconds in options.budgets or [15, 120]:
                yield _compare(runs, budget_seconds)

    print_table("Budgets", rows())


def finetune(options: Namespace) -> None:
    """Tune --model for each of --budgets, and give loss and disk, beside any --against_dir."""
    # A model scores better with a longer context, so both checkouts get the same one.
    context_length = 32 if options.toy else 512
    flags = (f"--model.init_from={options.model}", f"--data.context_length={context_length}")

    def rows() -> Iterator[Row]:
        for runs in runs_on_each_text(options, TUNING_VALIDATION_BYTES):
            for budget_seconds in options.budgets or [90]:
                yield _compare(runs, budget_seconds, *flags)

    print_table(f"Fine-tuning {options.model}", rows())


def _compare(runs: BudgetRuns, budget_seconds: float, *flags: str) -> Row:
    """Run one budget in this checkout, in turn with the other checkout if there is one."""
    other_checkout = runs.options.against_dir
    contenders = {"steadygpt": lambda seed: runs.run(budget_seconds, seed, *flags)}
    if other_checkout:
        contenders["other"] = lambda seed: runs.run(
            budget_seconds, seed, *flags, checkout=other_checkout
        )
    results = in_turn(contenders, runs.options.rounds)
    our_rounds = results["steadygpt"]
    row = {
        "Text": runs.text.name,
        "Budget, s": f"{budget_seconds:g}",
        "Bits per byte": column(our_rounds, "bits_per_byte", 3),
        "GB on disk": column(our_rounds, "disk_gb"),
    }
    if other_checkout:
        loss_ratios = ratios(our_rounds, results["other"], "bits_per_byte")
        row["The other's bits per byte"] = column(results["other"], "bits_per_byte", 3)
        row["% better"] = spread((100 * (1 - loss_ratio) for loss_ratio in loss_ratios), 1)
        row["Our disk / the other's"] = ratio(our_rounds, results["other"], "disk_gb")
    return row | plan_cells(our_rounds)


def sooner(options: Namespace) -> None:
    """Find our time to the loss that the checkout in --against_dir has at each of --budgets."""
    if not options.against_dir:
        raise SystemExit("The sooner suite needs another checkout as --against_dir.")

    def rows() -> Iterator[Row]:
        """Race against the other checkout on each text, at each budget."""
        for runs in runs_on_each_text(options):
            for budget_seconds in options.budgets or [180]:
                run_other = partial(runs.run, budget_seconds, checkout=options.against_dir)
                row = {"Text": runs.text.name, "Its budget, s": f"{budget_seconds:g}"}
                yield row | race(runs, run_other, budget_seconds)

    print_table("Time to the other checkout's loss", rows())


def starts(options: Namespace) -> None:
    """Run `--model.init_from auto` at each of --budgets, beside each start that it weighed."""

    def rows() -> Iterator[Row]:
        for runs in runs_on_each_text(options, TUNING_VALIDATION_BYTES):
            for budget_seconds in options.budgets or [90]:
                yield _compare_starts(runs, budget_seconds)

    print_table("Starts, in bits per byte", rows())


def _compare_starts(runs: BudgetRuns, budget_seconds: float) -> Row:
    """Run `auto`, and then each start that it weighed, with the same budget and seeds."""

    def run_from(start: str, seed: int) -> Figures:
        return runs.run(budget_seconds, seed, f"--model.init_from={start}")

    round_count = runs.options.rounds
    auto_rounds = in_turn({"auto": partial(run_from, "auto")}, round_count)["auto"]
    # A model that was weighed has a row like "  HuggingFaceTB/SmolLM2-135M   1.31   1.22".
    models = re.findall(r"^\W*([\w.-]+/[\w.-]+) +\d", auto_rounds[0]["printed"], re.MULTILINE)
    by_hand = in_turn({name: partial(run_from, name) for name in (SCRATCH, *models)}, round_count)

    percents_behind = []
    for index, auto in enumerate(auto_rounds):
        best_bits = min(rounds[index]["bits_per_byte"] for rounds in by_hand.values())
        percents_behind.append(100 * (auto["bits_per_byte"] / best_bits - 1))
    choices = {auto["config"]["model"]["init_from"] or SCRATCH for auto in auto_rounds}
    losses = [f"{name}: {column(rounds, 'bits_per_byte', 3)}" for name, rounds in by_hand.items()]
    return {
        "Text": runs.text.name,
        "Budget, s": f"{budget_seconds:g}",
        "Each start": "; ".join(losses),
        "auto chose": ", ".join(sorted(choices)),
        "It reached": column(auto_rounds, "bits_per_byte", 3),
        "% behind the best": spread(percents_behind, 1),
    }
