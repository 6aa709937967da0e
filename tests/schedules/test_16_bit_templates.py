"""A CPU's products in bfloat16 and in int16, against torch in float64.

Where the processor lacks bfloat16, plain code stands in for its instructions.
"""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from cpu_kernels import run_on_cpu
from networks import Function, assert_close, channels_last, fused, in_float64
from random_workloads import attention, convolution, matmul, size
from torch import nn

from fusetune.backends.registry import backend_for
from fusetune.backends.targets import resolve_device
from fusetune.core.arrays import as_stored, from_stored, numpy_dtype
from fusetune.schedules.cpu import bfloat16
from fusetune.schedules.registry import rounding_on, templates_for
from fusetune.schedules.words import bits_as, like
from fusetune.system import host
from fusetune.tir.statements import keep
from fusetune.tir.vectors import bfloat16_bits

HOST = resolve_device(None, 2)
WITH_BFLOAT16 = replace(host.any_processor("avx512", 2), has_bfloat16=True)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(3 * metafunc.config.getoption("shapes")))


def plain_pairs(sums, left, right):
    left, right = (keep(bits_as(each, "int32")) for each in (left, right))
    for half in (lambda x: x << like(16, x)), (lambda x: x & like(-1 << 16, x)):
        sums = sums + bits_as(half(left), "float32") * bits_as(half(right), "float32")
    return sums


@pytest.fixture
def runner(seed, monkeypatch):
    """Return the device that runs the kernels."""
    if HOST.has_bfloat16 and seed != 1:
        return HOST
    monkeypatch.setattr(bfloat16, "add_pairs", plain_pairs)
    monkeypatch.setattr(bfloat16, "rounded_vector", lambda x: bfloat16_bits(keep(x)))
    return replace(HOST, has_bfloat16=False)


class Kernel:
    def __init__(self, network, inputs, precision):
        graph = fused(network, *inputs, precision=precision, rounding=rounding_on(HOST))
        (self.call,), values = graph.calls, dict(enumerate(x.numpy() for x in inputs))
        self.buffers = [(values | dict(graph.constants))[each] for each in self.call.inputs]
        self.workload = self.call.workload

    def template(self, name, device=WITH_BFLOAT16):
        (own,) = (each for each in templates_for(self.workload, device, None) if name in each.name)
        return own

    def results(self, template, rng, runner, count=2):
        space = list(template.space)
        for knobs in rng.sample(space, min(count, len(space))):
            print(template.name, knobs, self.workload.key)
            output = run_on_cpu(template, knobs, self.call, self.buffers, runner)
            yield from_stored(output, self.workload.output.dtype).astype(float)

    def store_narrow(self, side):
        first, *others = getattr(self.workload, side)
        self.workload = replace(
            self.workload, **{side: (replace(first, dtype="bfloat16"), *others)}
        )
        if side == "operands":
            self.buffers[0] = as_stored(self.buffers[0].astype(numpy_dtype("bfloat16")))


