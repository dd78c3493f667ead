"""What a report says of runs, in the terminal and on one HTML page that needs no other file."""

import base64
import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from steadygpt import seams
from steadygpt.addons.reports.charts import Chart, color_of
from steadygpt.addons.reports.explaining import (
    explain_first_epoch,
    explain_steady_state,
    total_seconds,
)
from steadygpt.addons.reports.history import History, outcome, run_label
from steadygpt.addons.reports.learning import faults
from steadygpt.addons.reports.pages import render
from steadygpt.addons.reports.ranking import best_first, ranking_caveat, ranking_table
from steadygpt.runs.events import Event, summary_of
from steadygpt.runs.record import describe_sources
from steadygpt.support import display
from steadygpt.support.timing import CATEGORIES

_TEMPLATE = Path(__file__).with_name("report.html")
_CHARTS_SCRIPT = Path(__file__).with_name("charts.js")
_MOST_SAMPLES = 12


class Entry(NamedTuple):
    """A piece of text under a label."""

    label: str
    text: str


# The parts that the terminal and the page share


def verdict_lines(run: History) -> list[str]:
    """Return the sentences of the run's verdict, or one that says why there are none.

    The verdict is the scoring at a run's end, which says how good the model is.
    """
    if not run.record.get("verdict"):
        return [f"The run is {outcome(run.record)}. It has no verdict."]
    if not seams.has_addon("verdict"):  # the user deleted that optional package: say how to mend it
        return [str(seams.refusal("verdict", "Showing this run's verdict"))]
    from steadygpt.addons.verdict.verdict import Verdict

    verdict = Verdict.of(run.record)
    return verdict.lines() if verdict else []


def overview(run: History) -> list[Entry]:
    """List a run's main facts: how it ended, its size, its device and its speed."""
    record = run.record
    entries = [Entry("Run", run.name)]
    parent = record.get("parent")  # the run whose checkpoint this one branched off from
    if parent:
        entries.append(Entry("Parent", f"{parent.get('checkpoint')}, at step {parent.get('step')}"))
    entries.append(Entry("Outcome", outcome(record)))

    scores_by_source = describe_sources(record)  # a line for each training text, if it had several
    if scores_by_source:
        entries.append(Entry("By source", scores_by_source))
    # Each event is an update that was skipped, or a rewind to an earlier checkpoint.
    recovery_events = [Event(**stored) for stored in record.get("events", [])]
    if recovery_events:
        entries.append(Entry("Recovery", summary_of(recovery_events)))

    size = f"{record['parameters']:,} parameters, {record['tokens_per_step']:,} tokens a step"
    entries.append(Entry("Size", size))
    entries.append(Entry("Device", _describe_device(run)))
    entries.append(Entry("Speed", _describe_speed(run)))
    return entries


def _describe_device(run: History) -> str:
    """Name the run's device, with its threads, its number of processes and its precision."""
    record = run.record
    device = record["device_name"]
    if record["device"] == "cpu":
        device += f", {display.counted(record['threads'], 'thread')}"
    if record["processes"] > 1:
        device += f" x {record['processes']}"
    return f"{device}, precision {record['precision']}"


def _describe_speed(run: History) -> str:
    """Give the run's tokens a second, and say what that was measured on."""
    speed = run.tokens_per_second
    if not speed:
        return "not measured yet"
    return (
        f"{speed.describe('{:,.0f}'.format)} tokens a second: the median of "
        f"{display.counted(speed.samples, 'step')}, and its quartiles"
    )


def findings(runs: list[History]) -> list[Entry]:
    """List the faults in the runs' learning, such as overfitting, with each text only once.

    Among several runs, the label names the runs that show the fault, like "A, C".
    """
    labels_by_text: dict[str, list[str]] = {}
    for index, run in enumerate(runs):
        label = run_label(index) if len(runs) > 1 else ""
        for fault in faults(run):
            labels_by_text.setdefault(fault.text, []).append(label)
    return [Entry(", ".join(labels), text) for text, labels in labels_by_text.items()]


