"""Sums of many terms of one sign, under random schedules of every template that adds floats.

Each operand is nearly constant, so that a plain chain rounds the same way at every step.
"""

import random
from math import prod

import numpy as np
import pytest
import torch
from cpu_kernels import arguments_after_run
from cuda_kernels import arguments_after_launch
from networks import TARGETS, Function, assert_close, channels_last, fused, in_float64
from torch import nn
from torch.nn import functional as f

import fusetune
from fusetune.backends.targets import resolve_device
from fusetune.core.families import CachedAttention, PackedMatmul
from fusetune.core.matrix import Matrix, Rounded
from fusetune.core.operand import Operand
from fusetune.core.view import View
from fusetune.core.words import FORMS
from fusetune.core.workload import Workload
from fusetune.schedules.registry import TEMPLATES, templates_for
from fusetune.system import driver

SUM, PRODUCT = 1e-6, 1e-5
"""On such values torch's sums are off by up to 1e-6, and its products by 1e-6 to 1e-3."""


def level(*shape):
    return 0.1 + 1e-6 * torch.rand(shape)


def levelled(layer):
    for weights in layer.parameters():
        weights.data = 7 * level(*weights.shape)
    return layer.eval()


def attend(q, k, v):
    return f.scaled_dot_product_attention(q, k, v)


CASES = {
    "sum": (lambda: Function(lambda x: x.sum(1)), [(2, 200_003)], SUM),
    "sum-across": (lambda: Function(lambda x: x.mean(0)), [(30_011, 19)], SUM),
    "squares": (lambda: Function(lambda x: f.rms_norm(x, [150_000], eps=0)), [(1, 150_000)], SUM),
    "global-pool": (lambda: channels_last(lambda x: x.mean((2, 3))), [(1, 211, 190, 3)], SUM),
    "pool": (lambda: nn.AvgPool2d((3, 9001), 1, (1, 2)).eval(), [(1, 2, 4, 9000)], SUM),
    "dot": (lambda: Function(torch.matmul), [(100_003,), (100_003,)], PRODUCT),
    "linear": (lambda: levelled(nn.Linear(36 * 700, 17)), [(9, 36 * 700)], PRODUCT),
    "conv": (lambda: levelled(nn.Conv2d(30, 2, (40, 41))), [(1, 30, 42, 43)], PRODUCT),
    "deep-3x3": (lambda: levelled(nn.Conv2d(9000, 8, 3)), [(1, 9000, 4, 4)], PRODUCT),
    "depthwise": (lambda: levelled(nn.Conv1d(2, 2, 30_000, groups=2)), [(1, 2, 30_002)], PRODUCT),
    "attention": (lambda: Function(attend), [(1, 3, 4), (1, 60_001, 4), (1, 60_001, 5)], PRODUCT),
    "float64": (lambda: Function(lambda x: x.sum(1)), [(4, 100_003)], 2e-15),
}


