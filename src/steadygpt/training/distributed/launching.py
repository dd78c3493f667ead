"""Starting a job's processes and joining them, before anything is written, and parting again."""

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
from lightning.pytorch.strategies import ParallelStrategy

from steadygpt.errors import Interrupted, SteadyError, UserError, agreed
from steadygpt.support import ranks
from steadygpt.support.terminal import stop_signals
from steadygpt.training import distributed
from steadygpt.training.loop import timeout_of

# Processes on one machine meet through this file, so that they open no port to the network.
MEETING_FILE = "STEADYGPT_MEETING_FILE"
QUIET_WAIT_SECONDS = 20  # longer than the other processes usually take to start


@contextmanager
def joined(trainer: Trainer, transfers: bool = False) -> Iterator[None]:
    """`trainer.fit` would do this itself, too late for the processes to agree on a run folder."""
    if not isinstance(trainer.strategy, ParallelStrategy):
        yield
        return
    _start(trainer)
    _join(trainer)
    if transfers:
        distributed.allow_slow_waits()
    try:
        yield
    except (SteadyError, Interrupted) as ending:
        if not ending.agreed:
            raise  # the others learn of it when this process is gone
        _part(trainer)
        if ranks.parent():
            sys.exit(0)  # on any other status, Lightning would kill the parent as it reports
        raise
    _part(trainer)


def _start(trainer: Trainer) -> None:
    strategy: Any = trainer.strategy
    cluster = strategy.cluster_environment
    if isinstance(cluster, LightningEnvironment) and trainer.num_nodes > 1:
        if "MASTER_ADDR" not in os.environ:
            raise UserError(
                f"trainer.num_nodes is {trainer.num_nodes}, and nothing says where the others are. "
                "Start each machine with torchrun or srun, or set trainer.num_nodes to 1."
            )
    elif not cluster.creates_processes_externally:
        os.environ[MEETING_FILE] = str(Path(tempfile.mkdtemp(prefix="steadygpt"), "meeting"))
    if not cluster.creates_processes_externally:
        os.environ[ranks.PARENT] = str(os.getpid())
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // trainer.num_devices))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    if strategy.launcher:
        try:
            strategy.launcher.launch(lambda: None, trainer=trainer)
        except ValueError as error:
            raise UserError(f"Lightning refuses the launch: {error}") from None
    if parent := ranks.parent():
        threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    """NCCL would wait half an hour for a process that is gone."""
    while os.getppid() == parent or os.name != "posix":
        time.sleep(0.5)
    os._exit(1)


def _join(trainer: Trainer) -> None:
    strategy: Any = trainer.strategy
    cluster, device = strategy.cluster_environment, strategy.root_device
    strategy.accelerator.setup_device(device)
    strategy.set_world_ranks()
    options: dict[str, Any] = {"rank": trainer.global_rank, "world_size": trainer.world_size}
    if file := os.environ.get(MEETING_FILE):
        options["store"] = dist.FileStore(file, trainer.world_size)
        if loopback := next((n for _, n in socket.if_nameindex() if n in ("lo", "lo0")), None):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    else:
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    if device.type == "cuda":
        options["device_id"] = device
    backend = strategy.process_group_backend or dist.get_default_backend_for_device(device)
    with _waiting_aloud(trainer):
        dist.init_process_group(backend, timeout=timeout_of(strategy), **options)


@contextmanager
def _waiting_aloud(trainer: Trainer) -> Iterator[None]:
    """torch waits outside Python, where no handler of ours would run, and says nothing."""
    cluster, launch = trainer.strategy.cluster_environment, ranks.outside_launch()  # type: ignore[attr-defined]
    is_local = MEETING_FILE in os.environ
    place = "on this machine" if is_local else f"at {cluster.main_address}:{cluster.main_port}"
    message = (
        f"Process {trainer.global_rank} of {trainer.world_size} is waiting for the others to join "
        f"it {place}. They may still be starting, or preparing the text."
    )
    if launch:
        starter = "srun" if launch.launcher == "SLURM" else launch.launcher
        message += f" If not, check that {starter} started all {trainer.world_size}."
    notice = threading.Timer(QUIET_WAIT_SECONDS, lambda: print(message, file=sys.stderr))
    is_main = threading.current_thread() is threading.main_thread()
    # Nothing is written yet, so a signal may simply end the process.
    stops = stop_signals() if is_main else ()
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in stops}
    notice.start()
    try:
        yield
    finally:
        notice.cancel()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _part(trainer: Trainer) -> None:
    distributed.wait_for_all()  # a launcher ends all processes as soon as one has failed
    dist.destroy_process_group()
    for child in getattr(trainer.strategy.launcher, "procs", []):
        child.wait()
    if os.environ.get(ranks.PARENT) == str(os.getpid()):  # as if it had started nothing
        if file := os.environ.pop(MEETING_FILE, None):
            Path(file).unlink(missing_ok=True)
            Path(file).parent.rmdir()
        for name in (ranks.PARENT, "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)


def require_agreement(facts: dict[str, Any]) -> None:
    """Each process read the settings and the text for itself, perhaps on another machine."""
    first, *others = distributed.gather(facts)
    for rank, theirs in enumerate(others, start=1):
        for name, value in first.items():
            if theirs.get(name) != value:
                message = (
                    f"The processes disagree on {name}: {value} in process 0, and "
                    f"{theirs.get(name)} in process {rank}. Give every machine the same command "
                    "and text, a stated seed, and a trainer.default_root_dir that all can read, "
                    "and stop any other job that writes this run."
                )
                raise agreed(UserError(message))
