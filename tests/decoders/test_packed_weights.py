"""The forms of packed weights, and `--quantize bf16` and `int4` on models that are no decoders."""

import copy

import numpy as np
import pytest
import torch
from networks import TARGETS, Function, assert_close, in_float64, randn
from torch import nn
from torch.nn import functional as f

import fusetune
from fusetune.core.matrix import Rounded
from fusetune.core.words import FORMS


def rounded(columns, form):
    return Rounded("w", columns, FORMS[form]).values()


@pytest.mark.parametrize("depth", [1, 17, 64, 200])
def test_each_form_rounds_as_it_says(depth):
    weights = randn(9, depth) * np.logspace(-20, 20, 9, dtype=np.float32)[:, None]
    weights[4] = 0
    np.testing.assert_array_equal(rounded(weights, "float32"), weights)
    np.testing.assert_array_equal(
        rounded(weights, "bf16"), torch.tensor(weights).bfloat16().float()
    )
    peaks = np.abs(weights).max(1, keepdims=True)
    assert (np.abs(rounded(weights, "int8") - weights) <= peaks / 253.9).all()
    assert (np.abs(rounded(weights, "int4") - weights) <= peaks / 7).all()


def test_int4_comes_closer_than_groups_of_32_with_a_float_each():
    weights = np.random.default_rng(0).standard_t(5, (64, 512)).astype(np.float32)
    groups = weights.reshape(-1, 32)
    steps = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    theirs = np.linalg.norm(np.rint(groups / steps).clip(-8, 7) * steps - groups)
    assert np.linalg.norm(rounded(weights, "int4") - weights) < 0.87 * theirs


def test_integers_refuse_weights_that_are_not_finite():
    with pytest.raises(fusetune.FusetuneError, match="w is not finite"):
        rounded(np.array([[1, np.inf]], np.float32), "int4")


def tied_network():
    """The table is also the last layer. One weight is read whole, and one layer takes a vector."""

    def forward(table, norm, gate, up, down, ids):
        x = norm(table(ids))
        hidden = down(f.silu(gate(x)) * up(x))
        return f.linear(hidden, table.weight), down.weight * hidden.mean(), up(hidden[0, 0])

    layers = nn.Linear(128, 90), nn.Linear(128, 90), nn.Linear(90, 128)
    return Function(forward, nn.Embedding(1001, 128), nn.LayerNorm(128), *layers)


@pytest.mark.parametrize(
    ("scheme", "share", "sizes"), [("bf16", 0.53, "5"), ("int4", 0.17, "1..40")]
)
@pytest.mark.parametrize("target", TARGETS)
def test_layers_and_embeddings_are_stored_once_in_the_form(scheme, share, sizes, target):
    network, options = tied_network(), {"input": "inputs_0=2,n:int64", "dim": f"n={sizes}"}
    module = fusetune.build(network, quantize=scheme, target=target, **options)
    expected = copy.deepcopy(network).requires_grad_(False)
    for weight in (each for each in expected.parameters() if each.ndim == 2):
        weight.copy_(torch.tensor(rounded(weight.numpy(), scheme)))
    ids = torch.randint(1001, (2, 5))
    for actual, wanted in zip(module(ids.numpy()), in_float64(expected, [ids]), strict=True):
        assert_close(actual, wanted, 3e-4)
    tables = [each for each in module._manifest.weights if "layers.0.weight" in each.sources]
    assert sum(np.prod(each.shape) for each in tables) < share * 1001 * 128


@pytest.mark.parametrize(
    ("options", "share", "tolerance"),
    [
        ({"target": "cpu"}, 1, 1e-5),
        ({"target": "cpu", "no_fuse": "tying"}, 2, 1e-5),
        ({"target": "cpu", "quantize": "int8-per-tensor"}, 0.25, 3e-2),
        pytest.param({"target": "cuda", "precision": "fp16"}, 0.5, 5e-3, marks=pytest.mark.gpu),
    ],
)
def test_tied_weights_are_stored_once(options, share, tolerance):
    network, ids = tied_network(), torch.randint(1001, (2, 5))
    module = fusetune.build(network, ids, **options)
    for actual, wanted in zip(module(ids.numpy()), in_float64(network, [ids]), strict=True):
        assert_close(actual, wanted, tolerance)
    tables = [each for each in module._manifest.weights if "layers.0.weight" in each.sources]
    assert sum(np.prod(each.shape) for each in tables) == pytest.approx(share * 1001 * 128, 0.05)


def test_only_linear_layers_and_embeddings_are_packed():
    network = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Linear(8, 4)).eval()
    module = fusetune.build(network, torch.randn(1, 2, 8), quantize="bf16")
    assert [each.template for each in module.kernels][-1].startswith("cpu.packed")
    with pytest.raises(fusetune.FusetuneError, match="no linear or embedding layer"):
        fusetune.build(network[0], torch.randn(1, 2, 8), quantize="int4")
