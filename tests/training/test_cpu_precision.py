"""bf16 on a CPU. Any CPU can emulate it, so the tests pretend that it is quick."""

import pytest

from steadygpt.training.devices import hardware
from tests.helpers import TUNED, built
from tests.support.run_state import curves, differences

WIDE = [*TUNED, "--model.emb_dim=112", "--model.sampled_softmax=0.5", "--model.peak_lr=0.01"]


@pytest.fixture(autouse=True)
def has_instructions(monkeypatch):
    def pretend(has):
        monkeypatch.setattr(hardware, "has_quick_bf16", lambda: has)

    pretend(True)
    return pretend


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ([], "bf16-mixed"),
        (["--model.emb_dim=96"], "32-true"),
        (["--trainer.precision=32-true"], "32-true"),
        (["--model=mine.Mine"], "32-true"),
        (["--model=mine.Same"], "bf16-mixed"),
    ],
)
def test_the_default_takes_it_for_a_wide_stock_network(project, monkeypatch, flags, precision):
    code = "from steadygpt import GPTModule\nclass Same(GPTModule): pass\n"
    code += "class Mine(GPTModule):\n    def loss(self, batch): return super().loss(batch)\n"
    (project.folder / "mine.py").write_text(code)
    monkeypatch.syspath_prepend(project.folder)
    assert built("fit", "--config", project.config, *WIDE, *flags).trainer.precision == precision


@pytest.mark.slow
def test_it_learns_as_fp32_does_and_scores_in_fp32(project, steady):
    project.fit(*WIDE).ok()
    project.fit(*WIDE, "--trainer.precision=32-true").ok()
    mixed, plain = ([v for _, v in curves(project.run(n))["val_loss"]] for n in (0, 1))
    assert mixed != plain and mixed == pytest.approx(plain, abs=0.05)
    again = steady("validate", "--ckpt_path", project.last, "--trainer.precision=32", "--json")
    assert again.json()["val_loss"] == pytest.approx(mixed[-1], abs=1e-6)


@pytest.mark.slow
def test_it_resumes_exactly(project):
    project.interrupt(10, *WIDE)
    project.resume().ok()
    project.fit(*WIDE).ok()
    assert project.record()["precision"] == "bf16-mixed"
    assert not differences(project.run(0), project.run(1))


@pytest.mark.slow
@pytest.mark.parametrize("at_first", [True, False])
def test_a_run_that_moves_between_kinds_of_cpu_goes_on_in_fp32(project, has_instructions, at_first):
    has_instructions(at_first)
    project.interrupt(10, *WIDE)
    has_instructions(not at_first)
    project.resume().ok()
    assert project.record()["precision"] == "32-true"
