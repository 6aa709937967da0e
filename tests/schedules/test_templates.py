"""Seeded random schedules of every template, on ragged shapes, against torch in float64."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from cpu_kernels import run_on_cpu
from networks import Function, assert_close, build_and_check, channels_last, fused, in_float64
from torch import nn
from torch.nn import functional as f
from transformer_layers import gated, rotary_attention

import fusetune
from fusetune.backends.registry import backend_for
from fusetune.backends.targets import resolve_device
from fusetune.core.arrays import aligned
from fusetune.measure.cases import make_cases
from fusetune.schedules.registry import TEMPLATES, templates_for

HOST = resolve_device(None, 2)


def layer(module):
    return channels_last(lambda m, x: m(x), module)


def residual(conv):
    return channels_last(lambda conv, x, skip: f.relu(conv(x) + skip), conv)


CASES = {
    "linear": (lambda: Function(lambda m, x: f.relu(m(x)), nn.Linear(192, 77)), [(3, 11, 192)]),
    "gemv": (lambda: Function(lambda m, x: f.gelu(m(x)), nn.Linear(131, 205)), [(131,)]),
    "batched": (lambda: Function(lambda a, b: a @ b.mT), [(2, 3, 19, 21), (3, 37, 21)]),
    "gated": (lambda: gated(96, 77), [(19, 96)]),
    "matrix-vector": (lambda: Function(torch.matmul), [(2, 23, 9), (9,)]),
    "split-heads": (
        lambda: Function(
            lambda m, x: f.gelu(m(x)).view(13, 3, 24).transpose(0, 1), nn.Linear(10, 72)
        ),
        [(13, 10)],
    ),
    "turned": (
        lambda: Function(lambda m, x, y: m(x).T + y, nn.Linear(96, 37)),
        [(203, 96), (37, 203)],
    ),
    "turned-conv": (lambda: nn.Conv2d(6, 10, 1, groups=2).eval(), [(3, 6, 4, 12)]),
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
    "conv3x3-grouped": (
        lambda: residual(nn.Conv2d(27, 57, 3, groups=3, padding=1)),
        [(2, 7, 9, 27), (2, 7, 9, 57)],
    ),
    "conv-in-place": (
        lambda: layer(nn.Conv2d(36, 10, 3, 2, (1, 3), (1, 2), groups=2)),
        [(2, 40, 211, 36)],
    ),
    "stem": (lambda: nn.Conv2d(3, 8, 3, 2, 1).eval(), [(2, 3, 70, 301)]),
    "conv1d": (lambda: nn.Conv1d(5, 18, 4, 3, 2).eval(), [(2, 5, 41)]),
    "conv3d": (lambda: layer(nn.Conv3d(3, 7, 2, padding=1)), [(1, 4, 5, 3, 3)]),
    "conv3x3x3": (lambda: nn.Conv3d(32, 19, 3, (2, 1, 1), 2).eval(), [(2, 32, 4, 5, 19)]),
    "conv-wide-border": (lambda: nn.Conv2d(21, 18, (4, 2), 1, 3).eval(), [(3, 21, 3, 17)]),
    "conv-variable-weights": (lambda: Function(f.conv2d), [(1, 6, 8, 7), (19, 6, 3, 3)]),
    "depthwise": (lambda: layer(nn.Conv2d(43, 43, 3, 2, 2, 2, groups=43)), [(2, 9, 12, 43)]),
    "depthwise-wide": (
        lambda: channels_last(
            lambda m, x: f.silu(m(x)), nn.Conv2d(37, 37, (2, 9), 1, 5, groups=37)
        ),
        [(1, 3, 29, 37)],
    ),
    "transposed": (lambda: layer(nn.ConvTranspose2d(6, 32, 2, 2, groups=2)), [(1, 5, 7, 6)]),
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
    "log-softmax": (lambda: Function(lambda x: x.log_softmax(1)), [(3, 70, 19)]),
    "row-sum": (lambda: Function(lambda x: x.sum((0, 2)).relu()), [(3, 21, 35)]),
    "row-max": (lambda: Function(lambda x: x.amax(-1, keepdim=True)), [(21, 5)]),
    "variance": (lambda: Function(lambda x: x.var(0, correction=0)), [(83, 37)]),
    "masked-softmax": (
        lambda: Function(lambda x, m: (x.transpose(0, 1) * 0.3 + m).softmax(-1)),
        [(19, 3, 45), (19, 45)],
    ),
    "attention": (
        lambda: Function(lambda q, k, v, m: (q @ k.mT / 3 + m).softmax(-1) @ v),
        [(2, 3, 37, 11), (2, 1, 75, 11), (2, 3, 75, 21), (2, 1, 37, 75)],
    ),
    "causal-attention": (
        lambda: Function(partial(f.scaled_dot_product_attention, is_causal=True, enable_gqa=True)),
        [(1, 4, 131, 16), (1, 2, 131, 16), (1, 2, 131, 8)],
    ),
    "grouped-matmuls": (
        lambda: Function(
            lambda a, b, x, y: torch.cat([a(x).relu(), b(y)], 1), nn.Linear(19, 45), nn.Linear(7, 6)
        ),
        [(70, 19), (70, 7)],
    ),
    "grouped-rows": (
        lambda: Function(lambda n, x, y: torch.cat([n(x), y.softmax(0)], 1), nn.LayerNorm(37)),
        [(5, 37), (5, 18)],
    ),
    "group-norm": (
        lambda: channels_last(lambda n, x: f.silu(n(x)), nn.GroupNorm(5, 35)),
        [(2, 13, 29, 35)],
    ),
    "instance-norm": (lambda: channels_last(f.instance_norm), [(1, 300, 19)]),
    "channel-softmax": (lambda: Function(lambda x: x.softmax(1)), [(2, 21, 9, 17)]),
    "turned-softmax": (lambda: Function(lambda x: x.movedim(-1, 1).log_softmax(1)), [(1, 150, 7)]),
    "softmax-of-pixels": (lambda: channels_last(lambda x: x.softmax(1) * 3), [(1, 37, 59, 21)]),
    "norm-of-planes": (
        lambda: Function(lambda n, x: n(x.mT).mT, nn.LayerNorm(5)),
        [(5, 2100)],
    ),
    "window-attention": (
        lambda: Function(lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ v),
        [(3, 49, 8), (3, 49, 8), (3, 49, 8), (49, 49)],
    ),
    "argmax": (lambda: Function(lambda x: x.argmax(1)), [(2, 21, 9, 17)]),
    "concat": (lambda: Function(lambda a, b: torch.cat([a, b.T, a], 1)), [(70, 13), (6, 70)]),
    "padding": (lambda: Function(lambda x: f.pad(x.T, (1, 2, 3, 0)).relu()), [(70, 13)]),
}


@cache
def prepared(case):
    """Return a case's inputs, its fused graph, and the right result."""
    torch.manual_seed(0)
    make, shapes = CASES[case]
    network, inputs = make(), [torch.randn(shape) for shape in shapes]
    return inputs, fused(network, *inputs), *in_float64(network, inputs)


