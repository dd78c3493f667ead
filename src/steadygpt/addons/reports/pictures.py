"""Charts as PNG files, for notebooks and documents."""

import io
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullFormatter

from steadygpt.addons.reports.charts import Chart
from steadygpt.addons.reports.history import run_label

SOFTWARE = "steadygpt"  # in a PNG's metadata, by which a picture is known to be ours

# The groups of charts that become pictures.
_WIDTH_INCHES = {"loss": 9, "rate": 4.5, "grad_norm": 4.5, "time": 9, "layers": 9}
_CHART_HEIGHT_INCHES = 3.6

_LEGEND_ENTRIES_PER_COLUMN = 14
_MOST_LEGEND_ENTRIES_IN_MEDIUM_FONT = 8
_LEGEND_CHARACTERS_PER_INCH = 8
_LEGEND_SYMBOL_CHARACTERS = 4  # the room that an entry's coloured line takes

_MATPLOTLIB_SETTINGS: Any = {
    "text.parse_math": False,  # a folder's name may hold a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "font.size": 9,
}
_LINE_STYLES: dict[str, Any] = {
    "plain": {"linewidth": 1.2},
    "pale": {"linewidth": 1.2, "alpha": 0.25},
    "dots": {"linewidth": 1.2, "marker": "."},
    "dashed": {"linewidth": 1.2, "linestyle": ":"},
    "star": {"linestyle": "", "marker": "*", "markersize": 11, "markeredgecolor": "black"},
}


def draw(charts_by_group: dict[str, list[Chart]]) -> dict[str, bytes]:
    """Draw one PNG file for each group of charts, like "loss" or "time". Skip empty groups."""
    return {
        group: charts_png(charts_by_group[group], width_inches)
        for group, width_inches in _WIDTH_INCHES.items()
        if charts_by_group[group]
    }


def charts_png(charts: list[Chart], width_inches: float) -> bytes:
    """Draw charts side by side, and return them as one PNG file."""
    return png(partial(_plot_side_by_side, charts=charts), width_inches, _CHART_HEIGHT_INCHES)


def png(plot: Callable[[Figure], None], width_inches: float, height_inches: float = 3) -> bytes:
    """Let `plot` draw on a new figure in the reports' style, and return that as a PNG file.

    matplotlib's warnings are kept out of the command's output.
    """
    file = io.BytesIO()
    with matplotlib.rc_context(_MATPLOTLIB_SETTINGS), warnings.catch_warnings(action="ignore"):
        figure = Figure((width_inches, height_inches), layout="constrained")
        plot(figure)
        for axes in figure.axes:
            _label_log_axis_plainly(axes.xaxis)
            _label_log_axis_plainly(axes.yaxis)
        figure.savefig(file, format="png", dpi=120, metadata={"Software": SOFTWARE})
    return file.getvalue()


def _label_log_axis_plainly(axis: Axis) -> None:
    """Label a logarithmic axis with plain numbers, like 0.01.

    matplotlib's default labels are TeX, which the reports' style would print as raw text.
    """
    if axis.get_scale() != "log":
        return
    axis.set_minor_formatter(NullFormatter())
    has_default_labels = isinstance(axis.get_major_formatter(), LogFormatter)
    if has_default_labels:  # labels that the plot has set itself stay
        axis.set_major_formatter("{x:g}")


def _plot_side_by_side(figure: Figure, charts: list[Chart]) -> None:
    """Plot each chart in a panel of its own, with one legend below them all."""
    panels = figure.subplots(1, len(charts), squeeze=False)[0]
    legend_entries: dict[str, Any] = {}
    for axes, chart in zip(panels, charts, strict=True):
        legend_entries |= _plot_chart(axes, chart)
    if len(legend_entries) <= 1:  # a single line needs no legend
        return

    # Give the legend as many columns as fit.
    longest_label_characters = max(len(label) for label in legend_entries)
    entry_characters = longest_label_characters + _LEGEND_SYMBOL_CHARACTERS
    row_characters = _LEGEND_CHARACTERS_PER_INCH * figure.get_figwidth()
    columns = max(1, int(row_characters / entry_characters))
    figure.legend(
        legend_entries.values(),
        legend_entries.keys(),
        loc="outside lower center",
        ncols=columns,
        fontsize=8,
    )


def _plot_chart(axes: Axes, chart: Chart) -> dict[str, Any]:
    """Plot one chart, and return its legend's entries: matplotlib's artists, by their labels."""
    legend_entries: dict[str, Any] = {}
    bar_bottoms: Any = 0  # each layer of bars stands on those before it
    for line in chart.lines:
        artist: Any
        if line.style == "bar":
            artist = axes.bar(line.x, line.y, bottom=bar_bottoms, color=line.color)
            bar_bottoms = np.add(bar_bottoms, line.y)
        else:
            (artist,) = axes.plot(line.x, line.y, color=line.color, **_LINE_STYLES[line.style])

        # `run_index` is set only where several runs are compared. The legend then has one entry
        # for each run, labelled with the run's letter. The entry shows the run's main curve, and
        # not its pale, dashed or star lines.
        if line.run_index is None:
            legend_entries[line.label] = artist
        elif line.style in ("plain", "dots"):
            legend_entries[run_label(line.run_index)] = artist
    axes.set(xlabel=chart.x_title, ylabel=chart.y_title, ylim=chart.y_range)
    axes.set_yscale("log" if chart.is_log else "linear")
    return legend_entries


def legend_beside(axes: Axes) -> None:
    """Put a legend to the right of a plot, if any of its lines has a label."""
    _, labels = axes.get_legend_handles_labels()
    if not labels:
        return
    columns = math.ceil(len(labels) / _LEGEND_ENTRIES_PER_COLUMN)
    font_size = "small" if len(labels) > _MOST_LEGEND_ENTRIES_IN_MEDIUM_FONT else "medium"
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, fontsize=font_size)
