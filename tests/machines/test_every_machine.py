"""Every shipped config, a budget and the other commands, on each simulated machine."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from tests.helpers import ROOT, STORY, Project
from tests.machines.simulated import MACHINES, old_driver, without_kernel_on_mps

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the real thing")

OVERLAYS = ("ddp", "fsdp", "zero")
CONFIGS = sorted({path.stem for path in (ROOT / "configs").glob("*.yaml")} - {*OVERLAYS})
NOTICES = {"old driver": "needs driver 580", "macos 14, torch 2.13": "torch>=2.14"}


@pytest.fixture(params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module")
def base(tmp_path_factory, steady, session_cache):
    """Stands in for the hub's models."""
    project = Project(tmp_path_factory.mktemp("base"), steady)
    project.fit("--model.max_context_length=1024", "--trainer.max_steps=4").ok()
    return project.run()


def shrunk(name, base):
    """Write the config with a small network, a short local text and six steps."""
    config = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
    data, model = config["data"], config["model"]
    if "init_from" in model:
        model["init_from"] = str(base)
    else:
        model.update(n_layers=1, n_heads=2, emb_dim=16)
        data.update(tokenizer="char" if data["tokenizer"] == "char" else "bpe")
    if not data.get("chats"):
        Path("text.txt").write_text(STORY.read_text()[:4000])
        data.update(path="text.txt", context_length=32, batch_size=4, val_fraction=0.1)
        for key in ("stride", "split", "test_fraction"):
            data.pop(key, None)
    if "global_batch_size" in data:
        data["global_batch_size"] = 8
    model["warmup"] = 1
    config["trainer"].update(max_steps=6, max_epochs=-1, val_check_interval=3)
    config.setdefault("sample", {})["max_new_tokens"] = 2
    Path("shrunk.yaml").write_text(yaml.safe_dump(config))
    return "shrunk.yaml"


def record_of_a_sound_run(machine, result):
    _, device, _ = MACHINES[machine]
    record = json.loads(Path("lightning_logs/version_0/run.json").read_text())
    assert (record["status"], record["device"]) == ("finished", device)
    assert math.isfinite(record["best_val_loss"])
    assert record["checks_not_made"] == record["fast_paths"]["left_out"] == {}
    assert NOTICES.get(machine, "") in result.err
    return record


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", sorted(CONFIGS, key=lambda name: name != "gpt_small"))
def test_a_shipped_config_trains(steady, base, machine, name):
    simulate, _, precision = MACHINES[machine]
    with simulate() as simulated:
        result = steady("fit", "--config", shrunk(name, base)).ok()
    if machine == "mac":
        assert without_kernel_on_mps(simulated.operations) == []
    record = record_of_a_sound_run(machine, result)
    assert record["precision"] == ("32-true" if name == "the_verdict" else precision)


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["20s", "1e9"])
def test_a_budget_trains(steady, machine, budget):
    Path("text.txt").write_text(STORY.read_text()[:4000])
    small = ["--model.emb_dim=32", "--model.n_layers=1", "--trainer.max_steps=6"]
    with MACHINES[machine][0]():
        result = steady("fit", "--data.path=text.txt", "--budget", budget, *small).ok()
    record_of_a_sound_run(machine, result)


@pytest.mark.slow
def test_the_other_commands_take_the_same_device_and_say_why(project, steady, unbroken, machine):
    simulate, device, _ = MACHINES[machine]
    run = unbroken.run()
    for command in (
        ["generate", run, "--max_new_tokens=2"],
        ["evaluate", run, "--text", unbroken.text],
        ["validate", "--ckpt_path", run, "--trainer.accelerator=auto"],
        ["review", "--config", project.config, "--trainer.accelerator=auto"],
    ):
        with simulate() as simulated:
            result = steady(*command)
        assert result.status == 0 or command[0] == "review", result.err
        assert NOTICES.get(machine, "") in result.err
        if command[0] != "review":
            assert bool(simulated and simulated.operations) == (device != "cpu"), command[0]
    with simulate():
        steady("export", run, "--format=hf", "--output=exported").ok()


@pytest.mark.parametrize("name", OVERLAYS)
@pytest.mark.parametrize("machine", ["mac", "macos 14, torch 2.13", "old driver"])
def test_an_overlay_takes_two_cpu_processes_where_the_gpu_cannot_serve(project, machine, name):
    with (
        MACHINES[machine][0](),
        mock.patch("steadygpt.training.distributed.launching.joined") as joining,
    ):
        joining.side_effect = KeyError  # the other processes would not be simulated
        with pytest.raises(KeyError):
            project.fit("--config", f"configs/{name}.yaml", "--trainer.accelerator=auto")
    trainer = joining.call_args.args[0]
    assert (trainer.strategy.root_device.type, trainer.num_devices) == ("cpu", 2)


def test_under_an_old_driver_the_cpu_can_be_asked_for_and_the_gpu_is_refused(project, steady):
    with old_driver():
        assert "GPU" not in project.fit("--trainer.max_steps=4").ok().err
    with old_driver():
        project.fit("--trainer.accelerator=gpu").refused("needs driver 580", "whl/cu126")
    with old_driver():
        steady("generate", project.run(), "--device=cuda").refused("needs driver 580")


@pytest.mark.needs_addon("review", "sweeps")
@pytest.mark.slow
def test_under_an_old_driver_bench_and_sweep_take_the_cpu(project, steady):
    with old_driver(), mock.patch("steadygpt.addons.review.device_bench.SIZES", (8, 16)):
        bench = steady("bench", "--json")
    assert [each["device"] for each in bench.json()["devices"]] == ["cpu"]
    assert bench.err.count("needs driver 580") == 1

    arguments = ["--config", project.config, "--trainer.accelerator=auto", "--trainer.max_steps=4"]
    with old_driver():
        sweep = steady("sweep", *arguments, "--vary", "model.peak_lr=0.01,0.02", "--seeds=1").ok()
    assert sweep.err.count("needs driver 580") == 1
