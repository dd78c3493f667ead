"""`sweep`: the same run with other settings and seeds, ranked with error bars."""

import argparse
import json
import logging
import math
import re
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import torch

from steadygpt.analysis import experiments, report, sweep_report
from steadygpt.analysis.experiments import UNUSED, Group
from steadygpt.commands.budgeting import processes_of
from steadygpt.commands.lightning_cli import SettingsAlone
from steadygpt.data import cache
from steadygpt.data.formats import suffix_of
from steadygpt.data.sources import find_source, fingerprint
from steadygpt.errors import UserError, require_at_least
from steadygpt.runs.history import read_history
from steadygpt.runs.trials import Trial, places, run_trials
from steadygpt.support import display
from steadygpt.support.files import LOGS, atomic_write, write_text
from steadygpt.support.places import Place
from steadygpt.training.budget import Budget

MOST_TRIALS = 10_000
_NOT_FOR_A_SWEEP = ("ckpt_path", "auto_resume", "branch", "print_config")

log = logging.getLogger(__name__)


def own_parser() -> argparse.ArgumentParser:
    summary, example = (sweep.__doc__ or "").split("\n\n")
    parser = argparse.ArgumentParser(
        "steadygpt sweep",
        description=summary,
        epilog=f"Any setting of fit may follow. {example}",
        allow_abbrev=False,
        exit_on_error=False,
    )
    meaning = "A setting of fit and its values, or budget=15s,1m. It may be repeated."
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help=meaning)
    parser.add_argument("--seeds", type=int, default=1, help="How many seeds each group gets.")
    parser.add_argument("--jobs", type=int, help="Trials at once, if not one for each GPU or core.")
    meaning = "The FLOPs of the run to predict, if not ten times those of the largest trial."
    parser.add_argument("--predict", metavar="FLOPS", help=meaning)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    return parser


def sweep(arguments: list[str]) -> None:
    """Train with each combination of some settings, over several seeds, and rank the results.

    Example: steadygpt sweep --config configs/gpt_small.yaml --vary model.peak_lr=0.001,0.003
    """
    try:
        options, for_fit = own_parser().parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See steadygpt sweep --help.") from None
    require_at_least(1, "--", seeds=options.seeds, jobs=options.jobs)
    varied = _varied(options.vary)
    if not for_fit:
        raise UserError(
            "There is nothing to train. Give --config FILE, or --data.path and --budget."
        )
    for name in (word[2:].partition("=")[0] for word in for_fit if word.startswith("--")):
        if name in _NOT_FOR_A_SWEEP:
            raise UserError(f"A sweep takes no --{name}. To go on with one, run its command again.")
    target = Budget.parse(options.predict).flops if options.predict else None
    if options.predict and not target:
        raise UserError("--predict takes a number of FLOPs, like 1e15.")
    if options.seeds * (count := math.prod(map(len, varied.values()))) > MOST_TRIALS:
        raise UserError(f"{options.seeds * count:,} trials are over the limit of {MOST_TRIALS:,}.")

    choices = _choices(varied)
    trials, folder, device, processes = _trials(for_fit, choices, options.seeds)
    every = [trial for of_group in trials for trial in of_group]
    log.info("%s in %s.", display.counted(len(every), "trial"), display.short(folder))
    run_trials(every, places(device, processes, len(every), options.jobs))

    runs = [[read_history(str(trial.run.path)) for trial in each] for each in trials]
    has_bits = any(run.record.get("best_val_bits_per_byte") for each in runs for run in each)
    key = "best_val_bits_per_byte" if has_bits else "best_val_loss"
    groups = experiments.ranked([Group(*pair, key) for pair in zip(choices, runs, strict=True)])
    _present(groups, varied, target, folder, options.json)


def _varied(typed: list[str]) -> dict[str, list[str]]:
    varied: dict[str, list[str]] = {}
    for each in typed:
        key, _, listed = each.partition("=")
        key = key.strip().lstrip("-")
        # A comma inside brackets belongs to its value, as in [0.9,0.95],[0.8,0.95].
        values = [v.strip() for v in re.findall(r"(?:\[[^]]*\]|\{[^}]*\}|[^,])+", listed)]
        if not (key and values and all(values)):
            raise UserError(
                f"--vary {each} names no values. Write it like model.peak_lr=0.001,0.01."
            )
        if key in varied or len(set(values)) < len(values):
            raise UserError(f"--vary has {key}, or one of its values, twice. Give each once.")
        if key in ("seed_everything", "trainer.default_root_dir", *_NOT_FOR_A_SWEEP):
            raise UserError(f"A sweep sets {key} itself. For more seeds, use --seeds.")
        varied[key] = values
    return varied


def _owner(key: str, choice: dict[str, str]) -> str | None:
    """The varied value whose argument `key` is, as model.network's is for model.network.scale."""
    return next((value for name, value in choice.items() if key.startswith(f"{name}.")), None)


def _is_unused(key: str, choice: dict[str, str]) -> bool:
    """A class has a dotted path. What is built in, like null or adamw, takes no arguments."""
    return "." not in (_owner(key, choice) or ".")


