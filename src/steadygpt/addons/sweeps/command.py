"""`sweep`: the same run with other settings and seeds, ranked with error bars."""

import argparse
import json
import logging
import math
import os
import re
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml

from steadygpt import seams
from steadygpt.addons.reports import report
from steadygpt.addons.reports.history import read_history
from steadygpt.addons.sweeps import experiments
from steadygpt.addons.sweeps import report as sweep_report
from steadygpt.addons.sweeps.experiments import UNUSED, Group
from steadygpt.addons.sweeps.inputs import input_hashes, watching
from steadygpt.addons.sweeps.trials import Trial, run_trials, slots
from steadygpt.cli.hardware import processes_of, settle_device
from steadygpt.cli.parser import settings_parser
from steadygpt.cli.request import Request, read_request, seed_of, stated_models
from steadygpt.cli.resolve import settle
from steadygpt.data import cache
from steadygpt.errors import UserError, require_at_least
from steadygpt.runs.settings import flatten
from steadygpt.settings import SEED
from steadygpt.support import display
from steadygpt.support.files import LOGS
from steadygpt.support.places import REMOVED, Place, is_secret, redacted, scrubbed

if TYPE_CHECKING:
    from steadygpt.addons.budget.budget import Budget

MOST_TRIALS = 10_000
_NOT_FOR_A_SWEEP = ("ckpt_path", "auto_resume", "branch", "name", "print_config")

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
        raise UserError(f"{redacted(str(error))}. See steadygpt sweep --help.") from None
    require_at_least(1, "--", seeds=options.seeds, jobs=options.jobs)
    varied = _varied(options.vary)
    if not for_fit:
        raise UserError(
            "There is nothing to train. Give --config FILE, or --data.path and --budget."
        )
    for name in (word[2:].partition("=")[0] for word in for_fit if word.startswith("--")):
        if name in _NOT_FOR_A_SWEEP:
            raise UserError(f"A sweep takes no --{name}. To go on with one, run its command again.")
    target = _parse_budget(options.predict, "--predict").flops if options.predict else None
    if options.predict and not target:
        raise UserError("--predict takes a number of FLOPs, like 1e15.")
    if options.seeds * (count := math.prod(map(len, varied.values()))) > MOST_TRIALS:
        raise UserError(f"{options.seeds * count:,} trials are over the limit of {MOST_TRIALS:,}.")

    choices, names = _choices(varied), {key: _names(key, each) for key, each in varied.items()}
    shown = [{key: names[key].get(v, v) for key, v in choice.items()} for choice in choices]
    trials, folder, device, processes, is_timed = _trials(for_fit, choices, shown, options.seeds)
    every = [trial for of_group in trials for trial in of_group]
    free = slots(device, processes, len(every), options.jobs, is_timed)
    log.info("%s in %s.", display.counted(len(every), "trial"), display.short(folder))
    run_trials(every, free)

    runs = [[read_history(str(trial.run.path)) for trial in each] for each in trials]
    has_bits = any(run.record.get("best_val_bits_per_byte") for each in runs for run in each)
    score = "best_val_bits_per_byte" if has_bits else "best_val_loss"
    groups = [Group(*pair, score) for pair in zip(shown, runs, strict=True)]
    values = {key: list(each.values()) for key, each in names.items()}
    _present(groups, values, target, folder, options.json)


def _parse_budget(typed: str, flag: str) -> "Budget":
    """Read the time or the FLOPs that were given to `flag`."""
    seams.require_addon("budget", flag)
    from steadygpt.addons.budget.budget import Budget

    return Budget.parse(typed)


def _varied(typed: list[str]) -> dict[str, list[str]]:
    varied: dict[str, list[str]] = {}
    for each in typed:
        key, _, listed = each.partition("=")
        key, values = key.strip().lstrip("-"), _split(listed)
        if not (re.fullmatch(r"[\w.+-]+", key) and values):
            raise UserError(
                f"--vary {redacted(key)} names no values. Write it like model.peak_lr=0.001,0.01."
            )
        if key in varied or len(set(values)) < len(values):
            raise UserError(f"--vary has {key}, or one of its values, twice. Give each once.")
        if key in ("seed_everything", "trainer.default_root_dir", *_NOT_FOR_A_SWEEP):
            raise UserError(f"A sweep sets {key} itself. For more seeds, use --seeds.")
        for url, rest in pairwise(values):
            is_whole = Place(rest).scheme or os.path.exists(rest)
            if Place(f"{url},{rest}").has_secrets and not is_whole:
                raise UserError(
                    f"--vary {key} has a comma that may be part of a URL's password or query. "
                    "If it is, write it as %2C. If not, put the URLs last."
                )
        varied[key] = values
    return varied


def _split(listed: str) -> list[str]:
    """A comma inside brackets belongs to its value, as in [0.9,0.95],[0.8,0.95]."""
    values, depth = [""], 0
    for character in listed:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values if value.strip()]


def _names(key: str, values: list[str]) -> dict[str, str]:
    """How each value is shown. Those that differ only in their secrets are numbered."""
    shown = [_without_secrets(key, value) for value in values]
    return {
        value: f"{name} #{shown[: n + 1].count(name)}" if shown.count(name) > 1 else name
        for n, (value, name) in enumerate(zip(values, shown, strict=True))
    }


