"""Naming the machine that is measured."""

import platform

from benchmarks.processes import Figures


def describe_machine() -> Figures:
    """Return a `description` of the CPU and the software, and the `threads` that torch takes."""
    import torch

    from steadygpt.support.devices import device_name

    threads = torch.get_num_threads()
    cpu = f"{device_name(torch.device('cpu'))}, {threads} threads"
    software = f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()}"
    return {"description": f"{cpu}, {software}", "threads": threads}
