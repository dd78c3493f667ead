"""`bench`: what this machine's devices can do."""

import logging
from dataclasses import asdict, dataclass, field
from json import dumps
from typing import Any

import torch

from steadygpt.addons.review import device_bench
from steadygpt.addons.review.cost_model import BENCH_FORMAT_VERSION
from steadygpt.addons.review.device_bench import Device, Gain, Product
from steadygpt.addons.review.of_run import check_memory_alone, plan_of
from steadygpt.addons.review.paper_run import build_on_paper
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.step_timing import time_step
from steadygpt.model.size import flops_per_token
from steadygpt.support import display
from steadygpt.support.display import counted, row, seconds
from steadygpt.support.places import scrubbed
from steadygpt.support.timing import Spread
from steadygpt.training.devices.hardware import choose_precision
from steadygpt.training.run import Run

log = logging.getLogger(__name__)


@dataclass
class Measured:
    """All that is measured on one device. `bench --json` prints these fields."""

    device: str
    name: str
    peak_flops: float | None
    products: list[Product]  # timed multiplications of square matrices
    # These three are for a GPU. A `Spread` is a median with quartiles, a `Gain` a speed-up.
    transfer_bytes_per_s: dict[str, Spread] = field(default_factory=dict)
    gains: list[Gain] = field(default_factory=list)
    break_even_size: float | None = None
    # A training step of the config, if it fits there.
    step_seconds: Spread | None = None
    step_precision: str | None = None


def bench(*, config: list[str] | None = None, json: bool = False) -> None:
    """Measure matrix products, transfers and a training step on this machine's devices.

    Example: steadygpt bench --config configs/shakespeare.yaml

    Args:
        config: The config whose step is timed, if not configs/gpt_small.yaml. It may be repeated.
        json: Print one JSON object, which `cost --bench` reads.
    """
    configs = config or ["configs/gpt_small.yaml"]
    # Build the run as `fit` would, but do not train it. `plan` gathers its sizes and settings.
    run = build_on_paper([f"--config={name}" for name in configs])
    plan = plan_of(run)
    assert plan.batch_size and plan.context_length
    step_tokens = plan.batch_size * plan.context_length
    step_flops = step_tokens * flops_per_token(run.module.network, plan.context_length)

    devices = device_bench.present_devices()
    measurements = measure_devices(devices)
    for device, measured in zip(devices, measurements, strict=True):
        _add_training_step(measured, device.device, run, plan, step_flops)

    shown_configs = scrubbed(configs)  # a URL may hold a secret
    if json:
        report = {
            "format_version": BENCH_FORMAT_VERSION,
            "rates": rates(measurements),
            "step": {"config": shown_configs, "parameters": plan.parameters, "tokens": step_tokens},
            "torch": torch.__version__,
            "threads": torch.get_num_threads(),
            "devices": [asdict(measured) for measured in measurements],
        }
        print(dumps(report))
    else:
        sizes = f"{plan.parameters:,.0f} parameters, one batch of {step_tokens:,} tokens"
        _print_report(measurements, step_flops, f"{', '.join(shown_configs)}: {sizes}")


# Measuring


def measure_devices(devices: list[Device]) -> list[Measured]:
    """Time matrix products on each device, and compare each GPU with the CPU, `devices[0]`."""
    cpu, *gpus = devices
    on_cpu = _measure_products(cpu)
    measurements = [on_cpu]
    for gpu in gpus:
        on_gpu = _measure_products(gpu)
        on_gpu.transfer_bytes_per_s = device_bench.measure_transfers(gpu)
        on_gpu.gains = device_bench.measure_gains(gpu, on_gpu.products, on_cpu.products)
        on_gpu.break_even_size = device_bench.break_even_size(on_gpu.gains)
        measurements.append(on_gpu)
    return measurements


def _measure_products(device: Device) -> Measured:
    log.info("Measuring %s.", device.name)
    products = device_bench.measure_products(device)
    return Measured(device.kind, device.name, device.peak_flops, products)


def _add_training_step(
    measured: Measured, device: torch.device, run: Run, plan: Plan, step_flops: float
) -> None:
    """Time one batch of the run on the device, and note the time in `measured`.

    No time is noted if the batch does not fit into this one device's memory. Nor is a time that
    implies more FLOP/s than the device's peak, since such a timing must be faulty.
    """
    if check_memory_alone(plan, device).status != "ok":
        return
    assert plan.batch_size
    # `None` asks for the device's fastest precision, which can depend on the model's width.
    measured.step_precision = choose_precision(device.type, None, run.module.hparams["emb_dim"])
    step_seconds = time_step(run.module, device, measured.step_precision, plan.batch_size)
    is_above_peak = measured.peak_flops and step_flops / step_seconds.median > measured.peak_flops
    if not is_above_peak:
        measured.step_seconds = step_seconds


