"""Finding the checkpoint that a command starts from."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint, read_best, read_checkpoint, read_latest
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import LAST
from steadygpt.runs.locating import fetched, pulled
from steadygpt.runs.names import OF_THE_NEWEST, did_you_mean, run_called
from steadygpt.runs.pruning import with_final_limits
from steadygpt.runs.settings import NETWORK_SETTINGS, Change, flatten, is_same, on_resume
from steadygpt.settings import RULES
from steadygpt.support import display
from steadygpt.support.declaring import OnResume
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place, is_copy

_FROM_THE_BASE = (
    *(f"model.{name}" for name in (*NETWORK_SETTINGS, "max_context_length")),
    "data.tokenizer",
)
_FROM_THE_DATA = [key for key, rule in RULES.items() if rule.is_from_text]  # where they are null

log = logging.getLogger(__name__)


def find_checkpoint(ckpt_path: str, root: Path, *, latest: bool, writes: bool) -> Checkpoint:
    """A run folder stands for its `latest` checkpoint, or else for its best."""
    is_of_the_newest = ckpt_path in OF_THE_NEWEST
    if is_of_the_newest and not RunFolder.newest(root):
        raise UserError(
            f"--ckpt_path {ckpt_path} found no run with a checkpoint in "
            f"{display.short(root / LOGS)}. Name a file, set --trainer.default_root_dir, or "
            "use --auto_resume to start a run if there is none."
        )
    if is_of_the_newest:
        latest = ckpt_path == "last"
    named = run_called(ckpt_path, root)
    name = named.path if named else ckpt_path
    path = pulled(name) if writes else fetched(name, "all" if latest else "one")
    if not os.path.exists(path) and (hint := did_you_mean(ckpt_path, root)):
        raise UserError(f"There is no checkpoint at {Place(ckpt_path)}. {hint.rstrip()}")
    run = RunFolder.holding(path) if path.name == LAST and path.exists() else RunFolder(path)
    if latest and run and (run.last.exists() or run.top_k()):
        return with_final_limits(read_latest(run))
    return read_best(path) if path.is_dir() else read_checkpoint(path)


def parent_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a branch records of where it began."""
    run = RunFolder.holding(checkpoint.path)
    names = {"run": run and _full_name(run.path), "checkpoint": _full_name(checkpoint.path)}
    return names | {"step": checkpoint.step}


def _full_name(path: Path) -> str:
    return str(Place.of(path.absolute()))


@dataclass
class Experiment:
    """What a command with `--auto_resume` asks for. The settings are by their dotted keys."""

    settings: dict[str, Any]
    stated: set[str]
    defaults: dict[str, Any]
    criteria: dict[str, str | None]  # by which add-ons choose settings

    @property
    def is_chosen(self) -> bool:
        """Whether an add-on fills in the settings that are not stated."""
        return any(self.criteria.values())

    def run_in(self, root: Path) -> RunFolder | None:
        """The newest that is this experiment. A run comes before its branches."""
        if not (self.is_chosen or any(map(_is_of_the_experiment, self.stated))):
            return RunFolder.newest(root)  # nothing tells one from another

        def branches_last() -> Iterator[tuple[RunFolder, Checkpoint]]:
            branches = []
            for run, checkpoint in _runs_in(root):
                if checkpoint.ours.get("parent"):
                    branches.append((run, checkpoint))
                else:
                    yield run, checkpoint
            yield from branches

        return self._choose(branches_last())

    def branch_in(self, root: Path, ckpt_path: str) -> RunFolder | None:
        """The branch that this command has made before. Its parent's checkpoint may be gone."""
        is_named = ckpt_path not in OF_THE_NEWEST and not Place(ckpt_path).is_http
        called = run_called(ckpt_path, root) if is_named else None
        named = _full_name(called.path if called else Place(ckpt_path).path()) if is_named else None

        def branches() -> Iterator[tuple[RunFolder, Checkpoint]]:
            for run, checkpoint in _runs_in(root):
                parent = checkpoint.ours.get("parent")
                if not (parent or named):
                    return  # this is the run that `last` means
                if parent and named in (None, parent["run"], parent["checkpoint"]):
                    yield run, checkpoint

        return self._choose(branches())

    def _choose(self, runs: Iterator[tuple[RunFolder, Checkpoint]]) -> RunFolder | None:
        nearest, others = None, []
        for run, checkpoint in runs:
            if not (found := self._differences(checkpoint)):
                return run
            if decisive := [each for each in found if on_resume(each.key) is not OnResume.CHECKED]:
                others.append(f"{display.short(run.path)} ({'; '.join(map(str, decisive[:3]))})")
            else:
                nearest = nearest or run
        if others and not nearest:
            log.info(
                "Starting a new run, since this is not the experiment of %s. To go on with that "
                "run under new settings, name it with --ckpt_path.",
                display.first_and_more(others),
            )
        return nearest

    def _differences(self, checkpoint: Checkpoint) -> list[Change]:
        """What neither command stated was left to a default, an add-on or a base model."""
        request = checkpoint.ours.get("request", {})
        saved = self.defaults | flatten(checkpoint.ours.get("settings", {}))
        keys = {key for key in self.stated.union(request.get("stated", ())) if key in self.settings}
        if self.settings.get("model.init_from"):
            keys -= {*_FROM_THE_BASE}
        if self.settings.get("model.init_from") == "auto" and "model.init_from" in request.get(
            "stated", ()
        ):
            keys -= {"model.init_from"}
        if isinstance(self.settings["seed_everything"], bool):  # it is drawn
            keys -= {"seed_everything"}
        if self.is_chosen:  # it chooses what is null, and fits the average to the length
            keys -= {"averaging.last", *(k for k in self.stated if self.settings.get(k) is None)}
        keys -= {key for key in _FROM_THE_DATA if self.settings.get(key) is None}
        found = [
            Change(key, saved.get(key), self.settings[key])
            for key in sorted(filter(_is_of_the_experiment, keys))
            if not is_same(saved.get(key), self.settings[key])
        ]
        for name, criterion in self.criteria.items():
            if criterion and request.get(name, criterion) != criterion:
                found.insert(0, Change(name, request[name], criterion))
        return found


def _is_of_the_experiment(key: str) -> bool:
    return on_resume(key) not in (OnResume.FREE, OnResume.NOT_KEPT)


def _runs_in(root: Path) -> Iterator[tuple[RunFolder, Checkpoint]]:
    """Each with a checkpoint that has its settings. Looking changes no run."""
    for run in RunFolder.all_in(root):
        copy = RunFolder(fetched(run.last, "one").parent.parent) if is_copy(run.path) else run
        file = next(each for each in (copy.last, *copy.top_k(), copy.good) if each.exists())
        yield run, read_checkpoint(file, verify=False).without_tensors()