def relative_error(output, expected):
    return np.linalg.norm(output.reshape(expected.shape) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_bfloat16_rounds_as_torch_does(kind, seed, runner):
    rng = Random(seed)
    while True:
        if kind == "conv":
            network, shapes = convolution(rng, rng.choice([1, 1, 3]), size(rng, 40), size(rng) + 1)
        else:
            network, shapes = matmul(rng, size(rng))
        inputs = [torch.randn(shape) for shape in shapes]
        kernel = Kernel(network, inputs, "bf16")
        if (right := kernel.workload.operands[1]).constant or right.shape[-2] % 2 == 0:
            break
    for each in network.parameters():
        each.data = each.data.bfloat16().float() if each.ndim > 1 else each.data
    count = 1 if right.constant else 2
    rounded = [each.bfloat16().float() for each in inputs[:count]]
    (expected,) = in_float64(network, [*rounded, *inputs[count:]])
    sides = [side for side in ("operands", "outputs") if right.constant and rng.random() < 0.5]
    for side in sides:
        kernel.store_narrow(side)
    for output in kernel.results(kernel.template("bf16"), rng, runner):
        tolerance = 2**-8 if "outputs" in sides else 5e-5
        assert_close(output.reshape(expected.shape), expected, tolerance)


def attention_of_an_even_depth(rng, seed, precision):
    while True:
        network, shapes = attention(rng, seed)
        kernel = Kernel(network, inputs := [*map(torch.randn, shapes)], precision)
        if kernel.workload.operands[1].shape[1] % 2 == 0:
            return network, inputs, kernel


def test_attention_in_bfloat16(seed, runner):
    network, inputs, kernel = attention_of_an_even_depth(rng := Random(seed), seed, "bf16")
    (expected,) = in_float64(network, [*(x.bfloat16().float() for x in inputs[:3]), *inputs[3:]])
    for output in kernel.results(kernel.template("bf16"), rng, runner):
        assert relative_error(output, expected) < 2**-8


def instruction_set(rng):
    """LLVM computes NEON's plain products on any processor."""
    name = rng.choice([*host.instruction_sets(), "neon"])
    device = resolve_device(f"cpu:{name}", 2)
    return device, HOST if name == "neon" else device


def with_uneven_channels(layer, x):
    """Some are 100,000 times as loud as others, which the weights undo."""
    factors = 10 ** torch.empty(layer.weight.shape[1]).uniform_(-2.5, 2.5)
    layer.weight.data /= factors.view(-1, *[1] * (layer.weight.ndim - 2))
    return x * factors


@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_int16_keeps_four_digits(kind, seed):
    rng = Random(seed)
    channels = 14 + 2 * size(rng, 60)
    if kind == "conv":
        network, shapes = convolution(rng, 1, channels, size(rng, 70) + 1)
        inputs = [torch.randn(shape) for shape in shapes]
    else:
        network = nn.Linear(channels * rng.choice([1, 6]), size(rng)).eval()
        rows = torch.randn(2, size(rng, 40), network.in_features)
        inputs = [with_uneven_channels(network, rows)]
    kernel, (expected,) = Kernel(network, inputs, "int16"), in_float64(network, inputs)
    device, runner = instruction_set(rng)
    for output in kernel.results(kernel.template(f"short_{kind}", device), rng, runner):
        assert relative_error(output, expected) < 4e-4


def test_attention_in_int16(seed):
    network, inputs, kernel = attention_of_an_even_depth(rng := Random(seed), seed, "int16")
    (expected,), (device, runner) = in_float64(network, inputs), instruction_set(rng)
    for output in kernel.results(kernel.template("short", device), rng, runner):
        assert relative_error(output, expected) < 4e-4


@pytest.mark.parametrize("kind", ["flat", "peaked", "sink", "uneven", "masked", "nan", "infinity"])
def test_attention_in_int16_at_its_extremes(kind):
    """Equal weights on equal values come nearest to overflowing."""
    (q, k, v), mask = torch.randn(3, 1, 1, 131, 32), torch.zeros(1, 131)
    if kind == "flat":
        q, v = q * 1e-6, v.sign()[:, :, :1] + v * 1e-6
    elif kind == "peaked":
        q, k = 3 * k, 3 * k
    elif kind == "sink":
        mask[0, 0], v[:, :, 0] = 12, v[:, :, 0] * 1e-5
    elif kind == "uneven":
        q, k, v = q * 1e9, k * 1e-9, v * 10 ** torch.empty(131, 1).uniform_(-12, -4)
    elif kind == "masked":
        mask[0, 40:], k[:, :, 40:], v[:, :, 40:] = -torch.inf, 1e12, 1e12
    else:
        v[0, 0, 70, 3] = float(kind)
    network, inputs = Function(torch.nn.functional.scaled_dot_product_attention), [q, k, v, mask]
    kernel, (expected,) = Kernel(network, inputs, "int16"), in_float64(network, inputs)
    template = kernel.template("short", HOST)
    for keys in (24, 128):
        knobs = next(each for each in template.space if each["keys"] == keys)
        output = run_on_cpu(template, knobs, kernel.call, kernel.buffers, HOST)
        if np.isfinite(expected).all():
            assert relative_error(output, expected) < 4e-4
        else:
            assert not np.isfinite(output.reshape(expected.shape)[..., 3]).any()


@pytest.mark.parametrize("depth", [16, 16_384])
def test_no_sum_of_int16_overflows(depth):
    """A row that equals a column comes nearest to the bound. Each has one loud term, or none."""
    layer = nn.Linear(depth, 3, bias=False).eval()
    layer.weight.data = torch.ones(3, depth) * torch.tensor([[1], [-1], [1e-3]])
    layer.weight.data[2, 0] = 1e-1
    x = torch.cat([layer.weight.data, torch.eye(1, depth) * 1e15, torch.zeros(1, depth)])
    kernel, (expected,) = Kernel(layer, [x], "int16"), in_float64(layer, [x])
    for output in kernel.results(kernel.template("short", HOST), Random(0), HOST):
        np.testing.assert_allclose(output.reshape(expected.shape), expected, 1e-2)


def test_winograd_in_int16(seed):
    rng = Random(seed)
    conv = nn.Conv2d(6 + 2 * size(rng, 60), 7 + size(rng, 70), 3, padding=rng.choice([0, 1, 1, 2]))
    network = channels_last(lambda m, x: m(x).relu(), conv)
    shape = rng.randint(1, 2), rng.randint(3, 24), rng.randint(3, 24), conv.in_channels
    x = with_uneven_channels(conv, torch.randn(shape))
    kernel, (expected,) = Kernel(network, [x], "int16"), in_float64(network, [x])
    device, runner = instruction_set(rng)
    for output in kernel.results(kernel.template("short_winograd", device), rng, runner):
        assert relative_error(output, expected) < 2e-3


@pytest.mark.parametrize(
    ("name", "precision", "isa", "instruction"),
    [
        ("bf16", "bf16", "avx512", "vdpbf16ps"),
        ("short", "int16", "avx512-vnni", "vpdpwssd"),
        ("short", "int16", "avx2", "vpmaddwd"),
    ],
)
def test_the_instruction_is_inlined(name, precision, isa, instruction):
    device = replace(host.any_processor(isa, 1), has_bfloat16=name == "bf16")
    kernel = Kernel(nn.Linear(64, 64).eval(), [torch.randn(16, 64)], precision)
    template = kernel.template(name, device)
    function = template.emit(next(iter(template.space)))
    assembly = backend_for(device).compile_function(function).inspect_source("s")
    assert instruction in assembly and "add_pairs" not in assembly
