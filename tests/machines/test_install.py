"""A Python or a build of torch that does not fit the machine."""

import shutil
import ssl
import subprocess
import sys
from pathlib import Path
from unittest import mock

import certifi
import pytest
import torch

from steadygpt.support import devices as cuda_setup
from steadygpt.support.cuda_advice import TESTED_TORCH
from tests.helpers import ROOT, posix_only
from tests.machines.simulated import SimulatedDevice

AUTO = ["--trainer.max_steps", 4, "--trainer.accelerator", "auto"]
no_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(answer, cuda):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return install


@pytest.mark.slow_after_first
@no_gpu
@posix_only
@pytest.mark.parametrize(
    ("answer", "cuda", "cause", "remedy"),
    [
        ("NVIDIA GeForce RTX 5070, 581.15, 12.0", None, "built without CUDA", "whl/cu130"),
        ("NVIDIA GeForce GTX 1080, 581.15, 6.1", None, "built without CUDA", "whl/cu126"),
        ("Tesla T4, 535.104.05, 7.5", "13.0", "needs driver 580 or newer", "whl/cu126"),
        ("NVIDIA L4, 580.65.06, 8.9", "13.0", "cannot start CUDA", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_fit_says_why_it_does_not_use_a_card(project, nvidia_smi, answer, cuda, cause, remedy):
    nvidia_smi(answer, cuda)
    notice = project.fit(*AUTO).ok().err
    assert answer.partition(",")[0] in notice and cause in notice and remedy in notice
    project.fit("--trainer.accelerator", "gpu").refused(cause, remedy)


@no_gpu
@posix_only
def test_nothing_is_said_of_a_card_that_is_not_wanted(project, nvidia_smi, monkeypatch):
    nvidia_smi("Tesla T4, 535.104.05, 7.5", None)
    assert "GPU" not in project.fit("--trainer.max_steps", 4).ok().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "GPU" not in project.fit(*AUTO).ok().err


@no_gpu
@pytest.mark.parametrize(
    ("capability", "build"), [((6, 1), "cu126"), ((8, 9), None), ((12, 0), "cu130")]
)
def test_a_card_for_which_torch_has_no_code_is_left_alone(unbroken, steady, capability, build):
    with SimulatedDevice("cuda", capability) as device:
        fault = cuda_setup.unusable_gpu()
        steady("generate", unbroken.run(), "--max_new_tokens", 2).ok()
    assert (f"whl/{build}" in fault) if build else fault is None
    assert bool(device.operations) == (build is None)


def test_a_download_needs_no_certificates_of_the_system(project, serve, own_cache, monkeypatch):
    """python.org's Python for macOS has none, so httpx's own are loaded."""
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    url, _ = serve(lambda handler: handler.reply(project.text.read_bytes()))
    with mock.patch.object(ssl, "create_default_context", wraps=ssl.create_default_context) as made:
        project.steady("prepare", "--config", project.config, f"--data.path={url}/text.txt").ok()
    assert {call.kwargs.get("cafile") for call in made.call_args_list} == {certifi.where()}


def test_the_remedy_names_the_tested_torch():
    assert TESTED_TORCH in (ROOT / "constraints.txt").read_text().split()


@posix_only
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("version", [(3, 10), (3, 15)])
def test_make_refuses_a_python_that_the_pinned_torch_does_not_serve(version):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    Path("sitecustomize.py").write_text(f"import sys; sys.version_info = {(*version, 0)}")
    with mock.patch.dict("os.environ", PYTHONPATH=".", MAKEFLAGS="", CONSTRAINTS="constraints.txt"):
        done = subprocess.run(["make", f"PYTHON={sys.executable}"], capture_output=True, text=True)
    assert done.returncode and "make PYTHON=python3.13" in done.stderr
    assert not Path(".venv").exists()
