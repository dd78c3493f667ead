"""What a name on the command line stands for: a run, a path, or a model of the hub.

A run answers to its `--name` and to its folder's name, like `version_0`. A name with two meanings
is refused, since either guess could score, or train on, the wrong model.
"""

import difflib
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from steadygpt.addons.pretrained import hub
from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import CHECKPOINTS
from steadygpt.runs.listing import is_run, runs_under, status_of
from steadygpt.runs.record import read_record
from steadygpt.support import display
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place

# What a command takes besides a run: nothing else, any folder of runs, or any model or tokenizer.
Takes = Literal["run", "runs", "model"]

OF_THE_NEWEST = ("last", "best")  # the newest run, or that checkpoint of it
HERE = Path()
_FILES_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer.json", "merges.txt")

log = logging.getLogger(__name__)


def run_called(name: str, root: Path = HERE, takes: Takes = "run") -> RunFolder | None:
    """Return the run under `root` that the name stands for, or None if it means something else."""
    if Place(name).scheme or os.path.isabs(name) or name.startswith(("./", "../")):
        return None
    is_path = _is_path(name, takes)
    runs = _runs_called(name, root)
    if is_path:  # which may be that very run
        runs = [run for run in runs if run.path.resolve() != Place(name).path().resolve()]
    hub_name = hub.BARE_NAMES.get(name) if takes == "model" else None
    _refuse_two_meanings(name, runs, is_path, hub_name)
    if name in OF_THE_NEWEST and not is_path:
        if not runs:
            raise UserError(
                f"{name} found no run with a checkpoint in {display.short(root / LOGS)}. "
                "Name a run folder or a file, or train a model with fit."
            )
        log.info("The newest run is %s.", display.short(runs[0].path))
    return runs[0] if runs else None


def model_path(name: str, root: Path = HERE) -> str:
    """Return the path that a run's name, `last` or `best` stands for. Any other name stays."""
    run = run_called(name, root, "model")
    return _as_model(name, run) if run else name


def require_model(name: str, root: Path = HERE, remedy: str = "") -> None:
    """Refuse a name that is no run's, if it is not a URL, a path or a hub name either."""
    place = Place(name)
    if place.scheme or hub.is_hub_name(name):
        return
    with suppress(OSError):  # too long for a path
        if place.path().exists():
            return
    remedy = remedy or (
        f"Name a run, a run folder like {LOGS}/version_0, a checkpoint, a Hugging Face folder "
        "or a model of the hub as OWNER/NAME."
    )
    owner = Path(name).parent
    if len(owner.parts) == 1 and os.path.isdir(owner):
        remedy += f" Since {owner} is a folder here, the hub was not asked."
    raise UserError(f"There is no model at {place}. {did_you_mean(name, root, 'model')}{remedy}")


def did_you_mean(name: str, root: Path = HERE, takes: Takes = "run") -> str:
    """Offer the nearest name or path, in a sentence that ends in a space, or return nothing."""
    if Place(name).scheme:
        return ""
    known = list(OF_THE_NEWEST)
    for run in runs_under(root / LOGS):
        known += [run.path.name, _record_of(run).get("name") or run.path.name]
    if takes == "model":
        known += hub.BARE_NAMES
    path = hub.nearest_path(Place(name).path())
    if path and _is_path(str(path), takes):
        known.append(str(path))
    nearest = difflib.get_close_matches(name, set(known) - {name}, n=1)
    return f"Did you mean {display.quoted(display.printable(nearest[0]))}? " if nearest else ""


def holder_of(name: str, root: Path) -> RunFolder | None:
    """Return the run that has taken this `--name`."""
    holders = _holders_of(name, root)
    _refuse_two_meanings(name, holders)
    return holders[0] if holders else None


def check_name(name: str, root: Path, own: RunFolder | None) -> None:
    """Refuse a `--name` that cannot be typed, or that another run than `own` has."""
    if name in OF_THE_NEWEST or not name.strip() or not name.isprintable() or "://" in name:
        raise UserError(f"--name cannot be {name!r}. Choose a word of your own, like baseline.")
    holders = _holders_of(name, root)
    if holders and not (own and any(own.path.samefile(run.path) for run in holders)):
        other = display.short(holders[0].path)
        raise UserError(
            f"{other} is called {name} already. Choose another --name, or "
            f"resume that run with --ckpt_path {display.quoted(other)}."
        )


def _is_path(name: str, takes: Takes) -> bool:
    """Whether the name leads to something that the command could open.

    A folder of texts that has a run's name is no second meaning.
    """
    path = Place(name).path()
    with suppress(OSError):  # too long for a path
        if path.is_file() or is_run(path) or (path / CHECKPOINTS).exists():
            return True
        if takes == "model":
            return any((path / file).is_file() for file in _FILES_OF_A_MODEL)
        return takes == "runs" and path.is_dir() and bool(runs_under(path))
    return False


def _runs_called(name: str, root: Path) -> list[RunFolder]:
    if name in OF_THE_NEWEST:
        newest = RunFolder.newest(root)
        return [newest] if newest else []
    runs = runs_under(root / LOGS)
    named = [run for run in runs if _record_of(run).get("name") == name]
    named = [run for run in named if _holds_its_name(run)] or named[-1:]
    return _distinct([*(run for run in runs if run.path.name == name), *named])


def _holders_of(name: str, root: Path) -> list[RunFolder]:
    named = (run for run in runs_under(root / LOGS) if _record_of(run).get("name") == name)
    return _distinct(filter(_holds_its_name, named))


def _holds_its_name(run: RunFolder) -> bool:
    """A run that ended before its first checkpoint has left its name free."""
    return _for_writing(run).has_checkpoint() or status_of(run, _record_of(run)) == "running"


def _for_writing(run: RunFolder) -> RunFolder:
    """Of a remote run, the copy that it trains in, and not one that is for reading."""
    return RunFolder(Place.of(run.path).path())


def _distinct(runs: Iterable[RunFolder]) -> list[RunFolder]:
    """A link to a run is not a second run."""
    by_folder = {run.path.resolve(): _for_writing(run) for run in runs}
    return list(by_folder.values())


def _record_of(run: RunFolder) -> dict[str, Any]:
    with suppress(UserError):  # a later version has written it
        return read_record(run)
    return {}


def _as_model(name: str, run: RunFolder) -> str:
    is_remote = Place.of(run.path).is_storage
    has_last = is_remote or run.last.exists()  # pruning may have left the best alone
    return str(Place.of(run.last if name == "last" and has_last else run.path))


def _refuse_two_meanings(
    name: str, runs: list[RunFolder], is_path: bool = False, hub_name: str | None = None
) -> None:
    meanings = []  # how to say each, and what it is
    for run in runs:
        step = _record_of(run).get("step")
        kind = "a run" if step is None else f"a run, at step {step:,}"
        meanings.append((display.short(Place(_as_model(name, run)).path()), kind))
    if is_path:
        meanings.append((f"./{name}", "the file" if Path(name).is_file() else "the folder"))
    if hub_name:
        meanings.append((hub_name, "the model of the Hugging Face hub"))
    if len(meanings) > 1:
        lines = [f"  {display.quoted(typed)}   ({kind})" for typed, kind in meanings]
        raise UserError(
            "\n".join([f"{name} has {len(meanings)} meanings here. Say which you mean:", *lines])
        )
