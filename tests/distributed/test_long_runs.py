"""Sharded checkpoints and recovery, on several real processes."""

import shutil

import pytest

from benchmarks.run_state import differences
from tests.distributed.job import ANY_WIDTH, OVERLAYS, Job, largest_gap
from tests.helpers import TUNED, posix_only
from tests.runs.test_recovery import TROUBLED, events_of

pytestmark = posix_only
SHARDED = "--checkpoint.sharded=true", "--checkpoint.save_top_k=3"


@pytest.mark.parametrize(("overlay", "background"), [("fsdp", "true"), ("zero", "false")])
def test_sharded_checkpoints_hold_the_same_and_resume_at_any_width(project, overlay, background):
    recipe = *OVERLAYS[overlay], *ANY_WIDTH, *TUNED, "--model.dropout=0", SHARDED[1]
    Job.fit(project, *recipe).ok()
    Job.fit(project, *recipe, *SHARDED, f"--checkpoint.background={background}").ok()
    plain, sharded = project.run(0), project.run(1)
    assert differences(plain, sharded) == []
    assert len(list(sharded.glob("checkpoints/shards/*"))) == 3  # last.ckpt is the best too
    assert len(list(sharded.glob("checkpoints/shards/*/*.distcp"))) == 6
    sample = "--seed=1", "--max_new_tokens=9"
    assert project.steady("generate", sharded, *sample).ok() == (
        project.steady("generate", plain, *sample)
    )
    project.steady("export", sharded, "--format=hf", "--output=hf").ok()
    project.steady("validate", "--ckpt_path", sharded).ok()

    middle = project.top_k(1)[1]  # the average has begun by then
    for version, processes in ((2, 2), (3, 3), (4, 1)):
        shutil.copytree(sharded, project.run(version))
        resume = "fit", "--ckpt_path", project.run(version) / "checkpoints" / middle.name
        if processes == 1:
            project.steady(*resume, "--trainer.strategy=auto", "--trainer.devices=1").ok()
        else:
            Job(project.folder, *resume, processes=processes).ok()
        assert largest_gap(plain, project.run(version), "train_loss") < 1e-3
    assert differences(plain, project.run(2)) == []

    for file in sharded.glob("checkpoints/shards/*/__1_0.distcp"):
        file.write_bytes(file.read_bytes()[:-2000])
    project.steady("generate", middle).refused("shards", "damaged or missing")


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
