"""`evaluate` takes a dataset as its text."""

from tests.addons.datasets.conftest import URL
from tests.addons.datasets.test_datasets import DECLARED


def test_evaluate_scores_the_test_set(hub, unbroken, steady):
    hub.push(DECLARED)
    steady("evaluate", unbroken.run(), "--text", URL).ok()
    assert hub.fetched == ["README.md", "en/c.jsonl"]
