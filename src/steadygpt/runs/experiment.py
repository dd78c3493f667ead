"""`--auto_resume`: finding the run that the same command has begun before.

An experiment is the settings that make one run differ from another, like the network's size, unlike
how often it logs. A stated setting is one that the user gave. A branch is a new run that goes on
from another run's checkpoint. A checkpoint's `request` says what its command asked for.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.runs.checkpoint import Checkpoint, read_checkpoint
from steadygpt.runs.finding import full_name
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import OF_THE_NEWEST, run_called
from steadygpt.runs.restoring import is_same
from steadygpt.runs.settings import NETWORK_SETTINGS, Change, flatten, on_resume
from steadygpt.settings import RULES
from steadygpt.support import display
from steadygpt.support.declaring import OnResume
from steadygpt.support.places import Place

# A run that starts from another model, by `model.init_from`, takes these from that model.
_KEYS_FROM_THE_BASE = {
    *(f"model.{name}" for name in NETWORK_SETTINGS),
    "model.max_context_length",
    "data.tokenizer",
}
_KEYS_FROM_THE_TEXT = {key for key, rule in RULES.items() if rule.is_from_text}  # if they are null

Runs = Iterator[tuple[RunFolder, Checkpoint]]  # each with a checkpoint that has its settings

log = logging.getLogger(__name__)


@dataclass
class Experiment:
    """What a command with `--auto_resume` asks for. The settings are by their dotted keys."""

    settings: dict[str, Any]
    stated: set[str]
    defaults: dict[str, Any]
    criteria: dict[str, str | None]  # by which add-ons choose settings, like a time budget

    @property
    def addon_fills_settings(self) -> bool:
        """Whether an add-on fills in the settings that are not stated."""
        return any(self.criteria.values())

    def run_in(self, root: Path) -> RunFolder | None:
        """Return the newest run with this command's settings, for `--auto_resume` to continue.

        A run that started afresh is preferred to a branch from another run's checkpoint. None means
        that no run matches.
        """
        states_an_experiment = any(_tells_experiments_apart(key) for key in self.stated)
        if not (self.addon_fills_settings or states_an_experiment):
            return RunFolder.newest(root)  # the command asks for nothing, so any run matches
        return self._first_match(_with_branches_last(_runs_in(root)))

    def branch_in(self, root: Path, ckpt_path: str) -> RunFolder | None:
        """Return the branch that this command has made from `ckpt_path` before, or None.

        The parent is matched by its name, since its files may be gone.
        """
        # `last`, `best` and an http(s) URL cannot be matched with the parent that a branch has
        # recorded. For these, try the newest branches.
        if ckpt_path in OF_THE_NEWEST or Place(ckpt_path).is_http:
            return self._first_match(_newest_branches(root))
        named_run = run_called(ckpt_path, root)
        parent_path = named_run.path if named_run else Place(ckpt_path).path()
        return self._first_match(_branches_of(full_name(parent_path), root))

    def _first_match(self, runs: Runs) -> RunFolder | None:
        """Return the first run with this experiment's settings, or log why there is none.

        If no run matches exactly, the first near match is returned. A near match differs only in
        settings that a resume checks by their effect. For example, the text's path may differ,
        since a resume checks that the tokens are the same.
        """
        near_match = None
        mismatches = []
        for run, checkpoint in runs:
            differences = self._differences(checkpoint)
            if not differences:
                return run
            decisive = [
                str(change)
                for change in differences
                if on_resume(change.key) is not OnResume.CHECKED
            ]
            if decisive:
                mismatches.append(f"{display.short(run.path)} ({'; '.join(decisive[:3])})")
            elif not near_match:
                near_match = run
        if mismatches and not near_match:
            log.info(
                "Starting a new run, since this is not the experiment of %s. To go on with that "
                "run under new settings, name it with --ckpt_path.",
                display.first_and_more(mismatches),
            )
        return near_match

    def _differences(self, checkpoint: Checkpoint) -> list[Change]:
        """List the ways in which a checkpoint's run is another experiment than this."""
        # What the run's own command asked for: its criteria, and under `stated` the keys it gave.
        run_request = checkpoint.extras.get("request", {})
        differences = []
        # Compare the criteria by which add-ons choose settings, like a time budget. A criterion
        # that the run did not record counts as equal.
        for name, criterion in self.criteria.items():
            if criterion and run_request.get(name, criterion) != criterion:
                differences.append(Change(name, run_request[name], criterion))
        saved = self.defaults | flatten(checkpoint.extras.get("settings", {}))
        for key in self._compared_keys(set(run_request.get("stated", ()))):
            if not is_same(saved.get(key), self.settings[key]):
                differences.append(Change(key, saved.get(key), self.settings[key]))
        return differences

    def _compared_keys(self, stated_by_run: set[str]) -> list[str]:
        """Return the keys of the settings by which this command is compared with a run.

        These are the keys that this command or the run's command stated. A key whose value a run
        fills in itself is left out, since its saved value would never match the command's.
        """
        keys = (self.stated | stated_by_run) & self.settings.keys()
        null_keys = {key for key in keys if self.settings[key] is None}
        keys -= null_keys & _KEYS_FROM_THE_TEXT  # a run derives these from its text
        init_from = self.settings.get("model.init_from")
        if init_from:
            keys -= _KEYS_FROM_THE_BASE  # a run takes these from the model that it starts from
        if init_from == "auto" and "model.init_from" in stated_by_run:
            keys.discard("model.init_from")  # the run has saved the model that "auto" chose
        if isinstance(self.settings["seed_everything"], bool):  # then the seed is random
            keys.discard("seed_everything")
        if self.addon_fills_settings:
            keys -= null_keys & self.stated
            keys.discard("averaging.last")  # `--budget` may turn on weight averaging
        return sorted(key for key in keys if _tells_experiments_apart(key))


