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
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullFormatter

from steadygpt.addons.reports.charts import Chart, charts_of, run_label
from steadygpt.addons.reports.history import History

SOFTWARE = "steadygpt"  # by which a picture is known to be ours
_MOST_IN_A_COLUMN = 14
_STYLE: Any = {
    "text.parse_math": False,  # a folder's name may hold a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "font.size": 9,
}
_PICTURES = {"loss": 9, "rate": 4.5, "grad_norm": 4.5, "time": 9, "layers": 9}  # their inches
_LINES: dict[str, Any] = {
    "plain": {"linewidth": 1.2},
    "pale": {"linewidth": 1.2, "alpha": 0.25},
    "dots": {"linewidth": 1.2, "marker": "."},
    "dashed": {"linewidth": 1.2, "linestyle": ":"},
    "star": {"linestyle": "", "marker": "*", "markersize": 11, "markeredgecolor": "black"},
}


def legend_beside(axes: Axes) -> None:
    if count := len(axes.get_legend_handles_labels()[0]):
        columns = math.ceil(count / _MOST_IN_A_COLUMN)
        size = "small" if count > 8 else "medium"
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, fontsize=size)


def plot_charts(figure: Figure, charts: list[Chart]) -> None:
    """Side by side, with one legend below."""
    keys = {}
    for axes, chart in zip(figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True):
        below: Any = 0
        for line in chart.lines:
            drawn: Any
            if line.style == "bar":
                drawn = axes.bar(line.x, line.y, bottom=below, color=line.color)
                below = np.add(below, line.y)
            else:
                (drawn,) = axes.plot(line.x, line.y, color=line.color, **_LINES[line.style])
            if line.run is None:
                keys[line.label] = drawn
            elif line.style in ("plain", "dots"):
                keys[run_label(line.run)] = drawn
        axes.set(xlabel=chart.x_title, ylabel=chart.y_title, ylim=chart.y_range)
        axes.set_yscale("log" if chart.is_log else "linear")
    if len(keys) > 1:
        columns = int(8 * figure.get_figwidth() / (max(map(len, keys)) + 4)) or 1
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=columns, fontsize=8)


def png(plot: Callable[[Figure], None], width: float, height: float = 3) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        plot(figure := Figure((width, height), layout="constrained"))
        for axis in (each for axes in figure.axes for each in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() == "log":  # its own labels are in TeX, which is turned off
                axis.set_minor_formatter(NullFormatter())
                if isinstance(axis.get_major_formatter(), LogFormatter):
                    axis.set_major_formatter("{x:g}")
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=120, metadata={"Software": SOFTWARE})
    return picture.getvalue()


def draw(runs: list[History]) -> dict[str, bytes]:
    charts = charts_of(runs)
    return {
        name: png(partial(plot_charts, charts=charts[name]), inches, 3.6)
        for name, inches in _PICTURES.items()
        if charts[name]
    }
