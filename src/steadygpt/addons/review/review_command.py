"""`review`: read a training plan as an experienced colleague would."""

import argparse
import json
import textwrap
from contextlib import suppress
from dataclasses import asdict
from datetime import date
from typing import TYPE_CHECKING, Any

import yaml

from steadygpt.addons.review.checks import review_plan
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.plan_file import plan_from
from steadygpt.addons.review.rendering import Review, as_markdown, as_text, budget
from steadygpt.cli.config_files import read_mapping
from steadygpt.errors import SteadyError, UserError
from steadygpt.support import files, startup
from steadygpt.support.display import counted, printable, row

if TYPE_CHECKING:
    from steadygpt.addons.budget.budget import BudgetPlan


def own_parser() -> argparse.ArgumentParser:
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
    for flag, meaning in {
        "--measure": "Time a few steps of the config on this machine.",
        "--strict": "Exit with 1 unless every check is ok or has an accepted reason.",
        "--markdown": "Print Markdown, for a pull request.",
        "--json": "Print one JSON object.",
    }.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    return parser


def review(arguments: list[str]) -> None:
    """Check a training plan before it spends the compute.

    Example: steadygpt review --config configs/gpt_small.yaml --measure
    """
    try:
        options, overrides = own_parser().parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See steadygpt review --help.") from None
    if options.budget:
        overrides.append(f"--budget={options.budget}")
    chosen = None
    if options.json and options.markdown:
        raise UserError("Choose one of --json and --markdown.")
    if options.plan:
        if extra := options.config or overrides or options.measure:
            given = "--config" if extra is options.config else (overrides or ["--measure"])[0]
            raise UserError(f"--plan takes no {given}. Put all that the plan says into its file.")
        plan = _from_file(options.plan)
    elif options.config or overrides:
        configs = [f"--config={name}" for name in options.config or []]
        plan, chosen = _from_config([*configs, *overrides], options.measure)
    else:
        raise UserError("There is nothing to review. Give --config FILE or --plan FILE.")

    result = Review(review_plan(plan), budget(plan))
    if chosen and chosen.budget.seconds and not result.budget.seconds:
        result.budget.working["Time"] = f"as planned above, for a budget of {chosen.budget}"
    if options.json:
        outcome = {"reviewable": result.reviewable, "passes": result.passes}
        settings = {"chosen": chosen.recipe.chosen} if chosen else {}
        print(json.dumps(asdict(result) | outcome | {"verdict": result.verdict} | settings))
    else:
        if chosen:
            print(
                textwrap.indent(row("Budget", chosen.describe()), "    " * options.markdown) + "\n"
            )
        print(printable(as_markdown(result) if options.markdown else as_text(result)))
    if options.strict and not result.passes:
        open_checks = [finding.check for finding in result.findings if finding.status != "ok"]
        raise SteadyError(
            f"The plan does not pass --strict: {', '.join(open_checks) or 'it is empty'}."
        )


def _from_file(name: str) -> Plan:
    if not files.locate(name).is_file():
        raise UserError(f"There is no plan file {name}. docs/budget.md shows how to write one.")
    mapping = read_mapping(name)
    return plan_from(_as_typed(mapping, name) if mapping else {}, name)


def _as_typed(node: yaml.Node, name: str) -> Any:
    """Text stays text. YAML itself would read 010 as 8, and 1:30 as 90."""
    if isinstance(node, yaml.MappingNode):
        with suppress(yaml.YAMLError):  # a bad merge is then an unknown key
            yaml.constructor.SafeConstructor().flatten_mapping(node)
        return {key.value: _as_typed(value, name) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_typed(item, name) for item in node.value]
    kind = node.tag.rpartition(":")[2]
    with suppress(ValueError):  # a real date may be a source's name
        kind = "str" if kind == "timestamp" and date.fromisoformat(node.value[:10]) else kind
    if kind not in ("null", "str", "bool", "int", "float"):
        what = "not a valid date" if kind == "timestamp" else "not plain YAML"
        raise UserError(
            f"{name}, line {node.start_mark.line + 1}: {node.value[:40]} is {what}. "
            "If it is meant as text, put it in quotes."
        )
    return None if kind == "null" else node.value


def _from_config(arguments: list[str], measure: bool) -> tuple[Plan, "BudgetPlan | None"]:
    """A plan file needs no torch, so all that does is imported here."""
    startup.import_lightning()
    import torch

    from steadygpt.addons.review.of_run import count_unseen_tokens, fits_alone, plan_of
    from steadygpt.addons.review.paper_run import build_on_paper
    from steadygpt.addons.review.step_timing import time_step
    from steadygpt.support.devices import device_name

    run = build_on_paper(arguments, review.__doc__ or "")
    plan = plan_of(run)
    if run.data.text.has_corpus:
        plan.unseen_tokens = count_unseen_tokens(run.data.corpus)
    if measure:
        if not (device := run.start.device):
            raise UserError(
                f"The plan is for a {plan.gpu or 'GPU'}, and --measure times this machine. "
                "Add --plan.gpu null, or leave --measure out."
            )
        if (memory := fits_alone(plan, device)).status == "fail":
            raise UserError(f"It cannot be measured in one process here. {memory.message}")
        assert plan.engine and plan.batch_size
        sharing = plan.devices_per_node or 1 if device.type == "cpu" else 1
        torch.set_num_threads(threads := max(1, torch.get_num_threads() // sharing))
        plan.step_seconds = time_step(
            run.module, device, run.start.precision, plan.batch_size, plan.engine.accumulation
        )
        with_threads = f" with {counted(threads, 'thread')}" if device.type == "cpu" else ""
        plan.measured_on = device_name(device) + with_threads
    return plan, run.start.budget


def parsers() -> dict[str, list[argparse.ArgumentParser]]:
    """Return the parsers whose flags `completion` offers."""
    return {"": [own_parser()]}