@pytest.mark.parametrize("case", CASES)
def test_random_schedules_match_float64(case, request):
    inputs, graph, expected = prepared(case)
    (call,) = graph.calls
    values = {i: aligned(x.numpy()) for i, x in enumerate(inputs)} | dict(graph.constants)
    buffers, rng = [values[number] for number in call.inputs], np.random.default_rng(0)
    # Any processor can run the tiles of another: LLVM splits or pads the vectors.
    for isa in ("avx512", "avx2", "neon"):
        body = graph.functions[call.workload].body
        for template in templates_for(call.workload, replace(HOST, isa=isa), body):
            space = list(template.space)
            for pick in rng.permutation(len(space))[: request.config.getoption("schedules")]:
                output = run_on_cpu(template, space[pick], call, buffers, HOST)
                assert_close(output.reshape(expected.shape), expected, 5e-5)


@pytest.mark.parametrize(("isa", "features"), [("avx512", 32), ("avx2", 24), ("neon", 6)])
def test_random_schedules_turn_pairs_as_the_unfused_operators_do(isa, features, request):
    inputs = torch.randn(2, 9, 96), *torch.randn(2, 9, features)
    graph, rng = fused(rotary_attention(96, features), *inputs), np.random.default_rng(0)
    call = graph.calls[0]
    trial = make_cases(graph.functions[call.workload])[0]
    (template,) = templates_for(call.workload, replace(HOST, isa=isa), None)
    for knobs in rng.permutation(list(template.space))[: request.config.getoption("schedules")]:
        output = run_on_cpu(template, knobs, call, trial.inputs, HOST)
        assert_close(output, trial.expected[0].ravel(), 5e-5)


