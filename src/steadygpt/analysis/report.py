"""The report: its plots, and one HTML page that needs no other file and runs no script."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, NullFormatter

from steadygpt.analysis.explaining import first_epoch, steady_state, total_seconds
from steadygpt.analysis.learning import clip_norm, faults
from steadygpt.errors import UserError
from steadygpt.runs.folder import BY_SOURCE, GRADIENT_BY_LAYER, UPDATE_BY_LAYER
from steadygpt.runs.history import History, distinguishing
from steadygpt.runs.record import EPOCHS_APART, Event, describe_sources, steady_speed, summary_of
from steadygpt.support import display
from steadygpt.support.display import as_typed
from steadygpt.support.files import atomic_write, write_text
from steadygpt.support.timing import CATEGORIES

_STYLE: Any = {
    "text.parse_math": False,  # a folder's name may hold a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "font.size": 9,
}
# By which a page and a picture are known to be ours.
_OUR_TITLES, _OUR_SOFTWARE = (b"steadygpt report", b"steadygpt sweep"), "steadygpt"
_MOST_KEYS_IN_A_LABEL, _MOST_IN_A_COLUMN, _MOST_SIDE_BY_SIDE, _MOST_SAMPLES = 3, 14, 3, 12


def curve(
    axes: Axes, run: History, tag: str, on_axis: Callable[[int], int] = int, **style: Any
) -> None:
    if points := run.logged.curves.get(tag):
        style = {"marker": "." if len(points) == 1 else "", "linewidth": 1.2} | style
        axes.plot(list(map(on_axis, points)), list(points.values()), **style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def color_of(number: int, count: int) -> Any:
    """No two of `count` are alike."""
    if count > 20:
        return matplotlib.colormaps["turbo"](number / (count - 1))
    return matplotlib.colormaps["tab20"](2 * number % 20 + number // 10)


def legend_beside(axes: Axes) -> None:
    if count := len(axes.get_legend_handles_labels()[0]):
        columns = math.ceil(count / _MOST_IN_A_COLUMN)
        size = "small" if count > 8 else "medium"
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, fontsize=size)


def crop_outliers(axes: Axes) -> None:
    """A run that blew up must not flatten the others."""
    lines = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    lines = [values for values in lines if len(values)]
    if lines:
        top = 1.5 * float(np.median([values[0] for values in lines]))
        if axes.get_ylim()[1] > 2 * top:
            axes.set_ylim(0.9 * min(map(np.nanmin, lines)), top)


def _loss(figure: Figure, runs: list[History]) -> None:
    by_step, by_tokens = figure.subplots(1, 2, sharey=True)
    alpha, star_size = (0.15, 8) if len(runs) > _MOST_SIDE_BY_SIDE else (0.4, 13)
    labels = ["validation"] if len(runs) == 1 else _legend_labels(runs)
    train_label = "training" if len(runs) == 1 else None
    for number, run in enumerate(runs):
        color, record = color_of(number, len(runs)), run.record
        for axes, on_axis in ((by_step, int), (by_tokens, run.tokens_after)):
            curve(axes, run, "train_loss", on_axis, color=color, alpha=alpha, label=train_label)
            curve(axes, run, "val_loss", on_axis, color=color, marker=".", label=labels[number])
            tags = [tag for tag in run.logged.curves if tag.startswith(BY_SOURCE)]
            for place, tag in enumerate(tags if len(runs) == 1 else (), 1):
                name = " " + tag.removeprefix(BY_SOURCE)[-30:]  # a leading _ would hide the label
                curve(axes, run, tag, on_axis, color=f"C{place}", linestyle="--", label=name)
            if record.get("best_val_loss") is not None:
                best = on_axis(record["best_step"]), record["best_val_loss"]
                label = "best checkpoint" if run is runs[-1] else None
                axes.plot(*best, "*", color=color, markersize=star_size, mec="black", label=label)
    by_step.set(xlabel="step", ylabel="loss, in nats for each token")
    by_tokens.set(xlabel="tokens")
    if len(runs) > 1:
        by_step.set_title("pale: training; dots: validation", loc="right")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    crop_outliers(by_step)
    legend_beside(by_tokens)


def _legend_labels(runs: list[History]) -> list[str]:
    """Each run's letter, and its values of the settings that vary the most."""
    varied = sorted(distinguishing(runs).items(), key=lambda each: -len(set(map(str, each[1]))))
    labels = [run_label(number) for number in range(len(runs))]
    for key, values in varied[:_MOST_KEYS_IN_A_LABEL]:
        for number, value in enumerate(values):
            labels[number] += f", {key.rpartition('.')[2]} {as_typed(value)[:16]}"
    return labels


