"""Telling the user why torch cannot use their NVIDIA card, and what to do about it."""

import torch

from steadygpt.support import display

# CUDA 13 needs this driver and this compute capability. The builds for CUDA 12.6 take older ones.
CUDA_13_DRIVER = 580
CUDA_13_CAPABILITY = 7.5
FIRST_CARD_BEYOND_CUDA_12_6 = (10, 0)  # its compute capability
TESTED_TORCH = "torch==2.13.0"  # as in constraints.txt. From 2.15 on there is no build for 12.6


def explain_missing_code() -> str:
    """Give the cause and the remedy, where CUDA starts and torch has no kernels for the card."""
    needs_cuda_13 = torch.cuda.get_device_capability() >= FIRST_CARD_BEYOND_CUDA_12_6
    remedy = _how_to_install(cuda_13=needs_cuda_13)
    return _explanation(torch.cuda.get_device_name(), "has no code for it", remedy)


def explain_failed_start(card_name: str, driver: int, capability: float) -> str:
    """Give the cause and the remedy, where the driver lists a card and CUDA does not start.

    `driver` is the driver's major version, and `capability` the card's compute capability.
    """
    remedy = _how_to_install(cuda_13=driver >= CUDA_13_DRIVER and capability >= CUDA_13_CAPABILITY)
    if not torch.version.cuda:
        cause = "was built without CUDA"
    elif torch.version.cuda.startswith("13") and driver < CUDA_13_DRIVER:
        cause = f"needs driver {CUDA_13_DRIVER} or newer, and this is {driver}"
    else:
        cause = "cannot start CUDA"
        remedy = "Check CUDA_VISIBLE_DEVICES, and restart if the driver was just updated."
    return _explanation(card_name, cause, remedy)


def _explanation(card_name: str, cause: str, remedy: str) -> str:
    return f"This machine has a GPU ({card_name}), but torch {torch.__version__} {cause}. {remedy}"


def _how_to_install(cuda_13: bool) -> str:
    """Give the command that installs the tested torch for CUDA 13, or else for CUDA 12.6."""
    index = f"https://download.pytorch.org/whl/{'cu130' if cuda_13 else 'cu126'}"
    words = ("install", "--force-reinstall", TESTED_TORCH, "--index-url", index)
    return f"Install a build that fits:\n  {display.command(*words, module='pip')}"
