"""The report: its plots, and one HTML page that needs no other file."""

import base64
import hashlib
import io
import math
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, NullFormatter

from steadygpt.analysis.charts import Chart, charts_of, color_of, cropped_range, run_label
from steadygpt.analysis.explaining import first_epoch, steady_state, total_seconds
from steadygpt.analysis.learning import faults
from steadygpt.analysis.verdict import Verdict
from steadygpt.errors import UserError
from steadygpt.runs.history import History, distinguishing
from steadygpt.runs.record import Event, describe_sources, steady_speed, summary_of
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
_MOST_IN_A_COLUMN, _MOST_SAMPLES = 14, 12
_PICTURES = {"loss": 9, "rate": 4.5, "grad_norm": 4.5, "time": 9, "layers": 9}  # their inches
_LINES: dict[str, Any] = {
    "plain": {"linewidth": 1.2},
    "pale": {"linewidth": 1.2, "alpha": 0.25},
    "dots": {"linewidth": 1.2, "marker": "."},
    "dashed": {"linewidth": 1.2, "linestyle": ":"},
    "star": {"linestyle": "", "marker": "*", "markersize": 11, "markeredgecolor": "black"},
}


def curve(axes: Axes, run: History, tag: str, **style: Any) -> None:
    if points := run.logged.curves.get(tag):
        marker = "." if len(points) == 1 else ""
        axes.plot(list(points), list(points.values()), marker=marker, linewidth=1.2, **style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def legend_beside(axes: Axes) -> None:
    if count := len(axes.get_legend_handles_labels()[0]):
        columns = math.ceil(count / _MOST_IN_A_COLUMN)
        size = "small" if count > 8 else "medium"
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, fontsize=size)


def crop_outliers(axes: Axes) -> None:
    axes.set_ylim(cropped_range([np.asarray(line.get_ydata()).tolist() for line in axes.lines]))


def _plot(figure: Figure, charts: list[Chart]) -> None:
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
        figure.savefig(picture, format="png", dpi=120, metadata={"Software": _OUR_SOFTWARE})
    return picture.getvalue()


def draw(runs: list[History]) -> dict[str, bytes]:
    charts = charts_of(runs)
    return {
        name: png(partial(_plot, charts=charts[name]), inches, 3.6)
        for name, inches in _PICTURES.items()
        if charts[name]
    }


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


def time_rows(run: History) -> list[list[str]]:
    totals = total_seconds(run.epochs)
    whole = sum(totals.values())
    rows = [
        [label, f"{totals[name]:,.2f} s, {totals[name] / whole:.1%}"]
        for name, label in CATEGORIES.items()
        if totals[name]
    ]
    return [*rows, ["in all", f"{whole:,.2f} s"]] if rows else []


def _samples(runs: list[History], titles: list[str]) -> list[tuple[str, str]]:
    """Each run's last one. Or for one run, some from its last back to its first."""
    if len(runs) > 1:
        pairs = zip(titles, (run.logged.samples for run in runs), strict=True)
        return [(title, each[max(each)].strip()) for title, each in pairs if each]
    steps = sorted(samples := runs[0].logged.samples, reverse=True)
    if len(steps) > _MOST_SAMPLES:
        steps = [steps[n * (len(steps) - 1) // (_MOST_SAMPLES - 1)] for n in range(_MOST_SAMPLES)]
    return [(f"Step {step:,}", samples[step].strip()) for step in steps]


def verdict_of(run: History) -> tuple[list[str], str]:
    """Its lines, and the next step's command."""
    if verdict := Verdict.of(run.record):
        return verdict.lines(), verdict.next_command
    return [f"The run is {display.outcome(run.record)}. It has no verdict."], ""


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


def page(runs: list[History]) -> str:
    from plotly.offline import get_plotlyjs

    headings, rows = ranking(runs)
    labels = [run_label(number) if len(runs) > 1 else "" for number in range(len(runs))]
    titles = [
        f"{label}, {run.name}" if label else run.name
        for label, run in zip(labels, runs, strict=True)
    ]
    ranked = [labels.index(row[0]) for row in rows] if len(runs) > 1 else [0]
    # The settings share one cell, which wraps, so that any number of them fits.
    apart = [", ".join(map(" ".join, zip(headings[3:], row[3:], strict=True))) for row in rows]
    table = [[*row[:3], cell] for row, cell in zip(rows, apart, strict=True)]
    scripts = [get_plotlyjs(), Path(__file__).with_name("charts.js").read_text("utf-8")]
    digests = (base64.b64encode(hashlib.sha256(each.encode()).digest()) for each in scripts)
    return render(
        "report.html",
        {},
        scripts=scripts,
        script_hashes=[f"sha256-{digest.decode()}" for digest in digests],
        charts={name: list(map(asdict, group)) for name, group in charts_of(runs).items()},
        keys=[(title, color_of(number, len(runs))) for number, title in enumerate(titles)],
        ranking=([*headings[:3], "What sets it apart"], table) if len(runs) > 1 else None,
        caveat=ranking_caveat(runs),
        verdicts=[(titles[n], *verdict_of(runs[n])) for n in ranked],
        samples=_samples([runs[n] for n in ranked], [titles[n] for n in ranked]),
        shown_samples=2 if len(runs) > 1 else 1,
        findings=findings(runs),
        timings=zip(labels, map(sentences, runs), map(time_rows, runs), strict=True),
        overviews=[
            (title, overview(run).items(), [(k, as_typed(v)) for k, v in run.settings.items()])
            for title, run in zip(titles, runs, strict=True)
        ],
    )


def write(folder: Path, html: str, pictures: dict[str, bytes]) -> Path:
    """Returns the page's path. Nothing is written if a file that is not ours is in the way."""
    path, files = folder / "report.html", {folder / f"{k}.png": v for k, v in pictures.items()}
    earlier = path.read_bytes() if path.exists() else None
    titles = (b"<title>%b</title>" % title for title in _OUR_TITLES)
    foreign = [] if earlier is None or any(title in earlier for title in titles) else [path]
    for file in filter(Path.exists, files):
        is_marked = f"Software\0{_OUR_SOFTWARE}".encode() in (content := file.read_bytes())
        # An unmarked picture is ours if an earlier page of ours shows it.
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
