"""The estimate of memory, against what the simulated GPU of a Mac keeps."""

import pytest
import torch

from steadygpt import GPT
from steadygpt.addons.review.memory import estimate
from steadygpt.addons.review.outline import on_device
from steadygpt.addons.review.plan import Engine, Plan
from steadygpt.model.architecture import Architecture
from tests.machines.simulated import SimulatedDevice

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_memory_estimate_holds_the_scores_and_all_the_logits(dropout):
    sizes = {"vocab_size": 2000, "context_length": 256, "n_layers": 4, "n_heads": 4, "emb_dim": 32}
    shape = Architecture(**sizes, dropout=dropout)
    plan = Plan(parameters=2e5, context_length=256, batch_size=2, precision="fp32")
    plan.engine = Engine(shape, False, True, False, 1, False)
    kept = {}

    def keep(tensor):
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with SimulatedDevice("mps"):
        memory = estimate(on_device(plan, torch.device("mps")), 0)
        network = GPT(shape).to("mps")
        tokens = torch.zeros(2, 256, dtype=torch.long, device="mps")
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            network.loss(tokens, tokens)
    kept_bytes = sum(storage.nbytes() for storage in kept.values())
    gradients_of_logits = 2 * 4 * tokens.numel() * shape.vocab_size
    needed = kept_bytes + gradients_of_logits
    assert memory.activations + memory.logits == pytest.approx(needed, rel=0.15)