def time_sentences(run: History) -> list[str]:
    """Explain where the time went, first in the run's first epoch and then in its later steps."""
    if not run.launches:  # each start or resume of the run is a launch, with its recorded times
        return ["No times are recorded yet. They are written at each validation and at any stop."]
    return [explain_first_epoch(run.launches[0]).text, explain_steady_state(run.epochs).text]


def time_rows(run: History) -> list[Entry]:
    """List the seconds and the share of each category that took any time, and their sum."""
    seconds_by_category = total_seconds(run.epochs)
    all_seconds = sum(seconds_by_category.values())
    rows = [
        Entry(CATEGORIES[category], f"{seconds:,.2f} s, {seconds / all_seconds:.1%}")
        for category, seconds in seconds_by_category.items()
        if seconds
    ]
    if rows:
        rows.append(Entry("in all", f"{all_seconds:,.2f} s"))
    return rows


# The page


class _RunOnPage(NamedTuple):
    """What `report.html` shows of one run."""

    label: str  # its letter, where there are several
    title: str
    color: str
    verdict: list[str]
    time_sentences: list[str]
    time_rows: list[Entry]
    overview: list[Entry]
    settings: list[Entry]


def report_page(runs: list[History], charts_by_group: dict[str, list[Chart]]) -> str:
    """Return the HTML of the report, with plotly and the charts' data inside it."""
    from plotly.offline import get_plotlyjs

    shown_runs = [_run_on_page(runs, index) for index in range(len(runs))]
    ranked_indices = best_first(runs)
    if len(runs) == 1:
        ranking = None
        samples = _samples_over_time(runs[0])
    else:
        ranking = ranking_table(runs, facts_in_one_cell=True)
        samples = _last_samples(runs, ranked_indices)

    chart_data = {}
    for group, charts in charts_by_group.items():
        chart_data[group] = [asdict(chart) for chart in charts]
    scripts = [get_plotlyjs(), _CHARTS_SCRIPT.read_text("utf-8")]
    return render(
        _TEMPLATE,
        pictures={},  # plotly draws this page's charts
        runs=shown_runs,
        ranked_runs=[shown_runs[index] for index in ranked_indices],
        ranking=ranking,
        caveat=ranking_caveat(runs),
        samples=samples,
        findings=findings(runs),
        charts=chart_data,
        scripts=scripts,
        script_hashes=[_script_hash(script) for script in scripts],
    )


def _run_on_page(runs: list[History], index: int) -> _RunOnPage:
    """Gather what the page shows of the run at this index."""
    run = runs[index]
    return _RunOnPage(
        label=run_label(index) if len(runs) > 1 else "",
        title=_title(runs, index),
        color=color_of(index, len(runs)),
        verdict=verdict_lines(run),
        time_sentences=time_sentences(run),
        time_rows=time_rows(run),
        overview=overview(run),
        settings=[Entry(key, display.as_typed(value)) for key, value in run.settings.items()],
    )


def _title(runs: list[History], index: int) -> str:
    """Return a run's name, after its letter if there are several."""
    name = runs[index].name
    return f"{run_label(index)}, {name}" if len(runs) > 1 else name


def _samples_over_time(run: History) -> list[Entry]:
    """Pick evenly spaced samples of the text that a run generated in training, newest first."""
    samples = run.logged.samples
    steps = sorted(samples, reverse=True)
    if len(steps) > _MOST_SAMPLES:
        last_index = len(steps) - 1
        last_pick = _MOST_SAMPLES - 1
        # Map the picks 0..last_pick evenly onto 0..last_index, so that both ends are kept.
        picked_indices = [pick * last_index // last_pick for pick in range(_MOST_SAMPLES)]
        steps = [steps[index] for index in picked_indices]
    return [Entry(f"Step {step:,}", samples[step].strip()) for step in steps]


def _last_samples(runs: list[History], indices: list[int]) -> list[Entry]:
    """Return the last sample of each run that wrote any, in the order of `indices`."""
    entries = []
    for index in indices:
        samples = runs[index].logged.samples
        if samples:
            last_step = max(samples)
            entries.append(Entry(_title(runs, index), samples[last_step].strip()))
    return entries


def _script_hash(script: str) -> str:
    """Return the hash by which the page's Content-Security-Policy allows a script to run."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"
