"""`bench`: what this machine's devices can do."""

import logging
from dataclasses import asdict, dataclass, field
from json import dumps
from typing import Any

import torch

from steadygpt.addons.review import device_bench
from steadygpt.addons.review.cost_command import BENCH_FORMAT_VERSION
from steadygpt.addons.review.device_bench import Device, Gain, Product
from steadygpt.addons.review.of_run import fits_alone, plan_of
from steadygpt.addons.review.paper_run import build_on_paper
from steadygpt.addons.review.step_timing import time_step
from steadygpt.model.size import flops_per_token
from steadygpt.support import display
from steadygpt.support.display import counted, row, seconds
from steadygpt.support.places import scrubbed
from steadygpt.support.timing import Spread
from steadygpt.training.devices.hardware import choose_precision

log = logging.getLogger(__name__)


@dataclass
class Measured:
    device: str
    name: str
    peak_flops: float | None
    products: list[Product]
    transfer_bytes_per_s: dict[str, Spread] = field(default_factory=dict)
    gains: list[Gain] = field(default_factory=list)
    break_even_size: float | None = None
    step_seconds: Spread | None = None
    step_precision: str | None = None


def measure_devices(devices: list[Device]) -> list[Measured]:
    """The first device is the CPU."""
    found: list[Measured] = []
    for device in devices:
        log.info("Measuring %s.", device.name)
        each = Measured(device.kind, device.name, device.peak_flops, device_bench.products(device))
        if found:
            each.transfer_bytes_per_s = device_bench.transfers(device)
            each.gains = device_bench.gains(device, each.products, found[0].products)
            each.break_even_size = device_bench.break_even_size(each.gains)
        found.append(each)
    return found


def bench(*, config: list[str] | None = None, json: bool = False) -> None:
    """Measure matrix products, transfers and a training step on this machine's devices.

    Example: steadygpt bench --config configs/shakespeare.yaml

    Args:
        config: The config whose step is timed, if not configs/gpt_small.yaml. It may be repeated.
        json: Print one JSON object, which `cost --bench` reads.
    """
    names = config or ["configs/gpt_small.yaml"]
    run = build_on_paper([f"--config={name}" for name in names])
    names = scrubbed(names)
    plan, devices = plan_of(run), device_bench.present_devices()
    found = measure_devices(devices)
    tokens = int((plan.batch_size or 1) * (plan.context_length or 1))
    flops = tokens * flops_per_token(run.module.network, int(plan.context_length or 1))
    width = run.module.hparams["emb_dim"]
    for device, each in zip(devices, found, strict=True):
        if fits_alone(plan, device.device).status == "ok":
            each.step_precision = choose_precision(device.device.type, None, width)
            step = time_step(
                run.module, device.device, each.step_precision, int(plan.batch_size or 1)
            )
            if not each.peak_flops or flops / step.median <= each.peak_flops:
                each.step_seconds = step
    setting = {"torch": torch.__version__, "threads": torch.get_num_threads()}
    if json:
        step_of = {"config": names, "parameters": plan.parameters, "tokens": tokens}
        stored = {"format_version": BENCH_FORMAT_VERSION, "rates": rates(found), "step": step_of}
        print(dumps(stored | setting | {"devices": [asdict(each) for each in found]}))
        return
    print(f"torch {torch.__version__}, {counted(torch.get_num_threads(), 'CPU thread')}. ", end="")
    print("Each figure is a median, with its quartiles.")
    what = f"{', '.join(names)}: {plan.parameters:,.0f} parameters, one batch of {tokens:,} tokens"
    for each in found:
        print(describe(each))
        print(row("Step", f"{_step(each, found[0], flops)}\n{what}"))
    if len(found) == 1:
        print("\nThere is no GPU here, so transfer, speed-up and break-even size are not measured.")
        print("To predict them, save bench --json to a file, and run:")
        print(display.command("cost"), "matmul --size 4096 --gpu H100 --bench FILE")


def rates(found: list[Measured]) -> dict[str, Any]:
    """The best of the CPU and of the first GPU, for `cost`."""
    cpu, gpu = (device_bench.sound_fp32(found[n].products) if found[n:] else {} for n in (0, 1))
    links = found[1].transfer_bytes_per_s.values() if gpu else []
    return {
        "cpu_flops": max((flops.median for flops in cpu.values()), default=None),
        "gpu_flops": max((flops.median for flops in gpu.values()), default=None),
        "link_bytes_per_s": max((link.median for link in links), default=None),
        "launch_seconds": 2 * min(gpu) ** 3 / gpu[min(gpu)].median if gpu else None,
    }


def _giga(value: float) -> str:
    return f"{value / 1e9:,.{0 if value >= 1e11 else 2 if value < 1e10 else 1}f}"


def describe(each: Measured) -> str:
    cells = {
        (p.size, p.dtype): p.flops.describe(_giga) if p.flops else "faulty timing"
        for p in each.products
    }
    sizes, types = sorted({size for size, _ in cells}), dict.fromkeys(dtype for _, dtype in cells)
    rows = [[str(size), *(cells.get((size, dtype), "") for dtype in types)] for size in sizes]
    lines = ["", row("Device", f"{each.device} ({each.name})")]
    lines.append(row("GFLOP/s", display.table(["size", *types], rows)))
    if not all(product.flops for product in each.products):
        lines.append(
            row("Faulty", f"Some came out above its peak of {_giga(each.peak_flops or 0)} GFLOP/s:")
            + " the work was not waited for."
        )
    for kind, rate in each.transfer_bytes_per_s.items():
        size = display.size(device_bench.TRANSFER_BYTES)
        lines.append(row("Transfer", f"{rate.describe(_giga)} GB/s for {size} of {kind} memory"))
    if each.gains:
        times = "{:.3g}".format
        rows = [
            [
                str(gain.size),
                gain.speedup.describe(times),
                gain.speedup_with_transfer.describe(times),
            ]
            for gain in each.gains
        ]
        lines.append(
            row("Speed-up", display.table(["size", "already there", "sent each time"], rows))
        )
        even = each.break_even_size
        lines.append(row("Break-even", f"at size {even:,.0f}" if even else "at no measured size"))
    return "\n".join(lines)


def _step(each: Measured, cpu: Measured, flops: float) -> str:
    if not each.step_seconds:
        return "not measured: it does not fit into the memory, or its timing was faulty"
    text = (
        f"{each.step_seconds.describe(seconds)} at precision {each.step_precision}, "
        f"which is {_giga(flops / each.step_seconds.median)} GFLOP/s"
    )
    if each is not cpu and cpu.step_seconds:
        speedup = cpu.step_seconds.over(each.step_seconds)
        text += f", {speedup.describe('{:.3g}'.format)} times the CPU's"
    return text
