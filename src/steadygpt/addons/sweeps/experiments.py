"""A sweep's results: each group's mean and spread, the noise, and a scaling curve."""

import math
from dataclasses import dataclass
from statistics import mean, stdev, variance

import numpy as np

from steadygpt.addons.reports.history import History, has_diverged
from steadygpt.support.display import counted

# Student's t at 97.5%, on both sides, for 1 to 6 degrees of freedom.
_T = (25.45, 6.21, 4.18, 3.50, 3.16, 2.97)
UNUSED = "n/a"  # the value of a class's argument, in a group that has no such class
SIZES = ("budget", "model.emb_dim", "model.n_layers", "trainer.max_steps", "trainer.max_epochs")
LEAST_NOISE = 0.005  # of the loss: no curve is trusted to lie closer to the runs than this
# Published fits have about this exponent: those of arXiv 2404.10102 give 0.18. A few small runs
# alone often suggest a far steeper curve, whose floor then lies too high.
USUAL_EXPONENT, EXPONENT_SPREAD = 0.18, 0.06
# No curve through small runs shows what a larger one newly learns, like copying from its context.
# For each tenfold in FLOPs, the interval's ends move by these factors, which cover our misses.
NEW_GAIN, NEW_LOSS = 0.85, 1.02


@dataclass
class Group:
    """The trials that differ only in their seed."""

    settings: dict[str, str]
    runs: list[History]
    key: str  # of the score in `run.json`

    @property
    def label(self) -> str:
        used = ((key, value) for key, value in self.settings.items() if value != UNUSED)
        return ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in used)

    @property
    def scores(self) -> list[float]:
        scores = (run.record.get(self.key) for run in self.runs if not has_diverged(run.record))
        return [score for score in scores if score is not None]

    @property
    def diverged(self) -> int:
        return sum(has_diverged(run.record) for run in self.runs)

    @property
    def mean(self) -> float | None:
        return mean(self.scores) if self.scores else None

    @property
    def std(self) -> float | None:
        return stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def flops(self) -> float:
        records = [run.record for run in self.runs]
        return mean(
            (r.get("flops_per_token") or 0) * r["tokens_per_step"] * r["step"] for r in records
        )


def ranked(groups: list[Group]) -> list[Group]:
    """One that diverged for any seed comes after all that never did."""
    return sorted(groups, key=lambda group: (group.diverged, group.mean or math.inf))


def is_within_noise(a: Group, b: Group) -> bool | None:
    """At 95%, shared between two tests. None where there are too few seeds to tell.

    Groups have the same seeds. Where a seed's luck carries over, the paired test sees a gap that
    Welch's misses, and where it does not, Welch's has twice the degrees of freedom.
    """
    if a.std is None or b.std is None or a.mean is None or b.mean is None:
        return None
    shares = [(group.std or 0) ** 2 / len(group.scores) for group in (a, b)]
    if not sum(shares):
        return a.mean == b.mean
    parts = (share**2 / (len(g.scores) - 1) for share, g in zip(shares, (a, b), strict=True))
    margin = _margin(sum(shares), sum(shares) ** 2 / sum(parts))
    if len(a.scores) == len(a.runs) == len(b.scores) == len(b.runs):
        gaps = [x - y for x, y in zip(a.scores, b.scores, strict=True)]
        margin = min(margin, _margin(variance(gaps) / len(gaps), len(gaps) - 1))
    return abs(a.mean - b.mean) <= margin


def _margin(squared_error: float, freedom: float) -> float:
    if freedom > len(_T):
        return (2.24 + 4.2 / freedom) * math.sqrt(squared_error)
    return float(np.interp(freedom, range(1, len(_T) + 1), _T)) * math.sqrt(squared_error)


