"""A finished review, as text for a terminal, as Markdown for a pull request, or for JSON."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from steadygpt.addons.review.finding import Finding
from steadygpt.addons.review.resources import Resources
from steadygpt.support.display import markdown, row, wrapped

# The terminal's three columns: the check's name, its status and the details.
_NAME_WIDTH = 22
_STATUS_WIDTH = 10
_DETAILS_WIDTH = 68


@dataclass
class Review:
    """What the checks have found in a plan, and what the plan will take."""

    findings: list[Finding]
    resources: Resources

    @property
    def is_reviewable(self) -> bool:
        """Whether the plan states enough for at least one check, not counting excused checks."""
        return any(finding.status != "unstated" and not finding.reason for finding in self.findings)

    @property
    def passes(self) -> bool:
        """Whether every check is ok, or has an accepted reason."""
        return self.is_reviewable and all(finding.status == "ok" for finding in self.findings)

    @property
    def verdict(self) -> str:
        """The closing sentence, which counts the findings by status."""
        if not self.is_reviewable:
            return "This plan is not reviewable: it states nothing that could be checked."
        counts = Counter(_shown_status(finding) for finding in self.findings)
        statuses = ("fail", "warn", "unstated", "accepted", "ok")
        text = ", ".join(f"{counts[status]} {status}" for status in statuses if counts[status])
        if counts["warn"] or counts["unstated"]:
            return f"{text}. Fix each, or give its reason under plan, by the check's name."
        return f"{text}."


def _shown_status(finding: Finding) -> str:
    """Return the status to print: "accepted" where only the user's reason has made it ok."""
    return "accepted" if finding.reason else finding.status


def as_dict(review: Review) -> dict[str, Any]:
    """Return the review as `--json` prints it."""
    return {
        "findings": [asdict(finding) for finding in review.findings],
        "budget": asdict(review.resources),
        "reviewable": review.is_reviewable,
        "passes": review.passes,
        "verdict": review.verdict,
    }


def as_text(review: Review) -> str:
    """Lay out the findings in three columns, followed by the resources and the verdict."""
    findings = [_finding_as_text(finding) for finding in review.findings]
    estimates = review.resources.working  # a line of text by label, like "Time" or "Memory"
    resources = [row(label, wrapped(text)) for label, text in estimates.items()]
    return "\n".join([*findings, "", *resources, "", review.verdict])


def _finding_as_text(finding: Finding) -> str:
    """Lay out one check's result and calculation. Unless it is ok, add the remedy and citation."""
    details = [finding.message]
    details += [f"- {line}" for line in finding.working]  # the lines of the calculation
    if finding.status != "ok":
        details += [f"Remedy: {finding.remedy}", f"Source: {finding.source}"]
    head = finding.check.ljust(_NAME_WIDTH) + _shown_status(finding).ljust(_STATUS_WIDTH)
    text = "\n".join(wrapped(detail, _DETAILS_WIDTH) for detail in details)
    indent = " " * (_NAME_WIDTH + _STATUS_WIDTH)
    return head + text.replace("\n", "\n" + indent)


def as_markdown(review: Review) -> str:
    """Write the verdict, a table of the checks' results and a list of the estimated resources."""
    lines = [
        f"**{review.verdict}**",
        "",
        "| Check | Status | Finding | Remedy | Source |",
        "|---|---|---|---|---|",
    ]
    for finding in review.findings:
        cells = [
            f"`{finding.check}`",
            _shown_status(finding),
            _as_cell(finding.message, *finding.working),  # `working` is the calculation's lines
            _as_cell(finding.remedy) if finding.status != "ok" else "",
            _as_cell(finding.source),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for label, text in review.resources.working.items():
        lines.append(f"- **{label}**: {_as_cell(text)}")
    return "\n".join(lines)


def _as_cell(*lines: str) -> str:
    """Join lines into one Markdown cell, escaping any `|` or HTML in the user's text."""
    return "<br>".join(markdown(line) for line in lines if line)
