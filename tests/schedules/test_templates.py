"""Seeded random schedules of every template, on ragged shapes, against torch in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import tvm_ffi
from networks import Function, assert_close, fused, in_float64
from torch import nn
from torch.nn import functional as f

from fusetune.codegen.lower import compile_function, signature
from fusetune.codegen.target import resolve_device
from fusetune.core.arrays import aligned, aligned_empty
from fusetune.runtime.threads import use_threads
from fusetune.schedules.registry import TEMPLATES, templates_for

HOST = resolve_device(None, 2)


def channels_last(function, *layers):
    """Feed and read a network channels last, as the layers around it would."""

    def wrapped(*args):
        weights, images = args[: len(layers)], args[len(layers) :]
        return function(*weights, *(x.movedim(-1, 1) for x in images)).movedim(1, -1)

    return Function(wrapped, *layers)


def layer(module):
    return channels_last(lambda m, x: m(x), module)


def residual(conv):
    return channels_last(lambda conv, x, skip: f.relu(conv(x) + skip), conv)


CASES = {
    "linear": (lambda: Function(lambda m, x: f.relu(m(x)), nn.Linear(192, 77)), [(3, 11, 192)]),
    "gemv": (lambda: Function(lambda m, x: f.gelu(m(x)), nn.Linear(131, 205)), [(131,)]),
    "batched": (lambda: Function(lambda a, b: a @ b.mT), [(2, 3, 19, 21), (3, 37, 21)]),
    "matrix-vector": (lambda: Function(torch.matmul), [(2, 23, 9), (9,)]),
    "split-heads": (
        lambda: Function(lambda m, x: m(x).view(13, 3, 24).transpose(0, 1), nn.Linear(10, 72)),
        [(13, 10)],
    ),
    "conv3x3": (
        lambda: residual(nn.Conv2d(19, 37, 3, padding=1)),
        [(2, 9, 13, 19), (2, 9, 13, 37)],
    ),
    "conv3x3-nchw": (lambda: nn.Conv2d(9, 70, 3, padding=(2, 0)).eval(), [(1, 9, 11, 8)]),
    "conv-strided": (
        lambda: layer(nn.Conv2d(50, 21, (3, 2), 2, (1, 2), (2, 1))),
        [(1, 13, 10, 50)],
    ),
    "conv-grouped": (lambda: layer(nn.Conv2d(12, 54, 3, groups=3, padding=1)), [(1, 7, 9, 12)]),
    "conv1d": (lambda: nn.Conv1d(5, 18, 4, 3, 2).eval(), [(2, 5, 41)]),
    "conv3d": (lambda: layer(nn.Conv3d(3, 7, 2, padding=1)), [(1, 4, 5, 3, 3)]),
    "conv-variable-weights": (lambda: Function(f.conv2d), [(1, 6, 8, 7), (19, 6, 3, 3)]),
    "depthwise": (lambda: layer(nn.Conv2d(43, 43, 3, 2, 2, 2, groups=43)), [(2, 9, 12, 43)]),
    "max-pool": (lambda: layer(nn.MaxPool2d(3, 2, 1, ceil_mode=True)), [(1, 10, 13, 37)]),
    "average-pool": (lambda: layer(nn.AvgPool2d(3, 2, 1, ceil_mode=True)), [(1, 10, 13, 21)]),
    "average-inside": (lambda: nn.AvgPool2d(3, 1, 1, False, False).eval(), [(2, 5, 6, 7)]),
    "global-pool": (lambda: channels_last(lambda x: x.mean((2, 3))), [(2, 5, 7, 83)]),
    "elementwise": (
        lambda: Function(lambda a, b, c: torch.maximum(a.mT * b, c).sigmoid()),
        [(3, 301, 5), (5, 1), (301,)],
    ),
    "copy": (lambda: Function(lambda x: x[:, 1::2].permute(2, 0, 1)), [(7, 11, 19)]),
    "softmax": (lambda: Function(lambda x, y: x.mT.softmax(-1) * y), [(5, 37, 16), (37,)]),
    "layer-norm": (lambda: nn.LayerNorm(50).eval(), [(48, 50)]),
    "concat": (lambda: Function(lambda a, b: torch.cat([a, b.T, a], 1)), [(70, 13), (6, 70)]),
}


def run(template, knobs, buffers, device):
    function = template.emit(knobs).function
    arguments = []
    for position, (shape, dtype) in enumerate(signature(function)):
        arguments.append(aligned_empty(shape, dtype))
        if position >= len(buffers):
            arguments[-1][...] = np.nan
        elif template.workload.inputs[position].constant:
            arguments[-1][...] = template.pack(knobs, position, buffers[position]).reshape(shape)
        else:
            arguments[-1][...] = buffers[position].reshape(shape)
    use_threads(2)
    compile_function(function, device)["kernel"](*map(tvm_ffi.from_dlpack, arguments))
    return arguments[len(buffers)]


@pytest.mark.parametrize("case", CASES)
def test_random_schedules_match_float64(case, request):
    make, shapes = CASES[case]
    network, inputs = make(), [torch.randn(shape) for shape in shapes]
    graph, (expected,) = fused(network, *inputs), in_float64(network, inputs)
    (call,) = graph.calls
    values = {i: aligned(x.numpy()) for i, x in enumerate(inputs)} | dict(graph.constants)
    buffers, rng = [values[number] for number in call.inputs], np.random.default_rng(0)
    # Any processor can run the tiles of another: LLVM splits or pads the vectors.
    for isa in ("avx512", "avx2", "neon"):
        body = graph.functions[call.workload].body
        for template in templates_for(call.workload, replace(HOST, isa=isa), body):
            space = list(template.space)
            for pick in rng.permutation(len(space))[: request.config.getoption("schedules")]:
                output = run(template, space[pick], buffers, HOST)
                assert_close(output.reshape(expected.shape), expected, 5e-5)


def test_the_cases_reach_every_template():
    reached = set()
    for name in ("linear", "conv3x3", "depthwise", "max-pool", "copy", "softmax"):
        make, shapes = CASES[name]
        (call,) = fused(make(), *map(torch.randn, shapes)).calls
        reached |= {each for each in TEMPLATES["cpu"] if each.accepts(call.workload)}
    assert reached == set(TEMPLATES["cpu"])


@pytest.mark.parametrize(
    ("isa", "instruction", "register", "fewest_sums", "most_sums"),
    [
        ("avx512", "vfmadd", "zmm", 17, 30),
        ("avx2", "vfmadd", "ymm", 8, 14),
        ("neon", "fmla", ".4s", 17, 30),
    ],
)
def test_each_instruction_set_gets_its_own_tile(isa, instruction, register, fewest_sums, most_sums):
    (call,) = fused(nn.Linear(256, 384).eval(), torch.randn(120, 256)).calls
    device = replace(HOST, isa=isa)
    (template,) = templates_for(call.workload, device, None)
    knobs = min(template.space, key=lambda each: template.estimate(each).seconds)
    assembly = compile_function(template.emit(knobs).function, device).inspect_source("s")
    products = [line for line in assembly.splitlines() if instruction in line]
    assert fewest_sums <= knobs["rows"] * knobs["vectors"] <= most_sums
    assert len(products) >= fewest_sums
    assert all(register in line for line in products)
