"""The search behind `addons/budget/rules.py`: each rule's choice against a lower and a higher one.

A budget keeps any setting that is stated, and fits the rest around it. So all runs take one time.
"""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from benchmarks.budget_runs import BudgetRuns, runs_on_each_text
from benchmarks.processes import Figures
from benchmarks.rounds import Row, in_turn, print_table, ratios, spread

# By how much each setting is lowered and raised.
FACTORS = {
    "model.peak_lr": 1.7,
    "model.head_lr": 2,
    "model.weight_decay": 2.5,
    "model.emb_dim": 1.4,
    "model.n_layers": 1.5,
    "model.sampled_softmax": 2,
    "data.bpe_vocab_size": 2,
    "data.bpe_dropout": 2,
    "data.context_length": 2,
    "data.global_batch_size": 2,
}
WIDTH_MULTIPLE = 16
SMALLEST_VOCABULARY = 320  # the 256 bytes, and a few merges


def rules(options: Namespace) -> None:
    """Lower and raise each choice of the plan for --budgets, and show how the loss moves."""
    for runs in runs_on_each_text(options):
        for budget_seconds in options.budgets or [15]:
            title = f"{runs.text.name} in {budget_seconds:g} s, and the % by which the loss rises"
            print_table(title, _rows(runs, budget_seconds))


def _rows(runs: BudgetRuns, budget_seconds: float) -> Iterator[Row]:
    """Run the plan as it is, and then yield a row for each setting that it uses."""
    round_count = runs.options.rounds

    def run_with(flag: str, seed: int) -> Figures:
        return runs.run(budget_seconds, seed, flag)

    (plan_rounds,) = in_turn({"the plan": partial(runs.run, budget_seconds)}, round_count).values()
    keys = list(FACTORS)[:1] if runs.options.toy else FACTORS
    for key in keys:
        group, name = key.split(".")
        chosen = plan_rounds[0]["config"][group].get(name)
        if not chosen:
            continue
        row = {"Setting": key, "By the rule": str(chosen)}
        for heading, factor in (("Lower", 1 / FACTORS[key]), ("Higher", FACTORS[key])):
            value = _scaled(key, chosen, factor)
            flag = f"--{key}={value}"
            (rounds,) = in_turn({flag: partial(run_with, flag)}, round_count).values()
            loss_ratios = ratios(rounds, plan_rounds, "bits_per_byte")
            rise = spread((100 * (loss_ratio - 1) for loss_ratio in loss_ratios), 1)
            row[heading] = f"{value}: {rise}"
        yield row


def _scaled(key: str, value: float, factor: float) -> float:
    """Multiply a setting's value, and round it to one that the setting can have."""
    product = value * factor
    if key == "model.emb_dim":
        return WIDTH_MULTIPLE * max(1, round(product / WIDTH_MULTIPLE))
    if key == "data.bpe_vocab_size":
        return max(SMALLEST_VOCABULARY, round(product))
    if isinstance(value, int):
        return max(1, round(product))
    return float(f"{product:.2g}")
