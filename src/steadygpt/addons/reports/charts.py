"""What the report's charts show. plotly draws them in the page, and matplotlib as pictures.

A *tag* is the name under which a run has logged a curve to TensorBoard, like `val_loss`.
"""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

import matplotlib
from matplotlib.colors import to_hex

from steadygpt.addons.reports.explaining import Seconds, total_seconds
from steadygpt.addons.reports.history import Curve, History, run_label
from steadygpt.addons.reports.learning import clip_norm
from steadygpt.runs.folder import BY_SOURCE, GRADIENT_BY_LAYER, UPDATE_BY_LAYER
from steadygpt.runs.launches import EPOCHS_APART
from steadygpt.support.timing import CATEGORIES

Style = Literal["plain", "pale", "dots", "dashed", "star", "bar"]

_MOST_POINTS = 600  # of a line
_LONGEST_SOURCE_LABEL = 30  # characters
_LOG_SCALE_ABOVE_NORM = 30
_PALETTE_HUES = 10  # of matplotlib's tab20
# A cropped y axis runs from this multiple of the lowest value to this multiple of the first values.
_BOTTOM_OVER_LOWEST = 0.9
_TOP_OVER_START = 1.5
# What steadygpt logs itself. Any other tag is the user's own.
_BUILT_IN_PREFIXES = (BY_SOURCE, GRADIENT_BY_LAYER, UPDATE_BY_LAYER)
_BUILT_IN_TAGS = {
    "train_loss",
    "val_loss",
    "val_perplexity",
    "val_bits_per_byte",
    "best_val_loss",
    "lr",
    "grad_norm",
    "epoch",
    "tokens_per_second",
    "utilization",
}


@dataclass
class Line:
    """One series of a chart: a curve, a single star, or one layer of stacked bars."""

    label: str
    x: list[float] | list[str]  # bars have names
    y: list[float]
    color: str
    style: Style = "plain"
    run_index: int | None = None  # in a chart of several runs, which one it belongs to


@dataclass
class Chart:
    """A chart as plain data. `charts.js` reads these fields, and those of `Line`."""

    x_title: str
    y_title: str
    lines: list[Line] = field(default_factory=list)
    is_log: bool = False  # the y axis
    y_range: tuple[float, float] | None = None


def charts_of(runs: list[History]) -> dict[str, list[Chart]]:
    """Make all charts of a report, in groups that are shown together. A group may be empty."""
    return {
        "bits": _bits_per_byte_charts(runs),
        "loss": _loss_charts(runs),
        "rate": [_tag_chart(runs, "lr", "learning rate")],
        "grad_norm": [_gradient_norm_chart(runs)],
        "own": [_tag_chart(runs, tag, tag) for tag in _users_own_tags(runs)],
        "layers": _layer_charts(runs),
        "time": [_time_chart(runs)],
    }


# The parts of any chart


def color_of(index: int, count: int) -> str:
    """Return the colour of one of `count` lines, so that no two of them are alike."""
    if count > 2 * _PALETTE_HUES:  # more than the palette has, so spread them over a rainbow
        return to_hex(matplotlib.colormaps["turbo"](index / (count - 1)))
    # tab20 lists each hue twice, dark and then pale. Use up the dark colours first.
    shade, hue = divmod(index, _PALETTE_HUES)  # shade 0 is dark, and 1 is pale
    index_in_palette = 2 * hue + shade
    return to_hex(matplotlib.colormaps["tab20"](index_in_palette))


def cropped_range(series: list[list[float]]) -> tuple[float, float] | None:
    """Return a y range that cuts off a diverged loss, which would flatten the other curves.

    The top is a little above the median of the curves' first values. None means that no value is
    far above that, so the axis can show them all.
    """
    series = [values for values in series if values]
    if not series:
        return None
    usual_start = median(values[0] for values in series)
    top = _TOP_OVER_START * usual_start
    highest = max(max(values) for values in series)
    if highest <= 2 * top:  # cropping would not even halve the axis
        return None
    lowest = min(min(values) for values in series)
    return _BOTTOM_OVER_LOWEST * lowest, top


