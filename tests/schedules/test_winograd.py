"""Winograd's convolution changes only the outputs whose window holds an extreme pixel."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import tvm_ffi
from networks import channels_last, fused, in_float64
from torch import nn
from torch.nn import functional as f

import fusetune
from fusetune.backends.registry import backend_for
from fusetune.backends.targets import resolve_device
from fusetune.core.arrays import aligned
from fusetune.runtime.threads import use_threads
from fusetune.schedules.cpu.templates.short_winograd import ShortWinograd
from fusetune.schedules.cpu.templates.winograd import Winograd
from fusetune.schedules.registry import TEMPLATES

HOST = resolve_device(None, 2)
EXTREMES = torch.nan, torch.inf, -torch.inf, -9999, 1e6, -3e30


def spoiled_images(shape, rng):
    """Give images with their channels last: with a bad pixel, a bad region, or a black one too."""
    for value in EXTREMES:
        for size, channels in (1, 1), (1, shape[-1]), (7, shape[-1]):
            x, (top, left) = torch.randn(shape), (rng.randrange(n) for n in shape[1:3])
            if rng.random() < 0.5:
                x[:, rng.randrange(shape[1]) :, : rng.randrange(shape[2])] = 0
            x[-1, top : top + size, left : left + size, -channels:] = value
            yield x


def check(conv, compute, x, share=1e-4):
    """Each output may be off by a share of what its own window could sum to."""
    (expected,) = in_float64(channels_last(lambda m, x: m(x), conv), [x])
    actual, magnitudes = compute(x).reshape(expected.shape), x.double().abs().movedim(-1, 1)
    weights, bias = conv.weight.detach().double().abs(), conv.bias.detach().double().abs()
    # A window is judged whole, so all of a layer's groups count.
    scale = f.avg_pool2d(f.pad(magnitudes, pads(conv)), 3, 1).mean(1)
    limit = share * (scale[..., None] * weights.sum((1, 2, 3)) + bias).numpy()
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    limit = np.where(np.isfinite(limit), limit, 1e-3)
    assert (np.abs(actual[finite] - expected[finite]) <= limit[finite]).all()


def pads(conv):
    return [each for each in conv.padding[::-1] for _ in range(2)]


def run(kernel, weights, shape, x):
    output = aligned(np.full(shape, 77, np.float32))
    use_threads(2)
    kernel(*map(tvm_ffi.from_dlpack, (aligned(x.numpy().ravel()), *weights, output)))
    return output


@pytest.mark.parametrize(
    ("m", "isa", "groups", "padding"),
    [
        (2, "avx2", 1, 1),
        (3, "neon", 2, (0, 2)),
        (4, "avx512", 1, 4),
        (5, "avx512", 3, 1),
        (6, "avx2", 1, 1),
    ],
)
def test_an_extreme_pixel_reaches_only_its_own_windows(m, isa, groups, padding):
    conv, rng = nn.Conv2d(19 * groups, 21 * groups, 3, 1, padding, 1, groups), random.Random(m)
    shape = 2, 15, 20, conv.in_channels
    graph = fused(channels_last(lambda m, x: m(x), conv), torch.randn(shape))
    (call,) = graph.calls
    template = Winograd(call.workload, replace(HOST, isa=isa))
    knobs = rng.choice([each for each in template.space if each["m"] == m])
    kernel = backend_for(HOST).compile_function(template.emit(knobs))["kernel"]
    constants = enumerate((graph.constants[each] for each in call.inputs[1:]), 1)
    weights = [aligned(template.pack(knobs, *each).ravel()) for each in constants]
    for x in spoiled_images(shape, rng):
        check(conv, partial(run, kernel, weights, call.workload.output.size), x)


@pytest.mark.parametrize("m", [2, 3, 4, 5])
def test_so_does_one_in_int16(m):
    conv, rng, shape = nn.Conv2d(20, 21, 3, padding=1), random.Random(m), (2, 15, 20, 20)
    # A weight that rounds to zero would turn an infinity into NaN.
    conv.weight.data += conv.weight.data.sign() * 0.01
    graph = fused(channels_last(lambda m, x: m(x), conv), torch.randn(shape), precision="int16")
    (call,) = graph.calls
    template = ShortWinograd(call.workload, HOST)
    knobs = rng.choice([each for each in template.space if each["m"] == m])
    kernel = backend_for(HOST).compile_function(template.emit(knobs))["kernel"]
    constants = enumerate((graph.constants[each] for each in call.inputs[1:]), 1)
    weights = [aligned(template.pack(knobs, *each).ravel()) for each in constants]
    for x in spoiled_images(shape, rng):
        check(conv, partial(run, kernel, weights, call.workload.output.size), x, 1e-2)


def test_so_does_one_in_an_image_of_any_size(monkeypatch):
    monkeypatch.setitem(TEMPLATES, "cpu", [t for t in TEMPLATES["cpu"] if t.name != "cpu.conv"])
    conv, rng = nn.Conv2d(16, 16, 3, padding=1), random.Random(0)
    network = channels_last(lambda m, x: m(x), conv)
    module = fusetune.build(network, input="inputs_0=1,h,13,16", dim="h=2..40")
    assert {kernel.template for kernel in module.kernels} == {"cpu.winograd"}
    for height in 2, 23:
        for x in spoiled_images((1, height, 13, 16), rng):
            check(conv, lambda x: module(x.numpy()), x)


@pytest.mark.parametrize("value", [torch.inf, 1e9])
def test_so_does_one_in_a_volume(value, monkeypatch):
    monkeypatch.setitem(TEMPLATES, "cpu", [t for t in TEMPLATES["cpu"] if t.name != "cpu.conv"])
    conv, x = nn.Conv3d(32, 16, 3, padding=(2, 1, 1)).eval(), torch.randn(1, 32, 4, 13, 17)
    module = fusetune.build(conv, x)
    x[0, 20, 2, 5, 7] = value
    (expected,) = in_float64(conv, [x])
    np.testing.assert_allclose(module(x.numpy()), expected, 1e-3, 1e-3)
