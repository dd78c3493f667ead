"""How soon `--budget` reaches the loss that nanochat's recipe reaches in a fixed time."""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from benchmarks.budget_runs import BudgetRuns, runs_on_each_text
from benchmarks.journal import fingerprint, remembered
from benchmarks.processes import Figures, call
from benchmarks.rounds import Row, print_progress, print_table
from benchmarks.suites import nanochat_recipe
from benchmarks.time_to_loss import race

SECONDS = 120
TOY_SECONDS = 0.3


class Setting(NamedTuple):
    """What nanochat's recipe leaves open. Its width and its rates follow from these."""

    depth: int
    step_tokens: int


def nanochat(options: Namespace) -> None:
    """Find our time to the loss that nanochat, in --against_dir, has after two minutes."""
    if not (options.against_dir and (options.against_dir / "nanochat").is_dir()):
        raise SystemExit("The nanochat suite needs a checkout of nanochat as --against_dir.")
    rows = (_race_on(runs) for runs in runs_on_each_text(options))
    print_table(f"Time to the loss of nanochat's recipe after {SECONDS} seconds", rows)


def _race_on(runs: BudgetRuns) -> Row:
    """Find nanochat's best setting for a text with the first seed, and race against it."""
    options = runs.options

    @cache
    def train(setting: Setting, seed: int) -> Figures:
        key = [fingerprint(options.against_dir / "nanochat"), *runs.key, *setting, seed]
        return remembered(options.journal, key, partial(_train, runs, setting, seed))

    @cache
    def bits_of(setting: Setting) -> float:
        figures = train(setting, 1)
        print_progress(f"nanochat's search, {setting}", figures)
        return figures["bits_per_byte"]

    setting = Setting(*options.peer_setting)
    if not options.no_search:
        setting = best_setting(setting, bits_of)
        print(f"  No neighbour beats {setting}.", file=sys.stderr)
    row = {
        "Text": runs.text.name,
        "Its depth and tokens a step": f"{setting.depth}, {setting.step_tokens:,}",
    }
    return row | race(runs, partial(train, setting), SECONDS)


def _train(runs: BudgetRuns, setting: Setting, seed: int) -> Figures:
    """Train nanochat in a process of its own, on the same sets as ours."""
    if not (runs.folder / "val.npy").exists():
        call(nanochat_recipe.tokenize, runs.folder)
    options = runs.options
    seconds = TOY_SECONDS if options.toy else SECONDS
    job = (options.against_dir, runs.folder, *setting, seed, seconds)
    return call(nanochat_recipe.train, *job, not options.toy)


def best_setting(start: Setting, bits_of: Callable[[Setting], float]) -> Setting:
    """Move to a better neighbour until there is none, so that the best lies at no edge."""
    best = start
    while True:
        better = (setting for setting in _neighbours(best) if bits_of(setting) < bits_of(best))
        neighbour = next(better, None)  # which measures no more of them than it must
        if neighbour is None:
            return best
        best = neighbour


def _neighbours(setting: Setting) -> list[Setting]:
    """List the settings with a layer more or fewer, or with twice or half the tokens a step."""
    depth, step_tokens = setting
    neighbours = [Setting(depth + 1, step_tokens), Setting(depth, step_tokens * 2)]
    if depth > 1:
        neighbours.append(Setting(depth - 1, step_tokens))
    if step_tokens > nanochat_recipe.CONTEXT:
        neighbours.append(Setting(depth, step_tokens // 2))
    return neighbours
