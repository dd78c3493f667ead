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
_FEWEST_SIZES = 3  # the curve has three parameters
_LEAST_FLOPS_RATIO = 3  # of the largest size to the smallest
_LEAST_NOISE = 0.005  # of the score: no curve is trusted to lie closer to the runs than this
_FLOORS_TRIED = 200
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
            "repeats itself, as code does, comes out near the lower end."
        )


def fit_scaling(ranked_groups: list[Group], target_flops: float | None) -> Scaling | None:
    """Fit a curve through the best group of each size, or return None if the sizes are too few.

    Without `target_flops`, it predicts a run of ten times the largest group's FLOPs.
    """
    frontier = _frontier(ranked_groups)
    if len(frontier) < _FEWEST_SIZES:
        return None
    if frontier[-1].flops < _LEAST_FLOPS_RATIO * frontier[0].flops:
        return None
    flops = np.array([group.flops for group in frontier], float)
    scores = np.array([group.mean for group in frontier], float)
    standard_errors = [(group.std or 0) / math.sqrt(len(group.scores)) for group in frontier]
    # How far each mean may be off. With one seed there is no standard error, so a minimum holds.
    noise = np.maximum(standard_errors, _LEAST_NOISE * scores)
    return scaling_curve(flops, scores, noise, target_flops or 10 * flops[-1])


def _frontier(ranked_groups: list[Group]) -> list[Group]:
    """Return the best group of each size, by rising FLOPs, if it beats every smaller one.

    The curve is fitted to these groups alone, since it describes the best score for the FLOPs.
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
    """Fit the curve to measured points, and predict the score at `target_flops`.

    `flops`, `scores` and `noise` have the shape (points,). A few points hardly tell where the floor
    is, so a curve is fitted for each of many floors, and each counts by how well it fits.
    """
    # For a given floor, log(score - floor) is a straight line in log(FLOPs).
    floors = np.linspace(0, 0.98 * scores.min(), _FLOORS_TRIED)
    lines = np.array([_fit_line(flops, scores, noise, floor) for floor in floors])
    slopes, intercepts = lines.T  # each (floors,)

    # Weigh each floor by how far its curve misses the points, in units of their noise.
    log_heights = intercepts[:, None] + slopes[:, None] * np.log(flops)  # (floors, points)
    fitted_scores = floors[:, None] + np.exp(log_heights)
    weights, variance_factor = _weigh_curves((fitted_scores - scores) / noise, exponents=-slopes)

    # The curve that is reported is that of the median floor.
    median_index = int(np.searchsorted(np.cumsum(weights), weights.sum() / 2))
    floor = float(floors[median_index])
    exponent = -float(slopes[median_index])
    scale = math.exp(intercepts[median_index])
    predicted = floor + scale * target_flops**-exponent

    # The interval holds 90% of the predictions of curves with a random floor and random noise.
    rng = np.random.default_rng(0)
    predictions = []
    for random_floor in rng.choice(floors, _RANDOM_CURVES, p=weights / weights.sum()):
        jitter = rng.normal(0, math.sqrt(variance_factor) * noise / (scores - random_floor))
        line = _fit_line(flops, scores, noise, random_floor, jitter)
        predictions.append(random_floor + math.exp(np.polyval(line, math.log(target_flops))))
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
    """Return each curve's likelihood, and the factor by which the noise's variance seems too low.

    `misses` is (curves, points), in units of each point's noise. `exponents` is (curves,).
    """
    chi_squared = (misses**2).sum(axis=1)

    # If even the best curve fits badly, the noise is larger than it seemed.
    degrees_of_freedom = max(1, misses.shape[1] - _FEWEST_SIZES)
    variance_factor = max(1, chi_squared.min() / degrees_of_freedom)

    # An unusual exponent counts against a curve too.
    exponent_penalty = ((exponents - _USUAL_EXPONENT) / _USUAL_EXPONENT_STD) ** 2
    chi_squared = chi_squared / variance_factor + exponent_penalty
    return np.exp((chi_squared.min() - chi_squared) / 2), variance_factor


def _fit_line(
    flops: np.ndarray,
    scores: np.ndarray,
    noise: np.ndarray,
    floor: float,
    jitter: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Return the slope and the intercept of log(score - floor) + jitter against log(FLOPs).

    `jitter` is random noise for each point, with which `scaling_curve` finds its interval.
    """
    heights = scores - floor
    # A point's weight is one over the noise of its logarithm, which is noise / height.
    return np.polyfit(np.log(flops), np.log(heights) + jitter, deg=1, w=heights / noise)
