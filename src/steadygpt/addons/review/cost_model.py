"""What a GPU would gain, worked out from a few rates. Each case prints its working."""

import math
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.record import read_versioned
from steadygpt.support import display, gpus
from steadygpt.support.display import Amount, amount

Results = dict[str, Any]
Working = list[tuple[str, str]]  # a label and a calculation for each line

BENCH_FORMAT_VERSION = 1
USUAL_LINK = 1.6e10  # PCIe 3.0 with 16 lanes


@dataclass
class Rates:
    """The machine's figures. A stated one overrides a named GPU's, which overrides a measured one.

    Args:
        cpu_flops: The CPU's operations a second.
        gpu_flops: The GPU's operations a second.
        link_bytes_per_s: The link to the GPU. If nothing states it, 1.6e10.
        launch_seconds: What it costs to start any work on the GPU.
        bytes_per_number: 4, or 2 with a named GPU, whose peak is for 16-bit numbers.
        gpu: Take the GPU's dense peak from its name, like H100 or RTX-4090.
        bench: Take the figures from a file that `bench --json` wrote.
        json: Print one JSON object.
    """

    cpu_flops: Amount | None = None
    gpu_flops: Amount | None = None
    link_bytes_per_s: Amount | None = None
    launch_seconds: Amount | None = None
    bytes_per_number: Amount | None = None
    gpu: str | None = None
    bench: str | None = None
    json: bool = False

    def __post_init__(self) -> None:
        self._known = {"link_bytes_per_s": USUAL_LINK, "launch_seconds": 0.0, "bytes_per_number": 4}
        if self.bench:
            if not Path(self.bench).expanduser().is_file():
                raise UserError(f"There is no file {self.bench}. Save bench --json to it.")
            measured = read_versioned(Path(self.bench).expanduser(), BENCH_FORMAT_VERSION)
            if not isinstance(measured.get("rates"), dict):
                raise UserError(f"{self.bench} is not what bench --json prints. Save that to it.")
            self._known |= {name: rate for name, rate in measured["rates"].items() if rate}
        if self.gpu:
            self._known |= {"gpu_flops": gpus.named(self.gpu).flops, "bytes_per_number": 2}

    def get(self, name: str) -> float:
        value = self._known.get(name) if getattr(self, name) is None else getattr(self, name)
        if value is None:
            other = "--gpu NAME" if name == "gpu_flops" else "--bench FILE"
            raise UserError(f"Nothing states {name}. Give --{name}, or {other}.")
        if name != "launch_seconds":
            _require_positive(**{name: value})
        return value

    def show(self, results: Results, working: Working) -> None:
        if self.json:
            print(dumps(results | {"working": [f"{label}: {text}" for label, text in working]}))
        else:
            print(display.table([], working))


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 1e-30 < value < 1e30:
            raise UserError(f"--{name} is {value:g}. Set it above 0, and below 1e30.")


def _offload(rates: Rates, flops: float, numbers_sent: float) -> tuple[Results, Working]:
    cpu_flops, gpu_flops = rates.get("cpu_flops"), rates.get("gpu_flops")
    link, launch = rates.get("link_bytes_per_s"), rates.get("launch_seconds")
    sent = numbers_sent * rates.get("bytes_per_number")
    cpu, gpu, transfer = flops / cpu_flops, flops / gpu_flops + launch, sent / link
    results = {
        "flops": flops,
        "cpu_seconds": cpu,
        "gpu_seconds": gpu,
        "transfer_seconds": transfer,
        "speedup": cpu / gpu,
        "speedup_with_transfer": cpu / (gpu + transfer),
    }
    launching = f" + {display.seconds(launch)} to launch" if launch else ""
    return results, [
        ("CPU", f"{flops:.4g} / {cpu_flops:.4g} FLOP/s = {display.seconds(cpu, 4)}"),
        ("GPU", f"{flops:.4g} / {gpu_flops:.4g} FLOP/s{launching} = {display.seconds(gpu)}"),
        ("Transfer", f"{display.size(sent)} / {link:.4g} bytes/s = {display.seconds(transfer)}"),
        ("Already there", f"CPU / GPU: the GPU is {_times(cpu / gpu)}"),
        ("Sent each time", f"CPU / (GPU + transfer): it is {_times(cpu / (gpu + transfer))}"),
    ]