def line_of(run: History, tag: str, label: str, color: str, style: Style = "plain") -> Line:
    """Make a line of the metric `tag`, like "val_loss". It is empty if the run never logged it."""
    curve = _thinned(run.logged.curves.get(tag, {}))
    if len(curve) == 1 and style == "plain":  # a line through one point cannot be seen
        style = "dots"
    return Line(label, [float(step) for step in curve], list(curve.values()), color, style)


def _thinned(curve: Curve) -> Curve:
    """Keep about `_MOST_POINTS` of a curve's finite values, in the order of their steps.

    A curve maps steps to values. A long curve is cut into chunks, and each chunk keeps its lowest
    and its highest value, so that a spike still shows.
    """
    steps = sorted(step for step, value in curve.items() if math.isfinite(value))
    if len(steps) > _MOST_POINTS:
        most_chunks = _MOST_POINTS // 2  # since each chunk keeps two points
        chunk_size = len(steps) // most_chunks + 1
        kept_steps = {steps[0], steps[-1]}
        for start in range(0, len(steps), chunk_size):
            chunk = steps[start : start + chunk_size]
            kept_steps.add(min(chunk, key=lambda step: curve[step]))
            kept_steps.add(max(chunk, key=lambda step: curve[step]))
        steps = sorted(kept_steps)
    return {step: curve[step] for step in steps}


def _add_lines(chart: Chart, lines: list[Line], runs: list[History], run_index: int) -> None:
    """Add the lines of `runs[run_index]` to a chart, and leave out any line without points.

    In a chart of several runs, each line's label gets its run's letter and name in front.
    """
    for line in lines:
        if len(runs) > 1:
            line.run_index = run_index
            line.label = f"{run_label(run_index)}, {runs[run_index].name}: {line.label}"
        if line.x:
            chart.lines.append(line)


def _tag_chart(runs: list[History], tag: str, y_title: str, style: Style = "plain") -> Chart:
    """Chart one logged curve, with a line for each run."""
    chart = Chart("step", y_title)
    for index, run in enumerate(runs):
        line = line_of(run, tag, tag, color_of(index, len(runs)), style)
        _add_lines(chart, [line], runs, index)
    return chart


# The report's charts


def _bits_per_byte_charts(runs: list[History]) -> list[Chart]:
    """Chart bits per byte if there are several runs, since it compares across tokenizers."""
    chart = _tag_chart(runs, "val_bits_per_byte", "validation bits per byte", "dots")
    chart.y_range = cropped_range([line.y for line in chart.lines])
    return [chart] if chart.lines and len(runs) > 1 else []


def _loss_charts(runs: list[History]) -> list[Chart]:
    """Chart the loss by step, and also by tokens if the runs differ in the size of a step.

    Otherwise the second chart would only repeat the first.
    """
    charts = [_loss_chart(runs, x_title="step")]
    step_sizes_in_tokens = {run.record["tokens_per_step"] for run in runs}
    if len(step_sizes_in_tokens) > 1:
        charts.append(_loss_chart(runs, x_title="tokens"))
    return charts


def _loss_chart(runs: list[History], x_title: Literal["step", "tokens"]) -> Chart:
    """Chart each run's training and validation loss, with a star at its best checkpoint."""
    chart = Chart(x_title, "loss, in nats for each token")
    for index, run in enumerate(runs):
        color = color_of(index, len(runs))
        lines = [
            line_of(run, "train_loss", "training", color, "pale"),
            line_of(run, "val_loss", "validation", color, "dots"),
        ]
        if len(runs) == 1:
            lines += _source_loss_lines(run)
        best_loss = run.record.get("best_val_loss")
        if best_loss is not None:
            best_step = run.record["best_step"]
            lines.append(Line("best checkpoint", [best_step], [best_loss], color, "star"))
        if x_title == "tokens":
            for line in lines:
                # The lines were made by step, so convert each step to the tokens trained by then.
                line.x = [float(run.tokens_after(int(step))) for step in line.x]
        _add_lines(chart, lines, runs, index)
    chart.y_range = cropped_range([line.y for line in chart.lines if line.style != "star"])
    return chart


