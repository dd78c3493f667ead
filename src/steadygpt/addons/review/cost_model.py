"""What a GPU would gain, worked out from a few rates.

Each case of `cost` is a function here, and its docstring is its `--help`. A case prints its
*working*: the calculation, line by line.
"""

import math
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.record import read_versioned
from steadygpt.support import display, gpus
from steadygpt.support.display import Amount, amount

Results = dict[str, Any]  # the figures, as `--json` prints them
Working = list[tuple[str, str]]  # a label and a calculation for each printed line

BENCH_FORMAT_VERSION = 1
_LARGEST_VALUE = 1e30  # so that no product of a few values overflows
_DEFAULT_RATES = {
    "link_bytes_per_s": 1.6e10,  # PCIe 3.0 with 16 lanes
    "launch_seconds": 0.0,
    "bytes_per_number": 4,
}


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
        """Check the stated figures, and collect those that hold where no flag states one."""
        for name in ("cpu_flops", "gpu_flops", *_DEFAULT_RATES):
            if getattr(self, name) is not None:
                self.get(name)  # refuses a wrong figure, even if this case does not use it
        self._fallbacks = dict(_DEFAULT_RATES)
        if self.bench:
            self._fallbacks |= _read_measured_rates(self.bench)
        if self.gpu:
            self._fallbacks |= {"gpu_flops": gpus.named(self.gpu).flops, "bytes_per_number": 2}

    def get(self, name: str) -> float:
        """Return a rate by its flag's name, like "gpu_flops", and refuse a missing or invalid one.

        Without the flag, the rate comes from `--gpu`, else from `--bench`, else from the defaults.
        """
        value = getattr(self, name)
        if value is None:
            value = self._fallbacks.get(name)
        if value is None:
            other_flag = "--gpu NAME" if name == "gpu_flops" else "--bench FILE"
            raise UserError(f"Nothing states {name}. Give --{name}, or {other_flag}.")
        is_instant_launch = name == "launch_seconds" and value == 0  # only that may be zero
        if not is_instant_launch:
            _require_positive(**{name: value})
        return value

    def show(self, results: Results, working: Working) -> None:
        """Print the calculation's lines (`working`) as a table, or as JSON with the `results`."""
        if self.json:
            print(dumps(results | {"working": [f"{label}: {text}" for label, text in working]}))
        else:
            print(display.table([], working))


def _read_measured_rates(file_name: str) -> dict[str, float]:
    """Read the rates from a file that `bench --json` wrote. Unmeasured rates are left out."""
    file = Path(file_name).expanduser()
    if not file.is_file():
        raise UserError(f"There is no file {file_name}. Save bench --json to it.")
    rates = read_versioned(file, BENCH_FORMAT_VERSION).get("rates")
    if not isinstance(rates, dict):
        raise UserError(f"{file_name} is not what bench --json prints. Save that to it.")
    return {name: rate for name, rate in rates.items() if rate}


def _require_positive(**values: float) -> None:
    """Refuse a flag's value that is not positive, or so extreme that the arithmetic overflows.

    Each keyword is a flag's name, for the message: `size=0` refuses `--size`.
    """
    for name, value in values.items():
        if not 1 / _LARGEST_VALUE < value < _LARGEST_VALUE:
            raise UserError(f"--{name} is {value:g}. Set it above 0, and below 1e30.")


def _compare_devices(rates: Rates, flops: float, numbers_sent: float) -> tuple[Results, Working]:
    """Predict the time of some work on the CPU and on the GPU, with and without the transfer.

    The work takes `flops` operations, and its inputs are `numbers_sent` numbers. Return the figures
    by name, and the calculation as a (label, text) pair for each printed line.
    """
    cpu_flops = rates.get("cpu_flops")
    gpu_flops = rates.get("gpu_flops")
    link_rate = rates.get("link_bytes_per_s")
    launch_seconds = rates.get("launch_seconds")
    sent_bytes = numbers_sent * rates.get("bytes_per_number")

    cpu_seconds = flops / cpu_flops
    gpu_seconds = flops / gpu_flops + launch_seconds
    transfer_seconds = sent_bytes / link_rate
    speedup = cpu_seconds / gpu_seconds
    speedup_with_transfer = cpu_seconds / (gpu_seconds + transfer_seconds)
    results = {
        "flops": flops,
        "cpu_seconds": cpu_seconds,
        "gpu_seconds": gpu_seconds,
        "transfer_seconds": transfer_seconds,
        "speedup": speedup,
        "speedup_with_transfer": speedup_with_transfer,
    }

    launch = f" + {display.seconds(launch_seconds)} to launch" if launch_seconds else ""
    sending = f"{display.size(sent_bytes)} / {link_rate:.4g} bytes/s"
    working = [
        ("CPU", f"{flops:.4g} / {cpu_flops:.4g} FLOP/s = {display.seconds(cpu_seconds, 4)}"),
        ("GPU", f"{flops:.4g} / {gpu_flops:.4g} FLOP/s{launch} = {display.seconds(gpu_seconds)}"),
        ("Transfer", f"{sending} = {display.seconds(transfer_seconds)}"),
        ("Already there", f"CPU / GPU: the GPU is {_faster_or_slower(speedup)}"),
        (
            "Sent each time",
            f"CPU / (GPU + transfer): it is {_faster_or_slower(speedup_with_transfer)}",
        ),
    ]
    return results, working