def _rate(figure: Figure, runs: list[History]) -> None:
    axes = figure.subplots()
    for number, run in enumerate(runs):
        curve(axes, run, "lr", color=color_of(number, len(runs)))
    axes.set(xlabel="step", ylabel="learning rate", ylim=(0, None))
    if len(runs) > 1:
        axes.set_title("the colours are those above", loc="right")


def _gradient_norm(figure: Figure, runs: list[History]) -> None:
    axes = figure.subplots()
    for number, run in enumerate(runs):
        color = color_of(number, len(runs))
        curve(axes, run, "grad_norm", color=color)
        if clip := clip_norm(run):
            axes.axhline(clip, color=color, linestyle=":")
            axes.set_title("dotted: clipped from here", loc="right")
    axes.set(xlabel="step", ylabel="gradient norm, before clipping")
    if axes.get_ylim()[1] > 30:
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, None)


def _layers(figure: Figure, runs: list[History]) -> None:
    """Of the first run that has logged them."""
    run, labels = _with_layers(runs)[0], ("gradient norm", "update / weights")
    prefixes = GRADIENT_BY_LAYER, UPDATE_BY_LAYER
    layers = [tag.partition("/")[2] for tag in run.logged.curves if tag.startswith(prefixes[0])]
    for axes, prefix, label in zip(figure.subplots(1, 2), prefixes, labels, strict=True):
        for number, layer in enumerate(layers):
            curve(axes, run, prefix + layer, color=color_of(number, len(layers)), label=layer)
        axes.set(xlabel="step", ylabel=label, yscale="log")
    legend_beside(axes)


def _with_layers(runs: list[History]) -> list[History]:
    return [r for r in runs if any(tag.startswith(GRADIENT_BY_LAYER) for tag in r.logged.curves)]


def _time(figure: Figure, runs: list[History]) -> None:
    """One run's first epochs, or each run's total, stacked by category."""
    axes = figure.subplots()
    if len(runs) == 1:
        epochs = runs[0].epochs
        numbers = sorted({epoch.number for epoch in epochs if epoch.number <= EPOCHS_APART})
        bars = {str(n): total_seconds(e for e in epochs if e.number == n) for n in numbers}
    else:
        bars = {run_label(number): total_seconds(run.epochs) for number, run in enumerate(runs)}
    below = [0.0] * len(bars)
    for index, (name, label) in enumerate(CATEGORIES.items()):
        if any(heights := [totals[name] for totals in bars.values()]):
            color = color_of(index, len(CATEGORIES))
            axes.bar(list(bars), heights, bottom=below, label=label, color=color)
            below = [base + height for base, height in zip(below, heights, strict=True)]
    axes.set(xlabel="epoch" if len(runs) == 1 else "run", ylabel="seconds")
    if bars:
        axes.set_ylim(0, 1.05 * max(below) or 1)
        figure.legend(loc="outside right upper", reverse=True)


