import pytest
import torch
from torch.testing import assert_close

from steadygpt.training.devices.fast_paths import should_compile
from tests.helpers import Project
from tests.support.run_state import curves, differences

CPU = torch.device("cpu")
MODERN = ["--model.architecture", "modern", "--model.qk_norm", "true", "--model.n_kv_heads", "1"]


def test_auto_compiles_only_a_run_that_repays_it(compiler):
    assert should_compile("auto", CPU, 1e15, width=128)
    assert not should_compile("auto", CPU, 1e12, width=128)
    assert not should_compile("auto", CPU, 1e15, width=768)
    assert not should_compile(False, CPU, 1e15, width=128)


def test_without_a_compiler_auto_does_not_and_true_is_refused(project, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not should_compile("auto", CPU, 1e15, width=128)
    project.fit("--model.compile", "true").refused("no C++ compiler", "model.compile")


@pytest.mark.slow
def test_a_compiled_run_matches_an_eager_one_and_resumes_exactly(project, steady, compiler):
    settings = [*MODERN, "--model.dropout", 0, "--model.peak_lr", 0.003, "--model.compile"]
    project.interrupt(7, *settings, "true")
    assert "compiled" in project.resume().ok().out
    project.fit(*settings, "true").ok()
    assert differences(project.run(0), project.run(1)) == []

    (project.folder / "eager").mkdir()
    eager = Project(project.folder / "eager", steady)
    eager.fit(*settings, "false").ok()
    assert_close(project.saved()["state_dict"], eager.saved()["state_dict"], atol=1e-4, rtol=0)
    assert_close(
        curves(project.run())["grad_norm"], curves(eager.run())["grad_norm"], atol=1e-4, rtol=0
    )
