"""The Trainer's arguments, from `trainer.*` and from what a launcher has started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from steadygpt.errors import UserError
from steadygpt.settings import Settings
from steadygpt.support import display, ranks
from steadygpt.support.devices import CPU
from steadygpt.support.places import Place
from steadygpt.training.checkpoints.keeping import LastCheckpoint, TopK
from steadygpt.training.checkpoints.saving import AtomicCheckpointIO
from steadygpt.training.devices.hardware import ScoringInFp32, device_here
from steadygpt.training.logs.folder_guard import FolderGuard
from steadygpt.training.logs.plan import PlanPrinter
from steadygpt.training.logs.progress import Progress
from steadygpt.training.logs.recorder import Recorder
from steadygpt.training.logs.timekeeper import Timekeeper
from steadygpt.training.network.network_checks import NetworkChecks
from steadygpt.training.overrides import is_gpt_module
from steadygpt.training.stopping import CleanStop

SHARDED = ("fsdp2", "fsdp2_hybrid")
NAMES = ("auto", "ddp", "ddp_find_unused_parameters_true", "zero", *SHARDED)
CPU_PROCESSES = 2  # what `devices: auto` means on a CPU: enough to try a strategy out

log = logging.getLogger(__name__)


def as_list(value: Any) -> list[Any]:
    """Return a Trainer's argument as a list, whether it is one object or several.

    None, True and False name no object, and so give an empty list.
    """
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def trainer_options(settings: Settings, **stated: Any) -> dict[str, Any]:
    """Build the Trainer's arguments, and set torch's global switches to match them.

    `stated` has the arguments that `fit.py` passes, which win over the `trainer.*` settings. The
    run's own logger is left out, since it needs the run's folder, which is made after all checks.
    """
    _note_overridden(settings, stated)
    options = settings.trainer | stated
    callbacks = _without_unused_callbacks(as_list(options["callbacks"]), options, settings)
    plugins = _with_checkpoint_io(as_list(options["plugins"]), settings)
    device = settings.start.device  # None when planning for hardware that this machine lacks
    is_cpu = device is not None and device.type == "cpu"
    is_sharded = options["strategy"] in SHARDED  # that strategy takes no other precision plugin
    if options["precision"] == "bf16-mixed" and is_cpu and not is_sharded:
        plugins.append(ScoringInFp32())  # trains in bf16, and validates in fp32
        options["precision"] = None  # the plugin states it, and Lightning refuses to get both

    loggers = as_list(options["logger"]) if settings.start.command == "fit" else []
    root = options["default_root_dir"]
    options |= _process_options(options, plugins)
    options |= {
        "callbacks": callbacks,
        "logger": loggers or False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_model_summary": bool(options["enable_model_summary"]),
        "enable_autolog_hparams": False,  # `fit` logs all the settings, not only the model's
        "default_root_dir": Place(root).path() if root else root,
        "max_time": None,  # `CleanStop` enforces it, since Lightning's timer may stop mid-step
    }
    _set_torch_switches(options["deterministic"], device)
    return options


def _note_overridden(settings: Settings, stated: dict[str, Any]) -> None:
    """Tell the user of each plain `trainer.*` that `fit.py` replaces, and note it for run.json."""
    for name, value in stated.items():
        is_plain = isinstance(value, int | float | str | None)
        if is_plain and value != settings.trainer.get(name):
            settings.start.overridden[name] = value
            before = display.as_typed(settings.trainer.get(name))
            log.info("fit.py sets %s to %s, in place of trainer.%s: %s.", name, value, name, before)


def _without_unused_callbacks(
    callbacks: list[Any], options: dict[str, Any], settings: Settings
) -> list[Any]:
    """Leave out those of our callbacks that this command has no use for. The user's all stay."""
    start = settings.start
    unused: list[type] = []
    if start.command != "fit" or options["fast_dev_run"]:  # so there is no run folder
        unused += [Timekeeper, FolderGuard, CleanStop, PlanPrinter, Recorder]
    # `Recorder` is a `Checkpoint`, which a barebones Trainer refuses. The run adds it later.
    if options["barebones"]:
        unused.append(Recorder)
    if not start.saves_checkpoints:
        unused += [TopK, LastCheckpoint]
    if not is_gpt_module(settings.module_class):
        unused.append(NetworkChecks)
    bars = [callback for callback in callbacks if isinstance(callback, ProgressBar)]
    has_own_bar = len(bars) > 1  # one of them is our `Progress`
    if has_own_bar or options["enable_progress_bar"] is False or options["barebones"]:
        unused.append(Progress)
    users_callbacks = settings.trainer["callbacks"]
    return [
        callback
        for callback in callbacks
        if callback in users_callbacks or type(callback) not in unused
    ]


def _with_checkpoint_io(plugins: list[Any], settings: Settings) -> list[Any]:
    """Add our atomic saving to the plugins, unless the user has a `CheckpointIO` among them."""
    checkpoint = settings.checkpoint
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        return [*plugins, AtomicCheckpointIO(checkpoint.background, checkpoint.sharded)]
    # `background` counts only if the user has turned it on, and not if it is left to us.
    if checkpoint.sharded or checkpoint.background is True:
        raise UserError(
            "checkpoint.sharded and checkpoint.background need steadygpt's own CheckpointIO. "
            "Leave them out, or take yours out of trainer.plugins."
        )
    return plugins


