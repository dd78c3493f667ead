"""A sweep's table, its plots, and its page."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from steadygpt.addons.reports import learning, report
from steadygpt.addons.reports.charts import Chart, color_of, cropped_range, line_of
from steadygpt.addons.reports.pictures import legend_beside, plot_charts, png
from steadygpt.addons.sweeps.experiments import UNUSED, Group, Scaling, is_within_noise

SCORES = {"best_val_bits_per_byte": "bits per byte", "best_val_loss": "validation loss"}


def _cell(score: float | None) -> str:
    return "" if score is None else f"{score:.4f}"


def ranking(groups: list[Group], best: Group | None) -> tuple[list[str], list[list[str]]]:
    noise, rows = {True: " within the noise", False: " beyond the noise", None: ""}, []
    for group in groups:
        behind, seeds = "", str(len(group.scores))
        if best and group is not best and group.mean and best.mean:
            behind = f"{group.mean - best.mean:+.4f}{noise[is_within_noise(best, group)]}"
        if group.diverged:
            seeds += f", and {group.diverged} diverged"
        rows.append([*group.settings.values(), _cell(group.mean), _cell(group.std), seeds, behind])
    score = f"Mean {SCORES[groups[0].key]}"
    return [*groups[0].settings, score, "Std", "Seeds", "Behind the best" if best else ""], rows


def _score_by_setting(axes: Axes, groups: list[Group], key: str, values: list[str]) -> None:
    """A line for each choice of the other settings, a bar of one deviation, and a dot a seed."""
    places = dict(zip(values, np.arange(len(values), dtype=float), strict=True))
    line_style = "none"  # names have no order
    axes.margins(x=0.15)
    with suppress(ValueError):
        places, line_style = {value: float(value) for value in values}, "solid"
        if min(places.values()) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
    lines: dict[str, list[Group]] = {}
    for group in sorted(groups, key=lambda group: places[group.settings[key]]):
        others = {k: v for k, v in group.settings.items() if k != key}
        lines.setdefault(Group(others, [], "").label, []).append(group)
    for number, (label, line) in enumerate(lines.items()):
        color, scored = color_of(number, len(lines)), [g for g in line if g.scores]
        x, y = [places[g.settings[key]] for g in scored], [g.mean or 0 for g in scored]
        bars = [g.std or 0 for g in scored]
        axes.errorbar(x, y, bars, color=color, ls=line_style, marker="_", capsize=3, label=label)
        for place, group in zip(x, scored, strict=True):
            axes.plot([place] * len(group.scores), group.scores, ".", color=color, alpha=0.5)
        for group in (group for group in line if group.diverged):
            top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(places[group.settings[key]], 1, "x", color=color, **top)  # type: ignore[arg-type]
            axes.set_title("x: diverged", loc="left")
    axes.set_xticks(list(places.values()), [fill(value, 64 // len(places) + 8) for value in places])
    axes.set(xlabel=key, ylabel=f"{SCORES[groups[0].key]}, mean ± std")
    legend_beside(axes)


def _scores(figure: Figure, groups: list[Group], varied: dict[str, list[str]]) -> None:
    panels = figure.subplots(len(varied), squeeze=False)[:, 0]
    for axes, (key, values) in zip(panels, varied.items(), strict=True):
        _score_by_setting(
            axes, [group for group in groups if group.settings[key] != UNUSED], key, values
        )


def _curves(groups: list[Group]) -> Chart:
    """A line for each trial, in its group's colour."""
    runs = [run for group in groups for run in group.runs]
    is_validated = any(len(run.logged.curves.get("val_loss", ())) > 2 for run in runs)
    chart = Chart("step", "val_loss" if is_validated else "train_loss")
    for number, group in enumerate(groups):
        color = color_of(number, len(groups))
        chart.lines += [line_of(run, chart.y_title, group.label, color) for run in group.runs]
    chart.y_range = cropped_range([line.y for line in chart.lines])
    return chart


def _scaling(figure: Figure, scaling: Scaling, score: str) -> None:
    axes, (x, y) = figure.subplots(), zip(*scaling.points, strict=True)
    flops = np.geomspace(min(*x, scaling.flops), max(*x, scaling.flops))
    axes.plot(flops, scaling.floor + scaling.scale * flops**-scaling.exponent, "--", label="fitted")
    axes.plot(x, y, "o", label="measured")
    middle, half = (scaling.high + scaling.low) / 2, (scaling.high - scaling.low) / 2
    axes.errorbar(scaling.flops, middle, half, capsize=4, label="predicted interval")
    axes.set(xscale="log", xlabel="FLOPs", ylabel=score)
    legend_beside(axes)


def draw(
    groups: list[Group], varied: dict[str, list[str]], scaling: Scaling | None
) -> dict[str, bytes]:
    pictures = {}
    if varied:
        plot = partial(_scores, groups=groups, varied=varied)
        pictures["scores"] = png(plot, 9, 2.8 * len(varied))
    if scaling:
        plot = partial(_scaling, scaling=scaling, score=SCORES[groups[0].key])
        pictures["scaling"] = png(plot, 9)
    return pictures | {"loss": png(partial(plot_charts, charts=[_curves(groups)]), 9, 3.6)}


def page(
    groups: list[Group],
    best: Group | None,
    verdict: str,
    scaling: Scaling | None,
    pictures: dict[str, bytes],
) -> str:
    trials = []
    for group in groups:
        for run in group.runs:
            faults = ", ".join(fault.kind.replace("_", " ") for fault in learning.faults(run))
            score = _cell(run.record.get(group.key))
            trials.append([group.label, str(run.record["seed"]), score, faults, run.name])
    return report.render(
        Path(__file__).with_name("sweep.html"),
        pictures,
        verdict=verdict,
        ranking=ranking(groups, best),
        scaling=scaling,
        trials=(["Group", "Seed", "Score", "Findings", "Run"], trials),
    )
