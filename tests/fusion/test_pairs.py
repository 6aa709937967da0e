"""Gates and rotary positions as epilogues that take a linear layer's columns in pairs."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from networks import (
    TARGETS,
    Function,
    assert_close,
    build_and_check,
    fused,
    in_float64,
    onnx_model,
    randn,
)
from onnx.helper import make_node
from torch import nn
from torch.nn import functional as f
from transformer_layers import (
    as_complex,
    attend,
    by_halves,
    by_neighbours,
    each_half,
    gated,
    heads,
    projections,
    rotary_attention,
)

import fusetune
from fusetune.core.families import Unknown
from fusetune.core.workload import Workload
from fusetune.formats.manifest import open_checked

X, TABLE = (2, 7, 19), (7, 10)


def cases(names, *quick):
    """The default run has only the `quick` ones."""
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in names]


def checked(network, *shapes, **options):
    """Compare the module with float64, and return the fused graph."""
    build_and_check(network, *shapes, **options)
    return fused(network, *map(torch.randn, shapes))


def pairs(graph):
    return [call.workload.pairs for call in graph.calls]


def reasons(graph, fusion):
    return " | ".join(each.reason for each in graph.refusals if each.fusion == fusion)


def chunked(join, *layers):
    return Function(lambda layer, *rest: join(*layer(rest[-1]).chunk(2, -1), *rest[:-1]), *layers)


def wide():
    return nn.Linear(19, 46)


def clamped(layer, x):
    y = layer(x)
    gate, up = y[..., ::2].clamp(max=0.5), y[..., 1::2].clamp(-0.5, 0.5)
    return (up + 1) * gate * (1.702 * gate).sigmoid()


# name: (the network, its inputs' shapes)
GATES = {
    "swiglu": (lambda: gated(19, 23), [X]),
    "geglu-of-one-row": (lambda: gated(19, 23, f.gelu, bias=False), [(19,)]),
    "chunked": (lambda: chunked(lambda a, b: a * f.gelu(b, approximate="tanh"), wide()), [X]),
    "glu": (lambda: Function(lambda layer, x: f.glu(layer(x).tanh()), wide()), [X]),
    "side-by-side-already": (lambda: Function(clamped, wide()), [X]),
    "then-a-transposed-residual": (
        lambda: Function(lambda m, x, y: m(x).mT + y, gated(19, 23)),
        [(37, 19), (23, 37)],
    ),
    "computed-weights": (
        lambda: Function(lambda a, b, s: (y := a @ b * s)[..., ::2] * s - y[..., 1::2]),
        [X, (2, 19, 46), (7, 1)],
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", cases(GATES, "chunked"))
def test_a_gate_is_its_layers_epilogue(case, target):
    make, shapes = GATES[case]
    assert pairs(checked(make(), *shapes, target=target)) == [23]


@pytest.mark.slow
def test_an_onnx_gate_is_too():
    nodes = [make_node("MatMul", ["x", name], [name.upper()]) for name in "gu"]
    nodes += [make_node("Sigmoid", ["G"], ["s"]), make_node("Mul", ["G", "s"], ["a"])]
    nodes += [make_node("Mul", ["a", "U"], ["y"])]
    weights, x = {"g": randn(19, 23, seed=1), "u": randn(19, 23, seed=2)}, randn(5, 19)
    module = fusetune.build(onnx_model(nodes, {"x": [5, 19]}, ["y"], weights))
    gate, up = (x.astype(np.float64) @ each for each in weights.values())
    assert len(module.kernels) == 1
    assert_close(module(x), gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize(
    "join",
    [lambda a, b: (f.silu(a) * b, b), lambda a, b: ((s := f.silu(a)) * b, s.sum(-1))],
    ids=["an-output", "read-elsewhere"],
)
def test_a_half_that_is_needed_elsewhere_is_stored(join):
    graph = checked(chunked(join, wide()), X)
    assert not any(pairs(graph)) and "needed elsewhere" in reasons(graph, "gates")


def test_every_other_row_is_no_pair_of_columns():
    network = Function(lambda a, b: (y := a @ b)[::2] * y[1::2])
    assert pairs(checked(network, (6, 5), (5,))) == [0, 0]


@pytest.mark.slow
def test_gates_of_equal_towers_are_batched_and_others_grouped():
    def towers(a, b, x):
        return torch.cat([a(x[:, :19]), b(x[:, 19:])], 1)

    assert pairs(checked(Function(towers, gated(19, 23), gated(19, 23)), (5, 38))) == [23]
    (call,) = checked(Function(towers, gated(19, 23), gated(11, 9)), (5, 30)).calls
    assert [part.pairs for part in call.workload.parts] == [23, 9]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "turn", cases([by_halves, by_neighbours, each_half, as_complex], each_half)
)
def test_rotary_positions_are_the_projections_epilogue(turn, target):
    graph = checked(rotary_attention(19, 10, turn), X, TABLE, TABLE, target=target)
    assert pairs(graph) == [40, 0]
    query, key, value = (each.view for each in graph.calls[1].workload.operands)
    assert query.axes[2] == key.axes[1] == value.axes[2] == ((10, 1),)
    assert key.axes[0][-1] == value.axes[0][-1] == (2, 0)


def spelled_out(q, k, v):
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    return (q * 0.3 @ k.mT).softmax(-1) @ v


def in_one_layer(layer, x, cos, sin):
    """Each head has its query, key and value side by side, as in GPT-NeoX."""
    q, k, v = heads(layer(x), 30).chunk(3, -1)
    return attend(by_halves(q, cos, sin), by_halves(k, cos, sin), v)


def late_angles(q, k, v, x, places):
    q, k, v = (layer(x).unflatten(-1, (-1, 10)) for layer in (q, k, v))
    angles = (places[..., None, None] * torch.arange(5)).repeat_interleave(2, -1)
    cos, sin = angles.cos(), angles.sin()
    q, k = (by_neighbours(each, cos, sin) for each in (q, k))
    return attend(*(each.transpose(1, 2) for each in (q, k, v)))


def across(q, k, v, x, y, cos, sin):
    q, k, v = heads(q(x), 10), heads(k(y), 10), heads(v(y), 10)
    return attend(by_halves(q, cos, sin), by_halves(k, cos[:5], sin[:5]), v)


# name: (the network, its inputs' shapes, the pairs of its linear layers)
ROTATIONS = {
    "constant": (lambda: rotary_attention(19, 10, tables=list(torch.randn(2, 7, 10))), [X], [40]),
    "first-token": (
        lambda: rotary_attention(19, 10, tables=[torch.ones(1, 10), torch.zeros(1, 10)]),
        [(1, 1, 19)],
        [40],
    ),
    "spelled-out": (lambda: rotary_attention(19, 10, then=spelled_out), [X, TABLE, TABLE], [40]),
    "one-layer": (lambda: Function(in_one_layer, nn.Linear(19, 90)), [X, TABLE, TABLE], [45]),
    "late-angles": (lambda: Function(late_angles, *projections(19, 10)), [X, (2, 7)], [40]),
    "two-inputs": (
        lambda: Function(across, *projections(19, 10)),
        [X, (2, 5, 19), TABLE, TABLE],
        [20, 20],
    ),
}


@pytest.mark.parametrize("case", cases(ROTATIONS, "late-angles"))
def test_rotary_positions_fuse_wherever_the_heads_and_angles_come_from(case):
    make, shapes, expected = ROTATIONS[case]
    workloads = (call.workload for call in checked(make(), *shapes).calls)
    products = [w for each in workloads for w in each.parts or [each] if w.family.has_weights]
    assert [each.pairs for each in products] == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.filterwarnings("ignore:.*not finite on every input")
def test_values_pass_by_an_infinite_neighbour(target):
    network = rotary_attention(
        19, 10, then=partial(f.scaled_dot_product_attention, enable_gqa=True)
    )
    network.layers[2].bias.data[[0, 13]] = torch.inf
    inputs = [torch.randn(shape) for shape in (X, TABLE, TABLE)]
    module, (expected,) = (
        fusetune.build(network, tuple(inputs), target=target),
        in_float64(network, inputs),
    )
    assert len(module.kernels) == 2 and np.isinf(expected).mean() == 0.1
    assert_close(module(*inputs).numpy(), expected)


def partly(x, cos, sin):
    return torch.cat([by_halves(x[..., :4], cos[:, :4], sin[:, :4]), x[..., 4:]], -1)


def twice(q, k, v, x, cos, sin):
    q, k, v = (heads(layer(x), 10) for layer in (q, k, v))
    return attend(by_halves(q, cos, sin), by_halves(k, cos, sin), k + v)


def differently(turn):
    return lambda x, cos, sin: by_halves(x, cos, sin) if x.shape[1] == 4 else turn(x, cos, sin)


def turning(**options):
    return lambda: rotary_attention(19, 10, **options)


# name: (the network, the reason)
UNFUSED = {
    "partial": (turning(turn=partly), "not only the whole"),
    "keys-are-an-output": (
        turning(then=lambda q, k, v: (attend(q, k, v), k)),
        "not only the whole",
    ),
    "other-pairs": (turning(turn=differently(by_neighbours)), "not only the whole"),
    "some-features": (
        turning(then=lambda q, k, v: attend(q[..., :6], k[..., :6], v)),
        "not only the whole",
    ),
    "other-angles": (turning(turn=differently(lambda x, c, s: by_halves(x, s, c))), "different"),
    "angles-by-head": (
        turning(turn=lambda x, c, s: by_halves(x, c * torch.arange(x.shape[1]).view(-1, 1, 1), s)),
        "their own angles",
    ),
    "keys-read-before": (lambda: Function(twice, *projections(19, 10)), "before they are turned"),
}


@pytest.mark.parametrize("case", cases(UNFUSED, "keys-read-before"))
def test_rotations_that_the_layer_cannot_take_stay_right(case):
    make, reason = UNFUSED[case]
    graph = checked(make(), X, TABLE, TABLE)
    assert not any(pairs(graph)) and reason in reasons(graph, "rotary")


def block():
    return Function(
        lambda attention, mlp, *x: mlp(attention(*x)), rotary_attention(19, 10), gated(10, 23)
    )


@pytest.mark.parametrize("fusion", ["epilogues", "read-maps", "horizontal", "attention"])
@pytest.mark.slow
def test_pairs_are_right_without_the_fusions_around_them(fusion):
    build_and_check(block(), X, TABLE, TABLE, no_fuse=fusion)


def test_columns_that_lie_in_pairs_already_can_be_left_alone():
    assert pairs(fused(Function(clamped, wide()), torch.randn(X), disabled={"gates"})) == [0, 0]


@pytest.mark.parametrize("target", TARGETS)
def test_paired_weights_are_stored_as_integers_under_their_names(target, tmp_path):
    network = Function(lambda block, last, *x: f.glu(last(block(*x))), block(), nn.Linear(23, 14))
    inputs = tuple(torch.randn(shape) for shape in (X, TABLE, TABLE))
    options = {"quantize": "int8", "quantize_bias": True, "target": target}
    module = fusetune.build(network, inputs, output="model.so", **options)
    for each in network.parameters():
        rows = each.data.view(-1, each.shape[-1])
        scales = rows.abs().amax(1, keepdim=True) / 127
        rows.copy_((rows / scales).round() * scales)
    assert len(module.kernels) == 4
    assert_close(module(*inputs).numpy(), in_float64(network, inputs)[0])
    file, manifest = open_checked(tmp_path / "model.so")
    file.close()
    integers = [each.sources for each in manifest.weights if each.dtype == "int8"]
    assert sorted(map(len, integers)) == [1, 1, 2, 3]


@pytest.mark.gpu
def test_pairs_work_in_float16():
    network, inputs = (
        block(),
        tuple(torch.randn(shape) for shape in ((2, 21, 19), (21, 10), (21, 10))),
    )
    module = fusetune.build(network, inputs, target="cuda", precision="fp16")
    assert len(module.kernels) == 3
    assert_close(module(*inputs).numpy(), in_float64(network, inputs)[0], 5e-3)


def test_records_say_that_a_matmul_is_paired_in_a_param():
    """A release that lacks a param takes the family for unknown, and never builds the record."""
    (call,) = fused(gated(19, 23), torch.randn(X)).calls
    stored = json.loads(call.workload.key)
    assert stored["params"] == {"paired": True} and Workload.from_json(stored) == call.workload
    assert not isinstance(Workload.from_json(stored).family, Unknown)
    assert call.workload.flops == 2 * 14 * 19 * 46
