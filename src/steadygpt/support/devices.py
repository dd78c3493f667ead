"""This machine's devices: naming one, waiting for it, and noticing a GPU that torch cannot use."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadygpt.errors import RunError
from steadygpt.support import display


def _cpu_capabilities() -> dict[str, Any]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())  # older versions of torch lack it


def has_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return any(has for name, has in _cpu_capabilities().items() if "bf16" in name)
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def has_quick_bf16() -> bool:
    """Whether this CPU has x86's instructions for it. On Arm's, nobody has measured a gain yet."""
    return any(_cpu_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def limit_kernel_caches() -> None:
    """A CPU keeps a bf16 kernel for each shape. With chats of all lengths, they take a gigabyte."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # each is read when its cache is first used


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpu_capabilities().get("cpu_name") or platform.processor() or platform.machine()


def memory_bytes(device: torch.device) -> int | None:
    """A GPU's own, or the machine's up to a container's limit. None where it cannot be read."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def peak_host_bytes() -> int:
    """The most memory that this process has held. Windows has no such count."""
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def require_on(device: torch.device, what: str, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.device.type != device.type or (tensor.device.index or 0) != (device.index or 0):
            raise RunError(
                f"The work was meant for {device}, and {what} is on {tensor.device}. "
                "Look for a callback or a network of your own that moves it."
            )


# CUDA 13 needs this driver and this compute capability. The builds for CUDA 12.6 take older ones.
CUDA_13_DRIVER, CUDA_13_CAPABILITY = 580, 7.5
TESTED_TORCH = "torch==2.13.0"  # as in constraints.txt. From 2.15 on there is no build for 12.6


def unusable_gpu() -> str | None:
    """The cause and the remedy, if there is such a GPU."""
    if torch.cuda.is_available():
        if torch.version.hip or _has_code_for(capability := torch.cuda.get_device_capability()):
            return None
        name, cause = torch.cuda.get_device_name(), "has no code for it"
        remedy = _install(cuda_13=capability >= (10, 0))
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (found := _ask_the_driver()):
        return None
    else:
        name, driver, compute_capability = found
        remedy = _install(driver >= CUDA_13_DRIVER and compute_capability >= CUDA_13_CAPABILITY)
        if not torch.version.cuda:
            cause = "was built without CUDA"
        elif torch.version.cuda.startswith("13") and driver < CUDA_13_DRIVER:
            cause = f"needs driver {CUDA_13_DRIVER} or newer, and this is {driver}"
        else:
            cause = "cannot start CUDA"
            remedy = "Check CUDA_VISIBLE_DEVICES, and restart if the driver was just updated."
    return f"This machine has a GPU ({name}), but torch {torch.__version__} {cause}. {remedy}"


def _install(cuda_13: bool) -> str:
    index = f"https://download.pytorch.org/whl/{'cu130' if cuda_13 else 'cu126'}"
    words = ("install", "--force-reinstall", TESTED_TORCH, "--index-url", index)
    return f"Install a build that fits:\n  {display.command(*words, module='pip')}"


def _has_code_for(capability: tuple[int, int]) -> bool:
    """Machine code runs within its generation, and portable code on every later GPU too."""
    for entry in torch.cuda.get_arch_list():  # like sm_86 or compute_120
        kind, _, number = entry.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _ask_the_driver() -> tuple[str, int, float] | None:
    """The first GPU's name, the driver's major version, and the GPU's compute capability."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        name, driver, capability = answer.stdout.partition("\n")[0].split(", ")
        return name, int(driver.partition(".")[0]), float(capability)
    return None