def _without_secrets(key: str, typed: str) -> str:
    if is_secret(key.rpartition(".")[2], typed):
        return REMOVED
    if typed.startswith(("[", "{")):
        with suppress(yaml.YAMLError):
            if (kept := scrubbed(value := yaml.safe_load(typed))) != value:
                return json.dumps(kept, default=str)
    return redacted(Place(typed).saved)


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


def _checked(request: Request) -> tuple[dict[str, Any], torch.device | None]:
    """So that a mistake shows before the first trial. No text is read."""
    is_drawn = isinstance(request.config.seed_everything, bool)  # it would differ each time
    request.config.seed_everything = SEED if is_drawn else seed_of(request)
    if request.config.get("budget"):  # the checks would hold the stated values against the defaults
        _parse_budget(request.config.budget, "--budget")
        return request.settings(), settle_device(request.config, "fit")
    start = settle(request)
    return start.stored, start.device


def _trials(
    for_fit: list[str], choices: list[dict[str, str]], shown: list[dict[str, str]], seeds: int
) -> tuple[list[list[Trial]], Path, torch.device, int, bool]:
    """By group. With the folder, the device, a trial's most processes, and whether any is timed.

    A trial's folder is named by its settings and inputs, so a sweep finds the trials that it has
    run. No name depends on a secret, so a URL that is signed anew finds them too.
    """
    trials, folder, processes, is_timed = [], None, 1, False
    flags = [
        word for each in for_fit for word in (each.split("=", 1) if each[:2] == "--" else [each])
    ]
    public = [_without_secrets(flag.lstrip("-"), word) for flag, word in pairwise(["", *flags])]
    for choice, names in zip(choices, shown, strict=True):
        arguments = _arguments(for_fit, choice, choices)
        request = read_request("fit", arguments)
        # A trial has a root of its own, under which it would find no run by its name.
        arguments += [f"--{key}={path}" for key, path in stated_models(request).items()]
        stored, device = _checked(request)
        config = request.config
        root = Place(str(config.trainer.default_root_dir or "."))
        if not root.is_local:
            raise UserError(
                "A sweep is kept on this machine. Name a local trainer.default_root_dir."
            )
        folder = folder or root.path() / LOGS / f"sweep_{cache.key(public, list(choice))[:6]}"
        stated = flatten(yaml.safe_load(request.parser.dump(config, skip_validation=True)))
        budget = config.get("budget")
        settings = scrubbed(stored) | {"budget": budget, "seed_everything": None}
        digest = cache.key(settings, input_hashes(stated), names)[:6]
        named = "_".join(f"{key.rpartition('.')[2]}={value}" for key, value in names.items())
        name = "_".join(filter(None, (re.sub(r"[^\w=.+-]", "", named)[:80], digest)))
        label, first = Group(names, [], "").label, config.seed_everything
        is_unchanged = watching(stated, arguments)
        trials.append(
            [
                Trial(
                    f"{label}, seed {seed}".lstrip(", "),
                    [*arguments, f"--seed_everything={seed}"],
                    folder / name / f"seed={seed}",
                    is_unchanged,
                )
                for seed in range(first, first + seeds)
            ]
        )
        processes = max(processes, processes_of(config, device))
        is_timed = is_timed or bool(budget and _parse_budget(budget, "--budget").seconds)
    assert folder and device
    return trials, folder, device, processes, is_timed


def _present(
    groups: list[Group],
    varied: dict[str, list[str]],
    target: float | None,
    folder: Path,
    as_json: bool,
) -> None:
    """Scores on different texts say nothing of one another, so they get no rank and no curve."""
    caveat = report.ranking_caveat([run for group in groups for run in group.runs])
    groups = groups if caveat else experiments.ranked(groups)
    best, verdict = (None, caveat) if caveat else (groups[0], experiments.verdict(groups))
    scaling = None if caveat else experiments.fit_scaling(groups, target)
    if target and not scaling:
        log.warning(
            "No effect: --predict needs three budgets or sizes that span a factor of three, with "
            "scores on one text that improve."
        )
    pictures = sweep_report.draw(groups, varied, scaling)
    page = report.write(
        folder, sweep_report.page(groups, best, verdict, scaling, pictures), pictures
    )
    if as_json:
        listed = [_figures(group, best) for group in groups]
        result = {"groups": listed, "score": groups[0].key, "scaling": scaling and asdict(scaling)}
        print(json.dumps(result | {"verdict": verdict, "report": str(page)}))
        return
    print(display.table(*sweep_report.ranking(groups, best)), end="\n\n")
    for text in filter(None, (verdict, str(scaling or ""))):
        print(display.printable(display.wrapped(text)), end="\n\n")
    print(display.row("Report", display.short(page)))


def _figures(group: Group, best: Group | None) -> dict[str, Any]:
    is_close = experiments.is_within_noise(best, group) if best and group is not best else None
    return {
        "settings": {key: _as_value(value) for key, value in group.settings.items()},
        "mean": group.mean,
        "std": group.std,
        "runs": [str(run.run.path) for run in group.runs],
        "scores": group.scores,
        "diverged": group.diverged,
        "flops": group.flops or None,
        "within_noise_of_best": is_close,
    }


def _as_value(typed: str) -> Any:
    try:
        return json.loads(typed)
    except ValueError:
        return typed


def parsers() -> dict[str, list[argparse.ArgumentParser]]:
    """Return the parsers whose flags `completion` offers."""
    return {"": [own_parser(), settings_parser("fit")]}