def _set_torch_switches(is_deterministic: bool, device: torch.device | None) -> None:
    """Set those of torch's global switches that the Trainer does not set itself."""
    if is_deterministic:  # Lightning sets torch's algorithms and cuBLAS's workspace
        torch.backends.cudnn.deterministic = True
        # Deterministic mode also fills each new buffer, as a debugging aid that only costs time.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device and device.type == "cuda":
        # Allow TF32 ("high"), unless the user has turned it off with torch's newer switch. Set it
        # through the older switch, since Lightning reads that one.
        user_refused_tf32 = torch.backends.cuda.matmul.fp32_precision == "ieee"
        torch.set_float32_matmul_precision("highest" if user_refused_tf32 else "high")


def _process_options(options: dict[str, Any], plugins: list[Any]) -> dict[str, Any]:
    """Return the Trainer's options that say which processes there are, and how they share work."""
    strategy = options["strategy"]
    devices = options["devices"]
    machines = options["num_nodes"]
    has_own_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    launch = _launch_to_join(options)
    if launch:
        from steadygpt.training.distributed.outside_launch import devices_of, environments_of

        devices = devices_of(launch, devices, machines)
        machines = launch.machines
        if not has_own_environment:
            plugins = [*plugins, *environments_of(launch)]
    else:
        # Lightning would take one CPU device, though the named strategy is for several.
        if devices == "auto" and strategy != "auto" and device_here(options["accelerator"]) == CPU:
            devices = CPU_PROCESSES
        if not has_own_environment:  # so that Lightning detects no cluster around this process
            plugins = [*plugins, LightningEnvironment()]

    has_several_processes = machines > 1 or (isinstance(devices, int) and devices > 1)
    if strategy == "auto" and has_several_processes:
        strategy = "ddp"  # a notebook needs no `ddp_notebook`: `steadygpt.run` uses a subprocess
    process_options = {
        "devices": devices,
        "num_nodes": machines,
        "plugins": plugins,
        "strategy": _built_strategy(strategy),
    }
    if strategy in SHARDED:  # FSDP's gathered weights cannot be inference tensors
        process_options["inference_mode"] = False
    return process_options


def _launch_to_join(options: dict[str, Any]) -> ranks.OutsideLaunch | None:
    """Return the job of torchrun or SLURM in which this process is to train, if there is one."""
    launch = ranks.outside_launch()
    if not launch:
        if ranks.is_in_slurm_shell():  # an interactive job, where only this process runs
            log.info(
                "This SLURM job is interactive, so its other tasks are not used. "
                "To train on all of them, start the command with: srun --job-name steadygpt"
            )
        return None
    is_slurm_without_srun = launch.launcher == "SLURM" and "SLURM_STEP_ID" not in os.environ
    if is_slurm_without_srun:
        asks_for_one_process = options["devices"] == options["num_nodes"] == 1
        if options["strategy"] == "auto" and asks_for_one_process:
            return None  # the job has reserved several tasks, but this command runs alone
        log.warning("SLURM gave this job several tasks. Start them with srun, or it will wait.")
    return launch


def _built_strategy(strategy: Any) -> Any:
    """Build the strategy that one of our names stands for. The Trainer gets any other as it is."""
    if strategy in SHARDED:
        from steadygpt.training.distributed.sharded import ShardedStrategy  # a slow import

        # The hybrid shards the weights within each machine, and replicates them across machines.
        return ShardedStrategy(within_machine=strategy == "fsdp2_hybrid")
    # Without `gradient_as_bucket_view`, DDP holds a second copy of the gradients.
    if strategy == "ddp":
        return DDPStrategy(gradient_as_bucket_view=True)
    if strategy == "zero":  # DDP with the optimizer's state sharded
        from steadygpt.training.distributed.zero import ZeroStrategy

        return ZeroStrategy(gradient_as_bucket_view=True)
    # `check_strategy` has checked any name. Of strategy objects, only these two resume exactly.
    if not isinstance(strategy, str | SingleDeviceStrategy | DDPStrategy):
        raise UserError(
            f"trainer.strategy is a {type(strategy).__name__}, which cannot keep a run's "
            f"promises. Choose from: {', '.join(NAMES)}."
        )
    return strategy


@contextmanager
def explaining_refusals() -> Iterator[None]:
    """Wrap the building of a Trainer, and turn Lightning's errors about settings into UserError."""
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"Lightning refuses a trainer setting: {error}") from None


def max_seconds(max_time: Any) -> float | None:
    """Convert `trainer.max_time`, in any of Lightning's forms, to seconds. None is no limit."""
    try:
        return Timer(max_time).time_remaining()  # all of it, since this timer is never started
    except (MisconfigurationException, TypeError):
        raise UserError('Give trainer.max_time as "DD:HH:MM:SS", like "00:01:30:00".') from None


def check_strategy(strategy: Any, precision: Any, module: type) -> None:
    """Refuse a strategy that cannot resume exactly, or cannot take this module or precision."""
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
    """Tell whether the Trainer's options, or a launcher, ask for a job of several processes."""
    strategy = options["strategy"]
    devices = options["devices"]
    is_distributed = strategy != "auto" and not isinstance(strategy, SingleDeviceStrategy)
    has_several_devices = isinstance(devices, int) and devices > 1
    return is_distributed or has_several_devices or bool(ranks.outside_launch())
