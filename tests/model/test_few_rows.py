from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from steadygpt.model.kernels import Linear, few_rows


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", [(1, 256), (1, 1, 256), (3, 2, 256)])
@torch.no_grad()
def test_a_few_rows_give_the_plain_product(shape, threads, monkeypatch):
    monkeypatch.setattr(few_rows, "reads_with_one_core", lambda: True)
    layer, x = Linear(256, 1031), torch.randn(shape)
    with mock.patch("torch.get_num_threads", return_value=threads) as asked:
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    assert asked.called


@pytest.mark.parametrize(
    ("name", "mkl", "sliced"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon 2.60GHz", True, False)],
)
def test_the_weights_are_sliced_only_where_that_is_quicker(name, mkl, sliced, monkeypatch):
    monkeypatch.setattr(few_rows, "device_name", lambda device: name)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: mkl)
    assert few_rows.reads_with_one_core.__wrapped__() == sliced