def _faster_or_slower(speedup: float) -> str:
    return f"{speedup:,.1f}x faster" if speedup >= 1 else f"{1 / speedup:,.1f}x slower"


def _compare_product(rates: Rates, size: float) -> tuple[Results, Working]:
    """Predict both devices' times for a product of two square matrices with sides of `size`.

    Both inputs are sent to the GPU, and the result stays there.
    """
    flops = 2 * size**3  # each of the size^2 results takes `size` multiplications and additions
    numbers_in_both_inputs = 2 * size**2
    return _compare_devices(rates, flops, numbers_in_both_inputs)


def _break_even_size(rates: Rates) -> float | None:
    """Find the matrix size from which the GPU wins with the transfer counted, if it ever does."""
    if rates.get("gpu_flops") <= rates.get("cpu_flops"):
        return None
    # Bisect on a logarithmic scale, between bounds far beyond any real size.
    losing_size = 1e-9
    winning_size = 1e15
    for _ in range(100):
        size = (losing_size * winning_size) ** 0.5  # the geometric mean
        results, _working = _compare_product(rates, size)
        if results["speedup_with_transfer"] > 1:
            winning_size = size
        else:
            losing_size = size
    return winning_size


def matmul(*, size: Amount, rates: Rates) -> None:
    """A matrix product with and without transfer, the break-even size and the ceiling.

    Example: steadygpt cost matmul --size 4096 --cpu_flops 4.8e10 --gpu_flops 1.5e13

    Args:
        size: The side of the two square matrices.
    """
    _require_positive(size=size)
    results, comparison = _compare_product(rates, size)
    break_even = _break_even_size(rates)
    # The ceiling is the speed-up for huge matrices, where computing (n^3) dwarfs transfer (n^2).
    gpu_flops = rates.get("gpu_flops")
    ceiling = gpu_flops / rates.get("cpu_flops")
    # The transfer takes as long as the GPU's computing at the size n that solves
    # 2 n^2 x bytes_per_number / link_bytes_per_s = 2 n^3 / gpu_flops.
    balanced_size = rates.get("bytes_per_number") * gpu_flops / rates.get("link_bytes_per_s")
    results["break_even_size"] = break_even
    results["ceiling"] = ceiling
    results["transfer_equals_compute_at"] = balanced_size

    break_even_text = "at no size"
    if break_even:
        break_even_text = f"CPU = GPU + transfer at n = {break_even:,.1f}"
    ceiling_text = (
        f"transfer / compute = {balanced_size:,.0f} / n, so the gain tends to {ceiling:.1f}x"
    )
    working = [
        ("Work", f"2 x {size:,.0f}^3 = {2 * size**3:.4g} FLOPs, on 2 x {size:,.0f}^2 numbers"),
        *comparison,
        ("Break-even", break_even_text),
        ("Ceiling", ceiling_text),
    ]
    rates.show(results, working)


def elementwise(*, elements: Amount, rates: Rates) -> None:
    """Adding two tensors on the GPU, against doing it on the CPU.

    Example: steadygpt cost elementwise --elements 100 --cpu_flops 4.8e10 --gpu_flops 1.5e13

    Args:
        elements: The number of elements in each tensor.
    """
    _require_positive(elements=elements)
    results, comparison = _compare_devices(rates, flops=elements, numbers_sent=2 * elements)
    work = ("Work", f"{elements:,.0f} additions, on {2 * elements:,.0f} numbers")
    rates.show(results, [work, *comparison])


