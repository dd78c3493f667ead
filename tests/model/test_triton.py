import os
import re
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, peer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")


@pytest.mark.slow
def test_the_kernels_values_on_a_card_or_else_in_the_interpreter():
    peer("triton")
    mode = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "tests/model/triton_checks.py"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | mode, capture_output=True, text=True)
    assert done.returncode == 0 and "10 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("generation", "dtype"), [(90, "bf16"), (80, "bf16"), (75, "fp16")])
def test_it_compiles_for_a_card_to_whole_vectors_with_no_atomics(generation, dtype, monkeypatch):
    triton = peer("triton")
    from triton.backends.compiler import GPUTarget

    from steadygpt.model.kernels.triton_loss import launch_settings, softmax_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("triton"))
    constants = launch_settings(50257, 50304, with_gradients=True)
    options = {"num_warps": constants.pop("num_warps")}
    types = {"logits": f"*{dtype}", "targets": "*i64", "log_sums": "*fp32"}
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(3)}
    source = triton.compiler.ASTSource(
        softmax_kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    code = triton.compile(source, GPUTarget("cuda", generation, 32), options).asm["ptx"]
    accesses = re.findall(r"\b((?:ld|st)\.global\S*)", code)
    # Beside 16 bytes at a time, there is one load of the target and one store of the sum.
    assert sorted(a for a in accesses if ".v4.b32" not in a) == ["ld.global.b64", "st.global.b32"]
    assert len(accesses) > 2 and not re.search(r"\b(atom|red)\.|\.local", code)
