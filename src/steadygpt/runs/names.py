"""What a name on the command line stands for: a run, a path, or a model that an add-on knows.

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

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import CHECKPOINTS
from steadygpt.runs.listing import is_run, runs_under, status_of
from steadygpt.runs.record import read_record
from steadygpt.seams.models import Meaning, OpensModels
from steadygpt.support import display
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place

# What a command takes besides a run: nothing else, any folder of runs, or any model or tokenizer.
Takes = Literal["run", "runs", "model"]

OF_THE_NEWEST = ("last", "best")  # the newest run, or that checkpoint of it
HERE = Path()
# A folder with one of these files holds a model or a tokenizer, whether or not we can open it.
_FILES_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer.json", "merges.txt")
_TYPO_SIMILARITY = 0.8  # difflib's ratio, from which one name is taken for a typo of another

log = logging.getLogger(__name__)


def run_called(name: str, root: Path = HERE, takes: Takes = "run") -> RunFolder | None:
    """Return the run under `root` that the name stands for, or None if it means something else.

    A name is refused if it fits several things that the command could open. `takes` says what it
    can open: a "run", also a folder of "runs", or also a "model".
    """
    if Place(name).scheme or _is_spelled_as_path(name):
        return None
    runs = _runs_called(name, root)
    other_meanings = []
    is_path = _is_path_to_open(name, takes)
    if is_path:
        # A path that leads to the run of the same name is not a second meaning.
        runs = [run for run in runs if run.path.resolve() != Place(name).path().resolve()]
        kind = "the file" if Path(name).is_file() else "the folder"
        other_meanings.append(Meaning(typed=f"./{name}", description=kind))
    if takes == "model" and name in _short_model_names():
        other_meanings.append(_short_model_names()[name])
    _refuse_two_meanings(name, runs, other_meanings)

    if name in OF_THE_NEWEST and not is_path:  # `last` or `best`, and no path has that name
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
    return _model_path_in(run, name) if run else name


def require_model(name: str, root: Path = HERE, remedy: str = "") -> None:
    """Refuse a model's name unless it is a URL, an existing path, or known to an add-on.

    Call it for a name that is not a run's. `remedy` replaces the refusal's usual advice.
    """
    place = Place(name)
    if place.scheme:
        return
    with suppress(OSError):  # `exists` raises for a name that is too long to be a path
        if place.path().exists():
            return
    if any(addon.knows_model(name) for addon in seams.addons_with(OpensModels)):
        return

    # The name is unknown. It could be a Hugging Face model, which only the add-on `pretrained`
    # knows. In that case, if the add-on is missing, `require_addon` raises a more useful error.
    suggestion = did_you_mean(name, root, "model")
    owner = Path(name).parent  # if the name is read as OWNER/NAME
    # A hub name has at most one slash. It is more likely a path if OWNER is a folder here.
    is_owner_a_folder = len(owner.parts) == 1 and os.path.isdir(owner)
    is_plainly_path = len(owner.parts) > 1 or owner.name == LOGS or _is_spelled_as_path(name)
    may_be_hub_model = not (is_plainly_path or is_owner_a_folder or suggestion)
    if may_be_hub_model:
        what = f"There is no model at {place}, and a name of the Hugging Face hub"
        seams.require_addon("pretrained", what)
    remedy = remedy or (
        f"Name a run, a run folder like {LOGS}/version_0, a checkpoint, a Hugging Face folder "
        "or a model of the hub as OWNER/NAME."
    )
    if is_owner_a_folder:
        remedy += f" Since {owner} is a folder here, the hub was not asked."
    raise UserError(f"There is no model at {place}. {suggestion}{remedy}")


def did_you_mean(name: str, root: Path = HERE, takes: Takes = "run") -> str:
    """Suggest the run, model or path that a mistyped name is closest to, as "Did you mean X? ".

    Return "" if nothing is close. `takes` is what the command can open, and limits the suggestions.
    """
    if Place(name).scheme:
        return ""
    candidates = list(OF_THE_NEWEST)
    for run in runs_under(root / LOGS):
        candidates.append(run.path.name)
        candidates.append(_record_of(run).get("name") or run.path.name)
    if takes == "model":
        candidates += _short_model_names()
    similar_path = nearest_path(Place(name).path())
    if similar_path and _is_path_to_open(str(similar_path), takes):
        candidates.append(str(similar_path))
    nearest = difflib.get_close_matches(name, set(candidates) - {name}, n=1)
    return f"Did you mean {display.quoted(display.printable(nearest[0]))}? " if nearest else ""


def nearest_path(path: Path) -> Path | None:
    """Correct typos in a path, part by part, to a path that exists. None if a part has no match."""
    corrected = Path()
    for part in path.parts:
        if os.path.exists(corrected / part):
            corrected /= part
            continue
        try:
            names = os.listdir(corrected)
        except OSError:
            return None
        nearest = difflib.get_close_matches(part, names, n=1, cutoff=_TYPO_SIMILARITY)
        if not nearest:
            return None
        corrected /= nearest[0]
    return corrected


def holder_of(name: str, root: Path) -> RunFolder | None:
    """Return the run that has this `--name`, or None if it is free. Raise if several have it."""
    holders = _holders_of(name, root)
    _refuse_two_meanings(name, holders)
    return holders[0] if holders else None


def check_name(name: str, root: Path, resumed: RunFolder | None) -> None:
    """Refuse a `--name` that is reserved (`last`, `best`), malformed, or taken by another run."""
    if name in OF_THE_NEWEST or not name.strip() or not name.isprintable() or "://" in name:
        raise UserError(f"--name cannot be {name!r}. Choose a word of your own, like baseline.")
    holders = _holders_of(name, root)
    is_its_own_name = resumed and any(resumed.path.samefile(run.path) for run in holders)
    if holders and not is_its_own_name:
        other = display.short(holders[0].path)
        raise UserError(
            f"{other} is called {name} already. Choose another --name, or "
            f"resume that run with --ckpt_path {display.quoted(other)}."
        )


def _is_spelled_as_path(name: str) -> bool:
    return os.path.isabs(name) or name.startswith(("./", "../"))


def _is_path_to_open(name: str, takes: Takes) -> bool:
    """Tell whether the name, as a path, leads to something that the command could open.

    Only such a path makes a run's name ambiguous. A folder of texts with the same name does not.
    `takes` is what the command accepts: a "run", also a folder of "runs", or also a "model".
    """
    path = Place(name).path()
    with suppress(OSError):  # the checks below raise for a name that is too long to be a path
        if path.is_file() or is_run(path) or (path / CHECKPOINTS).exists():
            return True
        if takes == "model":
            return any((path / file).is_file() for file in _FILES_OF_A_MODEL)
        return takes == "runs" and path.is_dir() and bool(runs_under(path))
    return False


def _short_model_names() -> dict[str, Meaning]:
    """Collect the add-ons' names for models that a run could have too, like `gpt2`."""
    meanings: dict[str, Meaning] = {}
    for addon in seams.addons_with(OpensModels):
        meanings |= addon.short_names()
    return meanings


