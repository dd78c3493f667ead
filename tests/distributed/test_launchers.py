"""The real launchers, each with fresh interpreters."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from steadygpt.training.distributed import process_group
from tests.distributed.job import MEETING_FILE, OVERLAYS, Job
from tests.helpers import ROOT, posix_only
from tests.support.run_state import differences

pytestmark = posix_only
# A callback for a process that the test does not start itself.
STOPPER = """
import os, signal, lightning.pytorch as pl
class Stopper(pl.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_rank == 1 and str(trainer.global_step + 1) == os.environ.get("STOP_AT"):
            signal.raise_signal(signal.SIGTERM)
"""


def start(command, **environment):
    Path("stopper.py").write_text(STOPPER)
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src"), os.getcwd()])}
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | paths | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def fit_arguments(project, overlay):
    stopper = "--trainer.callbacks=stopper.Stopper"
    return ["-m", "src.cli", "fit", "--config", project.config, *OVERLAYS[overlay], stopper]


@pytest.mark.slow
def test_lightning_starts_the_processes_itself(project):
    arguments = [*fit_arguments(project, "zero"), "--seed_everything", "true"]
    done = start([sys.executable, *arguments], STOP_AT="6")
    assert done.returncode == 143, done.stdout
    assert done.stdout.count("Interrupted at step 6") == 1 and "Warning" not in done.stdout
    assert project.record()["processes"] == 2


def can_isolate_the_network():
    trial = ["unshare", "--net", "--map-root-user", "true"]
    return shutil.which("unshare") and subprocess.run(trial, capture_output=True).returncode == 0


# Run in a network namespace that has only loopback, since torchrun listens on every interface.
LOOPBACK_UP = (
    "import fcntl, socket, struct; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))"
)


@pytest.mark.slow
def test_two_torchrun_nodes_with_their_own_caches_train_and_resume(project):
    if not can_isolate_the_network():
        pytest.skip("needs unshare, to keep torchrun to loopback")

    def both_nodes(*more, **environment):
        lines = [shlex.join([sys.executable, "-c", LOOPBACK_UP])]
        for node in (0, 1):
            torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank"
            meeting = f"{node} --master-addr 127.0.0.1 --master-port 29500"
            command = [sys.executable, *torchrun.split(), *meeting.split()]
            command += map(str, [*fit_arguments(project, "fsdp"), *more])
            lines.append(f"STEADYGPT_CACHE=cache{node} {shlex.join(command)} &")
        isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", "\n".join([*lines, "wait"])]
        return start(isolated, GLOO_SOCKET_IFNAME="lo", **environment).stdout

    Job.fit(project, *OVERLAYS["fsdp"]).ok()
    assert both_nodes(STOP_AT="6").count("Interrupted at step 6") == 1
    assert both_nodes("--auto_resume").count("Finished") == 1
    assert all(any(Path(f"cache{node}").rglob("train.bin")) for node in (0, 1))
    assert differences(project.run(0), project.run(1)) == []


NOTEBOOK = """
import lightning.pytorch as pl, steadygpt
data = steadygpt.TextDataModule("text.txt", tokenizer="bytes", context_length=16)
module = steadygpt.GPTModule(257, 16, n_layers=1, emb_dim=16)
two = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_notebook"}
pl.Trainer(max_steps=4, **two, **steadygpt.guarantees("kept")).fit(module, data)
print("handed back:", module.network.head.weight.equal(steadygpt.load("kept").network.head.weight))
"""


@pytest.mark.slow
def test_a_trainer_of_ones_own_forks_its_processes_as_in_a_notebook(project):
    if not can_isolate_the_network():
        pytest.skip("needs unshare, to keep Lightning's launcher to loopback")
    script = [sys.executable, "-c", LOOPBACK_UP + NOTEBOOK]
    done = start(["unshare", "--net", "--map-root-user", *script], GLOO_SOCKET_IFNAME="lo")
    assert "handed back: True" in done.stdout, done.stdout


@pytest.mark.slow
def test_the_processes_take_their_places_from_slurms_variables(project):
    from tests.support.forked import Command

    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_STEP_ID": "0"}
    job[MEETING_FILE] = str(project.folder / "meeting")
    tasks = [
        Command(
            ["fit", "--config", project.config, "--auto_resume"],
            project.folder / f"log{rank}",
            SLURM_PROCID=rank,
            SLURM_LOCALID=rank,
            **job,
        )
        for rank in "01"
    ]
    assert [task.wait() for task in tasks] == [0, 0], tasks[0].output + tasks[1].output
    assert project.record()["processes"] == 2 and tasks[1].output == ""


def test_a_batch_script_with_several_tasks_can_still_run_one_process(project, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    project.fit("--trainer.max_steps", 4).ok()
    assert project.record()["processes"] == 1


@pytest.mark.parametrize("name", ["bash", "interactive"])
def test_an_interactive_slurm_shell_runs_one_process(project, monkeypatch, name):
    for variable, value in {"NTASKS": "4", "STEP_ID": "0", "PROCID": "0", "JOB_NAME": name}.items():
        monkeypatch.setenv(f"SLURM_{variable}", value)
    assert "srun --job-name" in project.fit("--trainer.max_steps", 4).ok().err
    assert project.record()["processes"] == 1


def impatient():
    process_group.QUIET_WAIT_SECONDS = 0.1


@pytest.mark.parametrize(("rank", "number"), [("0", signal.SIGTERM), ("1", signal.SIGINT)])
def test_a_process_says_what_it_waits_for_and_a_signal_ends_it(project, rank, number):
    from tests.support.forked import Command

    job = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
    job |= {"SLURM_NODEID": "0", MEETING_FILE: str(project.folder / "meeting")}
    alone = Command(["fit", "--config", project.config], project.folder / "log", impatient, **job)
    assert alone.wait_until(lambda: "srun started all 2" in alone.output, 60), alone.output
    assert f"Process {rank} of 2 is waiting" in alone.output
    alone.send(number)
    assert alone.wait(30) == 128 + number and not project.run().exists()
