"""A config's run that is built but never trained, so its hardware and text may be absent.

`review` and `bench` read a *plan* from such a run: the facts about it that their checks and
estimates need. `config.plan` holds what the user has stated under `plan:`.
"""

import torch
from jsonargparse import Namespace

from steadygpt.addons.review.of_run import check_memory_alone
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.step_timing import time_step
from steadygpt.cli.hardware import settle_device
from steadygpt.cli.processes import devices_per_node
from steadygpt.cli.request import AssumedHardware, Request, read_request
from steadygpt.cli.resolve import instantiate, seed_run, settle
from steadygpt.datamodule import TextDataModule
from steadygpt.errors import UserError
from steadygpt.fit import build
from steadygpt.module import GPTModule
from steadygpt.support import gpus
from steadygpt.support.devices import device_name, limit_kernel_caches
from steadygpt.support.display import counted
from steadygpt.training.devices.hardware import device_here
from steadygpt.training.run import Run


def build_on_paper(arguments: list[str], description: str = "") -> Run:
    """Build the run that `fit` would train with these arguments, to inspect but never train it.

    `description` is the text that `--help` prints.
    """
    request = read_request("review", arguments, description)
    config = request.config
    _refuse_unknown_classes(request)
    seed_run(request)
    # Complete and check the config as if the planned hardware were here.
    request.assumed_hardware = AssumedHardware(_planned_device(config), _gpu_precision(config))
    start = settle(request)  # the launch's facts besides its settings, like the device
    # If the user states the text's length (`unique_tokens`), the text need not be on this machine.
    start.may_lack_text = bool(config.plan.unique_tokens)
    _put_trainer_on_cpu(config, start.device)
    return build(instantiate(request, start))


def _refuse_unknown_classes(request: Request) -> None:
    """Refuse a module or a data module from which no plan can be read."""
    if not issubclass(request.classes["data"], TextDataModule):
        raise UserError("review is for TextDataModule and its subclasses. Leave --data out.")
    if not issubclass(request.classes["model"], GPTModule):
        raise UserError("review is for GPTModule and its subclasses. State a plan with --plan.")


def _planned_device(config: Namespace) -> torch.device | None:
    """Return the device that the config is for, or None if that is not on this machine."""
    if config.trainer.accelerator == "auto" and not config.plan.gpu:
        return settle_device(config, "fit")  # the device that `fit` would choose
    # The user has named the hardware. `settle_device` would refuse hardware that is absent, so it
    # is skipped. Cap torch's caches of bf16 CPU kernels as it would, or they can fill the RAM.
    limit_kernel_caches()
    if config.plan.gpu:  # like H100, to be reviewed in place of this machine
        return None
    return device_here(config.trainer.accelerator)


def _gpu_precision(config: Namespace) -> str:
    """Return the precision that `fit` would choose on the GPU that `plan.gpu` names.

    Without a name, or with an unknown one, the GPU is taken to have bf16.
    """
    gpu = gpus.recognize(config.plan.gpu or "")
    if gpu and not gpu.has_bf16:
        return "16-mixed"
    return "bf16-mixed"


def _put_trainer_on_cpu(config: Namespace, device: torch.device | None) -> None:
    """Set the config's Trainer to run on the CPU, with one process for each planned device.

    This Trainer never trains, and only serves to count the steps. `device` is the planned device,
    or None if this machine lacks it.
    """
    trainer = config.trainer
    trainer.devices = devices_per_node(config, device, config.plan.devices_per_node)
    trainer.accelerator = "cpu"
    trainer.strategy = "auto"
    trainer.precision = "32-true"
    trainer.logger = False


def add_measured_step(plan: Plan, run: Run) -> None:
    """Time a step of the run in one process on this machine, and note it in the plan."""
    device = run.start.device
    if not device:  # the plan is for hardware that this machine lacks
        raise UserError(
            f"The plan is for a {plan.gpu or 'GPU'}, and --measure times this machine. "
            "Add --plan.gpu null, or leave --measure out."
        )
    memory_finding = check_memory_alone(plan, device)
    if memory_finding.status == "fail":
        raise UserError(f"It cannot be measured in one process here. {memory_finding.message}")

    plan.measured_on = device_name(device)
    if device.type == "cpu":  # the run's processes would share the cores
        threads = max(1, torch.get_num_threads() // (plan.devices_per_node or 1))
        torch.set_num_threads(threads)
        plan.measured_on += f" with {counted(threads, 'thread')}"
    assert plan.engine and plan.batch_size
    plan.step_seconds = time_step(
        run.module, device, run.start.precision, plan.batch_size, plan.engine.accumulation
    )
