"""What the manual says of `review`."""

from steadygpt.addons.review.checks import CHECKS
from steadygpt.addons.review.plan_file import KEYS
from tests.helpers import ROOT


def test_the_manual_names_every_check_and_key_of_a_plan():
    page = (ROOT / "docs/addons/review.md").read_text("utf-8")
    assert [name for name in (*CHECKS, *KEYS) if f"`{name}`" not in page] == []
