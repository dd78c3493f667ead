"""The worked cases: 16 cores at 3 GHz, 10,000 GPU cores at 1.5 GHz, a link of 16 GB/s, fp32."""

import json
from pathlib import Path

import pytest
import yaml
from pytest import approx

from steadygpt.support import gpus
from tests.commands.test_launching import python

MACHINE = "--cpu_flops 4.8e10 --gpu_flops 1.5e13 --link_bytes_per_s 1.6e10"


@pytest.fixture
def cost(steady):
    return lambda line: steady("cost", *f"{line} {MACHINE} --json".split()).json()


def test_a_product_that_is_already_on_the_gpu(cost):
    found = cost("matmul --size 4096")
    assert (found["cpu_seconds"], found["gpu_seconds"]) == approx((2.863, 9.16e-3), rel=1e-3)
    assert found["speedup"] == approx(312.5)


def test_a_product_that_is_sent_each_time(cost):
    found = cost("matmul --size 4096")
    assert found["transfer_seconds"] == approx(8.39e-3, rel=1e-3)
    assert found["speedup_with_transfer"] == approx(163, abs=0.5)


def test_the_break_even_size_and_how_a_launch_raises_it(cost):
    assert cost("matmul --size 8")["break_even_size"] == approx(12.0, abs=0.05)
    size = cost("matmul --size 8 --launch_seconds 1e-5")["break_even_size"]
    assert size > 60
    assert cost(f"matmul --size {size} --launch_seconds 1e-5")["speedup_with_transfer"] == approx(1)


def test_adding_two_tiny_tensors(cost):
    assert 1 / cost("elementwise --elements 100")["speedup_with_transfer"] == approx(24, abs=0.05)


def test_the_ceiling(cost):
    found = cost("matmul --size 1e9")
    assert found["transfer_equals_compute_at"] == approx(3750)
    assert found["speedup_with_transfer"] == approx(312.5, rel=1e-5) == found["ceiling"]


def test_a_batch_split_over_four_gpus(cost):
    found = cost("allreduce --parameters 25M --devices 4 --batch_size 512")
    keys = ("batch_per_device", "gradient_bytes", "bytes_per_device", "limit_bytes_per_device")
    assert [found[key] for key in keys] == [128, 100e6, 150e6, 200e6]


def test_an_epochs_transfer(cost):
    found = cost("transfer --samples 50,000 --shape 3x224x224 --compute_seconds 10")
    assert (found["bytes"], found["transfer_seconds"]) == approx((3.011e10, 1.88), rel=1e-3)
    assert found["seconds_without_overlap"] == approx(11.88, rel=1e-3)
    assert found["seconds_with_overlap"] == 10 and "28.0 GiB" in found["working"][0]


def test_a_timing_above_the_peak_is_impossible(cost):
    found = cost("claim --size 4096 --seconds 0.0002")
    assert not found["possible"] and found["times_peak"] == approx(45.8, abs=0.05)
    assert cost("claim --size 4096 --seconds 0.02")["possible"]


def test_a_gpu_that_is_no_faster_never_breaks_even(steady):
    arguments = ["cost", "matmul", "--size", "64", "--cpu_flops", "2T", "--gpu_flops", "1T"]
    assert steady(*arguments, "--json").json()["break_even_size"] is None
    assert "slower" in steady(*arguments).ok().out


def test_the_figures_may_come_from_bench_and_a_named_gpu(steady, tmp_path):
    (tmp_path / "b.json").write_text(
        json.dumps({"format_version": 1, "rates": {"cpu_flops": 1e11}})
    )
    found = steady(
        *["cost", "matmul", "--size", "4096", "--bench", "b.json", "--gpu", "h100", "--json"]
    ).json()
    assert found["speedup"] == approx(9890)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("matmul --size 8 --gpu H100", "Nothing states cpu_flops"),
        (f"matmul --size 0 {MACHINE}", "above 0"),
        ("transfer --samples 0 --shape 3x8", "--samples is 0"),
        ("transfer --samples=-5 --shape 3x8", "samples"),
        ("transfer --samples 5 --shape 3x0x8", "each side above 0"),
        ("transfer --samples 5 --shape=-3x-8", "each side above 0"),
        ("transfer --samples 5 --shape 1e200x1e200", "below 1e30"),
        ("transfer --samples 5 --shape 8 --compute_seconds 0", "--compute_seconds is 0"),
        ("transfer --samples 5 --shape 8 --gpu_flops 0", "--gpu_flops is 0"),
        (f"elementwise --elements 0 {MACHINE}", "--elements is 0"),
        (f"elementwise --elements 5 --launch_seconds=-1 {MACHINE}", "launch_seconds"),
        ("allreduce --parameters 0 --devices 2", "--parameters is 0"),
        ("allreduce --parameters 5 --devices=-2", "--devices is -2"),
        ("allreduce --parameters 5 --devices 2 --batch_size 0", "--batch_size is 0"),
        ("claim --size 8 --seconds 0 --gpu H100", "--seconds is 0"),
        (f"matmul --size big {MACHINE}", "size"),
        ("matmul --size 8 --cpu_flops 1G --gpu Voodoo", "Choose from: A100"),
        ("matmul --size 8 --bench nothing.json", "bench --json"),
        ("multiply", "Choose from: matmul"),
    ],
)
def test_mistakes(steady, line, words):
    steady("cost", *line.split()).refused(words)


def test_it_imports_no_torch():
    done = python("-X", "importtime", "-m", "src.cli", *f"cost matmul --size 9 {MACHINE}".split())
    assert done.returncode == 0 and "Break-even" in done.stdout and "torch" not in done.stderr


def review_of_tokens(steady, tokens):
    Path("plan.yaml").write_text(yaml.safe_dump({"parameters": "1B", "tokens": tokens}))
    return steady("review", "--plan=plan.yaml", "--json")


@pytest.mark.parametrize("typed", ["50B", "5e10", "5E+10", "50,000,000,000", "50 billion", 5e10])
def test_amounts_as_people_type_them(steady, typed):
    assert review_of_tokens(steady, typed).json()["budget"]["flops"] == 6 * 1e9 * 5e10


@pytest.mark.parametrize("typed", ["1,5B", "-3", "nan", "1e999", "", "B", True])
def test_an_unclear_amount_is_refused(steady, typed):
    review_of_tokens(steady, typed).refused("tokens")


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("Tesla T4", 65),
        ("NVIDIA L40S", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_cards_dense_peak_is_found_from_its_drivers_name(name, teraflops):
    card = gpus.recognize(name)
    assert (card and card.flops / 1e12) == teraflops
