import math
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins import Precision

from steadygpt import AtomicCheckpointIO, UserError
from tests.helpers import during_step
from tests.support.run_state import differences


def nan_loss(module):
    module.network.head.weight.data[0, 0] = math.nan


def infinite_gradient(module):
    module.network.head.weight.register_hook(lambda gradient: gradient * math.inf)


def overflowing_update(module):
    module.trainer.optimizers[0].param_groups[0]["lr"] = math.inf


@pytest.mark.parametrize(
    ("fault", "step", "named"),
    [
        (nan_loss, 11, "non-finite loss"),
        (infinite_gradient, 11, "non-finite gradient"),
        (overflowing_update, 10, "non-finite weights"),  # a save is due, and no validation
        (overflowing_update, 12, "non-finite validation loss"),
    ],
)
@pytest.mark.slow
def test_divergence_stops_the_run_and_never_reaches_a_checkpoint(
    project, unbroken, fault, step, named
):
    with during_step(step, fault):
        result = project.fit("--checkpoint.every_n_train_steps", 2)
    good = (step - 1) // 2 * 2
    result.refused(f"step {step}: {named}", f"step {good}", "last.ckpt", "model.peak_lr", status=1)
    assert project.record()["status"] == "failed"
    for file in project.run().rglob("*.ckpt"):
        assert all(weight.isfinite().all() for weight in torch.load(file)["state_dict"].values())
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []


def test_under_loss_scaling_an_infinite_gradient_is_routine(project):
    with (
        mock.patch.object(Precision, "scaler", torch.amp.GradScaler(enabled=False), create=True),
        mock.patch("torch.nn.utils.get_total_norm", return_value=torch.tensor(math.inf)),
    ):
        project.fit("--trainer.max_steps", 4).ok()
    assert not project.saved()["optimizer_states"][0]["param_groups"][0]["fused"]


def test_out_of_memory_says_what_to_lower(project):
    with during_step(6, lambda module: torch.empty(2**60, dtype=torch.uint8)):
        project.fit().refused("Out of memory", "data.batch_size", "step 4", status=1)


def test_too_little_room_is_found_before_training(project):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=300_000)):
        project.fit().refused("300.0 kB free", "checkpoint.save_top_k")
    assert not project.run().exists()


def cut(content):
    return content[: len(content) // 2]


def flip_a_bit(content):
    weight = torch.load(Path("lightning_logs/version_0/checkpoints/last.ckpt"))["state_dict"][
        "network.head.weight"
    ]
    at = content.index(weight.numpy().tobytes()[:64])
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("damage", [cut, flip_a_bit, lambda content: b""])
def test_a_damaged_checkpoint_names_the_newest_good_one(project, unbroken, damage):
    project.interrupt(14)
    project.last.write_bytes(damage(project.last.read_bytes()))
    good = project.top_k()[-1]
    project.resume().refused("last.ckpt is damaged", good.name)
    project.fit("--auto_resume").refused(good.name)
    project.steady("generate", project.last).refused(good.name)
    project.steady("fit", "--ckpt_path", good).ok()
    assert differences(project.run(), unbroken.run()) == []


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_strangers_pickle_runs_no_code(steady, unbroken, serve):
    torch.save(unbroken.saved() | {"extra": MakesAFolder()}, "strange.ckpt")
    for command in ("fit --ckpt_path", "validate --ckpt_path", "generate"):
        steady(*command.split(), "strange.ckpt").refused("could run code")
    with pytest.raises(UserError):
        AtomicCheckpointIO().load_checkpoint("strange.ckpt", weights_only=False)
    url, _ = serve(lambda request: request.reply(Path("strange.ckpt").read_bytes()))
    steady("fit", "--ckpt_path", f"{url}/a.ckpt").refused("could run code")
    assert not Path("ran").exists()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("key", ["callbacks", "logger", "profiler", "strategy", "plugins"])
@pytest.mark.parametrize("value", ["planted.Class", {"class_path": "planted.Class"}])
def test_a_strangers_settings_import_nothing(steady, unbroken, monkeypatch, tmp_path, key, value):
    Path("planted.py").write_text("import os; os.mkdir('ran')")
    monkeypatch.syspath_prepend(tmp_path)
    saved = unbroken.saved()
    saved["steadygpt"]["settings"]["trainer"][key] = value
    torch.save(saved, "strange.ckpt")
    steady("fit", "--ckpt_path", "strange.ckpt").refused(f"trainer.{key}")
    steady("validate", "--ckpt_path", "strange.ckpt").ok()
    assert not Path("ran").exists()


def test_a_newer_format_is_refused_by_name(project, unbroken):
    shutil.copytree(unbroken.run(), project.run())
    (project.run() / "run.json").write_text('{"format_version": 9}')
    project.resume().refused("run.json has format version 9", "Upgrade")
    saved = project.saved()
    saved["steadygpt"]["format_version"] = 9
    torch.save(saved, project.last)
    project.resume().refused("last.ckpt has format version 9", "Upgrade")


@pytest.mark.slow
def test_two_cannot_write_one_run(project):
    project.interrupt(5)
    with project.written_by_another():
        project.resume().refused("Another process is writing")
    project.resume().ok()
