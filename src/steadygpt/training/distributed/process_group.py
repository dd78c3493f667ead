"""Starting a job's processes, joining them in torch's process group, and leaving it again."""

import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from steadygpt.errors import UserError
from steadygpt.support import ranks
from steadygpt.support.terminal import stop_signals
from steadygpt.training import distributed
from steadygpt.training.loop import timeout_of

# Processes on one machine meet through a file, so that they open no port to the network.
# This environment variable holds its path.
MEETING_FILE = "STEADYGPT_MEETING_FILE"
QUIET_WAIT_SECONDS = 20  # longer than the other processes usually take to start


def start_processes(trainer: Trainer) -> None:
    """Start this machine's other processes, unless torchrun, SLURM or our first process has."""
    strategy: Any = trainer.strategy
    _prepare_environment(trainer, strategy.cluster_environment)
    if strategy.launcher:  # Lightning's helper for starting subprocesses
        try:
            # Lightning runs this program again for each other process. It then calls the given
            # function in this process, where nothing more is needed.
            strategy.launcher.launch(lambda: None, trainer=trainer)
        except ValueError as error:
            raise UserError(f"Lightning refuses the launch: {error}") from None
    parent_pid = ranks.parent()  # None, unless our first process has started this one
    if parent_pid:
        threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()


def _prepare_environment(trainer: Trainer, cluster: Any) -> None:
    """Set the environment variables that the processes started from here will inherit."""
    starts_others = not cluster.creates_processes_externally

    # The processes find each other at MASTER_ADDR on several machines, and else through a file.
    if isinstance(cluster, LightningEnvironment) and trainer.num_nodes > 1:
        if "MASTER_ADDR" not in os.environ:
            raise UserError(
                f"trainer.num_nodes is {trainer.num_nodes}, and nothing says where the others are. "
                "Start each machine with torchrun or srun, or set trainer.num_nodes to 1."
            )
    elif starts_others:
        os.environ[MEETING_FILE] = str(Path(tempfile.mkdtemp(prefix="steadygpt"), "meeting"))

    if starts_others:
        os.environ[ranks.PARENT] = str(os.getpid())

    # Divide the machine's cores among its processes, unless the user has chosen the threads.
    if "OMP_NUM_THREADS" not in os.environ:
        threads_per_process = torch.get_num_threads() // trainer.num_devices
        torch.set_num_threads(max(1, threads_per_process))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def _exit_with_parent(parent_pid: int) -> None:
    """Watch the parent from a thread, and end this process once the parent has died.

    NCCL would otherwise wait half an hour for the dead process.
    """
    # An orphan gets a new parent id, but only on POSIX. Elsewhere this loop never ends.
    can_detect_death = os.name == "posix"
    while os.getppid() == parent_pid or not can_detect_death:
        time.sleep(0.5)
    os._exit(1)


def join(trainer: Trainer) -> None:
    """Join the job's process group, which waits until every process has come."""
    strategy: Any = trainer.strategy
    device = strategy.root_device
    strategy.accelerator.setup_device(device)
    strategy.set_world_ranks()

    options: dict[str, Any] = {"rank": trainer.global_rank, "world_size": trainer.world_size}
    meeting_file = os.environ.get(MEETING_FILE)
    if meeting_file:  # all processes are on this machine, and find each other through that file
        options["store"] = dist.FileStore(meeting_file, trainer.world_size)
        _keep_gloo_on_loopback()
    else:
        cluster = strategy.cluster_environment
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    if device.type == "cuda":
        options["device_id"] = device

    backend = strategy.process_group_backend or dist.get_default_backend_for_device(device)
    with _announcing_long_wait(trainer):
        dist.init_process_group(backend, timeout=timeout_of(strategy), **options)


def _keep_gloo_on_loopback() -> None:
    """Make gloo listen on this machine alone, unless the user has named an interface."""
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):  # on Linux, and on macOS
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            return


@contextmanager
def _announcing_long_wait(trainer: Trainer) -> Iterator[None]:
    """Say so if the block waits long for the other processes, and let a signal end the wait.

    torch waits silently in C++ code, where Python's signal handlers never run. So the stop signals
    get their default action, which ends the process. That is safe, as the run has no files yet.
    """
    message = _waiting_message(trainer)
    notice = threading.Timer(QUIET_WAIT_SECONDS, lambda: print(message, file=sys.stderr))
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():  # only it may set handlers
        for number in stop_signals():
            earlier_handlers[number] = signal.signal(number, signal.SIG_DFL)
    notice.start()
    try:
        yield
    finally:
        notice.cancel()
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _waiting_message(trainer: Trainer) -> str:
    """Say where this process waits for the others, and what to check if they do not come."""
    if MEETING_FILE in os.environ:
        place = "on this machine"
    else:
        cluster = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        place = f"at {cluster.main_address}:{cluster.main_port}"
    message = (
        f"Process {trainer.global_rank} of {trainer.world_size} is waiting for the others to join "
        f"it {place}. They may still be starting, or preparing the text."
    )
    launch = ranks.outside_launch()
    if launch:
        command = "srun" if launch.launcher == "SLURM" else launch.launcher
        message += f" If not, check that {command} started all {trainer.world_size}."
    return message


def leave(trainer: Trainer) -> None:
    """Leave the process group together, and wait for the processes that this one has started."""
    # No process may exit early: on a failure status, a launcher would kill the others at once.
    distributed.wait_for_all()
    dist.destroy_process_group()
    for child in getattr(trainer.strategy.launcher, "procs", []):
        child.wait()
    has_started_others = os.environ.get(ranks.PARENT) == str(os.getpid())
    if has_started_others:
        _clear_environment()


def _clear_environment() -> None:
    """Remove the meeting file and the job's variables, as if this process had started no other."""
    meeting_file = os.environ.pop(MEETING_FILE, None)
    if meeting_file:
        Path(meeting_file).unlink(missing_ok=True)
        Path(meeting_file).parent.rmdir()
    for name in (ranks.PARENT, "LOCAL_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
