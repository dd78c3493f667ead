"""The `plan.*` settings, and building a config's objects for hardware or text that is not here."""

from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace

from steadygpt.data.sources import find_source
from steadygpt.data.vocabularies import named_tokenizer
from steadygpt.engine.hardware import choose_precision, device_here
from steadygpt.engine.trainer import CPU_PROCESSES
from steadygpt.errors import UserError
from steadygpt.plan.checks import CHECKS
from steadygpt.plan.plan import CONFIG_FACTS
from steadygpt.support import gpus
from steadygpt.support.places import Place


def add_to(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("What review needs to know, and the reasons that it accepts")
    for name, (kind, meaning) in CONFIG_FACTS.items():
        group.add_argument(f"--plan.{name}", type=kind | str | None, help=meaning)
    for name in CHECKS:
        meaning = f"Your reason for departing from the `{name}` check."
        group.add_argument(f"--plan.{name}", type=str | None, help=meaning)


def hardware(config: Namespace, for_review: bool) -> tuple[torch.device | None, str]:
    """The device, if it is this machine's, and the precision."""
    accelerator, asked = config.trainer.accelerator, config.trainer.precision
    device = device_here(accelerator)
    if for_review and (config.plan.gpu or not device):
        gpu = gpus.recognize(config.plan.gpu or "")
        return None, asked or ("16-mixed" if gpu and not gpu.has_bf16 else "bf16-mixed")
    return device, choose_precision(accelerator, asked)


def stand_in_for_the_trainer(config: Namespace, device: torch.device | None) -> None:
    """A review needs a Trainer only to count steps, so it gets as many CPU processes."""
    trainer, devices = config.trainer, config.trainer.devices
    if devices in ("auto", -1, "-1"):
        on_cpu = CPU_PROCESSES if device and trainer.strategy != "auto" else 1
        here = torch.accelerator.device_count() if device and device.type != "cpu" else on_cpu
        devices = config.plan.devices_per_node or here
    elif isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    trainer.devices = len(devices) if isinstance(devices, list) else devices
    trainer.accelerator, trainer.strategy, trainer.precision = "cpu", "auto", "32-true"
    trainer.logger = False


def vocab_size(data: Any) -> int | None:
    """None if the corpus is at hand, and can be measured."""
    try:
        for path in data.text.paths:
            if Place(path).is_local:
                find_source(path, None)
    except UserError:
        if data.tokenizer_name == "char":
            raise
        is_learned = data.tokenizer_name == "bpe"
        return (
            data.bpe_vocab_size if is_learned else named_tokenizer(data.tokenizer_name).vocab_size
        )
    return None
