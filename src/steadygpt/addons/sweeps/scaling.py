"""A scaling curve through a sweep's sizes, which predicts the score of a larger run.

A *group* is the runs that differ only in their seed, and its *size* is its values of
`_SIZE_SETTINGS`. The curve's *floor* is the score that endless compute would reach.
"""

import math
from dataclasses import dataclass

import numpy as np

from steadygpt.addons.sweeps.groups import Group

_SIZE_SETTINGS = (
    "budget",
    "model.emb_dim",
    "model.n_layers",
    "trainer.max_steps",
    "trainer.max_epochs",
)
_CURVE_PARAMETERS = 3  # the floor, the scale and the exponent
_FEWEST_SIZES = _CURVE_PARAMETERS
_LEAST_FLOPS_RATIO = 3  # of the largest size to the smallest
_LEAST_NOISE = 0.005  # of the score: no curve is trusted to lie closer to the runs than this
_FLOORS_TRIED = 200
_HIGHEST_FLOOR_SHARE = 0.98  # of the best score. Below 1, so that log(score - floor) is finite
_RANDOM_CURVES = 1000

# Published fits have about this exponent: those of arXiv 2404.10102 give 0.18. A few small runs
# alone often suggest a far steeper curve, whose floor then lies too high.
_USUAL_EXPONENT = 0.18
_USUAL_EXPONENT_STD = 0.06

# No curve through small runs shows what a larger one newly learns, like copying from its context.
# For each tenfold in FLOPs, the interval's ends move by these factors, which cover our misses.
LOW_END_PER_DECADE = 0.85
HIGH_END_PER_DECADE = 1.02


@dataclass
class Scaling:
    """The curve score = floor + scale x FLOPs^-exponent, and what it predicts for one run."""

    floor: float
    scale: float
    exponent: float
    flops: float  # of the run that is predicted
    predicted: float
    low: float  # the ends of the prediction's interval
    high: float
    points: list[tuple[float, float]]  # the FLOPs and the score of the best group of each size

    def __str__(self) -> str:
        """Give the curve and its prediction in words."""
        return (
            f"The score follows {self.floor:.3g} + {self.scale:.3g} x FLOPs^-{self.exponent:.3g}. "
            f"For a run of {self.flops:.2g} FLOPs that predicts {self.predicted:.3f} "
            f"({self.low:.3f} to {self.high:.3f}), if the text does not run out. Text that "
            "repeats itself, as code does, tends to come out lower."
        )


def fit_scaling(ranked_groups: list[Group], target_flops: float | None) -> Scaling | None:
    """Fit score against training FLOPs, or return None if the points are too few or too close.

    A group is one combination of settings over all seeds, and gives at most one point. The curve
    predicts the score at `target_flops`, by default ten times the largest point's FLOPs.
    """
    # The groups that score better than every cheaper group, in order of rising FLOPs.
    frontier = _frontier(ranked_groups)
    if len(frontier) < _FEWEST_SIZES:
        return None
    smallest = frontier[0]
    largest = frontier[-1]
    if largest.flops < _LEAST_FLOPS_RATIO * smallest.flops:  # too narrow a range to extrapolate
        return None
    flops = np.array([group.flops for group in frontier], float)
    scores = np.array([group.mean for group in frontier], float)
    standard_errors = [(group.std or 0) / math.sqrt(len(group.scores)) for group in frontier]
    # How far each mean may be off. With one seed there is no standard error, so a minimum holds.
    noise = np.maximum(standard_errors, _LEAST_NOISE * scores)
    return scaling_curve(flops, scores, noise, target_flops or 10 * flops[-1])


def _frontier(ranked_groups: list[Group]) -> list[Group]:
    """Return the groups that the curve is fitted to, in order of rising FLOPs.

    The curve describes the best (lowest) score that some FLOPs can buy. So take the best group of
    each size (budget, width, depth and run length), if it beats all cheaper ones.
    """
    best_by_size: dict[tuple[str, ...], Group] = {}
    for group in ranked_groups:
        if group.scores and group.flops:
            size = tuple(value for key, value in group.settings.items() if key in _SIZE_SETTINGS)
            best_by_size.setdefault(size, group)  # the first is the best, since they are ranked

    frontier: list[Group] = []
    for group in sorted(best_by_size.values(), key=lambda group: group.flops):
        if not frontier or (group.mean or 0) < (frontier[-1].mean or 0):
            frontier.append(group)
    return frontier


