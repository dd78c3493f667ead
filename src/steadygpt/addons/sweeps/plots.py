"""A sweep's plots: the score against each setting, the scaling curve, and the loss curves.

A *trial* is one run of the sweep. A *group* is the trials that differ only in their seed.
`shown_values` has the values of each varied setting, as they are shown.
"""

from functools import partial
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from steadygpt.addons.reports.charts import Chart, color_of, cropped_range, line_of
from steadygpt.addons.reports.pictures import charts_png, legend_beside, png
from steadygpt.addons.sweeps.groups import Group
from steadygpt.addons.sweeps.scaling import Scaling
from steadygpt.addons.sweeps.varying import UNUSED, label_of

SCORE_NAMES = {"best_val_bits_per_byte": "bits per byte", "best_val_loss": "validation loss"}
_WIDTH_INCHES = 9
_PANEL_HEIGHT_INCHES = 2.8


def draw(
    groups: list[Group], shown_values: dict[str, list[str]], scaling: Scaling | None
) -> dict[str, bytes]:
    """Draw the plots that this sweep has, and return each as a PNG file, by its name."""
    pictures = {}
    if shown_values:
        plot = partial(_plot_scores, groups=groups, shown_values=shown_values)
        pictures["scores"] = png(plot, _WIDTH_INCHES, _PANEL_HEIGHT_INCHES * len(shown_values))
    if scaling:
        plot = partial(_plot_scaling, scaling=scaling, score_name=SCORE_NAMES[groups[0].score_key])
        pictures["scaling"] = png(plot, _WIDTH_INCHES)
    pictures["loss"] = charts_png([_loss_chart(groups)], _WIDTH_INCHES)
    return pictures


def _plot_scores(figure: Figure, groups: list[Group], shown_values: dict[str, list[str]]) -> None:
    """Plot the score against each varied setting, in one panel below another."""
    panels = figure.subplots(len(shown_values), squeeze=False)[:, 0]
    for axes, (key, values) in zip(panels, shown_values.items(), strict=True):
        # Skip the runs to which the setting does not apply, like adamw's for SGD's momentum.
        groups_with_key = [group for group in groups if group.settings[key] != UNUSED]
        _plot_score_by_setting(axes, groups_with_key, key, values)


def _plot_score_by_setting(axes: Axes, groups: list[Group], key: str, values: list[str]) -> None:
    """Plot the score against one setting, with a line for each combination of the others.

    `key` is the setting, like "model.peak_lr", and `values` are its values as text.
    """
    # If all values are numbers, each is its own x, and lines join the points. If `float` fails,
    # the values are names: those stand evenly spaced, and are not joined since they have no order.
    axes.margins(x=0.15)
    try:
        x_by_value = {value: float(value) for value in values}
    except ValueError:
        x_by_value = {value: float(index) for index, value in enumerate(values)}
        line_style = "none"
    else:
        line_style = "solid"
        if min(x_by_value.values()) > 0:  # a logarithmic axis cannot show 0 or less
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())

    # Groups that agree in all other settings lie on one line, from left to right.
    points_by_label: dict[str, list[tuple[float, Group]]] = {}
    for group in sorted(groups, key=lambda group: x_by_value[group.settings[key]]):
        other_settings = {name: value for name, value in group.settings.items() if name != key}
        x = x_by_value[group.settings[key]]
        points_by_label.setdefault(label_of(other_settings), []).append((x, group))
    for index, (label, points) in enumerate(points_by_label.items()):
        _plot_line(axes, points, label, color_of(index, len(points_by_label)), line_style)

    tick_characters = 64 // len(x_by_value) + 8  # the more ticks, the narrower each one's label
    tick_labels = [fill(value, tick_characters) for value in x_by_value]
    axes.set_xticks(list(x_by_value.values()), tick_labels)
    axes.set(xlabel=key, ylabel=f"{SCORE_NAMES[groups[0].score_key]}, mean ± std")
    legend_beside(axes)


def _plot_line(
    axes: Axes, points: list[tuple[float, Group]], label: str, color: str, line_style: str
) -> None:
    """Plot each (x, group): its mean score, an error bar of one std, and a dot for each seed."""
    scored = [(x, group) for x, group in points if group.scores]
    axes.errorbar(
        x=[x for x, _ in scored],
        y=[group.mean or 0 for _, group in scored],
        yerr=[group.std or 0 for _, group in scored],
        color=color,
        linestyle=line_style,
        marker="_",
        capsize=3,
        label=label,
    )
    for x, group in scored:
        axes.plot([x] * len(group.scores), group.scores, ".", color=color, alpha=0.5)

    # A diverged trial has no score, so mark it by a cross on the plot's top edge. Under the x
    # axis's transform, y runs from 0 at the bottom to 1 at the top.
    for x, group in points:
        if group.diverged_count:
            axes.plot(x, 1, "x", color=color, transform=axes.get_xaxis_transform(), clip_on=False)
            axes.set_title("x: diverged", loc="left")


def _plot_scaling(figure: Figure, scaling: Scaling, score_name: str) -> None:
    """Plot score against FLOPs: the fitted power law, the runs, and the predicted interval."""
    axes = figure.subplots()
    measured_flops, measured_scores = zip(*scaling.points, strict=True)
    all_flops = [*measured_flops, scaling.flops]  # the curve extends to the predicted run
    curve_flops = np.geomspace(min(all_flops), max(all_flops))
    curve_scores = scaling.floor + scaling.scale * curve_flops ** (-scaling.exponent)
    axes.plot(curve_flops, curve_scores, "--", label="fitted")
    axes.plot(measured_flops, measured_scores, "o", label="measured")

    middle = (scaling.high + scaling.low) / 2
    half_height = (scaling.high - scaling.low) / 2
    axes.errorbar(scaling.flops, middle, half_height, capsize=4, label="predicted interval")
    axes.set(xscale="log", xlabel="FLOPs", ylabel=score_name)
    legend_beside(axes)


def _loss_chart(groups: list[Group]) -> Chart:
    """Chart each trial's loss in its group's colour.

    The chart shows the validation loss if any trial has validated often enough to give a curve,
    which is three times. Otherwise it shows the training loss.
    """
    tag = "train_loss"
    for group in groups:
        if any(len(run.logged.curves.get("val_loss", ())) > 2 for run in group.runs):
            tag = "val_loss"

    chart = Chart(x_title="step", y_title=tag)
    for index, group in enumerate(groups):
        color = color_of(index, len(groups))
        chart.lines += [line_of(run, tag, group.label, color) for run in group.runs]
    # Keep a trial that has blown up from flattening the other curves.
    chart.y_range = cropped_range([line.y for line in chart.lines])
    return chart
