"""The searches of the long suites, on curves whose answers are known."""

import math

import pytest

pytest.importorskip("benchmarks.rounds", reason="benchmarks/ was deleted")

from benchmarks.suites.nanochat import Setting, best_setting
from benchmarks.time_to_loss import time_to_loss


def bits_after(seconds):
    return 3 - 0.25 * math.log(seconds)


def search(target_bits, first_budget_seconds, most_runs=9):
    """The search's result, and the budgets that it ran."""
    budgets = []

    def run(seconds):
        budgets.append(seconds)
        return {"budget_seconds": seconds, "seconds": seconds, "bits_per_byte": bits_after(seconds)}

    return time_to_loss(run, target_bits, first_budget_seconds, 270, most_runs), budgets


@pytest.mark.parametrize("first_budget_seconds", [20, 90, 100, 110, 270])
def test_the_time_lies_between_a_run_that_misses_and_one_that_reaches(first_budget_seconds):
    time, budgets = search(bits_after(100), first_budget_seconds)
    assert time.seconds == pytest.approx(100)
    assert time.quickest_run_seconds == min(budget for budget in budgets if budget >= 100)


def test_a_fair_first_budget_takes_two_runs():
    _, budgets = search(bits_after(100), 85)
    assert len(budgets) == 2


def test_no_time_is_extrapolated():
    assert search(bits_after(300), 90)[0].seconds == math.inf
    assert search(bits_after(2), 20)[0].seconds == 8
    assert search(bits_after(100), 130, most_runs=1)[0].seconds == 130


@pytest.mark.parametrize("best", [Setting(1, 128), Setting(2, 4096), Setting(6, 32768)])
def test_nanochats_search_has_no_edge(best):
    def bits_of(setting):
        assert setting.depth >= 1 and setting.step_tokens >= 128
        doublings = math.log2(setting.step_tokens / best.step_tokens)
        return abs(setting.depth - best.depth) + abs(doublings)

    assert best_setting(Setting(2, 4096), bits_of) == best
