"""`sweep`: the same run with other settings and seeds, ranked with error bars.

A *trial* is one run of the sweep. A *group* is the trials that differ only in their seed.
"""

import argparse
import json
import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from steadygpt import seams
from steadygpt.addons.reports.history import read_history
from steadygpt.addons.sweeps.groups import Group, is_within_noise
from steadygpt.addons.sweeps.planning import SweepPlan, parse_budget, plan_sweep
from steadygpt.addons.sweeps.report import Results, ranking_table, results_of, write_report
from steadygpt.addons.sweeps.trials import run_trials, slots
from steadygpt.addons.sweeps.varying import NOT_FOR_A_SWEEP, display_names, parse_varied
from steadygpt.cli.parser import settings_parser
from steadygpt.errors import UserError, require_at_least
from steadygpt.support import display
from steadygpt.support.places import redacted

MOST_TRIALS = 10_000

log = logging.getLogger(__name__)


def sweep(arguments: list[str]) -> None:
    """Train with each combination of some settings, over several seeds, and rank the results.

    Example: steadygpt sweep --config configs/gpt_small.yaml --vary model.peak_lr=0.001,0.003
    """
    # Check the whole command, so that a mistake shows before the first trial.
    try:
        options, fit_arguments = _options_parser().parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{redacted(str(error))}. See steadygpt sweep --help.") from None
    require_at_least(1, "--", seeds=options.seeds, jobs=options.jobs)  # "--" prefixes the names
    varied = parse_varied(options.vary)  # like {"model.peak_lr": ["0.001", "0.003"]}
    _check_fit_arguments(fit_arguments)
    target_flops = _flops_to_predict(options.predict)
    _check_trial_count(varied, options.seeds)
    plan = plan_sweep(fit_arguments, varied, options.seeds)

    # Train.
    trials = plan.trials
    # A slot is a share of the machine's GPUs and cores, which runs one trial at a time.
    free_slots = slots(plan.device, plan.processes, len(trials), options.jobs, plan.is_timed)
    log.info("%s in %s.", display.counted(len(trials), "trial"), display.short(plan.folder))
    run_trials(trials, free_slots)

    # Rank the groups, and report.
    results = results_of(_read_groups(plan), target_flops)
    # The values of each varied setting, without any secrets, for the plots' axes.
    shown_values = {key: list(display_names(key, varied[key]).values()) for key in varied}
    page = write_report(results, shown_values, plan.folder)
    if options.json:
        print(json.dumps(_results_as_json(results, page)))
    else:
        _print_results(results, page)


def parsers() -> dict[str, list[argparse.ArgumentParser]]:
    """Return the parsers whose flags the shell's tab completion offers.

    The keys are subcommands, and "" is the command itself.
    """
    return {"": [_options_parser(), settings_parser("fit")]}


def _options_parser() -> argparse.ArgumentParser:
    """Build the parser of the sweep's own options. All other arguments are for `fit`."""
    summary, example = (sweep.__doc__ or "").split("\n\n")
    parser = argparse.ArgumentParser(
        "steadygpt sweep",
        description=summary,
        epilog=f"Any setting of fit may follow. {example}",
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="A setting of fit and its values, or budget=15s,1m. It may be repeated.",
    )
    parser.add_argument("--seeds", type=int, default=1, help="How many seeds each group gets.")
    parser.add_argument("--jobs", type=int, help="Trials at once, if not one for each GPU or core.")
    parser.add_argument(
        "--predict",
        metavar="FLOPS",
        help="The FLOPs of the run to predict, if not ten times those of the largest trial.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    return parser


def _check_fit_arguments(fit_arguments: list[str]) -> None:
    """Refuse a sweep with nothing to train, or with a single run's flag, like `--ckpt_path`."""
    if not fit_arguments:
        alternative = ", or --data.path and --budget" if seams.has_addon("budget") else ""
        raise UserError(f"There is nothing to train. Give --config FILE{alternative}.")
    for word in fit_arguments:
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag.removeprefix("--") in NOT_FOR_A_SWEEP:
            raise UserError(f"A sweep takes no {flag}. To go on with one, run its command again.")


def _flops_to_predict(typed: str | None) -> float | None:
    """Parse `--predict`, if given: the FLOPs of a larger run whose score is to be extrapolated."""
    if not typed:
        return None
    flops = parse_budget(typed, "--predict").flops
    if not flops:  # `parse_budget` also accepts a duration, like 15s
        raise UserError("--predict takes a number of FLOPs, like 1e15.")
    return flops


def _check_trial_count(varied: dict[str, list[str]], seeds: int) -> None:
    """Refuse a sweep of more than `MOST_TRIALS` trials."""
    combinations = math.prod(len(values) for values in varied.values())
    trial_count = seeds * combinations
    if trial_count > MOST_TRIALS:
        raise UserError(f"{trial_count:,} trials are over the limit of {MOST_TRIALS:,}.")


def _read_groups(plan: SweepPlan) -> list[Group]:
    """Load the finished runs, one `Group` for each combination of settings, and choose the score.

    The score is bits per byte, which compares across tokenizers. If no trial has it, as with a
    user's own data module, the score is the validation loss.
    """
    runs_by_group = []
    has_bits_per_byte = False
    for planned in plan.groups:
        runs = [read_history(str(trial.run.path)) for trial in planned.trials]
        runs_by_group.append(runs)
        if any(run.record.get("best_val_bits_per_byte") for run in runs):
            has_bits_per_byte = True
    score_key = "best_val_bits_per_byte" if has_bits_per_byte else "best_val_loss"
    return [
        Group(planned.settings, runs, score_key)
        for planned, runs in zip(plan.groups, runs_by_group, strict=True)
    ]


def _print_results(results: Results, page: Path) -> None:
    """Print the ranking, what it means, and where the report's page is."""
    print(display.table(*ranking_table(results)), end="\n\n")
    print(display.printable(display.wrapped(results.verdict)), end="\n\n")
    if results.scaling:
        print(display.printable(display.wrapped(str(results.scaling))), end="\n\n")
    print(display.row("Report", display.short(page)))


def _results_as_json(results: Results, page: Path) -> dict[str, Any]:
    """Return the object that `--json` prints."""
    return {
        "groups": [_group_as_json(group, results.best) for group in results.groups],
        "score": results.groups[0].score_key,
        "scaling": asdict(results.scaling) if results.scaling else None,
        "verdict": results.verdict,
        "report": str(page),
    }


def _group_as_json(group: Group, best: Group | None) -> dict[str, Any]:
    """Return one group's settings and scores for `--json`."""
    is_close_to_best = None  # for the best itself, and where nothing is ranked
    if best and group is not best:
        is_close_to_best = is_within_noise(best, group)
    return {
        "settings": {key: _json_value(typed) for key, typed in group.settings.items()},
        "mean": group.mean,
        "std": group.std,
        "runs": [str(history.run.path) for history in group.runs],
        "scores": group.scores,
        "diverged": group.diverged_count,
        "flops": group.flops or None,
        "within_noise_of_best": is_close_to_best,
    }


def _json_value(text: str) -> Any:
    """Parse a command-line value like "0.01" or "true" as JSON. Other text stays text."""
    try:
        return json.loads(text)
    except ValueError:
        return text
