"""What a sweep has found, as a table and as a page.

A *trial* is one run of the sweep. A *group* is the trials that differ only in their seed. A gap is
*within the noise* if the luck of the seeds may explain it.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from steadygpt.addons.reports.learning import faults
from steadygpt.addons.reports.pages import render, write_page
from steadygpt.addons.reports.ranking import Table, ranking_caveat
from steadygpt.addons.sweeps.groups import Group, is_within_noise, ranked, verdict
from steadygpt.addons.sweeps.plots import SCORE_NAMES, draw
from steadygpt.addons.sweeps.scaling import Scaling, fit_scaling

_TEMPLATE = Path(__file__).with_name("sweep.html")

log = logging.getLogger(__name__)


@dataclass
class Results:
    """The groups of a sweep that has ended, and what they show."""

    groups: list[Group]  # the best first, if they can be ranked
    best: Group | None
    verdict: str
    scaling: Scaling | None


def results_of(groups: list[Group], target_flops: float | None) -> Results:
    """Rank the groups and fit a scaling curve, unless they were scored on different texts.

    `target_flops` is `--predict`: the size of the run whose score the curve is to predict.
    """
    all_runs = []
    for group in groups:
        all_runs += group.runs
    caveat = ranking_caveat(all_runs)  # empty if all were scored on the same text
    if caveat:
        results = Results(groups, best=None, verdict=caveat, scaling=None)
    else:
        groups = ranked(groups)
        results = Results(groups, groups[0], verdict(groups), fit_scaling(groups, target_flops))

    if target_flops and not results.scaling:
        log.warning(
            "No effect: --predict needs three budgets or sizes that span a factor of three, with "
            "scores on one text that improve."
        )
    return results


def write_report(results: Results, shown_values: dict[str, list[str]], folder: Path) -> Path:
    """Write the sweep's page and its plots into `folder`, and return the page's path.

    `shown_values` has the values of each varied setting, for the plots' axes.
    """
    pictures = draw(results.groups, shown_values, results.scaling)
    html = render(
        _TEMPLATE,
        pictures,
        verdict=results.verdict,
        ranking=ranking_table(results),
        scaling=results.scaling,
        trials=_trials_table(results.groups),
    )
    return write_page(folder, html, pictures)


def ranking_table(results: Results) -> Table:
    """Make a table with a row for each group: its settings, its score, and its gap to the best."""
    first_group = results.groups[0]
    headings = [
        *first_group.settings,
        f"Mean {SCORE_NAMES[first_group.score_key]}",
        "Std",
        "Seeds",
        "Behind the best" if results.best else "",
    ]
    rows = []
    for group in results.groups:
        seeds = str(len(group.scores))
        if group.diverged_count:
            seeds += f", and {group.diverged_count} diverged"
        mean = _score_cell(group.mean)
        std = _score_cell(group.std)
        rows.append([*group.settings.values(), mean, std, seeds, _gap_cell(group, results.best)])
    return Table(headings, rows)


def _gap_cell(group: Group, best: Group | None) -> str:
    """Say how far a group is behind the best, like "+0.0123 within the noise"."""
    if best is None or group is best:  # there is no best if the groups cannot be ranked
        return ""
    if not (group.mean and best.mean):  # a group whose trials all diverged has no mean
        return ""
    gap = f"{group.mean - best.mean:+.4f}"
    is_close = is_within_noise(best, group)
    if is_close is None:  # too few seeds to tell
        return gap
    return f"{gap} within the noise" if is_close else f"{gap} beyond the noise"


def _trials_table(groups: list[Group]) -> Table:
    """Make a table with a row for each trial: its score, and any faults in how it learned."""
    rows = []
    for group in groups:
        for run in group.runs:
            score = _score_cell(run.record.get(group.score_key))
            findings = ", ".join(fault.kind.replace("_", " ") for fault in faults(run))
            rows.append([group.label, str(run.record["seed"]), score, findings, run.name])
    return Table(["Group", "Seed", "Score", "Findings", "Run"], rows)


def _score_cell(score: float | None) -> str:
    return "" if score is None else f"{score:.4f}"