def _times(speedup: float) -> str:
    return f"{speedup:,.1f}x faster" if speedup >= 1 else f"{1 / speedup:,.1f}x slower"


def _break_even_size(rates: Rates) -> float | None:
    """The side of the product that takes as long on the CPU as sent to the GPU, by bisection."""
    if rates.get("gpu_flops") <= rates.get("cpu_flops"):
        return None
    low, high = 1e-9, 1e15
    for _ in range(100):
        n = (low * high) ** 0.5
        results, _ = _offload(rates, 2 * n**3, 2 * n**2)
        low, high = (low, n) if results["speedup_with_transfer"] > 1 else (n, high)
    return high


def matmul(*, size: Amount, rates: Rates) -> None:
    """A matrix product with and without transfer, the break-even size and the ceiling.

    Example: steadygpt cost matmul --size 4096 --cpu_flops 4.8e10 --gpu_flops 1.5e13

    Args:
        size: The side of the two square matrices.
    """
    _require_positive(size=size)
    results, working = _offload(rates, 2 * size**3, 2 * size**2)  # the product stays on the GPU
    even, gpu_flops = _break_even_size(rates), rates.get("gpu_flops")
    ceiling = gpu_flops / rates.get("cpu_flops")
    equal_at = rates.get("bytes_per_number") * gpu_flops / rates.get("link_bytes_per_s")
    results |= {"break_even_size": even, "ceiling": ceiling, "transfer_equals_compute_at": equal_at}
    limit = f"transfer / compute = {equal_at:,.0f} / n, so the gain tends to {ceiling:.1f}x"
    working = [
        ("Work", f"2 x {size:,.0f}^3 = {2 * size**3:.4g} FLOPs, on 2 x {size:,.0f}^2 numbers"),
        *working,
        ("Break-even", f"CPU = GPU + transfer at n = {even:,.1f}" if even else "at no size"),
        ("Ceiling", limit),
    ]
    rates.show(results, working)


def elementwise(*, elements: Amount, rates: Rates) -> None:
    """Adding two tensors on the GPU, against doing it on the CPU.

    Example: steadygpt cost elementwise --elements 100 --cpu_flops 4.8e10 --gpu_flops 1.5e13

    Args:
        elements: The number of elements in each tensor.
    """
    _require_positive(elements=elements)
    results, working = _offload(rates, elements, 2 * elements)
    work = ("Work", f"{elements:,.0f} additions, on {2 * elements:,.0f} numbers")
    rates.show(results, [work, *working])


def ring_bytes(gradient_bytes: float, devices: float) -> float:
    """What each device sends in one ring all-reduce."""
    return 2 * (devices - 1) / devices * gradient_bytes