def rates(measurements: list[Measured]) -> dict[str, Any]:
    """Return the best rates of the CPU and of the first GPU, as `cost --bench` takes them.

    A rate that could not be measured is None.
    """
    cpu, *gpus = measurements
    cpu_rate_by_size = device_bench.fp32_flops_by_size(cpu.products)
    gpu_rate_by_size = device_bench.fp32_flops_by_size(gpus[0].products) if gpus else {}
    link_rate = None  # bytes a second, from the CPU's memory to the GPU's
    launch_seconds = None
    if gpu_rate_by_size:  # empty without a GPU, or if any of the GPU's timings was faulty
        link_rate = _best_median(gpus[0].transfer_bytes_per_s)
        # The smallest product has next to no arithmetic, so its time is that of a kernel launch.
        smallest_size = min(gpu_rate_by_size)
        operations = device_bench.product_flops(smallest_size)
        operations_per_second = gpu_rate_by_size[smallest_size].median
        launch_seconds = operations / operations_per_second
    return {
        "cpu_flops": _best_median(cpu_rate_by_size),
        "gpu_flops": _best_median(gpu_rate_by_size),
        "link_bytes_per_s": link_rate,
        "launch_seconds": launch_seconds,
    }


def _best_median(spreads: dict[Any, Spread]) -> float | None:
    """Return the highest of the measured rates, or None if there is none."""
    return max((spread.median for spread in spreads.values()), default=None)


# Printing


def _print_report(measurements: list[Measured], step_flops: float, step_caption: str) -> None:
    """Print each device's figures, and how to predict a GPU's if there is none."""
    cpu, *gpus = measurements
    threads = counted(torch.get_num_threads(), "CPU thread")
    print(f"torch {torch.__version__}, {threads}. Each figure is a median, with its quartiles.")
    for measured in measurements:
        print(describe(measured))
        print(row("Step", f"{_describe_step(measured, cpu, step_flops)}\n{step_caption}"))
    if not gpus:
        print("\nThere is no GPU here, so transfer, speed-up and break-even size are not measured.")
        print("To predict them, save bench --json to a file, and run:")
        print(display.command("cost"), "matmul --size 4096 --gpu H100 --bench FILE")


def describe(measured: Measured) -> str:
    """Lay out a device's matmul speeds, and a GPU's transfer rates and speed-up over the CPU."""
    lines = [
        "",
        row("Device", f"{measured.device} ({measured.name})"),
        row("GFLOP/s", _products_table(measured.products)),
    ]
    # A product's `flops` is None if its measured rate was above the device's peak.
    has_faulty_timing = any(product.flops is None for product in measured.products)
    if has_faulty_timing:
        peak = _in_billions(measured.peak_flops or 0)
        fault = f"Some came out above its peak of {peak} GFLOP/s: the work was not waited for."
        lines.append(row("Faulty", fault))
    sent = display.size(device_bench.TRANSFER_BYTES)
    for kind, rate in measured.transfer_bytes_per_s.items():
        gigabytes = rate.describe(_in_billions)
        lines.append(row("Transfer", f"{gigabytes} GB/s for {sent} of {kind} memory"))
    if measured.gains:
        lines.append(row("Speed-up", _gains_table(measured.gains)))
        size = measured.break_even_size
        lines.append(row("Break-even", f"at size {size:,.0f}" if size else "at no measured size"))
    return "\n".join(lines)


def _products_table(products: list[Product]) -> str:
    """Tabulate the matmuls' GFLOP/s, with a row for each matrix size and a column per dtype."""
    cells = {}
    for product in products:
        cell = product.flops.describe(_in_billions) if product.flops else "faulty timing"
        cells[product.size, product.dtype] = cell
    dtypes = list(dict.fromkeys(product.dtype for product in products))
    rows = []
    for size in sorted({product.size for product in products}):
        rows.append([str(size), *(cells.get((size, dtype), "") for dtype in dtypes)])
    return display.table(["size", *dtypes], rows)


def _gains_table(gains: list[Gain]) -> str:
    """Tabulate a GPU's matmul speed-up by size, with the inputs already on it, or sent first."""
    rows = []
    for gain in gains:
        already_there = gain.speedup.describe(_three_digits)
        sent_each_time = gain.speedup_with_transfer.describe(_three_digits)
        rows.append([str(gain.size), already_there, sent_each_time])
    return display.table(["size", "already there", "sent each time"], rows)


def _describe_step(measured: Measured, cpu: Measured, step_flops: float) -> str:
    """Say how long a training step took on a device, and for a GPU how much quicker that is."""
    if not measured.step_seconds:
        return "not measured: it does not fit into the memory, or its timing was faulty"
    text = (
        f"{measured.step_seconds.describe(seconds)} at precision {measured.step_precision}, "
        f"which is {_in_billions(step_flops / measured.step_seconds.median)} GFLOP/s"
    )
    if measured is not cpu and cpu.step_seconds:
        speedup = cpu.step_seconds.over(measured.step_seconds)  # divides, keeping the quartiles
        text += f", {speedup.describe(_three_digits)} times the CPU's"
    return text


def _in_billions(value: float) -> str:
    """Write a rate in units of 1e9, with about three digits: 1.23, 12.3 or 123."""
    billions = value / 1e9
    if value >= 100e9:
        return f"{billions:,.0f}"
    if value >= 10e9:
        return f"{billions:,.1f}"
    return f"{billions:,.2f}"


def _three_digits(value: float) -> str:
    return f"{value:.3g}"
