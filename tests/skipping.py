"""What lets the tests pass in a repository from which add-ons have been deleted."""

import re

import pytest

from steadygpt import seams
from steadygpt.seams.shipped import SHIPPED

EVERY_ADDON = (  # that is shipped
    *("buckets", "budget", "chat", "datasets", "documents", "export", "legacy", "lora"),
    *("pretrained", "recovery", "reports", "review", "small_text", "sweeps", "verdict"),
)
# Noted before any test can pretend that an add-on is gone. One that lacks another does not work.
WORKING = frozenset(seams.working())
DELETED_COMMANDS = {
    command for name in SHIPPED.keys() - WORKING for command in SHIPPED[name].commands
}

# Like "--budget needs the add-on budget: put back the folder src/steadygpt/addons/budget."
REFUSAL = re.compile(r"put back the folder\s+src/steadygpt/addons/(\w+)")
# Like "ModuleNotFoundError: No module named 'steadygpt.addons.chat'", also for its tests.
FAILED_IMPORT = re.compile(r"(?:No module named|cannot import name .* from) '\w+\.addons\.(\w+)")


def why_skipped(name):
    return f"the add-on {name} has been deleted, or one that it needs"


def skip_without(*names):
    """Skip the rest of this test unless all these add-ons work."""
    __tracebackhide__ = True
    for name in names:
        if name not in WORKING:
            pytest.skip(why_skipped(name))


def deleted_addons_in(text, complaint=REFUSAL):
    """Name the add-ons that this text complains of, and that are really gone."""
    return [name for name in complaint.findall(text) if name in EVERY_ADDON and name not in WORKING]


def count_as_skipped(report, deleted_addons):
    """Turn pytest's report of a failure into one of a skip, if any such add-on caused it."""
    if deleted_addons:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, None, why_skipped(deleted_addons[0]))
