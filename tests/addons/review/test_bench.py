from unittest import mock

import pytest
import torch
from pytest import approx

from steadygpt import GPT
from steadygpt.addons.review import bench_command as bench
from steadygpt.addons.review import device_bench
from steadygpt.errors import RunError
from steadygpt.model.architecture import Architecture
from steadygpt.support.devices import require_on
from steadygpt.support.measuring import measure
from steadygpt.support.timing import Clock, Spread, Stopwatch
from steadygpt.training.devices import hardware
from steadygpt.training.devices import peak as utilization


class Queue(device_bench.Device, Clock):
    """A device on a made-up clock. Like a GPU it takes an order at once, and does it later."""

    LAUNCH, LINK = 1e-6, 1.6e10

    def __init__(self, flops, waits=True):
        self.kind = self.name = "stand-in"
        self.flops = self.peak_flops = flops
        self.types, self.can_pin, self.waits = ["float32"], True, waits
        self.now = self.busy_until = 0.0
        self.cold_start = 0.5

    def order(self, seconds):
        self.now += self.LAUNCH
        self.busy_until = max(self.now, self.busy_until) + seconds + self.cold_start
        self.cold_start = 0

    def wait(self):
        if self.waits:
            self.now = max(self.now, self.busy_until)

    def time(self, work):
        return measure(work, self.wait, clock=lambda: self.now)

    def product(self, size, dtype, sent=False):
        return lambda: self.order(2 * size**3 / self.flops + sent * 8 * size**2 / self.LINK)

    def copy(self, count, pinned):
        return lambda: self.order(count / self.LINK * (1 if pinned else 2))

    def mark(self):
        return max(self.now, self.busy_until)


def test_the_work_is_timed_and_not_its_launch_or_its_cold_start():
    device = Queue(1.5e13)
    seconds = device.time(device.product(4096, "float32"))
    assert (seconds.low, seconds.high) == approx((9.16e-3, 9.16e-3), rel=1e-3)


def test_the_stopwatch_charges_queued_work_to_the_part_that_ordered_it():
    device, watch = Queue(1), Stopwatch()
    device.cold_start = 0
    watch.start()
    watch.use(device)
    for category, seconds in (("forward", 1), ("backward", 2)):
        watch.switch(category)
        device.order(seconds)
    watch.switch("optimizer")
    device.wait()
    totals = watch.take()
    assert [totals[k] for k in ("forward", "backward", "optimizer")] == approx([1, 2, 0], abs=1e-5)


def test_speed_up_transfer_and_break_even_are_found():
    found = bench.measure_devices([Queue(4.8e10), Queue(1.5e13)])
    gpu = found[1]
    assert gpu.transfer_bytes_per_s["pinned"].median == approx(1.6e10, rel=1e-3)
    assert gpu.transfer_bytes_per_s["pageable"].median == approx(0.8e10, rel=1e-3)
    largest = gpu.gains[-1]
    assert largest.speedup.median == approx(312.5, rel=0.01)
    expected = 312.5 / (1 + 3750 / largest.size)
    assert largest.speedup_with_transfer.median == approx(expected, rel=0.01)
    assert 8 <= gpu.break_even_size <= 32
    assert bench.rates(found)["gpu_flops"] == approx(1.5e13, rel=1e-3)
    assert "sent each time" in bench.describe(gpu)


def test_a_figure_above_the_peak_is_a_faulty_timing_and_no_result():
    found = bench.measure_devices([Queue(4.8e10), Queue(1.5e13, waits=False)])
    assert "faulty timing" in bench.describe(found[1])
    assert not found[1].gains and bench.rates(found)["gpu_flops"] is None


def test_a_tensor_on_another_device_is_noticed():
    with pytest.raises(RunError, match="meant for cpu, and a batch is on meta"):
        require_on(torch.device("cpu"), "a batch", [torch.ones(1), torch.ones(1, device="meta")])


def test_spreads():
    spread = Spread.of([1, 2, 3, 4, 100])
    assert (spread.low, spread.median, spread.high) == (2, 3, 4)
    assert spread.overlaps(Spread.of([4])) and not spread.overlaps(Spread.of([5]))


def test_utilization_is_against_the_tables_peak_or_else_a_measured_one(monkeypatch):
    peak = utilization.peak_flops.__wrapped__
    monkeypatch.setattr(utilization, "device_name", lambda device: "NVIDIA GeForce RTX 4090")
    monkeypatch.setattr(utilization, "measure", lambda *_: Spread.of([0.5]))
    assert peak(torch.device("cpu"), "bf16-mixed") == 165e12
    assert peak(torch.device("cpu"), "32-true") == 4 * 1024**3


def test_utilization_is_the_steps_flops_over_the_peak_of_all_processes(monkeypatch):
    monkeypatch.setattr(utilization, "peak_flops", lambda device, precision: 989e12)
    trainer = mock.Mock(world_size=8, **{"strategy.root_device": torch.device("cuda")})
    with torch.device("meta"):
        gpt2 = GPT(Architecture(50257, 1024, n_layers=12, n_heads=12, emb_dim=768))
    scalars = hardware.speed_scalars(trainer, gpt2, 4000 * 1024, 1024)
    per_token = 6 * (12 * 12 * 768**2 + 768 * 50257) + 12 * 12 * 768 * 1024
    assert scalars["utilization"] == approx(4000 * 1024 * per_token / (8 * 989e12))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")
def test_with_only_a_cpu_it_says_so_and_feeds_cost(steady, project, monkeypatch, tmp_path):
    monkeypatch.setattr(device_bench, "SIZES", (8, 32))
    out = steady("bench", "--config", project.config).ok().out
    assert "There is no GPU here" in out and "11,744 parameters" in out
    (tmp_path / "b.json").write_text(steady("bench", "--config", project.config, "--json").ok().out)
    found = steady(
        *["cost", "matmul", "--size", "4096", "--gpu", "H100", "--bench", "b.json", "--json"]
    ).json()
    assert found["speedup"] > found["speedup_with_transfer"] > 1
