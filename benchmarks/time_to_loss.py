"""Finding how long `fit --budget` takes to reach a loss, from as few runs as can be.

The search looks for two budgets that lie close together, of which one reaches the loss and the
other misses it. The time is interpolated between their whole processes, and never extrapolated.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.budget_runs import BudgetRuns, plan_cells
from benchmarks.processes import Figures
from benchmarks.rounds import Rounds, Row, column, in_turn, spread

WIDEST_BRACKET = 1.5  # the longer budget over the shorter
SHORTEST_BUDGET_SECONDS = 8  # below this, starting takes most of the time
LONGEST_BUDGET_SHARE = 1.5  # of the rival's time
# These two only aim the next run. The loss falls about as the budget to this power.
USUAL_SLOPE = -0.12
OVERSHOOT = 1.12  # so that the next run ends on the target's other side


class TimeToLoss(NamedTuple):
    """Both times are infinite if no run reached the loss."""

    seconds: float  # interpolated, or else that of the quickest run that reached the loss
    quickest_run_seconds: float  # of the runs that reached it


def time_to_loss(
    run: Callable[[float], Figures],
    target_bits: float,
    first_budget_seconds: float,
    longest_budget_seconds: float,
    most_runs: int,
) -> TimeToLoss:
    """Search for the time to `target_bits` per byte. `run` takes a budget in seconds."""
    reached = None  # the run with the shortest budget that reached the target
    missed = None  # the one with the longest that did not
    budget_seconds = first_budget_seconds
    tried_seconds = set()
    for _ in range(most_runs):
        budget_seconds = min(budget_seconds, longest_budget_seconds)
        budget_seconds = round(max(budget_seconds, SHORTEST_BUDGET_SECONDS))
        if budget_seconds in tried_seconds:  # the search has met one of its limits
            break
        tried_seconds.add(budget_seconds)
        figures = run(budget_seconds)
        if figures["bits_per_byte"] <= target_bits:
            reached = figures
        else:
            missed = figures

        if not (reached and missed):
            budget_seconds *= _factor_to_cross(figures["bits_per_byte"], target_bits)
        elif reached["budget_seconds"] > WIDEST_BRACKET * missed["budget_seconds"]:
            budget_seconds = math.sqrt(reached["budget_seconds"] * missed["budget_seconds"])
        else:
            return TimeToLoss(_interpolate(missed, reached, target_bits), reached["seconds"])
    seconds = reached["seconds"] if reached else math.inf
    return TimeToLoss(seconds, seconds)


def _factor_to_cross(bits: float, target_bits: float) -> float:
    """Guess by what factor a run's budget must change to end just beyond the target."""
    factor = (target_bits / bits) ** (1 / USUAL_SLOPE)
    factor *= OVERSHOOT if bits > target_bits else 1 / OVERSHOOT
    largest_factor = 0.95 * WIDEST_BRACKET  # which leaves room for rounding to whole seconds
    return min(max(factor, 1 / largest_factor), largest_factor)


def _interpolate(missed: Figures, reached: Figures, target_bits: float) -> float:
    """Return the seconds at the target, with the loss linear in the logarithm of the time."""
    fall_to_target = missed["bits_per_byte"] - target_bits
    whole_fall = missed["bits_per_byte"] - reached["bits_per_byte"]
    time_ratio = reached["seconds"] / missed["seconds"]
    return missed["seconds"] * time_ratio ** (fall_to_target / whole_fall)


def race(runs: BudgetRuns, run_rival: Callable[[int], Figures], rival_seconds: float) -> Row:
    """Run the rival with each round's seed, and then find our time to its loss. Return a row."""
    options = runs.options
    rival_rounds: Rounds = []
    first_budget_seconds = options.first_budget or rival_seconds / 2

    def measure_rival(seed: int) -> Figures:
        rival_rounds.append(run_rival(seed))
        return rival_rounds[-1]

    def measure_our_time(seed: int) -> Figures:
        """Search for this round's time, from where the last round's search ended."""
        nonlocal first_budget_seconds
        time = time_to_loss(
            lambda budget_seconds: runs.run_aloud(budget_seconds, seed),
            target_bits=rival_rounds[-1]["bits_per_byte"],
            first_budget_seconds=first_budget_seconds,
            longest_budget_seconds=LONGEST_BUDGET_SHARE * rival_seconds,
            most_runs=options.tries,
        )
        if options.tries > 1:  # a single try is always at the budget that was given
            first_budget_seconds = time.seconds
        return time._asdict()

    contenders = {"the rival": measure_rival, "our time to its loss": measure_our_time}
    _, our_times = in_turn(contenders, options.rounds).values()
    return {
        "Its bits per byte": column(rival_rounds, "bits_per_byte", 3),
        "Our seconds": column(our_times, "seconds", 1),
        "Times sooner": spread(rival_seconds / time["seconds"] for time in our_times),
        "Our quickest run that reached it": column(our_times, "quickest_run_seconds", 1),
    } | plan_cells(runs.our_runs)