def verdict(groups: list[Group]) -> str:
    """`groups` are ranked."""
    best, *others = groups
    if best.mean is None:
        return "No trial has a score."
    if not others:
        return f"Over {counted(len(best.scores), 'seed')}, the mean is {best.mean:.4f}."
    if best.std is None:
        return f"The best is {best.label}. With one seed the noise is unknown, so add --seeds 3."
    if close := [group.label for group in others if is_within_noise(best, group)]:
        return (
            f"The best is {best.label}, but its lead over {', and over '.join(close)} is within "
            "the noise. More seeds may tell them apart."
        )
    return f"The best is {best.label}, and its lead over every other group is beyond the noise."


@dataclass
class Scaling:
    """score = floor + scale x FLOPs^-exponent, through the best group of each size."""

    floor: float
    scale: float
    exponent: float
    flops: float  # of the run that is predicted
    predicted: float
    low: float
    high: float
    points: list[tuple[float, float]]

    def __str__(self) -> str:
        return (
            f"The score follows {self.floor:.3g} + {self.scale:.3g} x FLOPs^-{self.exponent:.3g}. "
            f"For a run of {self.flops:.2g} FLOPs that predicts {self.predicted:.3f} "
            f"({self.low:.3f} to {self.high:.3f}), if the text does not run out. Text that "
            "repeats itself, as code does, comes out near the lower end."
        )


def fit_scaling(groups: list[Group], flops: float | None) -> Scaling | None:
    """None without three sizes that span a factor of three. `groups` are ranked."""
    by_size: dict[tuple[str, ...], Group] = {}
    for group in (group for group in groups if group.scores and group.flops):
        by_size.setdefault(tuple(v for k, v in group.settings.items() if k in SIZES), group)
    frontier: list[Group] = []
    for group in sorted(by_size.values(), key=lambda group: group.flops):
        if not frontier or (group.mean or 0) < (frontier[-1].mean or 0):
            frontier.append(group)
    if len(frontier) < 3 or frontier[-1].flops < 3 * frontier[0].flops:
        return None
    x, y = np.array([(group.flops, group.mean) for group in frontier], float).T
    errors = [(group.std or 0) / math.sqrt(len(group.scores)) for group in frontier]
    return scaling_curve(x, y, np.maximum(errors, LEAST_NOISE * y), flops or 10 * x[-1])


def scaling_curve(x: np.ndarray, y: np.ndarray, noise: np.ndarray, target: float) -> Scaling:
    """The floor is hardly known from a few runs, so every floor counts by how well it fits."""
    floors = np.linspace(0, 0.98 * y.min(), 200)
    lines = np.array([np.polyfit(np.log(x), np.log(y - f), 1, w=(y - f) / noise) for f in floors])
    curves = floors[:, None] + np.exp(lines[:, 1:] + lines[:, :1] * np.log(x))  # (floors, runs)
    chi_squared = (((curves - y) / noise) ** 2).sum(1)
    # If no curve fits, the noise is larger than it seemed.
    widening = max(1, chi_squared.min() / max(1, len(x) - 3))
    chi_squared = chi_squared / widening + ((-lines[:, 0] - USUAL_EXPONENT) / EXPONENT_SPREAD) ** 2
    weights = np.exp((chi_squared.min() - chi_squared) / 2)

    rng, predictions = np.random.default_rng(0), []
    for floor in rng.choice(floors, 1000, p=weights / weights.sum()):
        jitter = rng.normal(0, math.sqrt(widening) * noise / (y - floor))
        line = np.polyfit(np.log(x), np.log(y - floor) + jitter, 1, w=(y - floor) / noise)
        predictions.append(floor + math.exp(np.polyval(line, math.log(target))))
    middle = int(np.searchsorted(np.cumsum(weights), weights.sum() / 2))
    floor, exponent = float(floors[middle]), -float(lines[middle, 0])
    scale, (low, high) = math.exp(lines[middle, 1]), np.quantile(predictions, [0.05, 0.95]).tolist()
    decades = max(0.0, math.log10(target / x.max()))
    low, high = low * NEW_GAIN**decades, high * NEW_LOSS**decades
    predicted, points = floor + scale * target**-exponent, zip(x.tolist(), y.tolist(), strict=True)
    return Scaling(floor, scale, exponent, float(target), float(predicted), low, high, [*points])