def _tells_experiments_apart(key: str) -> bool:
    """Tell whether another value of this setting makes another experiment.

    It does not for a setting that a resume may change freely, or that a run does not keep.
    """
    return on_resume(key) not in (OnResume.FREE, OnResume.NOT_KEPT)


def _runs_in(root: Path) -> Runs:
    """Yield each run, the newest first, with one of its checkpoints. Looking changes no run."""
    for run in RunFolder.all_in(root):
        # Of a remote run, one checkpoint is fetched. A local run's path comes back as it is.
        local_last = fetched(run.last, "one")  # RUN/checkpoints/last.ckpt
        local_run = RunFolder(local_last.parent.parent)
        files = (local_run.last, *local_run.top_k(), local_run.good)
        # `all_in` yields only runs that have a checkpoint. Any one of the files will do.
        file = next(file for file in files if file.exists())
        yield run, read_checkpoint(file, verify=False).without_tensors()


def _with_branches_last(runs: Runs) -> Runs:
    """Yield the runs that started afresh, and then those that branched from another run."""
    branches = []
    for run, checkpoint in runs:
        if checkpoint.extras.get("parent"):
            branches.append((run, checkpoint))
        else:
            yield run, checkpoint
    yield from branches


def _newest_branches(root: Path) -> Runs:
    """Yield branches from the newest down, and stop at the first run that is not a branch.

    That run is the parent that `--ckpt_path last` meant when the newer branches were made.
    """
    for run, checkpoint in _runs_in(root):
        if not checkpoint.extras.get("parent"):
            return
        yield run, checkpoint


def _branches_of(parent_name: str, root: Path) -> Runs:
    """Yield the branches that began from the run or the checkpoint of this full name."""
    for run, checkpoint in _runs_in(root):
        parent = checkpoint.extras.get("parent")
        if parent and parent_name in (parent["run"], parent["checkpoint"]):
            yield run, checkpoint
