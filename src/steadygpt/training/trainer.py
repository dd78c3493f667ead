"""The Trainer's arguments, from `trainer.*` and from what a launcher has started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from steadygpt.errors import UserError
from steadygpt.settings import Settings
from steadygpt.support import display, ranks
from steadygpt.support.devices import CPU, gpu_count
from steadygpt.support.places import Place
from steadygpt.training.checkpoints.keeping import LastCheckpoint, TopK
from steadygpt.training.checkpoints.saving import AtomicCheckpointIO
from steadygpt.training.devices.hardware import ScoringInFp32, device_here
from steadygpt.training.distributed.zero import ZeroStrategy
from steadygpt.training.logs.folder_guard import FolderGuard
from steadygpt.training.logs.progress import Progress
from steadygpt.training.logs.recorder import Recorder
from steadygpt.training.logs.summary import PlanPrinter
from steadygpt.training.logs.timekeeper import Timekeeper
from steadygpt.training.network.network_checks import NetworkChecks
from steadygpt.training.overrides import is_gpt_module
from steadygpt.training.scores.monitor_check import MonitorCheck
from steadygpt.training.stopping import CleanStop

SHARDED = ("fsdp2", "fsdp2_hybrid")
NAMES = ("auto", "ddp", "ddp_find_unused_parameters_true", "zero", *SHARDED)
CPU_PROCESSES = 2  # what `devices: auto` means on a CPU: enough to try a strategy out

log = logging.getLogger(__name__)


def as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def trainer_options(settings: Settings, **stated: Any) -> dict[str, Any]:
    """Without what belongs to a run folder, which the run adds once every check has passed."""
    options = settings.trainer | stated
    for name, value in stated.items():
        if isinstance(value, int | float | str | None) and value != settings.trainer.get(name):
            settings.start.overridden[name] = value
            before = display.as_typed(settings.trainer.get(name))
            log.info("fit.py sets %s to %s, in place of trainer.%s: %s.", name, value, name, before)
    callbacks = _switched_on(as_list(options["callbacks"]), options, settings)
    plugins = as_list(options["plugins"])
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        keep = settings.checkpoint
        plugins.append(AtomicCheckpointIO(keep.background, keep.sharded))
    elif settings.checkpoint.sharded or settings.checkpoint.background is True:
        raise UserError(
            "checkpoint.sharded and checkpoint.background need steadygpt's own CheckpointIO. "
            "Leave them out, or take yours out of trainer.plugins."
        )
    is_cpu = settings.start.device and settings.start.device.type == "cpu"
    is_sharded = options["strategy"] in SHARDED  # that strategy takes no other class
    if options["precision"] == "bf16-mixed" and is_cpu and not is_sharded:
        options["precision"], plugins = None, [*plugins, ScoringInFp32()]
    ours: dict[str, Any] = {
        "callbacks": callbacks,
        **distribution(options, plugins),
        "logger": (settings.start.command == "fit" and as_list(options["logger"])) or False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_model_summary": bool(options["enable_model_summary"]),
        "enable_autolog_hparams": False,  # `fit` logs all the settings, not only the model's
        "default_root_dir": options["default_root_dir"]
        and Place(options["default_root_dir"]).path(),
        "max_time": None,  # `CleanStop` keeps it, since Lightning's timer may stop inside a step
    }
    if options["deterministic"]:  # Lightning sets torch's algorithms and cuBLAS's workspace
        torch.backends.cudnn.deterministic = True
        # A debugging aid that would write every new buffer, the logits included, once more.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if settings.start.device and settings.start.device.type == "cuda":
        # TF32, unless the user has turned it off. By torch's older switch, which Lightning reads.
        is_turned_off = torch.backends.cuda.matmul.fp32_precision == "ieee"
        torch.set_float32_matmul_precision("highest" if is_turned_off else "high")
    return options | ours


def _switched_on(callbacks: list[Any], options: dict[str, Any], settings: Settings) -> list[Any]:
    """Leave out those of our callbacks that this command has no use for."""
    start = settings.start
    unused: list[type] = []
    if start.command != "fit" or options["fast_dev_run"]:  # so there is no run folder
        unused += [Timekeeper, FolderGuard, CleanStop, PlanPrinter, Recorder]
        unused += [MonitorCheck]
    if options["barebones"]:  # Lightning then refuses any `Checkpoint`, so the run adds it later
        unused.append(Recorder)
    if not start.saves_checkpoints:
        unused += [TopK, LastCheckpoint]
    if not is_gpt_module(settings.module_class):
        unused.append(NetworkChecks)
    bars = [each for each in callbacks if isinstance(each, ProgressBar)]
    has_own_bar = len(bars) > 1
    if has_own_bar or options["enable_progress_bar"] is False or options["barebones"]:
        unused.append(Progress)
    own = settings.trainer["callbacks"]
    return [each for each in callbacks if each in own or type(each) not in unused]


@contextmanager
def explaining_refusals() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"Lightning refuses a trainer setting: {error}") from None


def max_seconds(max_time: Any) -> float | None:
    try:
        return Timer(max_time).time_remaining()
    except (MisconfigurationException, TypeError):
        raise UserError('Give trainer.max_time as "DD:HH:MM:SS", like "00:01:30:00".') from None


def check_strategy(strategy: Any, precision: Any, module: type) -> None:
    if strategy in SHARDED and not is_gpt_module(module):
        raise UserError(
            f"{strategy} is for GPTModule and its subclasses. Set trainer.strategy to ddp."
        )
    if isinstance(strategy, str) and strategy not in NAMES:
        raise UserError(
            f"trainer.strategy is {strategy}, which cannot resume a run exactly. "
            f"Choose from: {', '.join(NAMES)}."
        )
    if strategy in SHARDED and str(precision) in ("16", "16-mixed"):
        raise UserError(
            "FSDP2 has no loss scaling here, which fp16 needs. "
            "Set trainer.precision to 32-true, or trainer.strategy to zero."
        )


def asks_for_several(options: dict[str, Any]) -> bool:
    strategy, devices = options["strategy"], options["devices"]
    is_one = strategy == "auto" or isinstance(strategy, SingleDeviceStrategy)
    return not is_one or (isinstance(devices, int) and devices > 1) or bool(ranks.outside_launch())


def starts_processes(options: dict[str, Any]) -> bool:
    """Whether this process would start others. Under a launcher, they have been started."""
    devices = options["devices"]
    asks_for_one = devices == 1 or (isinstance(devices, list) and len(devices) <= 1)
    on_several_gpus = not asks_for_one and gpu_count() > 1
    is_started = ranks.outside_launch() or "LOCAL_RANK" in os.environ
    return (asks_for_several(options) or on_several_gpus) and not is_started


def distribution(options: dict[str, Any], plugins: list[Any]) -> dict[str, Any]:
    """The Trainer's options that say which processes there are, and how they share the work."""
    strategy, devices, machines = options["strategy"], options["devices"], options["num_nodes"]
    launch = ranks.outside_launch()
    asks_for_one = strategy == "auto" and devices == machines == 1
    if ranks.is_in_slurm_shell() and not launch:
        log.info(
            "This SLURM job is interactive, so its other tasks are not used. "
            "To train on all of them, start the command with: srun --job-name steadygpt"
        )
    if launch and launch.launcher == "SLURM" and "SLURM_STEP_ID" not in os.environ:
        if asks_for_one:
            launch = None  # a batch script that holds several tasks, and runs this one alone
        else:
            log.warning("SLURM gave this job several tasks. Start them with srun, or it will wait.")
    if launch:
        if not isinstance(devices, list) or len(devices) != launch.per_machine:
            devices = launch.per_machine
        machines = launch.machines
        stated = options["devices"], options["num_nodes"]
        if stated[0] not in (1, "auto", devices) or stated[1] not in (1, machines):
            log.warning(
                "%s started %d process(es) on each of %d machine(s), and that holds over "
                "trainer.devices and trainer.num_nodes.",
                *(launch.launcher, launch.per_machine, machines),
            )
    elif devices == "auto" and strategy != "auto" and _is_on_cpu(options["accelerator"]):
        devices = CPU_PROCESSES

    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        if launch is None:
            plugins = [*plugins, LightningEnvironment()]
        elif launch.launcher == "SLURM":  # its own requeueing would save in the middle of a step
            os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(launch.per_machine))
            plugins = [*plugins, SLURMEnvironment(auto_requeue=False)]
    chosen = {"devices": devices, "num_nodes": machines, "plugins": plugins}
    if strategy in SHARDED:  # FSDP's gathered weights cannot be inference tensors
        chosen["inference_mode"] = False
    is_several = machines > 1 or (isinstance(devices, int) and devices > 1)
    if strategy == "auto" and is_several:
        strategy = "ddp"  # from a notebook, `steadygpt.run` starts it in a process of its own
    return chosen | {"strategy": _build(strategy)}


def _is_on_cpu(accelerator: Any) -> bool:
    return device_here(accelerator) == CPU


def _build(strategy: Any) -> Any:
    if strategy in SHARDED:
        from steadygpt.training.distributed.sharded import ShardedStrategy  # a slow import

        return ShardedStrategy(within_machine=strategy == "fsdp2_hybrid")
    if strategy in ("ddp", "zero"):
        kind = ZeroStrategy if strategy == "zero" else DDPStrategy
        return kind(gradient_as_bucket_view=True)  # or DDP holds a second copy of the gradients
    if not isinstance(strategy, str | SingleDeviceStrategy | DDPStrategy):
        raise UserError(
            f"trainer.strategy is a {type(strategy).__name__}, which cannot keep a run's "
            f"promises. Choose from: {', '.join(NAMES)}."
        )
    return strategy
