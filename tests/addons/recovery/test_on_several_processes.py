"""Recovery on several real processes."""

import pytest

from tests.addons.recovery.test_recovery import TROUBLED, events_of
from tests.distributed.job import OVERLAYS, Job
from tests.distributed.test_long_runs import SHARDED
from tests.helpers import posix_only
from tests.support.run_state import differences

pytestmark = posix_only


@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.slow
def test_all_ranks_recover_together_from_trouble_in_one(project, overlay):
    recipe = *OVERLAYS[overlay], *TROUBLED, *[SHARDED[0]] * (overlay == "fsdp")
    Job.fit(project, *recipe).ok()
    actions = [action for _, action, _ in events_of(project)]
    assert actions == ["skipped", "went_back", "skipped", "skipped", "went_back", "skipped"]
    Job.fit(project, *recipe, "--trainer.max_steps=16", "--model.decay_steps=24").ok()
    Job.fit(project, *recipe, "--auto_resume").ok()
    assert differences(project.run(0), project.run(1)) == []