def allreduce(
    *, parameters: Amount, devices: int, batch_size: int | None = None, rates: Rates
) -> None:
    """The traffic of a batch that is split over several GPUs.

    Example: steadygpt cost allreduce --parameters 25M --devices 4 --batch_size 512

    Args:
        parameters: The number of the model's parameters.
        devices: The number of GPUs that share the batch.
        batch_size: The batch size over all the GPUs.
    """
    _require_positive(parameters=parameters, devices=devices)
    working = []
    if batch_size is not None:
        _require_positive(batch_size=batch_size)
        working.append(("Batch", f"{batch_size:g} / {devices:g} = {batch_size / devices:g} each"))
    itemsize, link = rates.get("bytes_per_number"), rates.get("link_bytes_per_s")
    gradient = parameters * itemsize
    sent, share = ring_bytes(gradient, devices), f"2 x ({devices:g} - 1) / {devices:g}"
    results = {
        "batch_per_device": batch_size and batch_size / devices,
        "gradient_bytes": gradient,
        "bytes_per_device": sent,
        "limit_bytes_per_device": 2 * gradient,
        "seconds": sent / link,
    }
    working += [
        ("Gradient", f"{parameters:,.0f} x {itemsize:g} bytes = {display.size(gradient)}"),
        ("Each sends", f"{share} of that = {display.size(sent)} a step"),
        ("Limit", f"{display.size(2 * gradient)} with many devices, whatever the batch"),
        ("Time", f"{display.size(sent)} / {link:.4g} bytes/s = {display.seconds(sent / link)}"),
    ]
    rates.show(results, working)


def transfer(
    *, samples: Amount, shape: str, compute_seconds: Amount | None = None, rates: Rates
) -> None:
    """Sending an epoch to the GPU, with and without overlap.

    Example: steadygpt cost transfer --samples 50k --shape 3x224x224 --compute_seconds 60

    Args:
        samples: The number of samples in an epoch.
        shape: The shape of one sample, like 3x224x224 or 1024.
        compute_seconds: What the epoch takes without its transfer.
    """
    try:
        numbers = math.prod(map(amount, shape.lower().split("x")))
    except ValueError:
        raise UserError(f"--shape is {shape}. Write it like 3x224x224.") from None
    itemsize, link = rates.get("bytes_per_number"), rates.get("link_bytes_per_s")
    sent = samples * numbers * itemsize
    sending = sent / link
    results = {"bytes": sent, "transfer_seconds": sending}
    product = f"{samples:,.0f} x {numbers:,.0f} x {itemsize:g}"
    working = [
        ("Data", f"{product} = {sent:.4g} bytes ({sent / 2**30:,.1f} GiB)"),
        ("Transfer", f"{sent:.4g} / {link:.4g} bytes/s = {display.seconds(sending)} an epoch"),
    ]
    overlap = "none of that is added if computing takes longer; give --compute_seconds"
    if compute_seconds is not None:
        in_turn, overlapped = compute_seconds + sending, max(compute_seconds, sending)
        results |= {"seconds_without_overlap": in_turn, "seconds_with_overlap": overlapped}
        computing = f"{display.seconds(compute_seconds)} of computing"
        working.append(("In turn", f"{computing} + transfer = {display.seconds(in_turn)}"))
        overlap = f"the longer of the two = {display.seconds(overlapped)}"
    rates.show(results, [*working, ("Overlapped", overlap)])


def claim(*, size: Amount, seconds: Amount, rates: Rates) -> None:
    """Whether a GPU can have done a matrix product in the time that someone measured.

    Example: steadygpt cost claim --size 4096 --seconds 0.0002 --gpu_flops 1.5e13

    Args:
        size: The side of the two square matrices.
        seconds: The measured time.
    """
    _require_positive(size=size, seconds=seconds)
    flops, peak = 2 * size**3, rates.get("gpu_flops")
    share = flops / seconds / peak
    verdict = f"possible: {share:.1%} of the peak"
    if share > 1:
        verdict = (
            f"impossible: {share:,.1f}x the peak. The launch was timed, not the work. "
            "Wait for the device before reading the clock."
        )
    results = {"possible": share <= 1, "times_peak": share, "least_seconds": flops / peak}
    working = [
        ("Work", f"2 x {size:,.0f}^3 = {flops:.4g} FLOPs"),
        ("At the peak", f"{flops:.4g} / {peak:.4g} FLOP/s = {display.seconds(flops / peak)}"),
        ("The claim", f"{display.seconds(seconds)} is {verdict}"),
    ]
    rates.show(results, working)


CASES = {case.__name__: case for case in (matmul, elementwise, allreduce, transfer, claim)}