def _source_loss_lines(run: History) -> list[Line]:
    """Make a dashed line of the validation loss on each data source, if the run mixes several."""
    tags = [tag for tag in run.logged.curves if tag.startswith(BY_SOURCE)]
    lines = []
    for index, tag in enumerate(tags, start=1):  # colour 0 is taken by the run's overall loss
        label = tag.removeprefix(BY_SOURCE)[-_LONGEST_SOURCE_LABEL:]
        lines.append(line_of(run, tag, label, color_of(index, len(tags) + 1), "dashed"))
    return lines


def _gradient_norm_chart(runs: list[History]) -> Chart:
    """Chart each run's gradient norm, with a horizontal line at its clipping threshold."""
    chart = Chart("step", "gradient norm, before clipping")
    for index, run in enumerate(runs):
        color = color_of(index, len(runs))
        lines = [line_of(run, "grad_norm", "gradient norm", color)]
        limit = clip_norm(run)
        if limit:
            whole_run: list[float] = [0, run.record["step"]]
            lines.append(Line("clipped from here", whole_run, [limit, limit], color, "dashed"))
        _add_lines(chart, lines, runs, index)
    # On a linear scale, a few huge norms would flatten all the others.
    chart.is_log = any(max(line.y) > _LOG_SCALE_ABOVE_NORM for line in chart.lines)
    return chart


def _users_own_tags(runs: list[History]) -> list[str]:
    """List the tags of the curves that the user's own module and callbacks have logged."""
    tags: set[str] = set()
    for run in runs:
        tags.update(run.logged.curves)
    return sorted(tag for tag in tags - _BUILT_IN_TAGS if not tag.startswith(_BUILT_IN_PREFIXES))


def _layer_charts(runs: list[History]) -> list[Chart]:
    """Chart the size of each layer's gradient and update, for the first run that logged them.

    A chart has a line for each layer, and so shows only one run. Without such a run, there are no
    charts.
    """
    for run in runs:
        gradient_tags = [tag for tag in run.logged.curves if tag.startswith(GRADIENT_BY_LAYER)]
        layers = [tag.removeprefix(GRADIENT_BY_LAYER) for tag in gradient_tags]
        if layers:
            return [
                _layer_chart(run, layers, GRADIENT_BY_LAYER, "gradient norm"),
                _layer_chart(run, layers, UPDATE_BY_LAYER, "update / weights"),
            ]
    return []


def _layer_chart(run: History, layers: list[str], tag_prefix: str, y_title: str) -> Chart:
    """Chart one figure that a run has logged for each layer, on a logarithmic scale."""
    lines = [
        line_of(run, tag_prefix + layer, layer, color_of(index, len(layers)))
        for index, layer in enumerate(layers)
    ]
    return Chart("step", y_title, lines, is_log=True)


def _time_chart(runs: list[History]) -> Chart:
    """Chart seconds as bars, stacked by category: one for each epoch, or one for each run."""
    if len(runs) == 1:
        chart = Chart("epoch", "seconds")
        bars = _seconds_by_epoch(runs[0])
    else:
        chart = Chart("run", "seconds")
        bars = {run_label(index): total_seconds(run.epochs) for index, run in enumerate(runs)}

    for index, (category, label) in enumerate(CATEGORIES.items()):
        heights = [seconds[category] for seconds in bars.values()]
        if any(heights):
            color = color_of(index, len(CATEGORIES))
            chart.lines.append(Line(label, list(bars), heights, color, "bar"))
    return chart


def _seconds_by_epoch(run: History) -> dict[str, Seconds]:
    """Add up the seconds of each epoch. A resume within an epoch records it in several parts.

    Only the first `EPOCHS_APART` epochs are timed one by one. The later epochs share one sum, and
    are left out.
    """
    numbers = sorted({epoch.number for epoch in run.epochs if epoch.number <= EPOCHS_APART})
    seconds_by_epoch = {}
    for number in numbers:
        parts = [epoch for epoch in run.epochs if epoch.number == number]
        seconds_by_epoch[str(number)] = total_seconds(parts)
    return seconds_by_epoch