def ring_bytes(tensor_bytes: float, devices: float) -> float:
    """Return what each device sends in one ring all-reduce of a tensor.

    The tensor is cut into one chunk for each device. Each device sends `devices - 1` chunks while
    the chunks are summed, and as many again while the sums are handed round.
    """
    return 2 * (devices - 1) / devices * tensor_bytes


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
    batch_per_device = None
    if batch_size is not None:
        _require_positive(batch_size=batch_size)
        batch_per_device = batch_size / devices
        working.append(("Batch", f"{batch_size:g} / {devices:g} = {batch_per_device:g} each"))

    number_bytes = rates.get("bytes_per_number")
    link_rate = rates.get("link_bytes_per_s")
    gradient_bytes = parameters * number_bytes
    sent_bytes = ring_bytes(gradient_bytes, devices)  # by each GPU, in one ring all-reduce
    limit_bytes = 2 * gradient_bytes  # what `sent_bytes` tends to with ever more devices
    seconds = sent_bytes / link_rate
    results = {
        "batch_per_device": batch_per_device,
        "gradient_bytes": gradient_bytes,
        "bytes_per_device": sent_bytes,
        "limit_bytes_per_device": limit_bytes,
        "seconds": seconds,
    }

    gradient = display.size(gradient_bytes)
    sent = display.size(sent_bytes)
    working += [
        ("Gradient", f"{parameters:,.0f} x {number_bytes:g} bytes = {gradient}"),
        ("Each sends", f"2 x ({devices:g} - 1) / {devices:g} of that = {sent} a step"),
        ("Limit", f"{display.size(limit_bytes)} with many devices, whatever the batch"),
        ("Time", f"{sent} / {link_rate:.4g} bytes/s = {display.seconds(seconds)}"),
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
    _require_positive(samples=samples)
    if compute_seconds is not None:
        _require_positive(compute_seconds=compute_seconds)
    sample_elements = _elements_in(shape)
    number_bytes = rates.get("bytes_per_number")
    link_rate = rates.get("link_bytes_per_s")
    sent_bytes = samples * sample_elements * number_bytes
    transfer_seconds = sent_bytes / link_rate
    results = {"bytes": sent_bytes, "transfer_seconds": transfer_seconds}
    product = f"{samples:,.0f} x {sample_elements:,.0f} x {number_bytes:g}"
    quotient = f"{sent_bytes:.4g} / {link_rate:.4g} bytes/s"
    working = [
        ("Data", f"{product} = {sent_bytes:.4g} bytes ({sent_bytes / 2**30:,.1f} GiB)"),
        ("Transfer", f"{quotient} = {display.seconds(transfer_seconds)} an epoch"),
    ]

    if compute_seconds is None:
        advice = "none of that is added if computing takes longer; give --compute_seconds"
        working.append(("Overlapped", advice))
    else:
        in_turn_seconds = compute_seconds + transfer_seconds
        overlapped_seconds = max(compute_seconds, transfer_seconds)
        results["seconds_without_overlap"] = in_turn_seconds
        results["seconds_with_overlap"] = overlapped_seconds
        computing = f"{display.seconds(compute_seconds)} of computing"
        working += [
            ("In turn", f"{computing} + transfer = {display.seconds(in_turn_seconds)}"),
            ("Overlapped", f"the longer of the two = {display.seconds(overlapped_seconds)}"),
        ]
    rates.show(results, working)


def _elements_in(shape: str) -> float:
    """Count the elements of a shape like "3x224x224", and refuse one that has none."""
    try:
        elements: float = math.prod(amount(side) for side in shape.lower().split("x"))
    except ValueError:  # also for a negative side
        elements = 0
    if not 0 < elements < _LARGEST_VALUE:
        remedy = "Write it like 3x224x224, with each side above 0 and their product below 1e30"
        raise UserError(f"--shape is {shape}. {remedy}.")
    return elements


def claim(*, size: Amount, seconds: Amount, rates: Rates) -> None:
    """Whether a GPU can have done a matrix product in the time that someone measured.

    Example: steadygpt cost claim --size 4096 --seconds 0.0002 --gpu_flops 1.5e13

    Args:
        size: The side of the two square matrices.
        seconds: The measured time.
    """
    _require_positive(size=size, seconds=seconds)
    flops = 2 * size**3
    peak_flops = rates.get("gpu_flops")
    least_seconds = flops / peak_flops
    share_of_peak = flops / seconds / peak_flops
    is_possible = share_of_peak <= 1
    if is_possible:
        verdict = f"possible: {share_of_peak:.1%} of the peak"
    else:
        verdict = (
            f"impossible: {share_of_peak:,.1f}x the peak. The launch was timed, not the work. "
            "Wait for the device before reading the clock."
        )
    results = {"possible": is_possible, "times_peak": share_of_peak, "least_seconds": least_seconds}
    at_peak = f"{flops:.4g} / {peak_flops:.4g} FLOP/s = {display.seconds(least_seconds)}"
    working = [
        ("Work", f"2 x {size:,.0f}^3 = {flops:.4g} FLOPs"),
        ("At the peak", at_peak),
        ("The claim", f"{display.seconds(seconds)} is {verdict}"),
    ]
    rates.show(results, working)


CASES = {case.__name__: case for case in (matmul, elementwise, allreduce, transfer, claim)}
