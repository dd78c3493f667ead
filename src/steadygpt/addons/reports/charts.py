"""What the report's charts show. plotly draws them in the page, and matplotlib as pictures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from steadygpt.addons.reports.explaining import total_seconds
from steadygpt.addons.reports.history import History
from steadygpt.addons.reports.learning import clip_norm
from steadygpt.runs.folder import BY_SOURCE, GRADIENT_BY_LAYER, UPDATE_BY_LAYER
from steadygpt.runs.record import EPOCHS_APART
from steadygpt.support.timing import CATEGORIES

MOST_POINTS = 600  # of a line
_OUR_TAGS = (
    *("train_loss", "val_loss", "val_perplexity", "val_bits_per_byte", "lr", "grad_norm"),
    *("best_val_loss", "epoch", "tokens_per_second", "utilization"),
)


@dataclass
class Line:
    label: str
    x: list[float] | list[str]
    y: list[float]
    color: str
    style: str = "plain"  # or pale, dots, dashed, star or bar
    run: int | None = None  # its place, where there are several


@dataclass
class Chart:
    x_title: str
    y_title: str
    lines: list[Line] = field(default_factory=list)
    is_log: bool = False
    y_range: tuple[float, float] | None = None


def color_of(number: int, count: int) -> str:
    """No two of `count` are alike."""
    if count > 20:
        return to_hex(matplotlib.colormaps["turbo"](number / (count - 1)))
    return to_hex(matplotlib.colormaps["tab20"](2 * number % 20 + number // 10))


def run_label(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else str(number + 1)


def cropped_range(lines: list[list[float]]) -> tuple[float, float] | None:
    """A run that blew up must not flatten the others."""
    lines = [values for values in lines if values]
    top = 1.5 * median([values[0] for values in lines] or [0])
    is_cropped = any(value > 2 * top for values in lines for value in values)
    return (0.9 * min(map(min, lines)), top) if is_cropped else None


def _thinned(points: dict[int, float]) -> list[tuple[int, float]]:
    """With each stretch's lowest and highest, so that a spike still shows."""
    pairs = sorted(pair for pair in points.items() if np.isfinite(pair[1]))
    if len(pairs) <= MOST_POINTS:
        return pairs
    size = 2 * len(pairs) // MOST_POINTS + 1
    parts = [pairs[start : start + size] for start in range(0, len(pairs), size)]
    ends = {pick(part, key=lambda pair: pair[1]) for part in parts for pick in (min, max)}
    return sorted({pairs[0], *ends, pairs[-1]})


def line_of(run: History, tag: str, label: str, color: str, style: str = "plain") -> Line:
    pairs = _thinned(run.logged.curves.get(tag, {}))
    style = "dots" if len(pairs) == 1 and style == "plain" else style
    return Line(label, [float(x) for x, _ in pairs], [y for _, y in pairs], color, style)


def _of_each(
    runs: list[History], y_title: str, lines: Callable[[History, str], list[Line]]
) -> Chart:
    chart = Chart("step", y_title)
    for number, run in enumerate(runs):
        for line in lines(run, color_of(number, len(runs))):
            if len(runs) > 1:
                line.run, line.label = number, f"{run_label(number)}, {run.name}: {line.label}"
            chart.lines += [line] if line.x else []
    return chart


def _of_tag(runs: list[History], tag: str, y_title: str, style: str = "plain") -> Chart:
    return _of_each(runs, y_title, lambda run, color: [line_of(run, tag, tag, color, style)])


def _loss(runs: list[History], by_tokens: bool) -> Chart:
    def lines(run: History, color: str) -> list[Line]:
        found = [
            line_of(run, "train_loss", "training", color, "pale"),
            line_of(run, "val_loss", "validation", color, "dots"),
        ]
        tags = [tag for tag in run.logged.curves if tag.startswith(BY_SOURCE) and len(runs) == 1]
        for place, tag in enumerate(tags, 1):
            name = tag.removeprefix(BY_SOURCE)[-30:]
            found.append(line_of(run, tag, name, color_of(place, len(tags) + 1), "dashed"))
        if (best := run.record.get("best_val_loss")) is not None:
            found.append(Line("best checkpoint", [run.record["best_step"]], [best], color, "star"))
        for line in found if by_tokens else ():
            line.x = [float(run.tokens_after(int(step))) for step in line.x]
        return found

    chart = _of_each(runs, "loss, in nats for each token", lines)
    chart.x_title = "tokens" if by_tokens else "step"
    chart.y_range = cropped_range([line.y for line in chart.lines if line.style != "star"])
    return chart


def _gradient_norm(runs: list[History]) -> Chart:
    def lines(run: History, color: str) -> list[Line]:
        norm, clip = line_of(run, "grad_norm", "gradient norm", color), clip_norm(run)
        ends: list[float] = [0, run.record["step"]]
        return (
            [norm, Line("clipped from here", ends, [clip] * 2, color, "dashed")] if clip else [norm]
        )

    chart = _of_each(runs, "gradient norm, before clipping", lines)
    chart.is_log = any(max(line.y) > 30 for line in chart.lines)
    return chart


def _layers(runs: list[History]) -> list[Chart]:
    """Of the first run that has logged them."""
    for run in runs:
        tags = [tag for tag in run.logged.curves if tag.startswith(GRADIENT_BY_LAYER)]
        if layers := [tag.removeprefix(GRADIENT_BY_LAYER) for tag in tags]:
            colored = [(layer, color_of(n, len(layers))) for n, layer in enumerate(layers)]
            titles = {GRADIENT_BY_LAYER: "gradient norm", UPDATE_BY_LAYER: "update / weights"}
            return [
                Chart(
                    "step",
                    title,
                    [line_of(run, prefix + n, n, color) for n, color in colored],
                    True,
                )
                for prefix, title in titles.items()
            ]
    return []


def _time(runs: list[History]) -> Chart:
    """One run's first epochs, or each run's total, stacked by category."""
    if len(runs) == 1:
        epochs = runs[0].epochs
        numbers = sorted({epoch.number for epoch in epochs if epoch.number <= EPOCHS_APART})
        bars = {str(n): total_seconds(e for e in epochs if e.number == n) for n in numbers}
    else:
        bars = {run_label(number): total_seconds(run.epochs) for number, run in enumerate(runs)}
    chart = Chart("epoch" if len(runs) == 1 else "run", "seconds")
    for index, (name, label) in enumerate(CATEGORIES.items()):
        if any(heights := [totals[name] for totals in bars.values()]):
            color = color_of(index, len(CATEGORIES))
            chart.lines.append(Line(label, list(bars), heights, color, "bar"))
    return chart


def charts_of(runs: list[History]) -> dict[str, list[Chart]]:
    """In groups. `own` is what the user's module and callbacks have logged."""
    of_ours = (BY_SOURCE, GRADIENT_BY_LAYER, UPDATE_BY_LAYER)
    tags = {tag for run in runs for tag in run.logged.curves if not tag.startswith(of_ours)}
    bits = _of_tag(runs, "val_bits_per_byte", "validation bits per byte", "dots")
    bits.y_range = cropped_range([line.y for line in bits.lines])
    return {
        "bits": [bits] if bits.lines and len(runs) > 1 else [],
        "loss": [_loss(runs, by_tokens=False), _loss(runs, by_tokens=True)],
        "rate": [_of_tag(runs, "lr", "learning rate")],
        "grad_norm": [_gradient_norm(runs)],
        "own": [_of_tag(runs, tag, tag) for tag in sorted(tags - {*_OUR_TAGS})],
        "layers": _layers(runs),
        "time": [_time(runs)],
    }