def _runs_called(name: str, root: Path) -> list[RunFolder]:
    """List the runs that answer to a name: as `last` or `best`, by folder, or by `--name`."""
    if name in OF_THE_NEWEST:
        newest = RunFolder.newest(root)
        return [newest] if newest else []
    runs = runs_under(root / LOGS)
    by_folder = [run for run in runs if run.path.name == name]
    by_name = [run for run in runs if _record_of(run).get("name") == name]
    # Prefer the runs that have a checkpoint or are still running. If every run of this name ended
    # without a checkpoint, take the newest.
    holders = [run for run in by_name if _holds_its_name(run)] or by_name[-1:]
    return _distinct(by_folder + holders)


def _holders_of(name: str, root: Path) -> list[RunFolder]:
    """List the runs that keep a new run from taking this `--name`."""
    by_name = [run for run in runs_under(root / LOGS) if _record_of(run).get("name") == name]
    return _distinct(filter(_holds_its_name, by_name))


def _holds_its_name(run: RunFolder) -> bool:
    """Tell whether a run reserves its `--name`. A run that ended with no checkpoint does not."""
    return _training_folder(run).has_checkpoint() or status_of(run, _record_of(run)) == "running"


def _training_folder(run: RunFolder) -> RunFolder:
    """Return the folder in which a run trains.

    A remote run has two local copies, one for reading and one for training, and `run` may be
    either. A local run has only one folder, which is returned as it is.
    """
    place = Place.of(run.path)  # for either copy of a remote run, this is the run's URL
    return RunFolder(place.path())  # a URL's `path` is the copy for training


def _distinct(runs: Iterable[RunFolder]) -> list[RunFolder]:
    """List each run once, so that a symbolic link to a run does not count as a second run.

    A remote run is returned as its copy for training, even if its copy for reading was given.
    """
    by_folder = {run.path.resolve(): _training_folder(run) for run in runs}
    return list(by_folder.values())


def _record_of(run: RunFolder) -> dict[str, Any]:
    """Read the run's `run.json`. Return {} if its format is too new for this steadygpt to read."""
    with suppress(UserError):
        return read_record(run)
    return {}


def _model_path_in(run: RunFolder, name: str) -> str:
    """Return the path of the run's `last.ckpt` for the name `last`, and else that of the run."""
    is_remote = Place.of(run.path).is_storage
    # Pruning may have deleted `last.ckpt`. A remote run is assumed to have it, without a fetch.
    has_last = is_remote or run.last.exists()
    path = run.last if name == "last" and has_last else run.path
    return str(Place.of(path))  # for a remote run, this is the URL


def _refuse_two_meanings(
    name: str, runs: list[RunFolder], other_meanings: Iterable[Meaning] = ()
) -> None:
    """Refuse a name that stands for several things, and say how to name each one alone."""
    meanings = []
    for run in runs:
        path = Place(_model_path_in(run, name)).path()
        step = _record_of(run).get("step")
        description = "a run" if step is None else f"a run, at step {step:,}"
        meanings.append(Meaning(display.short(path), description))
    meanings += other_meanings
    if len(meanings) > 1:
        lines = [f"{name} has {len(meanings)} meanings here. Say which you mean:"]
        lines += [f"  {display.quoted(typed)}   ({description})" for typed, description in meanings]
        raise UserError("\n".join(lines))