def run_label(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else str(number + 1)


def png(plot: Callable[[Figure], None], width: float, height: float = 3) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        plot(figure := Figure((width, height), layout="constrained"))
        for axis in (each for axes in figure.axes for each in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() == "log":  # its own labels are in TeX, which is turned off
                axis.set_minor_formatter(NullFormatter())
                if isinstance(axis.get_major_formatter(), LogFormatter):
                    axis.set_major_formatter("{x:g}")
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=120, metadata={"Software": _OUR_SOFTWARE})
    return picture.getvalue()


def draw(runs: list[History]) -> dict[str, bytes]:
    plots = [("loss", _loss, 9), ("rate", _rate, 4.5), ("grad_norm", _gradient_norm, 4.5)]
    plots.append(("time", _time, 9))
    if _with_layers(runs):
        plots.append(("layers", _layers, 9))
    return {name: png(partial(plot, runs=runs), inches) for name, plot, inches in plots}


def overview(run: History) -> dict[str, str]:
    record, speed = run.record, steady_speed(run.launches)
    device = record["device_name"]
    if record["device"] == "cpu":
        device += f", {display.counted(record['threads'], 'thread')}"
    if record["processes"] > 1:
        device += f" x {record['processes']}"
    parent, events = record.get("parent"), [Event(**each) for each in record.get("events", [])]
    facts = {
        "Run": run.name,
        "Parent": parent and f"{parent.get('checkpoint')}, at step {parent.get('step')}",
        "Outcome": display.outcome(record),
        "By source": describe_sources(record),
        "Recovery": events and summary_of(events),
        "Size": f"{record['parameters']:,} parameters, {record['tokens_per_step']:,} tokens a step",
        "Device": f"{device}, precision {record['precision']}",
        "Speed": "not measured yet",
    }
    if speed:
        facts["Speed"] = (
            f"{speed.describe('{:,.0f}'.format)} tokens a second: the median of "
            f"{display.counted(speed.samples, 'step')}, and its quartiles"
        )
    return {label: str(text) for label, text in facts.items() if text}


def ranking(runs: list[History]) -> tuple[list[str], list[list[str]]]:
    """Headings and rows, best first by bits per byte, which compares across tokenizers."""
    apart = distinguishing(runs)
    key, heading = "best_val_bits_per_byte", "Best bits per byte"
    if not any(run.record.get(key) for run in runs):  # data of the user's own has no bytes
        key, heading = "best_val_loss", "Best validation loss"
    bits = [run.record.get(key) for run in runs]
    order = list(range(len(runs)))
    if not ranking_caveat(runs):
        order.sort(key=lambda n: bits[n] or math.inf)
    rows = [
        [run_label(n), runs[n].name, f"{bits[n]:.4f}" if bits[n] else "none"]
        + [as_typed(values[n]) for values in apart.values()]
        for n in order
    ]
    return ["", "Run", heading, *apart], rows


def ranking_caveat(runs: list[History]) -> str:
    """Why the runs cannot be ranked, if they were validated on different texts."""

    def by_split(run: History) -> str:
        held_out = [(each["split"], each["parts"]["val"]["bytes"]) for each in run.sources]
        return repr((run.record["hashes"].get("text"), held_out))

    def by_val_path(run: History) -> str:
        """With one, the training text makes no difference."""
        apart = (each for each in run.sources if each["validation_only"])
        return repr([(each["name"], each["parts"]["val"]["bytes"]) for each in apart] or run.name)

    def scored_part(run: History) -> str:
        limit = run.settings.get("trainer.limit_val_batches") or 1.0
        sizes = ("data.batch_size", "data.context_length") if isinstance(limit, int) else ()
        return repr((limit, *map(run.settings.get, sizes)))

    limits = set(map(scored_part, runs))
    if len(limits) == 1 and any(len(set(map(text, runs))) == 1 for text in (by_split, by_val_path)):
        return ""
    return (
        "These runs differ in their validation text, so their losses may not compare, and they are "
        "not ranked. Give them the same data.val_path and trainer.limit_val_batches 1.0, or score "
        "them on one text with evaluate."
    )


def sentences(run: History) -> list[str]:
    if not run.launches:
        return ["No times are recorded yet. They are written at each validation and at any stop."]
    return [first_epoch(run.launches[0]).text, steady_state(run.epochs).text]


def time_rows(runs: list[History]) -> list[list[str]]:
    totals = [total_seconds(run.epochs) for run in runs]
    rows = [
        [label]
        + [f"{each[name]:,.2f} s, {each[name] / (sum(each.values()) or 1):.1%}" for each in totals]
        for name, label in CATEGORIES.items()
        if any(each[name] for each in totals)
    ]
    return [*rows, ["in all", *(f"{sum(each.values()):,.2f} s" for each in totals)]] if rows else []


def _sample_rows(runs: list[History]) -> list[list[str]]:
    steps = sorted({step for run in runs for step in run.logged.samples})
    if len(steps) > _MOST_SAMPLES:  # evenly spread, with the first and the last
        steps = [steps[n * (len(steps) - 1) // (_MOST_SAMPLES - 1)] for n in range(_MOST_SAMPLES)]
    return [
        [f"step {s:,}", *(run.logged.samples.get(s, "").strip() for run in runs)] for s in steps
    ]


def findings(runs: list[History]) -> list[tuple[str, str]]:
    """Each fault of learning, with the letters of its runs if there are several."""
    having: dict[str, list[str]] = {}
    for number, run in enumerate(runs):
        for fault in faults(run):
            having.setdefault(fault.text, []).append(run_label(number) if len(runs) > 1 else "")
    return [(", ".join(labels), text) for text, labels in having.items()]


def render(template: str, pictures: dict[str, bytes], **values: Any) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    encoded = {name: base64.b64encode(png).decode() for name, png in pictures.items()}
    return pages.get_template(template).render(pictures=encoded, **values) + "\n"


def page(runs: list[History], pictures: dict[str, bytes]) -> str:
    labels = [run_label(number) if len(runs) > 1 else "" for number in range(len(runs))]
    headings, samples = ["", *labels], _sample_rows(runs)
    if is_crowded := len(runs) > _MOST_SIDE_BY_SIDE:  # then a row for each run, with its last
        last = [run.logged.samples.get(max(run.logged.samples, default=0), "") for run in runs]
        samples = [[label, text.strip()] for label, text in zip(labels, last, strict=True) if text]
    return render(
        "report.html",
        pictures,
        headings=headings,
        ranking=ranking(runs) if len(runs) > 1 else None,
        caveat=ranking_caveat(runs),
        overviews=zip(labels, (overview(run).items() for run in runs), strict=True),
        findings=findings(runs),
        explanations=zip(labels, map(sentences, runs), strict=True),
        times=time_rows(runs),
        sample_headings=[] if is_crowded else headings,
        samples=samples,
        settings=[[k, *(as_typed(run.settings.get(k)) for run in runs)] for k in runs[0].settings],
    )


def write(folder: Path, html: str, pictures: dict[str, bytes]) -> Path:
    """Returns the page's path. Nothing is written if a file that is not ours is in the way."""
    path, files = folder / "report.html", {folder / f"{k}.png": v for k, v in pictures.items()}
    earlier = path.read_bytes() if path.exists() else None
    titles = (b"<title>%b</title>" % title for title in _OUR_TITLES)
    foreign = [] if earlier is None or any(title in earlier for title in titles) else [path]
    for file in filter(Path.exists, files):
        is_marked = f"Software\0{_OUR_SOFTWARE}".encode() in (content := file.read_bytes())
        # An unmarked picture is ours if our page shows it.
        if not (is_marked or (earlier and base64.b64encode(content) in earlier)):
            foreign.append(file)
    if foreign:
        raise UserError(
            f"{display.short(foreign[0])} is in the way, and steadygpt did not write it. "
            "Move it, or give report another folder with --output."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for file, picture in files.items():
        with atomic_write(file) as opened:
            opened.write(picture)
    write_text(path, html)
    return path
