"""Measuring contenders in turn over several rounds, and printing what the rounds gave."""

import statistics
import sys
from collections.abc import Callable, Iterable

from benchmarks.processes import Figures

Rounds = list[Figures]  # one contender's figures in each round
Row = dict[str, str]  # a table's cells, by their headings


def in_turn(contenders: dict[str, Callable[[int], Figures]], round_count: int) -> dict[str, Rounds]:
    """Measure every contender in each round. A contender takes the round's seed: 1, 2, 3 ...

    A machine's speed drifts, so only figures of one round can be compared.
    """
    results: dict[str, Rounds] = {name: [] for name in contenders}
    for seed in range(1, round_count + 1):
        for name, measure in contenders.items():
            figures = measure(seed)
            print_progress(f"round {seed}, {name}", figures)
            results[name].append(figures)
    return results


def print_progress(label: str, figures: Figures) -> None:
    """Print one measurement's numbers at once, apart from the tables."""
    numbers = []
    for name, value in figures.items():
        if isinstance(value, int | float) and name != "began":
            numbers.append(f"{name} {value:.5g}")
    print(f"  {label}: {', '.join(numbers)}", file=sys.stderr, flush=True)


def spread(values: Iterable[float], digits: int = 2) -> str:
    """Format the median with the lowest and the highest, like "1.50 (1.41 to 1.62)"."""
    ordered = sorted(values)
    median = statistics.median(ordered)
    return f"{median:.{digits}f} ({ordered[0]:.{digits}f} to {ordered[-1]:.{digits}f})"


def column(rounds: Rounds, key: str, digits: int = 2) -> str:
    """Format the spread of one figure over the rounds."""
    return spread((figures[key] for figures in rounds), digits)


def ratios(numerators: Rounds, denominators: Rounds, key: str) -> list[float]:
    """Divide one contender's figure by another's, within each round."""
    pairs = zip(numerators, denominators, strict=True)
    return [numerator[key] / denominator[key] for numerator, denominator in pairs]


def ratio(numerators: Rounds, denominators: Rounds, key: str, digits: int = 2) -> str:
    return spread(ratios(numerators, denominators, key), digits)


def print_table(title: str, rows: Iterable[Row]) -> None:
    """Print a table in Markdown. Rows from a generator appear as they are measured."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n## {title}\n")
            print(f"| {' | '.join(row)} |")
            print("|---" * len(row) + "|")
        print(f"| {' | '.join(row.values())} |", flush=True)
