"""`cost`: what a GPU would gain, predicted from given figures. It imports no torch."""

import math
from dataclasses import dataclass, fields
from json import dumps
from pathlib import Path

from steadygpt.analysis import cost_model
from steadygpt.analysis.cost_model import Machine, Prediction
from steadygpt.cli.arguments import call_with_arguments
from steadygpt.errors import UserError
from steadygpt.runs.record import read_versioned
from steadygpt.support import display, gpus
from steadygpt.support.display import Amount, amount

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

    def machine(self) -> Machine:
        return Machine(*(self.get(field.name) for field in fields(Machine)))

    def show(self, prediction: Prediction) -> None:
        if self.json:
            lines = [f"{label}: {text}" for label, text in prediction.working]
            print(dumps(prediction.figures | {"working": lines}))
        else:
            print(display.table([], prediction.working))


def _require_positive(**figures: float) -> None:
    for name, value in figures.items():
        if not 1e-30 < value < 1e30:
            raise UserError(f"--{name} is {value:g}. Set it above 0, and below 1e30.")


def matmul(*, size: Amount, rates: Rates) -> None:
    """A matrix product with and without transfer, the break-even size and the ceiling.

    Example: steadygpt cost matmul --size 4096 --cpu_flops 4.8e10 --gpu_flops 1.5e13

    Args:
        size: The side of the two square matrices.
    """
    _require_positive(size=size)
    rates.show(cost_model.matmul(rates.machine(), size))


def elementwise(*, elements: Amount, rates: Rates) -> None:
    """Adding two tensors on the GPU, against doing it on the CPU.

    Example: steadygpt cost elementwise --elements 100 --cpu_flops 4.8e10 --gpu_flops 1.5e13

    Args:
        elements: The number of elements in each tensor.
    """
    _require_positive(elements=elements)
    rates.show(cost_model.elementwise(rates.machine(), elements))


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
    _require_positive(batch_size=1 if batch_size is None else batch_size)
    number, link = rates.get("bytes_per_number"), rates.get("link_bytes_per_s")
    rates.show(cost_model.all_reduce(parameters, devices, batch_size, number, link))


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
    number, link = rates.get("bytes_per_number"), rates.get("link_bytes_per_s")
    rates.show(cost_model.epoch_transfer(samples, numbers, number, link, compute_seconds))


def claim(*, size: Amount, seconds: Amount, rates: Rates) -> None:
    """Whether a GPU can have done a matrix product in the time that someone measured.

    Example: steadygpt cost claim --size 4096 --seconds 0.0002 --gpu_flops 1.5e13

    Args:
        size: The side of the two square matrices.
        seconds: The measured time.
    """
    _require_positive(size=size, seconds=seconds)
    rates.show(cost_model.claim(size, seconds, rates.get("gpu_flops")))


CASES = {case.__name__: case for case in (matmul, elementwise, allreduce, transfer, claim)}


def cost(arguments: list[str]) -> None:
    case = arguments[0] if arguments else "--help"
    if case in CASES:
        call_with_arguments(CASES[case], f"cost {case}", arguments[1:], has_limits=False)
    elif case in ("-h", "--help"):
        listing = [("  " + name, str(each.__doc__).splitlines()[0]) for name, each in CASES.items()]
        print(f"usage: steadygpt cost CASE [options]\n\n{display.table([], listing)}\n")
        print(
            str(matmul.__doc__).splitlines()[2].strip(), "Each case has its own --help.", sep="\n"
        )
    else:
        raise UserError(f"cost has no case {case}. Choose from: {', '.join(CASES)}.")
