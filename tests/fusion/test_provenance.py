"""Weights keep their source's names, and their integers, through the passes."""

from pathlib import Path

import numpy as np
import torch
from networks import Function, assert_close, batch_norm, onnx_model, randn
from onnx.helper import make_node
from torch import nn

import fusetune
from fusetune.formats.manifest import open_checked


def stored(model, *inputs, **options):
    module = fusetune.build(model, inputs or None, output="model.so", **options)
    file, manifest = open_checked(Path("model.so"))
    file.close()
    names = {kernel.name for kernel in module.kernels}
    assert all(each.kernels and names.issuperset(each.kernels) for each in manifest.weights)
    return module, manifest.weights


def test_names_survive_folding_merging_stacking_and_quantising():
    def forward(conv, norm, q, k, a, b, x):
        y = norm(conv(x)).mean((2, 3))
        return torch.cat([q(y) * k(y), a(y[:, :3]).relu(), b(y[:, 3:]).relu()], 1)

    layers = nn.Conv2d(4, 6, 1), batch_norm(6), *(nn.Linear(n, 5, bias=False) for n in (6, 6, 3, 3))
    _, weights = stored(Function(forward, *layers), torch.randn(2, 4, 5, 5), quantize="int8")
    integers = [
        [n.removeprefix("layers.") for n in w.sources] for w in weights if w.dtype == "int8"
    ]
    assert sorted(map(sorted, integers)) == [
        ["0.weight", "1.running_var", "1.weight"],
        ["2.weight", "3.weight"],
        ["4.weight", "5.weight"],
    ]
    assert all(each.sources for each in weights)


def test_equal_weights_are_stored_once_under_both_names_and_nearly_equal_ones_apart():
    values = {"a": randn(40, 50), "b": randn(40, 50), "c": randn(40, 50)}
    values["c"][17, 3] += 1
    nodes = [make_node("Mul", ["x", name], [f"by_{name}"]) for name in values]
    model = onnx_model(nodes, {"x": [40, 50]}, [f"by_{name}" for name in values], values)
    module, weights = stored(model, no_fuse="all")
    assert sorted(each.sources for each in weights) == [("a", "b"), ("c",)]
    x = randn(40, 50, seed=1)
    assert_close(np.stack(module(x)), x * np.stack(list(values.values())))


def test_of_two_layers_that_round_one_matrix_along_different_axes_one_stores_integers():
    network = Function(lambda layer, x: layer(x).relu() @ layer.weight, nn.Linear(12, 20))
    _, weights = stored(network, torch.randn(3, 12), quantize="int8")
    matrices = [each for each in weights if np.prod(each.shape) >= 12 * 20]
    assert sorted(each.dtype for each in matrices) == ["float32", "int8"]
