"""The report: its plots, and one HTML page that needs no other file and runs no script."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from steadygpt.analysis.explaining import first_epoch, steady_state, total_seconds
from steadygpt.runs.folder import BY_SOURCE
from steadygpt.runs.history import History, distinguishing
from steadygpt.runs.record import EPOCHS_APART, Event, describe_sources, steady_speed, summary_of
from steadygpt.support import display
from steadygpt.support.display import as_typed
from steadygpt.support.timing import CATEGORIES

_STYLE: Any = {
    "text.parse_math": False,  # a folder's name may hold a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}
_MOST_KEYS_IN_A_LABEL = 3


def _curve(axes: Axes, run: History, tag: str, scale: int = 1, **style: Any) -> None:
    if points := run.logged.curves.get(tag):
        style = {"marker": "." if len(points) == 1 else "", "linewidth": 1.2} | style
        axes.plot([step * scale for step in points], list(points.values()), **style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend()


def _loss(figure: Figure, runs: list[History]) -> None:
    by_step, by_tokens = figure.subplots(1, 2, sharey=True)
    apart = list(distinguishing(runs).items())[:_MOST_KEYS_IN_A_LABEL]
    described = [
        ", ".join([run_label(n), *(f"{k.split('.')[-1]} {as_typed(v[n])[:16]}" for k, v in apart)])
        for n in range(len(runs))
    ]
    for number, run in enumerate(runs):
        color, record = f"C{number}", run.record
        labels = ("training", "validation") if len(runs) == 1 else (None, described[number])
        for axes, scale in ((by_step, 1), (by_tokens, record["tokens_per_step"])):
            _curve(axes, run, "train_loss", scale, color=color, alpha=0.4, label=labels[0])
            _curve(axes, run, "val_loss", scale, color=color, marker=".", label=labels[1])
            tags = [tag for tag in run.logged.curves if tag.startswith(BY_SOURCE)]
            for place, tag in enumerate(tags if len(runs) == 1 else (), 1):
                name = " " + tag.removeprefix(BY_SOURCE)[-30:]  # a leading _ would hide the label
                _curve(axes, run, tag, scale, color=f"C{place}", linestyle="--", label=name)
            if record.get("best_val_loss") is not None:
                best = record["best_step"] * scale, record["best_val_loss"]
                label = "best checkpoint" if run is runs[-1] else None
                axes.plot(*best, "*", color=color, markersize=13, mec="black", label=label)
    by_step.set(xlabel="step", ylabel="loss, in nats for each token")
    by_tokens.set(xlabel="tokens")
    if runs[1:]:
        by_step.set_title("pale: training; dots: validation", loc="right", fontsize="medium")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    _legend(by_tokens)


def _rate(figure: Figure, runs: list[History]) -> None:
    axes = figure.subplots()
    for number, run in enumerate(runs):
        _curve(axes, run, "lr", color=f"C{number}", label=run_label(number) if runs[1:] else None)
    axes.set(xlabel="step", ylabel="learning rate", ylim=(0, None))
    _legend(axes)


def _gradient_norm(figure: Figure, runs: list[History]) -> None:
    axes = figure.subplots()
    for number, run in enumerate(runs):
        name = f"{run_label(number)}: " if runs[1:] else ""
        _curve(axes, run, "grad_norm", color=f"C{number}", label=f"{name}before clipping")
        by_norm = run.settings.get("trainer.gradient_clip_algorithm") != "value"
        if (clip := run.settings.get("trainer.gradient_clip_val")) and by_norm:
            axes.axhline(clip, color=f"C{number}", linestyle=":", label=f"{name}clipped at {clip}")
    axes.set(xlabel="step", ylabel="gradient norm", ylim=(0, None))
    _legend(axes)


def _time(figure: Figure, runs: list[History]) -> None:
    """One run's first epochs, or each run's total, stacked by category."""
    axes = figure.subplots()
    epochs = [[epoch for launch in run.launches for epoch in launch.epochs] for run in runs]
    if len(runs) == 1:
        numbers = sorted({epoch.number for epoch in epochs[0] if epoch.number <= EPOCHS_APART})
        bars = {str(n): total_seconds(e for e in epochs[0] if e.number == n) for n in numbers}
    else:
        bars = {run_label(number): total_seconds(each) for number, each in enumerate(epochs)}
    below = [0.0] * len(bars)
    for index, (name, label) in enumerate(CATEGORIES.items()):
        if any(heights := [totals[name] for totals in bars.values()]):
            color = matplotlib.colormaps["tab20"](2 * index % 20 + index // 10)
            axes.bar(list(bars), heights, bottom=below, label=label, color=color)
            below = [base + height for base, height in zip(below, heights, strict=True)]
    axes.set(xlabel="epoch" if len(runs) == 1 else "run", ylabel="seconds")
    if bars:
        axes.set_ylim(0, 1.05 * max(below) or 1)
        figure.legend(loc="outside right upper", reverse=True)


def run_label(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else str(number + 1)


_PLOTS: dict[str, tuple[Callable[[Figure, list[History]], None], float]] = {
    "loss": (_loss, 9),
    "rate": (_rate, 4.5),
    "grad_norm": (_gradient_norm, 4.5),
    "time": (_time, 9),
}


def draw(runs: list[History]) -> dict[str, bytes]:
    pictures = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        for name, (plot, inches) in _PLOTS.items():
            figure = Figure((inches, 3), layout="constrained")
            plot(figure, runs)
            figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
            pictures[name] = picture.getvalue()
    return pictures


_MOST_SAMPLES = 12


def overview(run: History) -> dict[str, str]:
    record, speed = run.record, steady_speed(run.launches)
    processes = f" x {record['processes']}" if record["processes"] > 1 else ""
    threads = f", {display.counted(record['threads'], 'thread')}" * (record["device"] == "cpu")
    parent, events = record.get("parent"), [Event(**each) for each in record.get("events", [])]
    facts = {
        "Run": run.name,
        "Parent": parent and f"{parent.get('checkpoint')}, at step {parent.get('step')}",
        "Outcome": display.outcome(record),
        "By source": describe_sources(record),
        "Recovery": events and summary_of(events),
        "Size": f"{record['parameters']:,} parameters, {record['tokens_per_step']:,} tokens a step",
        "Device": f"{record['device_name']}{threads}{processes}, precision {record['precision']}",
        "Speed": f"{speed.describe('{:,.0f}'.format)} tokens a second: the median of "
        f"{display.counted(speed.samples, 'step')}, and its quartiles"
        if speed
        else "not measured yet",
    }
    return {label: str(text) for label, text in facts.items() if text}


def ranking(runs: list[History]) -> tuple[list[str], list[list[str]]]:
    """Headings and rows, best first by bits per byte, which compares across tokenizers."""
    apart = distinguishing(runs)
    key, heading = "best_val_bits_per_byte", "Best bits per byte"
    if not any(run.record.get(key) for run in runs):  # data of the user's own has no bytes
        key, heading = "best_val_loss", "Best validation loss"
    bits = [run.record.get(key) for run in runs]
    rows = [
        [run_label(n), runs[n].name, f"{bits[n]:.4f}" if bits[n] else "none"]
        + [display.as_typed(values[n]) for values in apart.values()]
        for n in sorted(range(len(runs)), key=lambda n: bits[n] or math.inf)
    ]
    return ["", "Run", heading, *apart], rows


def ranking_caveat(runs: list[History]) -> str:
    if len({run.record["hashes"].get("split") for run in runs}) == 1:
        return ""
    return (
        "These runs differ in their text or its split, so their losses may not compare. "
        "Score them on one text with evaluate."
    )


def sentences(run: History) -> list[str]:
    if not run.launches:
        return ["No times are recorded yet. They are written at each validation and at any stop."]
    return [first_epoch(run.launches[0]).text, steady_state(run.launches).text]


def time_rows(runs: list[History]) -> list[list[str]]:
    totals = [total_seconds(e for launch in run.launches for e in launch.epochs) for run in runs]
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


def page(runs: list[History], pictures: dict[str, bytes]) -> str:
    labels = [run_label(number) if runs[1:] else "" for number in range(len(runs))]
    headings, overviews = ["", *labels], [overview(run) for run in runs]
    labelled = dict.fromkeys(key for each in overviews for key in each)
    settings = [
        [key, *(display.as_typed(run.settings.get(key)) for run in runs)]
        for key in runs[0].settings
    ]
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, keep_trailing_newline=True).render(
        headings=headings,
        ranking=runs[1:] and ranking(runs),
        caveat=ranking_caveat(runs),
        overview=[[key, *(each.get(key, "") for each in overviews)] for key in labelled],
        pictures={name: base64.b64encode(png).decode() for name, png in pictures.items()},
        explanations=zip(labels, map(sentences, runs), strict=True),
        times=time_rows(runs),
        samples=_sample_rows(runs),
        settings=settings,
    )
