"""This machine's devices: which of them torch can use, choosing one, and waiting for it."""

import logging
import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from steadygpt.errors import RunError, UserError
from steadygpt.support import display

CPU = torch.device("cpu")
# Before this version, some matrix products on Apple's GPU are wrong, and raise nothing.
FIRST_TORCH_FOR_MPS = "2.14"

log = logging.getLogger(__name__)


def _cpu_capabilities() -> dict[str, Any]:
    """Return what torch knows of this CPU: its name, and a flag for each set of instructions."""
    if not hasattr(torch.cpu, "get_capabilities"):  # as in older versions of torch
        return {}
    return dict(torch.cpu.get_capabilities())


def has_bf16(device: torch.device) -> bool:
    """Tell whether the device computes in bf16 without emulating it."""
    if device.type == "cpu":
        return any(flag for name, flag in _cpu_capabilities().items() if "bf16" in name)
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return True  # assumed of any other GPU, like Apple's


def has_quick_bf16() -> bool:
    """Tell whether training in bf16 is quicker on this CPU, so that it may be the default.

    That takes x86's bf16 instructions. With Arm's, no gain has been measured.
    """
    return any(_cpu_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def limit_kernel_caches() -> None:
    """Cap the caches in which torch keeps a bf16 CPU kernel for each shape of tensor.

    Without a cap, batches of many different lengths fill a gigabyte with kernels.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # each is read when its cache is first used


def device_name(device: torch.device) -> str:
    """Return the name of the CUDA card, or else of the processor."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpu_capabilities().get("cpu_name") or platform.processor() or platform.machine()


def memory_bytes(device: torch.device) -> int | None:
    """Return the size of a CUDA card's memory, or for any other device the machine's.

    In a container, its limit counts if that is lower. Return None if neither can be read, as on
    Windows.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with suppress(AttributeError, ValueError, OSError):  # Windows has no `sysconf`
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(ValueError, OSError):  # without a limit, the file is missing or says "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def peak_host_bytes() -> int:
    """Return the most memory that this process has held. Windows has no such count."""
    import resource  # here, since Windows lacks the module

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB


def wait_for(device: torch.device) -> None:
    """Return once the device has done all the work that is queued on it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def require_on(device: torch.device, what: str, tensors: Iterable[Tensor]) -> None:
    """Raise unless all of these tensors are on the device. `what` names them in the error."""
    for tensor in tensors:
        has_same_index = (tensor.device.index or 0) == (device.index or 0)  # cuda is cuda:0
        if tensor.device.type != device.type or not has_same_index:
            raise RunError(
                f"The work was meant for {device}, and {what} is on {tensor.device}. "
                "Look for a callback or a network of your own that moves it."
            )


# Which devices torch can use


def cuda_starts() -> bool:
    """Try to start CUDA, and make `torch.cuda.is_available()` give the same answer from now on.

    Once Lightning is imported, `is_available()` only asks the driver's NVML library, and says yes
    even if the driver is too old for CUDA to start. Even a run on the CPU would then fail, when
    Lightning or torch starts CUDA to save its random state.
    """
    with warnings.catch_warnings(action="ignore"):  # torch's warning names no remedy
        if not torch.cuda.is_available():
            return False
        try:
            torch.cuda.init()
        except RuntimeError:
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"  # ask CUDA itself from now on
            torch.cuda.is_available()  # only the first call warns, so make it while that is hidden
            return False
    return True


def usable_gpu() -> torch.device | None:
    """Return the kind of GPU on which torch can compute here, or None if there is none."""
    if cuda_starts():
        return torch.device("cuda") if _has_code_for_the_card() else None
    gpu = torch.accelerator.current_accelerator(check_available=True)  # like Apple's
    # torch may still name CUDA here, although that has just failed to start.
    return None if gpu is None or gpu.type == "cuda" else gpu


def gpu_count() -> int:
    """Count the GPUs on which torch can compute."""
    return torch.accelerator.device_count() if usable_gpu() else 0


def default_device() -> torch.device:
    """Return the device that `auto` means: a usable GPU if there is one, and else the CPU."""
    gpu = usable_gpu()
    return CPU if gpu is None or _mps_fault(gpu) else gpu


def choose_device(name: str, setting: str = "--device") -> torch.device:
    """Return the device for a name like "auto" or "cuda:1", or refuse it as that of `setting`."""
    # Called even for "cpu": it marks a broken CUDA as unavailable, so that no library starts it.
    gpu = usable_gpu()
    if name == "cpu":
        return CPU

    # With a GPU, `fault` warns that Apple's may give wrong results. Without one, it says why torch
    # cannot use this machine's NVIDIA card. It is None if there is nothing to report.
    fault = _mps_fault(gpu) if gpu else unusable_gpu()
    if name == "auto":
        if fault:
            log.warning("%s\nUntil then, the CPU does the work.", fault)
        return default_device()
    if fault and not gpu:  # a GPU was asked for, and the NVIDIA card cannot be used
        raise UserError(f"{setting} is {name}. {fault}")
    if not gpu or not re.fullmatch(rf"gpu|{gpu.type}(:\d+)?", name):  # like gpu, cuda or cuda:1
        choices = f"auto, cpu or {gpu.type}" if gpu else "auto or cpu"
        raise UserError(
            f"There is no device {name} here: torch {torch.__version__} finds no such GPU. "
            f"Set {setting} to {choices}."
        )
    if fault:  # the user has asked for this GPU, so it is used all the same
        log.warning(fault)
    return gpu if name == "gpu" else torch.device(name)


def _mps_fault(gpu: torch.device) -> str | None:
    """Return a warning if this is Apple's GPU and torch is too old for it, and else None."""
    if gpu.type != "mps" or TorchVersion(torch.__version__) >= FIRST_TORCH_FOR_MPS:
        return None
    upgrade = display.command("install", f"torch>={FIRST_TORCH_FOR_MPS}", module="pip")
    return (
        f"On Apple's GPU, torch {torch.__version__} can give wrong results. "
        f"Install a later one, which needs macOS 14:\n  {upgrade}"
    )


def unusable_gpu() -> str | None:
    """Give the cause and the remedy, if there is an NVIDIA card that torch cannot use.

    Return None if the card works, if there is none, or if the user has hidden it on purpose.
    """
    if cuda_starts():
        if _has_code_for_the_card():
            return None
        from steadygpt.support.cuda_advice import explain_missing_code

        return explain_missing_code()

    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    card = None if is_hidden else _ask_the_driver()
    if card is None:
        return None
    from steadygpt.support.cuda_advice import explain_failed_start

    return explain_failed_start(*card)


def _has_code_for_the_card() -> bool:
    """Tell whether this build of torch has kernels that the CUDA card can run."""
    if torch.version.hip:  # an AMD card, to which NVIDIA's capabilities do not apply
        return True
    major, minor = torch.cuda.get_device_capability()
    for architecture in torch.cuda.get_arch_list():  # like sm_86, sm_90a or compute_120
        kind, _, number = architecture.partition("_")
        built_major, built_minor = divmod(int(number.rstrip("af")), 10)  # "90a" is 9.0
        # "sm" code runs only on cards of the same major version, and "compute" on later ones too.
        suits_generation = kind == "compute" or built_major == major
        if suits_generation and (built_major, built_minor) <= (major, minor):
            return True
    return False


def _ask_the_driver() -> tuple[str, int, float] | None:
    """Return the first card's name, the driver's major version and the card's capability.

    It asks `nvidia-smi`, which works where torch cannot start CUDA. None means that no card is
    listed.
    """
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    # `nvidia-smi` may be missing, may fail, or may print something else. Each means no card.
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        first_line = answer.stdout.partition("\n")[0]  # like "Tesla T4, 535.104.05, 7.5"
        name, driver, capability = first_line.split(", ")
        return name, int(driver.partition(".")[0]), float(capability)
    return None
