"""What a check finds in a plan, and running one check."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from steadygpt.addons.review.plan import Plan

# The user's reason can excuse a `warn`. A plan with a `fail` cannot run.
Status = Literal["ok", "unstated", "warn", "fail"]
_MILDEST_FIRST: tuple[Status, ...] = ("ok", "unstated", "warn", "fail")


@dataclass
class Finding:
    """The result of one check, which fills it in. It keeps the gravest status that it is given."""

    check: str
    source: str  # the paper that the check rests on
    status: Status = "ok"
    message: str = ""
    working: list[str] = field(default_factory=list)  # the lines of its calculation
    remedy: str = ""
    reason: str | None = None  # the user's reason, if that is what made the status ok

    def add(self, status: Status, message: str, remedy: str = "") -> None:
        """Add a message and its remedy to the finding."""
        is_worst_so_far = _MILDEST_FIRST.index(status) > _MILDEST_FIRST.index(self.status)
        if is_worst_so_far:
            self.status = status
            self.message = f"{message} {self.message}".strip()
            self.remedy = f"{remedy} {self.remedy}".strip()
        else:
            self.message = f"{self.message} {message}".strip()
            self.remedy = f"{self.remedy} {remedy}".strip()

    def ok(self, message: str) -> None:
        self.add("ok", message)

    def warn(self, message: str, remedy: str) -> None:
        self.add("warn", message, remedy)

    def fail(self, message: str, remedy: str) -> None:
        self.add("fail", message, remedy)

    def unstated(self, *keys: str) -> None:
        """Note the keys, if any, that the check needs and the plan lacks."""
        if keys:
            self.add("unstated", f"Not stated: {', '.join(keys)}.", "State what is missing.")

    def show(self, line: str) -> None:
        """Add a line to the calculation that is printed under the message."""
        self.working.append(line)


Check = Callable[[Plan, Finding], None]


def run_check(check: Check, plan: Plan, source: str = "") -> Finding:
    """Run a check on the plan. The user's reason can waive any finding but a failure."""
    finding = Finding(check.__name__, source)
    check(plan, finding)
    reason = plan.reasons.get(finding.check, "").strip()
    if reason and finding.status == "fail":
        finding.message += " A reason cannot excuse what will not run."
    elif reason and finding.status != "ok":
        finding.status = "ok"
        finding.reason = reason
        finding.message += f" Accepted: {reason}"
    return finding