def scaling_curve(
    flops: np.ndarray, scores: np.ndarray, noise: np.ndarray, target_flops: float
) -> Scaling:
    """Fit score = floor + scale x FLOPs^-exponent, and predict the score at `target_flops`.

    `flops`, `scores` and `noise`, each score's standard error, have the shape (points,). A few
    points hardly determine the floor, so many floors are tried, and weighted by how well they fit.
    """
    # For a given floor, the log of the height (score - floor) is a straight line in log(FLOPs).
    floors = np.linspace(0, _HIGHEST_FLOOR_SHARE * scores.min(), _FLOORS_TRIED)
    lines = np.array([_fit_line(flops, scores, noise, floor) for floor in floors])
    slopes, intercepts = lines.T  # each (floors,)

    # Weigh each floor by how far its curve misses the points, in units of their noise.
    log_heights = intercepts[:, None] + slopes[:, None] * np.log(flops)  # (floors, points)
    fitted_scores = floors[:, None] + np.exp(log_heights)
    misses = (fitted_scores - scores) / noise
    weights, variance_factor = _weigh_curves(misses, exponents=-slopes)

    # Report the curve of the weighted median floor, where the weights add up to half their total.
    median_index = int(np.searchsorted(np.cumsum(weights), weights.sum() / 2))
    floor = float(floors[median_index])
    exponent = -float(slopes[median_index])
    scale = math.exp(intercepts[median_index])
    predicted = floor + scale * target_flops**-exponent

    # For the interval, refit many times: draw a floor by its weight, add random noise to the
    # points, and predict. The interval holds the middle 90% of those predictions.
    rng = np.random.default_rng(0)
    predictions = []
    for random_floor in rng.choice(floors, _RANDOM_CURVES, p=weights / weights.sum()):
        score_std = math.sqrt(variance_factor) * noise  # inflated if even the best curve fits badly
        log_height_std = score_std / (scores - random_floor)  # since d log(h) = dh / h
        jitter = rng.normal(0, log_height_std)
        line = _fit_line(flops, scores, noise, random_floor, jitter)
        log_height_at_target = np.polyval(line, math.log(target_flops))
        predictions.append(random_floor + math.exp(log_height_at_target))
    low, high = np.quantile(predictions, [0.05, 0.95]).tolist()

    # Widen the interval for each tenfold by which the target exceeds the largest measured run.
    decades_beyond = max(0.0, math.log10(target_flops / flops.max()))
    return Scaling(
        floor=floor,
        scale=scale,
        exponent=exponent,
        flops=float(target_flops),
        predicted=float(predicted),
        low=low * LOW_END_PER_DECADE**decades_beyond,
        high=high * HIGH_END_PER_DECADE**decades_beyond,
        points=list(zip(flops.tolist(), scores.tolist(), strict=True)),
    )


def _weigh_curves(misses: np.ndarray, exponents: np.ndarray) -> tuple[np.ndarray, float]:
    """Weigh candidate curves by how well they fit the points, and how usual their exponents are.

    `misses` is (curves, points): each fitted score minus the measured one, over that point's noise.
    `exponents` is (curves,). Return the weights, of which the best is 1, and a factor of at least 1
    by which to multiply the noise's variance.
    """
    chi_squared = (misses**2).sum(axis=1)

    # A good fit has a chi-squared of about its degrees of freedom: the points minus the curve's
    # parameters. If even the best curve has more, the noise was underestimated by that ratio.
    point_count = misses.shape[1]
    degrees_of_freedom = max(1, point_count - _CURVE_PARAMETERS)
    variance_factor = max(1, chi_squared.min() / degrees_of_freedom)

    # A Gaussian prior on the exponent adds its squared z-score to each curve's cost.
    exponent_penalty = ((exponents - _USUAL_EXPONENT) / _USUAL_EXPONENT_STD) ** 2
    costs = chi_squared / variance_factor + exponent_penalty
    weights = np.exp((costs.min() - costs) / 2)  # exp(-cost / 2), relative to the best curve
    return weights, variance_factor


def _fit_line(
    flops: np.ndarray,
    scores: np.ndarray,
    noise: np.ndarray,
    floor: float,
    jitter: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Fit the scaling curve for one given `floor`, and return its slope and its intercept.

    In logarithms the curve is a line: log(score - floor) = intercept + slope x log(FLOPs).
    `jitter` is added to the left side. Refits with random jitter give the prediction's interval.
    """
    heights = scores - floor
    # `polyfit` wants each weight as 1 / std, and the std of log(height) is noise / height.
    weights = heights / noise
    return np.polyfit(np.log(flops), np.log(heights) + jitter, deg=1, w=weights)
