"""Signals, limits and permissions, which only a process of its own can meet."""

import functools
import gc
import multiprocessing.synchronize
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from steadygpt import GPTModule
from steadygpt.training.resume import workers as loader_workers
from tests.helpers import Project, posix_only
from tests.support.run_state import differences

pytestmark = posix_only


def start(project, *arguments, setup=None):
    from tests.support.forked import Command

    return Command(["fit", "--config", project.config, *arguments], project.folder / "log", setup)


def at_step_six(action):
    stock = GPTModule.on_before_optimizer_step

    def hook(self, optimizer):
        if self.global_step == 5:
            action()
        stock(self, optimizer)

    GPTModule.on_before_optimizer_step = hook


def wait_for_go():
    print("waiting", flush=True)
    while not Path("go").exists():
        time.sleep(0.01)


def limit_file_size(size):
    """To a writer this is a full disk, and it needs no privileges to arrange."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def become_nobody():
    if os.geteuid() == 0:
        os.setgid(65534)
        os.setuid(65534)


@pytest.mark.slow
@pytest.mark.parametrize("number", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_to_the_whole_group_finishes_the_step_and_saves(project, unbroken, number):
    number = getattr(signal, number)
    command = start(
        project, "--data.num_workers", 2, setup=functools.partial(at_step_six, wait_for_go)
    )
    assert command.wait_until(lambda: "waiting" in command.output)
    project.resume().refused("Another process is writing")
    command.send(number)
    Path("go").touch()
    assert command.wait() == 128 + number
    assert "fit --ckpt_path lightning_logs/version_0/checkpoints/last.ckpt" in command.output
    assert "Traceback" not in command.output
    assert project.saved()["global_step"] == 6
    assert start(project, "--ckpt_path", "last").wait() == 0
    assert differences(project.run(), unbroken.run()) == []


def lose_the_output(way):
    from tests.support.soak import close_the_pipe

    if way == "pipe":
        return close_the_pipe()
    if way == "terminal":
        far_end, lost = os.openpty()
        os.close(far_end)
    else:
        lost = os.open("/dev/full", os.O_WRONLY)
    os.dup2(lost, 1)
    return os.dup2(lost, 2)


def lose_the_output_and_signal(way, number):
    lose_the_output(way)
    if number:
        signal.raise_signal(number)


@pytest.mark.parametrize("way", ["pipe", "terminal", *["disk"] * os.path.exists("/dev/full")])
@pytest.mark.parametrize("number", [0, signal.SIGINT])
@pytest.mark.slow
def test_output_that_cannot_be_written_costs_no_step(project, way, number):
    action = functools.partial(lose_the_output_and_signal, way, number)
    command = start(project, setup=functools.partial(at_step_six, action))
    assert command.wait() == (130 if number else 0)
    assert project.saved()["global_step"] == (6 if number else 24)


def hang_up_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step_six(lambda: signal.raise_signal(signal.SIGHUP))


def test_nohup_keeps_its_meaning(project):
    assert start(project, setup=hang_up_under_nohup).wait() == 0


def without_flock(host):
    from tests.support import soak

    soak.without_flock(host)
    if host == "first":
        at_step_six(wait_for_go)


@pytest.mark.slow
def test_without_flock_a_killed_run_goes_on_from_another_machine(project, unbroken):
    first = start(project, setup=functools.partial(without_flock, "first"))
    assert first.wait_until(lambda: "waiting" in first.output)
    again = functools.partial(
        start, project, "--auto_resume", setup=functools.partial(without_flock, "second")
    )
    assert (second := again()).wait() == 2 and "Another process is writing" in second.output
    first.send(signal.SIGKILL)
    first.wait()
    assert (second := again()).wait() == 0, second.output
    assert differences(project.run(), unbroken.run()) == []


def die_while_exporting():
    from steadygpt.addons.export import hf_export

    hf_export.write_hf = lambda *_: signal.raise_signal(signal.SIGKILL)


@pytest.mark.slow
def test_a_killed_export_hides_nothing_and_the_next_tidies_up(steady, unbroken, tmp_path):
    from tests.support.forked import Command

    arguments = ["export", unbroken.run(), "--format=hf", f"--output={tmp_path}/out/model"]
    assert Command(arguments, tmp_path / "log", die_while_exporting).wait() == 137
    assert os.listdir("out") == ["model.unfinished-export"]
    steady(*arguments).ok()
    assert os.listdir("out") == ["model"]


def signal_the_group_as_a_worker_starts():
    stock = loader_workers._leave_signals_to_the_trainer

    def start_worker(number):
        os.killpg(0, signal.SIGTERM)
        stock(number)

    loader_workers._leave_signals_to_the_trainer = start_worker


def test_a_signal_while_the_workers_start_is_a_clean_stop(project):
    command = start(project, "--data.num_workers", 2, setup=signal_the_group_as_a_worker_starts)
    assert command.wait(60) == 143 and "Traceback" not in command.output


def kill_a_worker(with_the_lock):
    if with_the_lock:  # as if it died while it looked whether to stop
        for each in gc.get_objects():
            if type(each) is multiprocessing.synchronize.Event:
                each._cond.acquire()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler can miss the death
    multiprocessing.active_children()[0].kill()


@pytest.mark.parametrize("with_the_lock", [False, True])
@pytest.mark.slow_after_first
def test_a_worker_that_dies_ends_the_run_and_does_not_hang_it(project, with_the_lock):
    setup = functools.partial(at_step_six, functools.partial(kill_a_worker, with_the_lock))
    command = start(project, "--data.num_workers", 2, setup=setup)
    assert command.wait(60) == 1
    assert project.record()["status"] == "failed"


def fail_to_stop_the_workers():
    def interrupted(*_):
        raise RuntimeError("torch reports a dead worker from a signal handler, at any line")

    loader_workers.stop_workers = interrupted
    _MultiProcessingDataLoaderIter._shutdown_workers = lambda self: None


@pytest.mark.slow
def test_a_leftover_worker_does_not_hang_the_exit(project):
    command = start(project, "--data.num_workers", 2, setup=fail_to_stop_the_workers)
    assert command.wait(60) == 0
    assert "torch reports a dead worker" in command.output


def test_a_second_ctrl_c_stops_at_once(project):
    command = start(project, setup=functools.partial(at_step_six, wait_for_go))
    assert command.wait_until(lambda: "waiting" in command.output)
    command.send(signal.SIGINT)
    assert command.wait_until(lambda: "Ctrl-C again" in command.output)
    command.send(signal.SIGINT)
    assert command.wait() == 130
    assert project.saved()["global_step"] == 4


@pytest.mark.parametrize("size", [50_000, 3_000], ids=["in a checkpoint", "in the event file"])
@pytest.mark.slow_after_first
def test_a_full_disk_is_named_and_leaves_the_checkpoints_whole(project, unbroken, size):
    command = start(
        project, setup=functools.partial(at_step_six, functools.partial(limit_file_size, size))
    )
    assert command.wait() == 1
    assert "File too large. Free some room" in command.output
    assert "The last good checkpoint is from step 4" in command.output
    assert "Traceback" not in command.output
    assert not list(project.run().rglob("*.partial"))
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []


@pytest.fixture
def public(steady, monkeypatch):
    """A project that any user can read, with a cache that any user can write."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    monkeypatch.setenv("STEADYGPT_CACHE", str(folder / "cache"))
    monkeypatch.chdir(folder)
    yield Project(folder, steady)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    shutil.rmtree(folder)


