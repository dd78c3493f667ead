"""Sharded checkpoints and timeouts, on several real processes."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.distributed.job import ANY_WIDTH, OVERLAYS, Job, largest_gap
from tests.helpers import TUNED, posix_only
from tests.support.run_state import differences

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


def note_timeouts():
    stock = torch.distributed.init_process_group

    def joining(*arguments, **options):
        Path("timeout").write_text(str(options["timeout"]))
        stock(*arguments, **options)

    torch.distributed.init_process_group = joining


def strategy_with(timeout):
    return (
        "--trainer.strategy=DDPStrategy",
        f"--trainer.strategy.timeout={timeout}",
        "--trainer.max_steps=4",
    )


def test_a_strategys_timeout_is_used(project):
    Job.fit(project, *strategy_with("3:00:00"), setups={1: note_timeouts}).ok()
    assert Path("timeout").read_text() == "3:00:00"
