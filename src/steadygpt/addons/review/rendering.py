"""A review's budget and verdict, as text for a terminal or as Markdown for a pull request."""

from collections import Counter
from dataclasses import dataclass, field

from steadygpt.addons.review import memory
from steadygpt.addons.review.plan import Finding, Plan
from steadygpt.addons.review.recipe_checks import disk_bytes
from steadygpt.support.display import brief, markdown, row, seconds, size, wrapped
from steadygpt.support.gpus import GPUS


@dataclass
class Budget:
    flops: float | None = None
    seconds: float | None = None
    step_seconds: float | None = None
    memory_bytes: float | None = None
    disk_bytes: float | None = None
    working: dict[str, str] = field(default_factory=dict)


def budget(plan: Plan) -> Budget:
    found = Budget()
    if plan.parameters and plan.tokens:
        each = 6 * plan.parameters
        if plan.engine and plan.engine.flops_per_token:
            each = plan.engine.flops_per_token
        found.flops = each * plan.tokens
        product = f"{brief(each)} a token x {brief(plan.tokens)} tokens"
        found.working["FLOPs"] = f"{found.flops:.3g} = {product}"
    found.working["Time"] = _time(plan, found)
    if plan.parameters:
        needed = memory.estimate(plan, plan.zero_stage or 0)
        found.memory_bytes, found.disk_bytes = needed.total, disk_bytes(plan)
        unknown = ", before activations" if needed.activations is None else ""
        found.working["Memory"] = f"{size(needed.total)} on each device{unknown}"
        found.working["Disk"] = f"{size(found.disk_bytes or 0)} for checkpoints"
    if plan.total_cost:
        found.working["Cost"] = f"{plan.total_cost}, as stated"
    return found


def _time(plan: Plan, found: Budget) -> str:
    steps = plan.total_steps
    if plan.step_seconds and steps:
        found.step_seconds = plan.step_seconds.median
        found.seconds = found.step_seconds * steps
        return (
            f"{seconds(found.seconds)} = {steps:,} steps x {plan.step_seconds.describe(seconds)}, "
            f"measured on {plan.measured_on}, without validation, saving, compiling or traffic"
        )
    if found.flops and plan.known_gpu and plan.utilization:
        devices, peak = plan.devices or 1, plan.known_gpu.flops
        found.seconds = found.flops / (devices * peak * plan.utilization)
        found.step_seconds = steps and found.seconds / steps
        return (
            f"{seconds(found.seconds)} = FLOPs / ({devices} x {plan.known_gpu.name} at "
            f"{peak / 1e12:.0f} TFLOP/s x {plan.utilization:.0%} utilization)"
        )
    if plan.engine:
        return "unknown: add --measure, or state plan.gpu and plan.utilization"
    listed = f" (one of {', '.join(GPUS)})" if plan.gpu and not plan.known_gpu else ""
    return f"unknown: it needs parameters, tokens, gpu{listed} and utilization"


_INDENT = 32


@dataclass
class Review:
    findings: list[Finding]
    budget: Budget

    @property
    def reviewable(self) -> bool:
        return any(f.status != "unstated" and not f.reason for f in self.findings)

    @property
    def passes(self) -> bool:
        return self.reviewable and all(finding.status == "ok" for finding in self.findings)

    @property
    def verdict(self) -> str:
        if not self.reviewable:
            return "This plan is not reviewable: it states nothing that could be checked."
        counts = Counter(_status(finding) for finding in self.findings)
        names = ("fail", "warn", "unstated", "accepted", "ok")
        text = ", ".join(f"{counts[name]} {name}" for name in names if counts[name]) + "."
        if counts["warn"] or counts["unstated"]:
            text += " Fix each, or give its reason under plan, by the check's name."
        return text


def _status(finding: Finding) -> str:
    return "accepted" if finding.reason else finding.status


def as_text(review: Review) -> str:
    lines = []
    for finding in review.findings:
        details = [finding.message, *(f"- {line}" for line in finding.working)]
        if finding.status != "ok":
            details += [f"Remedy: {finding.remedy}", f"Source: {finding.source}"]
        text = "\n".join(wrapped(detail, 100 - _INDENT) for detail in details)
        head = f"{finding.check:<22}{_status(finding):<10}"
        lines.append(head + text.replace("\n", "\n" + " " * _INDENT))
    costs = [row(label, wrapped(text)) for label, text in review.budget.working.items()]
    return "\n".join([*lines, "", *costs, "", review.verdict])


def _cell(*lines: str) -> str:
    """A plan's own words must not end the cell, or turn into a link or HTML."""
    return "<br>".join(markdown(line) for line in lines if line)


def as_markdown(review: Review) -> str:
    lines = [f"**{review.verdict}**", "", "| Check | Status | Finding | Remedy | Source |"]
    lines.append("|---|---|---|---|---|")
    for finding in review.findings:
        remedy = finding.remedy if finding.status != "ok" else ""
        cells = _cell(finding.message, *finding.working), _cell(remedy), _cell(finding.source)
        lines.append(f"| `{finding.check}` | {_status(finding)} | {' | '.join(cells)} |")
    costs = [f"- **{label}**: {_cell(text)}" for label, text in review.budget.working.items()]
    return "\n".join([*lines, "", *costs])
