"""Small models for tests, and their independent references."""

import copy
from importlib.metadata import version

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from packaging.version import Version
from torch import nn
from torch.utils import _pytree as pytree

import fusetune
from fusetune.backends.targets import resolve_device
from fusetune.core.families import FAMILIES, Program
from fusetune.core.precision import PRECISIONS
from fusetune.frontends.inputs import Given, collect_hints
from fusetune.frontends.resolve import import_model
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.passes import fuse
from fusetune.search.task import make_tasks

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Function(nn.Module):
    """`function(*layers, *inputs)` as a module in eval mode. Tensors become its weights."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ParameterList(layers)
        self.eval()

    def forward(self, *inputs):
        # Dynamo in torch 2.9 cannot unpack a ModuleList.
        return self.function(*[self.layers[i] for i in range(len(self.layers))], *inputs)


def channels_last(function, *layers):
    """Feed and read a network channels last, as the layers around it would."""

    def wrapped(*args):
        weights, images = args[: len(layers)], args[len(layers) :]
        return function(*weights, *(x.movedim(-1, 1) for x in images)).movedim(1, -1)

    return Function(wrapped, *layers)


def stencil(x):
    return x[1:-1, 1:-1] * 0.5 + x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]


def batch_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    for tensor in (norm.weight, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    for tensor in (norm.bias, norm.running_mean):
        tensor.data.normal_()
    return norm


def in_float64(network, inputs):
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    with torch.no_grad():
        return [each.numpy() for each in pytree.tree_leaves(copy.deepcopy(network).double()(*wide))]


def assert_close(actual, expected, tolerance=2e-5):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def build_and_check(network, *shapes, **options):
    """Build for random inputs, compare with float64 on others, and return the module."""
    module = fusetune.build(network, tuple(torch.randn(shape) for shape in shapes), **options)
    inputs = [torch.randn(shape) for shape in shapes]
    outputs = module.run({s.name: x.numpy() for s, x in zip(module.inputs, inputs, strict=True)})
    for actual, expected in zip(outputs.values(), in_float64(network, inputs), strict=True):
        assert_close(actual, expected)
    return module


def fused(network, *inputs, precision="fp32", programs=False, **options):
    """Without `programs`, the kernels are those that every back end starts from."""
    (model,) = import_model(network, Given(collect_hints(inputs)))
    options.setdefault("families", [each for each in FAMILIES if programs or each is not Program])
    options = FusionOptions(precision=PRECISIONS[precision], **options)
    return fuse(model.module, options, model.traced.provenance if programs else {})


def tasks_of(network, *inputs, threads=2):
    return make_tasks([fused(network, *inputs)], resolve_device(None, threads))


def onnx_model(nodes, inputs, outputs, weights=(), opset=18):
    """`inputs` maps names to shapes, or to (shape, type). `outputs` are float32 names."""

    def declare(name, form):
        shape, kind = form if isinstance(form, tuple) else (form, onnx.TensorProto.FLOAT)
        return helper.make_tensor_value_info(name, kind, shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, form) for name, form in inputs.items()],
        [declare(name, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in dict(weights).items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def randn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def needs(package, oldest):
    """Skip a test of what docs/deployment.md says that older versions cannot do."""
    is_older = Version(version(package)) < Version(oldest)
    return pytest.mark.skipif(is_older, reason=f"it needs {package} {oldest}")