def _choices(varied: dict[str, list[str]]) -> list[dict[str, str]]:
    choices = {}
    for values in product(*varied.values()):
        choice = dict(zip(varied, values, strict=True))
        choice |= {key: UNUSED for key in choice if _is_unused(key, choice)}
        choices[tuple(choice.values())] = choice
    return list(choices.values())


def _arguments(
    for_fit: list[str], choice: dict[str, str], choices: list[dict[str, str]]
) -> list[str]:
    """A class's arguments come after the class, and only in the groups that have one."""
    flags: list[list[str]] = []
    for word in (*for_fit, *(f"--{key}={value}" for key, value in choice.items())):
        if word.startswith("--") or not flags:
            flags.append([])
        flags[-1].append(word)
    first, last = [], []
    for words in flags:
        key = words[0][2:].partition("=")[0]
        if all(_is_unused(key, each) for each in choices):
            raise UserError(f"No group of this sweep has a class that takes {key}. Leave it out.")
        if not _owner(key, choice):
            first += words
        elif not _is_unused(key, choice):
            last += words
    return first + last


def _trials(
    for_fit: list[str], choices: list[dict[str, str]], seeds: int
) -> tuple[list[list[Trial]], Path, torch.device, int]:
    """By group. With the sweep's folder, its device, and the most processes that a trial has.

    A trial's folder is named by all its settings, so a sweep finds the trials that it has run.
    """
    trials, folder, processes = [], None, 1
    for choice in choices:
        arguments = _arguments(for_fit, choice, choices)
        cli = SettingsAlone(
            "fit", "", arguments
        )  # a mistake in any group shows before the first trial
        root = cli.config.trainer.default_root_dir or "."
        if not Place(root).is_local:
            raise UserError(
                "A sweep is kept on this machine. Name a local trainer.default_root_dir."
            )
        settings = cli.settings | {"budget": cli.config.budget, "seed_everything": None}
        settings["text"] = _text_of(cli.config)
        folder = (
            folder or Place(root).path() / LOGS / f"sweep_{cache.key(for_fit, list(choice))[:6]}"
        )
        named = "_".join(f"{key.rpartition('.')[2]}={value}" for key, value in choice.items())
        name = re.sub(r"[^\w=.+-]", "", named)[:80] + "_" * bool(named) + cache.key(settings)[:6]
        label, first = Group(choice, [], "").label, cli.config.seed_everything
        trials.append(
            [
                Trial(
                    f"{label}, seed {seed}".lstrip(", "),
                    [*arguments, f"--seed_everything={seed}"],
                    folder / name / f"seed={seed}",
                )
                for seed in range(first, first + seeds)
            ]
        )
        processes = max(processes, processes_of(cli.config, cli.device))
    assert folder and cli.device
    return trials, folder, cli.device, processes


def _text_of(config: Any) -> list[str]:
    """So that a sweep on an edited text starts anew."""
    if config.data.class_path or not (paths := config.data.path):
        return []
    sources = map(find_source, [paths] if isinstance(paths, str) else paths)
    return [fingerprint(source, suffix_of) for source in sources]


def _present(
    groups: list[Group],
    varied: dict[str, list[str]],
    target: float | None,
    folder: Path,
    as_json: bool,
) -> None:
    scaling = experiments.fit_scaling(groups, target)
    if target and not scaling:
        log.warning(
            "No effect: --predict needs three budgets or sizes that span a factor of three, with "
            "scores that improve."
        )
    caveat = report.ranking_caveat([run for group in groups for run in group.runs])
    pictures = sweep_report.draw(groups, varied, scaling)
    for name, picture in pictures.items():
        with atomic_write(folder / f"{name}.png") as file:
            file.write(picture)
    write_text(page := folder / "report.html", sweep_report.page(groups, scaling, pictures, caveat))
    if as_json:
        listed = [_figures(group, groups[0]) for group in groups]
        result = {"groups": listed, "score": groups[0].key, "scaling": scaling and asdict(scaling)}
        print(json.dumps(result | {"verdict": experiments.verdict(groups), "report": str(page)}))
        return
    print(display.table(*sweep_report.ranking(groups)), end="\n\n")
    for text in filter(None, (experiments.verdict(groups), str(scaling or ""), caveat)):
        print(display.printable(display.wrapped(text)), end="\n\n")
    print(display.row("Report", display.short(page)))


def _figures(group: Group, best: Group) -> dict[str, Any]:
    return {
        "settings": {key: _as_value(value) for key, value in group.settings.items()},
        "mean": group.mean,
        "std": group.std,
        "runs": [str(run.run.path) for run in group.runs],
        "scores": group.scores,
        "diverged": group.diverged,
        "flops": group.flops or None,
        "within_noise_of_best": None if group is best else experiments.is_within_noise(best, group),
    }


def _as_value(typed: str) -> Any:
    try:
        return json.loads(typed)
    except ValueError:
        return typed
