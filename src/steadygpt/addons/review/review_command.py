"""`review`: read a training plan as an experienced colleague would."""

import argparse
import json
import textwrap
from typing import TYPE_CHECKING

from steadygpt.addons.review.checks import review_plan
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.plan_file import read_plan_file
from steadygpt.addons.review.rendering import Review, as_dict, as_markdown, as_text
from steadygpt.addons.review.resources import estimate_resources
from steadygpt.errors import SteadyError, UserError
from steadygpt.support import startup
from steadygpt.support.display import printable, row

if TYPE_CHECKING:
    from steadygpt.addons.budget.budget import BudgetPlan

_SWITCHES = {
    "--measure": "Time a few steps of the config on this machine.",
    "--strict": "Exit with 1 unless every check is ok or has an accepted reason.",
    "--markdown": "Print Markdown, for a pull request.",
    "--json": "Print one JSON object.",
}


def review(arguments: list[str]) -> None:
    """Check a training plan before it spends the compute.

    Example: steadygpt review --config configs/gpt_small.yaml --measure
    """
    options, fit_arguments = _parse(arguments)
    budget_plan = None  # what `--budget` has chosen for that run, if it is given
    if options.plan:
        _refuse_config_flags(options, fit_arguments)
        plan = read_plan_file(options.plan)
    elif options.config or fit_arguments:
        configs = [f"--config={name}" for name in options.config or []]
        plan, budget_plan = _plan_of_config([*configs, *fit_arguments], options.measure)
    else:
        raise UserError("There is nothing to review. Give --config FILE or --plan FILE.")

    resources = estimate_resources(plan)
    # `working` holds the printed lines. If the time could not be estimated, the line "Time" points
    # to the budget, which is printed above the review.
    if budget_plan and budget_plan.budget.seconds and not resources.seconds:
        resources.working["Time"] = f"as planned above, for a budget of {budget_plan.budget}"
    result = Review(review_plan(plan), resources)
    _print_review(result, budget_plan, options)

    if options.strict and not result.passes:
        open_checks = [finding.check for finding in result.findings if finding.status != "ok"]
        raise SteadyError(
            f"The plan does not pass --strict: {', '.join(open_checks) or 'it is empty'}."
        )


def _own_parser() -> argparse.ArgumentParser:
    """Build the parser of `review`'s own flags. It knows no settings, and so needs no torch."""
    summary, example = (review.__doc__ or "").split("\n\n")
    parser = argparse.ArgumentParser(
        "steadygpt review",
        description=summary,
        epilog=f"With --config, any setting of fit may follow. {example}",
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument("--config", "-c", action="append", help="One of our configs.")
    parser.add_argument("--plan", help="A short YAML file that describes a run without a config.")
    parser.add_argument("--budget", help="Review what fit would choose for this time or FLOPs.")
    for flag, meaning in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    return parser


def parsers() -> dict[str, list[argparse.ArgumentParser]]:
    """Return the parsers whose flags `completion` offers.

    The keys are subcommands, and "" is the command itself.
    """
    return {"": [_own_parser()]}


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Split the arguments into `review`'s own options, and the words that `fit` would take."""
    try:
        options, settings = _own_parser().parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See steadygpt review --help.") from None
    if options.json and options.markdown:
        raise UserError("Choose one of --json and --markdown.")
    if options.budget:
        # `--budget` is one of `fit`'s flags, so hand it on.
        settings.append(f"--budget={options.budget}")
    return options, settings


def _refuse_config_flags(options: argparse.Namespace, settings: list[str]) -> None:
    """Refuse `--config`, settings or `--measure` beside `--plan`, since they need a config."""
    if options.config:
        extra = "--config"
    elif settings:
        extra = settings[0]
    elif options.measure:
        extra = "--measure"
    else:
        return
    raise UserError(f"--plan takes no {extra}. Put all that the plan says into its file.")


def _plan_of_config(arguments: list[str], measure: bool) -> tuple[Plan, "BudgetPlan | None"]:
    """Return the facts to review about a config's run, and any settings that `--budget` chose.

    With `measure`, a training step is also timed on this machine.
    """
    # Imported late, so that `--plan` does not load torch.
    startup.import_lightning()
    from steadygpt.addons.review.of_run import count_unseen_tokens, plan_of
    from steadygpt.addons.review.paper_run import add_measured_step, build_on_paper

    # The run is built as `fit` would build it, but is never trained.
    run = build_on_paper(arguments, review.__doc__ or "")
    plan = plan_of(run)
    if run.data.text.has_corpus:  # the text may be absent, if the plan states its size
        plan.unseen_tokens = count_unseen_tokens(run.data.corpus)
    if measure:
        add_measured_step(plan, run)
    return plan, run.start.choices.get("budget")


def _print_review(
    result: Review, budget_plan: "BudgetPlan | None", options: argparse.Namespace
) -> None:
    """Print the review in the form that the options ask for, with what a `--budget` has chosen."""
    if options.json:
        # `recipe.chosen` maps each setting that `--budget` chose to its value.
        chosen = {"chosen": budget_plan.recipe.chosen} if budget_plan else {}
        print(json.dumps(as_dict(result) | chosen))
        return
    if budget_plan:
        indent = "    " if options.markdown else ""  # which makes it a block of code
        print(textwrap.indent(row("Budget", budget_plan.describe()), indent) + "\n")
    print(printable(as_markdown(result) if options.markdown else as_text(result)))
