"""The advice for a loss that is not finite names the precision only where that is fp16."""

from unittest import mock

import pytest
import torch

from steadygpt import GPTModule
from tests.machines.simulated import SimulatedDevice

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it simulates a T4")


@pytest.mark.parametrize("precision", ["16-mixed", "32-true"])
def test_an_infinite_loss_in_fp16_points_at_the_precision(project, precision):
    stock = GPTModule.loss

    def loss(module, batch):
        result = stock(module, batch)
        return result * torch.inf if module.training and module.global_step == 1 else result

    with SimulatedDevice("cuda", (7, 5)), mock.patch.object(GPTModule, "loss", loss):
        result = project.fit("--trainer.accelerator=auto", f"--trainer.precision={precision}")
    result.refused("non-finite loss", "Lower model.peak_lr", status=1)
    assert ("--trainer.precision 32-true" in result.err) == (precision == "16-mixed")
