"""The report: one HTML page that needs no other file."""

import base64
import hashlib
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from steadygpt import seams
from steadygpt.addons.reports.charts import charts_of, color_of, run_label
from steadygpt.addons.reports.explaining import first_epoch, steady_state, total_seconds
from steadygpt.addons.reports.history import History, distinguishing, outcome, steady_speed
from steadygpt.addons.reports.learning import faults
from steadygpt.addons.reports.pictures import SOFTWARE
from steadygpt.errors import UserError
from steadygpt.runs.record import Event, describe_sources, summary_of
from steadygpt.support import display
from steadygpt.support.display import as_typed
from steadygpt.support.files import atomic_write, write_text
from steadygpt.support.timing import CATEGORIES

_OUR_TITLES = (b"steadygpt report", b"steadygpt sweep")  # by which a page is known to be ours
_MOST_SAMPLES = 12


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
        "Outcome": outcome(record),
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
        texts = [(each["name"], each["parts"]["val"]["bytes"]) for each in apart]
        return repr(texts or run.run.path)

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


def verdict_lines(run: History) -> list[str]:
    """Return the sentences of the run's verdict, or one that says why there are none."""
    if not run.record.get("verdict"):
        return [f"The run is {outcome(run.record)}. It has no verdict."]
    if not seams.has_addon("verdict"):
        return [str(seams.refusal("verdict", "Showing this run's verdict"))]
    from steadygpt.addons.verdict.verdict import Verdict

    verdict = Verdict.of(run.record)
    return verdict.lines() if verdict else []


def findings(runs: list[History]) -> list[tuple[str, str]]:
    """Each fault of learning, with the letters of its runs if there are several."""
    having: dict[str, list[str]] = {}
    for number, run in enumerate(runs):
        for fault in faults(run):
            having.setdefault(fault.text, []).append(run_label(number) if len(runs) > 1 else "")
    return [(", ".join(labels), text) for text, labels in having.items()]


def render(template: Path, pictures: dict[str, bytes], **values: Any) -> str:
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    pages = jinja2.Environment(loader=loader, autoescape=True)
    encoded = {name: base64.b64encode(png).decode() for name, png in pictures.items()}
    return pages.get_template(template.name).render(pictures=encoded, **values) + "\n"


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
        Path(__file__).with_name("report.html"),
        {},
        scripts=scripts,
        script_hashes=[f"sha256-{digest.decode()}" for digest in digests],
        charts={name: list(map(asdict, group)) for name, group in charts_of(runs).items()},
        keys=[(title, color_of(number, len(runs))) for number, title in enumerate(titles)],
        ranking=([*headings[:3], "What sets it apart"], table) if len(runs) > 1 else None,
        caveat=ranking_caveat(runs),
        verdicts=[(titles[n], verdict_lines(runs[n])) for n in ranked],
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
        is_marked = f"Software\0{SOFTWARE}".encode() in (content := file.read_bytes())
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
