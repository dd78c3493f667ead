"""A sweep's groups of trials: their means and spreads, and whether two differ beyond the noise.

A *trial* is one run of the sweep. The *noise* is how much a score varies with the seed alone.
"""

import math
from dataclasses import dataclass
from statistics import mean, stdev, variance

import numpy as np

from steadygpt.addons.reports.history import History, has_diverged
from steadygpt.addons.sweeps.varying import Combination, label_of
from steadygpt.support.display import counted

# Student's t at 97.5%, on both sides, for 1 to 6 degrees of freedom.
_CRITICAL_T = (25.45, 6.21, 4.18, 3.50, 3.16, 2.97)
_CRITICAL_Z = 2.24  # the same for the normal distribution, which t tends to
_T_EXCESS = 4.2  # such that z + excess / degrees of freedom continues the table


@dataclass
class Group:
    """The trials that differ only in their seed."""

    settings: Combination
    runs: list[History]
    score_key: str  # in `run.json`. A lower score is better

    @property
    def label(self) -> str:
        return label_of(self.settings)

    @property
    def scores(self) -> list[float]:
        """The score of each trial that has one and did not diverge."""
        sound_runs = [run for run in self.runs if not has_diverged(run.record)]
        scores = [run.record.get(self.score_key) for run in sound_runs]
        return [score for score in scores if score is not None]

    @property
    def diverged_count(self) -> int:
        return sum(has_diverged(run.record) for run in self.runs)

    @property
    def mean(self) -> float | None:
        return mean(self.scores) if self.scores else None

    @property
    def std(self) -> float | None:
        return stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def flops(self) -> float:
        """The mean FLOPs that a trial spent on training, or 0 if they were not counted."""
        return mean(_training_flops(run) for run in self.runs)


def _training_flops(run: History) -> float:
    """Return the FLOPs of all of a run's steps, or 0 if its network's were not counted."""
    flops_per_token = run.record.get("flops_per_token") or 0
    return flops_per_token * run.record["tokens_per_step"] * run.record["step"]


def ranked(groups: list[Group]) -> list[Group]:
    """Sort groups from best to worst. One that diverged for any seed comes after all others."""
    return sorted(groups, key=lambda group: (group.diverged_count, group.mean or math.inf))


def is_within_noise(first: Group, second: Group) -> bool | None:
    """Tell whether chance may explain the gap between two groups' mean scores.

    None means that a group has fewer than two scores, so its noise is unknown.

    The gap is real if either of two t-tests finds it so. Each is made at 97.5%, for 95% together.
    The paired test is the sharper one if a seed that is lucky in one group is lucky in the other.
    Otherwise Welch's test is, since it has twice the degrees of freedom.
    """
    if first.std is None or second.std is None or first.mean is None or second.mean is None:
        return None

    # Welch's test. The variance of a mean is its squared standard error.
    first_count = len(first.scores)
    second_count = len(second.scores)
    first_mean_variance = first.std**2 / first_count
    second_mean_variance = second.std**2 / second_count
    gap_variance = first_mean_variance + second_mean_variance
    if not gap_variance:  # the seeds made no difference, so any gap is real
        return first.mean == second.mean
    # The Welch-Satterthwaite equation gives the degrees of freedom.
    first_term = first_mean_variance**2 / (first_count - 1)
    second_term = second_mean_variance**2 / (second_count - 1)
    degrees_of_freedom = gap_variance**2 / (first_term + second_term)
    margin = _noise_margin(gap_variance, degrees_of_freedom)

    # The paired test, which needs a score for every seed in both groups. Both lists of scores are
    # then in the same order of seeds.
    if first_count == len(first.runs) == second_count == len(second.runs):
        gaps = [a - b for a, b in zip(first.scores, second.scores, strict=True)]
        mean_gap_variance = variance(gaps) / len(gaps)
        paired_margin = _noise_margin(mean_gap_variance, degrees_of_freedom=len(gaps) - 1)
        margin = min(margin, paired_margin)  # a gap is real if either test finds it so
    return abs(first.mean - second.mean) <= margin


def _noise_margin(squared_error: float, degrees_of_freedom: float) -> float:
    """Return the largest gap that a t-test puts down to chance: critical t x standard error."""
    if degrees_of_freedom > len(_CRITICAL_T):
        # Beyond the table, approximate t by the normal distribution's value and a fading excess.
        critical_t = _CRITICAL_Z + _T_EXCESS / degrees_of_freedom
    else:
        tabulated_degrees = range(1, len(_CRITICAL_T) + 1)
        critical_t = float(np.interp(degrees_of_freedom, tabulated_degrees, _CRITICAL_T))
    standard_error = math.sqrt(squared_error)
    return critical_t * standard_error


def verdict(ranked_groups: list[Group]) -> str:
    """Say which group is the best, and whether its lead is beyond the noise."""
    best, *others = ranked_groups
    if best.mean is None:
        return "No trial has a score."
    if not others:
        return f"Over {counted(len(best.scores), 'seed')}, the mean is {best.mean:.4f}."
    if best.std is None:  # it has only one score
        return f"The best is {best.label}. With one seed the noise is unknown, so add --seeds 3."
    close_labels = [group.label for group in others if is_within_noise(best, group)]
    if close_labels:
        return (
            f"The best is {best.label}, but its lead over {', and over '.join(close_labels)} is "
            "within the noise. More seeds may tell them apart."
        )
    return f"The best is {best.label}, and its lead over every other group is beyond the noise."
