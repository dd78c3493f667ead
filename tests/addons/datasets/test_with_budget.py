"""A budget sizes a dataset by its listing."""

import pytest

from tests.addons.datasets.conftest import URL
from tests.addons.datasets.test_datasets import shards


@pytest.mark.slow
@pytest.mark.needs_addon("budget")
def test_a_budget_fetches_what_it_can_read(hub, steady, monkeypatch):
    from steadygpt.addons.budget import text_rules

    monkeypatch.setattr(text_rules, "FEWEST_SAMPLED_BYTES", 10_000)
    hub.push(shards())
    steady("fit", "--data.path", URL, "--budget", "1e9", "--trainer.accelerator=cpu").ok()
    assert len(hub.fetched) < 12
