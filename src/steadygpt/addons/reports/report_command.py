"""`report`: a run's plots, and where its time went."""

from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Any

from steadygpt.addons.reports.charts import charts_of
from steadygpt.addons.reports.explaining import (
    explain_first_epoch,
    explain_steady_state,
    total_seconds,
)
from steadygpt.addons.reports.history import History, read_history
from steadygpt.addons.reports.learning import faults
from steadygpt.addons.reports.pages import write_page
from steadygpt.addons.reports.pictures import draw
from steadygpt.addons.reports.ranking import ranking_caveat, ranking_table
from steadygpt.addons.reports.report import (
    findings,
    overview,
    report_page,
    time_rows,
    time_sentences,
    verdict_lines,
)
from steadygpt.errors import UserError
from steadygpt.runs.listing import is_run, runs_under, status_of
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import OF_THE_NEWEST, run_called
from steadygpt.support import display
from steadygpt.support.display import row
from steadygpt.support.places import Place, output_path, scrubbed

# The entries of `run.json` that `--json` repeats.
_OUTCOME = ("status", "step", "best_step", "best_val_loss", "best_val_bits_per_byte", "verdict")


def report(runs: list[str], *, output: str | None = None, json: bool = False) -> None:
    """Write report.html and its plots, and say how the run learned and where its time went.

    Example: steadygpt report lightning_logs/version_0

    Args:
        runs: Runs, finished or not, or a folder of them. Several are ranked and drawn together.
        output: The folder to write into, if not the first one named. For a remote run, a local one.
        json: Print one JSON object.
    """
    run_names = []
    for name in runs:
        run_names += _runs_meant_by(name)
    histories = [_read_for_report(name) for name in run_names]

    charts = charts_of(histories)
    pictures = draw(charts)
    # `_runs_meant_by` returns a run's name unchanged, and replaces a folder by the runs inside it.
    is_folder_of_runs = run_names[0] != runs[0]
    folder = _output_folder(output, histories[0], is_folder_of_runs)
    try:
        page = write_page(folder, report_page(histories, charts), pictures)
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder} ({error.strerror}). Name another folder with --output."
        ) from None

    if json:
        plots = [str(folder / f"{name}.png") for name in pictures]
        run_objects = [_run_as_json(history) for history in histories]
        print(dumps({"report": str(page), "plots": plots, "runs": run_objects}))
    else:
        _print_report(histories, page)


def _runs_meant_by(name: str) -> list[str]:
    """Expand a folder of runs into the runs in it. Any other name is returned as it is."""
    place = Place(name)  # parses a path or a URL
    is_keyword = name in OF_THE_NEWEST  # "last" or "best"
    # This looks up a `--name`. With `takes="runs"`, it refuses one that a folder of runs has too.
    is_name_of_run = is_keyword or run_called(name, takes="runs")
    # An http URL cannot be listed. `fetched` gives a local path, and downloads what is remote.
    if place.is_http or is_name_of_run or is_run(fetched(name, checkpoints="none")):
        return [name]
    # `Place.of` turns the cached copy of a remote run back into its URL.
    runs_inside = [str(Place.of(run.path)) for run in runs_under(place.path())]
    return runs_inside or [name]  # for a folder without runs, `read_history` raises the error


def _read_for_report(name: str) -> History:
    """Read a run's history, with secrets masked and its status brought up to date."""
    history = read_history(name)
    # A record from an older release may hold a secret, like a token in a URL.
    history.record = scrubbed(history.record)
    # A run that was killed could not update the status in its record.
    history.record["status"] = status_of(history.run, history.record)
    return history


def _output_folder(output: str | None, first_run: History, is_folder_of_runs: bool) -> Path:
    """Choose where to write: in `--output`, in the first run, or beside the runs of a folder."""
    if output:
        folder = output_path(output)
    elif is_folder_of_runs:
        folder = first_run.run.path.parent
    else:
        folder = first_run.run.path
    # If `folder` is only the cached copy of a remote one, write to `./NAME_report` instead.
    return folder if Place.of(folder).is_local else Path(f"{folder.name}_report")


def _print_report(runs: list[History], page: Path) -> None:
    """Print one run's summary or the ranking of several, any faults, and where the page is."""
    if len(runs) > 1:
        print(display.table(*ranking_table(runs)), end="\n\n")
    else:
        print(_summary(runs[0]), end="\n\n")

    fault_texts = [f"{label}: {text}" if label else text for label, text in findings(runs)]
    if fault_texts:
        print(row("Learning", _wrapped(fault_texts)), end="\n\n")
    caveat = ranking_caveat(runs)
    if caveat:
        print(display.wrapped(caveat), end="\n\n")
    print(row("Report", display.short(page)))


def _summary(run: History) -> str:
    """Lay out how good a run's model is (its verdict), its main facts, and where its time went."""
    rows = []
    if run.record.get("verdict"):
        rows.append(row("Verdict", _wrapped(verdict_lines(run))) + "\n")
    rows += [row(label, text) for label, text in overview(run)]
    times = time_rows(run)
    if times:
        rows.append(row("Time", display.table([], times)))
    rows.append(row("Why", _wrapped(time_sentences(run))))
    return "\n".join(rows)


def _wrapped(paragraphs: list[str]) -> str:
    return "\n".join(display.wrapped(paragraph) for paragraph in paragraphs)


def _run_as_json(run: History) -> dict[str, Any]:
    """Return what `--json` says of one run."""
    launches = run.launches
    return {
        "run": run.name,
        **{key: run.record.get(key) for key in _OUTCOME},
        "train_loss": run.logged.curves.get("train_loss", {}),
        "val_loss": run.logged.curves.get("val_loss", {}),
        "learning": [asdict(fault) for fault in faults(run)],
        "val_by_source": run.record.get("val_by_source", []),
        "seconds": total_seconds(run.epochs),
        "first_epoch_cause": explain_first_epoch(launches[0]).cause if launches else None,
        "steady_state_cause": explain_steady_state(run.epochs).cause if launches else None,
        "explanation": " ".join(time_sentences(run)),
    }