@pytest.mark.parametrize("case", ["conv-in-place", "stem"])
def test_a_large_image_is_not_copied_to_pad_it(case):
    make, shapes = CASES[case]
    (call,) = fused(make(), *map(torch.randn, shapes)).calls
    (template,) = templates_for(call.workload, replace(HOST, isa="avx2"), None)
    assert np.mean([len(template.launches(knobs)) == 1 for knobs in template.space]) > 0.5


def test_the_cases_reach_every_template_of_floats():
    reached = set()
    for _, graph, _ in map(prepared, CASES):
        (call,) = graph.calls
        reached |= {each for each in TEMPLATES["cpu"] if each.applies(call.workload, HOST)}
    elsewhere = ("cpu.integer", "cpu.packed", "cpu.prompt", "cpu.token", "cpu.program", "cpu.order")
    elsewhere += ("cpu.recurrence", "cpu.bf16", "cpu.short")
    assert reached == {each for each in TEMPLATES["cpu"] if not each.name.startswith(elsewhere)}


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
    (template,) = (
        each for each in templates_for(call.workload, device, None) if each.name == "cpu.matmul"
    )
    knobs = min(template.space, key=lambda each: template.estimate(each).seconds)
    assembly = backend_for(device).compile_function(template.emit(knobs)).inspect_source("s")
    products = [line for line in assembly.splitlines() if instruction in line]
    assert fewest_sums <= knobs["rows"] * knobs["vectors"] <= most_sums
    assert len(products) >= fewest_sums
    assert all(register in line for line in products)


def test_two_templates_are_enough_for_any_model(monkeypatch):
    def forward(conv, norm, x):
        tokens = norm(f.max_pool2d(conv(x), 2).flatten(2))
        return f.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)

    two = ("cpu.elementwise", "cpu.generic")
    monkeypatch.setitem(TEMPLATES, "cpu", [each for each in TEMPLATES["cpu"] if each.name in two])
    module = build_and_check(Function(forward, nn.Conv2d(3, 5, 3), nn.LayerNorm(9)), (2, 3, 8, 8))
    assert {kernel.template for kernel in module.kernels} <= set(two)


@pytest.mark.parametrize("axis", [0, 2])
def test_the_first_extreme_or_nan_is_found_at_any_size(axis):
    network = Function(lambda x: (x.argmax(axis), x.argmin(axis, keepdim=True)))
    module = fusetune.build(network, input="inputs_0=7,n,21", dim="n=1..90")
    assert {kernel.template for kernel in module.kernels} == {"cpu.program"}
    values = torch.tensor([*range(-9, 9), torch.nan, torch.inf, -torch.inf])
    for size in (1, 43):
        x = values[torch.randint(len(values), (7, size, 21))]
        x[0, 0], x[:, 0, 0] = -torch.inf, -torch.inf
        assert all(map(torch.equal, module(x), network(x)))


def test_a_group_norm_far_from_zero_keeps_its_digits_at_any_size():
    network = channels_last(lambda n, x: n(x), nn.GroupNorm(10, 30))
    module = fusetune.build(network, input="inputs_0=n,h,5,30", dim=["n=1..3", "h=1..900"])
    (switch,) = module.variants[0].formulas.switches
    assert switch.kernels[-1].template == "cpu.group_norm"
    for shape in (1, 1, 5, 30), (3, 899, 5, 30):
        x = torch.randn(shape) + 300
        assert_close(module(x.numpy()), in_float64(network, [x])[0], 3e-4)
