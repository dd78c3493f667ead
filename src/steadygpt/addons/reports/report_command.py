"""`report`: a run's plots, and where its time went."""

from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Any

from steadygpt.addons.reports import report as contents
from steadygpt.addons.reports.explaining import first_epoch, steady_state, total_seconds
from steadygpt.addons.reports.history import History, read_history
from steadygpt.addons.reports.learning import faults
from steadygpt.addons.reports.pictures import draw
from steadygpt.errors import UserError
from steadygpt.runs.listing import is_run, runs_under, status_of
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import OF_THE_NEWEST, run_called
from steadygpt.support import display
from steadygpt.support.display import row
from steadygpt.support.places import Place, output_path, scrubbed

_OUTCOME = ("status", "step", "best_step", "best_val_loss", "best_val_bits_per_byte", "verdict")


def report(runs: list[str], *, output: str | None = None, json: bool = False) -> None:
    """Write report.html and its plots, and say how the run learned and where its time went.

    Example: steadygpt report lightning_logs/version_0

    Args:
        runs: Runs, finished or not, or a folder of them. Several are ranked and drawn together.
        output: The folder to write into, if not the first one named. For a remote run, a local one.
        json: Print one JSON object.
    """
    meant = [_runs_meant_by(name) for name in runs]
    histories = [read_history(name) for names in meant for name in names]
    for history in histories:  # an older run may have kept a secret
        history.record = scrubbed(history.record)
        history.record["status"] = status_of(history.run, history.record)
    pictures = draw(histories)
    folder = histories[0].run.path
    folder = output_path(output) if output else folder if meant[0] == runs[:1] else folder.parent
    if not Place.of(folder).is_local:
        folder = Path(f"{folder.name}_report")
    try:
        html = contents.write(folder, contents.page(histories), pictures)
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder} ({error.strerror}). Name another folder with --output."
        ) from None
    if json:
        files = {"report": str(html), "plots": [str(folder / f"{name}.png") for name in pictures]}
        print(dumps(files | {"runs": [_as_json(history) for history in histories]}))
        return
    if len(histories) > 1:
        print(display.table(*contents.ranking(histories)), end="\n\n")
    else:
        print(_summary(histories[0]), end="\n\n")
    if found := contents.findings(histories):
        lines = (display.wrapped(f"{label}: {text}" if label else text) for label, text in found)
        print(row("Learning", "\n".join(lines)), end="\n\n")
    if caveat := contents.ranking_caveat(histories):
        print(display.wrapped(caveat), end="\n\n")
    print(row("Report", display.short(html)))


def _runs_meant_by(name: str) -> list[str]:
    place = Place(name)
    is_named = name in OF_THE_NEWEST or run_called(name, takes="runs")
    if place.is_http or is_named or is_run(fetched(name, "none")):
        return [name]
    return [str(Place.of(run.path)) for run in runs_under(place.path())] or [name]


def _summary(history: History) -> str:
    lines = [row(label, text) for label, text in contents.overview(history).items()]
    if history.record.get("verdict"):
        verdict = "\n".join(map(display.wrapped, contents.verdict_lines(history)))
        lines.insert(0, row("Verdict", verdict) + "\n")
    if times := contents.time_rows(history):
        lines.append(row("Time", display.table([], times)))
    lines.append(row("Why", "\n".join(map(display.wrapped, contents.sentences(history)))))
    return "\n".join(lines)


def _as_json(history: History) -> dict[str, Any]:
    launches = history.launches
    return {
        "run": history.name,
        **{key: history.record.get(key) for key in _OUTCOME},
        "train_loss": history.logged.curves.get("train_loss", {}),
        "val_loss": history.logged.curves.get("val_loss", {}),
        "learning": [asdict(fault) for fault in faults(history)],
        "val_by_source": history.record.get("val_by_source", []),
        "seconds": total_seconds(history.epochs),
        "first_epoch_cause": first_epoch(launches[0]).cause if launches else None,
        "steady_state_cause": steady_state(history.epochs).cause if launches else None,
        "explanation": " ".join(contents.sentences(history)),
    }