def forbid_writing(folder):
    for path in (folder, *folder.rglob("*")):
        if path.is_dir():
            path.chmod(0o555)


def lose_permission():
    forbid_writing(Path("lightning_logs"))
    become_nobody()


def test_a_folder_that_turns_unwritable_is_named_and_no_checkpoint_is_lost(public):
    command = start(public, setup=functools.partial(at_step_six, lose_permission))
    assert command.wait() == 1
    assert "Permission denied" in command.output and "from step 4" in command.output
    assert "Traceback" not in command.output
    assert public.saved()["global_step"] == 4


def test_an_unwritable_folder_is_refused_before_training(public):
    public.interrupt(5)
    for arguments, named in (
        (["--ckpt_path", "last"], "Cannot write to"),
        ([], "Cannot make a run folder"),
    ):
        command = start(public, *arguments, setup=fit_as_nobody)
        assert command.wait() == 2
        assert named in command.output and "Permission denied" in command.output


def fit_as_nobody():
    """Drop privileges once the imports are done: Python itself may lie where nobody cannot read."""
    from steadygpt.training.run import Run

    stock = Run._open_folder

    def open_folder(*arguments):
        lose_permission()
        return stock(*arguments)

    Run._open_folder = open_folder


@pytest.mark.needs_addon("recovery")
@pytest.mark.slow
def test_a_short_soak(tmp_path):
    from tests.support.soak import soak

    made, _, different = soak(tmp_path, interruptions=8, seed=1, extra=[])
    assert made.total() >= 4
    assert different == []