def runs(workload, body, inputs, target, request):
    """Give the arguments after each of some schedules of each template."""
    device = driver.local_gpu() if target == "cuda" else resolve_device("cpu", 2)
    rng, count = random.Random(0), max(1, request.config.getoption("schedules") // 2)
    for template in templates_for(workload, device, body):
        space = list(template.space)
        # With one member in a team and no split, a GPU's chains are at their longest.
        for knobs in [space[0], *rng.choices(space, k=count - 1)]:
            print(template.name, knobs)
            if target == "cuda":
                yield arguments_after_launch(template, knobs, inputs)
            else:
                yield arguments_after_run(template, knobs, inputs, device)


def results(network, inputs, target, request, precision="fp32"):
    graph = fused(network, *inputs, precision=precision, programs=target == "cpu")
    (call,) = graph.calls
    values = dict(enumerate(x.numpy() for x in inputs)) | dict(graph.constants)
    buffers, body = [values[number] for number in call.inputs], graph.functions[call.workload].body
    return [each[len(buffers)] for each in runs(call.workload, body, buffers, target, request)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_a_long_sum_does_not_drift(case, target, request):
    make, shapes, tolerance = CASES[case]
    network, inputs = make(), [level(*shape) for shape in shapes]
    if case == "float64":
        inputs = [0.1 + 1e-15 * torch.rand(shape, dtype=torch.float64) for shape in shapes]
    (expected,) = in_float64(network, inputs)
    for result in results(network, inputs, target, request):
        assert_close(result.reshape(expected.shape), expected, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["linear", "attention"])
def test_nor_does_one_on_tensor_cores(case, request):
    """float16 holds these values, and attention's weights are all 1."""
    network, shapes = {
        "linear": (levelled(nn.Linear(1 << 17, 8)), [(9, 1 << 17)]),
        "attention": (Function(attend), [(1, 3, 8), (1, 70_001, 8), (1, 70_001, 8)]),
    }[case]
    network, inputs = network.half().float(), [level(*shape).half().float() for shape in shapes]
    (expected,) = in_float64(network, inputs)
    for result in results(network, inputs, "cuda", request, "fp16"):
        assert_close(result.reshape(expected.shape), expected, PRODUCT)


@pytest.mark.parametrize("target", TARGETS)
def test_earlier_blocks_of_keys_fade_as_the_peak_rises(target, request):
    q, k, v = torch.randn(1, 3, 4), torch.randn(1, 70_001, 4), torch.randn(1, 70_001, 5) + 1
    inputs = [q, k * torch.linspace(0.1, 2, 70_001)[:, None], v]
    (expected,) = in_float64(Function(attend), inputs)
    for result in results(Function(attend), inputs, target, request):
        assert_close(result.reshape(expected.shape), expected, PRODUCT)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_and_nan_pass_through_the_blocks(dtype, target, request):
    x, network = torch.randn(4, 9000, dtype=dtype), Function(lambda x: x.sum(1))
    x[:3, 70], x[1, 8000], x[2, 8000] = torch.inf, -torch.inf, torch.nan
    for result in results(network, [x], target, request):
        assert_close(result.ravel(), *in_float64(network, [x]))


def test_a_group_norm_of_a_large_image_does_not_drift(request):
    network = channels_last(lambda x: f.group_norm(x, 2))
    x = 1 + (torch.rand(1, 700, 700, 2) < 0.01) * 0.1
    (expected,) = in_float64(network, [x])
    for result in results(network, [x], "cpu", request):
        assert_close(result.reshape(expected.shape), expected, PRODUCT)


def operand(shape, dtype="float32", constant=False):
    return Operand(dtype, prod(shape), View.dense(shape), constant)


@pytest.mark.parametrize("target", TARGETS)
def test_a_packed_product_with_its_norm_does_not_drift(target, request):
    x, gain, depth = level(2, 1 << 18), 7 * level(1 << 18), 1 << 18
    matrix = Matrix.of(Rounded("", level(3, depth).numpy(), FORMS["bf16"]))
    constants = (operand(shape, constant=True) for shape in (matrix.panels_shape, [depth]))
    family = PackedMatmul("bf16", 13, "rms_norm", 1e-5)
    workload = Workload(family, (operand(x.shape), *constants), (operand([2, 3]),))
    expected = f.rms_norm(x.double(), [depth], gain.double(), 1e-5).numpy() @ matrix.values()
    inputs = [x.numpy(), matrix.panels(), gain.numpy()]
    for arguments in runs(workload, None, inputs, target, request):
        assert_close(arguments[3].reshape(2, 3), expected, PRODUCT)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rise", [0, 9])
def test_a_token_after_a_long_conversation_does_not_drift(rise, target, request):
    capacity, filled = 140_000, 130_001
    q, k, v, keys, values = map(level, (2, 1, 1, 1, 1), (1, 1, 1, capacity, capacity), [4] * 5)
    keys *= 1 + 10 * rise * torch.linspace(0, 1, capacity)[:, None]
    values *= 1 + rise * torch.linspace(0, 1, capacity)[:, None]
    inputs = [*(each.numpy() for each in (q, k, v, keys, values)), np.array(filled)]
    operands = tuple(operand(each.shape, each.dtype.name) for each in inputs)
    workload = Workload(CachedAttention(1.0), operands, (operand(q.shape),))
    seen = (torch.cat([old[:, :filled], new], 1).double() for old, new in ((keys, k), (values, v)))
    expected = f.scaled_dot_product_attention(q.double(), *seen, scale=1.0, enable_gqa=True)
    for arguments in runs(workload, None, inputs, target, request):
        assert_close(arguments[6], expected.numpy().ravel(), PRODUCT)


@pytest.mark.parametrize("target", TARGETS)
def test_sums_over_a_range_do_not_drift(target):
    def sums(x):
        return x.sum(1), x @ x.T, x.double().mean(1), attend(x[:, :4], x.view(-1, 4), x.view(-1, 4))

    network = Function(sums)
    module = fusetune.build(network, input="inputs_0=4,n", dim="n=4..200000", target=target)
    for length in 5, 1025, 200_000:
        x = level(4, length)
        for result, expected in zip(module(x.numpy()), in_float64(network, [x]), strict=True):
            assert_close(result, expected, PRODUCT)


@pytest.mark.parametrize("target", TARGETS)
def test_generic_sums_do_not_drift(target, monkeypatch):
    two = [each for each in TEMPLATES[target] if each.name.endswith((".generic", ".elementwise"))]
    monkeypatch.setitem(TEMPLATES, target, two)
    network = Function(lambda x: (x.sum(0).relu(), x.mean(), x.T @ x, f.avg_pool1d(x.T, 40_000)))
    x = level(50_003, 16)
    module = fusetune.build(network, x, target=target)
    for result, expected in zip(module(x.numpy()), in_float64(network, [x]), strict=True):
        assert_close(result, expected, SUM)


def test_a_long_sum_of_squares_passes_its_trials_and_verification():
    network, x = Function(lambda x: (x @ x, x.square().sum())), torch.randn(1 << 21)
    module = fusetune.tune(network, x, trials=4, log="log.jsonl")
    assert {kernel.origin for kernel in module.kernels} == {"measured"}
    for result, expected in zip(module(x.numpy()), in_float64(network, [x]), strict=True):
        assert_close(result, expected, SUM)
