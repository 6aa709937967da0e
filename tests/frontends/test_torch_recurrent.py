"""torch's recurrent layers, against the same in float64."""

import copy

import pytest
import torch
from networks import assert_close
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import fusetune


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 3, "batch_first": True}),
        (nn.GRU, {"bidirectional": True, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_layer_gives_its_steps_and_its_last_state(kind, options):
    layer, x = kind(5, 6, **options).eval().requires_grad_(False), torch.randn(3, 3, 5)
    inputs = x, tree_map(torch.randn_like, layer(x)[1])
    actual = fusetune.build(layer, inputs)(*inputs)
    expected = copy.deepcopy(layer).double()(*tree_map(torch.Tensor.double, inputs))
    for own, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_close(own.numpy(), other.numpy())
