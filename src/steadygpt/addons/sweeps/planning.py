"""Planning a sweep: each trial's arguments are checked, and it gets a folder. Nothing is trained.

A folder is named by a hash of the settings and inputs, so a sweep finds the trials that it has run
before. No name depends on a secret, so a URL that is signed anew finds them too.

A *trial* is one run of the sweep. A *group* is the trials that differ only in their seed.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml

from steadygpt import seams
from steadygpt.addons.sweeps import varying
from steadygpt.addons.sweeps.inputs import input_hashes, watch_inputs
from steadygpt.addons.sweeps.trials import Trial
from steadygpt.addons.sweeps.varying import Combination
from steadygpt.cli.hardware import settle_device
from steadygpt.cli.processes import processes_of
from steadygpt.cli.request import Request, read_request, seed_of, stated_models
from steadygpt.cli.resolve import settle
from steadygpt.data import cache
from steadygpt.errors import UserError
from steadygpt.runs.settings import flatten
from steadygpt.settings import SEED
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place, scrubbed

if TYPE_CHECKING:
    from steadygpt.addons.budget.budget import Budget

_HASH_LENGTH = 6  # in a folder's name


@dataclass
class PlannedGroup:
    """The trials of one combination of the varied settings, one for each seed."""

    settings: Combination  # as they are shown, without secrets
    trials: list[Trial]


@dataclass
class SweepPlan:
    """The trials of a sweep, and what they need of the machine."""

    groups: list[PlannedGroup]
    folder: Path
    device: torch.device
    processes: int  # the most that any trial has
    is_timed: bool  # whether any trial has a budget in seconds

    @property
    def trials(self) -> list[Trial]:
        """The trials of all groups, in the order in which they start."""
        trials = []
        for group in self.groups:
            trials += group.trials
        return trials


@dataclass
class _CheckedFit:
    """The `fit` command of one group, once it has been parsed and checked."""

    arguments: list[str]
    request: Request
    settings: dict[str, Any]  # as a run would store them
    device: torch.device | None
    is_timed: bool
    root: Path  # the user's trainer.default_root_dir


def plan_sweep(fit_arguments: list[str], varied: dict[str, list[str]], seeds: int) -> SweepPlan:
    """Plan a trial for each seed and each combination of the varied settings.

    `varied` has the values that `--vary` lists for each setting. `seeds` is how many seeds each
    gets.
    """
    combinations = varying.combinations_of(varied)
    # For each setting, how each of its values is shown: without any secret.
    shown_values = {key: varying.display_names(key, values) for key, values in varied.items()}
    folder_name = _sweep_folder_name(fit_arguments, list(varied))

    groups: list[PlannedGroup] = []
    processes = 1
    is_timed = False
    for combination in combinations:
        fit = _check_fit(varying.arguments_for(combination, fit_arguments, combinations))
        if not groups:  # trainer.default_root_dir cannot be varied, so take the first one's
            folder = fit.root / LOGS / folder_name
        # A setting that does not apply here, like SGD's momentum under adamw, has the value "n/a".
        # That has no entry in `shown_values`, and is shown as it is.
        shown_settings = {
            key: shown_values[key].get(value, value) for key, value in combination.items()
        }
        groups.append(_plan_group(fit, shown_settings, folder, seeds))
        processes = max(processes, processes_of(fit.request.config, fit.device))
        is_timed = is_timed or fit.is_timed
    assert fit.device  # only the `review` command, checking for another machine, leaves it None
    return SweepPlan(groups, folder, fit.device, processes, is_timed)


def parse_budget(typed: str, flag: str) -> "Budget":
    """Read the time or the FLOPs that were given to `flag`.

    The parser belongs to the add-on `budget`. Without that add-on, the flag is refused.
    """
    seams.require_addon("budget", flag)
    from steadygpt.addons.budget.budget import Budget

    return Budget.parse(typed)


def _sweep_folder_name(fit_arguments: list[str], varied_keys: list[str]) -> str:
    """Name a sweep's folder by a hash of its varied keys and its arguments, without secrets."""
    # Write --key=value as two words, so that each value follows its flag.
    words = []
    for argument in fit_arguments:
        words += argument.split("=", 1) if argument.startswith("--") else [argument]

    public_words = []
    # The flag before a value tells whether that value is a secret.
    for previous_word, word in pairwise(["", *words]):
        public_words.append(varying.without_secrets(previous_word.lstrip("-"), word))
    return f"sweep_{cache.key(public_words, varied_keys)[:_HASH_LENGTH]}"


def _check_fit(arguments: list[str]) -> _CheckedFit:
    """Parse and validate arguments as `fit` will, but without reading any text.

    Also pin the seed and the paths of any named models, so that the trials can be repeated.
    """
    request = read_request("fit", arguments)
    config = request.config

    # The user may give a model by a run's name. A trial has a root folder of its own, in which that
    # name would not be found, so the trial gets the model's path.
    model_flags = [f"--{key}={path}" for key, path in stated_models(request).items()]

    # `true` and `false` ask for a random seed, which would differ each time that the sweep is run.
    is_seed_random = isinstance(config.seed_everything, bool)
    config.seed_everything = SEED if is_seed_random else seed_of(request)

    is_timed = False
    if config.get("budget"):
        # `--budget`, a limit on time or FLOPs, chooses some settings once the trial starts. So skip
        # the full check below, which would test the user's values against defaults that won't hold.
        is_timed = bool(parse_budget(config.budget, "--budget").seconds)
        settings = request.settings()
        device = settle_device(config, "fit")
    else:
        start = settle(request)  # completes the config, and checks it
        settings = start.stored
        device = start.device

    root = Place(str(config.trainer.default_root_dir or "."))  # a path or a URL
    if not root.is_local:
        raise UserError("A sweep is kept on this machine. Name a local trainer.default_root_dir.")
    return _CheckedFit(arguments + model_flags, request, settings, device, is_timed, root.path())


def _plan_group(
    fit: _CheckedFit, shown_settings: Combination, sweep_folder: Path, seeds: int
) -> PlannedGroup:
    """Plan a trial for each seed of one combination of settings.

    `shown_settings` are just the varied ones, as displayed. The folder's name has a hash of all
    settings and input files, so a repeated sweep finds its earlier trials unless those changed.
    """
    config = fit.request.config
    # A URL's password or signature is needed to open and hash what the trials will read.
    config_yaml = fit.request.parser.dump(config, skip_validation=True)
    settings_with_secrets = flatten(yaml.safe_load(config_yaml))

    # The hash leaves out secrets, and the seed, since each seed has a folder inside the group's.
    hashed_settings = scrubbed(fit.settings) | {
        "budget": config.get("budget"),
        "seed_everything": None,
    }
    full_digest = cache.key(hashed_settings, input_hashes(settings_with_secrets), shown_settings)
    digest = full_digest[:_HASH_LENGTH]
    name = varying.folder_name_of(shown_settings)
    group_folder = sweep_folder / (f"{name}_{digest}" if name else digest)

    label = varying.label_of(shown_settings)
    # With this, the sweep later notices a config, text or source file that was edited meanwhile.
    is_unchanged = watch_inputs(settings_with_secrets, fit.arguments)
    first_seed = config.seed_everything
    trials = [
        Trial(
            label=f"{label}, seed {seed}" if label else f"seed {seed}",
            arguments=[*fit.arguments, f"--seed_everything={seed}"],
            root=group_folder / f"seed={seed}",
            is_unchanged=is_unchanged,
        )
        for seed in range(first_seed, first_seed + seeds)
    ]
    return PlannedGroup(shown_settings, trials)
