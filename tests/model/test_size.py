"""The FLOPs of a network that is no GPT, against a count by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from steadygpt.model.size import flops_per_token

WIDTH, CONTEXT = 16, 200


class Around(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(50, WIDTH), layer

    def forward(self, tokens):
        return self.layer(self.embedding(tokens))


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.zeros(4, WIDTH, WIDTH))

    def forward(self, x):
        ends = torch.arange(1, 5, dtype=torch.int32) * (x.size(1) // 4)
        return F.grouped_mm(x[0], self.experts, offs=ends)


LAYERS = {
    "lstm": (lambda: nn.LSTM(WIDTH, WIDTH, batch_first=True), 8 * WIDTH**2),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True),
        12 * WIDTH**2 + 2 * WIDTH * CONTEXT,
    ),
    "grouped experts": (Grouped, WIDTH**2),
    "one that fails": (lambda: nn.Linear(3, 5, bias=False), 50 * WIDTH + 15),  # each weight once
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_tokens_products_are_counted_and_the_network_is_left_as_it_was(name):
    make, products = LAYERS[name]
    network, random_state = Around(make()), torch.get_rng_state()
    assert flops_per_token(network, CONTEXT) == 6 * products
    assert network.training and torch.equal(torch.get_rng_state(), random_state)
